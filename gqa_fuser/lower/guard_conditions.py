"""For each restriction that has a guard, the nodes that count how often one step's inputs break it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.signature import Role
from gqa_fuser.emit.guards import ViolationCounts
from gqa_fuser.emit.mask_conventions import SpareRoomInputs
from gqa_fuser.ir.block import HIDDEN, blind_below
from gqa_fuser.lower.extent import Extent
from gqa_fuser.lower.plan import Plan
from gqa_fuser.probe.step import Positions
from gqa_fuser.runtime.gqa import Gqa, Lengths

_LEAST_MARGIN = 0.9 * HIDDEN  # by which a hidden key's bias is below the best visible one's


@dataclass(frozen=True)
class GuardConditions(ViolationCounts):
    """The counts of faults that depend on a layer's plan. Each method builds one, and returns its name."""

    plan: Plan
    bias_bhst: str | None = None
    extent: Extent | None = None

    def further_tokens(self) -> str:
        return self.inputs.b.op("Sub", self.inputs.size(self.inputs.signature.new), 1)

    def further_tokens_after_a_past(self) -> str:
        inputs = self.inputs
        has_past = inputs.ones(inputs.b.op("Greater", inputs.reach, self.new))
        return inputs.b.op("Mul", has_past, self.further_tokens())

    def further_tokens_in_a_batch(self) -> str:
        inputs = self.inputs
        return self.both(self.further_tokens_after_a_past(), inputs.b.op("Sub", inputs.size(inputs.signature.batch), 1))

    def unequal_caches(self) -> str:
        return self.unequal_lengths([state.input for state in self.plan.caches_to_compare])

    @property
    def _cache_length(self) -> str:
        """The length of the first of the caches to compare. Another guard makes sure that the others are as long."""
        return self.inputs.length_of(self.plan.caches_to_compare[0].input)

    def short_masks(self) -> str:
        """Counts a cache that the kernel would take for a shared buffer, where the original may mean something else."""
        inputs = self.inputs
        b = inputs.b
        is_buffer = inputs.ones_unless(b.op("Less", self._cache_length, inputs.width))
        if self.plan.rejects_buffers:
            return is_buffer
        return self.both(is_buffer, inputs.ones(b.op("Less", inputs.width, 2)))

    def padding_in_a_growing_cache(self) -> str:
        inputs = self.inputs
        grows = inputs.ones(inputs.b.op("Less", self._cache_length, inputs.width))
        return self.both(grows, inputs.ones(inputs.b.op("Greater", self._cache_length, 0)), self.zeros())

    def wrong_mask_shape(self) -> str:
        inputs = self.inputs
        if self.plan.block.mask.verbatim:  # its own nodes broadcast it, or raise
            return self._wrong_width()
        rows = inputs.axis(inputs.signature.mask, 0)
        return self.either(self.unequal(rows, inputs.size(inputs.signature.batch)), self._wrong_width())

    def _wrong_width(self) -> str:
        """Counts a cache that neither grows to the mask's width nor is a buffer with room for it."""
        inputs = self.inputs
        b = inputs.b
        width = inputs.width
        if not self.plan.block.has_past:
            return self.unequal(width, self.new)
        if not self.plan.caches_to_compare:  # a window's buffer always has room
            return self._is_no_buffer(width, width)
        length = self._cache_length
        does_not_grow = self.unequal(b.op("Add", length, self.new), width)
        if not self.plan.takes_buffers:
            return does_not_grow
        return self.both(does_not_grow, self._is_no_buffer(length, width))

    def _is_no_buffer(self, length: str, width: str) -> str:
        inputs = self.inputs
        b = inputs.b
        reasons = [inputs.ones(b.op("Less", length, width)), inputs.ones(b.op("Less", width, self.new))]
        if self._zeros_are_padding and not self.plan.form.counted:
            # A mask that ends in zeros in every row is one of fixed width, filled from the left.
            rows = inputs.axis(inputs.signature.mask, 0)
            ends_in_zeros = inputs.ones_unless(b.op("Less", self.zeros_at_the_end(), rows))
            reasons.append(self.both(ends_in_zeros, self.unequal(width, self.new)))
        reasons += [self.unequal(other, width) for other in self._other_widths()]
        positions = inputs.signature.positions
        if positions and self.plan.short_masks and self.plan.caller.shares_buffers:
            # The original broadcast a mask of one column over the past. In a buffer, that is the very first token.
            later_tokens = self.count(b.op("Greater", b.cast(positions, TensorProto.INT64), 0))
            reasons.append(self.both(inputs.ones(b.op("Less", width, 2)), later_tokens))
        return self.either(*reasons)

    @property
    def _zeros_are_padding(self) -> bool:
        signature = self.inputs.signature
        verbatim = self.plan.block.mask.verbatim
        return signature.ruler is signature.mask and (verbatim is None or verbatim.hides_zeros)

    def _other_widths(self) -> Iterator[str]:
        """The widths of the other inputs that have an entry for each past and each new token."""
        signature = self.inputs.signature
        for tensor, info in signature.infos.items():
            is_other = signature.roles[tensor] in (Role.UNKNOWN, Role.SCORE_MASK) and tensor is not signature.ruler
            if is_other and signature.total in (info.shape or ()):
                yield self.inputs.axis(tensor, info.dims.index(signature.total))

    def other_padding(self) -> str:
        """Counts padding other than at the right of the first prompt. After that prompt, a row has at most one gap."""
        inputs = self.inputs
        b = inputs.b
        if self.plan.trusts_mask:
            return self._padding_before_new_tokens()
        starts_padded = self.count(b.op("Equal", b.slice(inputs.ones_bt, 0, 1), 0))
        too_many_gaps = self.count(b.op("Greater", self.rises_b1(), self.has_past()))
        return self.either(starts_padded, self.new_padding(), too_many_gaps)

    def _padding_before_new_tokens(self) -> str:
        """The same for a caller who only appends to a counted mask, whose earlier steps have passed this guard.

        A row may not start with a zero, and a zero that some token follows has to come before all the new ones.
        """
        inputs = self.inputs
        b = inputs.b
        is_new_bt = b.op("Less", inputs.remaining_bt, self.new)
        faults_bt = b.op("Where", is_new_bt, self.tokens_after_zeros_bt(), 0)
        return self.total(self.either(faults_bt, b.slice(self.zeros_bt(), 0, 1)))

    def other_prompt_positions(self) -> str:
        assert self.plan.block.existing
        return self.prompt_positions(Gqa.read(self.plan.block.existing.node).position_ids)

    def stale_keys(self) -> str:
        """Counts the rows whose cached keys have LongRoPE's short angles, in a step that uses the long ones."""
        inputs = self.inputs
        assert self.plan.angle_change
        was_short = inputs.ones_unless(
            inputs.b.op("Greater", inputs.b.op("Sub", self.ends, self.new), self.plan.angle_change.length)
        )
        return self.both(self.total(self.both(self.has_past(), was_short)), self._is_past_the_change())

    def rows_with_anothers_angles(self) -> str:
        """Counts the rows that would get other angles alone than they do beside the longest."""
        change = self.plan.angle_change
        assert change
        least = change.length + 1 if change.is_switch else self.inputs.reach
        return self.both(self.count(self.inputs.b.op("Less", self.inputs.counts_b, least)), self._is_past_the_change())

    def _is_past_the_change(self) -> str:
        assert self.plan.angle_change
        return self.inputs.ones(self.inputs.b.op("Greater", self.inputs.reach, self.plan.angle_change.length))

    def padding(self) -> str:
        """Counts the padded tokens or, with a verbatim mask, the tokens that see no key."""
        inputs = self.inputs
        b = inputs.b
        if verbatim := self.plan.block.mask.verbatim:
            best_bhs1 = inputs.largest(self.bias_bhst, 3)
            return self.count(b.op("Not", b.op("Greater", best_bhs1, b.number(verbatim.blind, TensorProto.FLOAT))))
        if isinstance(inputs, SpareRoomInputs):
            return self.differences(inputs.ends_b1, b.along("Unsqueeze", inputs.counts_b, [1]))
        return self.zeros()

    def misplaced_writes(self) -> str:
        assert self.extent
        outside = [self.count(each) for each in self.extent.outside()]
        return self.either(*outside, *(self.differences(*pair) for pair in self.extent.places()))

    def padding_in_the_past(self) -> str:
        """Counts the padding in the past. It is a difference, since some kernels leave an empty sum unwritten."""
        b = self.inputs.b
        everywhere, new = (self.count(b.op("Equal", ones, 0)) for ones in (self.inputs.ones_bt, self.inputs.valid_bs))
        return b.op("Sub", everywhere, new)

    def gaps_past_the_window(self) -> str:
        """Counts rows with padding between tokens, past the window. The original's window counts that padding."""
        inputs = self.inputs
        b = inputs.b
        gaps_bt = self.tokens_after_zeros_bt()
        if self.plan.compacts:  # padding on the left is no gap. Without compaction, it has raised already
            gaps_bt = self.both(gaps_bt, b.op("Sign", inputs.seen_bt))
        return self.both(self.any(gaps_bt), inputs.ones(b.op("Greater", inputs.reach, self.plan.block.mask.window)))

    def other_positions(self) -> str:
        inputs = self.inputs
        kernels: Positions = "tokens" if self.plan.lengths is Lengths.TOKENS else "slots"
        own_bs = self._own_positions_bs()
        if self.plan.form.counted:
            own_bs = inputs.b.op("Mul", own_bs, inputs.valid_bs)
        return self.differences(own_bs, self._positions_bs(kernels))

    def positions_past_the_table(self) -> str:
        b = self.inputs.b
        rows = self.plan.form.max_positions
        assert rows
        if self.plan.form.do_rotary:
            # The kernel itself wants a row for each token of total_sequence_length.
            total = self.inputs.reach if self.plan.totals_the_longest_row else self.inputs.size(self.inputs.total)
            return self.inputs.ones(b.op("Greater", total, rows))
        return self.outside(self._own_positions_bs(), rows)

    def tokens_that_see_too_much(self) -> str:
        """Counts the tokens whose bias shows a later token, which the kernel hides whatever the bias says.

        It must hide padding too, since earlier layers no longer give padded tokens their old values.
        """
        b = self.inputs.b
        is_later_st = b.op("Less", self.inputs.distance_st, 0)
        if not self.plan.block.mask.padded:
            return self.count(self._sees_bhs1(is_later_st))
        return self._count_unpadded(self._sees_bhs1(b.op("Or", is_later_st, self._padding_b11t())))

    def tokens_that_see_padding(self) -> str:
        return self._count_unpadded(self._sees_bhs1(self._padding_b11t()))

    def _padding_b11t(self) -> str:
        return self.inputs.b.along("Unsqueeze", self.inputs.b.op("Not", self.inputs.unpadded_bt), [1, 2])

    def _count_unpadded(self, faulty_bhs1: str) -> str:
        b = self.inputs.b
        unpadded_bs = b.cast(self.inputs.valid_bs, TensorProto.BOOL)
        return self.count(b.op("And", faulty_bhs1, b.along("Unsqueeze", unpadded_bs, [1, 3])))

    def _sees_bhs1(self, forbidden: str) -> str:
        """For each token, whether it gives weight to a forbidden key, or sees no other key."""
        b = self.inputs.b
        block = self.plan.block
        bias_bhst = b.cast(self.bias_bhst, TensorProto.FLOAT)
        nothing = b.number(-np.inf, TensorProto.FLOAT)
        best_bhs1 = self.inputs.largest(b.op("Where", forbidden, nothing, bias_bhst), 3)
        best_forbidden_bhs1 = self.inputs.largest(b.op("Where", forbidden, bias_bhst, nothing), 3)
        ceiling_bhs1 = b.op("Add", best_bhs1, b.number(_LEAST_MARGIN, TensorProto.FLOAT))

        is_blind_bhs1 = b.op("Less", best_bhs1, b.number(blind_below(block.dtype), TensorProto.FLOAT))
        return b.op("Or", b.op("Greater", best_forbidden_bhs1, ceiling_bhs1), is_blind_bhs1)

    def keys_out_of_reach(self) -> str:
        """Counts the tokens whose verbatim mask shows a slot that the kernel does not read for them."""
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
        best_unread_bhs1 = self.inputs.largest(unread_bhsk, 3)
        best_bhs1 = self.inputs.largest(bias_bhsk, 3) if self.bias_bhst else bias_bhsk
        margin_bhs1 = b.op("Sub", best_unread_bhs1, best_bhs1)
        matters_bhs1 = b.op("Greater", margin_bhs1, b.number(_LEAST_MARGIN, TensorProto.FLOAT))
        sees_some_bhs1 = b.op("Greater", best_bhs1, b.number(verbatim.blind, TensorProto.FLOAT))
        return self.count(b.op("And", matters_bhs1, sees_some_bhs1))

    def tokens_that_see_blind_ones(self) -> str:
        b = self.inputs.b
        verbatim = self.plan.block.mask.verbatim
        assert self.extent and verbatim
        best_bhs1 = self.inputs.largest(self.bias_bhst, 3)
        sees_some_bhs1 = b.op("Greater", best_bhs1, b.number(verbatim.blind, TensorProto.FLOAT))
        zero, one = (b.number(value, TensorProto.FLOAT) for value in (0, 1))
        is_own_b1sk = b.cast(b.op("Equal", self.extent.slots_k, self.extent.slots_b1s1), TensorProto.FLOAT)
        is_blind_bh1k = b.along("ReduceSum", b.op("Where", sees_some_bhs1, zero, is_own_b1sk), [2], keepdims=1)
        margin_bhsk = b.op("Sub", self.bias_bhst, best_bhs1)
        sees_bhsk = b.op("Where", b.op("Greater", margin_bhsk, b.number(_LEAST_MARGIN, TensorProto.FLOAT)), one, zero)
        faults_bhsk = b.op("Where", sees_some_bhs1, b.op("Mul", sees_bhsk, is_blind_bh1k), zero)
        return self.count(b.op("Greater", faults_bhsk, zero))

    def entries_that_are_not_plain(self) -> str:
        """Counts the entries in which a verbatim mask differs from what the kernel does without a bias."""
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
        return self.count(b.op("Not", b.op("Or", shows_bhsk, hides_bhsk)))

    def _own_positions_bs(self) -> str:
        rotary = self.plan.block.rotary
        assert rotary and rotary.positions
        return self._positions_bs(rotary.positions)

    def _positions_bs(self, kind: Positions) -> str:
        return self.inputs.positions_bs(kind, self.plan.block.mask.padded)
