"""Decompositions of onnxruntime's activations, alone or after a product. Only `unfuse` uses them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.decompositions.decomposition import Decomposition

_GELU_SINCE = 20
_CUBIC = 0.044715  # in the approximation by tanh
_QUICK_ALPHA = 1.702  # the default of the attribute
_GEMM_ATTRIBUTES = ("alpha", "beta", "transA", "transB")
_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
# The activations that onnxruntime folds into a Gemm or a Conv, with the names of their parameters.
_FOLDED = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def decompose_gelu(e: Decomposition) -> None:
    """Decomposes Gelu and BiasGelu."""
    e.understands(2, (), {})
    e.finish(_gelu(e, _biased(e), by_tanh=False))


def decompose_fast_gelu(e: Decomposition) -> None:
    e.understands(2, (), {})
    e.finish(_gelu(e, _biased(e), by_tanh=True))


def decompose_quick_gelu(e: Decomposition) -> None:
    """x * sigmoid(alpha * x)."""
    b = e.b
    e.understands(1, ("alpha",), {})
    x = e.node.required(0)
    alpha = e.node.get("alpha", _QUICK_ALPHA)
    scaled = x.name if alpha == 1 else b.op("Mul", x, b.number(alpha, e.dtype))
    e.finish(b.op("Mul", x, b.op("Sigmoid", scaled)))


def decompose_fused_gemm(e: Decomposition) -> None:
    node = e.node
    parameters = ("activation_alpha", "activation_beta", "activation_gamma")
    e.understands(3, (*_GEMM_ATTRIBUTES, "activation", *parameters), {})
    activation = _folded_activation(e)
    given = {name: value for name in _FOLDED[activation] if (value := node.get(f"activation_{name}")) is not None}
    e.finish(_activated(e, activation, _unfused(e, "Gemm", _GEMM_ATTRIBUTES), given))


def decompose_fused_conv(e: Decomposition) -> None:
    """FusedConv, which adds its fourth input before the activation."""
    node = e.node
    e.understands(4, (*_CONV_ATTRIBUTES, "activation", "activation_params"), {})
    result = _unfused(e, "Conv", _CONV_ATTRIBUTES)
    if node.input(3):
        result = e.b.op("Add", result, node.input(3))
    if node.get("activation"):
        activation = _folded_activation(e)
        given = dict(zip(_FOLDED[activation], node.get("activation_params", ()), strict=False))
        result = _activated(e, activation, result, given)
    e.finish(result)


def _unfused(e: Decomposition, op: str, attributes: Sequence[str]) -> str:
    given = {name: value for name in attributes if (value := e.node.get(name)) is not None}
    return e.b.op(op, *e.node.inputs[:3], **given)


def _folded_activation(e: Decomposition) -> str:
    activation: str = e.node.get("activation", b"").decode(errors="replace")
    if activation not in _FOLDED:
        raise e.refuse(f"the activation '{activation}'")
    return activation


def _activated(e: Decomposition, activation: str, x: str, parameters: dict[str, Any]) -> str:
    if activation == "Clip":
        return e.b.op("Clip", x, *(e.b.number(bound, e.dtype) for bound in parameters.values()))
    return e.b.op(activation, x, **parameters)


def _biased(e: Decomposition) -> str:
    x = e.node.required(0)
    bias = e.node.input(1)
    return e.b.op("Add", x, bias) if bias else x.name


def _gelu(e: Decomposition, x: str, by_tanh: bool) -> str:
    """x / 2 * (1 + erf(x / sqrt(2))), or the same with the curve approximated."""
    b = e.b
    if b.opset >= _GELU_SINCE:
        return b.op("Gelu", x, approximate="tanh" if by_tanh else "none")
    dtype = TensorProto.FLOAT if e.dtype in HALVES else e.dtype  # a cube soon overflows float16
    wide = b.convert(x, e.dtype, dtype)
    if by_tanh:
        cube = b.op("Mul", b.op("Mul", wide, wide), wide)
        inner = b.op("Add", wide, b.op("Mul", cube, b.number(_CUBIC, dtype)))
        curve = b.op("Tanh", b.op("Mul", inner, b.number(math.sqrt(2 / math.pi), dtype)))
    else:
        curve = b.op("Erf", b.op("Div", wide, b.number(math.sqrt(2), dtype)))
    doubled = b.op("Mul", wide, b.op("Add", curve, b.number(1, dtype)))
    return b.convert(b.op("Mul", doubled, b.number(0.5, dtype)), dtype, e.dtype)
