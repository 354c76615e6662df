"""Decompositions of onnxruntime's norms. Lifting reads the norms as they are, so only `unfuse` uses these."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.index import Tensor

LAYER_NORM_SINCE = 17  # before this opset, LayerNormalization is onnxruntime's own
_EPSILON = 1e-5  # the defaults of the attribute
_SKIP_EPSILON = 1e-12
_SUM = 3  # among the outputs
_FLOAT = TensorProto.FLOAT


@dataclass(frozen=True)
class _Norm:
    x: str
    dtype: int  # of x. The result has that of the weight
    weight: Tensor | str  # a name stands for a new float32 tensor
    shift: Argument
    axis: int  # the first that is reduced, counted from the end
    epsilon: float
    is_centred: bool


@dataclass(frozen=True)
class _Normed:
    result: str
    mean: str  # this and the next are float32, and keep the reduced axes
    inverse_deviation: str


def decompose_rms_norm(e: Decomposition) -> None:
    normed = _normed(e, _read(e, is_centred=False))
    e.finish(normed.result, normed.inverse_deviation)


def decompose_layer_norm(e: Decomposition) -> None:
    normed = _normed(e, _read(e, is_centred=True))
    e.finish(normed.result, normed.mean, normed.inverse_deviation)


def decompose_skip_rms_norm(e: Decomposition) -> None:
    e.understands(4, ("epsilon",), {})
    _expand_skip(e, shift=None, bias=e.node.input(3), is_centred=False)


def decompose_skip_layer_norm(e: Decomposition) -> None:
    e.understands(5, ("epsilon",), {})
    _expand_skip(e, shift=e.node.input(3), bias=e.node.input(4), is_centred=True)


def layer_norm(e: Decomposition, x: str, weight: str, shift: str, epsilon: float) -> str:
    """LayerNormalization over the last axis, of float32 tensors."""
    return _normed(e, _Norm(x, _FLOAT, weight, shift, -1, epsilon, is_centred=True)).result


def _read(e: Decomposition, is_centred: bool) -> _Norm:
    node = e.node
    e.understands(3 if is_centred else 2, ("axis", "epsilon"), {"stash_type": _FLOAT})
    x = node.required(0)
    axis = node.get("axis", -1)
    if axis >= 0:
        axis -= len(e.dims(x))
    epsilon = node.get("epsilon", _EPSILON)
    return _Norm(x.name, e.facts[x].dtype, node.required(1), node.input(2), axis, epsilon, is_centred)


def _expand_skip(e: Decomposition, shift: Tensor | None, bias: Tensor | None, is_centred: bool) -> None:
    """The norm of input + skip + bias. That sum is the fourth output."""
    node = e.node
    gives_the_sum = len(node.outputs) > _SUM and node.outputs[_SUM] is not None
    dtype = e.dtype if gives_the_sum else _FLOAT  # the norm of a sum that overflows float16 need not
    total = e.b.op("Add", *(e.b.convert(node.required(slot), e.dtype, dtype) for slot in (0, 1)))
    if bias:
        total = e.b.op("Add", total, e.b.convert(bias, e.dtype, dtype))
    epsilon = node.get("epsilon", _SKIP_EPSILON)
    normed = _normed(e, _Norm(total, dtype, node.required(2), shift, -1, epsilon, is_centred))
    e.finish(normed.result, normed.mean, normed.inverse_deviation, total)


def _normed(e: Decomposition, norm: _Norm) -> _Normed:
    """Builds every output of a norm. The builder later drops the nodes of those that are not used."""
    b = e.b
    dtype = _FLOAT if isinstance(norm.weight, str) else e.facts[norm.weight].dtype or e.dtype
    if TensorProto.DOUBLE in (norm.dtype, dtype):
        raise e.refuse("float64 values")
    axes = list(range(norm.axis, 0))
    wide = b.convert(norm.x, norm.dtype, _FLOAT)
    mean = b.along("ReduceMean", wide, axes)
    if norm.is_centred:
        wide = b.op("Sub", wide, mean)
    else:
        mean = b.op("Expand", b.number(0, _FLOAT), b.op("Shape", mean))
    deviation = b.root_mean_square(wide, axes, norm.epsilon)
    result = _by_operator(e, norm) if norm.dtype == dtype else None
    if result is None:
        result = b.op("Mul", b.convert(b.op("Div", wide, deviation), _FLOAT, dtype), norm.weight)
        result = b.op("Add", result, norm.shift) if norm.shift else result
    return _Normed(result, mean, b.op("Reciprocal", deviation))


def _by_operator(e: Decomposition, norm: _Norm) -> str | None:
    """The result in one node, where the opset has one for it."""
    if not norm.is_centred:
        assert isinstance(norm.weight, Tensor)
        return e.rms_norm(norm.x, norm.weight, norm.epsilon) if norm.axis == -1 else None
    if e.b.opset < LAYER_NORM_SINCE:
        return None
    return e.b.op("LayerNormalization", norm.x, norm.weight, norm.shift, axis=norm.axis, epsilon=norm.epsilon)
