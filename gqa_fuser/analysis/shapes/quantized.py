"""Operators that quantize, or that read packed weights."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.shapes.axes import replace_axis
from gqa_fuser.analysis.shapes.call import Call, rule
from gqa_fuser.analysis.tensor_info import TensorInfo

_BITS_PER_BYTE = 8
_DEFAULT_BITS = 4  # of GatherBlockQuantized


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(call: Call) -> list[TensorInfo]:
    result = TensorInfo(TensorProto.UINT8, call[0].shape)
    scale = TensorInfo(TensorProto.FLOAT, ())
    zero_point = TensorInfo(TensorProto.UINT8, ())
    return [result, scale, zero_point]


@rule("QuantizeLinear", microsoft="QuantizeLinear")
def _quantize(call: Call) -> TensorInfo:
    """The result has the type of the zero point, if there is one."""
    dtype = call[2].dtype if call.has(2) else _output_dtype(call, TensorProto.UINT8)
    return TensorInfo(dtype, call[0].shape)


@rule("DequantizeLinear", microsoft="DequantizeLinear")
def _dequantize(call: Call) -> TensorInfo:
    scale = call[1]
    return TensorInfo(_output_dtype(call, scale.dtype), call[0].shape)


def _output_dtype(call: Call, default: int) -> int:
    declared: int = call.node.get("output_dtype", TensorProto.UNDEFINED)
    return default if declared == TensorProto.UNDEFINED else declared


@rule(microsoft="MatMulNBits MatMulBnb4")
def _matmul_quantized(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, replace_axis(call[0].dims, -1, call.node.get("N")))


@rule(microsoft="GatherBlockQuantized")
def _gather_quantized(call: Call) -> TensorInfo:
    """As Gather. A table of bytes holds several values in each, along its last axis."""
    table = call[0]
    indices = call[1]
    scales = call[2]
    width = table.dims[-1]
    if table.dtype == TensorProto.UINT8:
        width = width * (_BITS_PER_BYTE // call.node.get("bits", _DEFAULT_BITS))
    unpacked = replace_axis(table.dims, -1, width)
    return TensorInfo(scales.dtype, replace_axis(unpacked, call.node.get("gather_axis", 0), *indices.dims))
