"""The comparison of an unfused model with the model that it came from."""

from __future__ import annotations

from functools import cached_property

from gqa_fuser.facts.inference import Facts
from gqa_fuser.options import Progress
from gqa_fuser.ort.session import CannotRun
from gqa_fuser.passes.unfuse.differences import MASK_WIDTH, PADDED_STATE, carries_padding, reads_one_position
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.compare import largest_error
from gqa_fuser.verification.odd_feeds import Oddity, is_odd
from gqa_fuser.verification.player import Played
from gqa_fuser.verification.rewritten import Compared, check_whole
from gqa_fuser.verification.risks import Risk
from gqa_fuser.verification.scripts import RIGHT_PADDED, Script
from gqa_fuser.verification.whole import Comparison


def check(original: Facts, unfused: Facts, had_grouped: bool, progress: Progress) -> Compared:
    """Raises VerificationError if they differ. `had_grouped` is whether GroupQueryAttention was replaced."""
    if original.signature.tokens is None:
        return Compared((), "the whole model was NOT compared: no input holds a batch of tokens or embeddings")
    risks = [Risk(MASK_WIDTH.message, MASK_WIDTH.enforced, _has_another_width)]
    if had_grouped and carries_padding(original):
        risks.append(Risk(PADDED_STATE.message, PADDED_STATE.enforced, _is_padded))
    return check_whole(original, unfused, risks, progress, _WithItsInput if had_grouped else Comparison)


def _is_padded(step: Step) -> bool:
    return not step.mask.all()


def _has_another_width(step: Step) -> bool:
    return is_odd(step, Oddity.ONE_COLUMN, Oddity.WIDE_MASK, Oddity.UNEQUAL_CACHES)


class _WithItsInput(Comparison):
    """A node that only counts the mask is right on right padding, so there the input itself is the reference.

    On any other padding it is wrong. The reference is then each row alone, if that is what the input gives on right
    padding too. It is not if the input numbers padded slots, or ignores its mask.
    """

    def has_a_reference(self, script: Script) -> bool:
        counts_on = script.is_right_padded and script.positions != "restarted"
        if not counts_on and any(map(reads_one_position, self.before.grouped_nodes)):
            return False
        if self.original_ignores_padding and script.oddity:
            return script.oddity is Oddity.OTHER_INPUTS
        return not script.is_padded or not self.scales_by_the_batch

    def _play_original(self, script: Script) -> Played:
        player = self.before.player
        if not self.original_ignores_padding or script.is_right_padded:
            return player.play(script)
        if not self._treats_rows_alone:
            raise CannotRun("it takes right padding only")
        return player.play_rows_alone(script)

    @cached_property
    def _treats_rows_alone(self) -> bool:
        player = self.before.player
        script = self.before.fitted(RIGHT_PADDED)
        return largest_error(player.play_rows_alone(script), player.play(script)) <= self.measure.tolerance
