"""What a caller has to know about a model that has lost GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gqa_fuser.expand.grouped import Grouped
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import StateKind
from gqa_fuser.graph.index import Node
from gqa_fuser.ort.gqa import Gqa, Lengths
from gqa_fuser.report import Restriction
from gqa_fuser.verification.decoder import compact_presents

MASK_WIDTH = Restriction("mask_width", "attention_mask must have one column for each past and each new token")
SHARED_BUFFER = Restriction("shared_buffer", "each past must hold just the tokens so far, so no buffer can be shared")
CACHE_HISTORY = Restriction(
    "cache_history",
    "the cache must come from this model, and the new tokens must be the last columns of attention_mask",
    enforced=False,
)
PADDED_STATE = Restriction(
    "padded_state",
    "no row may be padded: a recurrent state takes in the padded tokens, whose values change",
    enforced=False,
)
# What the guards checked, and the standard nodes still count on.
_NO_LONGER_GUARDED = ("binary_mask", "max_positions")
# Where a node without guards departs from its export, so does its spelling.
_INHERITED = ("positions", "window_gap")


def restrictions(facts: Facts, replaced: Sequence[Grouped]) -> Iterator[Restriction]:
    signature = facts.signature
    if signature.mask:  # the repaired dimensions say so, and a runtime may rely on them
        yield MASK_WIDTH
    if not replaced:
        return
    if signature.mask and signature.caches:  # only a mask can tell the kernel that a cache has spare slots
        yield SHARED_BUFFER
    if (signature.caches or compact_presents(facts)) and any(each.lengths is Lengths.TOKENS for each in replaced):
        yield CACHE_HISTORY
    if carries_padding(facts):
        yield PADDED_STATE
    for each in facts.recorded.record.restrictions if facts.recorded.record else ():
        if each.code in _NO_LONGER_GUARDED or (each.code in _INHERITED and not each.enforced):
            yield Restriction(each.code, each.message, enforced=False)


def carries_padding(facts: Facts) -> bool:
    """gqa-fuser fuses no layer whose padded tokens reach a state. Other tools do."""
    signature = facts.signature
    is_recurrent = any(state.kind is StateKind.RECURRENT for state in signature.states)
    return is_recurrent and signature.mask is not None and facts.recorded.record is None


def warnings(replaced: Sequence[Grouped]) -> Iterator[str]:
    if any(each.lengths is Lengths.TOKENS and not each.assertions for each in replaced):
        yield (
            "The input is right only if padding is on the right. On any other padding the result differs from it, "
            "since it hides the padded tokens."
        )
    if any(reads_one_position(each.node) for each in replaced):
        yield (
            "The result turns each token by its own entry of position_ids. In a first prompt, the input counts on "
            "from the first entry instead, on the CPU."
        )


def reads_one_position(node: Node) -> bool:
    """Whether the CPU kernel takes a first prompt's positions to count on from the first, against the schema."""
    gqa = Gqa.read(node)
    return bool(gqa.do_rotary and gqa.position_ids and not gqa.query_seqlens)
