"""Check the fused form's restrictions against the steps that onnxruntime-genai's Generator and Engine take."""

from __future__ import annotations

from typing import Any

from gqa_fuser.decompositions.gqa_lengths import reaches_past_the_lengths
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import number
from gqa_fuser.files.json_file import entry
from gqa_fuser.layouts.genai.interface import DrivenModel, refusal
from gqa_fuser.layouts.genai.json_values import CONFIG, Warn
from gqa_fuser.layouts.genai.providers import NO_BEAMS_WITH_STATIC_SHAPES
from gqa_fuser.layouts.job import LayoutJob
from gqa_fuser.lower.restrictions import CHUNK, GROWING_CACHE, ONE_TOKEN, STALE_KEYS, WINDOW_BUFFER, RestrictionRule
from gqa_fuser.runtime.targets import DML, TRT_RTX

GENERIC_TYPE = "decoder"

_RECOMPUTES_AFTER = {"phi3": 4096, "phi3small": 8192}


def require_drivable_form(job: LayoutJob, driven: DrivenModel) -> None:
    if _has(job, ONE_TOKEN):
        cause = "feeds a whole prompt at once, and this graph has no causal mask, so it takes one token a step"
        raise refusal(cause, "Export one decoder for both the prompt and the later steps")
    if job.report.target == TRT_RTX.name and job.report.shared_buffer and not _takes_a_fixed_mask(job, driven):
        raise UsageError(
            "onnxruntime-genai passes trt-rtx a mask of fixed width, and this model takes more from the mask than each "
            "row's length: its positions, or the token to give logits for. Use --target cuda."
        )


def _has(job: LayoutJob, restriction: RestrictionRule) -> bool:
    return any(each.code == restriction.code for each in job.report.restrictions)


def is_counted(job: LayoutJob) -> bool:
    return any(layer.form and layer.form.counted for layer in job.report.layers)


def _takes_a_fixed_mask(job: LayoutJob, driven: DrivenModel) -> bool:
    """True if the model works with a mask of fixed width.

    A model that only counts its mask does, unless it has a LongRoPE switch, which may read the mask's width.
    """
    has_switch = any(block.rotary and block.rotary.switch for block in job.blocks)
    name = driven.fed.inputs.get("attention_mask")
    if name is None or (is_counted(job) and not has_switch):
        return True
    return not reaches_past_the_lengths(driven.index.main.tensors[name], by_shape=True)


def check_engine(job: LayoutJob, is_configured: bool, warn: Warn) -> None:
    """Warn or raise if genai's Engine cannot run the fused model. It ends each shorter row's mask with zeros."""
    if is_configured and job.options.last_token_logits:
        raise UsageError(f"{CONFIG} sets up the Engine, which reads every token's logits. Drop --last-token-logits.")
    if job.facts.signature.mask is None or is_counted(job):
        return
    problem = "onnxruntime-genai's Engine cannot serve requests of different lengths with the fused model"
    advice = "It needs --padding right, every layer fused, and no other node that reads the mask."
    if is_configured:
        raise UsageError(f"{problem}, and {CONFIG} sets that Engine up. {advice}")
    if job.options.guard:
        warn(f"{problem}, and raises on them. {advice}")
    else:
        warn(f"{problem}, and with --no-guard it gives wrong tokens. {advice}")


def require_configured_steps(job: LayoutJob, settings: dict[str, Any]) -> None:
    """Raise if the config turns on speculative decoding or chunked prefill, and the model cannot take that."""
    speculates = bool(entry(settings, "model", "draft") or number(entry(settings, "speculative", "ngram_size")))
    has_chunks = speculates or bool(number(entry(settings, "search", "chunk_size")))
    turned_on = f"{CONFIG} turns on {'speculative decoding' if speculates else 'prompts in chunks'}"
    if has_chunks and _has(job, CHUNK):
        raise UsageError(f"{turned_on}, and after a past {job.report.target} takes one token a step. Remove that.")
    if speculates and job.options.last_token_logits:
        raise UsageError(f"{turned_on}, which reads every token's logits. Drop --last-token-logits.")
    if speculates and _has(job, WINDOW_BUFFER):
        raise UsageError(f"{turned_on}, which cannot rewind a window-sized cache. Drop --window-cache.")


def is_guarded(job: LayoutJob) -> bool:
    return any(layer.form and layer.form.guard for layer in job.report.layers)


def why_no_beams(job: LayoutJob, driven: DrivenModel, takes_one_row: bool) -> str | None:
    if driven.takes_one_row or takes_one_row:
        return "the model is fixed at a batch of 1"
    if driven.has_planes:
        return "onnxruntime-genai has no beam search with three planes of positions"
    if job.settings.static_shapes:
        return NO_BEAMS_WITH_STATIC_SHAPES
    if _has(job, GROWING_CACHE):
        return f"a beam search does not share buffers, which {job.report.target} needs"
    return None


def fit_angles(job: LayoutJob, entries: dict[str, Any], warn: Warn) -> None:
    """Fit the config to LongRoPE, whose angles all change at some length, so that the cached keys go stale.

    genai recomputes the keys for a few model types, each at a length of its own, so the generic type is replaced by one
    that fits. Otherwise a guard raises there. If the provider takes no guards, the context ends where the angles
    change.
    """
    change = job.model.fusion.angle_change if job.model.fusion else None
    if change is None or change >= entries["context_length"]:
        return
    if job.options.guard and not is_guarded(job):
        entries["context_length"] = change
        warn(
            f"context_length in {CONFIG} is {change:,}: the rotary's angles change there, and no guard can check them."
        )
        return
    is_switch = any(each.code == STALE_KEYS.code for each in job.report.restrictions)
    fitting = next((name for name, length in _RECOMPUTES_AFTER.items() if length == change), None)
    if is_switch and fitting and job.report.target != DML.name and entries.get("type") == GENERIC_TYPE:
        entries["type"] = fitting
