"""Whether a table could hold the angles of a rotary: what would index it, and how long the graph's own table is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.lift.angles import AngleProbe, ProbedAngles, agree
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.turn import Turn
from gqa_fuser.probe.audited import POINTWISE
from gqa_fuser.probe.step import Positions, Step

_NEAR = 14  # positions that any table has
# (batch, new, past): a chunk after a past, a prompt and a single token, each up to the last near position.
# Some graphs run only one row.
_SCRAMBLED_SIZES = ((3, 5, _NEAR - 5), (2, _NEAR, 0), (2, 1, _NEAR - 1), (1, _NEAR, 0), (1, 5, _NEAR - 5))
_SHARE_UNPADDED = 0.7  # leaves enough tokens to compare, and enough padding to tell the numberings apart


@dataclass(frozen=True)
class Numbering:
    positions: Positions
    binary: bool  # it holds only for masks of 0 and 1


def table_rows(probe: AngleProbe[Any]) -> int | None:
    """The length of the longest constant table at which positions really end. None if the graph has no such table."""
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


def read_positions(context: Context, turn: Turn, given: Mapping[Tensor, Array] | None = None) -> Numbering:
    """angles[row, token] = angles of a plain prompt[position], for which numbering of the tokens?"""
    probe = AngleProbe(context, turn, POINTWISE, given)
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
