"""Prove that a `Rotation` is RoPE, and find what its angles depend on.

It is RoPE if both channels of each pair share one angle. A table can hold the angles if they depend on the position
alone. LongRoPE needs two tables, and a switch between them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from gqa_fuser.analysis.size import product
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.limits import SHORTEST_TABLE
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Choice, Rotary, Selection, Switch
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.rotation import Rotation, coefficient_id, partners
from gqa_fuser.probe.audit import landmarks
from gqa_fuser.probe.audit.labels import label_shape
from gqa_fuser.probe.audited import CHANNELS, CHOICE, POINTWISE, Audit
from gqa_fuser.probe.step import Positions, Step, at_runnable_steps

T = TypeVar("T")

_TOLERANCE = 1e-6  # absolute: a few roundings in float32 of a cosine or a sine

_NEAR = SHORTEST_TABLE - 1  # positions that any table has
# (batch, new, past): a chunk after a past, a prompt and a single token, each up to the last near position.
# Some graphs run only one row.
_SCRAMBLED_SIZES = ((3, 5, _NEAR - 5), (2, _NEAR, 0), (2, 1, _NEAR - 1), (1, _NEAR, 0), (1, 5, _NEAR - 5))
_SHARE_UNPADDED = 0.7  # leaves enough tokens to compare, and enough padding to tell the numberings apart

# A short table goes on for this many times the switch's length, since padding can make a mask wider than that.
_SHORT_MARGIN = 2


def rotation_id(context: Context, rotation: Rotation) -> tuple[object, ...]:
    """A key that is equal for rotations that compute the same."""
    factors = [
        (coefficient_id(context, each.tensor), each.arrangement, each.columns) for each in (rotation.cos, rotation.sin)
    ]
    return rotation.dims, rotation.interleaved, rotation.signs, *factors


def read_rotary(context: Context, rotation: Rotation) -> Rotary:
    """Recognise (x, y) -> (x cos - y sin, y cos + x sin) on each pair. Layers with the same RoPE get one object."""
    return context.once(("rotary", rotation_id(context, rotation)), lambda: _describe(context, rotation))


def _describe(context: Context, rotation: Rotation) -> Rotary:
    probe = AngleProbe(context, rotation, CHANNELS)
    if not probe.observe(context.steps):
        raise Refuse(Code.NO_MATCH, "the angles cannot be computed at any of the sizes that were tried")
    _require_one_angle_per_pair(probe, rotation)
    numbering = None
    with attempt(f"'{rotation.cos.tensor.name}' as a function of the position alone") as by_position:
        numbering = read_positions(context, rotation)
    switch = None
    if numbering is None:
        with attempt(f"'{rotation.cos.tensor.name}' as one of two such functions"):
            switch = read_switch(context, rotation)

    channels = np.arange(rotation.dims)
    second_of_pair = channels[channels > partners(rotation.dims, rotation.interleaved)].tolist()
    return Rotary(
        dims=rotation.dims,
        interleaved=rotation.interleaved,
        cos=_narrowed(rotation.cos, second_of_pair),
        sin=_narrowed(rotation.sin, second_of_pair),
        signs=tuple(rotation.signs[channel] for channel in second_of_pair),
        identity=rotation_id(context, rotation),
        positions=numbering.positions if numbering else None,
        varies=by_position.reason,
        rows=table_rows(probe),
        binary=numbering is not None and numbering.binary,
        switch=switch,
    )


def _narrowed(selection: Selection, channels: list[int]) -> Selection:
    return replace(selection, columns=tuple(selection.columns[channel] for channel in channels))


def _require_one_angle_per_pair(probe: AngleProbe[dict[Tensor, Array]], rotation: Rotation) -> None:
    """Refuse unless cos[d] = cos[partner of d] and sin[d] = -sin[partner of d], for every input."""
    partner_d = partners(rotation.dims, rotation.interleaved)
    cos_bsd = _labels(probe, rotation.cos)
    if not np.array_equal(cos_bsd, cos_bsd[..., partner_d]):
        raise Refuse(Code.NO_MATCH, "the two channels of a pair are not proven to have the same cosine")
    sin_bsd = _labels(probe, rotation.sin) * np.array(rotation.signs).astype(np.uint64)
    if not np.array_equal(sin_bsd, -sin_bsd[..., partner_d]):
        raise Refuse(Code.NO_MATCH, "the two channels of a pair are not proven to have opposite sines")


def _labels(probe: AngleProbe[dict[Tensor, Array]], selection: Selection) -> Array:
    """The symbolic label of each selected element, as [batch, new, rotated channels]. Equal labels mean equal values.

    If the audit gave no label for each channel, a column is only known to equal itself.
    """
    signature = probe.context.signature
    arrangement = selection.arrangement
    batch, new = label_shape((signature.batch if arrangement.batched else 1, signature.new))
    labels = probe.proof[selection.tensor]
    if labels.size != batch * new * arrangement.width:
        return np.array([[selection.columns]], np.uint64) + np.uint64(1)
    return arrangement.tokens(labels, batch)[:, :, selection.columns]


@dataclass(frozen=True)
class ProbedAngles:
    """At one step, the factor of each rotated channel (cos), and the factor of its partner (sin)."""

    step: Step
    cos_bsd: Array
    sin_bsd: Array  # with the rotation's signs


class AngleProbe(Generic[T]):
    """Runs the part of the graph that computes the cosines and sines of a rotation."""

    def __init__(
        self, context: Context, rotation: Rotation, audit: Audit[T], given: Mapping[Tensor, Array] | None = None
    ) -> None:
        self._given = given or {}
        self.context = context
        self._probe = context.probe(audit, [rotation.cos.tensor, rotation.sin.tensor], self._given)
        self.cut = self._probe.cut
        self.proof = self._probe.proof
        self.inputs = context.facts.reads(rotation.cos.tensor) | context.facts.reads(rotation.sin.tensor)
        self._rotation = rotation

    def observe(self, steps: Iterable[Step]) -> list[ProbedAngles]:
        """The angles at each of these steps that the model can run."""
        return at_runnable_steps("the rotary angles", steps, self._run)

    def can_run(self, step: Step) -> bool:
        return bool(self.observe([step]))

    def _run(self, step: Step) -> ProbedAngles:
        cos, sin = self._probe.run(step, self._given)
        cos_bsd = self._selected(self._rotation.cos, cos, step)
        sin_bsd = self._selected(self._rotation.sin, sin, step)
        return ProbedAngles(step, cos_bsd, sin_bsd * np.array(self._rotation.signs, np.float32))

    def _selected(self, selection: Selection, array: Array, step: Step) -> Array:
        arrangement = selection.arrangement
        batch = step.batch if arrangement.batched else 1
        if array.size != batch * step.new * arrangement.width:
            raise Refuse(Code.NO_MATCH, f"'{selection.tensor.name}' does not have a row for each new token")
        selected_bsd = arrangement.tokens(array, step.batch)[:, :, selection.columns]
        return np.broadcast_to(selected_bsd, (step.batch, step.new, self._rotation.dims))


def agree(first: Array, second: Array) -> bool:
    """True if two arrays of cosines or sines are equal up to float32's rounding."""
    return bool(np.allclose(first, second, rtol=0, atol=_TOLERANCE))


