"""The fused form's restrictions, against the steps of onnxruntime-genai's Generator."""

from __future__ import annotations

from typing import Any

from gqa_fuser.decompositions.gqa_lengths import reaches_past_the_lengths
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import number
from gqa_fuser.files.json_file import entry
from gqa_fuser.layouts.genai.interface import Driven, refusal
from gqa_fuser.layouts.genai.values import CONFIG, Warn
from gqa_fuser.layouts.package import LayoutJob
from gqa_fuser.lower.restrictions import CHUNK, GROWING_CACHE, ONE_TOKEN, WINDOW_BUFFER, RestrictionRule
from gqa_fuser.runtime.targets import TRT_RTX


def require_drivable_form(job: LayoutJob, driven: Driven) -> None:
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


def _takes_a_fixed_mask(job: LayoutJob, driven: Driven) -> bool:
    """A rotary's switch is the one thing in a counted model that may go by the mask's width."""
    has_switch = any(block.rotary and block.rotary.switch for block in job.blocks)
    name = driven.fed.inputs.get("attention_mask")
    if name is None or (is_counted(job) and not has_switch):
        return True
    return not reaches_past_the_lengths(driven.index.main.tensors[name], by_shape=True)


def check_engine(job: LayoutJob, is_configured: bool, warn: Warn) -> None:
    """For a folder that genai ran before. Its Engine ends each shorter row of the mask with zeros, at every step."""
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
    """Speculative decoding scores several tokens after a past, and rewinds. A prompt in chunks has such steps too."""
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


def why_no_beams(job: LayoutJob, driven: Driven, takes_one_row: bool) -> str | None:
    if driven.takes_one_row or takes_one_row:
        return "the model is fixed at a batch of 1"
    if driven.has_planes:
        return "onnxruntime-genai has no beam search with three planes of positions"
    if job.settings.static_shapes:
        return "a beam search does not share buffers, which graph capture needs"
    if _has(job, GROWING_CACHE):
        return f"a beam search does not share buffers, which {job.report.target} needs"
    return None
