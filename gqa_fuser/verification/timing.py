"""Time models side by side. They take turns, so that noise on the machine hits all alike."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.facts.derive import derive
from gqa_fuser.files.read import Source, load
from gqa_fuser.options import Progress
from gqa_fuser.ort import session
from gqa_fuser.ort.releases import show
from gqa_fuser.ort.session import CannotRun
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import BenchReport, Timing
from gqa_fuser.verification.context_length import past_a_table, past_known_bound
from gqa_fuser.verification.decoder import Decoder
from gqa_fuser.verification.player import VOCABULARY

_MEDIAN_AND_QUARTILES = (0.5, 0.25, 0.75)


@dataclass(frozen=True)
class _Entry:
    name: str
    cache: Literal["growing", "shared"]
    decoder: Decoder


def bench(
    models: Sequence[Source],
    contexts: Sequence[int],
    prompts: Sequence[int],
    rounds: int,
    provider: str,
    threads: int,
    progress: Progress,
) -> BenchReport:
    if not models or threads < 0 or min([*contexts, *prompts, rounds]) < 1:
        raise UsageError("bench needs a model, and contexts, prompts and rounds of at least 1.")
    provider = session.provider_name(provider)
    entries, load_seconds = _opened(models, provider, threads)
    workloads = [(past, 1) for past in contexts] + [(0, new) for new in prompts]
    all_rounds = iter(range(len(workloads) * rounds))

    def next_round() -> None:
        progress("Timing", next(all_rounds), len(workloads) * rounds)

    timings: list[Timing] = []
    for past, new in workloads:
        timings += _timed(entries, past, new, rounds, next_round)
    return BenchReport(provider, show(session.INSTALLED), load_seconds, tuple(timings))


def _opened(models: Sequence[Source], provider: str, threads: int) -> tuple[list[_Entry], dict[str, float]]:
    entries = []
    seconds: dict[str, float] = {}
    for number, model in enumerate(map(load, models), 1):
        decoder = Decoder(derive(model))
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


def can_share(decoder: Decoder) -> bool:
    record = decoder.facts.recorded.record
    if record:
        return record.shared_buffer
    if decoder.signature.static:
        return not decoder.signature.caches
    presents = decoder.signature.presents
    return bool(presents and decoder.signature.mask) and 2 * len(decoder.grouped_nodes) == len(presents)


def _timed(entries: Sequence[_Entry], past: int, new: int, rounds: int, next_round: Callable[[], None]) -> list[Timing]:
    timings: dict[_Entry, Timing] = {}
    passes: dict[_Entry, Callable[[], object]] = {}
    for entry in entries:
        try:
            passes[entry] = _within_context(entry, past, new)
        except (CannotRun, TooLarge) as error:
            timings[entry] = Timing(entry.name, entry.cache, past, new, None, detail=str(error))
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
        timings[entry] = Timing(entry.name, entry.cache, past, new, median, low, high)
    return [timings[entry] for entry in entries]


def _within_context(entry: _Entry, past: int, new: int) -> Callable[[], object]:
    """As `_warmed_up`, but it says so if the tokens are more than the model takes."""
    facts = entry.decoder.facts
    reason = past_known_bound(facts, past + new)
    if reason:
        raise CannotRun(reason)
    try:
        return _warmed_up(entry, past, new)
    except CannotRun as error:
        if past and not facts.signature.caches:
            raise
        reason = past_a_table(facts, past + new, functools.partial(_runs, entry))
        if reason:
            raise CannotRun(reason) from error
        raise


def _runs(entry: _Entry, length: int) -> bool:
    """Whether the model runs with so many tokens in all."""
    new = 1 if entry.decoder.signature.caches else length
    try:
        _warmed_up(entry, length - new, new)
    except (CannotRun, TooLarge):
        return False
    return True


def _warmed_up(entry: _Entry, past: int, new: int) -> Callable[[], object]:
    one_pass = forward_pass(entry.decoder, past, new, shared=entry.cache == "shared")
    one_pass()
    return one_pass


def forward_pass(decoder: Decoder, past: int, new: int, shared: bool) -> Callable[[], object]:
    if past and not decoder.signature.caches and not decoder.signature.static:
        raise CannotRun("the model has no cache")
    batch = decoder.signature.batch
    step = Step.plain(batch if isinstance(batch, int) else 1, new, past)
    states = decoder.player.first_states(step.batch, past + new if shared else past, past, past + new)
    tokens_bs = np.random.default_rng(0).integers(0, VOCABULARY, step.positions.shape)
    return functools.partial(decoder.run, decoder.feeds(step, tokens_bs, states), shared)
