"""The commands, as functions. `fuse` reads a model, runs the passes on it, lays the result out and saves it."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from gqa_fuser.errors import InputError, UsageError, VerificationError
from gqa_fuser.facts.derive import derive
from gqa_fuser.facts.describe import describe_inputs
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import Source, load
from gqa_fuser.files.validate import validate
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts import plain
from gqa_fuser.layouts.choose import lay_out
from gqa_fuser.layouts.package import Job
from gqa_fuser.options import Options, Progress
from gqa_fuser.ort.session import provider_name
from gqa_fuser.passes.attention.block import AttentionBlock
from gqa_fuser.passes.attention.fusion import AttentionPass
from gqa_fuser.passes.attention.restrictions import model_risks
from gqa_fuser.passes.base import Pass, Request, Subject
from gqa_fuser.passes.dimensions.declarations import DimensionsPass
from gqa_fuser.passes.dimensions.repair import repair
from gqa_fuser.passes.last_token.selection import LastTokenPass
from gqa_fuser.report import DimsReport, FuseReport, InspectReport, VerifyReport
from gqa_fuser.verification.rewritten import check_whole
from gqa_fuser.verification.whole import compare_models

# Each takes the model that the one before it wrote.
PASSES: Sequence[type[Pass]] = (
    AttentionPass,
    LastTokenPass,
    DimensionsPass,
)

PathLike = str | os.PathLike[str]
R = TypeVar("R", FuseReport, DimsReport)


class Result(Generic[R]):
    """A model and the report on it."""

    def __init__(self, model: Model, report: R) -> None:
        self._model = model
        self.report: R = report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights, which are read from the input when this is first used."""
        return self._model.whole()


def inspect(model: Source, options: Options | None = None, *, progress: Progress | None = None) -> InspectReport:
    """What `fuse` would do, and what the target would get wrong in the model as it is. Writes nothing."""
    options = options or Options()
    first, *_ = _wanted_passes(options)
    subject = Subject.given(load(model), options.roles)
    request = Request(options, Config.beside(subject.model.path), progress or _quiet, writes=False)
    report = first(subject, request).report(_blank_report(subject))
    return InspectReport(**vars(report))


def fuse(
    model: Source,
    output: PathLike | None = None,
    options: Options | None = None,
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> Result[FuseReport]:
    """Replace each attention layer with GroupQueryAttention. The argument is left unchanged.

    `output` is written unless no layer was fused, or a node that the target gets wrong would remain. The result then
    holds the model as it was.
    """
    options = options or Options()
    passes = _wanted_passes(options)
    path = None if output is None else Path(output)
    if options.layout and (path is None or plain.is_file_name(path)):
        raise UsageError(f"--layout {options.layout} writes a folder. Give an output that does not end in .onnx.")
    original = Subject.given(load(model), options.roles)
    if path:
        write.check(plain.plain(original.model, path, Config()), original.model, force)
    request = Request(options, Config.beside(original.model.path), progress or _quiet)

    outcome = _run(passes, original, request)
    if outcome.rewritten is None:
        return Result(original.model, outcome.report)
    result = outcome.rewritten.model
    _require_loadable(result)
    report = replace(outcome.report, nodes_after=result.node_count)
    if report.verification:
        report = _compared(original, outcome.rewritten, report, request)
    if path is None:
        return Result(result, report)
    return _saved(Job(result, original.facts, outcome.blocks, request.config, options, report, path), request, force)


def dims(
    model: Source,
    output: PathLike | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    force: bool = False,
    roles: Mapping[str, str] | None = None,
) -> Result[DimsReport]:
    """Check the declared dimensions. The result holds the repaired model, which is also written to any `output`."""
    original = load(model)
    config = Config.beside(original.path)
    repaired = repair(derive(original, roles, optimistic=False), config, rename)
    written = None
    if output is not None:
        destination = plain.plain(repaired.model, Path(output), config)
        written = str(write.save(repaired.model, destination, force))
    return Result(repaired.model, DimsReport(repaired.findings, repaired.renamed, written))


def verify(original: Source, fused: Source, *, provider: str = "cpu", progress: Progress | None = None) -> VerifyReport:
    """Compare the outputs of unpadded tokens. The original runs on the CPU provider, and `fused` on `provider`."""
    provider = provider_name(provider)
    before = load(original)
    after = derive(load(fused))
    record = after.recorded.record
    original_facts = derive(before, remembered=record.roles if record else None)
    return compare_models(original_facts, after, model_risks(after), provider, progress or _quiet)


def _wanted_passes(options: Options) -> list[type[Pass]]:
    return [kind for kind in PASSES if kind.is_wanted(options)]


@dataclass(frozen=True)
class _Outcome:
    rewritten: Subject | None  # None if a pass stopped the run
    report: FuseReport
    blocks: Sequence[AttentionBlock] = ()  # the fused layers, which a layout describes to its consumer


def _run(passes: Sequence[type[Pass]], subject: Subject, request: Request) -> _Outcome:
    report = _blank_report(subject)
    blocks: list[AttentionBlock] = []
    for kind in passes:
        step = kind(subject, request)
        if step.stops:
            return _Outcome(None, step.report(report))
        subject = subject.rewritten_as(step.rewrite())
        if request.options.verify:
            step.check(subject)
        report = step.report(report)
        if isinstance(step, AttentionPass):
            blocks = step.blocks
    return _Outcome(subject, report, blocks)


def _blank_report(original: Subject) -> FuseReport:
    """What is known before any pass has added its part."""
    return FuseReport(
        target="",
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


def _require_loadable(rewritten: Model) -> None:
    try:
        validate(rewritten)
    except InputError as error:
        raise VerificationError(
            f"The rewritten model does not load ({error.__cause__ or error}). This is a fault in gqa-fuser."
        ) from error


def _compared(original: Subject, rewritten: Subject, report: FuseReport, request: Request) -> FuseReport:
    risks = model_risks(rewritten.facts) or ()
    compared = check_whole(original.facts, rewritten.facts, risks, request.progress)
    return replace(report, scenarios=compared.scenarios, verification=f"{report.verification}; {compared.summary}")


def _saved(job: Job, request: Request, force: bool) -> Result[FuseReport]:
    package = lay_out(job)
    request.progress("Writing", 0, 1)
    written = write.save(package.model, package.destination, force)
    warnings = job.report.warnings + package.warnings
    report = replace(job.report, warnings=warnings, cache_bytes=package.cache_bytes, output=str(written))
    return Result(package.model, report)


def _quiet(stage: str, done: int, total: int) -> None:
    pass
