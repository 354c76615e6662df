"""What the lossy passes share: a base class, one calibration run, and the measurement of their joint loss."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.tokenizer import tokenized_lines
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import FuseReport, Loss
from gqa_fuser.runtime.releases import OLDEST, Version, parse_version, show
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.runtime.targets import CPU, WEBGPU, Feature
from gqa_fuser.verification.generator import LENGTH, Generator, can_generate
from gqa_fuser.verification.loss import MOST_GIVEN_TOKENS, Reference, first_tokens, fits_in_memory, require_known

_IN_INT8 = 4  # the accuracy_level at which a kernel may round the activations to 8 bits

_CALIBRATION_SEED = 0


class LossyRewrite(Rewrite):
    """The base of the lossy passes, which run after the exact fusion has been verified."""

    effect = Effect.LOSSY

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        self.samples = samples_of(self.decoder, settings)
        self.kernel = settings.own_kernel
        self._oldest: Version = OLDEST

    def uses(self, model: Model, *features: Feature) -> Model:
        """The model, annotated with the oldest release that has these features too."""
        own = self.decoder.facts.fusion
        before = parse_version(own.oldest_onnxruntime) if own and own.oldest_onnxruntime else OLDEST
        self._oldest = max([before, *map(self.kernel.since, features)])
        return model.annotated(oldest_onnxruntime=show(self._oldest))

    def accuracy_level(self, product: Node, is_half: bool) -> int:
        """MatMulNBits' accuracy_level for this product, as onnxruntime-genai's model builder would set it.

        With a level, the CPU provider's float16 kernel gives zeros unless its scales are constants of the node's own
        graph. They are not in a branch, nor behind the casts that the provider leaves if its optimizer is off.
        """
        target = self.kernel.target
        if is_half and (target is CPU or product.scope.owner):
            return 0
        return _IN_INT8 if target.name in (CPU.name, WEBGPU.name) else 0

    def report(self, report: FuseReport) -> FuseReport:
        before = parse_version(report.oldest_onnxruntime) if report.oldest_onnxruntime else OLDEST
        return replace(super().report(report), oldest_onnxruntime=show(max(before, self._oldest)))


@dataclass(frozen=True)
class Calibration:
    """The statistics that running the exact model on some text gave."""

    tokens: int = 0
    squares: dict[str, Array] = field(default_factory=dict)  # by a product's input, each channel's sum of squares
    caches: dict[str, Array] = field(default_factory=dict)  # by the name of the past, [rows, heads, tokens, size]


def samples_of(decoder: Decoder, settings: Settings) -> Samples:
    """The `Samples` of the model as it was before any lossy pass. All passes get the same object."""
    exact = decoder.exact or decoder.analysis
    return exact.shared(Samples, lambda: Samples(exact.facts, settings))


class Samples:
    """Runs the exact model on sample text, for calibration and as the reference for the loss."""

    def __init__(self, exact: Facts, settings: Settings) -> None:
        self._facts = exact
        self._options = settings.options
        self._config = settings.config
        self._progress = settings.progress
        self._generator: Generator | None = None

    @property
    def why_uncalibrated(self) -> str | None:
        if not self._options.calibrate:
            return "--no-calibrate is given"
        return None if can_generate(self._facts) else "the model cannot generate from token ids alone"

    @cached_property
    def calibration(self) -> Calibration:
        """The calibration statistics, which are empty if the model is not to be or cannot be calibrated."""
        if self.why_uncalibrated:
            if self._options.calibration:
                raise UsageError(f"--calibration cannot be used, since {self.why_uncalibrated}.")
            return Calibration()
        products = [node for node in self._facts.index.main.nodes if node.op in ("MatMul", "Gemm")]
        inputs = [node.required(0) for node in products if not self._facts.is_data(node.required(1))]
        self._generator = Generator(self._facts, keeps=True, watched={each.name for each in inputs if each.producer})
        try:
            return self._calibrate(self._generator)
        except CannotRun as error:
            raise InputError(f"The model fails while it is calibrated: {error}. Pass --no-calibrate.") from error

    def _calibrate(self, generator: Generator) -> Calibration:
        squares: dict[str, Array] = {}

        def add(name: str, values: Array) -> None:
            rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
            squares[name] = squares.get(name, 0) + np.square(rows).sum(axis=0)

        random = np.random.default_rng(_CALIBRATION_SEED)
        tokens_bt = self._given_tokens(generator) if self._options.calibration else first_tokens(generator, random)
        generator.session.watch = add
        for done, _ in enumerate(generator.steps(tokens_bt, None if self._options.calibration else random)):
            self._progress("Calibrating", done, tokens_bt.shape[1])
        generator.session.watch = None
        return Calibration(tokens_bt.size, squares, generator.states)

    def _given_tokens(self, generator: Generator) -> Array:
        """The tokens of the user's calibration text, cut into rows of one length."""
        lines = tokenized_lines(Path(self._options.calibration or ""), self._config, MOST_GIVEN_TOKENS)
        tokens = [token for line in lines for token in line]
        require_known(tokens, generator)
        if len(tokens) < LENGTH:
            raise InputError(f"Calibration needs {LENGTH} tokens or more, and the text has {len(tokens)}.")
        _, length = generator.fitted(1, LENGTH)
        return np.resize(tokens, generator.fitted(len(tokens) // length, length))

    def loss(self, lossy: Facts) -> Loss:
        """Measure the lossy model against the exact one, on other tokens than calibration used. Raises CannotRun."""
        self._progress("Measuring the loss", 0, 2)
        generator = self._generator or Generator(self._facts, keeps=fits_in_memory(self._facts))
        reference = Reference.of(generator)
        keeps = generator.keeps
        self._generator = None
        del generator  # one model is in memory at a time
        self._progress("Measuring the loss", 1, 2)
        return reference.loss(lossy, keeps)
