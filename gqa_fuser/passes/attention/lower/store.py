"""The large constants that a rewrite adds. They go in the main graph, once, whichever branches use them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from onnx import TensorProto

from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.weights import LARGE, Array


class Store:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._made: dict[Hashable, TensorProto] = {}

    @property
    def tensors(self) -> list[TensorProto]:
        return list(self._made.values())

    def add(self, key: Hashable, stem: str, dtype: int, shape: Sequence[int], compute: Callable[[], Array]) -> str:
        """The name of a weight whose values are computed when they are read."""
        if key not in self._made:
            weights = self._index.model.weights
            tensor = weights.deferred(dtype, shape, compute)
            if weights.blob(tensor).size < LARGE:
                weights.fill(tensor)
            tensor.name = unique(f"gqa_fuser/{stem}", self._index.names)
            self._made[key] = tensor
        return str(self._made[key].name)
