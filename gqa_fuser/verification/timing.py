"""What `bench` does: time models side by side on some workloads. They take turns, so that noise hits all alike."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gqa_fuser.analysis.derive import derive
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Progress
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import BenchReport, GenerationTiming, Timing
from gqa_fuser.runtime.releases import show
from gqa_fuser.runtime.session import INSTALLED, CannotRun, provider_name
from gqa_fuser.verification.context_length import context_of, past_a_table, past_known_bound
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.runner import VOCABULARY
from gqa_fuser.verification.whole_generation import WholeGeneration

_MEDIAN_AND_QUARTILES = (0.5, 0.25, 0.75)


@dataclass(frozen=True)
class _Entry:
    name: str
    cache: Literal["growing", "shared"]
    session: ModelSession


@dataclass(frozen=True)
class Contender:
    decoder: Model
    beside: Sequence[Model] = ()  # the other graphs of its folder, some of which may work with it


@dataclass(frozen=True)
class BenchJob:
    contexts: Sequence[int]
    prompts: Sequence[int]
    batch: int | Sequence[int]
    side: Side
    rounds: int
    provider: str
    threads: int
    tokens: int


def bench(models: Sequence[Contender], job: BenchJob, progress: Progress) -> BenchReport:
    rows = [job.batch] if isinstance(job.batch, int) else job.batch
    if not models or job.threads < 0 or min([*job.contexts, *job.prompts, *rows, job.rounds, job.tokens]) < 1:
        raise UsageError("bench needs a model, and contexts, prompts, a batch, tokens and rounds of at least 1.")
    provider = provider_name(job.provider)
    entries, load_seconds = _opened([model.decoder for model in models], provider, job.threads)
    bound = min(filter(None, (context_of(entry.session.facts) for entry in entries)), default=None)
    planned = workloads(job.contexts, job.prompts, job.batch, job.side, bound)
    all_rounds = iter(range(len(planned) * job.rounds))

    def next_round() -> None:
        progress("Timing", next(all_rounds), len(planned) * job.rounds)

    timings = {workload: _timed(entries, workload, job.rounds, next_round) for workload in dict.fromkeys(planned)}
    decoders = {entry.name: entry.session for entry in entries}
    open_session = functools.partial(ModelSession.open, provider=provider, threads=job.threads)
    wholes = {
        name: whole
        for (name, decoder), model in zip(decoders.items(), models, strict=True)
        if model.beside and (whole := WholeGeneration(decoder, model.beside, open_session)).has_partners
    }
    generations = [
        timing
        for prompt, tokens in _generation_lengths(wholes.values(), job, bound)
        for timing in _timed_generations(wholes, prompt, tokens, job.rounds, progress)
    ]
    progress("Measuring memory", 0, 1)
    return BenchReport(
        provider,
        show(INSTALLED),
        load_seconds,
        tuple(timing for workload in planned for timing in timings[workload]),
        file_bytes={entry.name: _file_bytes(entry.session.facts.index.model) for entry in entries},
        peak_bytes=_peaks(entries, timings, job.threads),
        generations=tuple(generations),
    )


def _generation_lengths(wholes: Collection[WholeGeneration], job: BenchJob, bound: int | None) -> list[tuple[int, int]]:
    """The prompt and the new tokens of each generation. The default lengths stay within `bound`."""
    prompts, tokens = job.prompts or PROMPTS, job.tokens
    if bound and tokens == TOKENS:
        tokens = min(tokens, max(bound // 2, 1))
    if bound and prompts is PROMPTS:
        prompts = [min(prompt, max(bound - tokens, 1)) for prompt in prompts]
    if not any(whole.takes_prompt for whole in wholes):
        prompts = [0] * bool(wholes)
    return [(prompt, tokens) for prompt in dict.fromkeys(prompts)]


def _timed_generations(
    wholes: Mapping[str, WholeGeneration], prompt: int, tokens: int, rounds: int, progress: Progress
) -> list[GenerationTiming]:
    """The first round loads the partners and warms them up, and does not count."""
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in wholes}
    timings = {}
    turns = list(wholes)
    for done in range(1 + rounds):
        progress("Timing all graphs together", done, 1 + rounds)
        for name in [name for name in turns if name not in timings]:
            try:
                samples[name].append(wholes[name].run(prompt, tokens))
            except (CannotRun, TooLarge) as error:
                timings[name] = GenerationTiming(name, prompt, tokens, None, detail=str(error))
        turns.reverse()
    for name in wholes.keys() - timings.keys():
        _, *runs = samples[name]
        median, low, high = np.quantile([sum(run.values()) for run in runs], _MEDIAN_AND_QUARTILES).tolist()
        by_graph = {graph: float(np.median([run[graph] for run in runs])) for graph in runs[0]}
        timings[name] = GenerationTiming(name, prompt, tokens, median, low, high, by_graph)
    return [timings[name] for name in wholes]


def _file_bytes(model: Model) -> int | None:
    return sum(path.stat().st_size for path in (model.path, *model.data_files)) if model.path else None


def _peaks(entries: Sequence[_Entry], timings: Mapping[Workload, list[Timing]], threads: int) -> dict[str, int | None]:
    """Each model's peak memory, on the largest workload that all have run: by new tokens, and then by past."""
    common = [workload for workload, own in timings.items() if all(timing.median_ms for timing in own)]
    by_name = {entry.name: entry for entry in entries}  # with a shared buffer, if it has one
    if not common:
        return dict.fromkeys(by_name)
    largest = max(common, key=lambda workload: (workload.new * len(workload.lengths), workload.past))
    peaks = {}
    for name, entry in by_name.items():
        shared = entry.cache == "shared"
        peaks[name] = entry.session.peak_bytes(_feeds(entry.session, largest, shared), shared, threads)
    return peaks


