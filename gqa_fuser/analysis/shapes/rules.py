"""The table of shape rules, their argument, and helpers for shapes in which some sizes are unknown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gqa_fuser.analysis.size import Size, at_least, clamps, is_polynomial, maximum, minimum, product, within
from gqa_fuser.analysis.tensor_info import Shape, TensorInfo
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.limits import MAX_RANK
from gqa_fuser.graph.ops import MS

# A malformed shape input may claim any length. It is cut to this one, which is cheap to hold and still an invalid rank.
_LONGEST_VECTOR = 2 * MAX_RANK
# An operand of at least this rank is taken for an activation, whose rank broadcasting keeps. Lower ranks are often
# weights.
_ACTIVATION_RANK = 3


@dataclass(frozen=True)
class Call:
    """The argument of a shape rule: a node, and what is known of its inputs."""

    node: Node
    inputs: Sequence[TensorInfo | None]
    # Whether an unknown size that is broadcast against a known one is taken to equal it, and a symbolic size that
    # cannot be proven positive is taken to be so.
    optimistic: bool
    bounds: set[tuple[Size, int]]  # rules add each (x, n) for which the node fails unless x <= n

    def __getitem__(self, position: int) -> TensorInfo:
        info = self.inputs[position]
        if info is None:
            raise LookupError("missing input")
        return info

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    @property
    def operands(self) -> list[TensorInfo]:
        """The inputs that are not left out."""
        return [info for info in self.inputs if info is not None]

    def parameter(self, position: int, attribute: str, default: Any = None) -> Any:
        """A list that is an input in newer operator sets and an attribute in older ones."""
        if self.has(position):
            return list(self[position].items)
        return self.node.get(attribute, default)

    def vector(self, position: int) -> Shape:
        """The values of a shape input, of which at least the length must be known."""
        info = self[position]
        if info.values is not None:
            return info.values
        return (None,) * min(info.dims[0], _LONGEST_VECTOR)

    def broadcast(self, *shapes: Shape | None) -> Shape | None:
        """The shape to which all of `shapes` broadcast, aligned at their last axes."""
        known = [shape for shape in shapes if shape is not None]
        rank = max(map(len, known), default=0)
        may_guess = self.optimistic and rank >= _ACTIVATION_RANK
        if len(known) < len(shapes) and not may_guess:
            return None
        result: Shape = (1,) * rank
        for shape in known:
            aligned = (1,) * (rank - len(shape)) + shape
            result = tuple(map(self._meet, result, aligned))
        return result

    def _meet(self, a: Any, b: Any) -> Any:
        """The size of one broadcast axis. In a run that succeeds, a and b are equal or one of them is 1."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int):
            return a
        if isinstance(b, int):
            return b
        if a is not None and b is not None:
            return self._meet_symbolic(a, b)
        if not self.optimistic:
            return None
        return b if a is None else a

    def _meet_symbolic(self, a: Size, b: Size) -> Size | None:
        """The broadcast of two symbolic sizes: the larger one, except that 0 against 1 gives 0."""
        for whole, sliced in ((a, b), (b, a)):
            if _is_table_slice(sliced, whole):
                self._note_table_end(sliced, whole)
                return whole
        if at_least(a, 2):
            return a
        if at_least(b, 2):
            return b
        never_empty = at_least(a, 1) and at_least(b, 1)
        if never_empty or self.optimistic:
            return maximum(a, b)
        return None

    def _note_table_end(self, sliced: Size, whole: Size) -> None:
        """Record x <= rows where min(x, rows) + y is broadcast against x + y, unless the table has only one row."""
        for part, rows in clamps(sliced):
            if rows > 1 and sliced - minimum(part, rows) == whole - part and at_least(whole, part):
                self.bounds.add((part, rows))


def _is_table_slice(sliced: Size, whole: Size) -> bool:
    """Whether `sliced` equals `whole` until a table ends. A run that reads past that end is taken to fail."""
    if not is_polynomial(whole) or is_polynomial(sliced):
        return False
    return within(sliced, clamps(sliced)) == whole


Rule = Callable[[Call], TensorInfo | list[TensorInfo]]
RULES: dict[str, Rule] = {}


def rule(standard: str = "", microsoft: str = "") -> Callable[[Rule], Rule]:
    """Enter a function as the rule of the named operators, which are separated by spaces."""

    def register(function: Rule) -> Rule:
        for op in standard.split():
            RULES[op] = function
        for op in microsoft.split():
            RULES[MS + op] = function
        return function

    return register


def replace_axis(shape: Shape, axis: int, *dims: Any) -> Shape:
    """The shape with `dims` in place of one axis. Raises IndexError if there is no such axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def without_axes(shape: Shape, axes: Iterable[int]) -> Shape:
    gone = from_front(axes, len(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in gone)


def from_front(axes: Iterable[int], rank: int) -> list[int]:
    """The axes, with negative ones counted from the front."""
    return [axis % rank for axis in axes]


def element_count(dims: Sequence[Any] | None) -> Size | None:
    if dims is None or None in dims:
        return None
    return product(dims)
