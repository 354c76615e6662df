"""A rotary that chooses between two sets of constants once a step, as LongRoPE does by the length."""

from __future__ import annotations

import numpy as np

from gqa_fuser.analysis.size import product
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Choice, Switch
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.positions import read_positions
from gqa_fuser.lift.turn import Turn
from gqa_fuser.probe.audit import landmarks
from gqa_fuser.probe.audited import CHOICE

# A short table goes on for this many times the switch's length, since padding can make a mask wider than that.
_SHORT_MARGIN = 2


def read_switch(context: Context, turn: Turn) -> Switch:
    """The condition stays in the model, so nothing has to be proven of it."""
    nodes = context.guarded_probe([turn.cos.tensor, turn.sin.tensor]).cut.nodes
    choosers = [node for node in nodes if _chooses(context, node)]
    conditions = {node.required(0) for node in choosers}
    if len(conditions) != 1:
        raise Refuse(Code.NO_MATCH, "they do not have one switch")
    condition = conditions.pop()
    deciding = context.guarded_probe([condition])
    is_long = not deciding.run(context.step(1, 1, 0))[0].any()
    chosen = [tensor for node in choosers for tensor in node.outputs if tensor]
    short, long = (_constants(context, chosen, condition, value) for value in (not is_long, is_long))
    numberings = {read_positions(context, turn, given) for given in (short, long)}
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
    """Of tables, as against frequencies."""
    return min((len(array) for array in given.values() if array.ndim == 2 and len(array) > 1), default=None)
