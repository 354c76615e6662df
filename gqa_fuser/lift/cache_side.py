"""The layout of a layer's keys, or of its values, from the element numbers that attention reads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Arrangement, CacheSide, Selection
from gqa_fuser.lift.cache_routes import Sources
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.selection import select, tokens_of
from gqa_fuser.probe.step import Step


@dataclass(frozen=True)
class Reading:
    """One side of the cache at one step, with the elements of all pasts and news numbered in one sequence."""

    step: Step
    starts: Mapping[Tensor, int]  # the number of each tensor's first element
    read_bgtd: Array  # what attention reads
    outputs: Mapping[Tensor, Array]  # what each output that may be a present holds

    @property
    def past(self) -> int:
        """Fewer than the step's, if the cache is cut short before it is read."""
        return int(self.read_bgtd.shape[2]) - self.step.new


@dataclass(frozen=True)
class Appended:
    new: Tensor
    indices_bgsd: list[Array]  # for each of the context's steps, flat indices in `new`
    cache: CacheSide


def read_side(context: Context, sources: Sources, readings: Sequence[Reading]) -> Appended:
    """read = concat(select(past), new) along the tokens. The present is the output that holds all that is read."""
    past = None
    standard = True
    if sources.past:
        past = _select_past(context, sources.past, readings)
        standard = _is_standard(context, past, readings[0])
    present = _find_present(past, readings)
    indices_bgsd = []
    for reading in readings:
        numbers_bgsd = reading.read_bgtd[:, :, reading.past :]
        indices_bgsd.append(indices_in(context, sources.new, reading, numbers_bgsd))
    side = CacheSide(past, present, standard, state=sources.state, time_axis=sources.time_axis if past else 2)
    return Appended(sources.new, indices_bgsd, side)


def _select_past(context: Context, past: Tensor, readings: Sequence[Reading]) -> Selection:
    indices_bpc = []
    for reading in readings:
        numbers_bgpd = reading.read_bgtd[:, :, : reading.past]
        indices_bpc.append(tokens_of(indices_in(context, past, reading, numbers_bgpd)))
    return select(context, past, indices_bpc)


def indices_in(context: Context, tensor: Tensor, reading: Reading, numbers: Array) -> Array:
    """Element numbers as flat indices in the tensor, to which they must all belong."""
    indices = numbers - reading.starts[tensor]
    size = math.prod(reading.step.shape(context.dims(tensor)))
    if indices.min() < 0 or indices.max() >= size:
        raise Refuse(Code.LAYOUT, "the new tokens do not follow the past ones")
    return indices


def _is_standard(context: Context, past: Selection, reading: Reading) -> bool:
    """Whether the past is [batch, KV heads, tokens, head size], and all of it is read."""
    _, heads, _, size = reading.read_bgtd.shape
    if past.arrangement != Arrangement(1, heads, size) or not past.is_whole:
        return False
    return context.dims(past.tensor) == (context.signature.batch, heads, context.past, size)


def _find_present(past: Selection | None, readings: Sequence[Reading]) -> Tensor | None:
    for output in readings[0].outputs:
        if all(_holds(reading.outputs[output], reading.read_bgtd, past) for reading in readings):
            return output
    return None


def _holds(output: Array, read_bgtd: Array, past: Selection | None) -> bool:
    """Whether an output holds all that is read, laid out like the past."""
    if past is None:
        return np.array_equal(output, read_bgtd)
    batch, _, tokens, _ = read_bgtd.shape
    if output.size != batch * tokens * past.arrangement.width:
        return False
    output_btc = past.arrangement.tokens(output, batch)
    return np.array_equal(output_btc[:, :, past.columns], tokens_of(read_bgtd))


def require_rebuildable(context: Context, present: Tensor, caches: Sequence[CacheSide]) -> None:
    """An output that is made from the cache must be rebuilt in full from the operator's presents."""
    sides = [cache for cache in caches if cache.present is present]
    parts = [side.past for side in sides if side.past]
    if not _cover_one_tensor(parts):
        raise Refuse(Code.CACHE_UPDATE, f"the output '{present.name}' is not the cache as attention reads it")
    past = parts[0].tensor

    grown = list(context.dims(past))
    if sides[0].write is None:
        grown[sides[0].time_axis] += context.signature.new
    if tuple(grown) != context.dims(present):
        raise Refuse(Code.CACHE_UPDATE, f"the output '{present.name}' has another shape than its past")


def _cover_one_tensor(parts: Sequence[Selection]) -> bool:
    """Whether the selections are of one tensor, and take each of its channels once."""
    if len({part.tensor for part in parts}) != 1:
        return False
    columns = sorted(column for part in parts for column in part.columns)
    return columns == list(range(parts[0].arrangement.width))
