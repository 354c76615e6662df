"""The report on a package, from the reports on its graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

import onnx

from gqa_fuser.files.locate import find_model
from gqa_fuser.files.read import stored_size
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.layouts.dtypes import DTYPES, split_name
from gqa_fuser.package.package import Package
from gqa_fuser.package.writer import Written
from gqa_fuser.report import DimsReport, FuseReport, Graph, Layer, ModelFile, Scenario, UnfuseReport
from gqa_fuser.runtime.releases import parse_version

T = TypeVar("T")
R = TypeVar("R", FuseReport, UnfuseReport, DimsReport)


def combined(package: Package, main: R, graphs: Sequence[Graph], total: Callable[[R, Sequence[Graph]], R]) -> R:
    """The main graph's report, with the totals of a folder and an entry for each graph.

    A package of one has its graph's own report, so its entry repeats none of that.
    """
    if package.folder is None:
        (graph,) = graphs
        if graph.status == "converted":
            return replace(main, graphs=(Graph(graph.name, graph.status, graph.ok),))
        status: Literal["rewritten", "left"] = "rewritten" if graph.status == "rewritten" else "left"
        return replace(main, graphs=(Graph(graph.name, status, main.ok and graph.ok),))
    entries = {name: Graph(name, "copied", True, "--only leaves it out") for name in package.folder.graphs}
    entries |= {name: Graph(name, "omitted", True, reason) for name, reason in package.omitted.items()}
    entries |= {graph.name: graph for graph in graphs}
    return replace(total(main, graphs), graphs=tuple(entries.values()))


def fuse_total(main: FuseReport, graphs: Sequence[Graph]) -> FuseReport:
    """The totals over the decoders. What holds of one graph only, such as the signature, is the main decoder's."""
    decoders = _own_reports([graph for graph in graphs if graph.status != "copied"], FuseReport)
    converted = {graph.name for graph in graphs if graph.status == "converted"}
    reports = list(decoders.values())
    fused = [report for report in reports if report.fused]
    tightest = min(
        (each for each in fused if each.max_positions), key=lambda each: each.max_positions or 0, default=None
    )
    is_written = any(report.nodes_after is not None for report in reports)
    changed = [report for report in reports if report.fused or report.nodes_after is not None]
    return replace(
        main,
        layers=_layers({name: each for name, each in decoders.items() if name not in converted}),
        nodes_before=sum(report.nodes_before for report in reports),
        nodes_after=sum(report.nodes_after or report.nodes_before for report in reports) if is_written else None,
        oldest_onnxruntime=max(_given(each.oldest_onnxruntime for each in changed), key=parse_version, default=None),
        newest_onnxruntime=min(_given(each.newest_onnxruntime for each in fused), key=parse_version, default=None),
        max_positions=tightest.max_positions if tightest else None,
        max_positions_source=tightest.max_positions_source if tightest else None,
        shared_buffer=bool(fused) and all(report.shared_buffer for report in fused if _takes_a_cache(report)),
        restrictions=_joined(report.restrictions for report in changed),
        kept_by_consumer=_joined(report.kept_by_consumer for report in changed),
        hazards=_joined(report.hazards for report in reports),
        warnings=_joined(report.warnings for report in reports),
        max_error=max(_given(report.max_error for report in reports), default=None),
        dims=tuple(finding for report in reports for finding in report.dims),
        scenarios=named_scenarios({name: report.scenarios for name, report in decoders.items()}),
    )


def unfuse_total(main: UnfuseReport, graphs: Sequence[Graph]) -> UnfuseReport:
    """The totals over all graphs. What holds of one graph only, such as the opset, is the main graph's."""
    by_graph = _own_reports(graphs, UnfuseReport)
    reports = list(by_graph.values())
    nodes_after = sum(report.nodes_after or report.nodes_before for report in reports)
    return replace(
        main,
        replaced=_summed(report.replaced for report in reports),
        remaining=_summed(report.remaining for report in reports),
        left=tuple(node for report in reports for node in report.left),
        nodes_before=sum(report.nodes_before for report in reports),
        nodes_after=nodes_after if main.replaced else None,
        restrictions=_joined(report.restrictions for report in reports),
        verified=main.verified and all(report.verified for report in reports if report.replaced),
        scenarios=named_scenarios({name: report.scenarios for name, report in by_graph.items()}),
        warnings=_joined(report.warnings for report in reports),
        dims=tuple(finding for report in reports for finding in report.dims),
    )