def _opened(models: Sequence[Model], provider: str, threads: int) -> tuple[list[_Entry], dict[str, float]]:
    entries = []
    seconds: dict[str, float] = {}
    for number, model in enumerate(models, 1):
        session = ModelSession(derive(model))
        name = session.name if model.path and session.name not in seconds else f"{session.name} ({number})"
        try:
            start = time.perf_counter()
            session.open(provider, threads)
            seconds[name] = time.perf_counter() - start
        except CannotRun as error:
            raise InputError(f"{provider} cannot load {name}: {error}") from error
        if not session.needs_buffers:
            entries.append(_Entry(name, "growing", session))
        if can_share(session):
            entries.append(_Entry(name, "shared", session))
    return entries, seconds


def can_share(session: ModelSession) -> bool:
    record = session.facts.fusion
    if record:
        return record.shared_buffer
    if session.signature.static:
        return not session.signature.caches
    presents = session.signature.presents
    return bool(presents and session.signature.mask) and 2 * len(session.grouped_nodes) == len(presents)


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
        speed = 1000 * int(_step(entry.session, workload).valid.sum()) / median
        timings[entry] = Timing(entry.name, entry.cache, past, new, median, low, high, "", lengths, speed)
    return [timings[entry] for entry in entries]


def _within_context(entry: _Entry, workload: Workload) -> Callable[[], object]:
    """A warmed-up forward pass. If the workload has more tokens than the model takes, the CannotRun says so."""
    facts = entry.session.facts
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
    new = 1 if entry.session.signature.caches else length
    try:
        _warmed_up(entry, Workload(length - new, (new,)))
    except (CannotRun, TooLarge):
        return False
    return True


def _warmed_up(entry: _Entry, workload: Workload) -> Callable[[], object]:
    shared = entry.cache == "shared"
    one_pass = functools.partial(entry.session.run, _feeds(entry.session, workload, shared), shared)
    one_pass()
    return one_pass


def forward_pass(session: ModelSession, past: int, new: int, shared: bool) -> Callable[[], object]:
    return functools.partial(session.run, _feeds(session, Workload(past, (new,)), shared), shared)


def _step(session: ModelSession, workload: Workload) -> Step:
    batch = session.signature.batch
    return workload.step(batch if isinstance(batch, int) else None)


def _feeds(session: ModelSession, workload: Workload, shared: bool) -> dict[str, Array]:
    if workload.past and not session.signature.caches and not session.signature.static:
        raise CannotRun("the model has no cache")
    step = _step(session, workload)
    states = session.runner.first_states(step.batch, step.total if shared else step.past, step.past, step.total)
    tokens_bs = np.random.default_rng(0).integers(0, VOCABULARY, step.positions.shape)
    return session.feeds(step, tokens_bs, states)


Side = Literal["left", "right"]
# A caller who passes other objects than these has asked for those lengths, whatever the models take.
CONTEXTS = (128, 512, 2048)
PROMPTS = (128,)
TOKENS = 32  # that a folder's graphs generate together
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Workload:
    past: int
    lengths: tuple[int, ...]  # each row's new tokens, without its padding
    side: Side = "right"

    @property
    def new(self) -> int:
        return max(self.lengths)

    def step(self, fixed_rows: int | None) -> Step:
        """The workload as a step. A model with a fixed number of rows gets a single sequence in each."""
        lengths = self.lengths * fixed_rows if fixed_rows and len(self.lengths) == 1 else self.lengths
        mask_bt = np.arange(self.past + self.new) < self.past + np.array(lengths)[:, None]
        return Step.of((mask_bt[:, ::-1] if self.side == "left" else mask_bt).astype(np.int64), self.new)


def workloads(
    contexts: Sequence[int], prompts: Sequence[int], batch: int | Sequence[int], side: Side, bound: int | None
) -> list[Workload]:
    """The workloads to time. The default lengths stay within `bound`, the most tokens that all the models take."""
    if side not in ("left", "right"):
        raise UsageError(f"--pad is left or right, not '{side}'.")
    if bound and contexts is CONTEXTS:
        contexts = list(dict.fromkeys(min(past, bound - 1) for past in contexts if bound > 1))
    if bound and prompts is PROMPTS:
        prompts = [min(new, bound) for new in prompts]
    found = [Workload(past, (1,)) for past in contexts] + [Workload(0, (new,)) for new in prompts]
    if (batch if isinstance(batch, int) else len(batch)) > _MOST_ROWS:
        raise UsageError(f"A batch has at most {_MOST_ROWS:,} rows.")
    if isinstance(batch, int):
        longest = max(prompts, default=PROMPTS[0])
        batch = [max(longest * rows // batch, 1) for rows in range(batch, 0, -1)]
    return [*found, Workload(0, tuple(batch), side)] if batch else found
