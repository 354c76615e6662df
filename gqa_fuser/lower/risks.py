"""The restrictions of a layer or of a whole model, as verification needs them."""

from __future__ import annotations

from collections.abc import Sequence

from gqa_fuser import report
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.lower.plan import Plan
from gqa_fuser.lower.restrictions import (
    BATCH_CHUNK,
    COUNTED_MASK,
    PADDED_BATCH,
    RESTRICTIONS,
    WINDOW_BUFFER,
    Bounds,
    restrictions_of,
)
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.odd_feeds import Oddity, is_odd
from gqa_fuser.verification.scenarios import Risk


def layer_risks(plan: Plan) -> list[Risk]:
    described = [each.describe(plan) for each in restrictions_of(plan)]
    numbers_slots = plan.block.rotary is not None and plan.block.rotary.positions != "input"
    has_positions = plan.signature.positions is not None
    angle_change = plan.angle_change.length if plan.angle_change else None
    bounds = Bounds(plan.block.mask.window, plan.form.max_positions, has_positions, numbers_slots, angle_change)
    risks = _risks(described, bounds, [plan.form])
    if plan.input_ignores_positions:
        risks.append(IGNORED_POSITIONS)
    if plan.compacts:
        risks.append(Risk("a later pass moves its tokens", enforced=False, is_tripped_by=_needs_moves))
    return risks


def _has_other_positions(step: Step) -> bool:
    return bool((step.positions != Step.of(step.mask, step.new).positions)[step.valid].any())


IGNORED_POSITIONS = Risk("the input ignores the position ids", enforced=False, is_tripped_by=_has_other_positions)


def _needs_moves(step: Step) -> bool:
    return bool((step.valid[:, 1:] & ~step.valid[:, :-1]).any())


def model_risks(facts: Facts) -> list[Risk] | None:
    """The risks that follow from the model's record. None for a model that gqa-fuser did not write."""
    fusion = facts.fusion
    if fusion is None:
        return None
    forms = [layer.form for layer in fusion.layers if layer.form]
    window = min((form.local_window_size for form in forms if form.local_window_size), default=None)
    traits = {trait for layer in fusion.layers for trait in layer.traits}
    numbers_slots = not traits.isdisjoint({Trait.POSITIONS_COUNT_PADDING, Trait.POSITIONS_SKIP_PADDING})
    has_positions = facts.signature.positions is not None
    bounds = Bounds(window, fusion.max_positions, has_positions, numbers_slots, fusion.angle_change)
    risks = _risks(list(fusion.restrictions), bounds, forms)
    if not any(each.code == "token_inputs" and each.enforced for each in fusion.restrictions):
        risks.append(Risk("positions of one row", False, lambda step: is_odd(step, Oddity.ONE_ROW)))
    if fusion.input_ignores_positions:
        risks.append(IGNORED_POSITIONS)
    if any(each.code == PADDED_BATCH for each in fusion.restrictions):
        risks.append(
            Risk(PADDED_BATCH, enforced=True, is_tripped_by=lambda step: step.batch > 1 or not step.mask.all())
        )
    return risks


def _risks(described: list[report.Restriction], bounds: Bounds, forms: Sequence[report.Form]) -> list[Risk]:
    """The risks of these restrictions, and of the limits that only keep a scenario from being compared."""
    known = {each.code: each for each in RESTRICTIONS if each is not BATCH_CHUNK}
    risks = [known[each.code].risk(each, bounds) for each in described if each.code in known]
    implied = (
        # The limit of the provider that verification runs on, whatever the target does with such steps.
        (BATCH_CHUNK, True, not forms or not all(form.query_seqlens for form in forms)),
        # The reference of an original that counts the mask is each row alone, in which a 0 is padding.
        (COUNTED_MASK, False, any(form.counted for form in forms)),
        (WINDOW_BUFFER, False, any(form.window_cache for form in forms)),
    )
    for restriction, enforced, applies in implied:
        if applies:
            risks.append(restriction.risk(report.Restriction(restriction.code, restriction.code, enforced), bounds))
    return risks
