"""Declare the length of each present that stays inside the graph.

From 1.25 to 1.31, onnxruntime infers that GroupQueryAttention's present is as long as its past. Its memory planner may
then give the present a buffer of that size, and the run raises. A declared size takes the place of the inferred one.
"""

from __future__ import annotations

from onnx import helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.runtime.fused_nodes import gqa_nodes
from gqa_fuser.runtime.gqa import Gqa


def with_declared_presents(model: Model, facts: Facts) -> Model:
    """`facts` are those of a model with the same operators, whose presents have the same names."""
    types = {each.name: facts[past].dtype for node in facts.fused.layers for past, each in _inner_presents(node)}
    if not types:
        return model
    model = model.copy()
    for number, node in enumerate(gqa_nodes(Index(model))):
        declared = node.scope.proto.value_info
        names = {value.name for value in declared}
        for _, present in _inner_presents(node):
            if present.name not in names and types.get(present.name):
                shape = [None, None, f"present_length_{number}", None]
                declared.append(helper.make_tensor_value_info(present.name, types[present.name], shape))
    return model


def _inner_presents(node: Node) -> list[tuple[Tensor, Tensor]]:
    """Each with its past. Those of a node in a function are left out, since they have no place to be declared."""
    gqa = Gqa.read(node)
    pairs = zip((gqa.past_key, gqa.past_value), node.outputs[1:], strict=False) if node.origin is None else ()
    return [(past, present) for past, present in pairs if past and present and not present.is_output]
