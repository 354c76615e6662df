"""Tracing a query, a new key or a new value back to its source: target = scale * turn(select(source))."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gqa_fuser.graph.index import Node
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.ir.block import Selection
from gqa_fuser.lift.coefficients import coefficient_groups, coefficient_of
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.linear import LinearOutput, LinearProbe, common_scale
from gqa_fuser.lift.selection import as_indices, select, tokens_of
from gqa_fuser.lift.turn import Turned, solve_turn

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scaled:
    """scale * selection"""

    selection: Selection
    scale: float


def trace_plain(context: Context, target: LinearOutput, scaled: bool) -> Scaled:
    """target = select(source), times a constant if `scaled`, from the earliest source that the model itself has."""

    def passable(node: Node) -> bool:
        scales = scaled and bool(context.factor(node))
        return (scales or context.moves(node)) and context.keeps_precision(node, target.dtype)

    earliest_first = reversed(context.cut_points(target.tensor, passable))
    reason = ""
    for source in sorted(earliest_first, key=lambda tensor: tensor.is_virtual):
        with attempt(f"'{target.tensor.name}' as channels of '{source.name}'") as outcome:
            return _read_selection(LinearProbe(context, source, target))
        reason = outcome.reason
    raise Refuse(Code.LAYOUT, f"'{target.tensor.name}' is not laid out by batch, head and token: {reason}")


def _read_selection(probe: LinearProbe) -> Scaled:
    found = probe.context.once(("selection", probe.key()), lambda: _solve_selection(probe))
    # The solution may be that of an earlier layer which is built alike, and hold its tensor.
    return Scaled(replace(found.selection, tensor=probe.source), found.scale)


def _solve_selection(probe: LinearProbe) -> Scaled:
    """Ones give the scale, and element numbers the selection."""
    context = probe.context
    scale = common_scale(probe.run(0, {probe.source: 1}))
    indices_bsc = []
    for step_number, step in enumerate(context.steps):
        found_bhsd = probe.run(step_number, {probe.source: context.numbered(probe.source, step)})
        indices_bsc.append(tokens_of(as_indices(found_bhsd, scale)))
    return Scaled(select(context, probe.source, indices_bsc), scale)


def trace_turned(context: Context, target: LinearOutput) -> Iterator[Turned]:
    """Each reading of the target as scale * turn(select(source)), earliest source first."""

    def passable(node: Node) -> bool:
        return _is_linear(context, node) and context.keeps_precision(node, target.dtype)

    for source in reversed(context.cut_points(target.tensor, passable)):
        groups = coefficient_groups(context, source, target.tensor)
        if not groups:
            _logger.debug("rotary: no cosines or sines between '%s' and '%s'", source.name, target.tensor.name)
            return
        if len(groups) != 2:
            _logger.debug("rotary: '%s' meets %d factors, not one cosine and one sine", source.name, len(groups))
            continue
        first, second = groups
        with attempt(f"the way from '{source.name}' as the same at every size") as audit:
            probe = LinearProbe(context, source, target, [*first, *second])
        if audit.refused:
            continue
        for cosines, sines in ((first, second), (second, first)):
            with attempt(f"turning '{source.name}' with '{cosines[0].name}' as the cosine") as outcome:
                turned = solve_turn(probe, cosines, sines)
            if not outcome.refused:
                yield turned


def _is_linear(context: Context, node: Node) -> bool:
    """Whether the node moves, negates, scales or sums data, or multiplies it by a coefficient."""
    if context.moves(node) or context.factor(node) or node.op == "Neg":
        return True
    data = context.facts.data_inputs(node)
    if node.op in ("Add", "Sub"):
        return len(data) == 2
    return len(data) == 1 and coefficient_of(context, node) is not None
