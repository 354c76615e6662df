"""The query and the new key together. The operator can take over a rotary only if both have the same one."""

from __future__ import annotations

import itertools
import logging
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.ir.block import Rotary, Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.linear import LinearOutput
from gqa_fuser.lift.operand import trace_plain, trace_turned
from gqa_fuser.lift.rotary import read_rotary, turn_id
from gqa_fuser.lift.turn import Turned

_logger = logging.getLogger(__name__)

# Bounds the work, since each reading of the key searches the query again. Past it, the rotary stays as it is.
_MAX_KEY_READINGS = 8
# Relative, about one rounding in float32. The operator stores keys unscaled, so their scale must be 1.
_UNSCALED_TOLERANCE = 1e-7
# Nodes from the keys back to the cosines of a rotary that stays: its sum, and some moves and casts.
_MAX_DISTANCE_TO_FACTOR = 8


@dataclass(frozen=True)
class QueryAndKey:
    query: Selection
    key: Selection
    query_scale: float
    rotary: Rotary | None  # to apply to both


def read_query_and_key(context: Context, query: LinearOutput, key: LinearOutput) -> QueryAndKey:
    """From before their rotary, if both have the same and it is proven. Otherwise from after it."""
    for turned_key in itertools.islice(trace_turned(context, key), _MAX_KEY_READINGS):
        with attempt(f"the turn of '{turned_key.selection.tensor.name}' as the rotary of key and query"):
            return _before_rotary(context, query, turned_key)
    plain_query = trace_plain(context, query, scaled=True)
    plain_key = trace_plain(context, key, scaled=False)
    return QueryAndKey(plain_query.selection, plain_key.selection, plain_query.scale, rotary=None)


def _before_rotary(context: Context, query: LinearOutput, key: Turned) -> QueryAndKey:
    """query = scale * rotary(select(source)), and key = rotary(select(source))."""
    rotary = read_rotary(context, key.turn)
    if not np.isclose(key.scale, 1, rtol=_UNSCALED_TOLERANCE, atol=0):
        raise Refuse(Code.NO_MATCH, f"the keys are scaled by {key.scale} before they are stored")
    for turned in trace_turned(context, query):
        if turn_id(context, turned.turn) == rotary.identity:
            _logger.debug(
                "rotary: %d channels, %s, positions from: %s, table rows: %s",
                rotary.dims,
                "interleaved" if rotary.interleaved else "in halves",
                rotary.positions,
                rotary.rows,
            )
            return QueryAndKey(turned.selection, key.selection, turned.scale, rotary)
    raise Refuse(Code.NO_MATCH, f"the query '{query.tensor.name}' is not turned as the key is")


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
