"""Shape rules for matrix products, convolutions and quantization operators."""

from __future__ import annotations

import string
from collections.abc import Sequence

from onnx import TensorProto

from gqa_fuser.analysis.shapes.rules import Call, replace_axis, rule
from gqa_fuser.analysis.size import Size, floordiv
from gqa_fuser.analysis.tensor_info import Shape, TensorInfo

_ELLIPSIS = "..."

_BITS_PER_BYTE = 8
_DEFAULT_BITS = 4  # of GatherBlockQuantized


@rule("MatMul", microsoft="FusedMatMul DynamicQuantizeMatMul")
def _matmul(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, _product_shape(call))


@rule("MatMulInteger")
def _matmul_integer(call: Call) -> TensorInfo:
    return TensorInfo(TensorProto.INT32, _product_shape(call))


@rule(microsoft="MatMulIntegerToFloat")
def _matmul_scaled(call: Call) -> TensorInfo:
    scale = call[2]
    return TensorInfo(scale.dtype, _product_shape(call))


def _product_shape(call: Call) -> Shape:
    """[..., rows, inner] times [..., inner, columns]. A vector has no rows on the left, and no columns on the right."""
    left = call[0].dims
    right = call[1].dims
    if call.node.get("transBatchA") or call.node.get("transBatchB"):
        raise LookupError("transposed batch axes")
    rows = left[-1:] if call.node.get("transA") else left[-2:-1]
    if len(right) < 2:
        columns: Shape = ()
    elif call.node.get("transB"):
        columns = right[-2:-1]
    else:
        columns = right[-1:]
    batch = call.broadcast(left[:-2], right[:-2])
    assert batch is not None  # both ranks are known
    return (*batch, *rows, *columns)


@rule("Gemm", microsoft="FusedGemm")
def _gemm(call: Call) -> TensorInfo:
    rows = call[0].dims[call.node.get("transA", 0)]
    columns = call[1].dims[1 - call.node.get("transB", 0)]
    return TensorInfo(call[0].dtype, (rows, columns))


def einsum_labels(equation: bytes, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One letter per axis of each operand and of the result, with any ellipsis spelled out.

    An ellipsis takes unused letters from its last axis backwards, so that operands line up as in broadcasting.
    """
    left, right = equation.decode().replace(" ", "").split("->")
    unused = "".join(letter for letter in string.ascii_uppercase if letter not in left)
    operands = []
    widths = []
    for labels, rank in zip(left.split(","), ranks, strict=True):
        named = len(labels) - len(_ELLIPSIS)
        width = rank - named if _ELLIPSIS in labels else 0
        operands.append(_spell_out(labels, unused[:width]))
        widths.append(width)
    return operands, _spell_out(right, unused[: max(widths)])


def _spell_out(labels: str, letters: str) -> str:
    return labels.replace(_ELLIPSIS, letters[::-1])


@rule("Einsum")
def _einsum(call: Call) -> TensorInfo:
    """The operands are laid out along the axes of the result, and broadcast."""
    shapes = [info.dims for info in call.operands]
    ranks = [len(shape) for shape in shapes]
    operands, result = einsum_labels(call.node.get("equation"), ranks)
    aligned = []
    for labels, shape in zip(operands, shapes, strict=True):
        sizes = dict(zip(labels, shape, strict=True))
        aligned.append(tuple(sizes.get(label, 1) for label in result))
    return TensorInfo(call[0].dtype, call.broadcast(*aligned))


@rule("Conv ConvInteger", microsoft="FusedConv")
def _conv(call: Call) -> TensorInfo:
    """On each axis, floor((length + pads - span) / stride) + 1, where span is that of the dilated kernel."""
    batch, _, *lengths = call[0].dims
    channels, _, *kernel = call[1].dims
    rank = len(lengths)
    pads = call.node.get("pads", [0] * (2 * rank))
    strides = call.node.get("strides", [1] * rank)
    dilations = call.node.get("dilations", [1] * rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads_are_given = call.node.get("auto_pad", b"NOTSET") == b"NOTSET"
    results: list[Size | None] = []
    for axis, length in enumerate(lengths):
        if pads_are_given and length:
            padded = length + pads[axis] + pads[rank + axis]
            results.append(floordiv(padded - spans[axis], strides[axis]) + 1)
        else:
            results.append(None)
    dtype = TensorProto.INT32 if call.node.op == "ConvInteger" else call[0].dtype
    return TensorInfo(dtype, (batch, channels, *results))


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
    """The shape is that of Gather. A uint8 table packs several values in each byte, along its last axis."""
    table = call[0]
    indices = call[1]
    scales = call[2]
    width = table.dims[-1]
    if table.dtype == TensorProto.UINT8:
        width = width * (_BITS_PER_BYTE // call.node.get("bits", _DEFAULT_BITS))
    unpacked = replace_axis(table.dims, -1, width)
    return TensorInfo(scales.dtype, replace_axis(unpacked, call.node.get("gather_axis", 0), *indices.dims))
