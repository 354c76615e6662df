"""`dims` on a package: repair the declared dimensions of each graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts import plain
from gqa_fuser.package import reports
from gqa_fuser.package.package import Package, StatedRoles
from gqa_fuser.package.writer import writing
from gqa_fuser.pipeline import Result
from gqa_fuser.report import DimsReport, Graph


def repair_package(
    package: Package, output: Path | None, rename: Mapping[str, str], stated: Mapping[str, str], force: bool
) -> Result[DimsReport]:
    """Each renaming goes to the graphs that have that name. The result holds the graph with the most inputs."""
    from gqa_fuser.cleanup.dimensions.repair import dimension_names  # late, since sympy is slow to import

    folder = package.folder
    roles = StatedRoles(stated, package)
    graphs = []
    done: dict[str, DimsReport] = {}
    models: dict[str, Model] = {}
    with writing(package, output, force) as writer:
        for name in package.sources:
            with package.working_on(name):
                model = package.load(name)
                own = {old: new for old, new in rename.items() if not folder or old in dimension_names(model)}
                models[name], report = pipeline.repair_graph(model, own, roles.of(model))
            is_copied = folder is not None and models[name].proto == model.proto
            if writer:
                place, kept_name = writer.target(name)
                destination = plain.plain(models[name], place, Config.beside(model.path), kept_name)
                report = replace(report, output=str(destination.path))
                if not is_copied:
                    writer.put(name, models[name], destination)
            done[name] = report
            reason = "nothing in it needs repair" if is_copied else ""
            graphs.append(Graph(name, "copied" if is_copied else "rewritten", report.ok, reason, report))
        roles.require_all_used()
        main = max(models, key=lambda name: len(models[name].proto.graph.input))
        report = reports.combined(package, done[main], graphs, reports.dims_total)
        if folder and (unknown := rename.keys() - report.renamed.keys()):
            raise UsageError(f"No graph of {folder.root} has a dimension '{min(unknown)}' to rename.")
        if writer:
            report = replace(report, folder=writer.finish())
    return Result(models[main], report)
