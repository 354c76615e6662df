"""Check that a head for the last token gives the row that the full head gives."""

from __future__ import annotations

import numpy as np

from gqa_fuser.errors import VerificationError
from gqa_fuser.passes.last_token.find import Head, find_heads
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import CannotRun, Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.scripts import Script

_SCRIPT = Script("last token", ("11111", "11100", "00111", "10010"), ())


def verify_heads(heads: list[Head], last: Evaluator) -> None:
    """The new heads must have the old ones' nodes and weights, and be fed the right token. No weight is read."""
    new_heads = find_heads(last.facts, 1)
    if list(map(_recipe, heads)) != list(map(_recipe, new_heads)):
        raise VerificationError("The head for the last token is not a copy of the original. Nothing was written.")
    signature = last.facts.signature
    for head, new in zip(heads, new_heads, strict=True):
        script = _SCRIPT.fitted(signature.batch, signature.new, last.facts.past(new.scope))
        step = (
            script.steps()[0]
            if signature.mask
            else Step.plain(len(script.prompt), len(script.prompt[0]), script.cached)
        )
        hidden = new.scope.lookup(head.hidden.name) or new.hidden
        values = np.random.default_rng(0).integers(0, 100, step.shape(last.facts[hidden].dims))
        cut = last.cut(new.scope, [new.hidden], [hidden], Mode(faithful=True, widened=True))
        try:
            (found,) = last.run(cut, step, {hidden: values})
        except CannotRun as error:
            raise VerificationError(f"The head for the last token fails: {error}. Nothing was written.") from error
        if not np.array_equal(found, values[np.arange(step.batch), step.valid.cumsum(axis=1).argmax(axis=1)][:, None]):
            raise VerificationError("The head for the last token reads another token. Nothing was written.")


def _recipe(head: Head) -> list[object]:
    inner = {head.hidden, *(node.output for node in head.nodes)}
    return [(node.op, node.attribute_key(), [t not in inner and t.name for t in node.reads]) for node in head.nodes]
