"""Attention sinks: weights = softmax(concat(scores, sinks))[..., :-1], with one constant logit per head."""

from __future__ import annotations

import logging

from gqa_fuser.analysis.size import at_least
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.product import Rows
from gqa_fuser.probe.audited import CONSTANT

_logger = logging.getLogger(__name__)

_NOT_CONSTANT = "the extra column of logits is not one constant per head"


def appends_sinks(context: Context, node: Node) -> bool:
    """Whether the node appends to the scores one column that depends on no input's values."""
    if node.op != "Concat" or len(node.reads) != 2:
        return False
    if context.facts.data_inputs(node) != node.reads[:1]:
        return False
    last_axis = len(context.dims(node.output)) - 1
    if node.get("axis") not in (-1, last_axis):
        return False
    column = node.required(1)
    return context.dims(column)[-1] == 1 and not context.facts.reads(column)


def drops_sinks(context: Context, node: Node) -> bool:
    """Whether the node is weights[..., :-1]."""
    if node.op != "Slice":
        return False
    *rows, columns = context.dims(node.required(0))
    if not context.moves(node) or context.dims(node.output) != (*rows, columns - 1):
        return False
    slices = context.facts.slices(node)
    return bool(slices) and all(start == 0 and at_least(step, 1) for _, start, _, step in slices)


def read_sinks(context: Context, sinks: Tensor, rows: Rows) -> tuple[float, ...]:
    """The sink logit of each head. Raises `Refuse` unless the column is one constant per head."""
    with attempt(f"'{sinks.name}' as copies of constants") as outcome:
        probe = context.probe(CONSTANT, [sinks])
    if outcome.refused:
        raise Refuse(Code.SCORE_FUNCTION, f"{_NOT_CONSTANT}: {outcome.reason}")
    columns_bhs1 = []
    for step in context.steps:
        (column,) = probe.run(step)
        columns_bhs1.append(rows.split(column, step))
    per_head = columns_bhs1[0][:1, :, :1]
    if not all((column == per_head).all() for column in columns_bhs1):
        raise Refuse(Code.SCORE_FUNCTION, _NOT_CONSTANT)
    _logger.debug("sinks: '%s' is one logit per head", sinks.name)
    return tuple(per_head.ravel().tolist())
