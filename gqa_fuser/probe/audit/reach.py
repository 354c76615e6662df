"""How far out a comparison or a selection on each tensor could switch."""

from __future__ import annotations

import math

from gqa_fuser.analysis.size import Expr, constant_term, is_polynomial
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import COMPARISONS, LOOKUPS, MOVES
from gqa_fuser.probe.audit.operators import ON_FLAGS, REDUCTIONS
from gqa_fuser.probe.audit.thresholds import SMALL
from gqa_fuser.probe.cut import Cut

# Whole numbers stay whole, and no larger than the counts and the constants that go in.
_KEEP_REACH = (ON_FLAGS - {"Div", "Tanh"}) | MOVES | LOOKUPS | REDUCTIONS | {"Range"}


def far_tensors(cut: Cut) -> set[Tensor]:
    """Those that a large number, a fraction or many small numbers go into. Even a switch at 0 on one may be far."""
    reaches = {tensor: _of_leaf(cut, tensor) for tensor in (*cut.fixed, *cut.fed)}
    for node in cut.nodes:
        operands = node.reads if node.op == "Range" else value_operands(node)
        reach = _of_node(cut, node, [reaches.get(tensor, 0) for tensor in operands])
        reaches |= dict.fromkeys(filter(None, node.outputs), reach)
    return {tensor for tensor, reach in reaches.items() if reach > SMALL}


def value_operands(node: Node) -> list[Tensor]:
    """The inputs that go into the result's values, rather than give its extent or arrangement."""
    if node.op in ("Range", "ConstantOfShape"):
        return []
    if node.op in MOVES | REDUCTIONS and node.op != "Concat":
        return node.reads[:1]
    return node.reads


def _of_leaf(cut: Cut, tensor: Tensor) -> float:
    """A table that is too large to have its values tracked may hold anything."""
    values = cut.info(tensor).values
    if values is None:
        return 0 if tensor.constant is None else math.inf
    return max(map(_of_value, values), default=0)


def _of_value(value: Expr | float | None) -> float:
    if isinstance(value, Expr):
        return abs(constant_term(value)) if is_polynomial(value) else math.inf
    if value is None or not float(value).is_integer():
        return math.inf
    return abs(value)


def _of_node(cut: Cut, node: Node, reaches: list[float]) -> float:
    if node.op == "ConstantOfShape":
        return _of_value(cut.facts.filling(node))
    if node.op not in _KEEP_REACH:
        return math.inf
    if node.op in ("Add", "Sub", "Sum"):
        return sum(reaches)
    if node.op == "Mul":
        return math.prod(max(reach, 1) for reach in reaches)
    if node.op in COMPARISONS and max(reaches) <= SMALL:
        return 1
    return max(reaches, default=0)
