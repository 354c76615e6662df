"""Find the memory layout of a growing or a static cache, from the element numbers that reach attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES, scatter_indices
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Arrangement, CacheSide, Selection, Write
from gqa_fuser.lift.cache_sources import Sources
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.selection import select, tokens_of
from gqa_fuser.probe.step import SPARE_SLOTS, Step

_RANK = 4
_TIME_AXIS = 2
_KEEP_AXES = RESHAPES | {"Transpose", "Expand", "Tile", "Mul", "Div"}


@dataclass(frozen=True)
class Reading:
    """What a probe saw of the keys, or of the values, at one step.

    The elements of all past and new tensors are numbered in one sequence.
    """

    step: Step
    starts: Mapping[Tensor, int]  # the number of each tensor's first element
    read_bgtd: Array  # what attention reads
    outputs: Mapping[Tensor, Array]  # what each output that may be a present holds

    @property
    def past(self) -> int:
        """How many past tokens attention reads. A cache that is trimmed first has fewer than the step."""
        return int(self.read_bgtd.shape[2]) - self.step.new


@dataclass(frozen=True)
class Appended:
    """The keys or the values of a layer: its cache, and which elements of `new` are added to it."""

    new: Tensor
    indices_bgsd: list[Array]  # for each of the context's steps, flat indices in `new`
    cache: CacheSide


def read_side(context: Context, sources: Sources, readings: Sequence[Reading]) -> Appended:
    """Recognise read = concat(select(past), new) along the tokens. The present is the output that holds all of it."""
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
    """Convert element numbers to flat indices in the tensor. Refuses if any belongs to another tensor."""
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


class StaticSide:
    """The keys or the values of a static cache: a buffer of fixed length, into which a scatter writes new tokens.

    The scatter's indices stay in the model, where a guard checks that they are consecutive slots. So this only has to
    find which of their axes counts what. Such a cache is large, so only its first slots are numbered.
    """

    def __init__(self, context: Context, sources: Sources) -> None:
        assert sources.state and sources.update
        self._context = context
        self._sources = sources
        self._state = sources.state
        self._scatter = sources.update
        self._dims = context.dims(self._state.input)
        if len(self._dims) != _RANK or self._state.time_axis != _TIME_AXIS or self._dims[0] != context.signature.batch:
            raise self._refuse("is not [batch, heads, slots, size]")
        if self._scatter.get("reduction", b"none") != b"none":
            raise self._refuse("is combined with the new tokens, and not overwritten by them")
        indices = scatter_indices(self._scatter)
        if indices and context.facts.is_data(indices):
            raise self._refuse("is written at slots that depend on the tokens")
        self._probe = context.guarded_probe([indices]) if indices else None
        self.write = self._read_write()

    def _refuse(self, what: str) -> Refuse:
        return Refuse(Code.CACHE_UPDATE, f"the static cache '{self._state.input.name}' {what}")

    def indices(self, step: Step) -> Array:
        assert self._probe
        return self._probe.run(step)[0]

    def _read_write(self) -> Write:
        write = Write(scatter_indices(self._scatter))
        if write.indices is None or self._scatter.op == "TensorScatter":
            return write
        write = replace(write, has_component_axis=self._scatter.op == "ScatterND")
        found = {self._counted(write, step) for step in self._context.steps}
        if len(found) > 1:
            raise self._refuse("is written in another way at each size")
        return found.pop()

    def _counted(self, write: Write, step: Step) -> Write:
        assert write.indices
        indices = self.indices(step)
        components = np.moveaxis(indices, -1, 0) if write.has_component_axis else indices[None]
        starts = [int(component.flat[0]) for component in components]
        if sorted(starts) != [0] * (len(starts) - 1) + [step.past]:
            raise self._refuse("is not written from the first free slot on")
        counters = tuple(self._counting_axis(each - start) for each, start in zip(components, starts, strict=True))
        batch = self._context.signature.batch
        dims = self._context.dims(write.indices)
        rows_axis = dims.index(batch) if batch in dims and not isinstance(batch, int) else None
        return replace(write, counters=counters, slot=starts.index(step.past), rows_axis=rows_axis)

    def _counting_axis(self, component: Array) -> int | None:
        if not component.any():
            return None
        for axis, length in enumerate(component.shape):
            if (np.moveaxis(component, axis, -1) == np.arange(length)).all():
                return axis
        raise self._refuse("is written at indices that do not count along an axis")

    def require_slots_alike(self, nodes: Sequence[Node]) -> None:
        """Refuse if a node splits the slot axis or picks from it. Otherwise the first slots stand for all."""
        context = self._context
        capacity = self._dims[_TIME_AXIS]
        holding = {self._state.input}
        for node in nodes:
            if holding.isdisjoint(node.value_reads):
                continue
            holding.add(node.output)
            picks_heads = node.op == "Gather" and context.dims(node.required(0))[node.get("axis", 0)] != capacity
            keeps_axes = node.op in _KEEP_AXES or node is self._scatter or picks_heads
            if not keeps_axes or capacity not in context.dims(node.output):
                raise self._refuse(f"has its slots rearranged by '{node.label}'")

    @staticmethod
    def numbered_slots(step: Step) -> slice:
        return slice(step.total + SPARE_SLOTS)

    def numbered(self, step: Step, first: int) -> Array:
        past = np.zeros(step.shape(self._dims), np.float32)
        part = past[:, :, self.numbered_slots(step)]
        part[:] = np.arange(first, first + part.size).reshape(part.shape)
        return past

    def read(self, readings: Sequence[Reading]) -> Appended:
        """Check that attention reads the past with the new tokens written into its first free slots."""
        indices_bgsd = [self._new_indices(reading) for reading in readings]
        _, heads, _, size = self._dims
        past = Selection(self._state.input, Arrangement(1, heads, size), tuple(range(heads * size)))
        side = CacheSide(past, self._state.output, standard=True, state=self._state, write=self.write)
        return Appended(self._sources.new, indices_bgsd, side)

    def _new_indices(self, reading: Reading) -> Array:
        step = reading.step
        slots = self.numbered_slots(step)
        expected_bgtd = self.numbered(step, reading.starts[self._state.input])[:, :, slots]
        numbers_bgsd = reading.read_bgtd[:, :, step.past : step.total]
        if expected_bgtd.shape != reading.read_bgtd.shape:
            raise self._refuse("is not read as [batch, heads, slots, size]")
        expected_bgtd[:, :, step.past : step.total] = numbers_bgsd
        if not np.array_equal(expected_bgtd, reading.read_bgtd):
            raise self._refuse("is not read as it is, with the new tokens in it")
        present = reading.outputs.get(self._state.output) if self._state.output else None
        if present is None or present.ndim != _RANK or not np.array_equal(present[:, :, slots], expected_bgtd):
            raise self._refuse("does not come back as attention reads it")
        return indices_in(self._context, self._sources.new, reading, numbers_bgsd)
