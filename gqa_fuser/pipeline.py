"""The pipeline for one graph: run the passes on it, compare the whole model, and lay it out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import declared_caller
from gqa_fuser.cleanup.cse import CsePass
from gqa_fuser.cleanup.dimensions.declarations import DimensionsPass
from gqa_fuser.cleanup.norms.rewrite import NormsPass
from gqa_fuser.cleanup.older_opset import OlderOpsetPass
from gqa_fuser.cleanup.static_shapes import StaticShapesPass
from gqa_fuser.cleanup.webgpu_and import WebGpuAndPass
from gqa_fuser.decompositions.stacked_rotary import unstacked
from gqa_fuser.emit.shims import without_shims
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.half_scales import with_half_scales
from gqa_fuser.files.serialize import as_stored
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, NothingToConvert, NothingToWrite, Pass, Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.choose import lay_out
from gqa_fuser.layouts.genai.providers import keeping_static_shapes
from gqa_fuser.layouts.job import LaidOut, LayoutJob
from gqa_fuser.lift.lift_pass import LiftPass
from gqa_fuser.lower.attention import AttentionPass
from gqa_fuser.lower.caller_shims import CallerPass, RenewShimsPass, with_token_inputs
from gqa_fuser.lower.host_copy import HostCopyPass
from gqa_fuser.lower.inherited_guards import InheritedGuardsPass
from gqa_fuser.lower.kernels import KernelsPass
from gqa_fuser.lower.release_gates import ReleaseGatesPass
from gqa_fuser.lower.risks import model_risks
from gqa_fuser.options import Options, Progress
from gqa_fuser.quantization.activations import ActivationsPass
from gqa_fuser.quantization.budget import BudgetPass
from gqa_fuser.quantization.half import HalfPass
from gqa_fuser.quantization.kv_cache import KvCachePass
from gqa_fuser.quantization.weights import WeightsPass
from gqa_fuser.read_back import read_back
from gqa_fuser.report import DimsReport, FuseReport, InspectReport, UnfuseReport, VerifyReport
from gqa_fuser.transforms.compact import CompactionPass
from gqa_fuser.transforms.last_token import LastTokenPass
from gqa_fuser.transforms.packed import SkipPaddingPass
from gqa_fuser.verification.comparison import compare_models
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
    OlderOpsetPass,
    StaticShapesPass,
    DimensionsPass,  # while the operators still read the caches, whose sizes they prove
    CallerPass,
    CsePass,
    ComparePass,
    ActivationsPass,
    BudgetPass,
    WeightsPass,
    KvCachePass,
    HalfPass,
    LossPass,
    RenewShimsPass,
    InheritedGuardsPass,
    KernelsPass,
    ReleaseGatesPass,  # late, since they could stop the installed onnxruntime from running the model
    HostCopyPass,  # after every guard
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
        return as_stored(self._model).whole()


@dataclass(frozen=True)
class Fused:
    """What the passes have made of one graph."""

    original: Facts  # the analysis of the input, as it was read back
    settings: Settings
    report: FuseReport
    model: Model | None = None  # None if there is nothing to write
    blocks: Sequence[AttentionBlock] = ()  # the fused layers, which a layout describes to its consumer
    is_lossy: bool = False

    def job(self, output: Path, name: str | None = None) -> LayoutJob:
        assert self.model
        return LayoutJob(self.model, self.original, self.blocks, self.settings, self.report, output, name)


@dataclass(frozen=True)
class Exact:
    """A graph after the passes up to the comparison. It can be finished in any number of precisions."""

    given: Model
    original: Facts  # the analysis of the input, as it was read back
    settings: Settings
    report: FuseReport
    decoder: Decoder | None = None  # None if there is nothing to write

    @functools.cached_property
    def for_lossy_passes(self) -> Decoder:
        """What a first lossy pass would make of the decoder. Made once, it lets all precisions share their samples."""
        assert self.decoder
        decoder = self.decoder.rewritten_as(without_shims(self.decoder.facts))
        return replace(decoder, exact=decoder.analysis)


def require_consistent(options: Options) -> None:
    """Raises UsageError for options that no model could have."""
    Settings(options, declared_caller(options), Config())


def settings_for(decoder: Decoder, options: Options, progress: Progress) -> Settings:
    """The settings for the caller that the options name. A folder's config may later name a consumer instead."""
    return Settings(options, declared_caller(options), Config.beside(decoder.model.path), progress)


