"""The inputs that the original takes and a fused layer does not. Each is one object, with all that belongs to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser import report
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.emit.guards import PROMPT_POSITIONS_MESSAGE
from gqa_fuser.graph.assertion import guard_name
from gqa_fuser.lower.guard_conditions import GuardConditions
from gqa_fuser.lower.plan import History, Plan, takes_query_lengths
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.gqa import Lengths
from gqa_fuser.runtime.targets import CPU, Feature
from gqa_fuser.verification.odd_feeds import Oddity, is_odd
from gqa_fuser.verification.scenarios import Risk

_ANY = "Fuse the original with --padding any"
_COMPACT = "Fuse the original with --padding compact, or --padding any"
_DECLARE = "For a loop that only appends to shared buffers, fuse the original with --shared-buffer"
_OTHER_WIDTHS = (Oddity.ONE_COLUMN, Oddity.SHORT_MASK, Oddity.WIDE_MASK)
PADDED_BATCH = "padded_batch"  # the code of a restriction that the genai layout adds


@dataclass(frozen=True)
class Bounds:
    """The numbers in a layer's restrictions, or the tightest of a model's."""

    window: int | None
    max_positions: int | None
    has_positions: bool  # as an input
    numbers_slots: bool  # some layer has do_rotary, and its original counts padding among its positions
    angle_change: int | None


@dataclass(frozen=True)
class RestrictionRule:
    code: str
    message: Callable[[Plan], str]
    applies: Callable[[Plan], bool]
    count_faults: Callable[[GuardConditions], str] | None = None  # its guard, if one step's inputs can show it
    is_checked: Callable[[Plan], bool] = lambda plan: True  # whether that guard is written for this caller
    raises_elsewhere: Callable[[Plan], bool] = lambda plan: False  # in the kernel, or in a guard of a later pass
    # Whether a step of verification runs into it.
    trips: Callable[[Step, Bounds], bool] = lambda step, bounds: False
    may_trip_guard: Callable[[Step], bool] = lambda step: False  # further steps, which are right if they do not raise

    def is_guarded(self, plan: Plan) -> bool:
        return self.count_faults is not None and plan.form.guard and self.is_checked(plan)

    def describe(self, plan: Plan) -> report.Restriction:
        return report.Restriction(self.code, self.message(plan), self.is_guarded(plan) or self.raises_elsewhere(plan))

    def guard_name(self, plan: Plan) -> str:
        return guard_name(self.code, self.message(plan))

    def risk(self, described: report.Restriction, bounds: Bounds) -> Risk:
        return Risk(described.message, described.enforced, functools.partial(self._trips, bounds, described.enforced))

    def _trips(self, bounds: Bounds, is_enforced: bool, step: Step) -> bool:
        return bool(self.trips(step, bounds)) or (is_enforced and self.may_trip_guard(step))


def _counts_tokens(plan: Plan) -> bool:
    return plan.lengths is Lengths.TOKENS


def _one_token_message(plan: Plan) -> str:
    what = "the cached branch" if plan.block.scope.owner else "the graph"
    return f"{what} takes one new token a step, as it has no causal mask. Export it again with a current exporter"


ONE_TOKEN = RestrictionRule(
    code="one_token",
    message=_one_token_message,
    applies=lambda plan: plan.block.mask.single_token,
    count_faults=GuardConditions.further_tokens,
    trips=lambda step, bounds: step.past > 0 and step.new > 1,
)


def _needs_binary_mask(plan: Plan) -> bool:
    """True if the mask may hold only 0 and 1. That includes any float mask, since probes try no fractions."""
    mask = plan.signature.mask
    if plan.form.static_shapes or plan.trusts_mask:  # its values are summed
        return True
    takes_fractions = mask is not None and plan.signature.infos[mask].dtype in FLOATS
    return plan.block.needs_binary_mask(rebuilds_positions=bool(plan.form.max_positions)) or (
        plan.block.mask.padded and takes_fractions
    )


BINARY_MASK = RestrictionRule(
    code="binary_mask",
    message=lambda plan: "attention_mask must hold only 0 and 1",
    applies=_needs_binary_mask,
    count_faults=GuardConditions.non_binary_entries,
    is_checked=lambda plan: plan.caller.needs_guard("binary_mask"),
    trips=lambda step, bounds: is_odd(step, Oddity.MASK_VALUES),
)

CACHE_LENGTHS = RestrictionRule(
    code="cache_lengths",
    message=lambda plan: "the caches of layers that share a mask or positions must be equally long",
    applies=lambda plan: plan.block.has_past and len(plan.caches_to_compare) > 1,
    count_faults=GuardConditions.unequal_caches,
    is_checked=lambda plan: plan.caller.needs_guard("cache_lengths"),
    trips=lambda step, bounds: is_odd(step, Oddity.UNEQUAL_CACHES, Oddity.LONGER_CACHE),
)

MASK_WIDTH = RestrictionRule(
    code="mask_width",
    message=lambda plan: "attention_mask must have one column for each past and each new token, for each sequence",
    applies=lambda plan: plan.block.mask.has_width,
    count_faults=GuardConditions.wrong_mask_shape,
    is_checked=lambda plan: plan.caller.needs_guard("mask_width"),
    trips=lambda step, bounds: is_odd(step, *_OTHER_WIDTHS, Oddity.LONGER_CACHE),
)


def _spare_slots_message(plan: Plan) -> str:
    if plan.caller.shares_buffers or not plan.form.guard:
        return "attention_mask must cover the past too, or else the cache is taken for a shared buffer"
    if plan.rejects_buffers:
        return f"each cache must hold just the tokens so far. {_DECLARE}"
    return f"an attention_mask of one column needs an empty cache. {_DECLARE}"


def _may_mistake_a_cache(plan: Plan) -> bool:
    """True if the kernel could take a cache for a shared buffer where the caller did not mean one."""
    if not plan.takes_buffers or not plan.block.has_past or (plan.block.counts_mask and not plan.rejects_buffers):
        return False
    return plan.short_masks is not None or plan.rejects_buffers or plan.caller.only_appends_in_place


SPARE_SLOTS = RestrictionRule(
    code="spare_slots",
    message=_spare_slots_message,
    applies=_may_mistake_a_cache,
    count_faults=GuardConditions.short_masks,
    is_checked=lambda plan: not plan.caller.shares_buffers and bool(plan.caches_to_compare),
    trips=lambda step, bounds: is_odd(step, Oddity.ONE_COLUMN, Oddity.SHORT_MASK, Oddity.LONGER_CACHE),
    may_trip_guard=lambda step: step.total == 1,  # in a shared buffer
)


def _no_padding_message(plan: Plan) -> str:
    if plan.block.leak and plan.form.verbatim:
        return "in float16 each token must see some key, so there may be no padding on the left: a later layer reads it"
    if plan.block.leak:
        return "attention_mask may have no padding, since a later layer would read the padded tokens"
    return "attention_mask may have no padding beside a window-sized cache. Fuse the original with --no-window-cache"


NO_PADDING = RestrictionRule(
    code="no_padding",
    message=_no_padding_message,
    applies=lambda plan: plan.block.leak is not None or (plan.form.window_cache and _counts_tokens(plan)),
    count_faults=GuardConditions.padding,
    trips=lambda step, bounds: not step.mask.all(),
)


def _has_other_padding(step: Step, bounds: Bounds) -> bool:
    if not step.mask[:, 0].all():
        return True
    if step.past == 0:
        return bool(step.gaps.any())
    return not step.valid.all() or bool((step.gaps > 1).any())


RIGHT_PADDING = RestrictionRule(
    code="right_padding",
    message=lambda plan: f"attention_mask may have padding only on the right, and only in the first prompt. {_COMPACT}",
    applies=lambda plan: _counts_tokens(plan) and not plan.compacts,
    count_faults=GuardConditions.other_padding,
    trips=_has_other_padding,
)

PADDED_PAST = RestrictionRule(
    code="padded_past",
    message=lambda plan: f"a padded batch cannot continue, since it is the caller who extends the cache. {_ANY}",
    applies=lambda plan: _counts_tokens(plan) and plan.block.has_past and not plan.block.outputs_its_cache,
    count_faults=GuardConditions.padding_in_the_past,
    trips=lambda step, bounds: not step.mask[:, : step.past].all(),
)


def _has_new_padding(step: Step, bounds: Bounds) -> bool:
    return step.past > 0 and not step.valid.all()


def _rejects_ragged_masks(plan: Plan) -> bool:
    """True if the caller or the original may mean spare room by zeros that this form would take for padded tokens."""
    may_be_ragged = plan.caller.counts_mask or plan.block.takes_ragged_masks
    has_masked_past = plan.block.has_past and plan.signature.mask is not None and not plan.block.is_static
    return may_be_ragged and has_masked_past and not plan.form.counted and not RIGHT_PADDING.applies(plan)


def _new_padding_message(plan: Plan) -> str:
    if plan.caller.counts_mask:
        return "after a past, no new token may be padding, so genai's Engine takes requests of one length"
    return "after a past, no new token may be padding. For rows of ones and then zeros, fuse with --layout genai"


NEW_PADDING = RestrictionRule(
    code="new_padding",
    message=_new_padding_message,
    applies=_rejects_ragged_masks,
    count_faults=GuardConditions.new_padding,
    trips=_has_new_padding,
)
COUNTED_MASK = RestrictionRule(
    code="counted_mask",
    message=lambda plan: "after a past, zeros at the end of a row of attention_mask must be spare room, not new tokens",
    applies=lambda plan: plan.form.counted and not plan.block.counts_mask,
    trips=lambda step, bounds: (step.past > 0 and not step.valid[:, -1].all()) or is_odd(step, Oddity.WIDE_MASK),
)


def _stale_keys_message(plan: Plan) -> str:
    assert plan.angle_change
    return (
        f"a cache cannot grow past {plan.angle_change.length} tokens, where LongRoPE changes the angles of its keys. "
        "Give the whole sequence to a new generator there"
    )


STALE_KEYS = RestrictionRule(
    code="stale_keys",
    message=_stale_keys_message,
    applies=lambda plan: plan.block.has_past and plan.angle_change is not None and plan.angle_change.is_switch,
    count_faults=GuardConditions.stale_keys,
    trips=lambda step, bounds: step.past > 0 and step.past <= (bounds.angle_change or 0) < step.total,
)


def _batch_angles_message(plan: Plan) -> str:
    assert plan.angle_change
    return (
        f"past {plan.angle_change.length} tokens the rotary's angles go by the longest row, so a shorter "
        "request cannot be in a batch with such a one"
    )


BATCH_ANGLES = RestrictionRule(
    code="batch_angles",
    message=_batch_angles_message,
    applies=lambda plan: plan.angle_change is not None and plan.block.mask.padded,
    count_faults=GuardConditions.rows_with_anothers_angles,
    trips=lambda step, bounds: (
        (not step.mask.all() and step.total > (bounds.angle_change or 0)) or step.fed_mask is not None
    ),
)
PROMPT_POSITIONS = RestrictionRule(
    code="prompt_positions",
    message=lambda plan: PROMPT_POSITIONS_MESSAGE,
    applies=lambda plan: plan.block.existing is not None and plan.block.existing.reads_one_position,
    count_faults=GuardConditions.other_prompt_positions,
    trips=lambda step, bounds: step.has_other_prompt_positions,
)
GRAPH_CAPTURE = RestrictionRule(
    code="graph_capture",
    message=lambda plan: "under graph capture, some row of a batch must have no padding",
    applies=lambda plan: plan.form.static_shapes,
    trips=lambda step, bounds: not step.mask.all(axis=1).any(),
)


def _window_gap_message(plan: Plan) -> str:
    window = plan.block.mask.window
    if plan.compacts:
        return f"past the sliding window of {window}, there may be no padding between two tokens of a row. {_ANY}"
    return f"a right-padded batch cannot continue past the sliding window of {window}. {_ANY}"


def _has_gaps_past_the_window(step: Step, bounds: Bounds) -> bool:
    runs_b = step.gaps + (step.mask[:, 0] != 0)
    return bool((runs_b > 1).any()) and step.total > (bounds.window or 0)


WINDOW_GAP = RestrictionRule(
    code="window_gap",
    message=_window_gap_message,
    applies=lambda plan: (
        _counts_tokens(plan) and (plan.block.has_past or plan.compacts) and plan.block.mask.window_counts_padding
    ),
    count_faults=GuardConditions.gaps_past_the_window,
    trips=_has_gaps_past_the_window,
)


def _numbers_tokens_otherwise(plan: Plan) -> bool:
    """True if the graph's position ids may differ from those that the kernel computes."""
    rotary = plan.block.rotary
    if rotary is None:
        return False
    if not plan.form.do_rotary:  # a captured graph has only the count to go by
        return plan.form.static_shapes and rotary.positions == "slots"
    return rotary.positions != ("tokens" if _counts_tokens(plan) else "slots")


