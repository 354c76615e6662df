"""The proof that a mask changes only at certain distances between query and key.

Every tensor is a *count*, which is affine in the indices of its elements as positions are, or a *flag*, which is a
function of the mask and of comparisons between counts. Flags take few values, so any arithmetic on them is safe. Only
the comparisons hold thresholds, along with stored band matrices and the diagonal of a Trilu. Where a `Count` is
expected, None stands for a flag.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.size import Expr, Size, constant_term, is_polynomial, terms
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import COMPARISONS, LOOKUPS, MOVES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.audit.thresholds import (
    ARITHMETIC,
    CASTS,
    HOLD_POSITIONS,
    ON_FLAGS,
    SMALL,
    far_numbers,
    require_short_moves,
)
from gqa_fuser.probe.cut import Cut
from gqa_fuser.probe.evaluate import Evaluator

_INDEXED = LOOKUPS | {"ScatterND"}  # the second input holds indices into the first
_WITHOUT_PARAMETERS = ON_FLAGS | _INDEXED | {"Concat", "Range"}
_SUMS = frozenset({"ReduceSum", "CumSum"})  # these turn flags into a count
_KEEP_FLAGS = ON_FLAGS | {"ConstantOfShape", "Trilu", "Pad", "ReduceMin", "ReduceMax", "ReduceProd"}
_SLICE_AXES = 3  # the position of this input of Slice
_UP_AND_DOWN = frozenset({1, -1})  # the slopes of a difference between two positions


@dataclass(frozen=True)
class Count:
    """A tensor whose elements are offset + sum(step * i), where each i is the index along some axis."""

    steps: tuple[Size, ...]
    offset: Size

    def times(self, factor: Size) -> Count:
        steps = tuple(step * factor for step in self.steps)
        return Count(steps, self.offset * factor)

    def plus(self, other: Count) -> Count:
        return Count(self.steps + other.steps, self.offset + other.offset)

    def minus(self, other: Count) -> Count:
        return self.plus(other.times(-1))

    @property
    def varies(self) -> bool:
        """Whether it changes along an axis, or with the sizes."""
        return bool(self.steps) or isinstance(self.offset, Expr)

    @property
    def reach(self) -> int:
        """How large the indices and sizes must grow to outweigh the constant term."""
        return abs(constant_term(self.offset))

    @property
    def is_linear(self) -> bool:
        """Whether the offset is a plain sum of multiples of sizes."""
        if not is_polynomial(self.offset):
            return False
        return all(len(monomial) <= 1 for monomial in terms(self.offset))

    @property
    def repeats_a_step(self) -> bool:
        """Whether two counters run the same way. They may be one counter, which then has twice the slope."""
        return len(set(self.steps)) < len(self.steps)

    @property
    def slopes(self) -> set[Size]:
        """The coefficients of the counters and of the sizes."""
        of_sizes = {coefficient for monomial, coefficient in terms(self.offset).items() if monomial}
        return {*self.steps, *of_sizes}


def mask_distances(evaluator: Evaluator, cut: Cut) -> set[int]:
    """The query-key distances above SMALL at which a mask may change. Raises if it may change anywhere else."""
    audit = _MaskAudit(evaluator, cut)
    for tensor in (*cut.fixed, *cut.fed):
        audit.read_leaf(tensor)
    for node in cut.nodes:
        audit.read_node(node)
    require_short_moves(cut)
    return audit.distances


class _MaskAudit:
    """One pass over a cut, which sorts its tensors into counts and flags."""

    def __init__(self, evaluator: Evaluator, cut: Cut) -> None:
        self._evaluator = evaluator
        self._cut = cut
        self._new = cut.facts.signature.new
        self._past = cut.facts.past(cut.scope) if evaluator.past is None else evaluator.past
        self._counts: dict[Tensor, Count] = {}
        self._irregular: set[Tensor] = set()  # fine as a shape or a list of axes, but not as data
        self.distances: set[int] = set()

    def read_leaf(self, tensor: Tensor) -> None:
        info = self._cut.info(tensor)
        if info.is_known:
            self._read_table(tensor, info.array())
        elif tensor.constant is not None:
            self._read_table(tensor, self._evaluator.constant(tensor))
        elif tensor.is_input and tensor is not self._cut.facts.signature.mask:
            raise Refuse(Code.NO_MATCH, f"it depends on the input '{tensor.name}'")

    def _read_table(self, tensor: Tensor, array: Array) -> None:
        """Classify a constant.

        One repeated integer, or a run of them, is a count. Any other fill, or a band, is a flag.
        """
        flat = array.reshape(-1)
        if not flat.size:
            return
        first = _first_as_size(flat)
        if (flat == flat[0]).all():
            if first is not None:
                self._counts[tensor] = Count((), first)
        elif first is not None and _counts_up(array):
            self._counts[tensor] = Count((1,), first)
        elif _is_band(array.squeeze()):
            self.distances |= _band_edges(array.squeeze())
        else:
            self._irregular.add(tensor)

    def read_node(self, node: Node) -> None:
        inputs = [tensor for tensor in self._cut.inputs_of(node) if tensor]
        operands, parameters = _operands_and_parameters(node, inputs)
        if not self._irregular.isdisjoint(operands):
            raise Refuse(Code.NO_MATCH, "it holds a table that is not a band")
        for tensor in parameters:
            self._read_parameter(node, tensor)
        counts = [self._counts.get(tensor) for tensor in operands]
        result = self._result(node, counts)
        if result is None:
            return
        if result.varies and self._cut.facts[node.output].dtype not in HOLD_POSITIONS:
            raise Refuse(Code.NO_MATCH, "it compares positions in a type that cannot hold them")
        for output in filter(None, node.outputs):
            self._counts[output] = result

    def _read_parameter(self, node: Node, tensor: Tensor) -> None:
        """Check a shape, a list of axes, slice bounds or a diagonal. Of these, only a diagonal may be a far number."""
        info = self._cut.info(tensor)
        if not info.is_known:
            raise Refuse(Code.NO_MATCH, f"the parameters of {node.op} depend on data")
        if node.op == "Slice" and tensor is node.input(_SLICE_AXES):
            return
        if self._has_bounds(node):
            far = far_numbers(info.items)
        else:
            far = far_numbers(value for value in info.items if isinstance(value, Expr))
        if node.op == "Trilu" and (not far or self._follows_the_diagonal(node, info.items[0])):
            self.distances |= far
        elif far:
            raise Refuse(Code.NO_MATCH, f"{node.op} has a bound at {max(far)}")

    def _follows_the_diagonal(self, trilu: Node, diagonal: Size) -> bool:
        """Whether it is a fixed distance from the diagonal on which the last query meets the last key."""
        info = self._cut.info(trilu.output)
        if not info.is_sized:
            return False
        *_, queries, keys = info.dims
        return isinstance(diagonal - (keys - queries), int)

    def _has_bounds(self, node: Node) -> bool:
        """Whether the node's constant parameters are places on an axis whose length varies."""
        if node.op != "Slice":
            return node.op in ("Trilu", "Pad")
        shape = self._cut.info(node.output).shape
        if not shape:
            return True
        return not all(isinstance(dim, int) for dim in shape)

    def _result(self, node: Node, counts: list[Count | None]) -> Count | None:
        if node.op in _INDEXED:
            _require_near(counts[1], node)
            return counts[0]
        if node.op in MOVES:
            return self._of_move(node, counts)
        if node.op == "Range" and (count := _of_range(node, counts)):
            return self._by_slot(node, count)
        if not _varying(counts):
            return self._of_flags(node)
        return self._of_counts(node, counts)

    def _by_slot(self, node: Node, count: Count) -> Count:
        """Restate a Range over the new tokens by their cache slots, so that sizes cancel in a true distance."""
        if isinstance(self._new, int) or isinstance(self._past, int):
            return count
        if self._cut.info(node.output).shape != (self._new,):
            return count
        return count.minus(Count((), count.steps[0] * self._past))

    def _of_move(self, node: Node, counts: list[Count | None]) -> Count | None:
        """Classify the result of a copy: a copy of a count is a count, and a copy of a flag is a flag."""
        varying = _varying(counts)
        if node.op == "Concat":
            for count in varying:
                _require_near(count, node)
            return max(varying, key=lambda count: len(count.steps), default=None)
        compares_with_zero = node.op in CASTS and self._cut.facts[node.output].dtype == TensorProto.BOOL
        if compares_with_zero and varying:
            _require_near(varying[0], node)
            return None
        return counts[0]

    def _of_flags(self, node: Node) -> Count | None:
        if node.op in _KEEP_FLAGS:
            return None
        if node.op not in _SUMS:
            raise Refuse(Code.NO_MATCH, f"it uses {node.op}")
        if not self._is_whole(node.required(0)):
            raise Refuse(Code.NO_MATCH, "it sums what may be fractions, which reach a small bound far away")
        return Count((1,), 0)

    def _is_whole(self, tensor: Tensor) -> bool:
        """Whether it is a copy of the mask, or of integers or booleans."""
        facts = self._cut.facts
        while facts[tensor].dtype in FLOATS and tensor is not facts.signature.mask:
            node = tensor.producer
            if node is None or node.op not in MOVES or node.op == "Concat":
                return False
            tensor = node.required(0)
        return True

    def _of_counts(self, node: Node, counts: list[Count | None]) -> Count | None:
        """Classify a node that reads a varying count. It may only compare it with another, or be affine in it."""
        first = counts[0]
        last = counts[-1]
        if first and last:
            if node.op in COMPARISONS:
                self._read_comparison(first.minus(last))
                return None
            if node.op in ARITHMETIC and (result := _affine(node.op, first, last)):
                return result
        raise Refuse(Code.NO_MATCH, f"it applies {node.op} to positions")

    def _read_comparison(self, gap: Count) -> None:
        """Record the distance at which a comparison switches, which is where the gap between its sides crosses zero.

        With slopes of 1 and -1 only, that is within the gap's reach of the origin or of the diagonal. Probes cover a
        small reach. A far one is a distance only if one position is subtracted from another.
        """
        is_far = gap.reach > SMALL
        has_unit_slopes = gap.is_linear and gap.slopes <= _UP_AND_DOWN and not gap.repeats_a_step
        is_fixed_bound = is_far and not self._is_distance(gap)
        if is_fixed_bound or not has_unit_slopes:
            raise Refuse(Code.NO_MATCH, "it compares a position with a fixed bound, or with a multiple of another")
        if is_far:
            self.distances.add(gap.reach)

    def _is_distance(self, gap: Count) -> bool:
        """True if the gap is a query's position minus a key's, plus a constant.

        If the number of new tokens is fixed, their slots are the past plus a constant, so the past may appear too.
        """
        sizes = gap.offset - constant_term(gap.offset)
        allowed = (0, self._past, -self._past) if isinstance(self._new, int) else (0,)
        return gap.slopes == _UP_AND_DOWN and sizes in allowed


