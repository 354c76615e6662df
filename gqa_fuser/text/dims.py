"""The report of `dims`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gqa_fuser.report import DimFinding, DimsReport, Graph
from gqa_fuser.text.formatting import field, first_and_others, graph_table, sections, written_line


def dims_lines(report: DimsReport) -> Iterator[str]:
    yield _counts(report)
    if len(report.graphs) > 1:
        yield from graph_table(report.graphs, _outcome)
        own = {graph.name: graph.report for graph in report.graphs}
        yield from sections({name: list(_findings(each)) for name, each in own.items() if isinstance(each, DimsReport)})
        yield ""
    else:
        yield from _findings(report)
    if report.output:
        yield from field("Renamed", (f"{old} -> {new}" for old, new in report.renamed.items()))
        yield written_line(report.folder or report.output)
    elif report.findings:
        yield "Pass -o OUT to write a repaired model."


def _outcome(graph: Graph) -> str:
    return _counts(graph.report) if isinstance(graph.report, DimsReport) else graph.reason


def _counts(report: DimsReport) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    return f"{counts['false']} false, {counts['unknown']} unknown, {counts['note']} unconventional"


def _findings(report: DimsReport) -> Iterator[str]:
    for severity in ("false", "unknown", "note"):
        texts = [_finding(finding) for finding in report.findings if finding.severity == severity]
        yield from field(severity.capitalize(), texts)


def _finding(finding: DimFinding) -> str:
    text = f"{_place(finding)}: {finding.message}"
    if finding.severity != "false":  # the message of a false one has both sizes already
        text += f" ({_change(finding)})"
    if finding.example:
        sizes = ", ".join(f"{name}={value}" for name, value in finding.example.items())
        text += f"; they differ at {sizes}"
    return text


def _place(finding: DimFinding) -> str:
    place = first_and_others(finding.tensors)
    if finding.axis is not None:
        place += f", axis {finding.axis}"
    return place


def _change(finding: DimFinding) -> str:
    if finding.actual:
        return f"'{finding.declared}' -> {finding.actual}"
    return f"'{finding.declared}'"
