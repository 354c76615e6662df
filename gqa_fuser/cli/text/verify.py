"""The report of `verify`."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.cli.text.shared import cause, table
from gqa_fuser.report import VerifyReport


def verify_lines(report: VerifyReport) -> Iterator[str]:
    rows = [("Scenario", "Result", "Error", "")]
    for scenario in report.scenarios:
        error = "" if scenario.error is None else f"{scenario.error:.1e}"
        rows.append((scenario.name, scenario.status, error, cause(scenario.detail)))
    yield from table(rows)
    yield ""
    verdict = "The models agree" if report.ok else "The models were NOT shown to agree"
    tolerance = f"tolerance {report.tolerance:.0e}: {report.metric}, relative to the largest value"
    yield f"{verdict} on {report.provider} ({tolerance})."
