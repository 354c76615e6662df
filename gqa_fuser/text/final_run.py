"""Where a finished model was run before it was written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from gqa_fuser.report import FinalRun, FuseReport, UnfuseReport
from gqa_fuser.text.summary import Remark, naming_graphs

_WEIGHTS = {"own": "", "narrow": ", with narrow weights", "staged": ", a few nodes at a time"}


def final_run_text(run: FinalRun) -> str:
    if run.provider is None:
        return f"NO: {run.reason}"
    return f"a prompt and a step, in the graph's own types, on {run.provider}{_WEIGHTS[run.weights]}"


def where_it_ran(reports: Iterable[FuseReport | UnfuseReport]) -> str:
    """A clause such as "run on the CPU". It is empty unless every model ran."""
    reports = [report for report in reports if report.final_run]
    providers = {report.final_run.provider for report in reports if report.final_run}
    if not providers or None in providers:
        return ""
    names = sorted(provider.removesuffix("ExecutionProvider") for provider in providers if provider)
    stood_in = names == ["CPU"] and isinstance(reports[0], FuseReport) and reports[0].target != "cpu"
    return f"run on {' and '.join(names).replace('CPU', 'the CPU')}{' only' if stood_in else ''}"


def not_run_remarks(written: Mapping[str, FuseReport | UnfuseReport]) -> Iterator[Remark]:
    runs = {name: report.final_run for name, report in written.items() if report.final_run}
    reasons = [(name, run.reason) for name, run in runs.items() if run.provider is None]
    brief = [(name, reason.split(" (")[0]) for name, reason in reasons]  # without the runtime's own message
    yield from (Remark(f"Not run: {text}.") for text in naming_graphs(brief, len(written)))
