"""The comparison of an unfused model with the model that it came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from gqa_fuser.facts.inference import Facts
from gqa_fuser.options import Progress
from gqa_fuser.ort.session import CannotRun
from gqa_fuser.passes.unfuse.differences import NEW_PADDING, PADDED_STATE, PROMPT_POSITIONS
from gqa_fuser.passes.written import MASK_WIDTH
from gqa_fuser.probe.step import Step
from gqa_fuser.report import Restriction
from gqa_fuser.verification.compare import largest_error
from gqa_fuser.verification.odd_feeds import Oddity, is_odd
from gqa_fuser.verification.player import Played
from gqa_fuser.verification.rewritten import Compared, check_whole
from gqa_fuser.verification.risks import Risk
from gqa_fuser.verification.scripts import RIGHT_PADDED, Script
from gqa_fuser.verification.whole import Comparison

_OTHER_CACHES = (Oddity.UNEQUAL_CACHES, Oddity.LONGER_CACHE)


def check(
    original: Facts, unfused: Facts, restrictions: Sequence[Restriction], had_grouped: bool, progress: Progress
) -> Compared:
    """Raises VerificationError if they differ. `had_grouped` is whether GroupQueryAttention was replaced."""
    if original.signature.tokens is None:
        return Compared((), "the whole model was NOT compared: no input holds a batch of tokens or embeddings")
    trips: dict[Restriction, Callable[[Step], bool]] = {
        PADDED_STATE: lambda step: not step.mask.all(),
        NEW_PADDING: lambda step: step.past > 0 and not step.valid.all(),
        PROMPT_POSITIONS: lambda step: step.has_other_prompt_positions,
    }
    risks = [Risk(each.message, each.enforced, trips[each]) for each in restrictions if each in trips]
    # onnxruntime plans its memory by the repaired dimensions, and may then raise on an input that defies them.
    risks.append(Risk(Oddity.ONE_ROW.value, True, lambda step: is_odd(step, Oddity.ONE_ROW)))
    risks.append(Risk(MASK_WIDTH.message, MASK_WIDTH.enforced, _has_another_width))
    return check_whole(original, unfused, risks, progress, _WithItsInput if had_grouped else Comparison)


def _has_another_width(step: Step) -> bool:
    return is_odd(step, Oddity.ONE_COLUMN, Oddity.SHORT_MASK, Oddity.WIDE_MASK, *_OTHER_CACHES)


class _WithItsInput(Comparison):
    """A node that only counts the mask is right on right padding, so there the input itself is the reference.

    On any other padding it is wrong. The reference is then each row alone, if that is what the input gives on right
    padding too. It is not if the input numbers padded slots, or ignores its mask.
    """

    def playable(self, scripts: Sequence[Script]) -> list[Script]:
        record = self.after.facts.recorded.record
        is_counting = record is not None and record.counts_mask and self._has_a_growing_cache
        ragged = [replace(each, shared=False) for each in scripts if each.masks == "ragged" and is_counting]
        return [*super().playable(scripts), *map(self.before.fitted, ragged)]

    @property
    def _has_a_growing_cache(self) -> bool:
        return bool(self.before.signature.presents) and not isinstance(self.before.signature.past, int)

    def has_a_reference(self, script: Script) -> bool:
        if self.original_ignores_padding and script.oddity:
            return script.oddity is Oddity.OTHER_INPUTS
        return not script.is_padded or not self.scales_by_the_batch

    def _play_original(self, script: Script) -> Played:
        player = self.before.player
        if script.rows_are_requests:
            return player.play(replace(script, masks="ragged"))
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
