"""The way from the score product, through the Softmax, to the context product.

weights = softmax(softcap * tanh(scale * q.k / softcap) + bias), with perhaps one more column of logits: the sinks.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.lift.after_softmax import follow_weights
from gqa_fuser.lift.before_softmax import follow_logits, read_score_function
from gqa_fuser.lift.context import Context

_logger = logging.getLogger(__name__)

_LAST_AXIS_IS_DEFAULT_FROM_OPSET = 13


@dataclass(frozen=True)
class Scores:
    product: Node
    scale: float
    softcap: float | None
    unbiased: Tensor  # the scores before any mask
    biasing: tuple[Node, ...]  # the nodes from there to `biased`
    biased: Tensor
    sinks: Tensor | None
    weights: Tensor  # as the context product reads them
    context_product: Node
    nodes: tuple[Node, ...]  # from `product` up to, but without, `context_product`


def read_scores(context: Context, softmax: Node) -> Scores:
    if softmax.op != "Softmax":
        found = f"the weights are computed with {softmax.proto.op_type}, and only a Softmax node can be read"
        raise Refuse(Code.OPERATOR_FORM if softmax.proto.domain else Code.SCORE_FUNCTION, found)
    _require_last_axis(context, softmax)
    logits = follow_logits(context, softmax)
    function = read_score_function(context, logits)
    weights = follow_weights(context, softmax, has_sinks=logits.sinks is not None)
    nodes = (logits.product, *logits.steps, *logits.tail, softmax, *weights.nodes)
    _require_no_other_use(context, nodes, weights.product)
    _logger.debug(
        "scores: from '%s' to '%s', scale %g, softcap %s",
        logits.product.label,
        weights.product.label,
        function.scale,
        function.softcap,
    )
    return Scores(
        product=logits.product,
        scale=function.scale,
        softcap=function.softcap,
        unbiased=function.unbiased,
        biasing=function.biasing,
        biased=logits.biased,
        sinks=logits.sinks,
        weights=weights.tensor,
        context_product=weights.product,
        nodes=nodes,
    )


def _require_last_axis(context: Context, softmax: Node) -> None:
    rank = len(context.dims(softmax.output))
    default = -1 if context.facts.index.model.opset >= _LAST_AXIS_IS_DEFAULT_FROM_OPSET else 1
    if softmax.get("axis", default) not in (-1, rank - 1):
        raise Refuse(Code.SCORE_FUNCTION, "the Softmax is not over the last axis")


def _require_no_other_use(context: Context, nodes: tuple[Node, ...], context_product: Node) -> None:
    """The operator gives out neither scores nor weights, so nothing else may need them."""
    own = {*nodes, context_product}
    for node in nodes:
        tensor = node.output
        others = [user for user in context.users(tensor) if user not in own]
        if others:
            found = f"the scores or weights '{tensor.name}' are also read by '{others[0].label}'"
            raise Refuse(Code.WEIGHTS_USED, found)
        if tensor.is_output:
            raise Refuse(Code.WEIGHTS_USED, f"the scores or weights '{tensor.name}' are also an output")
