"""What the seqlens_k of an existing GroupQueryAttention node counts."""

from __future__ import annotations

from gqa_fuser.facts.signature import Role
from gqa_fuser.facts.size import Size
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ort.gqa import Lengths
from gqa_fuser.probe.audit import landmarks
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step


class LengthsReader:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._read: dict[object, Lengths] = {}

    def read(self, scope: Scope, seqlens_k: Tensor, past: Size, has_bias: bool) -> Lengths:
        key = (scope, seqlens_k, past, has_bias)
        if key not in self._read:
            self._read[key] = self._probe(scope, seqlens_k, past, has_bias)
        return self._read[key]

    def _probe(self, scope: Scope, seqlens_k: Tensor, past: Size, has_bias: bool) -> Lengths:
        evaluator = self._evaluator.for_past(past)
        facts = evaluator.facts
        for source in facts.reads(seqlens_k):
            if facts.signature.roles[source] not in (Role.MASK, Role.BRANCH):
                raise _unreadable(f"depends on the input '{source.name}'")
        cut = evaluator.cut(scope, [seqlens_k])
        if landmarks(cut):
            raise _unreadable("may change past some length")
        # With a bias to hide the padding, it makes no difference whether the slots after a row's last token count.
        fitting = [_all_slots, _up_to_the_last_token] if has_bias else [_all_slots, _unpadded_tokens]
        for step in evaluator.padded_steps():
            found = evaluator.run(cut, step)[0].reshape(-1) + 1
            fitting = [count for count in fitting if found.tolist() == count(step).tolist()]
        if not fitting:
            raise _unreadable("does not follow from the mask or the cache")
        return Lengths.TOKENS if fitting == [_unpadded_tokens] else Lengths.SLOTS


def _unreadable(why: str) -> Refuse:
    return Refuse(Code.OPERATOR_FORM, f"GroupQueryAttention whose seqlens_k {why}")


def _all_slots(step: Step) -> Array:
    return _unpadded_tokens(Step.plain(step.batch, step.new, step.past))


def _unpadded_tokens(step: Step) -> Array:
    counts: Array = step.mask.sum(axis=1)
    return counts


def _up_to_the_last_token(step: Step) -> Array:
    counts: Array = step.total - step.mask[:, ::-1].argmax(axis=1)
    return counts
