"""The report of `inspect`."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.cli.text.graphs import graph_table, sections
from gqa_fuser.cli.text.layers import counted, features_of, form_text, numbers
from gqa_fuser.cli.text.shared import field, table
from gqa_fuser.cli.text.signature import signature_lines
from gqa_fuser.cli.text.terms import findings_lines, terms_lines
from gqa_fuser.report import Attention, FuseReport, Graph, InspectReport, Layer, Placement


def inspect_lines(report: InspectReport) -> Iterator[str]:
    yield from _plan_lines(report)
    if report.placement:
        yield ""
        yield from _placement_lines(report.placement)


def _placement_lines(placement: Placement) -> Iterator[str]:
    sentences = []
    for provider, counts in placement.nodes.items():
        operators = ", ".join(f"{count} {op}" for op, count in counts.items())
        sentences.append(f"{provider} ran {sum(counts.values())} nodes: {operators}.")
    yield from field("Placement", sentences)
    copies = f"{placement.copies_to_host} to the host and {placement.copies_from_host} from it, in one step."
    yield from field("Copies", [copies])


def _plan_lines(report: FuseReport) -> Iterator[str]:
    if len(report.graphs) < 2:
        yield from _graph_lines(report)
        return
    yield f"{len(report.graphs)} graphs"
    yield from graph_table(report.graphs, _outcome)
    decoders = {graph.name: graph.report for graph in report.graphs if graph.status != "copied"}
    yield from sections(
        {name: list(_graph_lines(own)) for name, own in decoders.items() if isinstance(own, FuseReport) and own.layers}
    )


def _outcome(graph: Graph) -> str:
    if graph.status == "rewritten" and isinstance(graph.report, FuseReport):
        return "fuse {} of {} layers".format(*counted(graph.report.layers))
    return f"{'leave' if graph.status == 'left' else 'copy'}: {graph.reason}"


def _graph_lines(report: FuseReport) -> Iterator[str]:
    yield from _layer_table(report) if report.layers else ["Found no attention in the model."]
    yield ""
    yield from signature_lines(report.signature)
    details = [*terms_lines(report), *findings_lines(report), *field("Warning", report.warnings)]
    if details:
        yield ""
        yield from details


def _layer_table(report: FuseReport) -> list[str]:
    """Equal layers share a row."""
    indices: dict[tuple[object, ...], list[int]] = {}
    for layer in report.layers:
        indices.setdefault((*_found(layer.attention), _plan(layer)), []).append(layer.index)
    header = ("Layers", "Heads", "KV", "Size", "Type", "Found", f"Plan for {report.target}")
    return table([header, *((numbers(own), *cells) for cells, own in indices.items())])


def _found(attention: Attention | None) -> tuple[object, ...]:
    """The cells from Heads to Found."""
    if attention is None:
        return ("-", "-", "-", "-", "-")
    features = ", ".join(features_of(attention))
    return (attention.heads, attention.kv_heads, attention.head_size, attention.dtype, features or "-")


def _plan(layer: Layer) -> str:
    if layer.attention and layer.form:
        action = "keep" if layer.status == "kept" else "fuse"
        return f"{action}: {form_text(layer.form, layer.attention)}"
    if layer.refusal:
        return f"leave [{layer.refusal.code}]"
    return ""
