"""Compute logits for each row's last unpadded token only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.signature import NEW
from gqa_fuser.emit.mask_conventions import StepInputs, inputs_for
from gqa_fuser.emit.reordering import constant_shape
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.transforms.last_token.find import Head
from gqa_fuser.transforms.last_token.kv_readers import for_one_token, record_borrowers
from gqa_fuser.transforms.last_token.upstream import rows_axis
from gqa_fuser.transforms.regions import Region, results_of
from gqa_fuser.transforms.resizing import Copier


@dataclass(frozen=True)
class Selected:
    """A tensor of all tokens, and the name of the one that has just the last."""

    tensor: Tensor
    axis: int  # of the batch. The tokens are on the next
    name: str


def keep_last_token(facts: Facts, regions: Mapping[Head, Region]) -> tuple[Model, dict[Head, list[Selected]]]:
    """The logits become [batch, 1, vocabulary]."""
    index = facts.index
    form = next((layer.form for layer in facts.fused.layers.values()), None)
    additions = {}
    selections = {}
    kv_readers: dict[Node, str] = {}
    for number, (head, region) in enumerate(regions.items()):
        b = Builder(index.model.opset, index.names, f"gqa_fuser/last_token_{number}")
        inputs = inputs_for(
            form, b, facts, head.scope, facts.past(head.scope), from_mask=facts.signature.mask is not None
        )
        selections[head] = [_selected(inputs, each, rows_axis(facts, region, each) or 0) for each in region.entering]
        names = _copied(inputs, head, region, selections[head])
        kv_readers |= {node: names[node.output] for node in region.reads if node.op == GQA}
        additions[head.scope] = b.finish()
    model = splice(index, additions)
    _declare_one_token(model, {tensor.name for head in regions for tensor in head.results})
    if kv_readers:
        model = record_borrowers(facts, model, kv_readers)
    return model, selections


def _selected(inputs: StepInputs, tensor: Tensor, axis: int) -> Selected:
    b = inputs.b
    dims = inputs.facts[tensor].dims
    if inputs.signature.mask is None:
        return Selected(tensor, axis, b.slice(tensor, -1, ENDLESS, axis=axis + 1))
    if axis == 0 and len(dims) == 3:
        return Selected(tensor, axis, b.op("Gather", b.op("Flatten", tensor, axis=2), inputs.last_token_b1))
    rows = b.op("Reshape", tensor, [*dims[:axis], -1, *dims[axis + 2 :]])
    return Selected(tensor, axis, b.op("Gather", rows, inputs.last_token_b1, axis=axis))


def _copied(inputs: StepInputs, head: Head, region: Region, selections: list[Selected]) -> dict[Tensor, str]:
    def shape_of(node: Node) -> Argument:
        before, after = (inputs.facts[each].given({NEW: 1}).dims for each in (node.required(0), node.output))
        return (constant_shape(before, after) if node.op == "Reshape" else None) or inputs.shape(after)

    copier = Copier(inputs, {each.tensor: each.name for each in selections}, shape_of)
    for node in region.reads:
        if node.op == GQA:
            copier.names[node.output] = for_one_token(inputs, node, copier.names[node.required(0)])
        else:
            copier.copy(node, takes_over=node is head.nodes[-1])
    for tensor in (tensor for node in region.reads for tensor in results_of(node)):
        copier.release(tensor)
    return copier.names


def _declare_one_token(model: Model, names: set[str]) -> None:
    for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)):
        for value in (*graph.output, *graph.value_info):
            dims = value.type.tensor_type.shape.dim
            if value.name in names and len(dims) > 1:
                dims[1].dim_value = 1
