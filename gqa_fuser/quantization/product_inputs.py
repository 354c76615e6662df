"""The rows that calibration has seen of each product's input. They wait in a temporary file, in a byte a value."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.weights import Array, Computed, Spooled

_LARGEST = 127
# Of a row, relative to the median row. A few tokens, such as the first, have activations that are thousands of times as
# large as the rest, and would be all that counts.
_LONGEST = 3


@dataclass(frozen=True)
class _Piece:
    """Even the small parts are in the file. Kept in memory among the large arrays, they would fragment the heap."""

    lengths: Computed  # of each row, in float32
    steps: Computed  # of each channel, in float32
    numbers: Computed  # of each row, once it has the length 1


class ProductInputs:
    def __init__(self) -> None:
        self._file = Spooled()
        self._pieces: dict[Hashable, list[_Piece]] = {}

    def add(self, key: Hashable, values: Array) -> None:
        """The channels are the last axis. Rows that are zero or not finite are left out."""
        rows_tk = values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            lengths_t = np.sqrt(np.einsum("tk,tk->t", rows_tk, rows_tk))
        is_usable_t = np.isfinite(lengths_t) & (lengths_t > 0)
        if not is_usable_t.any():
            return
        lengths_t = lengths_t[is_usable_t]
        rows_tk = rows_tk[is_usable_t] / lengths_t[:, None]
        steps_k = np.maximum(np.abs(rows_tk).max(axis=0) / _LARGEST, np.finfo(np.float32).tiny)
        numbers_tk = np.rint(rows_tk / steps_k).astype(np.int8)
        piece = _Piece(*(self._file.append(part.tobytes()) for part in (lengths_t, steps_k, numbers_tk)))
        self._pieces.setdefault(key, []).append(piece)

    def rows(self, keys: Iterable[Hashable], most: int) -> Array | None:
        """At most so many rows of these tensors, evenly chosen, and all scaled alike. None if there are none."""
        pieces = [piece for key in keys for piece in self._pieces.get(key, ())]
        if not pieces:
            return None
        lengths = [np.frombuffer(bytes(piece.lengths.read()), np.float32) for piece in pieces]
        median, stride = np.median(np.concatenate(lengths)), math.ceil(sum(map(len, lengths)) / most)
        parts = []
        for piece, lengths_t in zip(pieces, lengths, strict=True):
            steps_k = np.frombuffer(piece.steps.read(), np.float32)
            numbers_tk = np.frombuffer(piece.numbers.read(), np.int8).reshape(-1, len(steps_k))
            parts.append(numbers_tk[::stride] * steps_k * np.minimum(lengths_t[::stride, None] / median, _LONGEST))
        return np.concatenate(parts)
