"""The operator's attention_bias input, as [batch or 1, heads or 1, new, total]."""

from __future__ import annotations

import ml_dtypes
from onnx import TensorProto

from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.passes.attention.block import AttentionBlock, Bias
from gqa_fuser.passes.attention.lower.views import converted
from gqa_fuser.passes.inputs import Inputs


def build_bias(inputs: Inputs, block: AttentionBlock) -> str:
    """Hidden keys get the lowest finite value: with -inf, the rows of left padding would be NaN."""
    b, mask = inputs.b, block.mask
    lowest = float(ml_dtypes.finfo(numpy_type(block.dtype)).min)
    # Where and Max have few kernels for bfloat16.
    dtype = TensorProto.FLOAT if block.dtype == TensorProto.BFLOAT16 else block.dtype
    if mask.bias:
        wide = _original(inputs, block, mask.bias)
        floor = b.number(lowest, TensorProto.FLOAT)
        bias = converted(inputs, b.op("Where", b.op("Less", wide, floor), floor, wide), TensorProto.FLOAT, block.dtype)
    else:
        conditions = [b.along("Unsqueeze", inputs.unpadded_bt, [1, 2])] if mask.padded else []
        if mask.window:
            distance = inputs.distance_st
            if mask.window_skips_padding:
                own = b.along("Unsqueeze", inputs.newest(inputs.seen_bt), [1, 3])
                distance = b.op("Sub", own, b.along("Unsqueeze", inputs.seen_bt, [1, 2]))
            conditions.append(b.op("Less", distance, mask.window))
        visible = b.op("And", *conditions) if len(conditions) > 1 else conditions[0]
        bias = converted(
            inputs, b.op("Where", visible, b.number(0, dtype), b.number(lowest, dtype)), dtype, block.dtype
        )
    return b.op("Expand", bias, inputs.shape([1, 1, inputs.signature.new, inputs.total]))


def _original(inputs: Inputs, block: AttentionBlock, bias: Bias) -> str:
    """The layer's own nodes, applied to a zero, in float32. It is broadcast only as far as they need."""
    b, facts = inputs.b, inputs.facts
    full = (inputs.signature.batch, block.heads, inputs.signature.new, inputs.total)
    tensor, name = bias.scores, b.number(0, facts[bias.scores].dtype)
    for node in bias.nodes:
        if node.op in RESHAPES - {"Cast", "CastLike", "Identity"}:
            whole = b.op("Expand", name, inputs.shape(facts[tensor].dims))
            name = b.op("Reshape", whole, inputs.shape(facts[node.output].dims))
        elif node.op == "CastLike":
            name = b.op("Cast", name, to=facts[node.output].dtype)
        else:
            operands = [name if each is tensor else each for each in node.inputs]
            name = b.op(node.op, *operands, **{each.name: node.get(each.name) for each in node.proto.attribute})
        tensor = node.output
    if facts[tensor].dims != full:
        name = b.op("Reshape", b.op("Expand", name, inputs.shape(facts[tensor].dims)), inputs.shape(full))
    return converted(inputs, name, facts[tensor].dtype, TensorProto.FLOAT)
