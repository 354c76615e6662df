"""Running the part of a graph that computes the cosines and sines of a turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.turn import Turn
from gqa_fuser.probe.audited import Audit
from gqa_fuser.probe.runnable import at_runnable_steps
from gqa_fuser.probe.step import Step

T = TypeVar("T")

_TOLERANCE = 1e-6  # absolute: a few roundings in float32 of a cosine or a sine


@dataclass(frozen=True)
class ProbedAngles:
    """At one step, the factor of each turned channel, and that of its partner."""

    step: Step
    cos_bsd: Array
    sin_bsd: Array  # with the turn's signs


class AngleProbe(Generic[T]):
    def __init__(
        self, context: Context, turn: Turn, audit: Audit[T], given: Mapping[Tensor, Array] | None = None
    ) -> None:
        self._given = given or {}
        self.context = context
        self._probe = context.probe(audit, [turn.cos.tensor, turn.sin.tensor], self._given)
        self.cut = self._probe.cut
        self.proof = self._probe.proof
        self.inputs = context.facts.reads(turn.cos.tensor) | context.facts.reads(turn.sin.tensor)
        self._turn = turn

    def observe(self, steps: Iterable[Step]) -> list[ProbedAngles]:
        """At each step that the model can run."""
        return at_runnable_steps("the rotary angles", steps, self._run)

    def can_run(self, step: Step) -> bool:
        return bool(self.observe([step]))

    def _run(self, step: Step) -> ProbedAngles:
        cos, sin = self._probe.run(step, self._given)
        cos_bsd = self._selected(self._turn.cos, cos, step)
        sin_bsd = self._selected(self._turn.sin, sin, step)
        return ProbedAngles(step, cos_bsd, sin_bsd * np.array(self._turn.signs, np.float32))

    def _selected(self, selection: Selection, array: Array, step: Step) -> Array:
        arrangement = selection.arrangement
        batch = step.batch if arrangement.batched else 1
        if array.size != batch * step.new * arrangement.width:
            raise Refuse(Code.NO_MATCH, f"'{selection.tensor.name}' does not have a row for each new token")
        selected_bsd = arrangement.tokens(array, step.batch)[:, :, selection.columns]
        return np.broadcast_to(selected_bsd, (step.batch, step.new, self._turn.dims))


def agree(first: Array, second: Array) -> bool:
    return bool(np.allclose(first, second, rtol=0, atol=_TOLERANCE))