def _has_other_positions(step: Step, bounds: Bounds) -> bool:
    """True if the step's positions do not count its tokens from 0. After a gap, numbered slots do not either."""
    counted = Step.of(step.mask, step.new).positions
    return bool((bounds.numbers_slots and step.gaps.any()) or (step.positions != counted)[step.valid].any())


def _checks_positions(plan: Plan) -> bool:
    """True unless the positions are an input, and the caller means by them what the kernel counts."""
    are_given = plan.block.rotary is not None and plan.block.rotary.positions == "input"
    return plan.caller.needs_guard("positions") or not (are_given and _counts_tokens(plan))


def _positions_message(plan: Plan) -> str:
    remedy = "--no-do-rotary --no-graph-capture" if plan.form.static_shapes else "--no-do-rotary"
    return f"positions must count each row's unpadded tokens from 0. Fuse the original with {remedy}"


POSITIONS = RestrictionRule(
    code="positions",
    message=_positions_message,
    applies=_numbers_tokens_otherwise,
    count_faults=GuardConditions.other_positions,
    is_checked=_checks_positions,
    trips=_has_other_positions,
)


def _table_message(plan: Plan) -> str:
    rows = plan.form.max_positions
    assert rows and plan.block.rotary
    if plan.block.rotary.rows == rows:
        return f"positions must be from 0 to {rows - 1}, as in the original"
    return f"positions must be from 0 to {rows - 1}. Fuse the original with a larger --max-positions"


