"""How much a lossy model differs from another: the divergence of their next-token distributions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.report import Loss
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import Batch, Generator, predicts_tokens


@dataclass(frozen=True)
class SampleSet:
    """Some batches of input for one graph, and where they come from."""

    batches: Sequence[Batch]
    text: Literal["sampled", "given", "random"]


@dataclass(frozen=True)
class Reference:
    """What the exact model gives on some samples."""

    samples: SampleSet
    results: Sequence[Array]  # for each batch, as [rows, tokens, channels]
    are_distributions: bool
    keeps: bool  # whether a model may be in memory whole

    @staticmethod
    def of(exact: Generator, samples: SampleSet) -> Reference:
        return Reference(samples, _results(exact, samples.batches), predicts_tokens(exact.facts), exact.keeps)

    def loss(self, other: Facts) -> Loss:
        """Measure another model against the reference. The divergence is infinite if that model gives NaN.

        Quantized weights in float16 have a kernel of their own, so that is run too, and the larger loss counts.
        """
        losses = [self._loss(Generator(other, self.keeps))]
        products = [node for node in other.index.nodes() if node.op == MS + "MatMulNBits"]
        if self.keeps and any(other[node.output].dtype == TensorProto.FLOAT16 for node in products):
            with attempt("to run the model as it is written"):
                losses.append(self._loss(Generator(other, self.keeps, as_written=True)))
        return max(losses, key=lambda loss: loss.divergence)

    def _loss(self, other: Generator) -> Loss:
        pairs = list(self._pairs(other))
        same = np.concatenate(
            [expected_tv.argmax(axis=1) == found_tv.argmax(axis=1) for expected_tv, found_tv in pairs]
        )
        figures = float(same.mean()), len(same), self.samples.text
        if not self.are_distributions:
            return Loss(_relative_error(pairs), *figures, "relative error")
        divergences = [_divergence(*token) for pair in pairs for token in zip(*pair, strict=True)]
        return Loss(float(np.mean(divergences)), *figures)

    def _pairs(self, other: Generator) -> Iterator[tuple[Array, Array]]:
        """The results of both models for each row, as [tokens, channels].

        They are paired from the end, since one may give only the last tokens'.
        """
        batches = self.samples.batches
        for batch, expected_btv, found_btv in zip(batches, self.results, _results(other, batches), strict=True):
            if expected_btv.shape[2] != found_btv.shape[2]:
                raise InputError(f"The models have {expected_btv.shape[2]} and {found_btv.shape[2]} logits a token.")
            common = min(expected_btv.shape[1], found_btv.shape[1])
            for row, (expected_tv, found_tv) in enumerate(zip(expected_btv, found_btv, strict=False)):
                ignored = (
                    batch.tokens.shape[1] - batch.lengths[row] if batch.lengths and batch.tokens is not None else 0
                )
                counted = slice(0, max(common - ignored, 1))
                yield expected_tv[-common:][counted], found_tv[-common:][counted]


def _results(generator: Generator, batches: Sequence[Batch]) -> list[Array]:
    """The main output for each batch, as [rows, tokens, channels]. A graph may give only the last tokens'."""
    name = generator.facts.signature.logits.name
    pieces: list[list[Array]] = [[] for _ in batches]
    for number, outputs in generator.steps([generator.start(batch) for batch in batches]):
        result = outputs[name]
        if not isinstance(result, np.ndarray) or result.dtype.kind in "OU" or not result.size:
            raise CannotRun(f"its output '{name}' holds no numbers")
        result = result.reshape(-1, 1) if result.ndim < 2 else result
        pieces[number].append(result.reshape(len(result), -1, result.shape[-1]))
    return [np.concatenate(each, axis=1) for each in pieces]


def _divergence(expected_v: Array, found_v: Array) -> float:
    with np.errstate(all="ignore"):
        expected, found = _log_probabilities(expected_v), _log_probabilities(found_v)
        divergence = np.sum(np.exp(expected) * (expected - found), where=expected != -np.inf)
    return max(float(divergence), 0.0) if np.isfinite(divergence) else np.inf


def _relative_error(pairs: Sequence[tuple[Array, Array]]) -> float:
    """The root mean square of the difference, over that of the exact values."""
    with np.errstate(all="ignore"):
        wrong = sum(np.square(found.astype(np.float64) - expected).sum() for expected, found in pairs)
        whole = sum(np.square(expected.astype(np.float64)).sum() for expected, _ in pairs)
        error = np.sqrt(wrong / (whole or 1))
    return float(error) if np.isfinite(error) else np.inf


def _log_probabilities(logits_v: Array) -> Array:
    shifted_v = logits_v.astype(np.float64) - logits_v.max()
    return np.asarray(shifted_v - np.log(np.exp(shifted_v).sum()))


MOST_GIVEN_TOKENS = fits_in_memory = None  # until pipeline.py has dropped its measure_graph
