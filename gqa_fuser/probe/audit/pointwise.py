"""Proofs that a cut treats every token alike, whatever the length."""

from __future__ import annotations

from gqa_fuser.facts.size import Expr, is_polynomial
from gqa_fuser.facts.tensor_info import FLOATS, INTEGERS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MOVES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.audit.operators import CASTS, ON_FLAGS, SMOOTH
from gqa_fuser.probe.audit.thresholds import SMALL, far_numbers
from gqa_fuser.probe.cut import Cut


def require_uniform(cut: Cut) -> None:
    """The cut moves its data in the same way at every size.

    A slice that starts to bite at some length, or a split into blocks, leaves a min, max or floordiv in a shape.
    """
    for tensor in cut.names:
        if not cut.facts.is_data(tensor):
            continue
        shape = cut.info(tensor).shape
        if shape is None or not all(map(is_polynomial, shape)):
            raise Refuse(Code.LAYOUT, f"the shape of '{tensor.name}' has a bound or is not known")


def require_pointwise(cut: Cut) -> None:
    """Each token's result is one smooth function of its position, or a row of a constant table.

    Positions may be counted from the mask, which takes comparisons and selections. Those must switch within SMALL.
    """
    for tensor in cut.fed:
        values = cut.info(tensor).values or ()
        if not all(map(is_polynomial, values)):
            raise Refuse(Code.LAYOUT, "it depends on the length, past a threshold")
    require_no_length(cut)
    far = _far_tensors(cut)
    for node in cut.nodes:
        if node.op in SMOOTH:
            if _rounds(cut, node):
                raise Refuse(Code.LAYOUT, "positions are divided into blocks")
        elif _counts_tokens(cut, node):
            if not far.isdisjoint(node.reads):
                raise Refuse(Code.LAYOUT, f"{node.op} switches at some position")
        elif node.op != "ConstantOfShape":
            raise Refuse(Code.LAYOUT, f"{node.op} can make one position depend on the others")


def _rounds(cut: Cut, node: Node) -> bool:
    """Whether the node is a division of integers, or a cast from floats to integers."""
    if cut.facts[node.output].dtype in FLOATS:
        return False
    if node.op in CASTS:
        return cut.facts[node.required(0)].dtype in FLOATS
    return node.op == "Div"


def _counts_tokens(cut: Cut, node: Node) -> bool:
    """Whether the node is elementwise, and reads no input but the mask."""
    return node.op in ON_FLAGS and cut.facts.reads(node.output) == {cut.facts.signature.mask}


def _far_tensors(cut: Cut) -> set[Tensor]:
    """Those that a large number or a small factor goes into. Even a switch at 0 on one may be at a far position."""
    far = {tensor for tensor in (*cut.fixed, *cut.fed) if _holds_far_number(cut, tensor)}
    for node in cut.nodes:
        operands = node.reads if node.op == "Range" else _value_operands(node)
        if not far.isdisjoint(operands) or _brings_far_number(cut, node):
            far.update(filter(None, node.outputs))
    return far


def _holds_far_number(cut: Cut, tensor: Tensor) -> bool:
    """A table that is too large to have its values tracked may hold anything."""
    info = cut.info(tensor)
    if info.values is None:
        return tensor.constant is not None
    if info.is_static:
        return any(abs(value) > SMALL for value in info.values)
    return bool(far_numbers(info.values))


def _brings_far_number(cut: Cut, node: Node) -> bool:
    if node.op == "ConstantOfShape":
        return abs(cut.facts.filling(node)) > SMALL
    if node.op != "Mul":
        return False
    factors = map(cut.facts.scalar, node.reads)
    return any(factor is not None and not factor.is_integer() for factor in factors)


def require_no_length(cut: Cut) -> None:
    """A length may give a shape, a range or an offset to positions. It may not go into the values."""
    lengths = {tensor for tensor in cut.fed if _holds_length(cut, tensor)}
    for node in cut.nodes:
        if lengths.isdisjoint(_value_operands(node)):
            continue
        if node.op in MOVES:
            lengths.update(filter(None, node.outputs))
        elif not _offsets_positions(cut, node):
            raise Refuse(Code.LAYOUT, "it depends on the length")


def _holds_length(cut: Cut, tensor: Tensor) -> bool:
    values = cut.info(tensor).values or ()
    return any(isinstance(value, Expr) for value in values)


def _value_operands(node: Node) -> list[Tensor]:
    """The inputs that go into the result's values, rather than give its extent or arrangement."""
    if node.op in ("Range", "ConstantOfShape"):
        return []
    if node.op in MOVES and node.op != "Concat":
        return node.reads[:1]
    return node.reads


def _offsets_positions(cut: Cut, node: Node) -> bool:
    return node.op in ("Add", "Sub") and cut.facts[node.output].dtype in INTEGERS
