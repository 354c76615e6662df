"""The second step of `unfuse`: replace the operators that hold quantized weights.

A large model is compared with narrow weights, which these nodes and their decompositions would not get alike. So they
go last, and `weights_check.py` holds each against its kernel.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.blocks import NewWeights, Rows
from gqa_fuser.decompositions.decompose import require_editable
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.inlining import InlinedDecomposition, without_aliases
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.standard_ops import declare_opsets
from gqa_fuser.unfusing.operators import BLOCKED, INTEGER_PRODUCTS


@dataclass(frozen=True)
class Dequantized:
    model: Model
    replaced: Mapping[Node, Rows]
    left: dict[Node, str]  # with the reason


def holds_weights(facts: Facts, node: Node) -> bool:
    """True for the nodes of this step. A product of integers is one if it applies a matrix of a fixed size."""
    if node.op not in INTEGER_PRODUCTS:
        return node.op in BLOCKED
    shapes = [facts[tensor].shape for tensor in node.reads[1:]]
    are_fixed = all(shape is not None and all(isinstance(size, int) and size for size in shape) for shape in shapes)
    return are_fixed and len(shapes[0] or ()) == 2 and all(facts[tensor].dtype for tensor in node.reads)


def dequantize(facts: Facts) -> Dequantized:
    """If no node can be replaced, the model is the one given."""
    index = facts.index
    opset = index.model.opset
    inputs = {
        scope: StepInputs(Builder(opset, index.names, "unfused"), facts, scope, facts.past(scope), from_mask=False)
        for scope in index.main.walk()
    }
    new = NewWeights(index)
    replaced: dict[Node, Rows] = {}
    left: dict[Node, str] = {}
    for node in (each for each in index.nodes() if holds_weights(facts, each)):
        with attempt(f"to unfuse {node.proto.op_type} '{node.label}'") as outcome:
            require_editable(index.main)
            inputs[node.scope].b.name_under(node.proto.name or node.output.name)
            e = InlinedDecomposition(inputs[node.scope], node, {node.output})
            replaced[node] = BLOCKED[node.op](e, new) if node.op in BLOCKED else _integer_product(e)
        if outcome.refused:
            left[node] = outcome.reason
    if not replaced:
        return Dequantized(index.model, replaced, left)
    additions = {scope: without_aliases(each.b) for scope, each in inputs.items() if each.b.taken_over}
    model = splice(index, additions, new.tensors)
    declare_opsets(model.proto, opset)
    return Dequantized(model, replaced, left)


def _integer_product(e: Decomposition) -> Rows:
    INTEGER_PRODUCTS[e.node.op](e)
    count = e.fixed(e.node.required(1), 1)
    return Rows(count, {tensor.name: -1 for tensor in e.node.reads[1:] if e.facts[tensor].dims[-1:] == (count,)})