def dims_total(main: DimsReport, graphs: Sequence[Graph]) -> DimsReport:
    reports = _own_reports(graphs, DimsReport).values()
    return replace(
        main,
        findings=tuple(finding for report in reports for finding in report.findings),
        renamed={old: new for report in reports for old, new in report.renamed.items()},
    )


def of_all_precisions(by_dtype: Mapping[str, FuseReport]) -> FuseReport:
    """The first report on a graph, with what its other precisions need and warn of. Their losses go by file."""
    first, *_ = reports = list(by_dtype.values())
    runs = _given(report.final_run for report in reports)
    warnings = [
        warning if warning in first.warnings else f"In {dtype}: {warning}"
        for dtype, report in by_dtype.items()
        for warning in report.warnings
    ]
    return replace(
        first,
        oldest_onnxruntime=max(_given(each.oldest_onnxruntime for each in reports), key=parse_version, default=None),
        newest_onnxruntime=min(_given(each.newest_onnxruntime for each in reports), key=parse_version, default=None),
        restrictions=_joined(report.restrictions for report in reports),
        warnings=_joined([warnings]),
        final_run=next((run for run in runs if run.provider is None), runs[0] if runs else None),
    )


def with_files(report: FuseReport, package: Package, made: Mapping[Path, ModelFile], written: Written) -> FuseReport:
    """The report, with an entry for each model file of the output. Those that are not among `made` are copies."""
    files = []
    for path, graph in sorted(written.models.items(), key=lambda each: (each[1], DTYPES.index(split_name(each[0])[1]))):
        source = package.folder.root / graph if package.folder else package.first
        input_size = None if isinstance(source, onnx.ModelProto) else stored_size(find_model(Path(source)))
        _, named = split_name(path)
        copy = ModelFile(str(path), graph, named.name if named.suffix or written.dtypes else None, 0, None)
        files.append(replace(made.get(path, copy), size=stored_size(path), input_size=input_size))
    known = {*written.models.values(), *package.omitted}
    graphs = [
        graph if graph.name in known else replace(graph, status="omitted", reason="a new file has its name")
        for graph in report.graphs
    ]
    warnings = (*report.warnings, *written.warnings)
    return replace(report, graphs=tuple(graphs), files=tuple(files), dtypes=written.dtypes, warnings=warnings)


def as_unwritten(report: FuseReport) -> FuseReport:
    """The report on a package of which nothing is written after all."""
    graphs = []
    for graph in report.graphs:
        own = replace(graph.report, output=None) if isinstance(graph.report, FuseReport) else None
        is_undone = graph.status in ("rewritten", "converted")
        graphs.append(replace(graph, status="left" if is_undone else graph.status, report=own))
    return replace(report, nodes_after=None, output=None, graphs=tuple(graphs))


def as_left_for_a_partner(report: FuseReport, reason: str) -> FuseReport:
    """The report on a graph that stays as it is, because of a graph that it shares its cache with."""
    refuse = Refuse(Code.CACHE_PARTNER, reason)
    layers = []
    for layer in report.layers:
        refusal = layer.refusal or refuse.at(layer.node)
        layers.append(replace(layer, status="refused", form=None, notes=(), error=None, refusal=refusal))
    return replace(
        report,
        layers=tuple(layers),
        nodes_after=None,
        oldest_onnxruntime=None,
        newest_onnxruntime=None,
        max_positions=None,
        shared_buffer=False,
        restrictions=(),
        max_error=None,
        verification=None,
        scenarios=(),
        dims=(),
        output=None,
    )


def named_scenarios(by_graph: Mapping[str, Iterable[Scenario]]) -> tuple[Scenario, ...]:
    return tuple(replace(each, graph=name) for name, scenarios in by_graph.items() for each in scenarios)


def _own_reports(graphs: Iterable[Graph], kind: type[T]) -> dict[str, T]:
    return {graph.name: graph.report for graph in graphs if isinstance(graph.report, kind)}


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total.most_common())


def _layers(decoders: Mapping[str, FuseReport]) -> tuple[Layer, ...]:
    layers = [replace(layer, graph=name) for name, report in decoders.items() for layer in report.layers]
    return tuple(replace(layer, index=index) for index, layer in enumerate(layers))


def _takes_a_cache(report: FuseReport) -> bool:
    return any(entry.role == "state" for entry in report.signature)


def _given(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def _joined(lists: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(item for items in lists for item in items))
