"""Write the nodes of guards: they count how often one step's inputs break a restriction."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.emit.mask_conventions import SpareRoomInputs, StepInputs
from gqa_fuser.graph.assertion import after_assertions
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.runtime.gqa import Gqa

PROMPT_POSITIONS_MESSAGE = (
    "in a first prompt, each row's positions must count on from the batch's very first, which is all that the "
    "input's nodes read on the CPU"
)


@dataclass(frozen=True)
class ViolationCounts:
    """Writes counts of violations. A count is an int64 tensor with one element: 0 if all is well, else positive."""

    inputs: StepInputs

    def non_binary_entries(self) -> str:
        b = self.inputs.b
        mask = self.inputs.signature.mask
        assert mask
        if self.inputs.facts[mask].dtype == TensorProto.INT64:
            return self.differences(mask.name, self.inputs.ones_bt)
        return self.differences(b.cast(mask, TensorProto.FLOAT), b.cast(self.inputs.ones_bt, TensorProto.FLOAT))

    def unequal_lengths(self, pasts: Sequence[Tensor]) -> str:
        """Count the caches that are not as long as the first.

        It takes only one node per cache, for deep models' sake.
        """
        inputs = self.inputs
        b = inputs.b
        starts = np.cumsum([0, *(len(inputs.facts[past].dims) for past in pasts[:-1])])
        places = starts + np.array([inputs.signature.time_axis(past) for past in pasts])
        lengths = b.op("Gather", b.concat([b.op("Shape", past) for past in pasts], axis=0), places.tolist())
        return self.total(self.unequal(lengths, inputs.length_of(pasts[0])))

    def zeros(self) -> str:
        """Count the zeros in the mask, including any spare room at the end of a row."""
        return self.total(self.zeros_bt())

    def zeros_bt(self) -> str:
        return self.inputs.b.op("Sub", 1, self.inputs.ones_bt)

    def tokens_after_zeros_bt(self) -> str:
        """For each zero of the mask, the number of tokens that follow it in its row. For each token, 0."""
        return self.both(self.zeros_bt(), self.inputs.remaining_bt)

    def zeros_at_the_end(self) -> str:
        b = self.inputs.b
        return self.total(b.op("Sub", 1, b.slice(self.inputs.ones_bt, -1, ENDLESS)))

    def new_padding(self) -> str:
        """Count the padded tokens among the new ones, in a step that has a past."""
        return self.total(self.both(self.has_past(), self.inputs.b.op("Sub", 1, self.inputs.valid_bs)))

    def prompt_positions(self, positions: Argument) -> str:
        """Count the unpadded tokens of a first prompt whose positions do not count on from the batch's very first."""
        inputs = self.inputs
        b = inputs.b
        given_bs = b.cast(positions, TensorProto.INT64)
        first = b.slice(b.op("Reshape", given_bs, [-1]), 0, 1)
        faults_bs = inputs.ones_unless(b.op("Equal", given_bs, b.op("Add", first, inputs.counter_s)))
        if inputs.signature.mask:
            faults_bs = self.both(faults_bs, inputs.valid_bs)
        return self.total(self.both(faults_bs, b.op("Sub", 1, self.has_past())))

    def outside(self, positions: str, rows: int) -> str:
        """Count the positions that lie outside a table with this many rows."""
        b = self.inputs.b
        return self.either(self.count(b.op("Less", positions, 0)), self.count(b.op("Greater", positions, rows - 1)))

    @property
    def new(self) -> str:
        return self.inputs.size(self.inputs.signature.new)

    @property
    def ends(self) -> str:
        """The number of mask columns in use. If rows can differ, there is one for each, as [batch, 1]."""
        return self.inputs.ends_b1 if isinstance(self.inputs, SpareRoomInputs) else self.inputs.reach

    def has_past(self) -> str:
        """A tensor in the shape of `ends` that is 1 if there is a past, and 0 if not."""
        return self.inputs.ones(self.inputs.b.op("Greater", self.ends, self.new))

    def rises_b1(self) -> str:
        """How many times padding is followed by a token, as [batch, 1]."""
        b = self.inputs.b
        ones_bt = self.inputs.ones_bt
        before_bt = b.op("Concat", b.slice(ones_bt, 0, 1), b.slice(ones_bt, 0, -1), axis=1)
        return b.along("ReduceSum", self.inputs.ones(b.op("Greater", ones_bt, before_bt)), [1], keepdims=1)

    def total(self, numbers: str) -> str:
        return self.inputs.b.op("ReduceSum", numbers, keepdims=0)

    def any(self, numbers: str) -> str:
        """1 if some of these counts are positive, and 0 if none is."""
        return self.inputs.ones(self.inputs.b.op("Greater", self.total(numbers), 0))

    def count(self, condition: str) -> str:
        return self.total(self.inputs.ones(condition))

    def differences(self, first: str, second: str) -> str:
        return self.total(self.inputs.ones_unless(self.inputs.b.op("Equal", first, second)))

    def unequal(self, first: Argument, second: Argument) -> str:
        """1 where two sizes differ. It avoids Equal, which onnxslim folds by comparing the sizes' declared names."""
        b = self.inputs.b
        return b.op("Where", b.op("Less", first, second), 1, self.inputs.ones(b.op("Greater", first, second)))

    def either(self, *counts: str) -> str:
        return functools.reduce(functools.partial(self.inputs.b.op, "Add"), counts)

    def both(self, *counts: str) -> str:
        return functools.reduce(functools.partial(self.inputs.b.op, "Mul"), counts)


def after_guards(inputs: StepInputs, numbers: str, nodes: Iterable[Node]) -> str:
    """The same int64 values, made to depend on the guards of the first layer among the nodes, so those run first."""
    lengths = next((Gqa.read(node).seqlens_k for node in nodes if node.op == GQA), None)
    return after_assertions(inputs.b, numbers, lengths)