def _checks_the_tables_end(plan: Plan) -> bool:
    """True unless the caller keeps within the table, and the kernel itself is known to raise past its end."""
    return plan.caller.needs_guard("max_positions") or not (plan.form.do_rotary and plan.kernel.target is CPU)


MAX_POSITIONS = RestrictionRule(
    code="max_positions",
    message=_table_message,
    applies=lambda plan: plan.form.max_positions is not None,
    count_faults=GuardConditions.positions_past_the_table,
    is_checked=_checks_the_tables_end,
    trips=lambda step, bounds: max(step.total, step.positions.max() + 1) > (bounds.max_positions or 0),
)


def _short_rows(plan: Plan) -> int | None:
    """The number of rows in LongRoPE's short table, if that is fewer than in the long one."""
    switch = plan.block.rotary.switch if plan.block.rotary and plan.form.do_rotary else None
    rows = switch.short.rows if switch else None
    return rows if rows and rows < (plan.form.max_positions or 0) else None


SHORT_TABLE = RestrictionRule(
    code="short_table",
    message=lambda plan: (
        f"while the rotary has its factors for short sequences, the mask may be {_short_rows(plan)} wide at most"
    ),
    applies=lambda plan: _short_rows(plan) is not None,
    raises_elsewhere=lambda plan: True,
)


