"""What the lossy passes learn by running the exact model: statistics of its tensors, and their joint loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import Loss
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import Generator, Run, gives_one_token, is_for_later_steps
from gqa_fuser.verification.loss import Reference, SampleSet
from gqa_fuser.verification.samples.sampler import Sampler, fits_in_memory
from gqa_fuser.verification.staged_session import TensorKey, key_of

T = TypeVar("T")
See = Callable[[Tensor, Array], None]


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
    channels: ByTensor[Channels] = field(default_factory=ByTensor)  # of each activation that a weight multiplies
    caches: dict[str, Array] = field(default_factory=dict)  # by the name of the past, [rows, heads, tokens, size]
    squares: dict[str, Array] = field(default_factory=dict)  # those of `channels`, by name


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
        self._sampler = Sampler(exact, settings.config)

    @property
    def why_uncalibrated(self) -> str | None:
        if not self._calibrates:
            return "--no-calibrate is given"
        return None if self._sampler.can_generate else "the model cannot generate from token ids alone"

    def observe(self, tensors: Iterable[Tensor], see: See) -> None:
        """Run the exact model on the calibration samples, and call `see` with each value of each of these tensors.

        They may be inputs, lie in a branch, or be those of an edited copy. One that the exact model lacks is never
        seen, and nor is a constant. Only a few values are in memory at a time. Raises CannotRun.
        """
        self._run(tensors, see)

    def _run(self, tensors: Iterable[Tensor], see: See) -> list[Run]:
        facts = self._facts
        watched = {key_of(tensor): tensor for tensor in tensors}
        # One step shows every token to every node, unless the graph treats later steps or the last token apart.
        needs_steps = bool(facts.signature.branch) or is_for_later_steps(facts) or gives_one_token(facts)
        keeps = needs_steps and fits_in_memory(facts)
        generator = Generator(facts, keeps, watched, lambda key, values: see(watched[key], values))
        runs = [generator.start(batch) for batch in self._calibration_samples.batches]
        for _ in generator.steps(runs, None if needs_steps else 0):
            self._progress("Calibrating", 0, 1)
        return runs

    @cached_property
    def _calibration_samples(self) -> SampleSet:
        return self._sampler.calibration(self._given)

    @cached_property
    def largest(self) -> ByTensor[float]:
        """The largest finite magnitude of each float input and result. Raises CannotRun."""
        facts = self._facts
        found: ByTensor[float] = ByTensor()

        def see(tensor: Tensor, values: Array) -> None:
            found[tensor] = max(found.get(tensor) or 0.0, _largest_finite(values))

        tensors = (tensor for scope in facts.index.main.walk() for tensor in scope.tensors.values())
        self.observe((tensor for tensor in tensors if facts[tensor].dtype in FLOATS), see)
        return found

    @cached_property
    def calibration(self) -> Calibration:
        """The calibration statistics, which are empty if the model is not to be or cannot be calibrated."""
        if self.why_uncalibrated:
            if self._given:
                raise UsageError(f"--calibration cannot be used, since {self.why_uncalibrated}.")
            return Calibration()
        try:
            return self._calibrate()
        except CannotRun as error:
            raise InputError(f"The model fails while it is calibrated: {error}. Pass --no-calibrate.") from error

    def _calibrate(self) -> Calibration:
        facts = self._facts
        channels: ByTensor[Channels] = ByTensor()
        squares: dict[str, Array] = {}

        def see(tensor: Tensor, values: Array) -> None:
            before, own = channels.get(tensor), Channels.of(values)
            channels[tensor] = total = before + own if before else own
            squares[tensor.name] = total.squares

        products = [node for node in facts.index.nodes() if node.op in ("MatMul", "Gemm")]
        runs = self._run([node.required(0) for node in products if not facts.is_data(node.required(1))], see)
        names = [past.name for past in facts.signature.buffers]
        tokens = sum(run.batch.tokens.size for run in runs if run.batch.tokens is not None)
        return Calibration(tokens, channels, {name: runs[0].inputs[name] for name in names}, squares)

    @cached_property
    def _reference(self) -> Reference:
        return self._sampler.reference()

    def loss(self, lossy: Facts) -> Loss:
        """Measure the lossy model against the exact one, on other samples than calibration used. Raises CannotRun."""
        self._progress("Measuring the loss", 0, 2)
        reference = self._reference
        self._progress("Measuring the loss", 1, 2)
        return reference.loss(lossy)


def _largest_finite(values: Array) -> float:
    largest = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return largest if np.isfinite(largest) else float(np.abs(values).max(initial=0, where=np.isfinite(values)))
