"""From a turn to a `Rotary`. A turn is a rotation if both channels of each pair share one angle."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gqa_fuser.facts.signature import Role
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.passes.attention.block import Rotary, Selection
from gqa_fuser.passes.attention.lift.angles import AngleProbe, agree
from gqa_fuser.passes.attention.lift.coefficients import coefficient_id
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.positions import read_positions, table_rows
from gqa_fuser.passes.attention.lift.turn import Turn, partners
from gqa_fuser.probe.audit import landmarks
from gqa_fuser.probe.step import Step

_TOKENS_FROM_LANDMARK = 3  # reaches past a threshold that is off by one or two from its constant


def turn_id(context: Context, turn: Turn) -> tuple[object, ...]:
    """Equal for turns that do the same."""
    factors = [(coefficient_id(context, each.tensor), each.arrangement, each.columns) for each in (turn.cos, turn.sin)]
    return turn.dims, turn.interleaved, turn.signs, *factors


def read_rotary(context: Context, turn: Turn) -> Rotary:
    """(x, y) -> (x cos - y sin, y cos + x sin) on each pair. Layers that turn alike get the same object."""
    return context.once(("rotary", turn_id(context, turn)), lambda: _describe(context, turn))


def _describe(context: Context, turn: Turn) -> Rotary:
    probe = AngleProbe(context, turn)
    _require_known_inputs(probe)
    rows = table_rows(probe)
    _require_one_angle_per_pair(probe, turn, rows)
    positions = None
    with attempt(f"'{turn.cos.tensor.name}' as a function of the position alone") as by_position:
        positions = read_positions(probe)

    channels = np.arange(turn.dims)
    second_of_pair = channels[channels > partners(turn.dims, turn.interleaved)].tolist()
    return Rotary(
        dims=turn.dims,
        interleaved=turn.interleaved,
        cos=_narrowed(turn.cos, second_of_pair),
        sin=_narrowed(turn.sin, second_of_pair),
        signs=tuple(turn.signs[channel] for channel in second_of_pair),
        identity=turn_id(context, turn),
        positions=positions,
        varies=by_position.reason,
        rows=rows,
    )


def _narrowed(selection: Selection, channels: list[int]) -> Selection:
    return replace(selection, columns=tuple(selection.columns[channel] for channel in channels))


def _require_known_inputs(probe: AngleProbe) -> None:
    """Probes cannot vary an input whose meaning is unknown."""
    for tensor in probe.inputs:
        if probe.context.signature.roles[tensor] not in (Role.POSITIONS, Role.MASK, Role.SLOTS, Role.BRANCH):
            raise Refuse(Code.LAYOUT, f"the angles depend on the input '{tensor.name}', whose meaning is unknown")


def _require_one_angle_per_pair(probe: AngleProbe, turn: Turn, rows: int | None) -> None:
    """cos[d] = cos[partner of d], and sin[d] = -sin[partner of d]."""
    seen = probe.observe(_telling_steps(probe, rows))
    if not seen:
        raise Refuse(Code.LAYOUT, "the angles cannot be computed at any of the sizes that were tried")
    partner_d = partners(turn.dims, turn.interleaved)
    for angles in seen:
        if not agree(angles.cos_bsd, angles.cos_bsd[..., partner_d]):
            raise Refuse(Code.LAYOUT, "the two channels of a pair have different cosines")
        if not agree(angles.sin_bsd, -angles.sin_bsd[..., partner_d]):
            raise Refuse(Code.LAYOUT, "the two channels of a pair do not have opposite sines")


def _telling_steps(probe: AngleProbe, rows: int | None) -> Iterator[Step]:
    """The ordinary steps, all rows of the table, and each position at which the angles might switch."""
    context = probe.context
    yield from context.steps
    if rows:
        yield context.step(1, rows, 0)
    for landmark in sorted(landmarks(probe.cut)):
        if landmark < MAX_POSITIONS:
            step = context.step(1, _TOKENS_FROM_LANDMARK, landmark)
            # A model that fixes its past is still given positions from the landmark on.
            yield Step(step.mask, step.positions + (landmark - step.past))