def _may_upset_the_mask(step: Step, bounds: Bounds) -> bool:
    """True if the step could make the model's own mask unusual. One that is built from positions needs plain ones."""
    are_slots = (step.positions == np.arange(step.past, step.total)).all()
    return (bounds.has_positions and not are_slots) or is_odd(step, Oddity.MASK_VALUES, Oddity.OTHER_INPUTS)


def _causal_bias_message(plan: Plan) -> str:
    opener = plan.block.mask.opened_by
    if opener is None:
        return "the model's own mask must hide later tokens and padding, and leave each token something to see"
    remedy = "Fuse the original for the cpu with --ort-version 1.30 or later"
    return f"'{opener}' must not let tokens see later ones, so an image or a bidirectional prefix raises. {remedy}"


CAUSAL_BIAS = RestrictionRule(
    code="causal_bias",
    message=_causal_bias_message,
    applies=lambda plan: plan.block.mask.bias is not None and not plan.form.verbatim,
    count_faults=GuardConditions.tokens_that_see_too_much,
    trips=_may_upset_the_mask,
)
HIDDEN_PADDING = RestrictionRule(
    code="hidden_padding",
    message=lambda plan: "the model's own mask must hide the padding, to which other layers give new values",
    applies=lambda plan: plan.block.vouches and plan.beside_padded,
    count_faults=GuardConditions.tokens_that_see_padding,
    trips=lambda step, bounds: not step.mask.all() and _may_upset_the_mask(step, bounds),
)
BLIND_TOKENS = RestrictionRule(
    code="blind_tokens",
    message=lambda plan: "in float16, a token whose mask hides every key gets new values, so none may attend to it",
    applies=lambda plan: plan.block.rounds_blind_tokens and plan.form.attention_bias and not plan.block.leak,
    count_faults=GuardConditions.tokens_that_see_blind_ones,
    trips=_may_upset_the_mask,
)
WRITE_SLOTS = RestrictionRule(
    code="write_slots",
    message=lambda plan: "each row's new tokens must be written to consecutive slots of the static cache",
    applies=lambda plan: plan.block.is_static,
    count_faults=GuardConditions.misplaced_writes,
    trips=_may_upset_the_mask,
)


