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
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.passes.last_token.find import Head


def keep_last_token(facts: Facts, heads: Sequence[Head]) -> Model:
    """The logits become [batch, 1, vocabulary]."""
    index = facts.index
    additions = {}
    for number, head in enumerate(heads):
        b = Builder(index.model.opset, index.names, f"gqa_fuser/last_token_{number}")
        inputs = Inputs(b, facts, head.scope, facts.past(head.scope), from_mask=False)
        names = {head.hidden: _last(inputs, head.hidden)}
        for node in head.nodes:
            arguments = [names.get(tensor, tensor) if tensor else None for tensor in node.inputs]
            names[node.output] = b.copy(node, arguments, node.output.name if node is head.nodes[-1] else "")
        additions[head.scope] = b.finish()
    model = splice(index, additions)
    _declare_one_token(model, {tensor.name for head in heads for tensor in head.results})
    return model


def _last(inputs: Inputs, hidden_bsc: Tensor) -> str:
    b = inputs.b
    signature = inputs.signature
    if signature.mask is None:
        return b.slice(hidden_bsc, -1, ENDLESS, axis=1)
    new = inputs.size(signature.new)
    ones_bs = b.op("Slice", inputs.ones_bt, b.op("Neg", new), [ENDLESS], [1])
    # The running count first reaches its greatest value at the last unpadded token.
    last_b = b.op("ArgMax", b.cast(b.op("CumSum", ones_bs, 1), TensorProto.INT32), axis=1, keepdims=0)
    starts_b = b.op("Mul", b.op("Range", 0, inputs.scalar(signature.batch), 1), new)
    rows_b1 = b.along("Unsqueeze", b.op("Add", starts_b, last_b), [1])
    return b.op("Gather", b.op("Flatten", hidden_bsc, axis=2), rows_b1)


def _declare_one_token(model: Model, names: set[str]) -> None:
    for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)):
        for value in (*graph.output, *graph.value_info):
            dims = value.type.tensor_type.shape.dim
            if value.name in names and len(dims) > 1:
                dims[1].dim_value = 1
