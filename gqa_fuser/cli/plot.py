"""A plot of a benchmark. matplotlib is an optional dependency."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from gqa_fuser.errors import OutputError, UsageError
from gqa_fuser.report import BenchReport

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path, force: bool) -> None:
    """Raise now if the plot could not be written later."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib. Run `pip install matplotlib`.")
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--plot writes {', '.join(_FORMATS)} files. Give one of those endings.")
    if path.exists() and not force:
        raise UsageError(f"{path} already exists. Pass --force to replace it.")


def draw(report: BenchReport, path: Path) -> None:
    """Milliseconds per decoded token against the context, with the quartiles as a band."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = sorted((t for t in report.timings if t.past and t.median_ms is not None), key=lambda timing: timing.past)
    for model, cache in dict.fromkeys((timing.model, timing.cache) for timing in steps):
        own = [timing for timing in steps if (timing.model, timing.cache) == (model, cache)]
        contexts, label = [timing.past for timing in own], f"{model}, {cache} cache".replace("$", r"\$")
        color = f"C{list(report.load_seconds).index(model)}"
        median, low, high = zip(*((t.median_ms, t.low_ms, t.high_ms) for t in own), strict=True)
        axes.plot(contexts, median, "o-" if cache == "shared" else "o--", label=label, color=color)
        axes.fill_between(contexts, low, high, alpha=0.15, color=color)
    axes.set(xlabel="tokens in the cache", ylabel="ms per token", title=report.provider, ylim=(0, None))
    axes.grid(alpha=0.3)
    if steps:
        axes.legend()
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from error
