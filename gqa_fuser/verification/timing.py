"""Time models side by side. They take turns, so that noise on the machine hits all alike."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gqa_fuser.analysis.derive import derive
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Progress
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import BenchReport, Timing
from gqa_fuser.runtime import session
from gqa_fuser.runtime.releases import show
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.context_length import context_of, past_a_table, past_known_bound
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.runner import VOCABULARY
from gqa_fuser.verification.workloads import Side, Workload, workloads

_MEDIAN_AND_QUARTILES = (0.5, 0.25, 0.75)


@dataclass(frozen=True)
class _Entry:
    name: str
    cache: Literal["growing", "shared"]
    decoder: ModelSession


@dataclass(frozen=True)
class BenchJob:
    contexts: Sequence[int]
    prompts: Sequence[int]
    batch: int | Sequence[int]
    side: Side
    rounds: int
    provider: str
    threads: int


def bench(models: Sequence[Source], job: BenchJob, progress: Progress) -> BenchReport:
    rows = [job.batch] if isinstance(job.batch, int) else job.batch
    if not models or job.threads < 0 or min([*job.contexts, *job.prompts, *rows, job.rounds]) < 1:
        raise UsageError("bench needs a model, and contexts, prompts, a batch and rounds of at least 1.")
    provider = session.provider_name(job.provider)
    entries, load_seconds = _opened(models, provider, job.threads)
    bound = min(filter(None, (context_of(entry.decoder.facts) for entry in entries)), default=None)
    planned = workloads(job.contexts, job.prompts, job.batch, job.side, bound)
    all_rounds = iter(range(len(planned) * job.rounds))

    def next_round() -> None:
        progress("Timing", next(all_rounds), len(planned) * job.rounds)

    timings = {workload: _timed(entries, workload, job.rounds, next_round) for workload in dict.fromkeys(planned)}
    progress("Measuring memory", 0, 1)
    return BenchReport(
        provider,
        show(session.INSTALLED),
        load_seconds,
        tuple(timing for workload in planned for timing in timings[workload]),
        file_bytes={entry.name: _file_bytes(entry.decoder.facts.index.model) for entry in entries},
        peak_bytes=_peaks(entries, timings, job.threads),
    )


def _file_bytes(model: Model) -> int | None:
    return sum(path.stat().st_size for path in (model.path, *model.data_files)) if model.path else None


def _peaks(entries: Sequence[_Entry], timings: Mapping[Workload, list[Timing]], threads: int) -> dict[str, int | None]:
    """On the workload with the most new tokens, and then the longest, that every model has run."""
    common = [workload for workload, own in timings.items() if all(timing.median_ms for timing in own)]
    by_name = {entry.name: entry for entry in entries}  # with a shared buffer, if it has one
    if not common:
        return dict.fromkeys(by_name)
    largest = max(common, key=lambda workload: (workload.new * len(workload.lengths), workload.past))
    peaks = {}
    for name, entry in by_name.items():
        shared = entry.cache == "shared"
        peaks[name] = entry.decoder.peak_bytes(_feeds(entry.decoder, largest, shared), shared, threads)
    return peaks


def _opened(models: Sequence[Source], provider: str, threads: int) -> tuple[list[_Entry], dict[str, float]]:
    entries = []
    seconds: dict[str, float] = {}
    for number, model in enumerate(map(load, models), 1):
        decoder = ModelSession(derive(model))
        name = decoder.name if model.path and decoder.name not in seconds else f"{decoder.name} ({number})"
        try:
            start = time.perf_counter()
            decoder.open(provider, threads)
            seconds[name] = time.perf_counter() - start
        except CannotRun as error:
            raise InputError(f"{provider} cannot load {name}: {error}") from error
        if not decoder.needs_buffers:
            entries.append(_Entry(name, "growing", decoder))
        if can_share(decoder):
            entries.append(_Entry(name, "shared", decoder))
    return entries, seconds


def can_share(decoder: ModelSession) -> bool:
    record = decoder.facts.fusion
    if record:
        return record.shared_buffer
    if decoder.signature.static:
        return not decoder.signature.caches
    presents = decoder.signature.presents
    return bool(presents and decoder.signature.mask) and 2 * len(decoder.grouped_nodes) == len(presents)


def _timed(entries: Sequence[_Entry], workload: Workload, rounds: int, next_round: Callable[[], None]) -> list[Timing]:
    past, new, lengths = workload.past, workload.new, workload.lengths
    timings: dict[_Entry, Timing] = {}
    passes: dict[_Entry, Callable[[], object]] = {}
    for entry in entries:
        try:
            passes[entry] = _within_context(entry, workload)
        except (CannotRun, TooLarge) as error:
            timings[entry] = Timing(entry.name, entry.cache, past, new, None, detail=str(error), lengths=lengths)
    samples: dict[_Entry, list[float]] = {entry: [] for entry in passes}
    turns = list(passes)
    for _ in range(rounds):
        next_round()
        for entry in turns:
            start = time.perf_counter()
            passes[entry]()
            samples[entry].append(1000 * (time.perf_counter() - start))
        turns.reverse()
    for entry, milliseconds in samples.items():
        median, low, high = np.quantile(milliseconds, _MEDIAN_AND_QUARTILES).tolist()
        speed = 1000 * int(_step(entry.decoder, workload).valid.sum()) / median
        timings[entry] = Timing(entry.name, entry.cache, past, new, median, low, high, "", lengths, speed)
    return [timings[entry] for entry in entries]


def _within_context(entry: _Entry, workload: Workload) -> Callable[[], object]:
    """As `_warmed_up`, but it says so if the tokens are more than the model takes."""
    facts = entry.decoder.facts
    length = workload.past + workload.new
    reason = past_known_bound(facts, length)
    if reason:
        raise CannotRun(reason)
    try:
        return _warmed_up(entry, workload)
    except CannotRun as error:
        if workload.past and not facts.signature.caches:
            raise
        reason = past_a_table(facts, length, functools.partial(_runs, entry))
        if reason:
            raise CannotRun(reason) from error
        raise


def _runs(entry: _Entry, length: int) -> bool:
    """Whether the model runs with so many tokens in all."""
    new = 1 if entry.decoder.signature.caches else length
    try:
        _warmed_up(entry, Workload(length - new, (new,)))
    except (CannotRun, TooLarge):
        return False
    return True


def _warmed_up(entry: _Entry, workload: Workload) -> Callable[[], object]:
    shared = entry.cache == "shared"
    one_pass = functools.partial(entry.decoder.run, _feeds(entry.decoder, workload, shared), shared)
    one_pass()
    return one_pass


def forward_pass(decoder: ModelSession, past: int, new: int, shared: bool) -> Callable[[], object]:
    return functools.partial(decoder.run, _feeds(decoder, Workload(past, (new,)), shared), shared)


def _step(decoder: ModelSession, workload: Workload) -> Step:
    batch = decoder.signature.batch
    return workload.step(batch if isinstance(batch, int) else None)


def _feeds(decoder: ModelSession, workload: Workload, shared: bool) -> dict[str, Array]:
    if workload.past and not decoder.signature.caches and not decoder.signature.static:
        raise CannotRun("the model has no cache")
    step = _step(decoder, workload)
    states = decoder.runner.first_states(step.batch, step.total if shared else step.past, step.past, step.total)
    tokens_bs = np.random.default_rng(0).integers(0, VOCABULARY, step.positions.shape)
    return decoder.feeds(step, tokens_bs, states)
