"""The fused form's restrictions, against the steps of onnxruntime-genai's Generator."""

from __future__ import annotations

from gqa_fuser.errors import UsageError
from gqa_fuser.expand.lengths import reaches_past_the_lengths
from gqa_fuser.layouts.genai.interface import Driven, refusal
from gqa_fuser.layouts.genai.values import CONFIG, Warn
from gqa_fuser.layouts.package import Job
from gqa_fuser.ort.targets import TRT_RTX
from gqa_fuser.passes.attention.restrictions import GROWING_CACHE, NO_PADDING, ONE_TOKEN, POSITIONS, Restriction


def require_drivable_form(job: Job, driven: Driven) -> None:
    if _has(job, ONE_TOKEN):
        cause = "feeds a whole prompt at once, and this graph has no causal mask, so it takes one token a step"
        raise refusal(cause, "Export one decoder for both the prompt and the later steps")
    if _has(job, GROWING_CACHE) and not job.report.shared_buffer:
        raise UsageError(
            f"{job.report.target} needs each past and its present in one buffer. onnxruntime-genai can give it that "
            "only if every layer is fused and takes its lengths from a mask. Choose another --target."
        )
    if job.report.target == TRT_RTX.name and job.report.shared_buffer and not _takes_a_fixed_mask(job, driven):
        raise UsageError(
            "onnxruntime-genai passes trt-rtx a mask of fixed width, and this model takes more from the mask than each "
            "row's length: its positions, or the token to give logits for. Use --target cuda."
        )


def _has(job: Job, restriction: Restriction) -> bool:
    return any(each.code == restriction.code for each in job.report.restrictions)


def _is_counted(job: Job) -> bool:
    return any(layer.form and layer.form.counted for layer in job.report.layers)


def _takes_a_fixed_mask(job: Job, driven: Driven) -> bool:
    """A rotary's switch is the one thing in a counted model that may go by the mask's width."""
    has_switch = any(block.rotary and block.rotary.switch for block in job.blocks)
    name = driven.fed.inputs.get("attention_mask")
    if name is None or (_is_counted(job) and not has_switch):
        return True
    return not reaches_past_the_lengths(driven.index.main.tensors[name], by_shape=True)


def check_engine(job: Job, is_configured: bool, warn: Warn) -> None:
    """For a folder that genai ran before. Its Engine ends each shorter row of the mask with zeros, at every step."""
    if is_configured and job.options.last_token_logits:
        raise UsageError(f"{CONFIG} sets up the Engine, which reads every token's logits. Drop --last-token-logits.")
    if job.facts.signature.mask is None or _is_counted(job):
        return
    outcome = "raises" if _is_guarded(job) else "gives wrong tokens"
    problem = f"With requests of different lengths, onnxruntime-genai's Engine {outcome} on the fused model"
    advice = "It needs --padding right, every layer fused, and no other node that reads the mask."
    if is_configured:
        raise UsageError(f"{problem}, and {CONFIG} sets that Engine up. {advice}")
    warn(f"{problem}. A Generator takes them. {advice}")


def _is_guarded(job: Job) -> bool:
    return any(layer.form and layer.form.guard for layer in job.report.layers)


def why_no_beams(job: Job, driven: Driven) -> str | None:
    if driven.takes_one_row:
        return "the model is fixed at a batch of 1"
    if driven.has_planes:
        return "onnxruntime-genai has no beam search with three planes of positions"
    if job.options.graph_capture:
        return "a beam search does not share buffers, which graph capture needs"
    if _has(job, GROWING_CACHE):
        return f"a beam search does not share buffers, which {job.report.target} needs"
    return None


def warn_of_batches(job: Job, driven: Driven, warn: Warn) -> None:
    """genai pads a batch on the right, and adds the new tokens after the padding."""
    problem = _batch_problem(job, driven)
    if problem:
        warn(f"Give onnxruntime-genai {problem}.")


def _batch_problem(job: Job, driven: Driven) -> str | None:
    if driven.takes_one_row:
        return "one prompt at a time: the model is fixed at a batch of 1"
    equal = "one prompt at a time, or prompts of one length"
    if job.facts.signature.mask is None:
        return f"{equal}: the model reads no mask, so it attends to padding"
    if _has(job, NO_PADDING):
        outcome = "raises" if _is_guarded(job) else "gives other tokens"
        return f"{equal}: the model takes no padding, so a padded batch {outcome}"
    if driven.picks_the_last_slot:
        return f"{equal}: the logits are those of the last slot, which is padding in a shorter prompt"
    if any(block.rotary and block.rotary.positions == "slots" for block in job.blocks):
        outcome = "raises" if _has(job, POSITIONS) and _is_guarded(job) else "gives other tokens"
        return f"{equal}: the model counts padding among its positions, so a padded batch {outcome}"
    for block, form in zip(job.blocks, (layer.form for layer in job.report.layers if layer.form), strict=True):
        if block.mask.window_counts_padding and (form.padding == "any" or form.guard):
            outcome = "gives other tokens" if form.padding == "any" else "raises"
            return f"{equal}: the model's window of {block.mask.window} counts padding, so past it a batch {outcome}"
    return None
