"""From the Softmax to the product with the values. Nothing on the way may change the weight of a key."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.fill import fill_value
from gqa_fuser.lift.product import is_product_of_activations
from gqa_fuser.lift.sinks import drops_sinks


@dataclass(frozen=True)
class AttentionWeights:
    """Softmax -> nodes -> tensor -> product"""

    nodes: tuple[Node, ...]
    tensor: Tensor
    product: Node


def follow_weights(context: Context, softmax: Node, has_sinks: bool) -> AttentionWeights:
    """Walk on from the Softmax to a product of two activations. The column of the sinks must be dropped before it."""
    tensor = softmax.output
    nodes: list[Node] = []
    while True:
        users = context.users(tensor)
        products = [user for user in users if is_product_of_activations(context, user)]
        if products and not has_sinks:
            return AttentionWeights(tuple(nodes), tensor, products[0])
        node = _next_step(users)
        nan_test = _nan_test(context, node, tensor)
        if nan_test:
            nodes.append(nan_test)
        elif has_sinks and drops_sinks(context, node):
            has_sinks = False
        elif not _keeps_values(context, node):
            code = Code.WEIGHTS_USED if len(users) > 1 else Code.SCORE_FUNCTION
            raise Refuse(code, f"the attention weights pass through {node.op} ('{node.label}')")
        nodes.append(node)
        tensor = node.output


def _next_step(users: list[Node]) -> Node:
    for user in users:
        if user.op != "IsNaN":
            return user
    raise Refuse(Code.WEIGHTS_USED, "the attention weights are not applied to values")


def _nan_test(context: Context, node: Node, weights: Tensor) -> Node | None:
    """The IsNaN, if the node is Where(IsNaN(weights), 0, weights). That changes only rows which see no key."""
    if node.op != "Where" or node.input(2) is not weights:
        return None
    test = node.required(0).producer
    if test is None or test.op != "IsNaN" or test.input(0) is not weights:
        return None
    return test if fill_value(context.facts, node.required(1)) == 0 else None


def _keeps_values(context: Context, node: Node) -> bool:
    if node.op == "Dropout":
        training = node.input(2)
        return training is None or context.facts.scalar(training) == 0
    if node.op in RESHAPES:
        return context.moves(node)
    return context.factor(node) == 1
