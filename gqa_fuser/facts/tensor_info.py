"""What is known of a tensor without running the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.size import Expr, Size, substitute
from gqa_fuser.graph.weights import Array

Shape = tuple[Any, ...]  # each a Size, or None where it is unknown

HALVES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
FLOATS = HALVES | {TensorProto.FLOAT, TensorProto.DOUBLE}
INTEGERS = frozenset({TensorProto.INT32, TensorProto.INT64})


class TensorInfo(NamedTuple):
    """Element type (0 if unknown), shape, and the flattened values of a small tensor that follow from sizes alone."""

    dtype: int = 0
    shape: Shape | None = None
    values: tuple[Any, ...] | None = None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise LookupError("unknown rank")
        return self.shape

    @property
    def items(self) -> tuple[Any, ...]:
        if self.values is None:
            raise LookupError("unknown values")
        return self.values

    @property
    def is_sized(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def is_known(self) -> bool:
        """Whether every value is a number or an expression in the input sizes."""
        return self.values is not None and None not in self.values

    @property
    def is_static(self) -> bool:
        return self.values is not None and not any(v is None or isinstance(v, Expr) for v in self.values)

    def array(self) -> Array:
        array = np.empty(len(self.items), object)
        array[:] = self.items
        return array.reshape(self.dims)

    def given(self, values: Mapping[str, Size]) -> TensorInfo:
        return self.mapped(lambda size: substitute(size, values))

    def mapped(self, change: Callable[[Size], Size]) -> TensorInfo:
        def each(sizes: Shape | None) -> Shape | None:
            return sizes and tuple(change(size) if isinstance(size, Expr) else size for size in sizes)

        return TensorInfo(self.dtype, each(self.shape), each(self.values))


def tracks_values(dtype: int, shape: Iterable[Any] | None) -> bool:
    """Whether a tensor is small enough to be shape arithmetic or a scalar constant."""
    dims = None if shape is None else list(shape)
    if dims is None or not all(isinstance(dim, int) and dim >= 0 for dim in dims):
        return False
    limit = 1 if dtype in FLOATS else 256 if dtype in INTEGERS or dtype == TensorProto.BOOL else -1
    return math.prod(dims) <= limit and max(dims, default=0) <= 256
