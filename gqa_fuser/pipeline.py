"""The pipeline for one graph: run the passes on it, compare the whole model, and lay it out."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.callers import declared_caller
from gqa_fuser.cleanup.cse import CsePass
from gqa_fuser.cleanup.dimensions.declarations import DimensionsPass
from gqa_fuser.cleanup.norms.rewrite import NormsPass
from gqa_fuser.cleanup.static_shapes import StaticShapesPass
from gqa_fuser.cleanup.webgpu_and import WebGpuAndPass
from gqa_fuser.decompositions.stacked_rotary import unstacked
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.record import with_record
from gqa_fuser.files.tokenizer import tokenized_lines
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import NothingToWrite, Pass
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.choose import lay_out
from gqa_fuser.layouts.genai.providers import keeping_static_shapes
from gqa_fuser.layouts.job import LaidOut, LayoutJob
from gqa_fuser.lift.lift_pass import LiftPass
from gqa_fuser.lower.attention import AttentionPass
from gqa_fuser.lower.caller_shims import CallerPass, RenewShimsPass, with_token_inputs
from gqa_fuser.lower.inherited_guards import InheritedGuardsPass
from gqa_fuser.lower.kernels import KernelsPass
from gqa_fuser.lower.release_gates import ReleaseGatesPass
from gqa_fuser.lower.risks import model_risks
from gqa_fuser.options import Options, Progress
from gqa_fuser.quantization.activations import ActivationsPass
from gqa_fuser.quantization.half import HalfPass
from gqa_fuser.quantization.kv_cache import KvCachePass
from gqa_fuser.quantization.weights import WeightsPass
from gqa_fuser.read_back import read_back
from gqa_fuser.report import DimsReport, FuseReport, InspectReport, Scenario, UnfuseReport, VerifyReport
from gqa_fuser.runtime.session import CPU, CannotRun
from gqa_fuser.transforms.compact import CompactionPass
from gqa_fuser.transforms.last_token import LastTokenPass
from gqa_fuser.transforms.packed import SkipPaddingPass
from gqa_fuser.verification.comparison import compare_models
from gqa_fuser.verification.generator import Generator, can_generate
from gqa_fuser.verification.loss import MOST_GIVEN_TOKENS, Reference, fits_in_memory
from gqa_fuser.whole_model import ComparePass, EarlyRunPass, LossPass

# Each takes the decoder that the one before it gave.
PASSES: Sequence[type[Pass]] = (
    LiftPass,
    EarlyRunPass,
    AttentionPass,
    NormsPass,
    LastTokenPass,
    SkipPaddingPass,
    CompactionPass,
    WebGpuAndPass,
    StaticShapesPass,
    DimensionsPass,  # while the operators still read the caches, whose sizes they prove
    CallerPass,
    CsePass,
    ComparePass,
    ActivationsPass,
    WeightsPass,
    KvCachePass,
    HalfPass,
    LossPass,
    RenewShimsPass,
    InheritedGuardsPass,
    KernelsPass,
    ReleaseGatesPass,  # last, since they could stop the installed onnxruntime from running the model
)

R = TypeVar("R", FuseReport, DimsReport, UnfuseReport)


class Result(Generic[R]):
    """A model and the report on it."""

    def __init__(self, model: Model, report: R) -> None:
        self._model = model
        self.report: R = report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights, which are read from the input when this is first used."""
        return with_record(self._model).whole()


@dataclass(frozen=True)
class Fused:
    """What the passes have made of one graph."""

    original: Facts  # the analysis of the input, as it was read back
    settings: Settings
    report: FuseReport
    model: Model | None = None  # None if there is nothing to write
    blocks: Sequence[AttentionBlock] = ()  # the fused layers, which a layout describes to its consumer

    def job(self, output: Path, name: str | None = None) -> LayoutJob:
        assert self.model
        return LayoutJob(self.model, self.original, self.blocks, self.settings, self.report, output, name)


def require_consistent(options: Options) -> None:
    """Raises UsageError for options that no model could have."""
    Settings(options, declared_caller(options), Config())


def settings_for(decoder: Decoder, options: Options, progress: Progress) -> Settings:
    """The settings for the caller that the options name. A folder's config may later name a consumer instead."""
    return Settings(options, declared_caller(options), Config.beside(decoder.model.path), progress)


def fuse_graph(given: Decoder, settings: Settings) -> Fused:
    warnings: list[str] = []
    fused = keeping_static_shapes(given, settings, _run_passes, warnings.append)
    return replace(fused, report=replace(fused.report, warnings=(*fused.report.warnings, *warnings)))


