"""Operators whose result has the shape of an input, or of all their inputs broadcast together."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.shapes.call import Call, rule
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
    """Its second output, the state, is left unknown."""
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
