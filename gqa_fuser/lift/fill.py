"""Tensors that hold one constant everywhere."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import RESHAPES

_BROADCASTS = RESHAPES | {"Expand"}


def fill_value(facts: Facts, tensor: Tensor) -> float | None:
    """The one value of a constant, however it is broadcast. None for any other tensor."""
    while True:
        value = facts.scalar(tensor)
        node = tensor.producer
        if value is not None or node is None:
            return value
        if node.op == "ConstantOfShape":
            return facts.filling(node)
        if node.op not in _BROADCASTS:
            return None
        tensor = node.required(0)