def _run_passes(given: Decoder, settings: Settings) -> Fused:
    decoder, settings = read_back(given, settings)
    original = decoder.facts
    try:
        for kind in PASSES:
            if kind.applies(decoder, settings):
                decoder = kind(decoder, settings).run()
    except NothingToWrite as refusal:
        return Fused(original, settings, refusal.report)
    except UsageError as error:
        if decoder.refusal is None:
            raise
        return Fused(original, settings, replace(decoder.refusal, warnings=(*decoder.refusal.warnings, str(error))))
    finally:
        decoder.close()
    # What was taken out to read the model may only have been put back, under other names.
    is_same = not (decoder.is_changed or decoder.report.dims) and decoder.fusion.target == given.fusion.target
    is_restored = is_same and decoder.reference.model is not given.model
    model = given.model if is_restored else decoder.model
    return Fused(original, settings, replace(decoder.report, nodes_after=model.node_count), model, decoder.blocks)


def inspect_graph(given: Decoder, settings: Settings) -> InspectReport:
    """Lifts and plans the layers, and rewrites nothing."""
    return keeping_static_shapes(given, replace(settings, writes=False), _plan, lambda warning: None)


def _plan(given: Decoder, settings: Settings) -> InspectReport:
    decoder, settings = read_back(given, settings)
    decoder = LiftPass(decoder, settings).run()
    report = AttentionPass(decoder, settings).report(decoder.report)
    return InspectReport(**vars(with_token_inputs(report, decoder.facts, settings.caller)))


def packaged(job: LayoutJob) -> tuple[LaidOut, FuseReport]:
    """Lay the model out for its consumer, and add the layout's findings to the report."""
    package = lay_out(job)
    destination = package.destination
    restrictions = tuple(dict.fromkeys((*job.report.restrictions, *package.restrictions)))
    keeps = {*job.report.kept_by_consumer, *package.keeps}
    report = replace(
        job.report,
        warnings=job.report.warnings + package.warnings,
        cache_bytes=package.cache_bytes,
        consumer=package.consumer,
        restrictions=restrictions,
        kept_by_consumer=tuple(dict.fromkeys(each.code for each in restrictions if each.code in keeps)),
        nodes_after=package.model.node_count,
        output=str(destination.root / destination.model),
    )
    return package, report


def repair_graph(
    model: Model, rename: Mapping[str, str] | None, roles: Mapping[str, str] | None
) -> tuple[Model, DimsReport]:
    from gqa_fuser.cleanup.dimensions.repair import repair  # late, since sympy is slow to import

    repaired = repair(derive(model, roles, optimistic=False), Config.beside(model.path), rename)
    return repaired.model, DimsReport(repaired.findings, repaired.renamed)


def verify_graph(original: Model, fused: Model, provider: str, progress: Progress) -> VerifyReport:
    switching = unstacked(original, Config.beside(original.path))
    if switching is not original:
        original = replace(switching, path=None)  # its file is not what is to be run
    after = derive(fused)
    record = after.fusion
    before = derive(original, remembered=record.roles if record else None)
    return compare_models(before, after, model_risks(after), provider, progress)


def measure_graph(original: Model, other: Model, prompts: Path | None, most: float | None) -> VerifyReport:
    """Measure the loss of one model against another, both on the CPU."""
    config = Config.beside(original.path)
    lines = tokenized_lines(prompts, config, MOST_GIVEN_TOKENS) if prompts else []
    before, after = (derive(unstacked(model, Config.beside(model.path))) for model in (original, other))
    if len({_token_interface(before), _token_interface(after)}) > 1:
        raise UsageError("The models do not take the same kind of tokens, so they cannot be compared.")
    if can_generate(before) and not can_generate(after):
        raise UsageError("The second model cannot continue from its own cache as the first does.")
    keeps = bool(lines) or fits_in_memory(before)
    try:
        reference = Reference.of(Generator(before, keeps), lines)
        loss = reference.loss(after, keeps)
    except CannotRun as error:
        raise InputError(f"The loss cannot be measured, since a model does not run on the CPU: {error}") from error
    if math.isinf(loss.divergence):
        scenario = Scenario("divergence", "failed", detail="a model gives NaN or infinity")
        return VerifyReport(CPU, most or 0.0, loss.measure, (scenario,))
    scenario = Scenario("divergence", "ok" if most is None or loss.divergence <= most else "wrong", loss.divergence)
    return VerifyReport(CPU, most or 0.0, loss.measure, (scenario,), loss=loss)


def _token_interface(facts: Facts) -> tuple[Size | None, ...] | None:
    """The shape of one token in the model's input: empty for a token id, and the channels for an embedding."""
    tokens = facts.signature.tokens
    return facts[tokens].dims[2:] if tokens else None
