"""What the seqlens_k of an existing GroupQueryAttention node counts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from gqa_fuser.analysis.size import Size
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.audited import LENGTHS, Probe
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.gqa import Gqa, Lengths


@dataclass(frozen=True)
class LengthsMeaning:
    """What a node's seqlens_k was found to count."""

    lengths: Lengths
    binary: bool  # mask values other than 0 and 1 change the count
    compact: bool  # the new tokens all count, so each row's unpadded ones have to come first


class LengthsReader:
    """Runs the nodes that compute seqlens_k on padded masks, once for all the layers that share them."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._read: dict[object, LengthsMeaning] = {}

    def read(self, scope: Scope, seqlens_k: Tensor, past: Size, has_bias: bool) -> LengthsMeaning:
        key = (scope, seqlens_k, past, has_bias)
        if key not in self._read:
            self._read[key] = self._probe(scope, seqlens_k, past, has_bias)
        return self._read[key]

    def _probe(self, scope: Scope, seqlens_k: Tensor, past: Size, has_bias: bool) -> LengthsMeaning:
        evaluator = self._evaluator.for_past(past)
        with attempt(f"'{seqlens_k.name}' as a plain count") as outcome:
            probe = Probe(evaluator, LENGTHS, scope, [seqlens_k])
        if outcome.refused:
            raise _unreadable(f"is not proven to count tokens at every length: {outcome.reason}")
        # With a bias to hide the padding, it makes no difference whether the slots after a row's last token count.
        fitting = (
            [_all_slots, _up_to_the_last_token] if has_bias else [_all_slots, _unpadded_tokens, _past_tokens_and_new]
        )
        binary = False
        for step in evaluator.padded_steps():
            found = _counts(probe, step)
            fitting = [count for count in fitting if found == count(step).tolist()]
            binary = binary or found != _counts(probe, step.revalued())
        if not fitting:
            raise _unreadable("does not follow from the mask or the cache")
        counts_slots = has_bias or _all_slots in fitting
        compact = _past_tokens_and_new in fitting and _unpadded_tokens not in fitting and not counts_slots
        return LengthsMeaning(Lengths.SLOTS if counts_slots else Lengths.TOKENS, binary, compact)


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


def _past_tokens_and_new(step: Step) -> Array:
    counts: Array = step.mask[:, : step.past].sum(axis=1) + step.new
    return counts


def _up_to_the_last_token(step: Step) -> Array:
    counts: Array = step.total - step.mask[:, ::-1].argmax(axis=1)
    return counts


def reaches_past_the_lengths(mask: Tensor, by_shape: bool, ending_at: Collection[Tensor] = ()) -> bool:
    """True if the mask reaches an output other than through GroupQueryAttention's lengths or one of `ending_at`.

    Only its values count, unless `by_shape` is set.
    """
    pending = [mask]
    seen = {mask, *ending_at}
    while pending:
        tensor = pending.pop()
        if tensor.is_output:
            return True
        readers = [node for node in tensor.consumers if by_shape or tensor in node.value_reads]
        fresh = {each for node in readers if not _reads_as_a_length(node, tensor) for each in node.outputs if each}
        pending += fresh - seen
        seen |= fresh
    return False


def _reads_as_a_length(node: Node, tensor: Tensor) -> bool:
    if node.op != GQA:
        return False
    operator = Gqa.read(node)
    return tensor in (operator.seqlens_k, operator.total_sequence_length, operator.query_seqlens)
