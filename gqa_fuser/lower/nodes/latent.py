"""Latent attention, absorbed: q . (row @ K) = (q @ K') . row, and weights . (row @ V) = (weights . row) @ V."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ir.block import AttentionBlock, Latent
from gqa_fuser.lower.nodes.store import SharedConstants
from gqa_fuser.lower.nodes.views import converted, selected


class Absorbed:
    def __init__(self, inputs: StepInputs, store: SharedConstants, block: AttentionBlock, latent: Latent) -> None:
        self._inputs = inputs
        self._b = inputs.b
        self._store = store
        self._block = block
        self._latent = latent
        self._sides = list(dict.fromkeys(block.caches))

    def query(self) -> str:
        block = self._block
        shape = (block.heads, self._latent.key_size, block.head_size)
        query_bsc = selected(self._inputs, block.query, block.dtype)
        return self._times(self._by_head(query_bsc), self._weight("latent_key", shape, _key_matrix))

    def rows(self) -> str:
        """The latent rows of the new tokens, which are both the operator's keys and its values."""
        parts = dict.fromkeys((self._block.key, self._block.value))
        return self._b.concat([selected(self._inputs, part, self._block.dtype) for part in parts], axis=2)

    def past(self) -> str:
        b = self._b
        parts = []
        for side in self._sides:
            assert side.past
            tensor = side.past.tensor
            part = converted(b, tensor.name, self._inputs.facts[tensor].dtype, self._block.dtype)
            parts.append(part if side.standard else b.along("Unsqueeze", part, [1]))
        return b.concat(parts, axis=3)

    def present_names(self) -> list[str]:
        """The operator's two cache outputs, which are equal. Adds the nodes that make the model's presents."""
        b = self._b
        names = [b.name("present"), b.name("present")]
        start = 0
        for side in self._sides:
            assert side.past and side.present
            end = start + len(side.past.columns)
            part = b.slice(names[0], start, end)
            part = part if side.standard else b.along("Squeeze", part, [1])
            part = converted(b, part, self._block.dtype, self._inputs.facts[side.present].dtype)
            b.node("Identity", [part], [side.present.name])
            start = end
        return names

    def context(self, rows_bsc: str) -> str:
        block = self._block
        shape = (block.heads, self._latent.value_rows, block.value_size)
        rows_bhsc = self._b.slice(self._by_head(rows_bsc), 0, self._latent.value_rows)
        return self._times(rows_bhsc, self._weight("latent_value", shape, _value_matrix))

    def _by_head(self, x_bsc: str) -> str:
        return self._b.op("Transpose", self._b.op("Reshape", x_bsc, [0, 0, self._block.heads, -1]), perm=[0, 2, 1, 3])

    def _times(self, x_bhsd: str, matrices: str) -> str:
        b = self._b
        return b.op("Reshape", b.op("Transpose", b.op("MatMul", x_bhsd, matrices), perm=[0, 2, 1, 3]), [0, 0, -1])

    def _weight(self, stem: str, shape: tuple[int, int, int], take: Callable[[Latent], Array]) -> str:
        latent = self._latent
        dtype = self._block.dtype

        def compute() -> Array:
            return np.ascontiguousarray(take(latent), numpy_type(dtype))

        return self._store.add((stem, self._block.context), stem, dtype, shape, compute)


def _key_matrix(latent: Latent) -> Array:
    return latent.matrices()[0].swapaxes(1, 2)


def _value_matrix(latent: Latent) -> Array:
    return latent.matrices()[1][:, : latent.value_rows]