@dataclass(frozen=True)
class Numbering:
    """How the graph numbers its tokens for RoPE: by an input, by cache slot, or by counting unpadded tokens."""

    positions: Positions
    binary: bool  # it holds only for masks of 0 and 1


def table_rows(probe: AngleProbe[Any]) -> int | None:
    """The length of the graph's own constant table of angles, past which it fails. None if it has no such table."""
    for rows in sorted(_table_lengths(probe), reverse=True):
        if _positions_end_at(probe, rows):
            return rows
    return None


def _table_lengths(probe: AngleProbe[Any]) -> set[int]:
    tensors: list[Tensor] = list(probe.cut.fed)
    for node in probe.cut.nodes:
        for body in node.bodies.values():
            tensors += body.outputs
    shapes = [probe.context.facts[tensor].dims for tensor in tensors if tensor.constant is not None]
    lengths = {int(max(shape[:-1], default=0)) for shape in shapes}
    return {length for length in lengths if length > _NEAR}


def _positions_end_at(probe: AngleProbe[Any], rows: int) -> bool:
    context = probe.context
    if not probe.can_run(context.step(1, 1, rows)) and probe.can_run(context.step(1, 1, rows - 1)):
        return True
    return context.past == 0 and not probe.can_run(context.step(1, rows + 1, 0))


def read_positions(context: Context, rotation: Rotation, given: Mapping[Tensor, Array] | None = None) -> Numbering:
    """Find the numbering under which each token has the angles that a plain prompt has at the same position."""
    probe = AngleProbe(context, rotation, POINTWISE, given)
    prompt = _prompt_angles(probe)
    numberings = _possible_numberings(probe)
    seen = probe.observe(_scrambled_steps(context))
    if not seen:
        raise Refuse(Code.NO_MATCH, "the angles cannot be computed for padded tokens or scrambled positions")
    for numbering in numberings:
        if all(_follows(angles, numbering, prompt) for angles in seen):
            return Numbering(numbering, _counts_mask_values(probe, seen, numbering, prompt))
    raise Refuse(Code.NO_MATCH, "the angles depend on more than a token's position")


