"""The table of taint rules, and the arguments and results that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise.marks import Mark, Marks, unsafe
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS


class Masking(Protocol):
    """The questions that only running the mask can answer. A mark is in the axes of `dims`, the broadcast shape."""

    def is_at_padding(self, node: Node, tensor: Tensor, truth: bool, mark: Mark, dims: Shape) -> bool:
        """Whether an input of the node is proven to be not 0 (if `truth`) or 0 (if not) at every padded token."""

    def after_hiding(self, tensor: Tensor, marks: Marks) -> Marks:
        """If the tensor is scores whose padded keys are proven hidden, drop the keys' marks.

        Otherwise keep all marks.
        """

    def hides_keys(self, layer: Node) -> bool:
        """Whether a GroupQueryAttention node is proven to hide padded keys from unpadded queries."""

    def weighs_no_padding(self, tensor: Tensor) -> bool:
        """Whether the tensor is attention weights, in which unpadded tokens give 0 to the padding on the last axis."""


@dataclass(frozen=True)
class Affected:
    """The taint of a tensor that may hold a padded token's values."""

    marks: Marks
    dims: Shape | None = None  # its shape with the lengths of token lists, which shape inference lacks
    meaning: Any = None  # what its integers stand for, if they come from a MoE router: see `moe.py`
    sources: int = 0  # a bit for each tensor that the values came from


@dataclass(frozen=True)
class Visit:
    """The argument of a rule: a node, and the taint of its inputs."""

    node: Node
    facts: Facts
    masking: Masking
    affected: dict[Tensor, Affected]

    def at(self, position: int) -> Affected:
        tensor = self.node.input(position)
        return self.affected.get(tensor, _CLEAN) if tensor else _CLEAN

    def marks(self, position: int) -> Marks:
        return self.at(position).marks

    def dims(self, position: int) -> Shape:
        return self.at(position).dims or self._shape(self.node.required(position))

    @property
    def result(self) -> Shape:
        return self._shape(self.node.output)

    @property
    def positions(self) -> list[int]:
        """The positions of the inputs whose values are tainted."""
        count = 1 if self.node.op == "CastLike" else len(self.node.inputs)
        return [position for position in range(count) if self.marks(position)]

    def axis(self, default: int) -> int:
        """The node's `axis` attribute, counted from the front of the first input."""
        return int(self.node.get("axis", default) % len(self.dims(0)))

    def numbers(self, position: int, attribute: str = "") -> list[int] | None:
        """A list of integers that is an input in newer opsets and an attribute in older ones."""
        tensor = self.node.input(position)
        if tensor is None:
            stated: list[int] | None = self.node.get(attribute)
            return stated
        if not self.facts[tensor].is_static:
            raise unsafe("has parameters that cannot be derived")
        return list(self.facts[tensor].items)

    def scalar(self, position: int) -> float | None:
        tensor = self.node.input(position)
        return self.facts.scalar(tensor) if tensor else None

    def only(self, *positions: int) -> None:
        """Refuse if any input other than these is tainted."""
        if not set(self.positions) <= set(positions):
            raise unsafe("takes a parameter from the tokens")

    def _shape(self, tensor: Tensor) -> Shape:
        shape = self.facts.seen_from(self.node.scope, tensor).shape
        if shape is None:
            raise unsafe("has a shape that cannot be derived")
        return shape


_CLEAN = Affected(frozenset())

# A single result applies to every output. A list has one for each output, and outputs beyond it are not tainted.
Rule = Callable[[Visit], Affected | list[Affected]]
TOKENWISE: dict[str, Rule] = {}
R = TypeVar("R", bound=Rule)


def rule(standard: str = "", microsoft: str = "") -> Callable[[R], R]:
    """Enter a function as the rule of the named operators, which are separated by spaces."""

    def register(function: R) -> R:
        TOKENWISE.update(dict.fromkeys(standard.split(), function))
        TOKENWISE.update({MS + op: function for op in microsoft.split()})
        return function

    return register


def marked(marks: Iterable[Mark]) -> Affected:
    return Affected(frozenset(marks))


def require_off(marks: Marks, axes: Iterable[int]) -> None:
    """Refuse if any of these axes holds the batch or the tokens."""
    along = set(axes)
    if any(mark.axes & along for mark in marks):
        raise unsafe("works along the tokens or the batch")
