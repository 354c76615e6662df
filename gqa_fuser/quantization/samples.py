"""What the lossy passes learn by running the exact model: statistics of its tensors, and their joint loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import Loss
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import Batch, Generator, Run, gives_one_token, is_for_later_steps
from gqa_fuser.verification.loss import Reference, SampleSet
from gqa_fuser.verification.samples.drafts import is_noise
from gqa_fuser.verification.samples.sampler import Sampler
from gqa_fuser.verification.samples.signals import NOISE
from gqa_fuser.verification.staged_session import TensorKey, key_of

T = TypeVar("T")
See = Callable[[Tensor, Array], None]

_CACHE_RANK = 4
_GIVE_REAL = ". --calibration takes real inputs"


class ByTensor(Generic[T]):
    """A value for some tensors of the exact model. A tensor of an edited copy finds the one that it stems from."""

    def __init__(self) -> None:
        self._values: dict[TensorKey, T] = {}

    def get(self, tensor: Tensor) -> T | None:
        """None if the exact model has no such tensor, or no sample took its branch."""
        return self._values.get(key_of(tensor))

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._values[key_of(tensor)] = value

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Channels:
    """Statistics of each channel of a tensor, which is its last axis."""

    rows: int  # how many values each channel had
    squares: Array  # their sum of squares
    largest: Array  # their largest magnitude

    @staticmethod
    def of(values: Array) -> Channels:
        rows = values.reshape(-1, values.shape[-1])
        squares = np.einsum("rc,rc->c", rows, rows, dtype=np.float64)
        return Channels(len(rows), squares, np.maximum(rows.max(axis=0, initial=0), -rows.min(axis=0, initial=0)))

    def __add__(self, other: Channels) -> Channels:
        return Channels(self.rows + other.rows, self.squares + other.squares, np.maximum(self.largest, other.largest))


@dataclass(frozen=True)
class Calibration:
    """The statistics that running the exact model on the samples gave."""

    tokens: int = 0
    basis: str = ""  # what the model was run on, such as "256 tokens"
    channels: ByTensor[Channels] = field(default_factory=ByTensor)  # of each activation that a weight multiplies
    caches: dict[str, Array] = field(default_factory=dict)  # by the name of the past, [rows, heads, tokens, size]
    why_not: str | None = None  # if there are none


def samples_of(decoder: Decoder, settings: Settings) -> Samples:
    """The `Samples` of the model as it was before any lossy pass. All passes get the same object."""
    exact = decoder.exact or decoder.analysis
    return exact.shared(Samples, lambda: Samples(exact.facts, settings))


class Samples:
    """Runs the exact model on samples. Nothing is computed twice, and nothing depends on the precision."""

    def __init__(self, exact: Facts, settings: Settings) -> None:
        self._facts = exact
        self._calibrates = settings.options.calibrate
        self._given = Path(settings.options.calibration) if settings.options.calibration else None
        self._progress = settings.progress
        self._sampler = Sampler(exact, settings.config, self._given, settings.progress)

    @property
    def why_uncalibrated(self) -> str | None:
        return self.calibration.why_not

    @property
    def is_noise(self) -> bool:
        """True if some input is made up at random, so that real ones may give very different values."""
        return is_noise(self._sampler.calibration().made_up)

    @property
    def problems(self) -> list[str]:
        """Sentences on what kept the samples from being more like real inputs."""
        return self._sampler.problems

    def observe(self, tensors: Iterable[Tensor], see: See) -> None:
        """Run the exact model on the calibration samples and on its special tokens, and show `see` these tensors.

        They may be inputs, lie in a branch, or be those of an edited copy. One that the exact model lacks is never
        seen, and nor is a constant. Only a few values are in memory at a time. Raises CannotRun.
        """
        self._run([*self._sampler.calibration().batches, *self._sampler.specials()], tensors, see)

    def _run(self, batches: Sequence[Batch], tensors: Iterable[Tensor], see: See) -> list[Run]:
        facts = self._facts
        watched = {key_of(tensor): tensor for tensor in tensors}
        # One step shows every token to every node, unless the graph treats later steps or the last token apart.
        needs_steps = bool(facts.signature.branch) or is_for_later_steps(facts) or gives_one_token(facts)
        generator = Generator(
            facts, needs_steps and self._sampler.keeps, watched, lambda key, values: see(watched[key], values)
        )
        runs = [generator.start(batch) for batch in batches]
        self._progress("Calibrating", 0, 1)
        for _ in generator.steps(runs, None if needs_steps else 0):
            pass
        return runs

    @cached_property
    def calibration(self) -> Calibration:
        """The calibration statistics, which are empty if the model is not to be or cannot be calibrated."""
        if not self._calibrates:
            if self._given:
                raise UsageError("--calibration cannot be used, since --no-calibrate is given.")
            return Calibration(why_not="--no-calibrate is given")
        try:
            samples = self._sampler.calibration(may_keep=True)
            if samples.text == "random" or (NOISE in samples.made_up and samples.text != "given"):
                return Calibration(why_not=f"it would see only {' and '.join(samples.made_up)}{_GIVE_REAL}")
            return self._calibrate(samples)
        except CannotRun as error:
            if self._given:
                raise InputError(f"The model fails on the samples in {self._given}: {error}.") from error
            return Calibration(why_not=f"the model fails on the samples ({error}){_GIVE_REAL}")

    def _calibrate(self, samples: SampleSet) -> Calibration:
        facts = self._facts
        channels: ByTensor[Channels] = ByTensor()

        def see(tensor: Tensor, values: Array) -> None:
            before, own = channels.get(tensor), Channels.of(values)
            channels[tensor] = before + own if before else own

        products = [node for node in facts.index.nodes() if node.op in ("MatMul", "Gemm")]
        inputs = [node.required(0) for node in products if not facts.is_data(node.required(1))]
        runs = self._run(samples.batches, inputs, see)
        pasts = [past.name for past in facts.signature.buffers if len(facts[past].dims) == _CACHE_RANK]
        caches = {name: _joined([run.inputs[name] for run in runs]) for name in pasts}
        tokens = sum(math.prod(batch.tokens.shape[:2]) for batch in samples.batches if batch.tokens is not None)
        return Calibration(tokens, _basis(samples, tokens), channels, caches)

    @cached_property
    def _reference(self) -> Reference:
        return self._sampler.reference()

    def loss(self, lossy: Facts) -> Loss:
        """Measure the lossy model against the exact one, on other samples than calibration used. Raises CannotRun."""
        self._progress("Measuring the loss", 0, 2)
        reference = self._reference
        self._progress("Measuring the loss", 1, 2)
        return reference.loss(lossy)


def _basis(samples: SampleSet, tokens: int) -> str:
    made_up = " and ".join(samples.made_up)
    if not tokens:
        return made_up if samples.text != "given" else "the given inputs"
    return f"{tokens} tokens" + (f", from {made_up}" if made_up else "")


def _joined(caches_bgtd: Sequence[Array]) -> Array:
    """The tokens of all the rows of these caches, as one row."""
    return np.concatenate([row_gtd for cache_bgtd in caches_bgtd for row_gtd in cache_bgtd], axis=1)[None]
