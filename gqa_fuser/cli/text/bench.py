"""The report of `bench`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from gqa_fuser.cli.text.shared import cause, field, table
from gqa_fuser.report import BenchReport, Timing


def bench_lines(report: BenchReport) -> Iterator[str]:
    rows = [("Workload", "Model", "Cache", "Median ms", "Quartiles", "Speed-up")]
    for (past, new), group in itertools.groupby(report.timings, lambda timing: (timing.past, timing.new)):
        workload = f"decode after {past}" if past else f"prompt of {new}"
        timings = list(group)
        baseline_ms = next((timing.median_ms for timing in timings if timing.median_ms), 0)
        for timing in timings:
            rows.append((workload, timing.model, timing.cache, *_figures(timing, baseline_ms)))
    yield from table(rows)
    yield ""
    yield f"{report.provider}, onnxruntime {report.onnxruntime}"
    yield from field("Load time", (f"{seconds:.2f} s {model}" for model, seconds in report.load_seconds.items()))


def _figures(timing: Timing, baseline_ms: float) -> tuple[str, str, str]:
    """The cells from Median ms to Speed-up. For a model that did not run, the last one says why."""
    if not timing.median_ms:
        return "-", "-", cause(timing.detail)
    median = f"{timing.median_ms:.2f}"
    quartiles = f"{timing.low_ms:.2f}-{timing.high_ms:.2f}"
    speed_up = f"{baseline_ms / timing.median_ms:.2f}x"
    return median, quartiles, speed_up
