"""What the seqlens_k of an existing GroupQueryAttention node counts."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.facts.size import Size
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ort.gqa import Lengths
from gqa_fuser.probe.audited import LENGTHS, Probe
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step


@dataclass(frozen=True)
class Counted:
    lengths: Lengths
    binary: bool  # mask values other than 0 and 1 change the count


class LengthsReader:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._read: dict[object, Counted] = {}

    def read(self, scope: Scope, seqlens_k: Tensor, past: Size, has_bias: bool) -> Counted:
        key = (scope, seqlens_k, past, has_bias)
        if key not in self._read:
            self._read[key] = self._probe(scope, seqlens_k, past, has_bias)
        return self._read[key]

    def _probe(self, scope: Scope, seqlens_k: Tensor, past: Size, has_bias: bool) -> Counted:
        evaluator = self._evaluator.for_past(past)
        with attempt(f"'{seqlens_k.name}' as a plain count") as outcome:
            probe = Probe(evaluator, LENGTHS, scope, [seqlens_k])
        if outcome.refused:
            raise _unreadable(f"is not proven to count tokens at every length: {outcome.reason}")
        # With a bias to hide the padding, it makes no difference whether the slots after a row's last token count.
        fitting = [_all_slots, _up_to_the_last_token] if has_bias else [_all_slots, _unpadded_tokens]
        binary = False
        for step in evaluator.padded_steps():
            found = _counts(probe, step)
            fitting = [count for count in fitting if found == count(step).tolist()]
            binary = binary or found != _counts(probe, step.revalued())
        if not fitting:
            raise _unreadable("does not follow from the mask or the cache")
        return Counted(Lengths.TOKENS if fitting == [_unpadded_tokens] else Lengths.SLOTS, binary)


def _counts(probe: Probe[None], step: Step) -> list[int]:
    (last_b,) = probe.run(step)
    return [int(last) + 1 for last in last_b.flat]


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
