"""Compute logits for each row's last unpadded token only."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.passes.last_token.find import Head


def keep_last_token(facts: Facts, heads: Sequence[Head]) -> Model:
    """The first output becomes [batch, 1, vocabulary]."""
    index, additions = facts.index, {}
    for number, head in enumerate(heads):
        b = Builder(index.model.opset, index.names, f"gqa_fuser/last_token_{number}")
        names = {head.hidden: _last(Inputs(b, facts, head.scope, None), head.hidden)}
        for node in head.nodes:
            inputs = [names.get(tensor, tensor.name) if tensor else "" for tensor in node.inputs]
            names[node.output] = b.copy(node.proto, inputs, node.output.name if node is head.nodes[-1] else "").output[
                0
            ]
        additions[head.scope] = b.nodes
    return splice(index, additions)


def _last(inputs: Inputs, hidden_bsc: Tensor) -> str:
    b, signature = inputs.b, inputs.signature
    if signature.mask is None:
        return b.slice(hidden_bsc, -1, ENDLESS, axis=1)
    ones_bs = b.op("Slice", inputs.ones_bt, b.op("Neg", inputs.size(signature.new)), [ENDLESS], [1])
    # The running count first reaches its greatest value at the last unpadded token.
    last_b = b.op("ArgMax", b.op("Cast", b.op("CumSum", ones_bs, 1), to=TensorProto.INT32), axis=1, keepdims=0)
    starts_b = b.op("Mul", b.op("Range", 0, inputs.scalar(signature.batch), 1), inputs.size(signature.new))
    return b.op("Gather", b.op("Flatten", hidden_bsc, axis=2), b.along("Unsqueeze", b.op("Add", starts_b, last_b), [1]))
