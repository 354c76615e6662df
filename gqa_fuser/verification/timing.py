"""Time models side by side. They take turns, so that noise on the machine hits all alike."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.ops import GQA
from gqa_fuser.options import Progress
from gqa_fuser.ort import record as metadata
from gqa_fuser.ort import session
from gqa_fuser.ort.releases import show
from gqa_fuser.probe.evaluate import CannotRun
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import BenchReport, Timing
from gqa_fuser.verification.decoder import Decoder

_Entry = tuple[str, Literal["growing", "shared"]]


def bench(
    models: Sequence[Source],
    *,
    contexts: Sequence[int] = (128, 512, 2048),
    prompts: Sequence[int] = (128,),
    rounds: int = 9,
    provider: str = "cpu",
    threads: int = 0,
    progress: Progress | None = None,
) -> BenchReport:
    """Time one decode step after each of `contexts` tokens, and each of `prompts`, with a batch of 1."""
    if not models or rounds < 1 or threads < 0 or min(*contexts, *prompts, 1, 1) < 1:
        raise UsageError("bench needs a model, and contexts, prompts and rounds of at least 1.")
    provider = session.provider_name(provider)
    decoders, seconds, entries = dict[str, Decoder](), dict[str, float](), list[_Entry]()
    for number, model in enumerate(map(load, models), 1):
        decoder = Decoder(model)
        name = decoder.name if model.path and decoder.name not in decoders else f"{decoder.name} ({number})"
        try:
            seconds[name] = decoder.open(provider, threads)
        except CannotRun as error:
            raise InputError(f"{provider} cannot load {name}: {error}") from error
        decoders[name] = decoder
        entries += [(name, "growing"), *([(name, "shared")] if _can_share(decoder) else [])]  # type: ignore[list-item]

    timings: list[Timing] = []
    workloads = [*((past, 1) for past in contexts), *((0, new) for new in prompts)]
    for number, (past, new) in enumerate(workloads):
        samples: dict[_Entry, list[float]] = {entry: [] for entry in entries}
        passes, problems = dict[_Entry, Callable[[], object]](), dict[_Entry, str]()
        for entry in entries:
            try:
                passes[entry] = _one_pass(decoders[entry[0]], past, new, entry[1] == "shared", provider)
                passes[entry]()
            except (CannotRun, TooLarge) as error:
                problems[entry] = str(error)
        for done in range(rounds):
            if progress:
                progress("Timing", number * rounds + done, len(workloads) * rounds)
            for entry in [entry for entry in entries if entry not in problems][:: -1 if done % 2 else 1]:
                start = time.perf_counter()
                passes[entry]()
                samples[entry].append(1000 * (time.perf_counter() - start))
        for entry in entries:
            figures = [None] * 3 if entry in problems else np.quantile(samples[entry], [0.5, 0.25, 0.75]).tolist()
            timings.append(Timing(*entry, past, new, figures[0], figures[1], figures[2], problems.get(entry, "")))
    return BenchReport(provider, show(session.INSTALLED), seconds, tuple(timings))


def _can_share(decoder: Decoder) -> bool:
    if record := metadata.read(decoder.facts.index.model.proto):
        return record.shared_buffer
    grouped = [node for node in decoder.facts.index.nodes() if node.op == GQA]
    return bool(decoder.pairs and decoder.facts.signature.mask) and 2 * len(grouped) == len(decoder.pairs)


def _one_pass(decoder: Decoder, past: int, new: int, shared: bool, provider: str) -> Callable[[], object]:
    if past and not decoder.pairs:
        raise CannotRun("the model has no cache")
    batch = decoder.facts.signature.batch
    step = Step.plain(batch if isinstance(batch, int) else 1, new, past)
    cache = decoder.player.cache(step.batch, past + new if shared else past, random=True)
    feeds = decoder.feeds(step, np.random.default_rng(0).integers(3, 90, step.positions.shape), cache)
    if shared:
        feeds |= {name: session.on_device(value, provider) for name, value in cache.items()}
    return functools.partial(decoder.run, feeds, shared)
