"""The proof that a cut moves elements only a short way along an axis whose length varies.

Each slice, pad or join may shift by a little, and a chain of them by more than any probe is long.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.size import Expr, constant_term
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.audit.thresholds import SMALL, far_numbers
from gqa_fuser.probe.cut import Cut

_FAR = SMALL + 1


def require_short_moves(cut: Cut) -> None:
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
    """Parts of a fixed length push on those that follow them."""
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
