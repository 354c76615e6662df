"""Shape rules for elementwise operators, norms, reductions and searches."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.shapes.rules import Call, from_front, replace_axis, rule, without_axes
from gqa_fuser.analysis.tensor_info import Shape, TensorInfo
from gqa_fuser.graph.ops import COMPARISONS


@rule(
    "Identity Abs Neg Not Sqrt Reciprocal Exp Log Sin Cos Tanh Erf Sigmoid Relu LeakyRelu Gelu Elu Softplus "
    "Swish HardSigmoid HardSwish Floor Ceil Round Sign Clip Softmax LogSoftmax CumSum Trilu Dropout ScatterND "
    "ScatterElements TensorScatter LpNormalization LayerNormalization RMSNormalization SimplifiedLayerNormalization "
    "RotaryEmbedding",
    microsoft="Gelu FastGelu QuickGelu BiasGelu BiasSoftmax RotaryEmbedding Trilu MoE QMoE",
)
def _same(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, call[0].shape)


@rule(microsoft="CausalConvWithState")
def _causal_convolution(call: Call) -> TensorInfo:
    """The second output, which is the convolution's state, is left unknown."""
    return TensorInfo(call[0].dtype, call[0].shape)


@rule("Cast CastLike")
def _cast(call: Call) -> TensorInfo:
    dtype = call[1].dtype if call.has(1) else int(call.node.get("to"))
    return TensorInfo(dtype, call[0].shape)


@rule("Add Sub Mul Div Mod Min Max Sum Mean And Or Xor BitwiseAnd BitwiseOr")
def _arithmetic(call: Call) -> TensorInfo:
    """The operands have one type. An unknown one is 0, so the largest is the known one."""
    dtype = max(info.dtype for info in call.operands)
    return TensorInfo(dtype, _common_shape(call))


@rule("Pow")
def _power(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, _common_shape(call))


@rule("Where")
def _where(call: Call) -> TensorInfo:
    dtype = max(call[1].dtype, call[2].dtype)
    return TensorInfo(dtype, _common_shape(call))


@rule("IsNaN IsInf " + " ".join(COMPARISONS))
def _predicate(call: Call) -> TensorInfo:
    return TensorInfo(TensorProto.BOOL, _common_shape(call))


@rule(microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> list[TensorInfo]:
    """The outputs are the result, two statistics, and the sum before the norm."""
    result = TensorInfo(call[0].dtype, call.broadcast(call[0].shape, call[1].shape))
    return [result, TensorInfo(), TensorInfo(), result]


def _common_shape(call: Call) -> Shape | None:
    shapes = [info.shape for info in call.operands]
    return call.broadcast(*shapes)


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