def _drops_the_mask(plan: Plan) -> bool:
    return plan.form.verbatim and plan.block.mask.bias is not None and not plan.form.attention_bias


PLAIN_MASK = RestrictionRule(
    code="plain_mask",
    message=lambda plan: (
        f"the mask must be causal with no padding, since {plan.kernel.target.name} is given no bias for this cache"
    ),
    applies=_drops_the_mask,
    count_faults=GuardConditions.entries_that_are_not_plain,
    trips=lambda step, bounds: not step.mask.all() or _may_upset_the_mask(step, bounds),
)


def _leaves_keys_unread(plan: Plan) -> bool:
    hides_later = plan.form.causal and plan.signature.new != 1
    return plan.form.verbatim and not _drops_the_mask(plan) and (hides_later or plan.block.is_static)


def _unread_keys_message(plan: Plan) -> str:
    if not plan.block.is_static:
        return "the model's own mask must hide later tokens, from padded tokens too"
    return f"the mask must hide every slot after {'each token' if plan.form.causal else 'the last new token'}"


UNREAD_KEYS = RestrictionRule(
    code="unread_keys",
    message=_unread_keys_message,
    applies=_leaves_keys_unread,
    count_faults=GuardConditions.keys_out_of_reach,
    trips=lambda step, bounds: not step.valid.all() or _may_upset_the_mask(step, bounds),
)
LATER_SLOTS = RestrictionRule(
    code="later_slots",
    message=lambda plan: (
        "the static cache's slots after the new tokens come back as zeros, unless each past and its present are one "
        "buffer, so they must be written again before they are read"
    ),
    applies=lambda plan: plan.block.is_static and not plan.keeps_later_slots,
)
WINDOW_BUFFER = RestrictionRule(
    code="window_buffer",
    message=lambda plan: (
        f"each cache with a window of {plan.block.mask.window} must keep one length, of at least that, from the first "
        "step on, and the mask must count just the tokens that it has had"
    ),
    applies=lambda plan: plan.form.window_cache and plan.block.cache_kind is not StateKind.WINDOWED,
    trips=lambda step, bounds: is_odd(step, *_OTHER_WIDTHS),
)


def _lacks_chunks(plan: Plan) -> bool:
    return plan.block.has_past and plan.signature.new != 1 and not plan.kernel.can(Feature.CHUNK)


CHUNK = RestrictionRule(
    code="chunk",
    message=lambda plan: f"after a past, {plan.kernel.target.name} takes one new token a step",
    applies=_lacks_chunks,
    count_faults=GuardConditions.further_tokens_after_a_past,
    trips=lambda step, bounds: step.past > 0 and step.new > 1,
)


def _lacks_batch_chunks(plan: Plan) -> bool:
    if not plan.block.has_past or 1 in (plan.signature.batch, plan.signature.new):
        return False
    return not plan.form.query_seqlens and not plan.kernel.can(Feature.BATCH_CHUNK) and not _lacks_chunks(plan)


def _batch_chunk_message(plan: Plan) -> str:
    message = "several new tokens after a past need a batch of 1"
    newest = replace(plan.kernel, version=None)  # the caller's other devices keep the releases that it pins
    if newest.can(Feature.QUERY_SEQLENS) and takes_query_lengths(plan.form):
        return f"{message}. From onnxruntime 1.32, --ort-version 1.32 lifts this"
    return message


