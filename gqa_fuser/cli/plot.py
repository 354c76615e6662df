"""A plot of a benchmark. matplotlib is an optional dependency."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from gqa_fuser.errors import OutputError, UsageError
from gqa_fuser.report import BenchReport, Timing

_FORMATS = (".png", ".svg", ".pdf")
_INCHES = (7, 4)
_DPI = 110  # 770 pixels wide, which fits a page of text
_BAND_OPACITY = 0.15  # faint enough for bands to overlap
_GRID_OPACITY = 0.3


def check(path: Path, force: bool) -> None:
    """Raise now if the plot could not be written later."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib. Run `pip install matplotlib`.")
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--plot writes {', '.join(_FORMATS)} files. Give one of those endings.")
    if path.exists() and not force:
        raise UsageError(f"{path} already exists. Pass --force to replace it.")


def draw(report: BenchReport, path: Path) -> None:
    """Plot the milliseconds per decoded token against the context, with the quartiles as a band."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=_INCHES, layout="constrained")
    axes = figure.subplots()
    curves = _curves(report)
    for (model, cache), timings in curves.items():
        number = list(report.load_seconds).index(model)
        _draw_curve(axes, timings, model, cache, color=f"C{number}")
    axes.set(xlabel="tokens in the cache", ylabel="ms per token", title=report.provider, ylim=(0, None))
    axes.grid(alpha=_GRID_OPACITY)
    if curves:
        axes.legend()
    try:
        figure.savefig(path, dpi=_DPI)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from error


def _curves(report: BenchReport) -> dict[tuple[str, str], list[Timing]]:
    """The decoding steps that ran, by model and kind of cache, in order of context."""
    steps = [timing for timing in report.timings if timing.past and timing.median_ms is not None]
    curves: dict[tuple[str, str], list[Timing]] = {}
    for timing in sorted(steps, key=lambda timing: timing.past):
        curves.setdefault((timing.model, timing.cache), []).append(timing)
    return curves


def _draw_curve(axes: Any, timings: list[Timing], model: str, cache: str, color: str) -> None:
    contexts = [timing.past for timing in timings]
    medians = [timing.median_ms for timing in timings]
    lows = [timing.low_ms for timing in timings]
    highs = [timing.high_ms for timing in timings]
    style = "o-" if cache == "shared" else "o--"
    label = f"{model}, {cache} cache".replace("$", r"\$")  # matplotlib reads text between dollars as a formula
    axes.plot(contexts, medians, style, label=label, color=color)
    axes.fill_between(contexts, lows, highs, alpha=_BAND_OPACITY, color=color)
