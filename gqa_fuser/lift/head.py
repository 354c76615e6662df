"""The language-model head: the nodes from the last hidden state to the logits."""

from __future__ import annotations

from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.probe.facts import Facts
from gqa_fuser.probe.ops import MS

_LINEAR = {"MatMul", "MatMulInteger", MS + "MatMulNBits", MS + "FusedMatMul", MS + "DynamicQuantizeMatMul"}
_EACH = {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh"}


def logits_by_branch(scope: Scope, position: int = 0) -> list[tuple[Scope, Tensor]]:
    """The tensor that becomes the first output, in each branch that computes one."""
    logits = scope.outputs[position]
    node = logits.producer
    if node is None or node.op != "If":
        return [(scope, logits)]
    return [each for body in node.bodies.values() for each in logits_by_branch(body, node.outputs.index(logits))]


def find_head(
    facts: Facts, scope: Scope, logits: Tensor, tokens: int | None = None
) -> tuple[Tensor, list[Node]] | None:
    """The hidden state and the nodes after it, if they treat each token alike and apart from the others."""
    leading = (facts.roles.batch, tokens or facts.roles.new)
    frontier, nodes = {logits}, list[Node]()
    while not any(node.op in _LINEAR for node in nodes):
        # A dynamic quantizer's scale comes from all tokens, so it stays where it is and the cut is after it.
        wide = [tensor for tensor in frontier if facts[tensor].shape not in ((), (1,))]
        node = wide[0].producer if len(wide) == 1 else None
        if node is None or node.scope is not scope or node.op not in _EACH | _LINEAR:
            return None
        if (facts[node.output].shape or ())[:-1] != leading:
            return None
        frontier = set(facts.data_inputs(node))
        for constant in set(node.reads) - frontier:
            shape = facts[constant].shape
            if shape is None or (node.op in _EACH and any(dim != 1 for dim in shape[:-1])):
                return None
        nodes.append(node)
    hidden = nodes[-1].required(0)
    others = [tensor for tensor in frontier - {hidden} if facts[tensor].shape not in ((), (1,))]
    return (hidden, in_order(nodes)) if (facts[hidden].shape or ())[:-1] == leading and not others else None
