"""The large constants that a rewrite adds. They go in the main graph, once, whichever branches use them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from onnx import TensorProto

from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.weights import LARGE, Array, Blob


class SharedConstants:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._made: dict[Hashable, TensorProto] = {}

    @property
    def tensors(self) -> list[TensorProto]:
        return list(self._made.values())

    def add(self, key: Hashable, stem: str, dtype: int, shape: Sequence[int], compute: Callable[[], Array]) -> str:
        """The name of a weight whose values are computed when they are read."""
        if key not in self._made:
            self._keep(key, stem, self._index.model.weights.deferred(dtype, shape, compute))
        return str(self._made[key].name)

    def add_blob(self, key: Hashable, stem: str, dtype: int, shape: Sequence[int], blob: Blob) -> str:
        """The name of a weight whose bytes are there already."""
        if key not in self._made:
            self._keep(key, stem, self._index.model.weights.attach(TensorProto(data_type=dtype, dims=shape), blob))
        return str(self._made[key].name)

    def _keep(self, key: Hashable, stem: str, stub: TensorProto) -> None:
        weights = self._index.model.weights
        if weights.blob(stub).size < LARGE:
            weights.fill(stub)
        stub.name = unique(f"gqa_fuser/{stem}", self._index.names)
        self._made[key] = stub
