"""Operators that copy elements to places that do not depend on the tokens."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.size import at_least, product, quotient, symbol
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import routing
from gqa_fuser.analysis.tokenwise.marks import Listing, Mark, Marks, Place, Span, reshaped, unsafe
from gqa_fuser.analysis.tokenwise.picks import picked
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit, marked, require_off, rule


@rule("Reshape Flatten Squeeze Unsqueeze")
def _reshape(visit: Visit) -> Affected:
    visit.only(0)
    old = visit.dims(0)
    new = _completed(visit.result, old)
    # Leading and trailing axes that stay as they are need no known size.
    while None in old and old[-1:] == new[-1:] and not any(len(old) - 1 in mark.axes for mark in visit.marks(0)):
        old = old[:-1]
        new = new[:-1]
    return Affected(frozenset(reshaped(mark, old, new) for mark in visit.marks(0)), _completed(visit.result, old))


def _completed(new: Shape, old: Shape) -> Shape:
    """With its one unknown size, if that follows from the number of elements."""
    if new.count(None) != 1 or None in old or 0 in new:
        return new
    missing = quotient(product(old), product(dim for dim in new if dim is not None))
    return tuple(missing if dim is None else dim for dim in new)


@rule("Transpose")
def _transpose(visit: Visit) -> Affected:
    order = visit.node.get("perm") or list(reversed(range(len(visit.dims(0)))))
    return marked(mark.on_axes(order.index) for mark in visit.marks(0))


@rule("Tile")
def _tile(visit: Visit) -> Affected:
    """Copies of a whole axis leave each index with its entry."""
    visit.only(0)
    return marked(visit.marks(0))


@rule("Split")
def _split(visit: Visit) -> Affected:
    visit.only(0)
    require_off(visit.marks(0), [visit.axis(0)])
    return marked(visit.marks(0))


@rule("Pad")
def _pad(visit: Visit) -> Affected:
    visit.only(0)
    rank = len(visit.dims(0))
    pads = visit.numbers(1, "pads") or []
    axes = visit.numbers(3) or range(rank)
    require_off(visit.marks(0), [axes[position % len(axes)] % rank for position, pad in enumerate(pads) if pad])
    return marked(visit.marks(0))


@rule("Slice")
def _slice(visit: Visit) -> Affected:
    visit.only(0)
    dims = visit.dims(0)
    ranges = visit.facts.slices(visit.node)
    if not ranges:
        raise unsafe("has bounds that cannot be derived")
    marks = visit.marks(0)
    for stated, start, end, step in ranges:
        axis = stated % len(dims)
        if not any(axis in mark.axes for mark in marks):
            continue
        to_the_end = step == 1 and end is not None and (at_least(end, ENDLESS) or end == dims[axis])
        if to_the_end and start == 0:
            continue
        if visit.result[axis] == 1 or not to_the_end:
            return picked(visit, [axis], visit.result[axis : axis + 1])
        marks = _latest(visit, marks, axis, from_the_end=isinstance(start, int) and start < 0)
    return marked(marks)


def _latest(visit: Visit, marks: Marks, axis: int, from_the_end: bool) -> Marks:
    """The last few tokens, or what a cache keeps. To drop the first few of the new tokens is to shift them."""
    dims = visit.dims(0)
    size = visit.result[axis]
    if size is None and all(mark.span is Span.LATEST and mark.fills(axis, dims) for mark in marks):
        # The caller says how many. As with a router's list, nothing else may then vary along the axis.
        kept = Listing(visit.node, symbol("kept_tokens"))
        return frozenset(replace(mark, token=Place(axis, 1, kept.length), listing=kept) for mark in marks)
    signature = visit.facts.signature
    is_cached = dims[axis] != signature.new
    drops_the_front = size == signature.new - signature.front
    if (
        size is None
        or not (from_the_end or is_cached or drops_the_front)
        or not all(mark.fills(axis, dims) for mark in marks)
    ):
        raise unsafe("shifts the tokens")
    return frozenset(replace(mark, token=Place(axis, 1, size)) for mark in marks)


@rule("Concat")
def _concat(visit: Visit) -> Affected:
    axis = visit.node.get("axis", 0) % len(visit.result)
    marks = frozenset(mark for position in visit.positions for mark in visit.marks(position))
    filled = [position for position in range(len(visit.node.inputs)) if 0 not in visit.dims(position)]
    if len(filled) == 1:
        return marked(visit.marks(filled[0]))
    if any(mark.span is Span.PAST and axis in mark.axes for mark in marks):
        return _appended(visit, axis)
    if any(mark.listing and axis in mark.axes for mark in marks):
        return routing.rejoined(visit, axis)
    require_off(marks, [axis])
    return marked(marks)


def _appended(visit: Visit, axis: int) -> Affected:
    """concat(past, new) has the slots of the mask."""
    new = visit.facts.signature.new
    if len(visit.node.inputs) != 2 or visit.dims(1)[axis] != new:
        raise unsafe("joins a cache with something other than the new tokens")
    past_fits = all(mark.span is Span.PAST and mark.fills(axis, visit.dims(0)) for mark in visit.marks(0))
    new_fits = all(mark.span is Span.LATEST and mark.token in (None, Place(axis, 1, new)) for mark in visit.marks(1))
    if not past_fits or not new_fits:
        raise unsafe("joins a cache with something other than the new tokens")
    slots = Place(axis, 1, visit.result[axis])
    return marked(Mark(Span.LATEST, mark.batch, slots) for mark in visit.marks(1) or visit.marks(0))
