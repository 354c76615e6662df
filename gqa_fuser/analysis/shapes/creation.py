"""Operators that read sizes off a tensor, or make a tensor from sizes."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.shapes.axes import element_count
from gqa_fuser.analysis.shapes.call import Call, rule
from gqa_fuser.analysis.size import Size, floordiv, maximum
from gqa_fuser.analysis.tensor_info import TensorInfo


@rule("Shape")
def _shape(call: Call) -> TensorInfo:
    if call[0].shape is None:
        return TensorInfo(TensorProto.INT64, (None,))
    dims = call[0].dims[call.node.get("start", 0) : call.node.get("end")]
    return TensorInfo(TensorProto.INT64, (len(dims),), dims)


@rule("Size")
def _size(call: Call) -> TensorInfo:
    return TensorInfo(TensorProto.INT64, (), (element_count(call[0].dims),))


@rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> TensorInfo:
    value = call.node.get("value")
    dtype = TensorProto.FLOAT if value is None else value.data_type
    return TensorInfo(dtype, call.vector(0))


@rule("Range")
def _range(call: Call) -> TensorInfo:
    """The length is max(ceil((limit - start) / step), 0)."""
    start = _whole_number(call[0])
    limit = _whole_number(call[1])
    step = _whole_number(call[2])
    if start is None or limit is None or not isinstance(step, int):
        return TensorInfo(call[0].dtype, (None,))
    span = limit - start if step > 0 else start - limit
    stride = abs(step)
    length = floordiv(maximum(span, 0) + stride - 1, stride)
    return TensorInfo(call[0].dtype, (length,))


def _whole_number(scalar: TensorInfo) -> Size | None:
    if not scalar.values:
        return None
    value: Size | float | None = scalar.values[0]
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value
