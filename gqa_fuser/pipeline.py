"""One graph: run the passes on it, compare the whole, and lay it out."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.describe import describe_inputs
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.callers import SHARED_BUFFER, declared_caller
from gqa_fuser.cleanup.cse import CsePass
from gqa_fuser.cleanup.dimensions.declarations import DimensionsPass
from gqa_fuser.cleanup.dimensions.repair import repair
from gqa_fuser.cleanup.graph_capture import CapturePass
from gqa_fuser.cleanup.norms.rewrite import NormsPass
from gqa_fuser.cleanup.webgpu_and import WebGpuAndPass
from gqa_fuser.decompositions.stacked_rotary import unstacked
from gqa_fuser.emit.shims import without_shims
from gqa_fuser.errors import InputError, UsageError, VerificationError
from gqa_fuser.files.config import Config
from gqa_fuser.files.record import with_record
from gqa_fuser.files.text import tokenized_lines
from gqa_fuser.files.validate import validate
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import CannotCapture, Decoder, Pass, Request
from gqa_fuser.layouts.choose import lay_out
from gqa_fuser.layouts.genai.options import captures
from gqa_fuser.layouts.package import LaidOut, LayoutJob
from gqa_fuser.lower.attention import AttentionPass
from gqa_fuser.lower.cache_layout import find_restoring
from gqa_fuser.lower.caller import CallerPass, with_token_inputs
from gqa_fuser.lower.release_gates import with_runtime_guards, without_runtime_guards
from gqa_fuser.lower.risks import model_risks
from gqa_fuser.options import Options, Progress
from gqa_fuser.quantization import loss
from gqa_fuser.quantization.calibration import CacheQuantization
from gqa_fuser.report import DimsReport, FuseReport, InspectReport, Scenario, UnfuseReport, VerifyReport
from gqa_fuser.runtime.kernel import find_target
from gqa_fuser.runtime.session import CPU, CannotRun
from gqa_fuser.transforms.compaction.moves import without_moves
from gqa_fuser.transforms.compaction.rewrite import CompactionPass
from gqa_fuser.transforms.last_token.selection import LastTokenPass
from gqa_fuser.transforms.skip_padding.rewrite import SkipPaddingPass
from gqa_fuser.transforms.skips import without_skips
from gqa_fuser.verification.generator import Generator, can_generate
from gqa_fuser.verification.loss import MOST_GIVEN_TOKENS, Reference, fits_in_memory
from gqa_fuser.verification.rewritten import check_whole
from gqa_fuser.verification.whole import compare_models

# Each takes the model that the one before it wrote.
PASSES: Sequence[type[Pass]] = (
    AttentionPass,
    NormsPass,
    LastTokenPass,
    SkipPaddingPass,
    CompactionPass,
    WebGpuAndPass,
    CapturePass,
    DimensionsPass,  # while the operators still read the caches, whose sizes they prove
    CallerPass,
    CsePass,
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
    original: Decoder
    request: Request
    report: FuseReport
    model: Model | None = None  # None if a pass stopped the run
    blocks: Sequence[AttentionBlock] = ()  # the fused layers, which a layout describes to its consumer

    def job(self, output: Path, name: str | None = None) -> LayoutJob:
        assert self.model
        request = self.request
        return LayoutJob(
            self.model, self.original.facts, self.blocks, request.config, request.options, self.report, output, name
        )


def wanted_passes(options: Options) -> list[type[Pass]]:
    """Raises UsageError for options that no model could have."""
    wanted = [kind for kind in PASSES if kind.is_wanted(options)]
    loss.wanted_lossy_passes(options)
    return wanted


def request_for(subject: Decoder, options: Options, progress: Progress) -> Request:
    """For the caller that the options name. A folder's config may then name a consumer."""
    return Request(options, declared_caller(options), Config.beside(subject.model.path), progress)


def _capturing(request: Request) -> Request:
    caller = request.caller if request.caller.shares_buffers else SHARED_BUFFER
    return replace(request, options=replace(request.options, graph_capture=True), caller=caller)


def inspect_graph(subject: Decoder, request: Request) -> InspectReport:
    if request.options.graph_capture is None and captures(subject, request.options):
        with suppress(CannotCapture):
            return inspect_graph(subject.afresh(), _capturing(request))
    first, *_ = wanted_passes(request.options)
    subject, options, _ = loss.with_float_cache(_prepared(subject, request.options), request.options)
    subject = readable(subject, options.roles)
    report = first(subject, replace(request, options=options, writes=False)).report(blank_report(subject, options))
    return InspectReport(**vars(with_token_inputs(report, subject.facts, request.caller)))


def fuse_graph(original: Decoder, request: Request) -> Fused:
    """A model that is captured stays so if it can."""
    if request.options.graph_capture is not None or not captures(original, request.options):
        return _fuse_graph(original, request)
    try:
        return _fuse_graph(original, _capturing(request))
    except CannotCapture as error:
        warning = f"Graph capture is turned off: {error.reason}."
    fused = _fuse_graph(original.afresh(), request)
    return replace(fused, report=replace(fused.report, warnings=(*fused.report.warnings, warning)))


