"""The operator's attention_bias input, as [batch or 1, heads or 1, new, total]."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CASTS, RESHAPES
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.block import AttentionBlock, Bias, Mask
from gqa_fuser.lower.nodes.views import converted

# Beside a bias below this, float32 no longer holds the scores. Such a row is not shifted, and a guard can tell it.
_SEES_NOTHING = -1e7


def build_bias(inputs: StepInputs, block: AttentionBlock) -> str:
    b = inputs.b
    if block.mask.bias:
        own = own_bias(inputs, block, block.mask.bias)
        if block.mask.bias.wide and block.dtype in HALVES:
            own = _shifted(inputs, own)
        bias = in_layers_type(b, own, block.dtype)
    else:
        # Where has few kernels for bfloat16.
        dtype = TensorProto.FLOAT if block.dtype == TensorProto.BFLOAT16 else block.dtype
        bias = b.op("Where", _visible(inputs, block.mask), b.number(0, dtype), b.number(lowest_of(block.dtype), dtype))
        bias = converted(b, bias, dtype, block.dtype)
    return b.op("Expand", bias, inputs.shape([1, 1, inputs.signature.new, inputs.total]))


def lowest_of(dtype: int) -> float:
    """The bias of a hidden key. With -inf, the rows of left padding would be NaN."""
    return float(ml_dtypes.finfo(numpy_type(dtype)).min)


def in_layers_type(b: Builder, bias: str, dtype: int) -> str:
    """Converts a float32 bias to the layer's type, with the lowest finite value in place of anything below it."""
    floor = b.number(lowest_of(dtype), TensorProto.FLOAT)
    return converted(b, b.op("Where", b.op("Less", bias, floor), floor, bias), TensorProto.FLOAT, dtype)


def _shifted(inputs: StepInputs, bias_bhst: str) -> str:
    """Subtracts from each row of the bias its maximum over the keys that are not later. The Softmax stays the same.

    The keys that matter then have a bias near 0, where half precision is at its finest.
    """
    b = inputs.b
    is_later_st = b.op("Less", inputs.distance_st, 0)
    earlier_bhst = b.op("Where", is_later_st, b.number(-np.inf, TensorProto.FLOAT), bias_bhst)
    best_bhs1 = inputs.largest(earlier_bhst, -1)
    sees_some_bhs1 = b.op("Greater", best_bhs1, b.number(_SEES_NOTHING, TensorProto.FLOAT))
    return b.op("Sub", bias_bhst, b.op("Where", sees_some_bhs1, best_bhs1, b.number(0, TensorProto.FLOAT)))


def _visible(inputs: StepInputs, mask: Mask) -> str:
    """A boolean mask that hides padding and the keys outside the window. The kernel hides later tokens itself."""
    b = inputs.b
    if not mask.window:
        return _unpadded_b11t(inputs)
    distance = inputs.distance_st
    if mask.window_skips_padding:
        own_b1s1 = b.along("Unsqueeze", inputs.newest(inputs.seen_bt), [1, 3])
        distance = b.op("Sub", own_b1s1, b.along("Unsqueeze", inputs.seen_bt, [1, 2]))
    in_window = b.op("Less", distance, mask.window)
    return b.op("And", _unpadded_b11t(inputs), in_window) if mask.padded else in_window


def _unpadded_b11t(inputs: StepInputs) -> str:
    return inputs.b.along("Unsqueeze", inputs.unpadded_bt, [1, 2])


def own_bias(inputs: StepInputs, block: AttentionBlock, bias: Bias) -> str:
    """The layer's own nodes, applied to a zero, in float32. It is broadcast only as far as they need."""
    facts = inputs.facts
    scores = bias.scores
    name = inputs.b.number(0, facts[scores].dtype)
    for node in bias.nodes:
        name = _applied(inputs, node, scores, name)
        scores = node.output
    full = (inputs.signature.batch, block.heads, inputs.signature.new, block.keys)
    if facts[scores].dims != full:
        name = inputs.b.op("Reshape", _broadcast(inputs, name, scores), inputs.shape(full))
    return converted(inputs.b, name, facts[scores].dtype, TensorProto.FLOAT)


def _applied(inputs: StepInputs, node: Node, scores: Tensor, stand_in: str) -> str:
    b = inputs.b
    result = inputs.facts[node.output]
    if node.op == "Identity":
        return stand_in
    if node.op in CASTS:
        return b.cast(stand_in, result.dtype)
    if node.op in RESHAPES:
        return b.op("Reshape", _broadcast(inputs, stand_in, scores), inputs.shape(result.dims))
    operands = [stand_in if each is scores else each for each in node.inputs]
    return b.op(node.op, *operands, **{each.name: node.get(each.name) for each in node.proto.attribute})


def _broadcast(inputs: StepInputs, stand_in: str, scores: Tensor) -> str:
    return inputs.b.op("Expand", stand_in, inputs.shape(inputs.facts[scores].dims))
