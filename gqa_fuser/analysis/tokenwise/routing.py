"""Mixtures of experts that list the tokens of each expert, by NonZero or by sorting.

Where a token stands in such a list depends on the padding. That is harmless while each entry is treated alone and then
goes back to its own token, and while the list's length serves only as a shape.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import symbol
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.analysis.tokenwise.indices import Coordinate, Part, Pointers, Sorted
from gqa_fuser.analysis.tokenwise.marks import Listing, Mark, Place, Span, listed, unsafe
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit, marked, require_off, rule
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import LOOKUPS, RESHAPES, SCATTERS

COUNTED = Mark(Span.COUNTED)
_USES_COUNT = "computes with the number of tokens that an expert gets"
_LISTED_TOKENS = "listed_tokens"  # the symbol for a list's length. A mark's listing tells the lists apart


@dataclass(frozen=True)
class _Runs:
    """For some runs of equal numbers in a sorted list: their lengths or, if `summed`, where they end."""

    listing: Listing
    runs: tuple[int, ...]
    summed: bool = False


@rule("NonZero")
def _non_zero(visit: Visit) -> Affected:
    listing = Listing(visit.node, symbol(_LISTED_TOKENS))
    along = 0 if len(visit.dims(0)) > 1 else None
    return Affected(frozenset([listed(listing, 1)]), meaning=_pointers(visit, along))


def _pointers(visit: Visit, along: int | None) -> Pointers:
    """To every axis of the first input."""
    mark, *others = visit.marks(0)
    if others or mark.span is not Span.LATEST or None in visit.dims(0):
        raise unsafe("lists tokens whose places are not known")
    coordinates = []
    for axis, extent in enumerate(visit.dims(0)):
        own = Mark(Span.LATEST, _if_on(mark.batch, axis), _if_on(mark.token, axis))
        coordinates.append(Coordinate(extent, own))
    return Pointers(tuple(coordinates), mark, along)


def _if_on(place: Place | None, axis: int) -> Place | None:
    return replace(place, axis=0) if place and place.axis == axis else None


@rule("TopK")
def _top_k(visit: Visit) -> Affected | list[Affected]:
    """Along the tokens it may only sort them all: to keep the best few is to give an expert a capacity."""
    visit.only(0)
    dims = visit.dims(0)
    if len(dims) > 1 or visit.result != dims:
        require_off(visit.marks(0), [visit.axis(-1)])
        return marked(visit.marks(0))
    marks = frozenset([listed(Listing(visit.node, dims[0]), 0)])
    rises = visit.node.get("sorted", 1) and not visit.node.get("largest", 1)
    return [Affected(marks, meaning=Sorted() if rises else None), Affected(marks, meaning=_pointers(visit, None))]


def histogram(visit: Visit) -> Affected:
    """zeros[sorted] += 1 is the length of each run."""
    node = visit.node
    visit.only(1)
    (mark,) = visit.marks(1)
    (bins,) = visit.dims(0)
    counts = _filling(visit.facts, node.required(0)) == 0 and _filling(visit.facts, node.required(2)) == 1
    if not counts or node.get("reduction") != b"add" or not isinstance(bins, int) or not mark.listing:
        raise unsafe("moves values from one token to another")
    runs = _Runs(replace(mark.listing, parts=bins), tuple(range(bins)))
    return Affected(frozenset([COUNTED]), meaning=runs)


def _filling(facts: Facts, tensor: Tensor) -> float | None:
    """The value of all the tensor's elements."""
    while tensor.producer and tensor.producer.op in RESHAPES | {"Expand"}:
        tensor = tensor.producer.required(0)
    if tensor.producer and tensor.producer.op == "ConstantOfShape":
        return facts.filling(tensor.producer)
    if tensor.stored is None:
        return None
    values = set(facts.index.model.weights.array(tensor.stored).flat)
    return float(values.pop()) if len(values) == 1 else None


def require_no_place_in_list(visit: Visit) -> None:
    """Anything else that varies along a list would tell a token where it stands in it, as a capacity needs."""
    lengths = {mark.listing.length for each in visit.affected.values() for mark in each.marks if mark.listing}
    if not lengths:
        return
    node = visit.node
    operands = node.value_reads[1:] if node.op in LOOKUPS | SCATTERS else node.value_reads
    for tensor in operands:
        may_vary = any(dim is None or dim in lengths for dim in visit.facts[tensor].dims)
        if may_vary and tensor not in visit.affected and _filling(visit.facts, tensor) is None:
            raise unsafe("depends on where a token stands among the routed ones")


def after_count(visit: Visit) -> Affected | list[Affected]:
    """The rule for any node that reads a number of listed tokens, other than as a shape."""
    if any(visit.marks(position) != {COUNTED} for position in visit.positions):
        raise unsafe(_USES_COUNT)
    if visit.node.op == "Range":
        return _run(visit)
    runs = visit.at(0).meaning
    if isinstance(runs, _Runs):
        return [Affected(frozenset([COUNTED]), meaning=each) for each in _of_runs(visit, runs)]
    if visit.facts[visit.node.output].dtype in FLOATS:
        raise unsafe(_USES_COUNT)
    return marked([COUNTED])


def _of_runs(visit: Visit, runs: _Runs) -> list[_Runs]:
    node = visit.node
    visit.only(0)
    if node.op in RESHAPES:
        return [runs]
    if node.op == "CumSum" and not runs.summed and not node.get("exclusive") and not node.get("reverse"):
        return [replace(runs, summed=True)]
    if node.op == "Split" and len(node.outputs) == len(runs.runs):
        return [replace(runs, runs=(run,)) for run in runs.runs]
    if node.op == "Gather":
        return [replace(runs, runs=tuple(runs.runs[index] for index in visit.numbers(1) or ()))]
    raise unsafe(_USES_COUNT)


def _run(visit: Visit) -> Affected:
    """range(end of the run before, end of this run)"""
    end = visit.at(1).meaning
    if not isinstance(end, _Runs) or not end.summed or visit.scalar(2) != 1:
        raise unsafe(_USES_COUNT)
    (run,) = end.runs
    follows = visit.at(0).meaning == replace(end, runs=(run - 1,)) if run else visit.scalar(0) == 0
    if not follows:
        raise unsafe(_USES_COUNT)
    return Affected(frozenset([COUNTED]), meaning=Part(replace(end.listing, part=run)))


def part_of(visit: Visit, axis: int) -> Affected:
    """list[run]"""
    part: Listing = visit.at(1).meaning.listing
    if visit.marks(0) != {listed(Listing(part.node, part.length), axis)}:
        raise unsafe("moves values from one token to another")
    return marked([listed(part, axis)])


def rejoined(visit: Visit, axis: int) -> Affected:
    """All the runs of a list, in their order, are that list."""
    listing = next(mark.listing for position in visit.positions for mark in visit.marks(position) if mark.listing)
    wanted = [{listed(replace(listing, part=part), axis)} for part in range(listing.parts)]
    if [visit.marks(position) for position in range(len(visit.node.inputs))] != wanted:
        raise unsafe("works along the tokens or the batch")
    return marked([listed(Listing(listing.node, listing.length), axis)])
