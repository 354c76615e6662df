"""The comparison of an unfused model with the model that it came from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.inlining import MASK_WIDTH
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.lower.risks import IGNORED_POSITIONS
from gqa_fuser.options import Progress
from gqa_fuser.probe.step import Step
from gqa_fuser.report import Restriction, Scenario
from gqa_fuser.runtime.session import CannotRun, small_session
from gqa_fuser.unfusing.differences import NEW_PADDING, PADDED_STATE, PROMPT_POSITIONS
from gqa_fuser.verification.comparison import Comparison, Measure
from gqa_fuser.verification.distance import largest_error
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.odd_feeds import Oddity, is_odd
from gqa_fuser.verification.reduced_model import is_large, reduced_model
from gqa_fuser.verification.rewrite_check import Compared, check_whole
from gqa_fuser.verification.runner import RunOutputs
from gqa_fuser.verification.scenarios import RIGHT_PADDED, Risk, ScenarioSpec

_ONE_RUN = "made-up inputs"
_ROWS = 2
_OTHER_CACHES = (Oddity.UNEQUAL_CACHES, Oddity.LONGER_CACHE)


def check(
    original: Facts,
    unfused: Facts,
    restrictions: Sequence[Restriction],
    grouped: Sequence[ExistingGqa],
    progress: Progress,
) -> Compared:
    """Raises VerificationError if the models differ. `grouped` are the GroupQueryAttention nodes that were replaced."""
    if original.signature.tokens is None:
        return _check_one_run(original, unfused)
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


def _check_one_run(original: Facts, unfused: Facts) -> Compared:
    """For a graph that takes no tokens, such as an audio encoder: compare one run on made-up inputs."""
    narrow = is_large(original.index.model) or is_large(unfused.index.model)
    before, after = (ModelSession(facts, widened=True, needs_tokens=False) for facts in (original, unfused))
    measure = Comparison(before, after, (), lambda stage, done, total: None).measure
    with attempt("to compare the whole models") as outcome:
        expected = _outputs(before, reduced_model(original, narrow))
        if not expected or not all(np.isfinite(each).all() for each in expected):
            raise CannotRun("the original gives no finite numbers on made-up inputs")
        result = reduced_model(unfused, narrow)
        try:
            error = max(map(partial(_error, measure), expected, _outputs(after, result)))
        except CannotRun as failure:
            raise _failure(failure.found) from failure
        if not error <= measure.tolerance:
            raise _failure(f"the error is {error:.1e}")
        subject = "a copy of the whole model with narrow weights" if narrow else "the whole model"
        return Compared((Scenario(_ONE_RUN, "ok", error),), f"{subject} agrees to {error:.1e} on {_ONE_RUN}")
    return Compared((), f"the whole model was NOT compared: {outcome.reason}")


def _outputs(model: ModelSession, reduced: bytes) -> list[Array]:
    feeds = model.feeds(Step.plain(_ROWS, 1, 0), np.zeros((_ROWS, 1), np.int64), {})
    outputs = small_session(reduced).run(feeds)
    return [each.astype(np.float32) for each in outputs if isinstance(each, np.ndarray) and each.dtype.kind != "O"]


def _error(measure: Measure, expected: Array, found: Array) -> float:
    if expected.shape != found.shape or not np.isfinite(found).all():
        return math.inf
    gaps = np.abs(found - expected).ravel() / (np.abs(expected).max(initial=0) or 1)
    return float(np.quantile(gaps, measure.quantile)) if gaps.size else 0.0


def _failure(found: str) -> VerificationError:
    return VerificationError(
        f"Verification failed for the whole model, on {_ONE_RUN}: {found}. "
        "Nothing was written. Report this as a fault in gqa-fuser."
    )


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
