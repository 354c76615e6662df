"""What a router's whole numbers stand for, as they pass through moves and arithmetic."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gqa_fuser.analysis.size import Size, at_least, quotient
from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.analysis.tokenwise.marks import Listing, Mark, Place, Span, unsafe
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit
from gqa_fuser.graph.ops import CASTS, MOVES, RESHAPES


@dataclass(frozen=True)
class Coordinate:
    """An index into an axis of `extent`, at which `mark` (on axis 0) finds the token of the index's own list entry."""

    extent: Size
    mark: Mark
    room: int = 1  # it is a multiple of this, so adding less leads to the same token


@dataclass(frozen=True)
class Pointers:
    """Coordinates for each listed token. If there are several, they lie `along` an axis."""

    coordinates: tuple[Coordinate, ...]
    whole: Mark  # of the tensor that was listed
    along: int | None = None

    def target(self, first: int) -> Mark:
        """The mark of a tensor that they index, from the axis `first` on."""
        target = Mark(Span.LATEST)
        for axis, coordinate in enumerate(self.coordinates, start=first):
            own = coordinate.mark.shifted(axis)
            target = Mark(Span.LATEST, target.batch or own.batch, target.token or own.token)
        if bool(target.batch) != bool(self.whole.batch) or bool(target.token) != bool(self.whole.token):
            raise unsafe("moves values from one token to another")
        return target


@dataclass(frozen=True)
class Sorted:
    """One number for each listed token, which depends on that token alone and never falls along the list."""


@dataclass(frozen=True)
class Zeros:
    """As `index < 0` is, in an exporter's spelling of floor division."""


@dataclass(frozen=True)
class Part:
    """The positions of one run of a list."""

    listing: Listing


def meaning_of(visit: Visit, result: Affected, output: int) -> Any:
    """Of one output of a node that treats each token alone. None if it has none."""
    meanings = [visit.at(position).meaning for position in range(len(visit.node.inputs))]
    if any(isinstance(meaning, Pointers) for meaning in meanings):
        return _of_pointers(visit, meanings, result, output)
    if isinstance(meanings[0], Sorted) and visit.positions == [0] and _never_falls(visit):
        return meanings[0]
    if Zeros() in meanings and _keeps_zeros(visit):
        return Zeros()
    return None


def _never_falls(visit: Visit) -> bool:
    if visit.node.op in ("Mul", "Div"):
        return (visit.scalar(1) or 0) > 0
    return visit.node.op in RESHAPES | {"Clip", "Floor"}


def _keeps_zeros(visit: Visit) -> bool:
    if visit.node.op == "Equal":
        return bool(visit.scalar(1))
    return visit.node.op in CASTS | {"Identity", "And"}


def _of_pointers(visit: Visit, meanings: list[Any], result: Affected, output: int) -> Any:
    op = visit.node.op
    first = meanings[0]
    if op == "Less" and visit.scalar(1) == 0:
        return Zeros()
    if visit.facts[visit.node.output].dtype not in INTEGERS or len(result.marks) != 1:
        return None
    if op in ("Add", "Sub", "Mul", "Div"):
        return _computed(visit, meanings)
    if op == "Concat":
        return _joined(visit, meanings)
    if not isinstance(first, Pointers) or visit.positions != [0]:
        return None
    if first.along is None:
        return first if op in MOVES else None
    return _of_several(visit, first, output)


def _of_several(visit: Visit, pointers: Pointers, output: int) -> Pointers | None:
    """The two axes are the list and the coordinates."""
    node = visit.node
    count = len(pointers.coordinates)
    if node.op in CASTS | {"Identity"}:
        return pointers
    if node.op == "Transpose" and node.get("perm", [1, 0]) == [1, 0]:
        return replace(pointers, along=0 if pointers.along else 1)
    chosen = _chosen_coordinate(visit, count, output)
    if chosen is None:
        return None
    return Pointers((pointers.coordinates[chosen],), pointers.whole)


def _chosen_coordinate(visit: Visit, count: int, output: int) -> int | None:
    node = visit.node
    if node.op == "Split" and len(node.outputs) == count:
        return output
    if node.op == "Gather" and visit.scalar(1) is not None:
        return int(visit.scalar(1) or 0)
    if node.op == "Slice" and 1 in visit.result and visit.scalar(1) is not None:
        return int(visit.scalar(1) or 0)
    return None


def _joined(visit: Visit, meanings: list[Any]) -> Pointers | None:
    if len(visit.result) != 2 or len(meanings) not in visit.result:
        return None
    if not all(isinstance(each, Pointers) and each.along is None for each in meanings):
        return None
    coordinates = tuple(each.coordinates[0] for each in meanings)
    return Pointers(coordinates, meanings[0].whole, visit.node.get("axis") % 2)


def _computed(visit: Visit, meanings: list[Any]) -> Pointers | None:
    """index * k + slot leads into [tokens * k], and index // k back out of it."""
    op = visit.node.op
    own = 0 if isinstance(meanings[0], Pointers) else 1
    pointers: Pointers = meanings[own]
    other = meanings[1 - own]
    if pointers.along is not None or (own and op in ("Sub", "Div")):
        return None
    if op in ("Add", "Sub") and other == Zeros():
        return pointers
    coordinate = _changed(op, pointers.coordinates[0], other, visit.scalar(1 - own))
    return replace(pointers, coordinates=(coordinate,)) if coordinate else None


def _changed(op: str, coordinate: Coordinate, other: Any, number: float | None) -> Coordinate | None:
    if op == "Add" and isinstance(other, Pointers) and other.along is None:
        return _sum(coordinate, other.coordinates[0]) or _sum(other.coordinates[0], coordinate)
    if number is None or number < 1:
        return None
    factor = int(number)
    if op == "Mul":
        mark = coordinate.mark.moved(lambda place: replace(place, stride=place.stride * factor))
        return Coordinate(coordinate.extent * factor, mark, coordinate.room * factor)
    if op == "Div":
        mark = coordinate.mark.moved(lambda place: Place(0, _divided(place.stride, factor), place.size))
        return Coordinate(_divided(coordinate.extent, factor), mark)
    return None


def _sum(base: Coordinate, offset: Coordinate) -> Coordinate | None:
    fits = not offset.mark.axes and at_least(base.room, offset.extent)
    return replace(base, room=1) if fits else None


def _divided(size: Size, divisor: int) -> Size:
    result = quotient(size, divisor)
    if result is None:
        raise unsafe("computes with the positions of routed tokens")
    return result