BATCH_CHUNK = RestrictionRule(
    code="batch_chunk",
    message=_batch_chunk_message,
    applies=_lacks_batch_chunks,
    count_faults=GuardConditions.further_tokens_in_a_batch,
    is_checked=lambda plan: plan.kernel.status(Feature.BATCH_CHUNK) != "error",
    raises_elsewhere=lambda plan: plan.kernel.status(Feature.BATCH_CHUNK) == "error",
    trips=lambda step, bounds: step.past > 0 and step.new > 1 and step.batch > 1,
)


def _cache_history_message(plan: Plan) -> str:
    if plan.history is History.UNPADDED:
        return f"after a past, a cache that grows may have no padding. {_ANY}, or with --layout genai for genai alone"
    if not plan.block.has_past:
        return "each row's presents lack its padding, so only a graph that was fused alike can continue from them"
    return "the cache must come from this model, and the mask's past columns must not change between steps"


def _has_another_history(plan: Plan) -> bool:
    """True if the cache is not laid out as the original's. In a merged decoder, only the cached branch reports it."""
    is_prompts_graph = plan.compacts and plan.block.scope.owner is None
    return plan.history not in (History.SAME, History.RESTORED) and (plan.block.has_past or is_prompts_graph)


CACHE_HISTORY = RestrictionRule(
    code="cache_history",
    message=_cache_history_message,
    applies=_has_another_history,
    count_faults=GuardConditions.padding_in_a_growing_cache,
    is_checked=lambda plan: plan.history is History.UNPADDED,
    trips=lambda step, bounds: is_odd(step, Oddity.GIVEN_CACHE),
    may_trip_guard=lambda step: step.past > 0 and not step.mask.all(),
)
GROWING_CACHE = RestrictionRule(
    code="growing_cache",
    message=lambda plan: (
        f"{plan.kernel.target.name} never reads a past, so each cache must be a buffer with room for the whole mask, "
        "to which its present is bound"
    ),
    applies=lambda plan: plan.block.has_past and plan.kernel.status(Feature.GROWING_CACHE) == "wrong",
    raises_elsewhere=lambda plan: plan.form.guard,
)
RELEASE = RestrictionRule(
    code="release",
    message=lambda plan: (
        "its window is written for onnxruntime before 1.24, and a later release counts it otherwise. Fuse it again "
        "with that release as --ort-version"
    ),
    applies=lambda plan: plan.newest is not None,
    raises_elsewhere=lambda plan: plan.form.guard,
)

# In the order in which guards run, so the first fault is the one that is reported.
RESTRICTIONS = (
    ONE_TOKEN,
    BINARY_MASK,
    CACHE_LENGTHS,
    MASK_WIDTH,
    SPARE_SLOTS,
    NO_PADDING,
    RIGHT_PADDING,
    NEW_PADDING,
    PADDED_PAST,
    WINDOW_GAP,
    PROMPT_POSITIONS,
    POSITIONS,
    MAX_POSITIONS,
    CAUSAL_BIAS,
    HIDDEN_PADDING,
    WRITE_SLOTS,
    UNREAD_KEYS,
    PLAIN_MASK,
    CHUNK,
    BATCH_CHUNK,
    SHORT_TABLE,
    BLIND_TOKENS,
    CACHE_HISTORY,
    COUNTED_MASK,
    BATCH_ANGLES,
    STALE_KEYS,
    GRAPH_CAPTURE,
    LATER_SLOTS,
    WINDOW_BUFFER,
    GROWING_CACHE,
    RELEASE,
)


def restrictions_of(plan: Plan) -> list[RestrictionRule]:
    return [each for each in RESTRICTIONS if each.applies(plan)]


def without_repeats(described: list[report.Restriction]) -> tuple[report.Restriction, ...]:
    """The restrictions of several layers, each once. A release lifts the limit on chunks only if it does so for all."""
    chunks = sorted((each for each in described if each.code == BATCH_CHUNK.code), key=lambda each: len(each.message))
    return tuple(each for each in dict.fromkeys(described) if each.code != BATCH_CHUNK.code or each == chunks[0])


def guards_of(plan: Plan) -> list[RestrictionRule]:
    return [each for each in restrictions_of(plan) if each.is_guarded(plan)]
