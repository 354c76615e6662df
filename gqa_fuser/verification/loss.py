"""How much a lossy model differs from another: the divergence of their next-token distributions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import InputError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.report import Loss, LossText
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import Batch, Generator, continues, gives_one_token, predicts_tokens

_MAIN = ""  # the key of the main output, whatever each model calls it
_SMALL_SHARE = 0.35  # of the exact model's weights. A session holds about twice its own


@dataclass(frozen=True)
class SampleSet:
    """Some batches of input for one graph, and where they come from."""

    batches: Sequence[Batch]
    text: LossText
    made_up: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reference:
    """What the exact model gives on some samples."""

    samples: SampleSet
    results: Mapping[str, Sequence[Array]]  # by output and batch, as [rows, tokens, channels]
    are_distributions: bool
    keeps: bool  # whether a model may be in memory whole
    exact_bytes: int  # of the exact model's weights

    @staticmethod
    def of(exact: Generator, samples: SampleSet) -> Reference:
        facts = exact.facts
        predicts = predicts_tokens(facts)
        results = _results(exact, samples.batches, [_MAIN, *_further_outputs(facts)])
        if any(np.isnan(each).any() for each in results[_MAIN]):
            raise CannotRun("the exact model gives NaN on the samples")
        return Reference(samples, results, predicts, exact.keeps, facts.index.model.weight_bytes)

    def loss(self, other: Facts) -> Loss:
        """Measure another model against the reference. The divergence is infinite if that model gives NaN.

        Quantized weights in float16 have a kernel of their own, so that is run too, and the larger loss counts.
        """
        # One that gives only the last token's logits needs a step for each token, and may be small enough for that.
        is_small = gives_one_token(other) and other.index.model.weight_bytes < self.exact_bytes * _SMALL_SHARE
        losses = self._losses(Generator(other, self.keeps or is_small))
        products = [node for node in other.index.nodes() if node.op == MS + "MatMulNBits"]
        if self.keeps and any(other[node.output].dtype == TensorProto.FLOAT16 for node in products):
            with attempt("to run the model as it is written"):
                losses += self._losses(Generator(other, self.keeps, as_written=True))
        own = "KL divergence" if self.are_distributions else "relative error"
        others = max((loss.divergence for loss in losses if loss.measure != own), default=None)
        largest = max((loss for loss in losses if loss.measure == own), key=lambda loss: loss.divergence)
        return replace(largest, other_outputs=others)

    def _losses(self, other: Generator) -> list[Loss]:
        """The loss of each output that both models have."""
        common = {_MAIN, *_further_outputs(other.facts)}
        found = _results(other, self.samples.batches, [name for name in self.results if name in common])
        return [self._loss(name, list(self._pairs(self.results[name], found[name]))) for name in found]

    def _loss(self, name: str, pairs: Sequence[tuple[Array, Array]]) -> Loss:
        same = np.concatenate(
            [expected_tv.argmax(axis=1) == found_tv.argmax(axis=1) for expected_tv, found_tv in pairs]
        )
        loss = Loss(0.0, float(same.mean()), len(same), self.samples.text, made_up=self.samples.made_up)
        if name != _MAIN or not self.are_distributions:
            return replace(loss, divergence=_relative_error(pairs), measure="relative error")
        divergences = [_divergence(*token) for pair in pairs for token in zip(*pair, strict=True)]
        return replace(loss, divergence=float(np.mean(divergences)))

    def _pairs(self, expected: Sequence[Array], found: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
        """The results of both models for each row, as [tokens, channels].

        They are paired from the end, since one may give only the last tokens'.
        """
        for batch, expected_btv, found_btv in zip(self.samples.batches, expected, found, strict=True):
            if expected_btv.shape[2] != found_btv.shape[2]:
                raise InputError(f"The models have {expected_btv.shape[2]} and {found_btv.shape[2]} logits a token.")
            common = min(expected_btv.shape[1], found_btv.shape[1])
            for row, (expected_tv, found_tv) in enumerate(zip(expected_btv, found_btv, strict=False)):
                counted = _counted(batch, row, common)
                yield expected_tv[-common:][counted], found_tv[-common:][counted]


def _counted(batch: Batch, row: int, last: int) -> slice:
    """Those of a row's last tokens that count. At least one does."""
    if not batch.counted or batch.tokens is None:
        return slice(None)
    before = batch.tokens.shape[1] - last
    return slice(max(batch.counted[row].start - before, 0), max(batch.counted[row].stop - before, 1))


def _further_outputs(facts: Facts) -> list[str]:
    """The outputs that are embeddings too, such as a pooled one or that of a second tower. Caches are left out."""
    outputs = [tensor for tensor in facts.index.main.outputs if tensor is not facts.signature.logits]
    floats = [each for each in outputs if facts[each].dtype in FLOATS]
    if predicts_tokens(facts) or continues(facts):  # of its steps, only results for each token can be joined
        signature = facts.signature
        presents = [state.output for state in signature.states]
        by_token = [each for each in floats if (facts[each].shape or ())[:-1] == (signature.batch, signature.new)]
        return [each.name for each in by_token if each not in presents]
    return [each.name for each in floats if len(facts[each].shape or ()) in (2, 3) or _is_cross_cache(facts, each)]


def _is_cross_cache(facts: Facts, output: Tensor) -> bool:
    """True for the keys or values that an audio encoder gives its decoder. Attention weights are square."""
    shape = facts[output].shape or ()
    return facts.signature.tokens is None and len(shape) == 4 and shape[2] != shape[3]


def _results(generator: Generator, batches: Sequence[Batch], names: Sequence[str]) -> dict[str, list[Array]]:
    """These outputs for each batch, as [rows, tokens, channels]. A graph may give only the last tokens'."""
    pieces: dict[str, list[list[Array]]] = {name: [[] for _ in batches] for name in names}
    for number, outputs in generator.steps([generator.start(batch) for batch in batches]):
        for name in names:
            own = name or generator.facts.signature.logits.name
            result = outputs[own]
            if not isinstance(result, np.ndarray) or result.dtype.kind in "OU" or not result.size:
                raise CannotRun(f"its output '{own}' holds no numbers")
            result = result.reshape(-1, 1) if result.ndim < 2 else result
            pieces[name][number].append(result.reshape(len(result), -1, result.shape[-1]))
    return {name: [np.concatenate(steps, axis=1) for steps in own] for name, own in pieces.items()}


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