def fuse_exactly(given: Decoder, settings: Settings) -> Exact:
    warnings: list[str] = []
    exact = keeping_static_shapes(given, settings, _run_exact_passes, warnings.append)
    return replace(exact, report=replace(exact.report, warnings=(*exact.report.warnings, *warnings)))


def _run_exact_passes(given: Decoder, settings: Settings) -> Exact:
    decoder, settings = read_back(given, settings)
    exact = functools.partial(Exact, given.model, decoder.facts, settings)
    try:
        for kind in PASSES[: PASSES.index(ComparePass) + 1]:
            if kind.applies(decoder, settings):
                decoder = kind(decoder, settings).run()
    except NothingToWrite as refusal:
        return exact(refusal.report)
    except UsageError as error:
        return exact(_refusal(decoder, error))
    finally:
        decoder.close()
    return exact(decoder.report, decoder)


def _refusal(decoder: Decoder, error: UsageError) -> FuseReport:
    """The report on a graph in which no layer fuses, and to which another pass does not apply either."""
    if decoder.refusal is None:
        raise error
    return replace(decoder.refusal, warnings=(*decoder.refusal.warnings, str(error)))


def as_it_is(given: Decoder, settings: Settings, report: FuseReport) -> Exact:
    """A graph that is to get only the lossy passes, since others rely on all that it gives and takes."""
    settings = settings.with_options(kv_cache=None)
    model = given.model.annotated(target=settings.kernel.target.name, caller=settings.caller.name)
    decoder = replace(Decoder.given(model, settings.options.roles), report=report)
    return Exact(given.model, given.facts, settings, report, decoder)


def finish(exact: Exact, settings: Settings, may_stay_exact: bool = False) -> Fused:
    """Run the passes after the comparison. With `may_stay_exact`, a graph with nothing to convert is no error."""
    if exact.decoder is None:
        return Fused(exact.original, settings, exact.report)
    decoder = replace(exact.decoder, report=exact.report)
    try:
        for kind in PASSES[PASSES.index(ComparePass) + 1 :]:
            if kind.applies(decoder, settings):
                with suppress(*[NothingToConvert] * may_stay_exact):
                    decoder = kind(_input_of(kind, decoder, exact), settings).run()
    except NothingToWrite as refusal:
        return Fused(exact.original, settings, refusal.report)
    except UsageError as error:
        return Fused(exact.original, settings, _refusal(decoder, error))
    is_lossy = decoder.exact is not None
    # What was taken out to read the model may only have been put back, under other names.
    is_same = not (decoder.is_changed or decoder.report.dims)
    given_target = exact.given.fusion and exact.given.fusion.target
    is_restored = decoder.fusion.target == given_target and decoder.reference.model is not exact.given
    is_untouched = decoder.origin is None and not is_lossy
    model = exact.given if is_same and (is_restored or is_untouched) else decoder.model
    report = replace(decoder.report, nodes_after=with_half_scales(model).node_count)
    return Fused(exact.original, settings, report, model, decoder.blocks, is_lossy)


def _input_of(kind: type[Pass], decoder: Decoder, exact: Exact) -> Decoder:
    is_first_lossy = decoder.exact is None and issubclass(kind, Rewrite) and kind.effect is Effect.LOSSY
    return replace(exact.for_lossy_passes, report=decoder.report) if is_first_lossy else decoder


def inspect_graph(given: Decoder, settings: Settings) -> InspectReport:
    """Lifts and plans the layers, and rewrites nothing."""
    return keeping_static_shapes(given, replace(settings, writes=False), _plan, lambda warning: None)


def _plan(given: Decoder, settings: Settings) -> InspectReport:
    decoder, settings = read_back(given, settings)
    decoder = LiftPass(decoder, settings).run()
    report = AttentionPass(decoder, settings).report(decoder.report)
    return InspectReport(**vars(with_token_inputs(report, decoder.facts, settings.caller)))


def packaged(job: LayoutJob, layout: Callable[[LayoutJob], LaidOut] = lay_out) -> tuple[LaidOut, FuseReport]:
    """Lay the model out for its consumer, and add the layout's findings to the report."""
    package = layout(job)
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
        nodes_after=with_half_scales(package.model).node_count,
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
