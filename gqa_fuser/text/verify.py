"""The report of `verify`."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.report import Graph, Loss, VerifyReport
from gqa_fuser.text.formatting import cause, graph_table, sections, table

_TEXTS = {
    "sampled": " that the model sampled",
    "given": " of the given samples",
    "built-in": " of the built-in samples",
}


def loss_text(loss: Loss) -> str:
    source = _TEXTS.get(loss.text, "") + made_up_text(loss)
    if loss.measure == "relative error":
        return f"Relative error {loss.divergence:.2g}, in {loss.tokens:,} results{source}"
    return (
        f"KL divergence {loss.divergence:.2g} and top-1 agreement {loss.agreement:.1%}, on {loss.tokens:,} "
        f"tokens{source}{other_outputs_text(loss)}"
    )


def other_outputs_text(loss: Loss) -> str:
    return "" if loss.other_outputs is None else f"; other outputs have a relative error of {loss.other_outputs:.2g}"


def made_up_text(loss: Loss) -> str:
    return f", on made-up inputs ({', '.join(loss.made_up)})" if loss.made_up else ""


def verify_lines(report: VerifyReport) -> Iterator[str]:
    if report.loss:
        if len(report.graphs) > 1:
            yield from graph_table(report.graphs, _outcome)
        yield f"{loss_text(report.loss)}."
        if report.tolerance:
            yield f"That is {'within' if report.ok else 'NOT within'} the limit of {report.tolerance:g}."
        return
    if len(report.graphs) > 1:
        yield f"{len(report.graphs)} graphs"
        yield from graph_table(report.graphs, _outcome)
        own = {graph.name: graph.report for graph in report.graphs}
        yield from sections({name: _table(each) for name, each in own.items() if isinstance(each, VerifyReport)})
    else:
        yield from _table(report)
    yield ""
    verdict = "The models agree" if report.ok else "The models were NOT shown to agree"
    tolerance = f"tolerance {report.tolerance:.0e}: {report.metric}, relative to the largest value"
    yield f"{verdict} on {report.provider} ({tolerance})."
    reports = [report, *(graph.report for graph in report.graphs if isinstance(graph.report, VerifyReport))]
    for reason in dict.fromkeys(each.inconclusive for each in reports if each.inconclusive):
        yield f"Too little was compared: {reason}. `inspect --verbose` shows what each input is taken for."
    if any(scenario.status == "wrong" for scenario in report.scenarios):
        yield "If one is quantized or converted, --lossy measures how far apart they are."


def _outcome(graph: Graph) -> str:
    if isinstance(graph.report, VerifyReport) and graph.report.loss:
        return loss_text(graph.report.loss)
    if graph.status == "compared":
        return "agrees" if graph.ok else "NOT shown to agree"
    return graph.reason


def _table(report: VerifyReport) -> list[str]:
    rows = [("Scenario", "Result", "Error", "")]
    for scenario in report.scenarios:
        error = "" if scenario.error is None else f"{scenario.error:.1e}"
        rows.append((scenario.name, scenario.status, error, cause(scenario.detail)))
    return table(rows)
