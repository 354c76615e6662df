"""Arithmetic on shapes in which some sizes may be unknown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gqa_fuser.analysis.size import Size, product
from gqa_fuser.analysis.tensor_info import Shape


def replace_axis(shape: Shape, axis: int, *dims: Any) -> Shape:
    """The shape with `dims` in place of one axis. Raises IndexError if there is no such axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def without_axes(shape: Shape, axes: Iterable[int]) -> Shape:
    gone = from_front(axes, len(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in gone)


def from_front(axes: Iterable[int], rank: int) -> list[int]:
    """The axes, with negative ones counted from the front."""
    return [axis % rank for axis in axes]


def element_count(dims: Sequence[Any] | None) -> Size | None:
    if dims is None or None in dims:
        return None
    return product(dims)
