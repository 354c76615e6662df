"""The commands, as functions. Each checks its arguments, and then works on one graph or on a folder of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gqa_fuser import arguments, pipeline
from gqa_fuser.analysis.derive import derive
from gqa_fuser.arguments import PathLike
from gqa_fuser.errors import UsageError
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import Folder, resolve
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.layouts import plain
from gqa_fuser.layouts.genai import options as genai_options
from gqa_fuser.options import Options, Progress
from gqa_fuser.package.choosing import decoders_of, one_for_genai
from gqa_fuser.package.fusing import fuse_folder, inspect_folder
from gqa_fuser.package.lone_graph import beside_partners
from gqa_fuser.package.repairing import repair_folder
from gqa_fuser.package.unfusing import unfuse_folder
from gqa_fuser.package.verifying import Compare, find_both, verify_folders
from gqa_fuser.pipeline import Result
from gqa_fuser.report import BenchReport, DimsReport, FuseReport, Graph, InspectReport, UnfuseReport, VerifyReport
from gqa_fuser.runtime.session import CPU, provider_name
from gqa_fuser.unfusing import graph
from gqa_fuser.unfusing.opset import checked_opset
from gqa_fuser.verification import timing, workloads
from gqa_fuser.verification.placement import find_placement

__all__ = ["Result", "bench", "dims", "fuse", "inspect", "unfuse", "verify"]


def inspect(
    model: Source, options: Options | None = None, *, progress: Progress | None = None, provider: str | None = None
) -> InspectReport:
    """What `fuse` would do, and what the target would get wrong in the model as it is. Writes nothing.

    With `provider`, one step is run there, to see where the nodes are placed. Of a folder, that is the main decoder.
    """
    arguments.require_model("model", model)
    options = arguments.checked_options(options)
    progress = arguments.checked_progress(progress)
    pipeline.wanted_passes(options)
    provider = arguments.checked("provider", provider, str | None)
    provider = provider_name(provider) if provider else None
    source = resolve(model, options.only)
    if isinstance(source, Folder):
        report = inspect_folder(source, options, progress)
        facts = derive(load(decoders_of(source)[0]), options.roles) if provider else None
    else:
        subject = Decoder.given(load(source), options.roles)
        facts = derive(subject.model, options.roles) if provider else None
        request = pipeline.request_for(subject, options, progress)
        report = InspectReport(**vars(beside_partners(subject, request, pipeline.inspect_graph(subject, request))))
        report = replace(report, graphs=_alone(subject.model, bool(report.fused), report.ok))
    return replace(report, placement=find_placement(facts, provider)) if facts and provider else report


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
    holds the model as it was. Of a folder with several graphs, it holds the main decoder.
    """
    arguments.require_model("model", model)
    force = arguments.checked("force", force, bool)
    path = arguments.output_path(output)
    options = arguments.checked_options(options)
    progress = arguments.checked_progress(progress)
    pipeline.wanted_passes(options)
    if options.layout and (path is None or plain.is_file_name(path)):
        raise UsageError(f"--layout {options.layout} writes a folder. Give an output that does not end in .onnx.")
    source = resolve(model, options.only, path)
    if isinstance(source, Folder) and options.layout == "genai":
        source = one_for_genai(source)
    if isinstance(source, Folder):
        return fuse_folder(source, path, options, force, progress)
    return _fuse_alone(Decoder.given(load(source), options.roles), path, options, force, progress)


def _fuse_alone(
    original: Decoder, path: Path | None, options: Options, force: bool, progress: Progress
) -> Result[FuseReport]:
    if path:
        write.check(plain.plain(original.model, path, Config()), original.model, force)
    request = pipeline.request_for(original, options, progress)
    if path and not plain.is_file_name(path):
        request = genai_options.for_one_graph(request, original)
    fused = pipeline.fuse_graph(original, request)
    report = beside_partners(original, request, fused.report)
    fused = replace(fused, report=report, model=fused.model if report.fused == fused.report.fused else None)
    model = fused.model or original.model
    if fused.model and path:
        package, report = pipeline.packaged(fused.job(path))
        model = package.model
        progress("Writing", 0, 1)
        write.save(model, package.destination, force)
    return Result(model, replace(report, graphs=_alone(model, fused.model is not None, report.ok)))


def unfuse(
    model: Source,
    output: PathLike | None = None,
    *,
    opset: int | None = None,
    verify: bool = True,
    force: bool = False,
    progress: Progress | None = None,
    only: Sequence[str] = (),
) -> Result[UnfuseReport]:
    """Replace onnxruntime's fused operators with standard ONNX. The argument is left unchanged.

    `output` is written unless no node was replaced. The result then holds the model as it was.
    """
    arguments.require_model("model", model)
    opset = arguments.checked("opset", opset, int | None)
    verify = arguments.checked("verify", verify, bool)
    force = arguments.checked("force", force, bool)
    only = arguments.checked("only", only, Sequence[str])
    path = arguments.output_path(output)
    job = graph.UnfuseJob(checked_opset(opset), verify, arguments.checked_progress(progress))
    source = resolve(model, only, path)
    if isinstance(source, Folder):
        return unfuse_folder(source, path, job, force)
    unfused, report = graph.unfuse_alone(load(source), path, job, force)
    return Result(unfused, replace(report, graphs=_alone(unfused, bool(report.replaced), report.ok)))


