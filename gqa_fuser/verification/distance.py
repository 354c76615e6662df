"""How far the outputs of two runs of one scenario are apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.graph.weights import Array
from gqa_fuser.verification.runner import Piece, RunOutputs

_INCOMPARABLE = np.array([np.inf])
ROUNDING_MARGIN = 4  # an error counts as rounding up to so many times what rounding was seen to do
_TINY = 1e-30
_BANNED = 1e9  # a value of this size stands for infinity, and would make any error look small


@dataclass(frozen=True)
class Measure:
    tolerance: float
    quantile: float
    name: str
    most_other_ids: float  # the share of a token's integers that may differ, since near ties change places


def errors(expected: RunOutputs, found: RunOutputs) -> Iterator[tuple[str, Array]]:
    """For each output and state, each token's largest difference, relative to the largest expected value.

    NaN and another shape count as infinite. For integers, it is the share of the token's entries that differ.
    """
    for name, pieces in expected.pieces.items():
        if name in found.pieces:
            yield name, _of_output(pieces, found.pieces[name])
    for (name, wanted), got in zip(expected.states.items(), found.states.values(), strict=False):
        if wanted is not None and got is not None:
            yield name, _differences(wanted, got)


def discrete_names(run: RunOutputs) -> set[str]:
    names = {name for name, array in run.states.items() if array is not None and is_discrete(array)}
    for name, pieces in run.pieces.items():
        if any(is_discrete(piece.values_sc) for piece in pieces.values()):
            names.add(name)
    return names


def largest_error(expected: RunOutputs, found: RunOutputs) -> float:
    return max((float(each.max(initial=0)) for _, each in errors(expected, found)), default=np.inf)


def midpoint(first: RunOutputs, second: RunOutputs) -> RunOutputs:
    """The mean of the outputs of two runs of one scenario."""
    pieces = {
        name: {
            key: replace(piece, values_sc=(piece.values_sc + second.pieces[name][key].values_sc) / 2)
            for key, piece in own.items()
        }
        for name, own in first.pieces.items()
    }
    return RunOutputs(pieces)


def _of_output(expected: Mapping[tuple[int, int], Piece], found: Mapping[tuple[int, int], Piece]) -> Array:
    pairs: list[tuple[Array, Array]] = []
    for key in sorted(expected.keys() & found.keys()):
        pairs += _comparable(expected[key], found[key])
    if any(wanted.shape != got.shape for wanted, got in pairs):
        return _INCOMPARABLE
    largest = max((_largest(wanted) for wanted, _ in pairs), default=0)
    return np.concatenate([np.zeros(0), *(_differences(wanted, got, largest) for wanted, got in pairs)])


def _comparable(expected: Piece, found: Piece) -> Iterator[tuple[Array, Array]]:
    if expected.by_token and found.by_token:
        yield expected.values_sc, found.values_sc
    elif expected.by_token:  # the rewritten model gives the last unpadded token alone
        yield expected.values_sc[-1:], found.values_sc
    elif not expected.ends_in_padding:
        yield expected.values_sc, found.values_sc[-1:]


def _largest(array: Array) -> float:
    sizes = np.abs(array.astype(np.float32))
    return float(sizes.max(initial=0, where=sizes < _BANNED))


def _differences(expected: Array, found: Array, largest: float | None = None) -> Array:
    if expected.shape != found.shape:
        return _INCOMPARABLE
    if is_discrete(expected):
        return np.asarray((expected != found).mean(axis=-1), np.float32)
    with np.errstate(all="ignore"):
        gaps = np.abs(found.astype(np.float32) - expected.astype(np.float32))
        gaps = gaps.max(axis=-1, initial=0, where=expected != found)
        relative = gaps / max(_largest(expected) if largest is None else largest, _TINY)
    return np.asarray(np.where(np.isfinite(relative), relative, np.inf))


def is_discrete(array: Array) -> bool:
    """True for integers and booleans, such as token ids, which are either the same or not."""
    return array.dtype.kind in "iub"
