"""Timing for the benchmarks: the models take turns, so that noise hits all alike."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import onnxruntime as ort

Key = TypeVar("Key")
_LEAST_ROUNDS = 3


def add_timing_options(parser: argparse.ArgumentParser, seconds: float) -> None:
    parser.add_argument("--threads", type=int, default=0, help="with 1 it measures CPU time, which load disturbs less")
    parser.add_argument("--seconds", type=float, default=seconds, help="of rounds for each row, if three take less")
    parser.add_argument("--prepare", action="store_true", help="make the models, and time nothing")


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one's idle threads slow the next down
    return options


def in_turns(runs: Mapping[Key, Callable[[], object]], threads: int, seconds: float) -> dict[Key, float]:
    """The median milliseconds of each. With only three rounds, that leaves out a first one that was slow to start."""
    clock = time.process_time if threads == 1 else time.perf_counter
    samples: dict[Key, list[float]] = {key: [] for key in runs}
    turns = list(runs)
    end = time.monotonic() + seconds
    while len(samples[turns[0]]) < _LEAST_ROUNDS or time.monotonic() < end:
        for key in turns:
            start = clock()
            runs[key]()
            samples[key].append(1000 * (clock() - start))
        turns.reverse()
    return {key: statistics.median(own) for key, own in samples.items()}


def milliseconds(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1}f} ms"
