"""What keeps a layer right when its cache is compact, and the original's has a slot for each column of the mask.

The two layouts differ once a token follows padding. A caller who then edits the cache or the past mask means the
original's slots, and one who brings a cache from the original has that layout.

No guard can tell all such caches from the model's own. A mark in a row's spare slots shows most edits, but cutting
both ends off a left-padded row leaves neither padding nor a spare slot, and the wrong tokens.
"""

from __future__ import annotations

from gqa_fuser.lower.plan import History, Plan
from gqa_fuser.lower.restrictions import NO_PADDING
from gqa_fuser.runtime.gqa import Lengths
from gqa_fuser.runtime.targets import Feature


def choose_history(plan: Plan) -> History:
    block = plan.block
    is_compact = plan.lengths is Lengths.TOKENS
    if block.counts_mask:
        return History.SAME if is_compact else History.TRUSTED
    has_cache = block.has_past or any(side.present for side in block.caches)
    if not is_compact or not has_cache or NO_PADDING.applies(plan):
        return History.SAME
    if not plan.caller.is_unknown or not plan.form.guard:
        return History.TRUSTED
    if plan.kernel.status(Feature.GROWING_CACHE) == "wrong" and plan.takes_buffers:
        return History.SAME  # the original took only caches that grow, and those raise
    if plan.caller.shares_buffers and plan.takes_buffers and plan.form.padding == "right":
        return History.UNPADDED
    return History.RESTORED
