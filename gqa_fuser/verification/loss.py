"""How much a lossy model differs from another: the divergence of their next-token distributions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.weights import Array
from gqa_fuser.report import Loss
from gqa_fuser.verification.generator import LENGTH, Generator, can_generate
from gqa_fuser.verification.stand_in import weight_bytes

ROWS = 4
MOST_GIVEN_TOKENS = 1024
_MOST_KEPT_BYTES = 600 * 10**6  # a larger model is never in memory whole just to be measured
_MEASURING_SEED = 1


def fits_in_memory(facts: Facts) -> bool:
    return weight_bytes(facts.index.model) <= _MOST_KEPT_BYTES


def first_tokens(generator: Generator, random: np.random.Generator) -> Array:
    """Rows of random tokens. Sampling keeps only the first of each."""
    return random.integers(0, generator.vocabulary, generator.fitted(ROWS, LENGTH))


@dataclass(frozen=True)
class Reference:
    """What the exact model gives on some batches of tokens."""

    batches: Sequence[Array]
    logits: Sequence[Array]
    text: Literal["sampled", "given", "random"]

    @staticmethod
    def of(generator: Generator, lines: Sequence[Sequence[int]] = ()) -> Reference:
        if lines:
            batches = [_as_batch(generator, line) for line in lines]
            return Reference(batches, [generator.logits(tokens_bt)[:1] for tokens_bt in batches], "given")
        random = np.random.default_rng(_MEASURING_SEED)
        tokens_bt = first_tokens(generator, random)
        if not (generator.keeps and can_generate(generator.facts)):
            return Reference([tokens_bt], [generator.logits(tokens_bt)], "random")
        return Reference([tokens_bt], [np.stack(list(generator.steps(tokens_bt, random)), axis=1)], "sampled")

    def loss(self, other: Generator) -> Loss:
        """The divergence is infinite if the other model gives NaN."""
        divergences = []
        agreements = []
        for tokens_bt, expected_btv in zip(self.batches, self.logits, strict=True):
            for expected_tv, found_tv in zip(expected_btv, other.logits(tokens_bt), strict=False):
                if expected_tv.shape[1] != found_tv.shape[1]:
                    raise InputError(f"The models have {expected_tv.shape[1]} and {found_tv.shape[1]} logits a token.")
                for expected_v, found_v in zip(expected_tv[::-1], found_tv[::-1], strict=False):
                    divergences.append(_divergence(expected_v, found_v))
                    agreements.append(expected_v.argmax() == found_v.argmax())
        return Loss(float(np.mean(divergences)), float(np.mean(agreements)), len(divergences), self.text)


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


def _log_probabilities(logits_v: Array) -> Array:
    shifted_v = logits_v.astype(np.float64) - logits_v.max()
    return np.asarray(shifted_v - np.log(np.exp(shifted_v).sum()))
