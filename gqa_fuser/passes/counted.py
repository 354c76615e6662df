"""`Inputs` for a mask whose rows may end in spare room: that of genai's Engine, or one of fixed width.

A row's new tokens are then its last ones, wherever those are. In a first prompt they are its first columns.
"""

from __future__ import annotations

import functools

from onnx import TensorProto

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.size import Size
from gqa_fuser.facts.tensor_info import INTEGERS
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Scope
from gqa_fuser.passes.base import CannotCapture
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.probe.step import Positions
from gqa_fuser.report import Form

_INT32 = TensorProto.INT32


def inputs_for(form: Form | None, b: Builder, facts: Facts, scope: Scope, past: Size, from_mask: bool) -> Inputs:
    if form and form.graph_capture:
        return CapturedInputs(b, facts, scope, past, from_mask)
    return (CountedInputs if form and form.counted else Inputs)(b, facts, scope, past, from_mask)


class CountedInputs(Inputs):
    @functools.cached_property
    def ends_b1(self) -> str:
        """The columns of each row that are in use."""
        b = self.b
        numbers_t = b.op("Range", 1, b.op("Add", b.along("Squeeze", self.width, [0]), 1), 1)
        ends_b1 = b.along("ReduceMax", b.op("Mul", self.ones_bt, numbers_t), [1], keepdims=1)
        new = self.size(self.signature.new)
        return b.op("Where", b.op("Less", ends_b1, new), new, ends_b1)

    @property
    def _slots_bs(self) -> str:
        return self.b.op("Add", self.b.op("Sub", self.ends_b1, self.size(self.signature.new)), self.counter_s)

    def newest(self, x_bt: str) -> str:
        return self.b.op("GatherElements", x_bt, self._slots_bs, axis=1)

    @property
    def reach(self) -> str:
        return self.b.along("ReduceMax", self.ends_b1, [0], keepdims=0)

    @property
    def last_token_b1(self) -> str:
        last_b1 = self.b.along("ReduceMax", self.b.op("Mul", self.valid_bs, self.counter_s), [1], keepdims=1)
        return self.b.op("Add", self.row_starts_b1, last_b1)

    def positions_bs(self, kind: Positions, padded: bool) -> str:
        """An input's are taken as they are, so that what is made of them does not depend on the mask."""
        if kind == "input":
            return super().positions_bs(kind, padded=False)
        return self._slots_bs if kind == "slots" else super().positions_bs(kind, padded)


class CapturedInputs(Inputs):
    """In int32, which WebGPU computes on the device, and with no size read off a tensor."""

    @functools.cached_property
    def counts_b(self) -> str:
        return self.row_sums(self.b.cast(self.signature.mask, _INT32))

    @property
    def reach(self) -> str:
        return self.b.along("ReduceMax", self.counts_b, [0], keepdims=1)

    def last_b(self, lengths_b: str) -> str:
        return self.b.op("Sub", lengths_b, self._number(1))

    def as_int32(self, numbers: str) -> str:
        return numbers

    @property
    def last_token_b1(self) -> str:
        b = self.b
        ends_b1 = b.op("CumSum", self._new_b1, 0)
        return b.op("Sub", b.op("Sub", ends_b1, self._excess(self._new_b1, self._counts_b1)), self._number(1))

    def positions_bs(self, kind: Positions, padded: bool) -> str:
        b = self.b
        given = self.signature.positions
        if kind == "input" and given and self.facts[given].dims == (self.signature.batch, self.signature.new):
            return b.convert(given, self.facts[given].dtype, TensorProto.INT64)
        if kind == "input":
            raise CannotCapture("the positions do not have a row for each sequence")
        counter_bs = b.op("Sub", b.op("CumSum", self._ones_bs, 1), self._ones_bs)
        return b.cast(b.op("Add", self._excess(self._counts_b1, self._new_b1), counter_bs), TensorProto.INT64)

    def _number(self, value: int) -> str:
        return self.b.number(value, _INT32)

    def _excess(self, first: str, second: str) -> str:
        more = self.b.op("Sub", first, second)
        return self.b.op("Where", self.b.op("Less", first, second), self._number(0), more)

    @property
    def _counts_b1(self) -> str:
        return self.b.along("Unsqueeze", self.counts_b, [1])

    @property
    def _new_b1(self) -> str:
        return self.b.along("ReduceSum", self._ones_bs, [1], keepdims=1)

    @functools.cached_property
    def _ones_bs(self) -> str:
        """A 1 for each new token."""
        signature = self.signature
        for tensor in filter(None, (signature.positions, signature.tokens)):
            if self.facts[tensor].dtype in INTEGERS and self.facts[tensor].dims == (signature.batch, signature.new):
                numbers_bs = self.b.cast(tensor, _INT32)
                return self.b.op("Add", self.b.op("Mul", numbers_bs, self._number(0)), self._number(1))
        raise CannotCapture("the new tokens have to be counted, and the model takes neither their ids nor positions")