def _fuse_graph(whole: Decoder, request: Request) -> Fused:
    given, options, cache = loss.with_float_cache(_prepared(whole, request.options), request.options)
    request = replace(request, options=options)
    original = readable(given, options.roles)
    subject = original
    report = replace(blank_report(subject, options), nodes_before=whole.model.node_count)
    blocks: list[AttentionBlock] = []
    is_changed = original is not given  # otherwise than by fusing layers, or by declarations
    for kind in wanted_passes(options):
        if not kind.applies_to(subject.model, request):
            continue
        step = kind(subject, request)
        if step.stops:
            return Fused(original, request, step.report(report))
        model = step.rewrite()
        if model is not subject.model or kind is AttentionPass:  # which has added its decompositions to the analysis
            is_changed = is_changed or kind not in (AttentionPass, CallerPass, CsePass, DimensionsPass)
            subject = subject.rewritten_as(model)
        if options.verify:
            step.check(subject)
        report = step.report(report)
        if isinstance(step, AttentionPass):
            blocks = step.blocks
    del step  # its analysis is large, and the comparison needs the room
    require_loadable(subject.model)
    is_kept = not is_changed and all(layer.status != "fused" for layer in report.layers)
    if is_kept and given is not whole and not (report.dims or options.kv_cache or options.precision):
        # What was taken out to read the model has only been put back, under other names.
        return Fused(original, request, replace(report, nodes_after=report.nodes_before), whole.model, blocks)
    if report.verification or (options.verify and (is_changed or subject.model.node_count != given.model.node_count)):
        report = loss.with_rounding_loss(_compared(given, subject, report, request.progress), given, subject, request)
    subject, report = _shrunk(subject, request, report, blocks, cache)
    model = with_runtime_guards(subject.facts, request.caller)
    return Fused(original, request, replace(report, nodes_after=model.node_count), model, blocks)


def _shrunk(
    exact: Decoder,
    request: Request,
    report: FuseReport,
    blocks: Sequence[AttentionBlock],
    cache: CacheQuantization | None,
) -> tuple[Decoder, FuseReport]:
    """The lossy passes change the cache's type, so the nodes around it are made again after them."""
    if not loss.wanted_lossy_passes(request.options):
        return exact, report
    bare = without_shims(exact.facts)
    shrunk, report = loss.shrink(exact.rewritten_as(bare), request, report, blocks, cache)
    shrunk = shrunk.rewritten_as(CallerPass(shrunk, request).rewrite())
    require_loadable(shrunk.model)
    return shrunk, report


def _prepared(subject: Decoder, options: Options) -> Decoder:
    """As its layers compute, for a caller who only appends. It can still be run, in any release."""
    return _unstacked(without_additions(subject, options.roles), options)


def without_additions(subject: Decoder, roles: Mapping[str, str], keeps: Collection[Tensor] = ()) -> Decoder:
    """Without what an earlier run has added for its caller and its runtime, unless that starts at one of `keeps`."""
    model = without_runtime_guards(without_shims(subject.facts, keeps, list(find_restoring(subject.facts))))
    return subject if model is subject.model else Decoder.given(model, roles)


def _unstacked(subject: Decoder, options: Options) -> Decoder:
    model = unstacked(subject.model, Config.beside(subject.model.path))
    return subject if model is subject.model else Decoder.given(model, options.roles)


def readable(subject: Decoder, roles: Mapping[str, str]) -> Decoder:
    """Without the nodes that move or drop padding, so that its layers can be read. It is then no model to run."""
    for strip in (without_skips, without_moves):
        model = strip(subject.facts)
        subject = subject if model is subject.model else Decoder.given(model, roles)
    return subject


def packaged(job: LayoutJob) -> tuple[LaidOut, FuseReport]:
    """The layout's files, and the report with the layout's part."""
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
    """The loss of one model against another, both on the CPU."""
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
    """The axes of one token: none for an id."""
    tokens = facts.signature.tokens
    return facts[tokens].dims[2:] if tokens else None


def blank_report(original: Decoder, options: Options) -> FuseReport:
    """What is known before any pass has added its part."""
    return FuseReport(
        target=find_target(options.target).name,
        layers=(),
        nodes_before=original.model.node_count,
        oldest_onnxruntime=None,
        newest_onnxruntime=None,
        max_positions=None,
        max_positions_source=None,
        shared_buffer=False,
        restrictions=(),
        hazards=(),
        warnings=(),
        signature=describe_inputs(original.facts),
    )


def require_loadable(rewritten: Model) -> None:
    try:
        validate(rewritten)
    except InputError as error:
        raise VerificationError(
            f"The rewritten model does not load ({error.__cause__ or error}). This is a fault in gqa-fuser."
        ) from error


def _compared(original: Decoder, rewritten: Decoder, report: FuseReport, progress: Progress) -> FuseReport:
    compared = check_whole(original.facts, rewritten.facts, model_risks(rewritten.facts) or (), progress)
    verification = "; ".join(filter(None, (report.verification, compared.summary)))
    return replace(report, scenarios=compared.scenarios, verification=verification)
