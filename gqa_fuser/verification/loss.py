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
from gqa_fuser.verification.generator import LENGTH, Generator, can_generate, predicts_tokens

ROWS = 4
MOST_GIVEN_TOKENS = 1024
_MOST_KEPT_BYTES = 600 * 10**6  # a larger model is never in memory whole just to be measured
_MEASURING_SEED = 1
_POOLED_BATCHES = 8  # for a model that may give one result for a row


def fits_in_memory(facts: Facts) -> bool:
    return facts.index.model.weight_bytes <= _MOST_KEPT_BYTES


def first_tokens(generator: Generator, random: np.random.Generator) -> Array:
    """Rows of random tokens. Sampling keeps only the first of each."""
    _, length = generator.fitted(ROWS, LENGTH)
    rows = ROWS * LENGTH // length  # a model with a short context gets as many tokens, in more rows
    return random.integers(0, generator.vocabulary, generator.fitted(rows, LENGTH))


@dataclass(frozen=True)
class Reference:
    """What the exact model gives on some batches of tokens."""

    batches: Sequence[Array]
    logits: Sequence[Array]
    text: Literal["sampled", "given", "random"]
    are_distributions: bool

    @staticmethod
    def of(generator: Generator, lines: Sequence[Sequence[int]] = ()) -> Reference:
        predicts = predicts_tokens(generator.facts)
        if lines:
            batches = [_as_batch(generator, line) for line in lines]
            return Reference(batches, [generator.logits(tokens_bt)[:1] for tokens_bt in batches], "given", predicts)
        random = np.random.default_rng(_MEASURING_SEED)
        tokens_bt = first_tokens(generator, random)
        if generator.keeps and can_generate(generator.facts):
            logits_btv = np.stack(list(generator.steps(tokens_bt, random)), axis=1)
            return Reference([tokens_bt], [logits_btv], "sampled", predicts)
        further = _POOLED_BATCHES - 1 if generator.keeps and not predicts else 0
        batches = [tokens_bt, *(first_tokens(generator, random) for _ in range(further))]
        return Reference(batches, list(map(generator.logits, batches)), "random", predicts)

    def loss(self, other: Facts, keeps: bool) -> Loss:
        """Measure another model against the reference. The divergence is infinite if that model gives NaN.

        Quantized weights in float16 have a kernel of their own, so that is run too, and the larger loss counts.
        """
        losses = [self._loss(Generator(other, keeps))]
        products = [node for node in other.index.nodes() if node.op == MS + "MatMulNBits"]
        if keeps and any(other[node.output].dtype == TensorProto.FLOAT16 for node in products):
            with attempt("to run the model as it is written"):
                losses.append(self._loss(Generator(other, keeps, as_written=True)))
        return max(losses, key=lambda loss: loss.divergence)

    def _loss(self, other: Generator) -> Loss:
        pairs = list(self._pairs(other))
        agreement = float(np.mean([expected_v.argmax() == found_v.argmax() for expected_v, found_v in pairs]))
        if self.are_distributions:
            return Loss(float(np.mean([_divergence(*pair) for pair in pairs])), agreement, len(pairs), self.text)
        return Loss(_relative_error(pairs), agreement, len(pairs), self.text, "relative error")

    def _pairs(self, other: Generator) -> Iterator[tuple[Array, Array]]:
        """The logits of both models for each token.

        They are paired from the end, since one may give only the last tokens'.
        """
        for tokens_bt, expected_btv in zip(self.batches, self.logits, strict=True):
            for expected_tv, found_tv in zip(expected_btv, other.logits(tokens_bt), strict=False):
                if expected_tv.shape[1] != found_tv.shape[1]:
                    raise InputError(f"The models have {expected_tv.shape[1]} and {found_tv.shape[1]} logits a token.")
                yield from zip(expected_tv[::-1], found_tv[::-1], strict=False)


def require_known(tokens: Sequence[int], generator: Generator) -> None:
    if max(tokens) >= generator.vocabulary:
        raise InputError(f"The tokenizer gives token {max(tokens)}, and the model takes {generator.vocabulary} only.")


def _as_batch(generator: Generator, line: Sequence[int]) -> Array:
    require_known(line, generator)
    rows, length = generator.fitted(1, len(line))
    return np.tile(np.resize(line, length), (rows, 1))


def _divergence(expected_v: Array, found_v: Array) -> float:
    with np.errstate(all="ignore"):
        expected, found = _log_probabilities(expected_v), _log_probabilities(found_v)
        divergence = np.sum(np.exp(expected) * (expected - found), where=expected != -np.inf)
    return max(float(divergence), 0.0) if np.isfinite(divergence) else np.inf


def _relative_error(pairs: Sequence[tuple[Array, Array]]) -> float:
    """The root mean square of the difference, over that of the exact values."""
    expected, found = (np.array(side, np.float64) for side in zip(*pairs, strict=True))
    error = np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1)
    return float(error) if np.isfinite(error) else np.inf


def _log_probabilities(logits_v: Array) -> Array:
    shifted_v = logits_v.astype(np.float64) - logits_v.max()
    return np.asarray(shifted_v - np.log(np.exp(shifted_v).sum()))
