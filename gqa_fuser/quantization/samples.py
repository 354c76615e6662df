"""What the lossy passes learn by running the exact model: statistics of its tensors, and their joint loss."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.product_inputs import ProductInputs
from gqa_fuser.quantization.twins import Twins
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
_Watched = dict[TensorKey, list[Tensor]]  # the tensors to watch, each with those that it is shown as

_CACHE_RANK = 4
_FEW_TOKENS = 192
_MOST_ROWS = 10_000  # of one product's input. More would take memory, and add little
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
    inputs: ProductInputs | None = None  # the rows of those activations, in place of the two above
    why_not: str | None = None  # if there are none

    def rows_of(self, tensors: Iterable[Tensor]) -> Array | None:
        return self.inputs.rows(map(key_of, tensors), _MOST_ROWS) if self.inputs else None


def samples_of(decoder: Decoder, settings: Settings) -> Samples:
    """The `Samples` of the model as it was before any lossy pass. All passes get the same object."""
    exact = decoder.exact or decoder.analysis
    all_tokens = decoder.all_tokens
    return exact.shared(Samples, lambda: Samples(exact.facts, settings, all_tokens.facts if all_tokens else None))


class Samples:
    """Runs the exact model on samples. Nothing is computed twice, and nothing depends on the precision.

    If the model selects its last token, `all_tokens` is its form before that, which shows every token in one step.
    """

    def __init__(self, exact: Facts, settings: Settings, all_tokens: Facts | None = None) -> None:
        self._exact = exact
        self.facts = all_tokens or exact  # the model that samples, calibrates and is the reference
        self._calibrates = settings.options.calibrate
        self._given = Path(settings.options.calibration) if settings.options.calibration else None
        self._progress = settings.progress
        self._sampler = Sampler(self.facts, settings.config, self._given, settings.progress, settings.partners)

    @cached_property
    def twins(self) -> Twins:
        """Leads from the exact model's nodes to those of `facts`."""
        return Twins(self._exact, self.facts)

    @property
    def keeps(self) -> bool:
        """True if the model is small enough to be in memory whole."""
        return self._sampler.keeps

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

    @property
    def short_batches(self) -> list[Batch]:
        """A few hundred tokens of the calibration samples, for a measurement that is made many times."""
        batches = self._sampler.calibration().batches
        counts = list(accumulate(_tokens([batch]) or _FEW_TOKENS for batch in batches))
        return [batch.first_rows(2 * _FEW_TOKENS) for batch in batches[: bisect_left(counts, _FEW_TOKENS) + 1]]

    def observe(self, tensors: Iterable[Tensor], see: See) -> None:
        """Run the exact model on the calibration samples and on its special tokens, and show `see` these tensors.

        They may be inputs, lie in a branch, or be those of an edited copy. One that the exact model lacks is never
        seen, and nor is a constant. Only a few values are in memory at a time. Raises CannotRun.
        """
        batches = [*self._sampler.calibration().batches, *self._sampler.specials()]
        self._run(self._exact, batches, {key_of(tensor): [tensor] for tensor in tensors}, see)

    def _run(
        self,
        facts: Facts,
        batches: Sequence[Batch],
        watched: _Watched,
        see: See,
        caches: bool = False,
        is_long: bool = False,
    ) -> list[Run]:
        """With `caches`, the runs end with their caches. Otherwise no output is kept, or computed without need."""

        def watch(key: TensorKey, values: Array) -> None:
            for tensor in watched[key]:
                see(tensor, values)

        # One step shows every token to every node, unless the graph treats later steps or the last token apart.
        needs_steps = (
            bool(facts.signature.branch) or is_for_later_steps(facts) or (gives_one_token(facts) and not is_long)
        )
        generator = Generator(facts, needs_steps and self.keeps, watched, watch)
        runs = [generator.start(batch) for batch in batches]
        progress = partial(self._progress, "Calibrating")
        for _ in generator.steps(runs, None if needs_steps else 0, None if caches else (), progress):
            pass
        return runs

    @cached_property
    def _product_inputs(self) -> _Watched:
        """Each activation that a weight multiplies, by the tensor of `facts` that has its values."""
        exact = self._exact
        watched: _Watched = {}
        for node in exact.index.nodes():
            if node.op in ("MatMul", "Gemm") and not exact.is_data(node.required(1)):
                for twin in self.twins.of(node)[:1]:
                    tensors = watched.setdefault(key_of(twin.required(0)), [])
                    tensors += [node.required(0)] * (node.required(0) not in tensors)
        return watched

    @cached_property
    def calibration(self) -> Calibration:
        """The statistics of each channel, which are empty if the model is not to be or cannot be calibrated."""
        return self._if_possible(self._calibrate)

    @cached_property
    def long_calibration(self) -> Calibration:
        """The same for the rows of each product's input, of which error feedback needs thousands."""
        return self._if_possible(self._calibrate_at_length)

    def _if_possible(self, calibrate: Callable[[SampleSet], Calibration]) -> Calibration:
        if not self._calibrates:
            if self._given:
                raise UsageError("--calibration cannot be used, since --no-calibrate is given.")
            return Calibration(why_not="--no-calibrate is given")
        try:
            samples = self._sampler.calibration(may_sample=True)
            if samples.text == "random" or (NOISE in samples.made_up and samples.text != "given"):
                return Calibration(why_not=f"it would see only {' and '.join(samples.made_up)}{_GIVE_REAL}")
            return calibrate(samples)
        except CannotRun as error:
            if self._given:
                raise InputError(f"The model fails on the samples in {self._given}: {error}.") from error
            return Calibration(why_not=f"the model fails on the samples ({error}){_GIVE_REAL}")

    def _calibrate(self, samples: SampleSet) -> Calibration:
        facts = self.facts
        channels: ByTensor[Channels] = ByTensor()

        def see(tensor: Tensor, values: Array) -> None:
            before, own = channels.get(tensor), Channels.of(values)
            channels[tensor] = before + own if before else own

        runs = self._run(facts, samples.batches, self._product_inputs, see, caches=True)
        pasts = [past.name for past in facts.signature.buffers if len(facts[past].dims) == _CACHE_RANK]
        caches = {name: _joined([run.inputs[name] for run in runs]) for name in pasts}
        tokens = _tokens(samples.batches)
        return Calibration(tokens, _basis(samples, tokens), channels, caches)

    def _calibrate_at_length(self, samples: SampleSet) -> Calibration:
        inputs = ProductInputs()

        def see(tensor: Tensor, values: Array) -> None:
            inputs.add(key_of(tensor), values)

        short, long = self._sampler.long_calibration()
        if gives_one_token(self.facts):  # its head sees each token only in a step of its own
            self._run(self.facts, short, self._product_inputs, see)
            self._run(self.facts, long, self._product_inputs, see, is_long=True)
        else:
            self._run(self.facts, [*short, *long], self._product_inputs, see)
        tokens = _tokens([*short, *long])
        return Calibration(tokens, _basis(samples, tokens), inputs=inputs)

    @cached_property
    def _reference(self) -> Reference:
        return self._sampler.reference()

    def loss(self, lossy: Facts, lossy_partners: Sequence[Model] = ()) -> Loss:
        """Measure the lossy model against the exact one, on other samples than calibration used. Raises CannotRun."""
        self._progress("Measuring the loss", 0, 2)
        reference = self._reference
        self._progress("Measuring the loss", 1, 2)
        return self._sampler.behind(lossy_partners, reference).loss(lossy)


def _tokens(batches: Sequence[Batch]) -> int:
    return sum(math.prod(batch.tokens.shape[:2]) for batch in batches if batch.tokens is not None)


def _basis(samples: SampleSet, tokens: int) -> str:
    made_up = " and ".join(samples.made_up)
    if not tokens:
        return made_up if samples.text != "given" else "the given inputs"
    return f"{tokens:,} tokens" + (f", from {made_up}" if made_up else "")


def _joined(caches_bgtd: Sequence[Array]) -> Array:
    """The tokens of all the rows of these caches, as one row."""
    return np.concatenate([row_gtd for cache_bgtd in caches_bgtd for row_gtd in cache_bgtd], axis=1)[None]
