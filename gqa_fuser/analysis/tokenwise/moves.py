"""Taint rules for operators that copy elements: reshapes, slices, joins, gathers and scatters.

Along the tokens, an index must come from a MoE router, or *pick* one token of each row, as a reranker or an embedder
does. A picked token may become an output, but must never flow back to the other tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.signature import NEW
from gqa_fuser.analysis.size import at_least, product, quotient, symbol, symbols
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import moe
from gqa_fuser.analysis.tokenwise.marks import Mark, Marks, Place, Span, TokenList, reshaped, unsafe
from gqa_fuser.analysis.tokenwise.moe import Part, Pointers, Sorted
from gqa_fuser.analysis.tokenwise.rules import Affected, Visit, marked, require_off, rule

PICKED = Mark(Span.PICKED)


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
    """The new shape with its one unknown size filled in, if that follows from the number of elements."""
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
    """Tile repeats whole axes, so each index still belongs to the same row and token."""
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
    """The marks after a slice that keeps the last tokens. Any other drop of the first new tokens would shift them."""
    dims = visit.dims(0)
    size = visit.result[axis]
    if size is None and all(mark.span is Span.LATEST and mark.fills(axis, dims) for mark in marks):
        # An input says how many tokens are kept. As with a router's list, nothing else may then vary along the axis.
        kept = TokenList(visit.node, symbol("kept_tokens"))
        return frozenset(replace(mark, token=Place(axis, 1, kept.length), token_list=kept) for mark in marks)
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
    if any(mark.token_list and axis in mark.axes for mark in marks):
        return moe.rejoined(visit, axis)
    require_off(marks, [axis])
    return marked(marks)


def _appended(visit: Visit, axis: int) -> Affected:
    """The rule for concat(past, new), whose slots are the columns of the mask."""
    new = visit.facts.signature.new
    if len(visit.node.inputs) != 2 or visit.dims(1)[axis] != new:
        raise unsafe("joins a cache with something other than the new tokens")
    past_fits = all(mark.span is Span.PAST and mark.fills(axis, visit.dims(0)) for mark in visit.marks(0))
    new_fits = all(mark.span is Span.LATEST and mark.token in (None, Place(axis, 1, new)) for mark in visit.marks(1))
    if not past_fits or not new_fits:
        raise unsafe("joins a cache with something other than the new tokens")
    slots = Place(axis, 1, visit.result[axis])
    return marked(Mark(Span.LATEST, mark.batch, slots) for mark in visit.marks(1) or visit.marks(0))


def picked(visit: Visit, axes: Sequence[int], taken: Shape) -> Affected:
    """The rule for picking one token of each row from these axes. `taken` is the shape that replaces them."""
    signature = visit.facts.signature
    is_one_for_each_row = None not in taken and product(taken) in (1, signature.batch)
    has_slots = all(mark.span is Span.LATEST and mark.token and mark.token.axis in axes for mark in visit.marks(0))
    if visit.positions != [0] or not is_one_for_each_row or not has_slots:
        raise unsafe("moves values from one token to another")
    return marked([PICKED])


def after_pick(visit: Visit) -> Affected:
    """The rule for any node that reads a picked token."""
    widest = max(
        _token_axes(visit, visit.dims(position)) for position in visit.positions if PICKED in visit.marks(position)
    )
    only_picks = all(visit.marks(position) == {PICKED} for position in visit.positions)
    if not only_picks or None in visit.result or _token_axes(visit, visit.result) > widest:
        raise unsafe("brings one slot's values to other tokens")
    return marked([PICKED])


def _token_axes(visit: Visit, dims: Shape) -> int:
    """How many of the axes may be the tokens."""
    new = visit.facts.signature.new
    return sum(dim is None or NEW in symbols(dim) or (dim == new and new != 1) for dim in dims)


def _is_along(visit: Visit, axes: range) -> bool:
    return any(mark.axes.intersection(axes) for mark in visit.marks(0))


@rule("Gather", microsoft="GatherBlockQuantized")
def _gather(visit: Visit) -> Affected:
    axis = visit.node.get("gather_axis", visit.node.get("axis", 0)) % len(visit.dims(0))
    if isinstance(visit.at(1).meaning, Part):
        return moe.part_of(visit, axis)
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
    """The rule for a gather that replaces these `axes` of its data by the first `rank` axes of its indices."""
    of_indices = {mark.shifted(axes.start) for mark in visit.marks(1)}
    if not _is_along(visit, axes):
        return marked(of_indices | {mark.shifted(rank - len(axes), start=axes.stop) for mark in visit.marks(0)})
    if not visit.marks(1):
        return picked(visit, axes, visit.dims(1)[:rank])
    if visit.marks(0) != {_pointed_at(visit, axes)}:
        raise unsafe("moves values from one token to another")
    return marked(of_indices)


def _pointed_at(visit: Visit, axes: range) -> Mark:
    """The mark that the indexed tensor must have, for each of a router's indices to find its own token in `axes`."""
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
        return moe.histogram(visit)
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
    """The rule for a scatter that returns each routed token's values to that token's own place."""
    target = _pointed_at(visit, axes)
    if len(visit.marks(1) | visit.marks(2)) != 1:
        raise unsafe("moves values from one token to another")
    dims = list(visit.result)
    for axis, coordinate in zip(axes, visit.at(1).meaning.coordinates, strict=True):
        if dims[axis] is None:
            dims[axis] = coordinate.extent
    return Affected(visit.marks(0) | {target}, tuple(dims))
