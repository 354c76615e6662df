"""Decompositions of the operators that onnxruntime's quantizers write for 8-bit activations, for `unfuse` only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import TensorProto

from gqa_fuser.decompositions.blocks import BLOCKS_SINCE
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.index import Tensor

_FLOAT = TensorProto.FLOAT
_AXIS_SINCE = 13  # the opset in which quantization, and Softmax, came to work along one axis
_HALF_SCALES_SINCE = 19
_OLDEST_TYPES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32)
_POOL_ATTRIBUTES = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def integer_product(
    e: Decomposition, left: tuple[Argument, Argument, Argument], right: tuple[Argument, Argument, Argument]
) -> str:
    """The product of two quantized operands, in the node's float type. Each is its integers, scale and zero point."""
    b = e.b
    sums = b.op("MatMulInteger", left[0], right[0], left[2], right[2])
    scale = b.op("Mul", *(b.convert(each[1], e.dtype, _FLOAT) for each in (left, right)))
    return b.convert(b.op("Mul", b.cast(sums, _FLOAT), scale), _FLOAT, e.dtype)


def decompose_integer_product(e: Decomposition) -> None:
    """MatMulIntegerToFloat."""
    e.understands(7, (), {})
    x, weights, x_scale, scales, x_zero, zeros, bias = map(e.node.input, range(7))
    product = integer_product(e, (x, x_scale, x_zero), (weights, scales, zeros))
    e.finish(e.b.op("Add", product, bias) if bias else product)


def decompose_dynamic_product(e: Decomposition) -> None:
    """DynamicQuantizeMatMul, which quantizes its input with one scale for the whole tensor."""
    b = e.b
    e.understands(5, (), {})
    x, weights, scales, zeros, bias = map(e.node.input, range(5))
    quantized = (b.name("quantized"), b.name("scale"), b.name("zero_point"))
    b.node("DynamicQuantizeLinear", [x], quantized)
    product = integer_product(e, quantized, (weights, scales, zeros))
    e.finish(b.op("Add", product, bias) if bias else product)


def decompose_conversion(e: Decomposition) -> None:
    """onnxruntime's own QuantizeLinear and DequantizeLinear, which had some types before the standard did."""
    node = e.node
    e.understands(3, ("axis",), {})
    integers = node.input(0 if node.proto.op_type == "DequantizeLinear" else 2)
    scale = node.required(1)
    if integers and e.facts[node.input(2) or integers].dtype not in _OLDEST_TYPES:
        _require_opset(e, BLOCKS_SINCE, "integers of 4 or 16 bits")
    if e.facts[scale].dtype != _FLOAT:
        _require_opset(e, _HALF_SCALES_SINCE, "a scale in half precision")
    e.finish(e.b.op(node.proto.op_type, *node.inputs, **_along(e, scale, node.get("axis", 1))))


def _require_opset(e: Decomposition, opset: int, what: str) -> None:
    if e.b.opset < opset:
        raise e.refuse(f"{what}, which needs --opset {opset}")


def _along(e: Decomposition, scale: Tensor, axis: int) -> dict[str, Any]:
    """The attributes with which QuantizeLinear or DequantizeLinear takes this scale."""
    if e.facts[scale].shape in ((), (1,)):
        return {}
    _require_opset(e, _AXIS_SINCE, "a scale for each channel")
    return {"axis": axis}


def _dequantized(e: Decomposition, slot: int, axis: int = 1) -> str:
    """The input at `slot`, whose scale and zero point follow it."""
    scale = e.node.required(slot + 1)
    return e.b.op("DequantizeLinear", e.node.required(slot), scale, e.node.input(slot + 2), **_along(e, scale, axis))


def _finish_quantized(e: Decomposition, result: str, slot: int, like: int = 0) -> None:
    """Quantize with the scale at `slot` and the zero point after it. Without one, the type is that of input `like`."""
    dtype = e.facts[e.node.required(like)].dtype
    if not e.node.input(slot + 1) and not dtype:
        raise e.refuse("inputs whose type cannot be derived")
    e.finish(e.b.op("QuantizeLinear", result, e.node.required(slot), e.node.input(slot + 1) or e.b.number(0, dtype)))


def between_conversions(op: str, operands: int, *attributes: str) -> Callable[[Decomposition], None]:
    """The decomposition of a QLinear operator: dequantize each operand, apply `op`, and quantize the result."""

    def decompose(e: Decomposition) -> None:
        e.understands(3 * operands + 2, attributes, {"channels_last": 0})
        given: dict[str, Any] = {name: value for name in attributes if (value := e.node.get(name)) is not None}
        result = e.b.op(op, *(_dequantized(e, 3 * position) for position in range(operands)), **given)
        _finish_quantized(e, result, 3 * operands)

    return decompose


decompose_quantized_pool = between_conversions("AveragePool", 1, *_POOL_ATTRIBUTES)


def decompose_quantized_softmax(e: Decomposition) -> None:
    """QLinearSoftmax. Its attribute `opset` says which Softmax it is, and the two agree on the last axis only."""
    node = e.node
    e.understands(5, ("axis", "opset"), {})
    axis = node.get("axis", -1)
    is_last = axis in (-1, len(e.facts[node.required(0)].shape or ()) - 1)
    if not is_last and (node.get("opset") < _AXIS_SINCE) != (e.b.opset < _AXIS_SINCE):
        raise e.refuse(f"the axis {axis} of opset {node.get('opset')}, which means something else in {e.b.opset}")
    _finish_quantized(e, e.b.op("Softmax", _dequantized(e, 0), axis=axis), 3)


def decompose_quantized_concat(e: Decomposition) -> None:
    """QLinearConcat, whose inputs begin with the result's scale and zero point."""
    count = len(e.node.inputs)
    e.understands(count, ("axis",), {})
    parts = [_dequantized(e, slot) for slot in range(2, count, 3)]
    _finish_quantized(e, e.b.concat(parts, e.node.get("axis")), 0, like=2)


def decompose_quantized_where(e: Decomposition) -> None:
    e.understands(9, (), {})
    _finish_quantized(e, e.b.op("Where", e.node.required(0), _dequantized(e, 1), _dequantized(e, 4)), 7, like=1)


def decompose_quantized_gemm(e: Decomposition) -> None:
    """QGemm: alpha * (A.B + C), in which C has the scale of the product. Without an output scale it gives floats."""
    b = e.b
    node = e.node
    e.understands(9, ("alpha", "transA", "transB"), {})
    turns = {flag: node.get(flag, 0) for flag in ("transA", "transB")}
    result = b.op("Gemm", _dequantized(e, 0), _dequantized(e, 3, axis=1 - turns["transB"]), **turns)
    if node.input(6):
        scale = b.op("Mul", node.required(1), node.required(4))
        result = b.op("Add", result, b.op("Mul", b.cast(node.input(6), _FLOAT), scale))
    if node.get("alpha", 1) != 1:
        result = b.op("Mul", result, b.number(node.get("alpha"), _FLOAT))
    if node.input(7):
        _finish_quantized(e, result, 7)
    else:
        e.finish(result)
