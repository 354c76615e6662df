"""Operators that reduce or search a tensor."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.shapes.axes import from_front, replace_axis, without_axes
from gqa_fuser.analysis.shapes.call import Call, rule
from gqa_fuser.analysis.tensor_info import TensorInfo


@rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp")
def _reduce(call: Call) -> TensorInfo:
    dims = call[0].dims
    axes = call.parameter(1, "axes")
    if not axes:
        axes = () if call.node.get("noop_with_empty_axes", 0) else range(len(dims))
    if not call.node.get("keepdims", 1):
        return TensorInfo(call[0].dtype, without_axes(dims, axes))
    for axis in from_front(axes, len(dims)):
        dims = replace_axis(dims, axis, 1)
    return TensorInfo(call[0].dtype, dims)


@rule("TopK")
def _top_k(call: Call) -> list[TensorInfo]:
    count = call.vector(1)[0]
    dims = replace_axis(call[0].dims, call.node.get("axis", -1), count)
    return [TensorInfo(call[0].dtype, dims), TensorInfo(TensorProto.INT64, dims)]


@rule("NonZero")
def _non_zero(call: Call) -> TensorInfo:
    """A row for each axis, and a column for each element that is not zero."""
    rows = len(call[0].dims)
    if rows == 0:
        raise LookupError("onnxruntime gives a scalar one row, where the standard gives it none")
    columns = sum(map(bool, call[0].items)) if call[0].is_static else None
    return TensorInfo(TensorProto.INT64, (rows, columns))
