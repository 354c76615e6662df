"""The report of `unfuse`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from gqa_fuser.cli.text.graphs import graph_table, sections
from gqa_fuser.cli.text.shared import field, printable
from gqa_fuser.report import Graph, LeftNode, UnfuseReport


def unfuse_lines(report: UnfuseReport) -> Iterator[str]:
    yield _headline(report)
    if len(report.graphs) > 1:
        yield from graph_table(report.graphs, _outcome)
        own = {graph.name: graph.report for graph in report.graphs}
        yield from sections(
            {name: list(_details(each)) for name, each in own.items() if isinstance(each, UnfuseReport)}
        )
        yield ""
    else:
        yield from _details(report)
    yield f"Wrote {printable(report.folder or report.output)}" if report.output else "Nothing was written."


def _headline(report: UnfuseReport) -> str:
    if not report.replaced:
        return "No operator can be unfused." if report.remaining else "There are only standard operators already."
    sentences = [f"Replaced {_nodes(report.replaced)} with standard ONNX."]
    if report.remaining:
        sentences.append(f"Other runtimes may still reject {_nodes(report.remaining)}.")
    else:
        sentences.append("Only standard operators remain.")
    if report.verified is False:
        sentences.append("Not all of it could be verified.")
    return " ".join(sentences)


def _nodes(counts: Mapping[str, int]) -> str:
    total = sum(counts.values())
    return "1 node" if total == 1 else f"{total:,} nodes"


def _outcome(graph: Graph) -> str:
    return "unfused" if graph.status == "rewritten" else f"copied: {graph.reason}"


def _details(report: UnfuseReport) -> Iterator[str]:
    yield from field("Replaced", _counted(report.replaced))
    yield from field("Not standard", _counted(report.remaining))
    yield from field("Left", _left(report.left))
    if not report.replaced:
        return
    yield from field("Nodes", [f"{report.nodes_before:,} -> {report.nodes_after:,}, in opset {report.opset}"])
    yield from field("Verified", [report.verification or "no, as --no-verify asks"])
    yield from field("Needs", (each.message for each in report.restrictions if each.enforced))
    yield from field("Not checked", (each.message for each in report.restrictions if not each.enforced))
    yield from field("Warning", report.warnings)


def _counted(counts: Mapping[str, int]) -> list[str]:
    return [f"{count:,} {operator}" for operator, count in counts.items()]


def _left(nodes: Sequence[LeftNode]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for each in nodes:
        by_reason.setdefault(each.reason, []).append(each.node)
    for reason, (first, *others) in by_reason.items():
        yield f"{first} and {len(others)} more: {reason}" if others else f"{first}: {reason}"
