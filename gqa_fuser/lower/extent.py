"""Which keys the kernel reads in one step: each row's, up to its last new token."""

from __future__ import annotations

import functools

from onnx import TensorProto

from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.ir.block import AttentionBlock, Write


class Extent:
    """Builds the tensors that say which keys one layer reads. Sizes are int64 tensors of shape [1]."""

    def __init__(self, inputs: StepInputs, block: AttentionBlock) -> None:
        self._inputs = inputs
        self._b = inputs.b
        self._block = block
        self._write = block.caches[0].write

    @functools.cached_property
    def keys(self) -> str:
        """The number of keys in the original's scores."""
        return self._inputs.size(self._block.keys) if self._write else self.total

    @functools.cached_property
    def total(self) -> str:
        """The number of keys that the kernel reads in the longest row."""
        inputs = self._inputs
        if self._write:
            return inputs.largest(self.totals_b, 0, TensorProto.INT64)
        side = self._block.caches[0]
        if side.past and self._block.cache_kind is StateKind.TRIMMED:
            return self._b.op("Add", inputs.axis(side.past.tensor, side.time_axis), self._new)
        return inputs.size(inputs.total)

    @functools.cached_property
    def totals_b(self) -> str:
        if self._write:
            return self._b.op("Add", self._firsts_b, self._new)
        return self.for_each_row(self.total)

    @functools.cached_property
    def slots_b1s1(self) -> str:
        """The slots of the new tokens. The first axis is 1 unless the rows can differ."""
        b = self._b
        first = self._firsts_b if self._write else b.op("Sub", self.total, self._new)
        return b.op("Add", b.op("Reshape", first, [-1, 1, 1, 1]), b.op("Reshape", self._inputs.counter_s, [-1, 1]))

    @functools.cached_property
    def slots_k(self) -> str:
        return self._b.op("Range", 0, self._b.along("Squeeze", self.keys, [0]), 1)

    def for_each_row(self, size: str) -> str:
        return self._b.op("Expand", size, self._inputs.size(self._inputs.signature.batch))

    @property
    def _new(self) -> str:
        return self._inputs.size(self._inputs.signature.new)

    @functools.cached_property
    def _firsts_b(self) -> str:
        """The slot of each row's first new token, as the keys are written."""
        assert self._write
        b = self._b
        write = self._write
        if not write.counters:
            return self.for_each_row(self._numbers(write))
        slots = self._component(write, write.slot)
        axes = [axis for axis in range(self._rank(write)) if axis != write.rows_axis]
        corner = b.op("Slice", slots, [0] * len(axes), [1] * len(axes), axes) if axes else slots
        return self.for_each_row(b.op("Reshape", corner, [-1]))

    def outside(self) -> list[str]:
        """Boolean tensors that are true for a row that is written before or past a static cache."""
        return [self._b.op("Less", self._firsts_b, 0), self._b.op("Greater", self.totals_b, self.keys)]

    def places(self) -> list[tuple[str, str]]:
        """The indices at which a static cache is written, each with those at which the kernel writes."""
        found = []
        for write in dict.fromkeys(side.write for side in self._block.caches if side.write):
            numbers = range(len(write.counters))
            pairs = [(self._component(write, number), self._expected(write, number)) for number in numbers]
            found += pairs or [(self._numbers(write), self._firsts_b)]
        return found

    def _numbers(self, write: Write) -> str:
        return self._b.cast(write.indices, TensorProto.INT64) if write.indices else self._b.argument([0])

    def _rank(self, write: Write) -> int:
        assert write.indices
        return len(self._inputs.facts[write.indices].dims) - write.has_component_axis

    def _component(self, write: Write, number: int) -> str:
        indices = self._numbers(write)
        return self._b.op("Gather", indices, number, axis=-1) if write.has_component_axis else indices

    def _expected(self, write: Write, number: int) -> str:
        """The values that one component of the indices has to hold, in a shape that broadcasts with it."""
        b = self._b
        axis = write.counters[number]
        counter = b.argument(0)
        if axis is not None:
            length = b.op("Gather", b.op("Shape", write.indices), axis)
            counter = self._along(write, b.op("Range", 0, length, 1), axis)
        if number != write.slot:
            return counter
        if write.rows_axis is None:  # then all rows have to start at one slot
            return b.op("Add", counter, b.op("Reshape", self._firsts_b, [-1, *[1] * self._rank(write)]))
        return b.op("Add", counter, self._along(write, self._firsts_b, write.rows_axis))

    def _along(self, write: Write, vector: str, axis: int) -> str:
        return self._b.op("Reshape", vector, [-1, *[1] * (self._rank(write) - axis - 1)])
