"""Whether a step breaks a restriction, going by its wording. A code that is not here excuses nothing."""

import re
from dataclasses import dataclass

import numpy as np

from support.fuzz.case import Case
from support.fuzz.feeds import Feed
from support.fuzz.model import Interface

GUARD = re.compile(r"(?:gqa-fuser guard |Name:')\[(\w+)\]")
KERNEL_BATCH_CHUNK = "batch_size must be 1 when sequence_length > 1 and past context is given"
PREFIX = 4  # tokens that see each other, in the twist of that name


def code_raised(message):
    """The restriction that an error of onnxruntime names, if any."""
    if KERNEL_BATCH_CHUNK in message:
        return "batch_chunk"
    guard = GUARD.search(message)
    return guard[1] if guard else None


@dataclass(frozen=True)
class Moment:
    """One step of a feed."""

    case: Case
    interface: Interface
    feed: Feed
    number: int
    max_positions: int | None
    do_rotary: bool

    @property
    def step(self):
        return self.feed.steps[self.number]

    @property
    def pasts(self):
        """The length of each layer's cache."""
        if any(step.edits for step in self.feed.steps) or "static_cache" in self.case.oddities:
            return [self.step.past] * len(self.feed.pasts)
        seen = sum(step.new for step in self.feed.steps[: self.number])
        return [past + seen for past in self.feed.pasts]

    @property
    def gaps(self):
        """For each row, how often a token follows padding."""
        unpadded = self.step.unpadded
        return (unpadded[:, 1:] & ~unpadded[:, :-1]).sum(axis=1)

    @property
    def contradicts_the_declaration(self):
        """Caches with one name for their length are fed two. The model may raise then, and still must not be wrong."""
        declared_alike = not self.case.oddities & {"own_lengths", "anonymous_dims", "unrelated_dims"}
        return declared_alike and len(set(self.pasts)) > 1

    def positions(self, past):
        """Those by which the original turns the new tokens, in a layer with that past."""
        step = self.step
        positions = step.positions if self.case.variant.position_ids else past + np.arange(step.new)
        if "summed_positions" in self.case.oddities:
            sums = step.mask.astype(np.int64)[:, : step.unpadded.shape[1]].cumsum(axis=1)
            positions = np.maximum(sums - 1, 0)[:, -step.new :]
        return np.broadcast_to(positions + step.extras.get("position_offset", 0), step.tokens.shape)

    def may_raise(self, code):
        return (self.breaks(code) and code != "token_inputs") or (code == "spare_slots" and ambiguous_buffer(self))

    def breaks(self, code):
        return code in PREDICATES and bool(PREDICATES[code](self))


def one_token(moment):
    return moment.step.past > 0 and moment.step.new > 1


def batch_chunk(moment):
    return one_token(moment) and len(moment.step.tokens) > 1


def binary_mask(moment):
    return not np.isin(moment.step.mask, (0, 1)).all()


def cache_lengths(moment):
    return len(set(moment.pasts)) > 1


def mask_width(moment):
    """A single row for a whole batch has too few columns as well."""
    step = moment.step
    return any(step.mask.shape != (len(step.tokens), past + step.new) for past in moment.pasts)


def spare_slots(moment):
    """The inputs are those of a shared buffer, and the caller does not mean one."""
    return not moment.feed.capacity and any(moment.step.mask.shape[1] <= past for past in moment.pasts)


def ambiguous_buffer(moment):
    """A shared buffer, given to a model that takes the same inputs for a prefix or for a mask to broadcast."""
    extends = moment.case.oddities & {"extends_mask", "last_layer_extends"}
    return moment.feed.capacity and (extends or moment.step.mask.shape[1] == 1)


def new_padding(moment):
    step = moment.step
    return step.past > 0 and not step.unpadded[:, step.past :].all()


def counted_mask(moment):
    step = moment.step
    return step.mask.shape[1] > step.new and not step.mask[:, -1].all()


