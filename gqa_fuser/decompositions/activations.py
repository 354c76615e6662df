"""Decompositions of onnxruntime's activations. Only `unfuse` uses them."""

from __future__ import annotations

import math

from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.decompositions.decomposition import Decomposition

_GELU_SINCE = 20
_CUBIC = 0.044715  # in the approximation by tanh
_QUICK_ALPHA = 1.702  # the default of the attribute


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