def dims(
    model: Source,
    output: PathLike | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    force: bool = False,
    roles: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
) -> Result[DimsReport]:
    """Check the declared dimensions. The result holds the repaired model, which is also written to any `output`."""
    arguments.require_model("model", model)
    rename = arguments.checked("rename", rename, Mapping[str, str] | None)
    force = arguments.checked("force", force, bool)
    roles = arguments.checked("roles", roles, Mapping[str, str] | None)
    only = arguments.checked("only", only, Sequence[str])
    path = arguments.output_path(output)
    source = resolve(model, only, path)
    if isinstance(source, Folder):
        return repair_folder(source, path, rename or {}, roles or {}, force)
    repaired, report = pipeline.repair_graph(load(source), rename, roles)
    if path:
        destination = plain.plain(repaired, path, Config.beside(repaired.path))
        report = replace(report, output=str(write.save(repaired, destination, force)))
    return Result(repaired, replace(report, graphs=_alone(repaired, True, report.ok)))


def verify(
    original: Source,
    fused: Source,
    *,
    provider: str = "cpu",
    progress: Progress | None = None,
    only: Sequence[str] = (),
    lossy: bool = False,
    prompts: PathLike | None = None,
    max_divergence: float | None = None,
) -> VerifyReport:
    """Compare the outputs of unpadded tokens. The original runs on the CPU provider, and `fused` on `provider`.

    With `lossy`, measure how far their next-token distributions are apart instead: on text that the original samples,
    or on each line of the file `prompts`. Of a folder's graphs, the report has the largest loss.
    """
    arguments.require_model("original", original)
    arguments.require_model("fused", fused)
    provider = arguments.checked("provider", provider, str)
    only = arguments.checked("only", only, Sequence[str])
    progress = arguments.checked_progress(progress)
    provider = provider_name(provider)
    lossy = arguments.checked("lossy", lossy, bool)
    prompts = arguments.checked("prompts", prompts, str | None)
    max_divergence = arguments.checked("max_divergence", max_divergence, float | None)
    _require_lossy_arguments(lossy, provider, prompts is not None, max_divergence)
    before, after = find_both(original, fused, only)
    compare: Compare = functools.partial(pipeline.verify_graph, provider=provider, progress=progress)
    if lossy:
        text = Path(prompts) if prompts else None
        compare = functools.partial(pipeline.measure_graph, prompts=text, most=max_divergence)
    if isinstance(before, Folder) or isinstance(after, Folder):
        return verify_folders(before, after, provider, compare)
    model = load(before)
    report = compare(model, load(after))
    return replace(report, graphs=(Graph(_name(model), "compared", report.ok),))


def _require_lossy_arguments(lossy: bool, provider: str, has_prompts: bool, max_divergence: float | None) -> None:
    if not lossy and (has_prompts or max_divergence is not None):
        raise UsageError("--prompts and --max-divergence need --lossy.")
    if lossy and provider != CPU:
        raise UsageError("--lossy runs both models on the CPU. Leave --provider out.")
    if max_divergence is not None and not 0 < max_divergence < math.inf:
        raise UsageError("--max-divergence must be a positive number.")


def bench(
    models: Sequence[Source],
    *,
    contexts: Sequence[int] = workloads.CONTEXTS,
    prompts: Sequence[int] = workloads.PROMPTS,
    rounds: int = 9,
    provider: str = "cpu",
    threads: int = 0,
    progress: Progress | None = None,
    only: Sequence[str] = (),
    batch: int | Sequence[int] = (),
    pad: workloads.Side = "right",
) -> BenchReport:
    """Time one decode step after each of `contexts` tokens, and each of `prompts`, with a batch of 1.

    `batch` adds one batch of prompts, padded on the side `pad`: their lengths, or the number of rows.
    """
    models = arguments.checked("models", models, Sequence[object])
    if contexts is not workloads.CONTEXTS:
        contexts = arguments.checked("contexts", contexts, Sequence[int])
    if prompts is not workloads.PROMPTS:
        prompts = arguments.checked("prompts", prompts, Sequence[int])
    batch = arguments.checked("batch", batch, int | Sequence[int])
    pad = arguments.checked("pad", pad, workloads.Side)
    rounds = arguments.checked("rounds", rounds, int)
    provider = arguments.checked("provider", provider, str)
    threads = arguments.checked("threads", threads, int)
    only = arguments.checked("only", only, Sequence[str])
    progress = arguments.checked_progress(progress)
    graphs: list[Source] = []
    for model in models:
        arguments.require_model("Each of models", model)
        source = resolve(model, only)
        graphs += decoders_of(source) if isinstance(source, Folder) else [source]
    return timing.bench(graphs, timing.BenchJob(contexts, prompts, batch, pad, rounds, provider, threads), progress)


def _name(model: Model) -> str:
    return model.path.name if model.path else ""


def _alone(model: Model, is_rewritten: bool, ok: bool) -> tuple[Graph]:
    return (Graph(_name(model), "rewritten" if is_rewritten else "left", ok),)
