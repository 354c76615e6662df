"""Check that a head for the last token gives the row that the full head gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.probe import evidence
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.transforms.last_token.find import Head, find_heads
from gqa_fuser.transforms.last_token.rewrite import Selected
from gqa_fuser.verification.scenarios import ScenarioSpec

_SCENARIO = ScenarioSpec("last token", ("11111", "11100", "00111", "10010"), ())
_RIGHT_PADDED = ScenarioSpec("last token", ("11111", "11100"), ())
_LARGEST_VALUE = 100  # whole numbers up to here are exact in any type


def verify_heads(selections: Mapping[Head, Sequence[Selected]], last: Evaluator) -> None:
    """The new heads must have the old ones' nodes and weights, and the right token be selected. No weight is read."""
    try:
        for head, new in zip(selections, find_heads(last.facts, 1), strict=True):
            if _recipe(head) != _recipe(new):
                raise _failure(last, "is not a copy of the original")
            for selected in selections[head]:
                _compare(selected, new, last)
    except Refuse as refuse:
        raise _failure(last, f"fails: {refuse.found}") from refuse


def _compare(selected: Selected, new: Head, last: Evaluator) -> None:
    signature = last.facts.signature
    record = last.facts.fusion
    scenario = (_RIGHT_PADDED if record and record.static_shapes else _SCENARIO).fitted(
        signature.batch, signature.new, last.facts.past(new.scope), signature.front
    )
    step = (scenario if signature.mask else scenario.unpadded()).steps()[0].sized(signature, {})
    given = new.scope.lookup(selected.tensor.name)
    result = new.scope.lookup(selected.name)
    if given is None or result is None:
        raise _failure(last, "reads no selected token")
    values = np.random.default_rng(0).integers(0, _LARGEST_VALUE, step.shape(last.facts[given].dims))
    cut = last.unaudited_cut(new.scope, [result], [given], Mode(faithful=True, widened=True))
    (found,) = last.run(cut, step, {given: values})
    axes = (selected.axis, selected.axis + 1)
    values_bs, found_b1 = (np.moveaxis(each, axes, (0, 1)) for each in (values.astype(found.dtype), found))
    last_b = step.valid.cumsum(axis=1).argmax(axis=1)
    if not np.array_equal(found_b1, values_bs[np.arange(step.batch), last_b][:, None]):
        raise _failure(last, "reads another token")


def _recipe(head: Head) -> list[object]:
    inner = {head.hidden, *(node.output for node in head.nodes)}
    recipe: list[object] = []
    for node in head.nodes:
        weights = [None if tensor in inner else tensor.name for tensor in node.reads]
        recipe.append((node.op, {each.name: node.get(each.name) for each in node.proto.attribute}, weights))
    return recipe


def _failure(last: Evaluator, what: str) -> VerificationError:
    message = f"The head for the last token {what}. Nothing was written."
    evidence.offer(message, head=last.last_run)
    return VerificationError(message)
