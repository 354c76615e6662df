"""Proofs that a cut treats every token alike, whatever the length."""

from __future__ import annotations

from gqa_fuser.analysis.size import Atom, Expr, atoms, is_polynomial
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS, Shape
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MOVES, RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.audit.offsets import require_short_moves
from gqa_fuser.probe.audit.operators import CASTS, ON_FLAGS, SMOOTH
from gqa_fuser.probe.audit.reach import far_tensors, value_operands
from gqa_fuser.probe.cut import Cut

_COPIES = RESHAPES | {"Expand", "Tile"}


def require_uniform(cut: Cut) -> None:
    """The cut moves its data in the same way at every size.

    A slice that starts to bite at some length, or a split into blocks, leaves a min, max or floordiv in a shape.
    One that the data had from the start is a length like any other.
    """
    given = {atom for tensor in cut.fed if cut.facts.is_data(tensor) for atom in _bounded(cut.info(tensor).shape or ())}
    for tensor in cut.names:
        if not cut.facts.is_data(tensor):
            continue
        shape = cut.info(tensor).shape
        if shape is None or None in shape or not _bounded(shape) <= given:
            raise Refuse(Code.LAYOUT, f"the shape of '{tensor.name}' has a bound or is not known")
    for node in cut.nodes:
        if _picks_tokens(cut, node):
            raise Refuse(Code.LAYOUT, f"'{node.label}' picks elements along an axis whose length varies")
    require_short_moves(cut)


def _bounded(shape: Shape) -> set[Atom]:
    return {atom for size in shape if size is not None for atom in atoms(size) if atom.function}


def _picks_tokens(cut: Cut, node: Node) -> bool:
    if node.op != "Gather" or not cut.facts.is_data(node.required(0)):
        return False
    return not isinstance(cut.info(node.required(0)).dims[node.get("axis", 0)], int)


def require_pointwise(cut: Cut) -> None:
    """Each token's result is one smooth function of its position, or a row of a constant table.

    Positions may be counted from the mask, which takes comparisons and selections. Those must switch within SMALL.
    """
    for tensor in cut.fed:
        values = cut.info(tensor).values or ()
        if not all(map(is_polynomial, values)):
            raise Refuse(Code.NO_MATCH, "it depends on the length, past a threshold")
    require_no_length(cut)
    far = far_tensors(cut)
    for node in cut.nodes:
        if node.op in SMOOTH:
            if _rounds(cut, node):
                raise Refuse(Code.NO_MATCH, "positions are divided into blocks")
        elif _counts_tokens(cut, node):
            if not far.isdisjoint(node.reads):
                raise Refuse(Code.NO_MATCH, f"{node.op} switches at some position")
        elif node.op != "ConstantOfShape":
            raise Refuse(Code.NO_MATCH, f"{node.op} can make one position depend on the others")
    require_short_moves(cut)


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


def require_constant(cut: Cut) -> None:
    """The outputs are copies of constants. A length may say how many, but not go into the values."""
    for node in cut.nodes:
        if node.op not in _COPIES:
            raise Refuse(Code.NO_MATCH, f"it is computed by {node.op} ('{node.label}')")
    for tensor in (*cut.outputs, *(node.required(0) for node in cut.nodes)):
        if _holds_length(cut, tensor):
            raise Refuse(Code.NO_MATCH, "it depends on the length")


def require_no_size(cut: Cut) -> None:
    """No size goes into the cut at all, not even through a subgraph that measures a tensor."""
    for tensor in cut.fed:
        shape = cut.info(tensor).shape
        if _holds_length(cut, tensor) or shape is None or not all(isinstance(dim, int) for dim in shape):
            raise Refuse(Code.NO_MATCH, "it depends on the length")


def require_no_length(cut: Cut) -> None:
    """A length may give a shape, a range or an offset to positions. It may not go into the values."""
    lengths = {tensor for tensor in cut.fed if _holds_length(cut, tensor)}
    for node in cut.nodes:
        if lengths.isdisjoint(value_operands(node)):
            continue
        if node.op in MOVES:
            lengths.update(filter(None, node.outputs))
        elif not _offsets_positions(cut, node):
            raise Refuse(Code.LAYOUT, "it depends on the length")


def _holds_length(cut: Cut, tensor: Tensor) -> bool:
    values = cut.info(tensor).values or ()
    return any(isinstance(value, Expr) for value in values)


def _offsets_positions(cut: Cut, node: Node) -> bool:
    return node.op in ("Add", "Sub") and cut.facts[node.output].dtype in INTEGERS