def _operands_and_parameters(node: Node, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    if node.op in _WITHOUT_PARAMETERS:
        return inputs, []
    if node.op == "ConstantOfShape":
        return [], inputs
    return inputs[:1], inputs[1:]


def _varying(counts: list[Count | None]) -> list[Count]:
    return [count for count in counts if count and count.varies]


def _of_range(node: Node, counts: list[Count | None]) -> Count | None:
    """The count start + step * i of a Range. None unless its operands are counts and its step is constant."""
    start, limit, step = counts
    if start is None or limit is None or step is None or step.varies:
        return None
    _require_near(limit.minus(start), node)
    return Count((step.offset,), start.offset)


def _affine(op: str, a: Count, b: Count) -> Count | None:
    """The count that Neg, Add, Sub or Mul gives. None for a product of two varying indices, which is not affine."""
    if op == "Neg":
        return a.times(-1)
    if op == "Add":
        return a.plus(b)
    if op == "Sub":
        return a.minus(b)
    if not a.steps:
        return b.times(a.offset)
    if not b.steps:
        return a.times(b.offset)
    return None


def _require_near(count: Count | None, node: Node) -> None:
    """Refuse unless the ordinary probes cover the count's offset. For a use of it that is not followed further."""
    if count is None or count.reach > SMALL or not is_polynomial(count.offset):
        raise Refuse(Code.NO_MATCH, f"{node.op} has an offset or a bound that probes do not reach")


def _first_as_size(flat: Array) -> Size | None:
    """The first element, if a position could equal it."""
    if isinstance(flat[0], Expr):
        return flat[0]
    first = flat[:1].astype(float).item()
    if first.is_integer() and abs(first) < ENDLESS:
        return int(first)
    return None


def _counts_up(array: Array) -> bool:
    """Whether the elements lie along one axis, each 1 more than the last."""
    if array.dtype == bool or array.size not in array.shape:
        return False
    flat = array.reshape(-1)
    return bool((flat[1:] - flat[:1] == np.arange(1, flat.size)).all())


def _is_band(table: Array) -> bool:
    """Whether it is a matrix that is constant along each diagonal, and so a function of the distance alone."""
    return table.ndim == 2 and bool((table[1:, 1:] == table[:-1, :-1]).all())


def _band_edges(table: Array) -> set[int]:
    """The distances above SMALL at which a band changes. Its first row and column meet every diagonal."""
    distances = set()
    for line in (table[0], table[:, 0]):
        edges = np.flatnonzero(line[1:] != line[:-1]) + 1
        distances |= {int(edge) for edge in edges if edge > SMALL}
    return distances
