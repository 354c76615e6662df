"""`dims`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.cleanup.dimensions.repair import dimension_names
from gqa_fuser.errors import UsageError
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.package.choosing import Roles, naming
from gqa_fuser.package.writer import writing
from gqa_fuser.pipeline import Result
from gqa_fuser.report import DimsReport, Graph


def repair_folder(
    folder: Folder, output: Path | None, rename: Mapping[str, str], stated: Mapping[str, str], force: bool
) -> Result[DimsReport]:
    """A renaming is for the graphs that have that name. The result holds the graph with the most inputs."""
    roles = Roles(stated)
    graphs = {name: Graph(name, "copied", True, "--only leaves it out") for name in folder.graphs}
    reports: dict[str, DimsReport] = {}
    models: dict[str, Model] = {}
    with ExitStack() as stack:
        writer = stack.enter_context(writing(folder, output, force)) if output else None
        for name in folder.selected:
            with naming(name):
                model = load(folder.root / name)
                names = dimension_names(model)
                own = {old: new for old, new in rename.items() if old in names}
                models[name], report = pipeline.repair_graph(model, own, roles.of(model))
            is_changed = models[name].proto != model.proto
            if writer and is_changed:
                writer.put(name, models[name])
            reports[name] = replace(report, output=str(output / name)) if output else report
            reason = "" if is_changed else "nothing in it needs repair"
            graphs[name] = Graph(name, "rewritten" if is_changed else "copied", report.ok, reason, reports[name])
        roles.require_all_used()
        renamed = {old: new for report in reports.values() for old, new in report.renamed.items()}
        for old in sorted(rename.keys() - renamed.keys()):
            raise UsageError(f"No graph of {folder.root} has a dimension '{old}' to rename.")
        if writer:
            writer.finish()
    main = max(models, key=lambda name: len(models[name].proto.graph.input))
    findings = tuple(finding for report in reports.values() for finding in report.findings)
    written = str(output) if output else None
    return Result(models[main], DimsReport(findings, renamed, reports[main].output, tuple(graphs.values()), written))
