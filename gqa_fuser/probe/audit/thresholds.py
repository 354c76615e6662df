"""Find the thresholds in a cut: the numbers and shifts at which it could change beyond the sizes that are probed.

A number is *far* if it is above `SMALL`. The operator sets here are allow-lists: an audit refuses any other operator.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.size import Expr, atoms, constant_term, is_polynomial
from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import COMPARISONS, LOGIC, LOOKUPS, MOVES, PRODUCTS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.cut import Cut

SMALL = 3  # the ordinary probes lie on both sides of any threshold up to here

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Neg"})
CASTS = frozenset({"Cast", "CastLike"})
REDUCTIONS = frozenset({"ReduceSum", "CumSum", "ReduceMax", "ReduceMin", "ArgMax"})
HOLD_POSITIONS = INTEGERS | {TensorProto.FLOAT, TensorProto.DOUBLE}  # float16 skips whole numbers from 2,048 on
# Elementwise operators. If their operands take few values, as a mask's do, then so does the result.
ON_FLAGS = ARITHMETIC | COMPARISONS | LOGIC | {"Div", "Where", "Min", "Max", "Clip", "Abs", "Tanh", "Sum"}
# Operators that apply one formula at every position, with no threshold at which they switch to another.
SMOOTH = ARITHMETIC | MOVES | LOOKUPS | PRODUCTS | {"Div", "Pow", "Reciprocal", "Cos", "Sin", "Range", "CumSum"}

# Operators that keep whole numbers whole, and whose result is bounded by the counts and constants that go in.
_KEEP_REACH = (ON_FLAGS - {"Div", "Tanh"}) | MOVES | LOOKUPS | REDUCTIONS | {"Range"}

_FAR = SMALL + 1


def landmarks(cut: Cut) -> set[int]:
    """Every far number in the cut. Its behaviour could change at any of these lengths or positions."""
    found = set()
    for tensor in (*cut.fixed, *cut.fed):
        found |= far_numbers(cut.info(tensor).values or ())
    return found


def far_numbers(values: Iterable[Any]) -> set[int]:
    """The magnitudes of the whole numbers in `values` that are above SMALL, and that a length can reach."""
    magnitudes = map(abs, _whole_numbers(values))
    return {magnitude for magnitude in magnitudes if SMALL < magnitude < ENDLESS}


def _whole_numbers(values: Iterable[Any]) -> Iterator[int]:
    """The integers among the values. An expression gives its constant term and those inside min, max and floordiv."""
    for value in values:
        if isinstance(value, Expr):
            yield constant_term(value)
            for atom in atoms(value):
                yield from _whole_numbers(atom.arguments)
        elif value is not None and float(value).is_integer():
            yield int(value)


def far_tensors(cut: Cut) -> set[Tensor]:
    """The tensors that a large number, a fraction or many small numbers go into.

    Comparing such a tensor even with 0 may switch at a position that no probe reaches.
    """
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
    """The largest magnitude that a constant or a size contributes. A table with untracked values may hold anything."""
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


def require_short_moves(cut: Cut) -> None:
    """Refuse a cut that shifts elements by more than `SMALL` along an axis whose length varies.

    Each Slice, Pad or Concat may shift by only a little, but a chain of them can shift further than any probe is long.
    """
    shifts: dict[Tensor, int] = {}
    for node in cut.nodes:
        shift = max((shifts.get(tensor, 0) for tensor in node.reads), default=0) + _own_shift(cut, node)
        if shift > SMALL:
            raise Refuse(Code.LAYOUT, f"up to '{node.label}', tokens are moved further than probes reach")
        shifts |= dict.fromkeys(filter(None, node.outputs), shift)


def _own_shift(cut: Cut, node: Node) -> int:
    if node.op == "Slice":
        return _of_slice(cut, node)
    if node.op == "Pad":
        return _of_pad(cut, node)
    if node.op == "Gather":
        return _of_gather(cut, node)
    if node.op == "Concat":
        return _of_concat(cut, node)
    return 0


def _of_slice(cut: Cut, node: Node) -> int:
    shift = 0
    for axis, start, end, step in cut.facts.slices(node):
        if _varies(cut, node.required(0), axis) or _varies(cut, node.output, axis):
            shift += _largest([start, end]) if step in (1, -1) else _FAR
    return shift


def _of_pad(cut: Cut, node: Node) -> int:
    pads = node.input(1)
    return _largest(cut.info(pads).values or ()) if pads else 0


def _of_gather(cut: Cut, node: Node) -> int:
    if not _varies(cut, node.required(0), node.get("axis", 0)):
        return 0
    indices = node.required(1)
    values = cut.info(indices).values
    if values is not None:
        return _largest(values)
    return 0 if indices.constant is None else _FAR


def _of_concat(cut: Cut, node: Node) -> int:
    """The shift that a Concat causes: the total length of the fixed-size parts that something follows."""
    axis = node.get("axis")
    if not _varies(cut, node.output, axis):
        return 0
    fixed = [tensor for tensor in node.reads[:-1] if not _varies(cut, tensor, axis)]
    lengths = [cut.info(tensor).dims[axis] for tensor in fixed]
    return int(sum(length for length in lengths if length != cut.facts.signature.past))


def _varies(cut: Cut, tensor: Tensor, axis: int) -> bool:
    shape = cut.info(tensor).shape
    return not shape or not isinstance(shape[axis], int)


def _largest(values: Iterable[Any]) -> int:
    """The largest constant in some bounds or indices."""
    known = [value for value in values if value is not None]
    terms = [constant_term(value) if isinstance(value, Expr) else int(value) for value in known]
    return max([0, *far_numbers(known), *(abs(term) for term in terms if abs(term) < ENDLESS)])
