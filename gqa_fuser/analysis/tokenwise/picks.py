"""One slot of each row, as a reranker or an embedder takes it. It may become an output, but never go back to tokens."""

from __future__ import annotations

from collections.abc import Sequence

from gqa_fuser.analysis.signature import NEW
from gqa_fuser.analysis.size import product, symbols
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise.marks import Mark, Span, unsafe
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit, marked

PICKED = Mark(Span.PICKED)


def picked(visit: Visit, axes: Sequence[int], taken: Shape) -> Affected:
    """A lookup in these axes of the first input, of which `taken` is what becomes in the result."""
    signature = visit.facts.signature
    is_one_for_each_row = None not in taken and product(taken) in (1, signature.batch)
    has_slots = all(mark.span is Span.LATEST and mark.token and mark.token.axis in axes for mark in visit.marks(0))
    if visit.positions != [0] or not is_one_for_each_row or not has_slots:
        raise unsafe("moves values from one token to another")
    return marked([PICKED])


def after_pick(visit: Visit) -> Affected:
    """The rule for any node that reads a picked slot."""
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
