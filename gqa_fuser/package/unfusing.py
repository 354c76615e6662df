"""`unfuse`."""

from __future__ import annotations

import functools
import gc
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from gqa_fuser.analysis.derive import derive
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.standard import non_standard
from gqa_fuser.layouts.genai import files as genai_files
from gqa_fuser.layouts.genai.values import CONFIG
from gqa_fuser.layouts.growing_cache import edited_config
from gqa_fuser.options import Progress
from gqa_fuser.package import cache_partners
from gqa_fuser.package.choosing import naming
from gqa_fuser.package.totals import named_scenarios
from gqa_fuser.package.writer import writing
from gqa_fuser.pipeline import Result
from gqa_fuser.report import Graph, UnfuseReport
from gqa_fuser.unfusing.graph import UnfuseJob, unfuse_graph


def unfuse_folder(folder: Folder, output: Path | None, job: UnfuseJob, force: bool) -> Result[UnfuseReport]:
    """The result holds the rewritten graph with the most inputs."""
    reports: dict[str, UnfuseReport] = {}
    models: dict[str, Model] = {}
    with ExitStack() as stack:
        writer = stack.enter_context(writing(folder, output, force)) if output else None
        for name in folder.selected:
            path = folder.root / name
            own_job = replace(
                job, to_folder=output is not None, progress=functools.partial(_progress, job.progress, name)
            )
            with naming(name):
                models[name], reports[name] = unfuse_graph(load(path), own_job)
                if writer and output and reports[name].replaced:
                    own_job.progress("Writing", 0, 1)
                    writer.put(name, models[name], _configs(path, reports[name]))
                    reports[name] = replace(reports[name], output=str(output / name))
            gc.collect()  # an analysis is full of cycles
        _require_agreeing_caches(folder, reports)
        main = max(models, key=lambda name: (bool(reports[name].replaced), len(models[name].proto.graph.input)))
        report = _total(reports[main], reports, [_graph(name, reports.get(name)) for name in folder.graphs])
        if writer and report.replaced:
            writer.finish()
            report = replace(report, folder=str(output))
    return Result(models[main], report)


def _progress(progress: Progress, name: str, stage: str, done: int, total: int) -> None:
    progress(f"{name}: {stage}", done, total)


def _configs(path: Path, report: UnfuseReport) -> dict[str, bytes]:
    config = Config.beside(path)
    if GQA in report.replaced and genai_files.is_named_decoder(config, path):
        return {CONFIG: edited_config(config, report)}
    return {}


def _require_agreeing_caches(folder: Folder, reports: Mapping[str, UnfuseReport]) -> None:
    """A compact cache that `fuse` made of an export's gets the export's layout again."""
    changed = [name for name, report in reports.items() if GQA in report.replaced]
    others = folder.graphs if changed else []
    kept = [name for name in others if _keeps_the_kernel(folder.root / name, reports.get(name))]
    if not kept:
        return
    ends: dict[str, cache_partners.Ends] = {}
    for name in folder.graphs:
        with suppress(InputError):
            ends[name] = cache_partners.Ends.of(derive(load(folder.root / name)), folder.root / name)
    for name, other in itertools.product(changed, kept):
        are_partners = name in cache_partners.fillers(other, ends) or other in cache_partners.fillers(name, ends)
        if are_partners and ends[name].closes_gaps:
            raise UsageError(
                f"{name} shares its cache with {other}, which would keep GroupQueryAttention and lay that cache out "
                "in another way. Unfuse both, or neither."
            )


def _keeps_the_kernel(path: Path, report: UnfuseReport | None) -> bool:
    with suppress(InputError):  # what cannot be loaded takes no cache
        return GQA in (report.remaining if report else non_standard(load(path)))
    return False


def _graph(name: str, report: UnfuseReport | None) -> Graph:
    if report is None:
        return Graph(name, "copied", True, "--only leaves it out")
    if report.replaced:
        return Graph(name, "rewritten", report.ok, report=report)
    if report.remaining:
        return Graph(name, "left", False, "none of its operators can be unfused", report)
    return Graph(name, "copied", True, "it has only standard operators", report)


def _total(main: UnfuseReport, by_graph: Mapping[str, UnfuseReport], graphs: Iterable[Graph]) -> UnfuseReport:
    """What holds of one graph only, such as the opset, is the main one's."""
    reports = list(by_graph.values())
    nodes_after = sum(report.nodes_after or report.nodes_before for report in reports)
    return replace(
        main,
        replaced=_summed(report.replaced for report in reports),
        remaining=_summed(report.remaining for report in reports),
        left=tuple(node for report in reports for node in report.left),
        nodes_before=sum(report.nodes_before for report in reports),
        nodes_after=nodes_after if main.replaced else None,
        restrictions=tuple(dict.fromkeys(each for report in reports for each in report.restrictions)),
        verified=main.verified and all(report.verified for report in reports if report.replaced),
        scenarios=named_scenarios({name: report.scenarios for name, report in by_graph.items()}),
        warnings=tuple(dict.fromkeys(each for report in reports for each in report.warnings)),
        dims=tuple(finding for report in reports for finding in report.dims),
        graphs=tuple(graphs),
    )


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total.most_common())
