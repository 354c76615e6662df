"""For each restriction that has a guard, the nodes that count how often one step's inputs break it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.facts.signature import Role
from gqa_fuser.ort.gqa import Lengths
from gqa_fuser.passes.attention.block import HIDDEN, blind_below
from gqa_fuser.passes.attention.extent import Extent
from gqa_fuser.passes.attention.plan import Plan
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.probe.step import Positions

_LEAST_MARGIN = 0.9 * HIDDEN  # by which a hidden key's bias is below the best visible one's


@dataclass(frozen=True)
class Faults:
    """Each public method gives an int64 tensor with one element, which is 0 if all is well and positive if not."""

    inputs: Inputs
    plan: Plan
    bias_bhst: str | None = None
    extent: Extent | None = None

    def further_tokens(self) -> str:
        return self.inputs.b.op("Sub", self.inputs.size(self.inputs.signature.new), 1)

    def non_binary_entries(self) -> str:
        b = self.inputs.b
        mask_bt = b.cast(self.inputs.signature.mask, TensorProto.FLOAT)
        return self._count(self._differ(mask_bt, b.cast(self.inputs.ones_bt, TensorProto.FLOAT)))

    def unequal_caches(self) -> str:
        inputs = self.inputs
        lengths = [inputs.length_of(state.input) for state in self.plan.caches_to_compare]
        return self._count(self._differ(inputs.b.concat(lengths, axis=0), lengths[0]))

    def wrong_mask_shape(self) -> str:
        inputs = self.inputs
        if self.plan.block.mask.verbatim:  # its own nodes broadcast it, or raise
            return self._count(inputs.b.op("Not", self._has_the_right_width()))
        other_rows = self._differ(inputs.axis(inputs.signature.mask, 0), inputs.size(inputs.signature.batch))
        return self._count(inputs.b.op("Or", other_rows, inputs.b.op("Not", self._has_the_right_width())))

    def _has_the_right_width(self) -> str:
        """The cache either grows to the mask's width, or is a buffer with room for it."""
        inputs = self.inputs
        b = inputs.b
        width = inputs.width
        new = inputs.size(inputs.signature.new)
        if not self.plan.block.has_past:
            return b.op("Equal", width, new)
        # All caches of that length are as long, so the first stands for the others. A window's buffer always has room.
        caches = self.plan.caches_to_compare
        if not caches:
            return self._may_be_a_buffer(width, width, new)
        length = inputs.length_of(caches[0].input)
        grows = b.op("Equal", b.op("Add", length, new), width)
        return b.op("Or", grows, self._may_be_a_buffer(length, width, new)) if self.plan.takes_buffers else grows

    def _may_be_a_buffer(self, length: str, width: str, new: str) -> str:
        inputs = self.inputs
        b = inputs.b
        has_room = b.op("Not", b.op("Or", b.op("Less", length, width), b.op("Less", width, new)))
        may_be = has_room
        if self._zeros_are_padding:  # a mask that ends in them in every row is one of fixed width, filled from the left
            last_column = b.op("ReduceSum", b.slice(inputs.ones_bt, -1, ENDLESS), keepdims=0)
            may_be = b.op("And", may_be, b.op("Or", b.op("Greater", last_column, 0), b.op("Equal", width, new)))
        for other_width in self._other_widths():
            may_be = b.op("And", may_be, b.op("Equal", other_width, width))
        positions = inputs.signature.positions
        if positions is None:
            return may_be
        # Many exports broadcast a mask of one column over the past. In a buffer, that would be the very first token.
        later_tokens = self._count(b.op("Greater", b.cast(positions, TensorProto.INT64), 0))
        is_broadcast = b.op("And", b.op("Equal", width, 1), b.op("Greater", later_tokens, 0))
        return b.op("And", may_be, b.op("Not", is_broadcast))

    @property
    def _zeros_are_padding(self) -> bool:
        signature = self.inputs.signature
        verbatim = self.plan.block.mask.verbatim
        return signature.ruler is signature.mask and (verbatim is None or verbatim.hides_zeros)

    def _other_widths(self) -> Iterator[str]:
        """Of the other inputs that have an entry for each past and each new token."""
        signature = self.inputs.signature
        for tensor, info in signature.infos.items():
            is_other = signature.roles[tensor] in (Role.UNKNOWN, Role.SCORE_MASK) and tensor is not signature.ruler
            if is_other and signature.total in (info.shape or ()):
                yield self.inputs.axis(tensor, info.dims.index(signature.total))

    def other_padding(self) -> str:
        """A prompt is tokens, then padding. Later steps add only tokens, which leaves at most one gap."""
        inputs = self.inputs
        b = inputs.b
        is_later = inputs.ones(b.op("Greater", inputs.size(inputs.past), 0))
        starts_padded = self._count(b.op("Equal", b.slice(inputs.ones_bt, 0, 1), 0))
        new_padding = self._count(b.op("Equal", inputs.newest(inputs.ones_bt), 0))
        adds_padding = b.op("Mul", is_later, new_padding)
        too_many_gaps = self._count(b.op("Greater", self._gaps_b(), is_later))
        return b.op("Add", b.op("Add", starts_padded, adds_padding), too_many_gaps)

    def padding(self) -> str:
        """A verbatim mask has no notion of it, and there it is the blind tokens."""
        b = self.inputs.b
        if verbatim := self.plan.block.mask.verbatim:
            best_bhs1 = b.along("ReduceMax", self.bias_bhst, [3], keepdims=1)
            return self._count(b.op("Not", b.op("Greater", best_bhs1, b.number(verbatim.blind, TensorProto.FLOAT))))
        return self._count(self.inputs.b.op("Not", self.inputs.unpadded_bt))

    def misplaced_writes(self) -> str:
        assert self.extent
        return functools.reduce(functools.partial(self.inputs.b.op, "Add"), map(self._count, self.extent.misplaced()))

    def gaps(self) -> str:
        return self._count(self.inputs.b.op("Greater", self._gaps_b(), 0))

    def gaps_past_the_window(self) -> str:
        """The original counts padding as part of the window, and the kernel does not."""
        b = self.inputs.b
        is_beyond = b.op("Greater", self.inputs.size(self.inputs.total), self.plan.block.mask.window)
        return self._count(b.op("And", b.op("Greater", self._gaps_b(), 0), is_beyond))

    def other_positions(self) -> str:
        kernels: Positions = "tokens" if self.plan.lengths is Lengths.TOKENS else "slots"
        return self._count(self._differ(self._own_positions_bs(), self._positions_bs(kernels)))

    def positions_past_the_table(self) -> str:
        b = self.inputs.b
        rows = self.plan.form.max_positions
        assert rows
        if self.plan.form.do_rotary:
            return self._count(b.op("Greater", self.inputs.size(self.inputs.total), rows))
        positions_bs = self._own_positions_bs()
        return self._count(b.op("Or", b.op("Less", positions_bs, 0), b.op("Greater", positions_bs, rows - 1)))

    def tokens_that_see_too_much(self) -> str:
        """The kernel hides later tokens whatever the bias says, so the bias must say the same.

        It must hide padding too, since earlier layers no longer give padded tokens their old values.
        """
        b = self.inputs.b
        is_later_st = b.op("Less", self.inputs.distance_st, 0)
        if not self.plan.block.mask.padded:
            return self._count(self._sees_bhs(is_later_st))
        return self._count_unpadded(self._sees_bhs(b.op("Or", is_later_st, self._padding_b11t())))

    def tokens_that_see_padding(self) -> str:
        return self._count_unpadded(self._sees_bhs(self._padding_b11t()))

    def _padding_b11t(self) -> str:
        return self.inputs.b.along("Unsqueeze", self.inputs.b.op("Not", self.inputs.unpadded_bt), [1, 2])

    def _count_unpadded(self, faulty_bhs: str) -> str:
        b = self.inputs.b
        unpadded_bs = b.cast(self.inputs.newest(self.inputs.ones_bt), TensorProto.BOOL)
        return self._count(b.op("And", faulty_bhs, b.along("Unsqueeze", unpadded_bs, [1])))

    def _sees_bhs(self, forbidden: str) -> str:
        """Whether a token gives weight to one of those keys, or has no other."""
        b = self.inputs.b
        block = self.plan.block
        bias_bhst = b.cast(self.bias_bhst, TensorProto.FLOAT)
        nothing = b.number(-np.inf, TensorProto.FLOAT)
        best_bhs = b.along("ReduceMax", b.op("Where", forbidden, nothing, bias_bhst), [3], keepdims=0)
        best_forbidden_bhs = b.along("ReduceMax", b.op("Where", forbidden, bias_bhst, nothing), [3], keepdims=0)
        ceiling_bhs = b.op("Add", best_bhs, b.number(_LEAST_MARGIN, TensorProto.FLOAT))

        is_blind_bhs = b.op("Less", best_bhs, b.number(blind_below(block.dtype), TensorProto.FLOAT))
        return b.op("Or", b.op("Greater", best_forbidden_bhs, ceiling_bhs), is_blind_bhs)

    def keys_out_of_reach(self) -> str:
        """For a verbatim mask. The kernel reads no slot after the last new token's or, if causal, a token's own."""
        b = self.inputs.b
        verbatim = self.plan.block.mask.verbatim
        assert self.extent and verbatim
        slots_k = self.extent.slots_k
        lasts_b1s1 = (
            self.extent.slots_b1s1 if self.plan.form.causal else b.slice(self.extent.slots_b1s1, -1, ENDLESS, 2)
        )
        bias_bhsk = self.bias_bhst or b.number(0, TensorProto.FLOAT)
        unread_bhsk = b.op(
            "Where", b.op("Greater", slots_k, lasts_b1s1), bias_bhsk, b.number(-np.inf, TensorProto.FLOAT)
        )
        best_unread_bhs1 = b.along("ReduceMax", unread_bhsk, [3], keepdims=1)
        best_bhs1 = b.along("ReduceMax", bias_bhsk, [3], keepdims=1) if self.bias_bhst else bias_bhsk
        margin_bhs1 = b.op("Sub", best_unread_bhs1, best_bhs1)
        matters_bhs1 = b.op("Greater", margin_bhs1, b.number(_LEAST_MARGIN, TensorProto.FLOAT))
        sees_some_bhs1 = b.op("Greater", best_bhs1, b.number(verbatim.blind, TensorProto.FLOAT))
        return self._count(b.op("And", matters_bhs1, sees_some_bhs1))

    def entries_that_are_not_plain(self) -> str:
        """Of a verbatim mask that the operator is not given: it has to be what the kernel does by itself."""
        b = self.inputs.b
        verbatim = self.plan.block.mask.verbatim
        assert self.extent and verbatim and verbatim.plain
        distance_b1sk = b.op("Sub", self.extent.slots_b1s1, self.extent.slots_k)
        visible_b1sk = b.op("Greater", distance_b1sk, -1)
        if verbatim.plain.window:
            visible_b1sk = b.op("And", visible_b1sk, b.op("Less", distance_b1sk, verbatim.plain.window))
        is_zero_bhsk = b.op("Equal", self.bias_bhst, b.number(0, TensorProto.FLOAT))
        is_hidden_bhsk = b.op("Less", self.bias_bhst, b.number(HIDDEN, TensorProto.FLOAT))
        shows_bhsk = b.op("And", visible_b1sk, is_zero_bhsk)
        hides_bhsk = b.op("And", b.op("Not", visible_b1sk), is_hidden_bhsk)
        return self._count(b.op("Not", b.op("Or", shows_bhsk, hides_bhsk)))

    def _count(self, condition: str) -> str:
        return self.inputs.b.op("ReduceSum", self.inputs.ones(condition), keepdims=0)

    def _differ(self, first: str, second: str) -> str:
        return self.inputs.b.op("Not", self.inputs.b.op("Equal", first, second))

    def _gaps_b(self) -> str:
        """How many times padding is followed by a token."""
        b = self.inputs.b
        ones_bt = self.inputs.ones_bt
        before_bt = b.op("Concat", b.slice(ones_bt, 0, 1), b.slice(ones_bt, 0, -1), axis=1)
        return self.inputs.row_sums(self.inputs.ones(b.op("Greater", ones_bt, before_bt)))

    def _own_positions_bs(self) -> str:
        rotary = self.plan.block.rotary
        assert rotary and rotary.positions
        return self._positions_bs(rotary.positions)

    def _positions_bs(self, kind: Positions) -> str:
        return self.inputs.positions_bs(kind, self.plan.block.mask.padded)
