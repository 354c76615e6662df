"""The summary of `unfuse`, and the details that `--verbose` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from gqa_fuser.report import Graph, LeftNode, UnfuseReport
from gqa_fuser.text.final_run import final_run_text, not_run_remarks, where_it_ran
from gqa_fuser.text.formatting import field, first_and_others, graph_table, plural, sections, written_line
from gqa_fuser.text.restrictions import restriction_remarks
from gqa_fuser.text.summary import Remark, fitted, graph_rows, largest_error, naming_graphs, verified, wrapped


def unfuse_summary(report: UnfuseReport) -> list[str]:
    head = wrapped(_headline(report))
    own = {"": report}
    if len(report.graphs) > 1:
        head += graph_rows((graph.name, _outcome(graph)) for graph in report.graphs)
        own = {graph.name: graph.report for graph in report.graphs if isinstance(graph.report, UnfuseReport)}
    changed = {name: each for name, each in own.items() if each.replaced}
    remarks = list(_verification(changed))
    if report.remaining:
        remarks.append(Remark(f"Not standard: {', '.join(_counted(report.remaining))}."))
    left = [(name, text) for name, each in own.items() for text in _left(each.left)]
    remarks += [Remark(f"Left: {text}") for text in naming_graphs(left, len(own))]
    remarks += restriction_remarks([rule for each in changed.values() for rule in each.restrictions])
    warnings = dict.fromkeys(warning for each in (report, *changed.values()) for warning in each.warnings)
    remarks += [Remark(f"Warning: {warning}") for warning in warnings]
    return fitted(head, remarks, [_written(report)], len(report.graphs))


def _verification(changed: Mapping[str, UnfuseReport]) -> Iterator[Remark]:
    error = largest_error(scenario for each in changed.values() for scenario in each.scenarios)
    if error is not None:
        yield verified("the result", error, where_it_ran(changed.values()))
    yield from not_run_remarks(changed)
    gaps = [(name, each.verification or "NO (--no-verify)") for name, each in changed.items() if not each.verified]
    yield from (Remark(f"Verified: {text}.") for text in naming_graphs(gaps, len(changed)))


def unfuse_details(report: UnfuseReport) -> Iterator[str]:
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
    yield _written(report)


def _written(report: UnfuseReport) -> str:
    return written_line(report.output and (report.folder or report.output))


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
    return plural(sum(counts.values()), "node")


def _outcome(graph: Graph) -> str:
    return "unfused" if graph.status == "rewritten" else f"copied, since {graph.reason}"


def _details(report: UnfuseReport) -> Iterator[str]:
    yield from field("Replaced", _counted(report.replaced))
    yield from field("Not standard", _counted(report.remaining))
    yield from field("Left", _left(report.left))
    if not report.replaced:
        return
    yield from field("Nodes", [f"{report.nodes_before:,} -> {report.nodes_after:,}, in opset {report.opset}"])
    yield from field("Verified", [report.verification or "no, as --no-verify asks"])
    yield from field("Run", [final_run_text(report.final_run)] if report.final_run else [])
    yield from field("Needs", (each.message for each in report.restrictions if each.enforced))
    yield from field("Not checked", (each.message for each in report.restrictions if not each.enforced))
    yield from field("Warning", report.warnings)


def _counted(counts: Mapping[str, int]) -> list[str]:
    return [f"{count:,} {operator}" for operator, count in counts.items()]


def _left(nodes: Sequence[LeftNode]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for each in nodes:
        by_reason.setdefault(each.reason, []).append(each.node)
    return (f"{first_and_others(names)}: {reason}" for reason, names in by_reason.items())