def padded_batch(moment):
    """Without a mask, the pad token is padding. Without guards, any batch may be."""
    step = moment.step
    return not step.unpadded.all() or not step.mask.all() or len(step.tokens) > 1


def graph_capture(moment):
    return not moment.step.unpadded.all(axis=1).any()


def token_inputs(moment):
    return bool(moment.step.one_row)


def later_slots(moment):
    return moment.number > 0 and moment.step.past != moment.feed.steps[moment.number - 1].unpadded.shape[1]


def shared_buffer(moment):
    return bool(moment.feed.capacity)


def right_padding(moment):
    step = moment.step
    if not step.unpadded[:, 0].all():
        return True
    if step.past == 0:
        return moment.gaps.any()
    return not step.unpadded[:, step.past :].all() or (moment.gaps > 1).any()


def padded_past(moment):
    step = moment.step
    return "new_keys_only" in moment.case.oddities and not step.unpadded[:, : step.past].all()


def window_gap(moment):
    window = moment.case.variant.window
    return window and moment.gaps.any() and moment.step.unpadded.shape[1] > window


def positions(moment):
    """Each layer counts what it can see: its own cache, one token in a mask of one column, no padding without one."""
    step = moment.step
    for layer, past in enumerate(moment.pasts):
        unpadded = step.unpadded if moment.case.reads_mask(layer) else np.ones_like(step.unpadded)
        is_token = unpadded[:, step.past :]
        shown = min(past + step.new, max(step.mask.shape[1], step.new))
        counted = unpadded[:, -shown:].cumsum(axis=1)[:, -step.new :] - 1
        if (moment.positions(past) != counted)[is_token].any():
            return True
    return False


def max_positions(moment):
    rows = moment.max_positions
    if rows is None:
        return False
    if moment.do_rotary and moment.step.unpadded.shape[1] > rows:
        return True
    return any(moment.positions(past).max() >= rows for past in moment.pasts)


def causal_bias(moment):
    step = moment.step
    if moment.interface.mask_constants & step.extras.keys():
        return True
    by_twist = {
        "lookahead": step.new > 1,
        "prefix": step.new > 1 and min(moment.pasts) < PREFIX - 1,
        "ignores_padding": not step.unpadded.all(),
    }
    return by_twist.get(moment.case.variant.twist, False)


def plain_mask(moment):
    has_segments = "segments" in moment.case.oddities and len(np.unique(moment.step.mask)) > 1
    return moment.step.extras.get("extra", np.zeros(1)).any() or not moment.step.unpadded.all() or has_segments


def unread_keys(moment):
    """In a sum of masks, a padded token with only padding in its window sees later tokens as well as any other."""
    step = moment.step
    if "static_cache" in moment.case.oddities:  # there even a single token has later slots
        return moment.case.spelling.mask == "arithmetic" and not step.mask[:, step.past :][:, : step.new].all()
    return moment.case.spelling.mask == "arithmetic" and step.new > 1 and not step.unpadded[:, step.past :].all()


def cache_history(moment):
    """A given cache without padding is one that the model could have made."""
    step = moment.step
    past_columns = step.unpadded[:, : step.past]
    if moment.number == 0:
        return not past_columns.all()
    return bool(step.edits) or not np.array_equal(past_columns, moment.feed.steps[moment.number - 1].unpadded)


def growing_cache(moment):
    return not moment.feed.capacity


PREDICATES = {
    predicate.__name__: predicate
    for predicate in (
        one_token,
        batch_chunk,
        binary_mask,
        cache_lengths,
        mask_width,
        spare_slots,
        right_padding,
        padded_past,
        window_gap,
        positions,
        max_positions,
        causal_bias,
        plain_mask,
        unread_keys,
        cache_history,
        growing_cache,
        new_padding,
        counted_mask,
        padded_batch,
        graph_capture,
        later_slots,
        token_inputs,
        shared_buffer,
    )
}
