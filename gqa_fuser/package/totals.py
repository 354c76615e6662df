"""One report for a folder, from those of its decoders."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from gqa_fuser.report import FuseReport, Graph, Layer, Scenario
from gqa_fuser.runtime.releases import parse_version

T = TypeVar("T")
F = TypeVar("F", bound=FuseReport)


def total(main: F, decoders: Mapping[str, FuseReport], graphs: Iterable[Graph]) -> F:
    """What holds of one graph only, such as the signature, is the main decoder's."""
    reports = list(decoders.values())
    fused = [report for report in reports if report.fused]
    tightest = min(
        (each for each in fused if each.max_positions), key=lambda each: each.max_positions or 0, default=None
    )
    is_written = any(report.nodes_after is not None for report in reports)
    return replace(
        main,
        layers=_layers(decoders),
        nodes_before=sum(report.nodes_before for report in reports),
        nodes_after=sum(report.nodes_after or report.nodes_before for report in reports) if is_written else None,
        oldest_onnxruntime=max(_given(each.oldest_onnxruntime for each in fused), key=parse_version, default=None),
        newest_onnxruntime=min(_given(each.newest_onnxruntime for each in fused), key=parse_version, default=None),
        max_positions=tightest.max_positions if tightest else None,
        max_positions_source=tightest.max_positions_source if tightest else None,
        shared_buffer=bool(fused) and all(report.shared_buffer for report in fused if _takes_a_cache(report)),
        restrictions=_joined(report.restrictions for report in fused),
        kept_by_consumer=_joined(report.kept_by_consumer for report in fused),
        hazards=_joined(report.hazards for report in reports),
        warnings=_joined(report.warnings for report in reports),
        max_error=max(_given(report.max_error for report in reports), default=None),
        dims=tuple(finding for report in reports for finding in report.dims),
        scenarios=named_scenarios({name: report.scenarios for name, report in decoders.items()}),
        graphs=tuple(graphs),
    )


def named_scenarios(by_graph: Mapping[str, Iterable[Scenario]]) -> tuple[Scenario, ...]:
    return tuple(replace(each, graph=name) for name, scenarios in by_graph.items() for each in scenarios)


def _layers(decoders: Mapping[str, FuseReport]) -> tuple[Layer, ...]:
    layers = [replace(layer, graph=name) for name, report in decoders.items() for layer in report.layers]
    return tuple(replace(layer, index=index) for index, layer in enumerate(layers))


def _takes_a_cache(report: FuseReport) -> bool:
    return any(entry.role == "state" for entry in report.signature)


def _given(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def _joined(lists: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(item for items in lists for item in items))