def _counts_mask_values(
    probe: AngleProbe[Any], seen: list[ProbedAngles], numbering: Positions, prompt: ProbedAngles
) -> bool:
    if probe.context.signature.mask not in probe.inputs:
        return False
    revalued = probe.observe(angles.step.revalued() for angles in seen)
    return len(revalued) < len(seen) or not all(_follows(angles, numbering, prompt) for angles in revalued)


def _prompt_angles(probe: AngleProbe[Any]) -> ProbedAngles:
    seen = probe.observe([probe.context.step(1, _NEAR, 0)])
    if not seen or seen[0].step.new != _NEAR:
        raise Refuse(Code.NO_MATCH, "the model's sequence length is fixed")
    return seen[0]


def _possible_numberings(probe: AngleProbe[Any]) -> list[Positions]:
    signature = probe.context.signature
    if signature.positions and len(probe.context.facts[signature.positions].dims) > 2:
        raise Refuse(Code.NO_MATCH, "it has several planes of positions")
    if signature.positions in probe.inputs:
        return ["input"]
    return ["slots", "tokens"]


def _scrambled_steps(context: Context) -> list[Step]:
    """Steps with random padding and random positions, at which the numberings all differ."""
    random = np.random.default_rng(0)
    steps = []
    for sizes in _SCRAMBLED_SIZES:
        plain = context.step(*sizes)
        mask_bt = (random.random(plain.mask.shape) < _SHARE_UNPADDED).astype(np.int64)
        positions_bs = random.integers(0, plain.total, plain.positions.shape)
        steps.append(Step(mask_bt, positions_bs))
    return steps


def _follows(angles: ProbedAngles, numbering: Positions, prompt: ProbedAngles) -> bool:
    """Whether each unpadded token has the angles that the prompt has at its position."""
    valid_bs = angles.step.valid
    positions = _numbered(angles.step, numbering)[valid_bs].clip(max=_NEAR - 1)
    same_cos = agree(angles.cos_bsd[valid_bs], prompt.cos_bsd[0, positions])
    same_sin = agree(angles.sin_bsd[valid_bs], prompt.sin_bsd[0, positions])
    return same_cos and same_sin


def _numbered(step: Step, numbering: Positions) -> Array:
    """The position of each new token, as [batch, new]."""
    if numbering == "input":
        return step.positions
    if numbering == "slots":
        return Step.plain(step.batch, step.new, step.past).positions
    return Step.of(step.mask, step.new).positions


def read_switch(context: Context, rotation: Rotation) -> Switch:
    """Recognise LongRoPE: one condition a step chooses between two sets of constants for the angles.

    The condition stays in the model, so nothing has to be proven of it.
    """
    nodes = context.guarded_probe([rotation.cos.tensor, rotation.sin.tensor]).cut.nodes
    choosers = [node for node in nodes if _chooses(context, node)]
    conditions = {node.required(0) for node in choosers}
    if len(conditions) != 1:
        raise Refuse(Code.NO_MATCH, "they do not have one switch")
    condition = conditions.pop()
    deciding = context.guarded_probe([condition])
    is_long = not deciding.run(context.step(1, 1, 0))[0].any()
    chosen = [tensor for node in choosers for tensor in node.outputs if tensor]
    short, long = (_constants(context, chosen, condition, value) for value in (not is_long, is_long))
    numberings = {read_positions(context, rotation, given) for given in (short, long)}
    if len(numberings) > 1:
        raise Refuse(Code.NO_MATCH, "they count positions differently on each side of their switch")
    numbering = numberings.pop()
    short_rows = _rows(short) or _SHORT_MARGIN * max(landmarks(deciding.cut), default=0) or None
    sides = Choice(short, short_rows), Choice(long, _rows(long))
    return Switch(condition, is_long, *sides, numbering.positions, numbering.binary)


def _chooses(context: Context, node: Node) -> bool:
    if node.op not in ("If", "Where"):
        return False
    info = context.facts[node.required(0)]
    is_scalar = info.is_sized and product(info.dims) == 1
    return is_scalar and not info.is_static and not any(map(context.facts.reads, node.reads[1:]))


def _constants(context: Context, chosen: list[Tensor], condition: Tensor, value: bool) -> dict[Tensor, Array]:
    given = {condition: np.full(context.dims(condition), value)}
    results = context.probe(CHOICE, chosen, [condition]).run(context.step(1, 1, 0), given)
    return dict(zip(chosen, results, strict=True))


def _rows(given: dict[Tensor, Array]) -> int | None:
    """The length of the shortest table among these constants. None if they are frequencies and not tables."""
    return min((len(array) for array in given.values() if array.ndim == 2 and len(array) > 1), default=None)
