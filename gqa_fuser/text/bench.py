"""The report of `bench`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from gqa_fuser.report import BenchReport, GenerationTiming, Timing
from gqa_fuser.text.formatting import cause, table

_MB = 1e6


def bench_lines(report: BenchReport) -> Iterator[str]:
    rows = [("Workload", "Model", "Cache", "Median ms", "Quartiles", "Tokens/s", "Speed-up")]
    for workload, group in itertools.groupby(report.timings, _workload):
        timings = list(group)
        baseline_ms = next((timing.median_ms for timing in timings if timing.median_ms), 0)
        for timing in timings:
            rows.append((workload, timing.model, timing.cache, *_figures(timing, baseline_ms)))
    yield from table(rows)
    yield ""
    if report.generations:
        yield from _generation_lines(report.generations)
        yield ""
    costs: list[tuple[str, ...]] = [("Model", "Load time", "File", "Peak memory")]
    for model, seconds in report.load_seconds.items():
        sizes = (report.file_bytes.get(model), report.peak_bytes.get(model))
        costs.append((model, f"{seconds:.2f} s", *(f"{size / _MB:,.1f} MB" if size else "-" for size in sizes)))
    yield from table(costs)
    yield ""
    yield f"{report.provider}, onnxruntime {report.onnxruntime}"


def _generation_lines(generations: Sequence[GenerationTiming]) -> Iterator[str]:
    rows = [("All graphs together", "Model", "Median ms", "Quartiles", "Speed-up", "Share of the time")]
    for (prompt, tokens), group in itertools.groupby(generations, lambda each: (each.prompt, each.tokens)):
        timings = list(group)
        baseline_ms = next((timing.median_ms for timing in timings if timing.median_ms), 0)
        workload = f"{tokens} tokens after a prompt of {prompt}" if prompt else f"{tokens} tokens"
        rows += [(workload, timing.model, *_generation_figures(timing, baseline_ms)) for timing in timings]
    yield from table(rows)


def _generation_figures(timing: GenerationTiming, baseline_ms: float) -> tuple[str, str, str, str]:
    if not timing.median_ms:
        return "-", "-", "-", cause(timing.detail)
    total_ms = sum(timing.graph_ms.values())
    shares = ", ".join(f"{graph} {ms / total_ms:.0%}" for graph, ms in timing.graph_ms.items())
    quartiles = f"{timing.low_ms:.2f}-{timing.high_ms:.2f}"
    return f"{timing.median_ms:.2f}", quartiles, f"{baseline_ms / timing.median_ms:.2f}x", shares


def speed_ups(report: BenchReport) -> str:
    """The second model's speed over the first's. That of all the graphs leads, since it is what a user will see."""
    first, _ = report.load_seconds
    before = {each.prompt: each.median_ms for each in report.generations if each.model == first}
    ratios = [
        baseline_ms / each.median_ms
        for each in report.generations
        if each.model != first and each.median_ms and (baseline_ms := before.get(each.prompt))
    ]
    steps = _speed_ups_of_steps(report)
    return f"all graphs together {_range(ratios)}; in the decoder alone, {steps}" if ratios else steps


def _speed_ups_of_steps(report: BenchReport) -> str:
    """Each model has the same kind of cache where it can."""
    first, _ = report.load_seconds
    before = {(_workload(each), each.cache): each.median_ms for each in report.timings if each.model == first}
    ratios: dict[str, list[float]] = {}
    for timing in report.timings:
        baseline_ms = before.get((_workload(timing), timing.cache)) or before.get((_workload(timing), "growing"))
        if timing.model != first and timing.median_ms and baseline_ms:
            ratios.setdefault(_kind_of_work(timing), []).append(baseline_ms / timing.median_ms)
    return ", ".join(f"{kind} {_range(own)}" for kind, own in ratios.items()) or "unknown, since a model did not run"


def _kind_of_work(timing: Timing) -> str:
    if timing.past:
        return "decode in a shared buffer" if timing.cache == "shared" else "decode"
    return "ragged batch" if len(timing.lengths) > 1 else "prompt"


def _range(ratios: Sequence[float]) -> str:
    return "-".join(dict.fromkeys(f"{ratio:.1f}" for ratio in (min(ratios), max(ratios)))) + "x"


def _workload(timing: Timing) -> str:
    if len(timing.lengths) > 1:
        return f"{len(timing.lengths)} prompts of {min(timing.lengths)} to {timing.new}"
    return f"decode after {timing.past}" if timing.past else f"prompt of {timing.new}"


def _figures(timing: Timing, baseline_ms: float) -> tuple[str, str, str, str]:
    """The cells of the table from Median ms to Speed-up. For a model that did not run, the last one says why."""
    if not timing.median_ms:
        return "-", "-", "-", cause(timing.detail)
    median = f"{timing.median_ms:.2f}"
    quartiles = f"{timing.low_ms:.2f}-{timing.high_ms:.2f}"
    speed_up = f"{baseline_ms / timing.median_ms:.2f}x"
    return median, quartiles, f"{timing.tokens_per_second or 0:,.1f}", speed_up
