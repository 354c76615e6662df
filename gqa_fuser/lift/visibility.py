"""Which keys a `Mask` lets a token see, and whether a bias that was observed agrees.

A key is visible if it is not later than the query, not padding, and within the window.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import HIDDEN, Mask
from gqa_fuser.probe.step import Step

# A window may be written with < or <=, and with or without the token itself. Each moves its constant by one.
_WINDOW_SLACK = 2
# A token sees nothing if its best key is this low. One or two additions of HIDDEN to a whole row cancel in the Softmax.
SEES_NOTHING = 3 * HIDDEN
# How far a later key must lie below the best earlier one. A little short of HIDDEN, to leave room for a relative bias.
LATER_KEY_GAP = 0.9 * HIDDEN
_NEAR = 2  # tokens
_SUM_TOLERANCE = 1e-5  # relative: a few roundings in float32
_SUM_FLOOR = 1e-2  # absolute: the same, of terms as large as HIDDEN that cancel


def visible(mask: Mask, step: Step) -> Array:
    """Which keys each new token may see under this mask, as booleans of [batch, new, total]."""
    unpadded_bt = step.mask != 0
    slots_bt = np.broadcast_to(np.arange(step.total), step.mask.shape)
    visible_bst = slots_bt[:, None, :] <= slots_bt[:, step.past :, None]
    if mask.padded:
        visible_bst = visible_bst & unpadded_bt[:, None, :]
    if mask.window:
        places_bt = unpadded_bt.cumsum(axis=1) if mask.window_skips_padding else slots_bt
        distances_bst = places_bt[:, step.past :, None] - places_bt[:, None, :]
        visible_bst = visible_bst & (distances_bst < mask.window)
    return np.asarray(visible_bst)


def is_edge_of_window(distance: int, window: int | None) -> bool:
    """Whether the window accounts for a change of the mask at this distance between query and key."""
    return window is not None and abs(distance - window) <= _WINDOW_SLACK


@dataclass(frozen=True)
class SeenBias:
    """What a layer adds to its scores at one step."""

    step: Step
    bias_bhst: Array

    def is_causal(self, padded: bool) -> bool:
        """Whether each token attends to some key, and to no later one."""
        earlier_b1st = visible(Mask(padded=False), self.step)[:, None]
        best_earlier_bhs = np.where(earlier_b1st, self.bias_bhst, -np.inf).max(axis=-1)
        best_later_bhs = np.where(earlier_b1st, -np.inf, self.bias_bhst).max(axis=-1)
        with np.errstate(invalid="ignore", over="ignore"):
            sees_some_bhs = best_earlier_bhs > SEES_NOTHING
            hides_later_bhs = best_later_bhs <= best_earlier_bhs + LATER_KEY_GAP
        return self._holds_for_queries(sees_some_bhs & hides_later_bhs, padded)

    def shows_every_token(self, padded: bool) -> bool:
        """Whether each token attends to all the others, padding aside."""
        shown_bt = self.step.mask != 0 if padded else np.ones_like(self.step.mask, bool)
        return bool(((self.bias_bhst > HIDDEN) == shown_bt[:, None, None]).all())

    def hides_padding(self) -> bool:
        """Whether no unpadded token attends to a padded one."""
        unpadded_query = self.step.valid[:, None, :, None]
        padded_key = (self.step.mask == 0)[:, None, None, :]
        must_hide_bhst = np.broadcast_to(unpadded_query & padded_key, self.bias_bhst.shape)
        return bool((self.bias_bhst[must_hide_bhst] <= HIDDEN).all())

    def groups_zeros(self) -> bool:
        """Whether tokens whose entry is 0 attend to each other, as those of a segment with that number do.

        Many exports let a token that sees nothing see everything. So only tokens count that have a later key, which
        they do not see, and an unpadded one right before them, which no window hides.
        """
        step = self.step
        sees_bst = (self.bias_bhst > HIDDEN).any(axis=1)
        distance_st = np.arange(step.past, step.total)[:, None] - np.arange(step.total)
        if step.total > 1 and not step.valid.all() and (sees_bst == (distance_st == 0)).all():
            return True  # in a window of 1, that is all that they could do
        unpadded_b1t = (step.mask != 0)[:, None]
        sees_a_zero_bs = (sees_bst & ~unpadded_b1t & (distance_st > 0)).any(axis=-1)
        hides_later_bs = (~sees_bst & (distance_st < 0)).any(axis=-1)
        follows_a_token_bs = (unpadded_b1t & (distance_st > 0) & (distance_st <= _NEAR)).any(axis=-1)
        return bool((~step.valid & sees_a_zero_bs & hides_later_bs & follows_a_token_bs).any())

    def matches(self, mask: Mask) -> bool:
        """Whether the bias is 0 for the keys that the mask shows, and hides all others."""
        visible_b1st = visible(mask, self.step)[:, None]
        agrees_bhst = np.where(visible_b1st, self.bias_bhst == 0, self.bias_bhst <= HIDDEN)
        agrees_bhs = np.asarray(agrees_bhst.all(axis=-1))
        return self._holds_for_queries(agrees_bhs, mask.padded)

    def is_added_to(self, scores_bhst: Array, biased_bhst: Array) -> bool:
        """Whether biased = scores + bias, for each key that an unpadded token attends to."""
        best_bhs1 = self.bias_bhst.max(axis=-1, keepdims=True)
        with np.errstate(invalid="ignore", over="ignore"):
            matters_bhst = (self.bias_bhst > best_bhs1 + LATER_KEY_GAP) & (best_bhs1 > SEES_NOTHING)
            agrees_bhst = np.isclose(biased_bhst, scores_bhst + self.bias_bhst, rtol=_SUM_TOLERANCE, atol=_SUM_FLOOR)
        agrees_bhs = np.asarray((agrees_bhst | ~matters_bhst).all(axis=-1))
        return self._holds_for_queries(agrees_bhs, padded=True)

    def last_token_window(self) -> int | None:
        """How many keys the last token of the first row sees, if that is some but not all."""
        count = int((self.bias_bhst[0, 0, -1] > HIDDEN).sum())
        return count if 0 < count < self.step.total else None

    def _holds_for_queries(self, holds_bhs: Array, padded: bool) -> bool:
        """True if the condition holds for every query. If the layer reads the mask, padded queries do not count."""
        holds_bs = np.asarray(holds_bhs.all(axis=1))
        if padded:
            return bool(holds_bs[self.step.valid].all())
        return bool(holds_bs.all())
