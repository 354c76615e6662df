"""What probes cannot show.

A mask in blocks of 4,096 gives the same result as a plain one at any size that is cheap to try. These checks read the
operators and constants of a cut, and pass it only if nothing in it can change behaviour beyond the sizes probed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.facts.size import Expr, Size, is_polynomial, terms
from gqa_fuser.facts.tensor_info import FLOATS, INTEGERS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import COMPARISONS, LOGIC, LOOKUPS, MOVES, PRODUCTS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.cut import Cut
from gqa_fuser.probe.evaluate import Evaluator

SMALL = 3  # the ordinary probes lie on both sides of any threshold up to here

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Neg"})
_CASTS = ("Cast", "CastLike")
_ON_FLAGS = _ARITHMETIC | COMPARISONS | LOGIC | {"Div", "Where", "Min", "Max", "Clip", "Abs", "Tanh", "Sum"}
_SMOOTH = _ARITHMETIC | MOVES | LOOKUPS | PRODUCTS | {"Div", "Pow", "Reciprocal", "Cos", "Sin", "Range", "CumSum"}


def require_uniform(cut: Cut) -> None:
    """The cut moves its data in the same way at every size."""
    for tensor in cut.names:
        info = cut.info(tensor)
        if cut.facts.is_data(tensor) and (info.shape is None or not all(map(is_polynomial, info.shape))):
            raise Refuse(Code.LAYOUT, f"the shape of '{tensor.name}' has a bound or is not known")


def landmarks(cut: Cut) -> set[int]:
    """Every number in the cut at which its behaviour could change."""
    found = {abs(v) for tensor in (*cut.fixed, *cut.fed) for v in _numbers(cut.info(tensor).values or ())}
    return {number for number in found if SMALL < number < ENDLESS}


def _numbers(values: tuple[Any, ...]) -> Iterator[int]:
    for value in values:
        if isinstance(value, Expr):
            yield value.terms.get((), 0)
            yield from _numbers(tuple(x for monomial in value.terms for atom in monomial for x in atom.arguments))
        elif value is not None and float(value).is_integer():
            yield int(value)


def require_pointwise(cut: Cut) -> None:
    """Each token's result is one smooth function of its position, or a row of a constant table."""
    mask = cut.facts.signature.mask
    for tensor in cut.fed:
        if not all(map(is_polynomial, cut.info(tensor).values or ())):
            raise Refuse(Code.LAYOUT, "it depends on the length, past a threshold")
    require_no_length(cut)
    for node in cut.nodes:
        counts_tokens = cut.facts.reads(node.output) == {mask} and node.op in _ON_FLAGS
        switches = counts_tokens and node.op not in _SMOOTH
        if switches and any(abs(cut.facts.scalar(tensor) or 0) > SMALL for tensor in node.reads):
            raise Refuse(Code.LAYOUT, f"{node.op} switches at some position")
        rounds = node.op == "Div" or (node.op in _CASTS and cut.facts[node.required(0)].dtype in FLOATS)
        if rounds and cut.facts[node.output].dtype not in FLOATS and not (counts_tokens and node.op in _CASTS):
            raise Refuse(Code.LAYOUT, "positions are divided into blocks")
        if node.op not in _SMOOTH and node.op != "ConstantOfShape" and not counts_tokens:
            raise Refuse(Code.LAYOUT, f"{node.op} can make one position depend on the others")


def require_no_length(cut: Cut) -> None:
    """A length may give a shape, a range or an offset to positions. It may not go into the values."""
    lengths = {t for t in cut.fed if any(isinstance(value, Expr) for value in cut.info(t).values or ())}
    for node in cut.nodes:
        values = node.reads if node.op == "Concat" or node.op not in MOVES else node.reads[:1]
        if lengths.isdisjoint(values) or node.op in ("Range", "ConstantOfShape"):
            continue
        if node.op in MOVES:
            lengths.update(filter(None, node.outputs))
        elif node.op not in ("Add", "Sub") or cut.facts[node.output].dtype not in INTEGERS:
            raise Refuse(Code.LAYOUT, "it depends on the length")


@dataclass(frozen=True)
class _Count:
    """offset + sum(step * i), over counters i that run along the axes."""

    steps: tuple[Size, ...]
    offset: Size

    def times(self, factor: Size) -> _Count:
        return _Count(tuple(step * factor for step in self.steps), self.offset * factor)

    def plus(self, other: _Count) -> _Count:
        return _Count(self.steps + other.steps, self.offset + other.offset)

    @property
    def varies(self) -> bool:
        return bool(self.steps) or isinstance(self.offset, Expr)

    @property
    def reach(self) -> int:
        return abs(terms(self.offset).get((), 0))


def mask_distances(evaluator: Evaluator, cut: Cut) -> set[int]:
    """The query-key distances above SMALL at which a mask may change. Raises if it may change anywhere else.

    Every tensor is a count (affine in the axes' counters) or a flag (a function of the mask and of comparisons
    between counts). Flags take few values, so any arithmetic on them is safe. Only the comparisons hold thresholds.
    """
    return _MaskAudit(evaluator, cut).distances


