"""`unfuse` on a package: rewrite each graph, and keep a folder that onnxruntime-genai ran runnable."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.standard_ops import non_standard
from gqa_fuser.layouts import plain
from gqa_fuser.layouts.choose import left_behind
from gqa_fuser.layouts.genai import existing_config as genai_files
from gqa_fuser.layouts.genai.json_values import CONFIG
from gqa_fuser.layouts.genai.unfused_config import edited_config
from gqa_fuser.package import cache_partners, reports
from gqa_fuser.package.package import Package
from gqa_fuser.package.writer import Writer, writing
from gqa_fuser.pipeline import Result
from gqa_fuser.report import Graph, UnfuseReport
from gqa_fuser.unfusing.graph import UnfuseJob, unfuse_graph

_SPARE_NAME = "decoder.onnx"  # if genai_config.json has another graph under the usual name


def unfuse_package(package: Package, output: Path | None, job: UnfuseJob, force: bool) -> Result[UnfuseReport]:
    """The result holds the rewritten graph with the most inputs."""
    done: dict[str, UnfuseReport] = {}
    models: dict[str, Model] = {}
    with writing(package, output, force) as writer:
        for name in package.sources:
            progress = package.progress_of(name, job.progress)
            own_job = replace(job, to_folder=writer is not None and writer.is_folder, progress=progress)
            with package.working_on(name):
                models[name], done[name] = _unfuse(name, package.load(name), own_job, writer)
        if package.folder:
            _require_agreeing_caches(package.folder, done)
        main = max(models, key=lambda name: (bool(done[name].replaced), len(models[name].proto.graph.input)))
        graphs = [_graph(name, report) for name, report in done.items()]
        report = reports.combined(package, done[main], graphs, reports.unfuse_total)
        if writer and report.replaced:
            report = replace(report, folder=writer.finish())
    return Result(models[main], report)


def _unfuse(name: str, original: Model, job: UnfuseJob, writer: Writer | None) -> tuple[Model, UnfuseReport]:
    if writer:
        writer.check_early(original)
    model, report = unfuse_graph(original, job)
    if writer is None or not report.replaced:
        return model, report
    output, kept_name = writer.target(name)
    destination = _destination(model, report, output, kept_name)
    if kept_name is None:
        report = replace(report, warnings=(*report.warnings, *left_behind(original.path, destination)))
    job.progress("Writing", 0, 1)
    writer.put(name, model, destination)
    return model, replace(report, output=str(destination.path))


def _destination(model: Model, report: UnfuseReport, output: Path, kept_name: str | None) -> Destination:
    """Where the graph goes, with an edited genai_config.json if it is that config's decoder."""
    config = Config.beside(model.path)
    destination = plain.plain(model, output, config, kept_name)
    if kept_name:
        is_edited = GQA in report.replaced and genai_files.is_named_decoder(config, model.path)
        return replace(destination, extras={CONFIG: edited_config(config, report)} if is_edited else {})
    is_for_genai = config.folder is not None and (config.folder / CONFIG).is_file()
    if not destination.is_folder or not is_for_genai or genai_files.is_other_graph(config, model.path):
        return destination
    others = genai_files.other_files(config)
    name = _SPARE_NAME if plain.MODEL in others else plain.MODEL
    destination = plain.plain(model, output, config, name)
    return replace(destination, extras={**destination.extras, **others, CONFIG: edited_config(config, report, name)})


def _require_agreeing_caches(folder: Folder, done: Mapping[str, UnfuseReport]) -> None:
    changed = [name for name, report in done.items() if GQA in report.replaced]
    kept = [name for name in folder.graphs if changed and _keeps_the_operator(folder.root / name, done.get(name))]
    if kept:
        ports = cache_partners.read_ports({name: folder.root / name for name in folder.graphs})
        cache_partners.require_unfused_together(changed, kept, ports)


def _keeps_the_operator(path: Path, report: UnfuseReport | None) -> bool:
    with suppress(InputError):  # a graph that cannot be loaded takes no cache
        return GQA in (report.remaining if report else non_standard(load(path)))
    return False


def _graph(name: str, report: UnfuseReport) -> Graph:
    if report.replaced:
        return Graph(name, "rewritten", report.ok, report=report)
    if report.remaining:
        return Graph(name, "left", False, "none of its operators can be unfused", report)
    return Graph(name, "copied", True, "it has only standard operators", report)
