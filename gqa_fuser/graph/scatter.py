"""The operands of the nodes that write into a copy of their first input."""

from __future__ import annotations

from gqa_fuser.graph.index import Node, Tensor


def scatter_indices(node: Node) -> Tensor | None:
    """TensorScatter may have none, and then writes from slot 0."""
    return node.input(2 if node.op == "TensorScatter" else 1)


def scatter_updates(node: Node) -> Tensor:
    return node.required(1 if node.op == "TensorScatter" else 2)