class _MaskAudit:
    def __init__(self, evaluator: Evaluator, cut: Cut) -> None:
        self._cut = cut
        self.distances: set[int] = set()
        self._counts: dict[Tensor, _Count] = {}
        self._irregular: set[Tensor] = set()  # fine as a shape or a list of axes, but not as data
        for tensor in (*cut.fixed, *cut.fed):
            if (info := cut.info(tensor)).is_known:
                self._leaf(tensor, info.array())
            elif tensor.constant is not None:
                self._leaf(tensor, evaluator.constant(tensor))
            elif tensor.is_input and tensor is not cut.facts.signature.mask:
                raise Refuse(Code.LAYOUT, f"it depends on the input '{tensor.name}'")
        for node in cut.nodes:
            if (count := self._visit(node)) is not None:
                self._counts |= dict.fromkeys(filter(None, node.outputs), count)

    def _leaf(self, tensor: Tensor, array: Array) -> None:
        flat = array.reshape(-1)
        if not flat.size:
            return
        first = flat[0] if array.dtype == object else flat[:1].astype(float).item()
        whole = isinstance(first, Expr) or (float(first).is_integer() and abs(first) < ENDLESS)
        offset = first if isinstance(first, Expr) or not whole else int(first)
        if (flat == flat[0]).all():
            if whole:
                self._counts[tensor] = _Count((), offset)
        elif whole and flat.size in array.shape and (flat[1:] - flat[:1] == np.arange(1, flat.size)).all():
            self._counts[tensor] = _Count((1,), offset)
        elif (table := array.squeeze()).ndim == 2 and (table[1:, 1:] == table[:-1, :-1]).all():
            edges = [np.flatnonzero(line[1:] != line[:-1]) + 1 for line in (table[0], table[:, 0])]
            self.distances |= {int(edge) for edge in np.concatenate(edges) if edge > SMALL}
        else:
            self._irregular.add(tensor)

    def _visit(self, node: Node) -> _Count | None:
        op, inputs = node.op, [tensor for tensor in self._cut.inputs_of(node) if tensor]
        data = (
            len(inputs)
            if op in _ON_FLAGS | LOOKUPS | {"Concat", "Range", "ScatterND"}
            else int(op != "ConstantOfShape")
        )
        if not self._irregular.isdisjoint(inputs[:data]):
            raise Refuse(Code.LAYOUT, "it holds a table that is not a band")
        for tensor in inputs[data:]:
            self._parameter(node, tensor)
        counts = [self._counts.get(tensor) for tensor in inputs[:data]]
        varying = [count for count in counts if count and count.varies]
        if op == "Range" and counts[0] and counts[1] and counts[2] and not counts[2].varies:
            self._small(counts[1].plus(counts[0].times(-1)), node)
            return _Count((counts[2].offset,), counts[0].offset)
        if op in LOOKUPS or op == "ScatterND":
            self._small(counts[1], node)
            return counts[0]
        if op in _CASTS and varying:
            dtype = self._cut.facts[node.output].dtype
            if dtype == TensorProto.BOOL:
                self._small(varying[0], node)
                return None
            if dtype not in INTEGERS | {TensorProto.FLOAT, TensorProto.DOUBLE}:
                raise Refuse(Code.LAYOUT, "it compares positions in a type that cannot hold them")
        if op == "Concat":
            for count in varying:
                self._small(count, node)
            return max(varying, key=lambda count: len(count.steps), default=None)
        if op in MOVES:
            return counts[0]
        if not varying:
            return self._of_flags(node, counts)
        return self._of_counts(node, counts)

    def _of_flags(self, node: Node, counts: list[_Count | None]) -> _Count | None:
        if node.op in ("ReduceSum", "CumSum"):
            return _Count((1,), 0)
        if node.op in _ON_FLAGS | {"ConstantOfShape", "Trilu", "Pad", "ReduceMin", "ReduceMax", "ReduceProd"}:
            return None
        raise Refuse(Code.LAYOUT, f"it uses {node.op}")

    def _of_counts(self, node: Node, counts: list[_Count | None]) -> _Count | None:
        a, b = counts[0], counts[-1]
        if a and b and node.op in _ARITHMETIC:
            if node.op != "Mul":
                return a.times(-1) if node.op == "Neg" else a.plus(b.times(-1 if node.op == "Sub" else 1))
            if not (a.steps and b.steps):
                return a.times(b.offset) if a.steps else b.times(a.offset)
        if a and b and node.op in COMPARISONS:
            gap = a.plus(b.times(-1))
            moving = [*gap.steps, *(c for monomial, c in terms(gap.offset).items() if monomial)]
            linear = is_polynomial(gap.offset) and all(len(monomial) < 2 for monomial in terms(gap.offset))
            if linear and all(step in (1, -1) for step in moving) and (gap.reach <= SMALL or {1, -1} <= set(moving)):
                self.distances |= {gap.reach} if gap.reach > SMALL else set()
                return None
            raise Refuse(Code.LAYOUT, "it compares a position with a fixed bound, or with a multiple of another")
        raise Refuse(Code.LAYOUT, f"it applies {node.op} to positions")

    def _parameter(self, node: Node, tensor: Tensor) -> None:
        """A shape, a list of axes, slice bounds or a diagonal."""
        info = self._cut.info(tensor)
        if node.op == "Guard":
            return
        if not info.is_known:
            raise Refuse(Code.LAYOUT, f"the parameters of {node.op} depend on data")
        fixed_shape = all(isinstance(dim, int) for dim in self._cut.info(node.output).shape or [None])
        bounds = node.op in ("Trilu", "Pad") or (node.op == "Slice" and not fixed_shape)
        values = tuple(value for value in info.items if bounds or isinstance(value, Expr))
        far = {abs(number) for number in _numbers(values) if SMALL < abs(number) < ENDLESS}
        if node.op == "Trilu":
            self.distances |= far
        elif far and not (node.op == "Slice" and tensor is node.input(3)):
            raise Refuse(Code.LAYOUT, f"{node.op} has a bound at {max(far)}")

    def _small(self, count: _Count | None, node: Node) -> None:
        if count is None or count.reach > SMALL or not is_polynomial(count.offset):
            raise Refuse(Code.LAYOUT, f"{node.op} has an offset or a bound that probes do not reach")
