"""The lossy passes on one graph, after its fusion has been verified, and the loss that they cause."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gqa_fuser.analysis.recorded_signature import input_roles
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import Decoder, Request
from gqa_fuser.ir.precision import quantizes_activations
from gqa_fuser.lower.describe import describe
from gqa_fuser.options import Options
from gqa_fuser.quantization.calibration import CacheQuantization, Samples
from gqa_fuser.quantization.half import HalfPass
from gqa_fuser.quantization.kv_cache.layers import layers_of, read_quantized, with_caches
from gqa_fuser.quantization.kv_cache.rewrite import FEATURES, KvCachePass
from gqa_fuser.quantization.lossy import LossyPass, kernel_of
from gqa_fuser.quantization.weights import WeightsPass
from gqa_fuser.report import FuseReport, PassReport
from gqa_fuser.verification.generator import Generator
from gqa_fuser.verification.loss import Reference, fits_in_memory

_ROUNDS = "The model quantizes activations with one scale for a whole tensor, so any rewrite moves its logits"
_LARGE = 1.0  # a divergence. A small model in 4 bits has a fifth of it
# Each takes the model that the one before it wrote.
LOSSY_PASSES: Sequence[type[LossyPass]] = (WeightsPass, KvCachePass, HalfPass)


def wanted_lossy_passes(options: Options) -> list[type[LossyPass]]:
    return [kind for kind in LOSSY_PASSES if kind.is_wanted(options)]


def with_float_cache(subject: Decoder, options: Options) -> tuple[Decoder, Options, CacheQuantization | None]:
    """A model with a quantized cache is fused as one without, and the options then ask for that cache again."""
    quantized = read_quantized(subject.facts)
    if quantized is None or not (options.kv_cache or kernel_of(options).can(FEATURES[quantized.bits])):
        return subject, options, None
    model = with_caches(subject.facts, layers_of(subject.facts), None)
    kept = replace(options, kv_cache=options.kv_cache or ("int8" if quantized.bits == 8 else "int4"))
    return Decoder.given(model, options.roles), kept, quantized


def shrink(
    exact: Decoder,
    request: Request,
    report: FuseReport,
    blocks: Sequence[AttentionBlock],
    cache: CacheQuantization | None,
) -> tuple[Decoder, FuseReport]:
    """`cache` is how the given model's was quantized."""
    kinds = wanted_lossy_passes(request.options)
    attention = {block.caches[0].past.tensor.name: describe(block) for block in blocks if block.caches[0].past}
    samples = Samples(exact.facts, request, attention, cache)
    # A packed table or a cache of bytes could be taken for something else.
    roles = input_roles(exact.facts.signature)
    subject = exact
    for kind in kinds:
        step = kind(subject, request, samples)
        model = step.rewrite().annotated(inputs=roles)
        subject = Decoder.given(model, request.options.roles)  # the types of its interface may have changed
        if request.options.verify:
            step.check(subject)
        report = step.report(report)
    return subject, _with_loss(report, samples, subject) if request.options.verify else report


def with_rounding_loss(report: FuseReport, given: Decoder, fused: Decoder, request: Request) -> FuseReport:
    """For a model that quantizes activations with one scale for a whole tensor.

    There the smallest change in one value can move the scale, and so the rounding of all. No rewrite keeps such a
    model's logits, even without padding, so the difference is measured.
    """
    if not quantizes_activations(given.facts):
        return report
    request.progress("Measuring the loss", 0, 1)
    with attempt("to measure the loss") as outcome:
        keeps = fits_in_memory(given.facts)
        loss = Reference.of(Generator(given.facts, keeps)).loss(fused.facts, keeps)
        return replace(report, loss=loss, passes=(*report.passes, PassReport("rounding", (_ROUNDS,))))
    raise VerificationError(
        f"{_ROUNDS}, and by how much cannot be measured: {outcome.reason}. Fuse the model before it is quantized, or "
        "pass --no-verify."
    )


def _with_loss(report: FuseReport, samples: Samples, lossy: Decoder) -> FuseReport:
    with attempt("to measure the loss") as outcome:
        loss = samples.loss(lossy.facts)
        if math.isinf(loss.divergence):
            raise VerificationError(
                "The model gives NaN or infinity in that precision, so nothing was written. If its activations are "
                "too large for float16, use --precision bf16."
            )
        large = ["The loss is large. Try more bits, or --exclude the layers that suffer most."]
        return replace(report, loss=loss, warnings=(*report.warnings, *(large if loss.divergence > _LARGE else ())))
    return replace(report, warnings=(*report.warnings, f"The loss was NOT measured: {outcome.reason}."))
