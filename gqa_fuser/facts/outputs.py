"""Which output holds the logits."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from gqa_fuser.facts.flow import Flow
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import CASTS, MATRIX_PRODUCTS

# What may lie between a head's product and the logits: a bias, a scale, a softcap, or dequantization.
_AFTER_HEAD = CASTS | {"Identity", "Reshape", "Add", "Sub", "Mul", "Div", "Tanh"}


@dataclass(frozen=True)
class MainOutput:
    tensor: Tensor
    head: Node | None  # the product with weights that it comes from


def find_main_output(index: Index, flow: Flow, presents: Collection[Tensor | None]) -> MainOutput:
    """The first output that comes from a head or, if none does, the first that is no state."""
    outputs = [tensor for tensor in index.main.outputs if tensor not in presents] or index.main.outputs
    for output in outputs:
        head = _head_of(output, flow)
        if head:
            return MainOutput(output, head)
    return MainOutput(outputs[0], None)


def _head_of(tensor: Tensor, flow: Flow) -> Node | None:
    while node := tensor.producer:
        if node.op in MATRIX_PRODUCTS:
            return None if flow[tensor].product else node
        if node.op == "If":
            position = node.outputs.index(tensor)
            earlier = next(iter(node.bodies.values())).outputs[position : position + 1]
        else:
            earlier = _activations(node, flow)
        if len(earlier) != 1:
            return None
        tensor = earlier[0]
    return None


def _activations(node: Node, flow: Flow) -> list[Tensor]:
    if node.op not in _AFTER_HEAD:
        return []
    reads = [tensor for tensor in node.value_reads if flow[tensor].depends]
    # A dynamically quantized product is multiplied by its input's scale, which is an activation too.
    return [tensor for tensor in reads if not _is_dynamic_scale(tensor)]


def _is_dynamic_scale(tensor: Tensor) -> bool:
    node = tensor.producer
    if node is None or node.op != "Mul":
        return False
    return any(each.producer and each.producer.op == "DynamicQuantizeLinear" for each in node.reads)
