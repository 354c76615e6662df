"""A cache of fixed length, into which a scatter writes the new tokens.

The scatter's indices stay in the model, where a guard checks that they are consecutive slots. So all that has to be
found here is which of their axes counts what.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.scatter import scatter_indices
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Arrangement, CacheSide, Selection, Write
from gqa_fuser.lift.cache_routes import Sources
from gqa_fuser.lift.cache_side import Appended, Reading, indices_in
from gqa_fuser.lift.context import Context
from gqa_fuser.probe.step import SPARE_SLOTS, Step

_RANK = 4
_TIME_AXIS = 2
_KEEP_AXES = RESHAPES | {"Transpose", "Expand", "Tile", "Mul", "Div"}


class StaticSide:
    """The keys or the values. Such a cache is large, so only its first slots are numbered."""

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
        """What holds of the first slots holds of all, if no node splits that axis or picks from it."""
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
        """read = the past, with the new tokens in the slots that follow the step's past."""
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
