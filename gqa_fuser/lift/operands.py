"""Trace a query, a new key or a new value back to its source: target = scale * rope(select(source)).

The operator can take over RoPE only if the query and the key have the same one.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.ir.block import Rotary, Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.rotary import read_rotary, rotation_id
from gqa_fuser.lift.rotation import Rotated, coefficient_groups, coefficient_of, solve_rotation
from gqa_fuser.lift.selection import LinearOutput, LinearProbe, as_indices, common_scale, select, tokens_of

_logger = logging.getLogger(__name__)

# Bounds the work, since each reading of the key searches the query again. Past it, the rotary stays as it is.
_MAX_KEY_READINGS = 8
# Relative, about one rounding in float32. The operator stores keys unscaled, so their scale must be 1.
_UNSCALED_TOLERANCE = 1e-7
# How far back from the keys to look for the cosines of a RoPE that is not lifted: its sum, and some moves and casts.
_MAX_DISTANCE_TO_FACTOR = 8


@dataclass(frozen=True)
class Scaled:
    """Some channels of a tensor, multiplied by a constant."""

    selection: Selection
    scale: float


def trace_plain(context: Context, target: LinearOutput, scaled: bool) -> Scaled:
    """Recognise target = select(source), times a constant if `scaled`.

    The earliest source that fits is taken. A tensor of the model itself is preferred to one made by a decomposition.
    """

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
    """Run the probe on ones to find the scale, and on element numbers to find the selection."""
    context = probe.context
    scale = common_scale(probe.run(0, {probe.source: 1}))
    indices_bsc = []
    for step_number, step in enumerate(context.steps):
        found_bhsd = probe.run(step_number, {probe.source: context.numbered(probe.source, step)})
        indices_bsc.append(tokens_of(as_indices(found_bhsd, scale)))
    return Scaled(select(context, probe.source, indices_bsc), scale)


def trace_rotated(context: Context, target: LinearOutput) -> Iterator[Rotated]:
    """Yield each way to read the target as scale * rotation(select(source)), earliest source first."""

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
            with attempt(f"rotating '{source.name}' with '{cosines[0].name}' as the cosine") as outcome:
                rotated = solve_rotation(probe, cosines, sines)
            if not outcome.refused:
                yield rotated


def _is_linear(context: Context, node: Node) -> bool:
    """Whether the node moves, negates, scales or sums data, or multiplies it by a coefficient."""
    if context.moves(node) or context.factor(node) or node.op == "Neg":
        return True
    data = context.facts.data_inputs(node)
    if node.op in ("Add", "Sub"):
        return len(data) == 2
    return len(data) == 1 and coefficient_of(context, node) is not None


@dataclass(frozen=True)
class QueryAndKey:
    query: Selection
    key: Selection
    query_scale: float
    rotary: Rotary | None  # the RoPE that is still to be applied to both


def read_query_and_key(context: Context, query: LinearOutput, key: LinearOutput) -> QueryAndKey:
    """Take the query and the key from before their RoPE, if both provably have the same. Otherwise from after it."""
    for rotated_key in itertools.islice(trace_rotated(context, key), _MAX_KEY_READINGS):
        with attempt(f"the rotation of '{rotated_key.selection.tensor.name}' as the rotary of key and query"):
            return _before_rotary(context, query, rotated_key)
    plain_query = trace_plain(context, query, scaled=True)
    plain_key = trace_plain(context, key, scaled=False)
    return QueryAndKey(plain_query.selection, plain_key.selection, plain_query.scale, rotary=None)


def _before_rotary(context: Context, query: LinearOutput, key: Rotated) -> QueryAndKey:
    """Recognise query = scale * rope(select(source)), with the same RoPE as this key has."""
    rotary = read_rotary(context, key.rotation)
    if not np.isclose(key.scale, 1, rtol=_UNSCALED_TOLERANCE, atol=0):
        raise Refuse(Code.NO_MATCH, f"the keys are scaled by {key.scale} before they are stored")
    for rotated in trace_rotated(context, query):
        if rotation_id(context, rotated.rotation) == rotary.identity:
            _logger.debug(
                "rotary: %d channels, %s, positions from: %s, table rows: %s",
                rotary.dims,
                "interleaved" if rotary.interleaved else "in halves",
                rotary.positions,
                rotary.rows,
            )
            return QueryAndKey(rotated.selection, key.selection, rotated.scale, rotary)
    raise Refuse(Code.NO_MATCH, f"the query '{query.tensor.name}' is not rotated as the key is")


def follows_positions(context: Context, key: Tensor) -> bool:
    """Whether the last few nodes before the keys multiply them by something that differs from token to token."""
    tensors = {key}
    for _ in range(_MAX_DISTANCE_TO_FACTOR):
        producers = {tensor.producer for tensor in tensors if tensor.producer}
        nodes = [node for node in producers if node.op not in ("MatMul", "Gemm")]
        tensors = set()
        for node in nodes:
            if _multiplies_by_token(context, node):
                _logger.debug("rotary: '%s' stays in front of the operator", node.label)
                return True
            tensors.update(context.facts.data_inputs(node))
    return False


def _multiplies_by_token(context: Context, node: Node) -> bool:
    if node.op != "Mul":
        return False
    facts = context.facts
    shapes = [facts[tensor].shape or () for tensor in node.reads if not facts.is_data(tensor)]
    return any(context.signature.new in shape and len(shape) > 2 for shape in shapes)
