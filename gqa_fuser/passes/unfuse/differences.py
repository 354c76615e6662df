"""What a caller has to know about a model that has lost GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gqa_fuser.expand.grouped import Grouped
from gqa_fuser.facts.inference import Facts
from gqa_fuser.ort.gqa import Lengths
from gqa_fuser.report import Restriction

SHARED_BUFFER = Restriction(
    "shared_buffer",
    "past and present cannot be one buffer, and attention_mask must have one column for each past and each new token",
)
CACHE_HISTORY = Restriction(
    "cache_history",
    "the cache must come from this model, and the new tokens must be the last columns of attention_mask",
    enforced=False,
)
# What the guards checked, and the standard nodes still count on.
_NO_LONGER_GUARDED = ("binary_mask", "max_positions")


def restrictions(facts: Facts, replaced: Sequence[Grouped]) -> Iterator[Restriction]:
    signature = facts.signature
    if not replaced:
        return
    if signature.mask and signature.caches:  # only a mask can tell the kernel that a cache has spare slots
        yield SHARED_BUFFER
    if signature.caches and any(each.lengths is Lengths.TOKENS for each in replaced):
        yield CACHE_HISTORY
    for each in facts.recorded.record.restrictions if facts.recorded.record else ():
        if each.code in _NO_LONGER_GUARDED:
            yield Restriction(each.code, each.message, enforced=False)


def warnings(replaced: Sequence[Grouped]) -> Iterator[str]:
    if any(each.lengths is Lengths.TOKENS and not each.assertions for each in replaced):
        yield (
            "The input is right only if padding is on the right. On any other padding the result differs from it, "
            "since it hides the padded tokens."
        )
