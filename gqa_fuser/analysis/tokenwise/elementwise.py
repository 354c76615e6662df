"""Taint rules for elementwise operators, and for those that work along some axes, such as norms and reductions."""

from __future__ import annotations

from gqa_fuser.analysis.tokenwise.marks import Mark, reshaped, unsafe
from gqa_fuser.analysis.tokenwise.rules import Affected, Visit, marked, require_off, rule

_LAST_AXIS_IS_DEFAULT_FROM_OPSET = 13
_CHANNELS = 1  # the axis, in an operator for images


def aligned(visit: Visit, position: int) -> set[Mark]:
    """An input's marks, in the axes of a result to which it broadcasts."""
    if not visit.marks(position):
        return set()
    added = len(visit.result) - len(visit.dims(position))
    return {mark.shifted(added) for mark in visit.marks(position)}


@rule(
    "Identity Cast CastLike Abs Neg Not Sqrt Reciprocal Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh "
    "Atanh Erf Sigmoid Relu LeakyRelu PRelu ThresholdedRelu Gelu Elu Selu Celu Mish Softplus Softsign Shrink Swish "
    "HardSigmoid HardSwish Floor Ceil Round Sign Clip IsNaN IsInf Add Sub Div Mod Pow Min Max Sum Mean Or Xor BitShift "
    "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot Equal Less LessOrEqual Greater GreaterOrEqual Dropout Trilu Expand",
    microsoft="Gelu FastGelu QuickGelu BiasGelu BiasAdd Trilu QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu",
)
def elementwise(visit: Visit) -> Affected:
    if visit.node.op == "Expand":
        visit.only(0)
    return marked(mark for position in visit.positions for mark in aligned(visit, position))


@rule("Mul And")
def _times(visit: Visit) -> Affected:
    """Mul and And clear the taint if the other factor is 0 at every padded token."""
    marks = [_unless(visit, aligned(visit, position), 1 - position, truth=False) for position in visit.positions]
    return marked(set().union(*marks))


@rule("Where")
def _where(visit: Visit) -> Affected:
    chosen = _unless(visit, aligned(visit, 1), 0, truth=False)
    others = _unless(visit, aligned(visit, 2), 0, truth=True)
    return marked(aligned(visit, 0) | chosen | others)


def _unless(visit: Visit, marks: set[Mark], position: int, truth: bool) -> set[Mark]:
    """The marks that remain: those at whose padded tokens this input is not proven to have this truth value."""
    tensor = visit.node.required(position)
    return {mark for mark in marks if not visit.masking.is_at_padding(visit.node, tensor, truth, mark, visit.result)}


@rule("QuantizeLinear DequantizeLinear", microsoft="QuantizeLinear DequantizeLinear")
def _quantize(visit: Visit) -> Affected:
    visit.only(0)
    return marked(visit.marks(0))


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(visit: Visit) -> list[Affected]:
    """Padding affects the scale, which the whole batch shares. That only moves the rounding, measured as a loss."""
    return [marked(visit.marks(0))]


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _norm(visit: Visit) -> Affected:
    result = elementwise(visit)
    require_off(result.marks, range(visit.axis(-1), len(visit.result)))
    return result


@rule(microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(visit: Visit) -> Affected:
    result = elementwise(visit)
    require_off(result.marks, [len(visit.result) - 1])
    return result


@rule(microsoft="MoE QMoE")
def _experts(visit: Visit) -> Affected:
    """The input is [..., channels], and the router's scores [tokens, experts], in the order of the input's rows."""
    visit.only(0, 1)
    dims = visit.dims(0)
    require_off(visit.marks(0), [len(dims) - 1])
    require_off(visit.marks(1), [len(visit.dims(1)) - 1])
    routed = {reshaped(mark, visit.dims(1)[:-1], dims[:-1]) for mark in visit.marks(1)}
    return marked(visit.marks(0) | routed)


@rule("InstanceNormalization GroupNormalization")
def _norm_of_each_row(visit: Visit) -> Affected:
    visit.only(0)
    first = _CHANNELS + 1 if visit.node.op == "InstanceNormalization" else _CHANNELS
    require_off(visit.marks(0), range(first, len(visit.dims(0))))
    return marked(visit.marks(0))


@rule("BatchNormalization")
def _stored_norm(visit: Visit) -> Affected:
    visit.only(0)
    if visit.node.get("training_mode", 0):
        raise unsafe("takes its statistics from the whole batch")
    return marked(visit.marks(0))


@rule("Softmax LogSoftmax Hardmax")
def _softmax(visit: Visit) -> Affected:
    if visit.facts.index.model.opset >= _LAST_AXIS_IS_DEFAULT_FROM_OPSET:
        return _along_one_axis(visit)
    require_off(visit.marks(0), range(visit.axis(1), len(visit.dims(0))))
    return marked(visit.marks(0))


@rule("LpNormalization")
def _along_one_axis(visit: Visit) -> Affected:
    require_off(visit.marks(0), [visit.axis(-1)])
    return marked(visit.marks(0))


@rule("CumSum")
def _running_sum(visit: Visit) -> Affected:
    rank = len(visit.dims(0))
    require_off(visit.marks(0), [axis % rank for axis in visit.numbers(1) or range(rank)])
    return marked(visit.marks(0))


@rule(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
)
def _reduce(visit: Visit) -> Affected:
    rank = len(visit.dims(0))
    axes = visit.numbers(1, "axes")
    if not axes and visit.node.get("noop_with_empty_axes", 0):
        return marked(visit.marks(0))
    return _without(visit, {axis % rank for axis in axes or range(rank)})


@rule("ArgMax ArgMin")
def _search(visit: Visit) -> Affected:
    return _without(visit, {visit.axis(0)})


def _without(visit: Visit, axes: set[int]) -> Affected:
    require_off(visit.marks(0), axes)
    if visit.node.get("keepdims", 1):
        return marked(visit.marks(0))
    kept = [axis for axis in range(len(visit.dims(0))) if axis not in axes]
    return marked(mark.on_axes(kept.index) for mark in visit.marks(0))


@rule("OneHot")
def _one_hot(visit: Visit) -> Affected:
    visit.only(0)
    axis = visit.node.get("axis", -1) % (len(visit.dims(0)) + 1)
    return marked(mark.shifted(1, start=axis) for mark in visit.marks(0))


@rule("RotaryEmbedding", microsoft="RotaryEmbedding")
def _rotary(visit: Visit) -> Affected:
    visit.only(0)
    require_off(visit.marks(0), [len(visit.dims(0)) - 1])
    return marked(visit.marks(0))
