"""The commands, as functions: load -> lift -> plan -> emit -> dims -> verify -> save."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from gqa_fuser.errors import InputError, UsageError, VerificationError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import Model, Source, load
from gqa_fuser.files.validate import validate
from gqa_fuser.graph.index import Index
from gqa_fuser.layouts import genai, transformers_js
from gqa_fuser.layouts import plain as folder
from gqa_fuser.layouts.package import Job, Package
from gqa_fuser.options import Options, Progress
from gqa_fuser.ort import record as metadata
from gqa_fuser.ort import session
from gqa_fuser.ort.releases import parse_version, show
from gqa_fuser.passes.attention.analysis import Analysis, analyse, count_nodes, quantizes_activations
from gqa_fuser.passes.attention.check import LayerVerifier
from gqa_fuser.passes.attention.lower.emit import emit
from gqa_fuser.passes.attention.restrictions import restrictions
from gqa_fuser.passes.attention.settings import Settings, resolve
from gqa_fuser.passes.dimensions.check import repair
from gqa_fuser.passes.last_token.check import verify_heads
from gqa_fuser.passes.last_token.find import find_heads
from gqa_fuser.passes.last_token.rewrite import keep_last_token
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import DimsReport, FuseReport, InspectReport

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
    settings = resolve(options or Options())
    return analyse(load(model), settings, progress or _quiet, strict=False).report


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
    options, tick = options or Options(), progress or _quiet
    settings, path = resolve(options), None if output is None else Path(output)
    if options.layout and (path is None or folder.is_file_name(path)):
        raise UsageError(f"--layout {options.layout} writes a folder. Give an output that does not end in .onnx.")
    original = load(model)
    if path:
        write.check(folder.plain(original, path, Config()), original, force)
    analysis = analyse(original, settings, tick, strict=True)
    replaced = {plan.block.existing for plan in analysis.plans.values() if not plan.is_kept}
    hazards = tuple(hazard for node, found in analysis.hazards.items() if node not in replaced for hazard in found)
    fields = {field.name: getattr(analysis.report, field.name) for field in dataclasses.fields(FuseReport)}
    report = replace(FuseReport(**fields), hazards=hazards)
    if not analysis.plans or hazards:
        return Result(original, report)

    fused, report = _rewrite(analysis, report, options, settings, tick)
    if path is None:
        return Result(fused, report)
    blocks = [plan.block for plan in analysis.plans.values()]
    package = _package(Job(fused, analysis.evaluator.facts, blocks, analysis.config, options, report, path))
    tick("Writing", 0, 1)
    written = write.save(package.model, package.destination, force)
    warnings = report.warnings + package.warnings
    return Result(
        package.model, replace(report, warnings=warnings, cache_bytes=package.cache_bytes, output=str(written))
    )


def dims(
    model: Source, output: PathLike | None = None, *, rename: Mapping[str, str] | None = None, force: bool = False
) -> Result[DimsReport]:
    """Check the declared dimensions. The result holds the repaired model, which is also written to any `output`."""
    original = load(model)
    repaired = repair(Facts(Index(original), optimistic=False), rename)
    written = None
    if output is not None:
        destination = folder.plain(repaired.model, Path(output), Config.beside(original.path))
        written = str(write.save(repaired.model, destination, force))
    return Result(repaired.model, DimsReport(repaired.findings, repaired.renamed, written))


def _rewrite(
    analysis: Analysis, report: FuseReport, options: Options, settings: Settings, tick: Progress
) -> tuple[Model, FuseReport]:
    facts, plans = analysis.evaluator.facts, analysis.plans
    tick("Rewriting", 0, 1)
    mixed = len(plans) < len(report.layers) or quantizes_activations(facts)
    fused = Facts(Index(emit(analysis.evaluator, list(plans.values()), clear_padding=mixed)), optimistic=True)
    if options.verify:
        report = _verified(analysis, Evaluator(fused), report, settings, tick)
    index = _with_last_token(fused, options.verify) if options.last_token_logits else fused.index
    repaired = repair(Facts(index, optimistic=False))
    logits = index.main.outputs[0].name
    findings = [each for each in repaired.findings if not (options.last_token_logits and logits in each.tensors)]
    report = replace(report, nodes_after=count_nodes(index.model), dims=tuple(findings))
    metadata.write(repaired.model.proto, report)
    try:
        validate(repaired.model)
    except InputError as error:
        raise VerificationError(
            f"The rewritten model does not load ({error.__cause__ or error}). This is a fault in gqa-fuser."
        ) from error
    return repaired.model, report


def _with_last_token(fused: Facts, verify: bool) -> Index:
    if (fused[fused.index.main.outputs[0]].shape or ())[1:2] == (1,):
        return fused.index
    heads = find_heads(fused, fused.signature.new)
    if not heads:
        raise UsageError(
            "--last-token-logits found no linear layer that computes the first output from each token alone. "
            "Leave the option out."
        )
    index = Index(keep_last_token(fused, heads))
    if verify:
        verify_heads(heads, Evaluator(Facts(index, optimistic=True)))
    return index


def _verified(
    analysis: Analysis, fused: Evaluator, report: FuseReport, settings: Settings, tick: Progress
) -> FuseReport:
    rewritten = {index: plan for index, plan in analysis.plans.items() if not plan.is_kept}
    needed = settings.kernel.target.features["query_seqlens"].since
    if needed and parse_version(needed) > session.INSTALLED and any(p.form.query_seqlens for p in rewritten.values()):
        raise UsageError(
            f"The installed onnxruntime {show(session.INSTALLED)} cannot run a form for {needed}, so it cannot be "
            "verified. Upgrade onnxruntime, or leave --ort-version out."
        )
    verifier, layers = LayerVerifier(analysis.evaluator, fused), list(report.layers)
    for done, (index, plan) in enumerate(rewritten.items()):
        tick("Verifying", done, len(rewritten))
        limits = restrictions(plan, analysis.evaluator.facts.signature, settings.kernel)
        layers[index] = replace(layers[index], error=verifier.verify(plan, limits, report.shared_buffer))
    errors = [layer.error for layer in layers if layer.error is not None]
    how = ", ".join([f"on the CPU provider of onnxruntime {show(session.INSTALLED)}", *verifier.remarks])
    return replace(
        report, layers=tuple(layers), max_error=max(errors, default=None), verification=how if errors else None
    )


def _package(job: Job) -> Package:
    source = job.config.folder
    from_builder = source is not None and (source / genai.CONFIG).is_file() and genai.runs_on(job.report.target)
    if job.options.layout == "transformers.js":
        return transformers_js.package(job)
    if job.options.layout == "genai" or (from_builder and not folder.is_file_name(job.output)):
        return genai.package(job)
    warnings = () if folder.is_file_name(job.output) else tuple(folder.optimum_warnings(job.config, job.blocks))
    return Package(job.model, folder.plain(job.model, job.output, job.config), warnings)


def _quiet(stage: str, done: int, total: int) -> None:
    pass
