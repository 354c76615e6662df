"""Proofs that a cut treats every token alike, and counts tokens in the same way, at every length."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.size import Atom, Expr, atoms, is_polynomial
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS, Shape
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import COMPARISONS, MOVES, RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.audit.mask import Count
from gqa_fuser.probe.audit.thresholds import (
    CASTS,
    HOLD_POSITIONS,
    ON_FLAGS,
    SMOOTH,
    far_tensors,
    require_short_moves,
    value_operands,
)
from gqa_fuser.probe.cut import Cut

_COPIES = RESHAPES | {"Expand", "Tile"}

_MAKE_COUNTS = frozenset({"ReduceSum", "CumSum", "Range", "ArgMax"})


def require_uniform(cut: Cut) -> None:
    """Refuse unless the cut moves its data in the same way at every size.

    A slice that takes effect only from some length on, or a split into blocks, leaves a min, max or floordiv in a
    shape. Such a term is allowed only if the cut's input already had it.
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
    """Refuse unless each token's result is one smooth function of its position, or a row of a constant table.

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
    """Refuse unless the outputs are copies of constants. A length may give their shape, but not their values."""
    for node in cut.nodes:
        if node.op not in _COPIES:
            raise Refuse(Code.NO_MATCH, f"it is computed by {node.op} ('{node.label}')")
    for tensor in (*cut.outputs, *(node.required(0) for node in cut.nodes)):
        if _holds_length(cut, tensor):
            raise Refuse(Code.NO_MATCH, "it depends on the length")


def require_no_size(cut: Cut) -> None:
    """Refuse if any size goes into the cut, even through a subgraph that measures a tensor."""
    for tensor in cut.fed:
        shape = cut.info(tensor).shape
        if _holds_length(cut, tensor) or shape is None or not all(isinstance(dim, int) for dim in shape):
            raise Refuse(Code.NO_MATCH, "it depends on the length")


def require_no_length(cut: Cut) -> None:
    """Refuse if a length goes into the cut's values. It may give a shape, a range or an offset to positions."""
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


def require_plain_count(cut: Cut) -> None:
    """Refuse unless the cut uses only sums, selections and small integers, in types that hold any length."""
    far = far_tensors(cut)
    operands = [tensor for node in cut.nodes for tensor in value_operands(node)]
    if not far.isdisjoint([*cut.outputs, *operands]):
        raise Refuse(Code.NO_MATCH, "it holds a number or an operator whose effect probes do not reach")
    require_short_moves(cut)
    counts = {tensor for tensor in cut.fed if _holds_sizes(cut, tensor)}
    for node in cut.nodes:
        if _gives_count(cut, node, counts):
            counts.update(filter(None, node.outputs))
    for tensor in counts:
        if cut.facts[tensor].dtype not in HOLD_POSITIONS:
            raise Refuse(Code.NO_MATCH, f"the type of '{tensor.name}' cannot hold every length")


def _holds_sizes(cut: Cut, tensor: Tensor) -> bool:
    sizes = [value for value in cut.info(tensor).values or () if isinstance(value, Expr)]
    if not all(Count((), size).is_linear for size in sizes):
        raise Refuse(Code.NO_MATCH, f"'{tensor.name}' is more than a sum of sizes")
    return bool(sizes)


def _gives_count(cut: Cut, node: Node, counts: set[Tensor]) -> bool:
    if node.op in COMPARISONS or cut.facts[node.output].dtype == TensorProto.BOOL:
        return False
    return node.op in _MAKE_COUNTS or not counts.isdisjoint(value_operands(node))
