"""Check that a head for the last token gives the row that the full head gives."""

from __future__ import annotations

import numpy as np

from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.lift.head import find_head, logits_by_branch
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import CannotRun, Evaluator
from gqa_fuser.probe.fact import FLOATS
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.scripts import Script

_SCRIPT = Script("last token", ("11111", "11100", "00111", "10010"), ())


def verify_head(full: Evaluator, last: Evaluator) -> None:
    """Compares what the two heads are fed. Their nodes are copies, so their weights need not be read."""
    roles = full.facts.roles
    scopes = {scope.path: scope for scope in last.facts.index.main.walk()}
    for scope, logits in logits_by_branch(full.facts.index.main):
        head, new_scope = find_head(full.facts, scope, logits), scopes[scope.path]
        new_head = find_head(last.facts, new_scope, new_scope.tensors[logits.name], tokens=1)
        hidden = head and new_scope.lookup(head[0].name)
        if not (head and new_head and hidden) or [n.attribute_key() for n in head[1]] != [
            n.attribute_key() for n in new_head[1]
        ]:
            raise VerificationError("The head for the last token is not a copy of the original. Nothing was written.")
        script = _SCRIPT.fitted(roles.batch, roles.new, full.facts.past(scope))
        step = script.steps()[0] if roles.mask else Step.plain(len(script.prompt), len(script.prompt[0]), script.cached)
        fact = last.facts[hidden]
        values = np.random.default_rng(0).integers(0, 100, step.shape(fact.dims))
        values = values.astype(np.float32 if fact.dtype in FLOATS else numpy_type(fact.dtype))
        try:
            (found,) = last.run(last.cut(new_scope, [new_head[0]], [hidden], Mode(True, True)), step, {hidden: values})
        except CannotRun as error:
            raise VerificationError(
                f"The head for the last token does not run: {error}. Nothing was written."
            ) from error
        wanted = values[np.arange(step.batch), step.valid.cumsum(axis=1).argmax(axis=1)][:, None]
        if not np.array_equal(found, wanted):
            raise VerificationError("The head for the last token reads another token. Nothing was written.")
