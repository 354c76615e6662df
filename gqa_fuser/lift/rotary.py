"""From a turn to a `Rotary`. A turn is a rotation if both channels of each pair share one angle."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Rotary, Selection
from gqa_fuser.lift.angles import AngleProbe
from gqa_fuser.lift.coefficients import coefficient_id
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.positions import read_positions, table_rows
from gqa_fuser.lift.switch import read_switch
from gqa_fuser.lift.turn import Turn, partners
from gqa_fuser.probe.audit.labels import label_shape
from gqa_fuser.probe.audited import CHANNELS

_Labelled = AngleProbe[dict[Tensor, Array]]


def turn_id(context: Context, turn: Turn) -> tuple[object, ...]:
    """Equal for turns that do the same."""
    factors = [(coefficient_id(context, each.tensor), each.arrangement, each.columns) for each in (turn.cos, turn.sin)]
    return turn.dims, turn.interleaved, turn.signs, *factors


def read_rotary(context: Context, turn: Turn) -> Rotary:
    """(x, y) -> (x cos - y sin, y cos + x sin) on each pair. Layers that turn alike get the same object."""
    return context.once(("rotary", turn_id(context, turn)), lambda: _describe(context, turn))


def _describe(context: Context, turn: Turn) -> Rotary:
    probe = AngleProbe(context, turn, CHANNELS)
    if not probe.observe(context.steps):
        raise Refuse(Code.NO_MATCH, "the angles cannot be computed at any of the sizes that were tried")
    _require_one_angle_per_pair(probe, turn)
    numbering = None
    with attempt(f"'{turn.cos.tensor.name}' as a function of the position alone") as by_position:
        numbering = read_positions(context, turn)
    switch = None
    if numbering is None:
        with attempt(f"'{turn.cos.tensor.name}' as one of two such functions"):
            switch = read_switch(context, turn)

    channels = np.arange(turn.dims)
    second_of_pair = channels[channels > partners(turn.dims, turn.interleaved)].tolist()
    return Rotary(
        dims=turn.dims,
        interleaved=turn.interleaved,
        cos=_narrowed(turn.cos, second_of_pair),
        sin=_narrowed(turn.sin, second_of_pair),
        signs=tuple(turn.signs[channel] for channel in second_of_pair),
        identity=turn_id(context, turn),
        positions=numbering.positions if numbering else None,
        varies=by_position.reason,
        rows=table_rows(probe),
        binary=numbering is not None and numbering.binary,
        switch=switch,
    )


def _narrowed(selection: Selection, channels: list[int]) -> Selection:
    return replace(selection, columns=tuple(selection.columns[channel] for channel in channels))


def _require_one_angle_per_pair(probe: _Labelled, turn: Turn) -> None:
    """cos[d] = cos[partner of d], and sin[d] = -sin[partner of d], for every input."""
    partner_d = partners(turn.dims, turn.interleaved)
    cos_bsd = _labels(probe, turn.cos)
    if not np.array_equal(cos_bsd, cos_bsd[..., partner_d]):
        raise Refuse(Code.NO_MATCH, "the two channels of a pair are not proven to have the same cosine")
    sin_bsd = _labels(probe, turn.sin) * np.array(turn.signs).astype(np.uint64)
    if not np.array_equal(sin_bsd, -sin_bsd[..., partner_d]):
        raise Refuse(Code.NO_MATCH, "the two channels of a pair are not proven to have opposite sines")


def _labels(probe: _Labelled, selection: Selection) -> Array:
    """As [batch, new, turned channels]. Without labels for its channels, a column is only known to equal itself."""
    signature = probe.context.signature
    arrangement = selection.arrangement
    batch, new = label_shape((signature.batch if arrangement.batched else 1, signature.new))
    labels = probe.proof[selection.tensor]
    if labels.size != batch * new * arrangement.width:
        return np.array([[selection.columns]], np.uint64) + np.uint64(1)
    return arrangement.tokens(labels, batch)[:, :, selection.columns]
