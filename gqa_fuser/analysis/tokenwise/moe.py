"""Taint rules for mixture-of-experts (MoE) routing that lists each expert's tokens, by NonZero or by sorting.

Where a token stands in such a list depends on the padding. That is harmless as long as each entry is treated alone and
then goes back to its own token, and the list's length serves only as a shape. To prove that, the rules track the
*meaning* of the router's integer tensors through moves and arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size, at_least, quotient, symbol
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.analysis.tokenwise.marks import Mark, Place, Span, TokenList, listed, unsafe
from gqa_fuser.analysis.tokenwise.rules import Affected, Visit, marked, require_off, rule
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import CASTS, LOOKUPS, MOVES, RESHAPES, SCATTERS

COUNTED = Mark(Span.COUNTED)
_USES_COUNT = "computes with the number of tokens that an expert gets"
_LISTED_TOKENS = "listed_tokens"  # the symbol for the length of any list; a mark's `token_list` tells them apart


@dataclass(frozen=True)
class _Runs:
    """The meaning of a histogram of a sorted list: the lengths of some of its runs or, if `summed`, where they end."""

    token_list: TokenList
    runs: tuple[int, ...]
    summed: bool = False


@rule("NonZero")
def _non_zero(visit: Visit) -> Affected:
    token_list = TokenList(visit.node, symbol(_LISTED_TOKENS))
    along = 0 if len(visit.dims(0)) > 1 else None
    return Affected(frozenset([listed(token_list, 1)]), meaning=_pointers(visit, along))


def _pointers(visit: Visit, along: int | None) -> Pointers:
    """The meaning of indices into every axis of the node's first input."""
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
    """TopK along the tokens must sort them all. Keeping only the best few would give an expert a capacity."""
    visit.only(0)
    dims = visit.dims(0)
    if len(dims) > 1 or visit.result != dims:
        require_off(visit.marks(0), [visit.axis(-1)])
        return marked(visit.marks(0))
    marks = frozenset([listed(TokenList(visit.node, dims[0]), 0)])
    rises = visit.node.get("sorted", 1) and not visit.node.get("largest", 1)
    return [Affected(marks, meaning=Sorted() if rises else None), Affected(marks, meaning=_pointers(visit, None))]


def histogram(visit: Visit) -> Affected:
    """The rule for zeros[sorted] += 1, which gives the length of each run of equal numbers."""
    node = visit.node
    visit.only(1)
    (mark,) = visit.marks(1)
    (bins,) = visit.dims(0)
    counts = _filling(visit.facts, node.required(0)) == 0 and _filling(visit.facts, node.required(2)) == 1
    if not counts or node.get("reduction") != b"add" or not isinstance(bins, int) or not mark.token_list:
        raise unsafe("moves values from one token to another")
    runs = _Runs(replace(mark.token_list, parts=bins), tuple(range(bins)))
    return Affected(frozenset([COUNTED]), meaning=runs)


def _filling(facts: Facts, tensor: Tensor) -> float | None:
    """The value that all the tensor's elements have, or None."""
    while tensor.producer and tensor.producer.op in RESHAPES | {"Expand"}:
        tensor = tensor.producer.required(0)
    if tensor.producer and tensor.producer.op == "ConstantOfShape":
        return facts.filling(tensor.producer)
    if tensor.stored is None:
        return None
    values = set(facts.index.model.weights.array(tensor.stored).flat)
    return float(values.pop()) if len(values) == 1 else None


def require_no_place_in_list(visit: Visit) -> None:
    """Refuse any other operand that varies along a token list, since it would tell a token its place in the list."""
    lengths = {mark.token_list.length for each in visit.affected.values() for mark in each.marks if mark.token_list}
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
    """The rule for range(end of the previous run, end of this run), which gives the positions of one run."""
    end = visit.at(1).meaning
    if not isinstance(end, _Runs) or not end.summed or visit.scalar(2) != 1:
        raise unsafe(_USES_COUNT)
    (run,) = end.runs
    follows = visit.at(0).meaning == replace(end, runs=(run - 1,)) if run else visit.scalar(0) == 0
    if not follows:
        raise unsafe(_USES_COUNT)
    return Affected(frozenset([COUNTED]), meaning=Part(replace(end.token_list, part=run)))


def part_of(visit: Visit, axis: int) -> Affected:
    """The rule for a Gather that takes one run out of a token list."""
    part: TokenList = visit.at(1).meaning.token_list
    if visit.marks(0) != {listed(TokenList(part.node, part.length), axis)}:
        raise unsafe("moves values from one token to another")
    return marked([listed(part, axis)])


def rejoined(visit: Visit, axis: int) -> Affected:
    """The rule for a Concat of all the runs of a token list in their order, which gives that list back."""
    token_list = next(
        mark.token_list for position in visit.positions for mark in visit.marks(position) if mark.token_list
    )
    wanted = [{listed(replace(token_list, part=part), axis)} for part in range(token_list.parts)]
    if [visit.marks(position) for position in range(len(visit.node.inputs))] != wanted:
        raise unsafe("works along the tokens or the batch")
    return marked([listed(TokenList(token_list.node, token_list.length), axis)])


@dataclass(frozen=True)
class Coordinate:
    """An index into an axis of length `extent` that leads each list entry to its own token.

    `mark` says where the tokens lie on that axis, written as if it were axis 0.
    """

    extent: Size
    mark: Mark
    room: int = 1  # the index is a multiple of this, so adding less leads to the same token


@dataclass(frozen=True)
class Pointers:
    """The meaning of indices that lead back to each listed token. Several coordinates lie `along` an axis."""

    coordinates: tuple[Coordinate, ...]
    whole: Mark  # the mark of the tensor whose tokens were listed
    along: int | None = None

    def target(self, first: int) -> Mark:
        """The mark of a tensor that these coordinates index, from the axis `first` on."""
        target = Mark(Span.LATEST)
        for axis, coordinate in enumerate(self.coordinates, start=first):
            own = coordinate.mark.shifted(axis)
            target = Mark(Span.LATEST, target.batch or own.batch, target.token or own.token)
        if bool(target.batch) != bool(self.whole.batch) or bool(target.token) != bool(self.whole.token):
            raise unsafe("moves values from one token to another")
        return target


@dataclass(frozen=True)
class Sorted:
    """The meaning of one number for each listed token, which depends on that token alone and never decreases."""


@dataclass(frozen=True)
class Zeros:
    """The meaning of a tensor that is all zeros, as `index < 0` is in an exporter's spelling of floor division."""


@dataclass(frozen=True)
class Part:
    """The meaning of the positions of one run of a token list."""

    token_list: TokenList


def meaning_of(visit: Visit, result: Affected, output: int) -> Any:
    """What the integers in one output of a tokenwise node stand for. None if that is not known."""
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
    """The meaning of a node's output, when its input has one axis for the list and one for the coordinates."""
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
    """Follow arithmetic on indices: index * k + slot leads into [tokens * k], and index // k leads back out."""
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
