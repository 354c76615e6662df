"""What is known of a tensor without running the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.size import Expr, Size, substitute
from gqa_fuser.graph.weights import Array

Shape = tuple[Any, ...]  # each a Size, or None where it is unknown

HALVES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
FLOATS = HALVES | {TensorProto.FLOAT, TensorProto.DOUBLE}
INTEGERS = frozenset({TensorProto.INT32, TensorProto.INT64})

# Shape arithmetic has at most a few numbers for each axis. Of floats, only scalars such as a scale are needed.
_MAX_TRACKED_INTEGERS = 256
_MAX_TRACKED_FLOATS = 1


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
        """Whether every value is a number."""
        if self.values is None:
            return False
        return not any(value is None or isinstance(value, Expr) for value in self.values)

    def array(self) -> Array:
        """The values in their shape, as an array of objects."""
        array = np.empty(len(self.items), object)
        array[:] = self.items
        return array.reshape(self.dims)

    def given(self, values: Mapping[str, Size]) -> TensorInfo:
        """A copy in which some symbols are replaced by these values."""
        return self.mapped(lambda size: substitute(size, values))

    def mapped(self, change: Callable[[Size], Size]) -> TensorInfo:
        """A copy in which `change` is applied to each expression in the shape and the values."""
        return TensorInfo(self.dtype, _mapped(self.shape, change), _mapped(self.values, change))


def _mapped(sizes: Shape | None, change: Callable[[Size], Size]) -> Shape | None:
    if sizes is None:
        return None
    return tuple(change(size) if isinstance(size, Expr) else size for size in sizes)


def tracks_values(dtype: int, shape: Iterable[Any] | None) -> bool:
    """Whether a tensor is small enough to be shape arithmetic or a scalar constant."""
    if shape is None:
        return False
    count = 1
    for dim in shape:
        # Each axis is bounded too, since an empty tensor may have others of any length.
        if not isinstance(dim, int) or not 0 <= dim <= _MAX_TRACKED_INTEGERS:
            return False
        count *= dim
    if dtype in FLOATS:
        return count <= _MAX_TRACKED_FLOATS
    if dtype in INTEGERS or dtype == TensorProto.BOOL:
        return count <= _MAX_TRACKED_INTEGERS
    return False
