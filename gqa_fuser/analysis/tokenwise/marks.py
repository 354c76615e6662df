"""Marks, which say where the batch rows and the tokens lie in a tensor, and so which elements belong to padding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from gqa_fuser.analysis.size import Size, product, quotient
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.refusal import Code, Refuse


def unsafe(reason: str) -> Refuse:
    """The refusal for a node that may mix tokens. `reason` completes "it ...", where "it" is the node."""
    return Refuse(Code.PADDING_LEAK, reason)


class Span(Enum):
    """Which tokens a mark's token axis runs over."""

    LATEST = auto()  # the last slots of the mask: the new tokens, perhaps after cached ones
    PAST = auto()  # the slots before the new tokens
    LISTED = auto()  # tokens in an order that a router chose
    PICKED = auto()  # one token of each row, so there is no token axis
    COUNTED = auto()  # no tokens: the values are counts of routed tokens


@dataclass(frozen=True)
class Place:
    """Where the batch or the tokens lie on an axis: index i belongs to row or token (i // stride) % size."""

    axis: int
    stride: Size
    size: Size


@dataclass(frozen=True)
class TokenList:
    """The tokens in the order in which `node` lists them, or one of `parts` consecutive runs of that list."""

    node: Node
    length: Size
    part: int | None = None
    parts: int = 1


@dataclass(frozen=True)
class Mark:
    """Says that an element is tainted only if the token at its batch row and slot is padding.

    `batch` or `token` is None if there is only one row, or only one token.
    """

    span: Span
    batch: Place | None = None
    token: Place | None = None
    token_list: TokenList | None = None

    @property
    def axes(self) -> set[int]:
        return {place.axis for place in (self.batch, self.token) if place}

    def moved(self, move: Callable[[Place], Place]) -> Mark:
        batch = move(self.batch) if self.batch else None
        token = move(self.token) if self.token else None
        return Mark(self.span, batch, token, self.token_list)

    def on_axes(self, new_axis: Callable[[int], int]) -> Mark:
        return self.moved(lambda place: Place(new_axis(place.axis), place.stride, place.size))

    def shifted(self, by: int, start: int = 0) -> Mark:
        """The mark after the axes from `start` on have moved up by `by`."""
        return self.on_axes(lambda axis: axis + by if axis >= start else axis) if by else self

    def fills(self, axis: int, dims: Shape) -> bool:
        """Whether that axis is the tokens and nothing else."""
        return self.token == Place(axis, 1, dims[axis])


Marks = frozenset[Mark]  # an element is tainted if any of the marks says so


def listed(token_list: TokenList, axis: int) -> Mark:
    return Mark(Span.LISTED, token=Place(axis, 1, token_list.length), token_list=token_list)


def reshaped(mark: Mark, old: Shape, new: Shape) -> Mark:
    """The mark after a reshape from `old` to `new`."""
    return mark.moved(lambda place: _placed(place.stride * _volume(old[place.axis + 1 :]), place.size, new))


def tokens_in(dims: Shape, batch: Size, new: Size, inner: Size) -> Mark:
    """The mark of a tensor whose memory order is [batch, any, new, inner]."""
    row = quotient(_volume(dims), batch)
    if row is None:
        raise unsafe("has no batch axis")
    rows = None if batch == 1 else _placed(row, batch, dims)
    slots = None if new == 1 else _placed(inner, new, dims)
    return Mark(Span.LATEST, rows, slots)


def _placed(stride: Size, size: Size, dims: Shape) -> Place:
    """Find the one axis that holds `size` entries which lie `stride` apart in memory."""
    for axis in reversed(range(len(dims))):
        within = quotient(stride, _volume(dims[axis + 1 :]))
        if within is not None and dims[axis] is not None and quotient(dims[axis], within * size) is not None:
            return Place(axis, within, size)
    raise unsafe("spreads the tokens over several axes")


def _volume(dims: Shape) -> Size:
    if None in dims or 0 in dims:
        raise unsafe("has a shape that cannot be derived")
    return product(dims)
