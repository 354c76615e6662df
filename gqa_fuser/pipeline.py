"""One graph: run the passes on it, compare the whole, and lay it out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from gqa_fuser.errors import InputError, VerificationError
from gqa_fuser.expand.stacked import unstacked
from gqa_fuser.facts.derive import derive
from gqa_fuser.facts.describe import describe_inputs
from gqa_fuser.files.config import Config
from gqa_fuser.files.validate import validate
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.choose import lay_out
from gqa_fuser.layouts.package import Job, Package
from gqa_fuser.options import Options, Progress
from gqa_fuser.ort.kernel import find_target
from gqa_fuser.passes.attention.block import AttentionBlock
from gqa_fuser.passes.attention.fusion import AttentionPass
from gqa_fuser.passes.attention.restrictions import model_risks
from gqa_fuser.passes.base import Pass, Request, Subject
from gqa_fuser.passes.dimensions.declarations import DimensionsPass
from gqa_fuser.passes.dimensions.repair import repair
from gqa_fuser.passes.last_token.selection import LastTokenPass
from gqa_fuser.report import DimsReport, FuseReport, InspectReport, UnfuseReport, VerifyReport
from gqa_fuser.verification.rewritten import check_whole
from gqa_fuser.verification.whole import compare_models

# Each takes the model that the one before it wrote.
PASSES: Sequence[type[Pass]] = (
    AttentionPass,
    LastTokenPass,
    DimensionsPass,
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
        return self._model.whole()


@dataclass(frozen=True)
class Fused:
    original: Subject
    request: Request
    report: FuseReport
    model: Model | None = None  # None if a pass stopped the run
    blocks: Sequence[AttentionBlock] = ()  # the fused layers, which a layout describes to its consumer

    def job(self, output: Path, name: str | None = None) -> Job:
        assert self.model
        request = self.request
        return Job(
            self.model, self.original.facts, self.blocks, request.config, request.options, self.report, output, name
        )


def wanted_passes(options: Options) -> list[type[Pass]]:
    """Raises UsageError for options that no model could have."""
    return [kind for kind in PASSES if kind.is_wanted(options)]


def inspect_graph(subject: Subject, options: Options, progress: Progress) -> InspectReport:
    first, *_ = wanted_passes(options)
    subject = _unstacked(subject, options)
    request = Request(options, Config.beside(subject.model.path), progress, writes=False)
    report = first(subject, request).report(blank_report(subject, options))
    return InspectReport(**vars(report))


def fuse_graph(original: Subject, options: Options, progress: Progress) -> Fused:
    original = _unstacked(original, options)
    request = Request(options, Config.beside(original.model.path), progress)
    subject = original
    report = blank_report(subject, options)
    blocks: list[AttentionBlock] = []
    for kind in wanted_passes(options):
        step = kind(subject, request)
        if step.stops:
            return Fused(original, request, step.report(report))
        subject = subject.rewritten_as(step.rewrite())
        if options.verify:
            step.check(subject)
        report = step.report(report)
        if isinstance(step, AttentionPass):
            blocks = step.blocks
    del step  # its analysis is large, and the comparison needs the room
    require_loadable(subject.model)
    report = replace(report, nodes_after=subject.model.node_count)
    if report.verification:
        report = _compared(original, subject, report, progress)
    return Fused(original, request, report, subject.model, blocks)


def _unstacked(subject: Subject, options: Options) -> Subject:
    model = unstacked(subject.model, Config.beside(subject.model.path))
    return subject if model is subject.model else Subject.given(model, options.roles)


def packaged(job: Job) -> tuple[Package, FuseReport]:
    """The layout's files, and the report with the layout's part."""
    package = lay_out(job)
    destination = package.destination
    report = replace(
        job.report,
        warnings=job.report.warnings + package.warnings,
        cache_bytes=package.cache_bytes,
        consumer=package.consumer,
        kept_by_consumer=tuple(each.code for each in job.report.restrictions if each.code in package.keeps),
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
    record = after.recorded.record
    before = derive(original, remembered=record.roles if record else None)
    return compare_models(before, after, model_risks(after), provider, progress)


def blank_report(original: Subject, options: Options) -> FuseReport:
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


def _compared(original: Subject, rewritten: Subject, report: FuseReport, progress: Progress) -> FuseReport:
    compared = check_whole(original.facts, rewritten.facts, model_risks(rewritten.facts) or (), progress)
    return replace(report, scenarios=compared.scenarios, verification=f"{report.verification}; {compared.summary}")
