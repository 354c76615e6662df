"""The language-model head: the nodes from the last hidden state to the logits."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.size import Size
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.ops import MS

_LINEAR = {"MatMul", "MatMulInteger", MS + "MatMulNBits", MS + "FusedMatMul", MS + "DynamicQuantizeMatMul"}
_EACH = {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh"}


@dataclass(frozen=True)
class Head:
    """The nodes, in order, from the last hidden state to the logits. They treat each token alone."""

    hidden: Tensor
    nodes: tuple[Node, ...]

    @property
    def scope(self) -> Scope:
        return self.nodes[-1].scope


def find_heads(facts: Facts, tokens: Size) -> list[Head]:
    """The head of each branch that computes the first output for that many tokens; empty if any has none."""
    heads = [_head(facts, logits, tokens) for logits in _by_branch(facts.index.main, 0)]
    return list(filter(None, heads)) if all(heads) else []


def _by_branch(scope: Scope, position: int) -> list[Tensor]:
    logits = scope.outputs[position]
    node = logits.producer
    if node is None or node.op != "If":
        return [logits]
    return [each for body in node.bodies.values() for each in _by_branch(body, node.outputs.index(logits))]


def _head(facts: Facts, logits: Tensor, tokens: Size) -> Head | None:
    """The nodes must treat each token alike and apart from the others."""
    leading, frontier, nodes = (facts.signature.batch, tokens), {logits}, list[Node]()
    while True:
        # A dynamic quantizer's scale comes from all tokens. It stays where it is, and the head starts after it.
        wide = [tensor for tensor in frontier if facts[tensor].shape not in ((), (1,))]
        if len(wide) != 1 or (facts[wide[0]].shape or ())[:-1] != leading:
            return None
        if nodes and nodes[-1].op in _LINEAR:
            return Head(wide[0], tuple(in_order(nodes)))
        node = wide[0].producer
        if node is None or node.scope is not logits.scope or node.op not in _EACH | _LINEAR:
            return None
        frontier = set(facts.data_inputs(node))
        for shape in (facts[constant].shape for constant in set(node.reads) - frontier):
            if shape is None or any(dim != 1 for dim in shape[: -1 if node.op in _EACH else 0]):
                return None
        nodes.append(node)
