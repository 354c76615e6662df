"""Operators that read or write by index. Along the tokens, an index must be a router's, or pick one slot."""

from __future__ import annotations

from gqa_fuser.analysis.tokenwise import routing
from gqa_fuser.analysis.tokenwise.indices import Part, Pointers, Sorted
from gqa_fuser.analysis.tokenwise.marks import Mark, unsafe
from gqa_fuser.analysis.tokenwise.picks import picked
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit, marked, require_off, rule


def _is_along(visit: Visit, axes: range) -> bool:
    return any(mark.axes.intersection(axes) for mark in visit.marks(0))


@rule("Gather", microsoft="GatherBlockQuantized")
def _gather(visit: Visit) -> Affected:
    axis = visit.node.get("gather_axis", visit.node.get("axis", 0)) % len(visit.dims(0))
    if isinstance(visit.at(1).meaning, Part):
        return routing.part_of(visit, axis)
    return _looked_up(visit, range(axis, axis + 1), len(visit.dims(1)))


@rule("GatherND")
def _gather_nd(visit: Visit) -> Affected:
    *outer, depth = visit.dims(1)
    shared = visit.node.get("batch_dims", 0)
    require_off(visit.marks(1), [len(outer)])
    axes = range(shared, shared + depth)
    if not shared:
        return _looked_up(visit, axes, len(outer))
    if _is_along(visit, axes):
        return picked(visit, axes, tuple(outer))
    moved = {mark.shifted(len(outer) - axes.stop, start=axes.stop) for mark in visit.marks(0)}
    return marked(visit.marks(1) | moved)


def _looked_up(visit: Visit, axes: range, rank: int) -> Affected:
    """The `axes` of the first input give way to the first `rank` of the indices."""
    of_indices = {mark.shifted(axes.start) for mark in visit.marks(1)}
    if not _is_along(visit, axes):
        return marked(of_indices | {mark.shifted(rank - len(axes), start=axes.stop) for mark in visit.marks(0)})
    if not visit.marks(1):
        return picked(visit, axes, visit.dims(1)[:rank])
    if visit.marks(0) != {_pointed_at(visit, axes)}:
        raise unsafe("moves values from one token to another")
    return marked(of_indices)


def _pointed_at(visit: Visit, axes: range) -> Mark:
    """The mark of a tensor in whose `axes` each of the indices finds the token that it belongs to."""
    pointers = visit.at(1).meaning
    if not isinstance(pointers, Pointers) or len(pointers.coordinates) != len(axes):
        raise unsafe("moves values from one token to another")
    if len(axes) > 1 and pointers.along != len(visit.dims(1)) - 1:
        raise unsafe("moves values from one token to another")
    return pointers.target(axes.start)


@rule("GatherElements")
def _gather_elements(visit: Visit) -> Affected:
    axis = visit.axis(0)
    axes = range(axis, axis + 1)
    if not _is_along(visit, axes):
        return marked(visit.marks(0) | visit.marks(1))
    if not visit.marks(1):
        return picked(visit, axes, visit.dims(1)[axis : axis + 1])
    if visit.marks(0) != {_pointed_at(visit, axes)}:
        raise unsafe("moves values from one token to another")
    return marked(visit.marks(1))


@rule("ScatterElements")
def _scatter_elements(visit: Visit) -> Affected:
    axis = visit.axis(0)
    written = visit.marks(1) | visit.marks(2)
    if not any(axis in mark.axes for mark in written):
        return marked(visit.marks(0) | written)
    if isinstance(visit.at(1).meaning, Sorted):
        return routing.histogram(visit)
    return _put_back(visit, range(axis, axis + 1))


@rule("ScatterND")
def _scatter_nd(visit: Visit) -> Affected:
    if visit.positions == [0]:
        return marked(visit.marks(0))
    *outer, depth = visit.dims(1)
    if not visit.marks(1) and all(min(mark.axes, default=len(outer)) >= len(outer) for mark in visit.marks(2)):
        return marked(visit.marks(0) | {mark.shifted(depth - len(outer)) for mark in visit.marks(2)})
    return _put_back(visit, range(depth))


def _put_back(visit: Visit, axes: range) -> Affected:
    """Each listed token's values go to that token's place."""
    target = _pointed_at(visit, axes)
    if len(visit.marks(1) | visit.marks(2)) != 1:
        raise unsafe("moves values from one token to another")
    dims = list(visit.result)
    for axis, coordinate in zip(axes, visit.at(1).meaning.coordinates, strict=True):
        if dims[axis] is None:
            dims[axis] = coordinate.extent
    return Affected(visit.marks(0) | {target}, tuple(dims))
