"""Compute logits for each row's last unpadded token only."""

from __future__ import annotations

from collections.abc import Sequence

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.passes.counted import inputs_for
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.passes.last_token.find import Head


def keep_last_token(facts: Facts, heads: Sequence[Head]) -> Model:
    """The logits become [batch, 1, vocabulary]."""
    index = facts.index
    form = next((layer.form for layer in facts.recorded.layers.values()), None)
    additions = {}
    for number, head in enumerate(heads):
        b = Builder(index.model.opset, index.names, f"gqa_fuser/last_token_{number}")
        inputs = inputs_for(form, b, facts, head.scope, facts.past(head.scope), from_mask=False)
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
    return b.op("Gather", b.op("Flatten", hidden_bsc, axis=2), inputs.last_token_b1)


def _declare_one_token(model: Model, names: set[str]) -> None:
    for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)):
        for value in (*graph.output, *graph.value_info):
            dims = value.type.tensor_type.shape.dim
            if value.name in names and len(dims) > 1:
                dims[1].dim_value = 1
