"""4-bit SmolLM2-135M for genai on the CPU: the speed of a decode step over the model builder's, side by side.

Usage: decode_ratio.py [--threads N] [--samples N] [--past N] [--operators] [--prepare]

With one thread it measures CPU time, which a busy machine disturbs less. `--operators` shows where a step's time goes.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from common import exported, fused, print_table
from steps import one_step
from turns import session_options

# Each with the builder's graph that gives the same logits.
FORMS = {"builder-int4": ["--last-token-logits"], "builder-int4-all-logits": []}
ROUNDS = 25


def opened(path: Path, threads: int, profile: Path | None = None) -> ort.InferenceSession:
    options = session_options(threads)
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def in_turns(sessions: Sequence[ort.InferenceSession], past: int, clock: Callable[[], float]) -> list[float]:
    """The median milliseconds of each session's step."""
    steps = [one_step(session, [1], past) for session in sessions]
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, own in zip(steps, samples, strict=True):
            start = clock()
            step()
            own.append(1000 * (clock() - start))
    return [statistics.median(own) for own in samples]


def ratios(pair: Sequence[Path], asked: argparse.Namespace) -> list[str]:
    """Which session is opened first moves its speed by several percent. So each sample is the mean of both orders."""
    clock = time.process_time if asked.threads == 1 else time.perf_counter

    def opened_anew(paths: Sequence[Path]) -> list[float]:
        return in_turns([opened(path, asked.threads) for path in paths], asked.past, clock)

    times = np.array([np.add(opened_anew(pair), opened_anew(pair[::-1])[::-1]) / 2 for _ in range(asked.samples)])
    low, middle, high = np.quantile(times[:, 0] / times[:, 1], [0.25, 0.5, 0.75])
    return [*(f"{ms:.2f}" for ms in np.median(times, axis=0)), f"{middle:.3f}x", f"{low:.3f} to {high:.3f}"]


def operators(pair: Sequence[Path], asked: argparse.Namespace, scratch: Path) -> None:
    sessions = [opened(path, asked.threads, scratch / f"profile{number}") for number, path in enumerate(pair)]
    in_turns(sessions, asked.past, time.perf_counter)
    columns = []
    for session in sessions:
        durations = defaultdict(list)
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event["name"].endswith("_kernel_time"):
                durations[event["args"]["op_name"], event["name"]].append(event["dur"])
        totals: Counter[str] = Counter()
        for (op, _), microseconds in durations.items():
            totals[op] += round(statistics.median(microseconds))
        columns.append(totals)
    ops = [op for op, _ in sum(columns, Counter()).most_common()]
    print_table(["Microseconds", "builder", "fused"], [[op, *(each[op] for each in columns)] for op in ops])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--samples", type=int, default=11)
    parser.add_argument("--past", type=int, default=128)
    parser.add_argument("--operators", action="store_true")
    parser.add_argument("--prepare", action="store_true", help="make the models, and time nothing")
    asked = parser.parse_args()
    lossy = ["--layout", "genai", "--precision", "int4", "--no-calibrate"]
    pairs = {
        " ".join(flags) or "all logits": (exported(builder), fused("smollm2", *lossy, *flags) / "model.onnx")
        for builder, flags in FORMS.items()
    }
    if asked.prepare:
        return
    if asked.operators:
        with tempfile.TemporaryDirectory() as folder:
            for pair in pairs.values():
                operators(pair, asked, Path(folder))
    rows = [[name, *ratios(pair, asked)] for name, pair in pairs.items()]
    print_table(["", "builder, ms", "fused, ms", "Speed", "Quartiles"], rows)


if __name__ == "__main__":
    main()
