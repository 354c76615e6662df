"""The inputs that a planned layer would get wrong. `guards` builds one check for each code."""

from __future__ import annotations

from gqa_fuser.facts.signature import Signature
from gqa_fuser.passes.attention.lower.plan import Plan
from gqa_fuser.passes.attention.settings import Kernel
from gqa_fuser.report import Restriction

_ANY = "Fuse the original with --padding any"
_MESSAGES = {
    "one_token": "the cached branch takes one new token a step, as it has no causal mask. Export it again with a "
    "current exporter",
    "binary_mask": "attention_mask must hold only 0 and 1",
    "mask_width": "attention_mask must have one column for each past and each new token",
    "right_padding": f"attention_mask may have padding only on the right, and only in the first prompt. {_ANY}",
    "window_gap": f"a right-padded batch cannot continue past the sliding window of {{window}}. {_ANY}",
    "positions": "positions must count each row's unpadded tokens from 0. Fuse the original with --no-do-rotary",
    "max_positions": "positions must be from 0 to {last}{remedy}",
    "causal_bias": "the model's own mask must hide later tokens and padding, and leave each token something to see",
}
# These are the kernel's doing, or cannot be seen in one step's inputs.
_BATCH_CHUNK = "several new tokens after a past need a batch of 1"
_HISTORY = "the cache must come from this model, and the mask's past columns must not change between steps"
_ONE_BUFFER = "each present must be bound to the buffer of its past"


def guarded(plan: Plan) -> dict[str, str]:
    """Code and message of each restriction that a guard can check."""
    block, form, mask = plan.block, plan.form, plan.block.mask
    counted = "tokens" if plan.compacts else "slots"
    applies = {
        "one_token": mask.single_token,
        "binary_mask": mask.binary,
        "mask_width": mask.padded,
        "right_padding": plan.compacts,
        "window_gap": plan.compacts and block.has_past and mask.window_counts_padding,
        "positions": form.do_rotary and block.rotary and block.rotary.positions != counted,
        "max_positions": form.max_positions,
        "causal_bias": mask.bias,
    }
    own_table = block.rotary and block.rotary.rows == form.max_positions
    remedy = ", as in the original" if own_table else ". Fuse the original with a larger --max-positions"
    details = {"window": mask.window, "last": (form.max_positions or 0) - 1, "remedy": remedy}
    return {code: _MESSAGES[code].format(**details) for code, needed in applies.items() if needed}


def restrictions(plan: Plan, signature: Signature, kernel: Kernel) -> list[Restriction]:
    found = [Restriction(code, message, plan.form.guard) for code, message in guarded(plan).items()]
    if not plan.block.has_past:
        return found
    if not (plan.form.query_seqlens or kernel.can("batch_chunk") or 1 in (signature.batch, signature.new)):
        remedy = (
            ". From onnxruntime 1.32, --ort-version 1.32 lifts this"
            if kernel.target.features["query_seqlens"].status == "right"
            else ""
        )
        found.append(Restriction("batch_chunk", _BATCH_CHUNK + remedy, kernel.status("batch_chunk") == "error"))
    if plan.compacts:
        found.append(Restriction("cache_history", _HISTORY, enforced=False))
    if kernel.status("growing_cache") == "wrong":
        found.append(Restriction("growing_cache", _ONE_BUFFER, enforced=False))
    return found
