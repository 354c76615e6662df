"""Finds the readers of a weight again in an earlier form of the model, whose activations may have other names."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Node
from gqa_fuser.quantization.products import is_activation


class Twins:
    def __init__(self, facts: Facts, earlier: Facts) -> None:
        self._facts = facts
        self._is_same = earlier is facts
        self._nodes: dict[object, list[Node]] = {}
        for node in earlier.index.nodes():
            if node.op in ("MatMul", "Gemm", "Gather") and node.original is node:
                self._nodes.setdefault(_key(earlier, node), []).append(node)

    def of(self, node: Node) -> list[Node]:
        """The nodes of the earlier model that read this node's weight in the same way."""
        return [node] if self._is_same else self._nodes.get(_key(self._facts, node), [])


def _key(facts: Facts, node: Node) -> object:
    weight = 0 if node.op == "Gather" or is_activation(facts, node.required(1)) else 1
    attributes = [attribute.SerializeToString() for attribute in node.proto.attribute]
    return *node.scope.path, node.op, weight, node.required(weight).name, *attributes
