"""Shape rules for slices and gathers."""

from __future__ import annotations

from typing import Any

from gqa_fuser.analysis.shapes.rules import Call, replace_axis, rule
from gqa_fuser.analysis.size import Size, at_least, floordiv, maximum, minimum
from gqa_fuser.analysis.tensor_info import TensorInfo

ENDLESS = 2**31 - 1  # the largest int32. Slice bounds from here on mean "to the end"


def slice_ranges(call: Call) -> list[tuple[int, Any, Any, Any]]:
    """Axis, start, end and step of each sliced axis."""
    starts = call.vector(1) if call.has(1) else call.node.get("starts")
    ends = call.vector(2) if call.has(2) else call.node.get("ends")
    axes = call.parameter(3, "axes", range(len(starts)))
    steps = call.parameter(4, "steps", [1] * len(starts))
    return list(zip(axes, starts, ends, steps, strict=True))


def python_slice(dim: int, start: int, end: int, step: int) -> slice:
    """The slice that selects what ONNX does. Going backwards, ONNX moves a start before the axis to its front."""
    if step > 0:
        return slice(start, end, step)
    if end >= ENDLESS:
        raise LookupError("onnxruntime runs to the front of the axis, where the standard selects nothing")
    return slice(max(start, -dim), end, step)


@rule("Slice")
def _slice(call: Call) -> TensorInfo:
    dims = call[0].dims
    for axis, start, end, step in slice_ranges(call):
        length = _slice_length(dims[axis], start, end, step)
        dims = replace_axis(dims, axis, length)
    return TensorInfo(call[0].dtype, dims)


def _slice_length(dim: Any, start: Any, end: Any, step: Any) -> Size | None:
    if None in (dim, start, end) or not isinstance(step, int):
        return None
    if all(isinstance(each, int) for each in (dim, start, end)):
        return len(range(dim)[python_slice(dim, start, end, step)])
    if step < 0:
        return _backward_length(dim, start, end, step)
    return _forward_length(dim, start, end, step)


def _backward_length(dim: Size, start: Size, end: Size, step: int) -> Size | None:
    """The length of a slice with a negative step. It is known only for the reversal of a whole axis."""
    reverses_all = start == -1 and step == -1 and at_least(-ENDLESS, end)
    return dim if reverses_all else None


def _forward_length(dim: Size, start: Size, end: Size, step: int) -> Size | None:
    """ceil(max(stop - first, 0) / step), where first and stop are the bounds' places on the axis."""
    first = _place(start, dim)
    stop = _place(end, dim)
    if first is None or stop is None:
        return None
    span = maximum(stop - first, 0)
    return floordiv(span + step - 1, step)


def _place(bound: Size, dim: Size) -> Size | None:
    """A bound, counted from the front and clamped to [0, dim]. None if its sign depends on the sizes."""
    if at_least(bound, ENDLESS):
        return dim
    if at_least(bound, 0):
        return minimum(bound, dim)
    if at_least(-ENDLESS, bound):
        return 0
    if at_least(-1, bound):
        return maximum(bound + dim, 0)
    return None


@rule("Gather")
def _gather(call: Call) -> TensorInfo:
    axis = call.node.get("axis", 0)
    return TensorInfo(call[0].dtype, replace_axis(call[0].dims, axis, *call[1].dims))


@rule("GatherElements")
def _gather_elements(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, call[1].shape)


@rule("GatherND")
def _gather_nd(call: Call) -> TensorInfo:
    """Each index is a tuple of `depth` coordinates. It selects all that lies under those axes."""
    *outer, depth = call[1].dims
    indexed = call.node.get("batch_dims", 0) + depth
    return TensorInfo(call[0].dtype, (*outer, *call[0].dims[indexed:]))
