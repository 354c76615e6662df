"""The comparison of an unfused model with the model that it came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.inlining import MASK_WIDTH
from gqa_fuser.lower.risks import IGNORED_POSITIONS
from gqa_fuser.options import Progress
from gqa_fuser.probe.step import Step
from gqa_fuser.report import Restriction
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.unfusing.differences import NEW_PADDING, PADDED_STATE, PROMPT_POSITIONS
from gqa_fuser.verification.comparison import Comparison
from gqa_fuser.verification.distance import largest_error
from gqa_fuser.verification.odd_feeds import Oddity, is_odd
from gqa_fuser.verification.rewrite_check import Compared, check_whole
from gqa_fuser.verification.runner import RunOutputs
from gqa_fuser.verification.scenarios import RIGHT_PADDED, Risk, ScenarioSpec

_OTHER_CACHES = (Oddity.UNEQUAL_CACHES, Oddity.LONGER_CACHE)


def check(
    original: Facts,
    unfused: Facts,
    restrictions: Sequence[Restriction],
    grouped: Sequence[ExistingGqa],
    progress: Progress,
) -> Compared:
    """Raises VerificationError if the models differ. `grouped` are the GroupQueryAttention nodes that were replaced."""
    trips: dict[Restriction, Callable[[Step], bool]] = {
        PADDED_STATE: lambda step: not step.mask.all(),
        NEW_PADDING: lambda step: step.past > 0 and not step.valid.all(),
        PROMPT_POSITIONS: lambda step: step.has_other_prompt_positions,
    }
    risks = [Risk(each.message, each.enforced, trips[each]) for each in restrictions if each in trips]
    # onnxruntime plans its memory by the repaired dimensions, and may then raise on an input that defies them.
    risks.append(Risk(Oddity.ONE_ROW.value, True, lambda step: is_odd(step, Oddity.ONE_ROW)))
    risks.append(Risk(MASK_WIDTH.message, MASK_WIDTH.enforced, _has_another_width))
    if any(layer.ignores_positions for layer in grouped):
        risks.append(IGNORED_POSITIONS)
    return check_whole(original, unfused, risks, progress, _WithItsInput if grouped else Comparison)


def _has_another_width(step: Step) -> bool:
    return is_odd(step, Oddity.ONE_COLUMN, Oddity.SHORT_MASK, Oddity.WIDE_MASK, *_OTHER_CACHES)


class _WithItsInput(Comparison):
    """A comparison with an input whose nodes may only count the mask. On right padding, the input is the reference.

    On any other padding it is wrong. The reference is then each row alone, if that is what the input gives on right
    padding too. It is not if the input numbers padded slots, or ignores its mask.
    """

    def runnable_scenarios(self, scenarios: Sequence[ScenarioSpec]) -> list[ScenarioSpec]:
        record = self.after.facts.fusion
        is_counting = record is not None and record.counts_mask and self._has_a_growing_cache
        ragged = [replace(each, shared=False) for each in scenarios if each.masks == "ragged" and is_counting]
        return [*super().runnable_scenarios(scenarios), *map(self.before.fitted, ragged)]

    @property
    def _has_a_growing_cache(self) -> bool:
        return bool(self.before.signature.presents) and not isinstance(self.before.signature.past, int)

    def has_a_reference(self, scenario: ScenarioSpec) -> bool:
        if self.original_ignores_padding and scenario.oddity:
            return scenario.oddity is Oddity.OTHER_INPUTS
        return not scenario.is_padded or not self.scales_by_the_batch

    def _run_original(self, scenario: ScenarioSpec) -> RunOutputs:
        runner = self.before.runner
        if scenario.rows_are_requests:
            return runner.run_scenario(replace(scenario, masks="ragged"))
        if not self.original_ignores_padding or scenario.is_right_padded:
            return runner.run_scenario(scenario)
        if not self._treats_rows_alone:
            raise CannotRun("it takes right padding only")
        return runner.run_rows_alone(scenario)

    @cached_property
    def _treats_rows_alone(self) -> bool:
        runner = self.before.runner
        scenario = self.before.fitted(RIGHT_PADDED)
        return largest_error(runner.run_rows_alone(scenario), runner.run_scenario(scenario)) <= self.measure.tolerance
