"""Recognise the path from the product of queries and keys, through the Softmax, to the product with the values.

weights = softmax(softcap * tanh(scale * q.k / softcap) + bias), with perhaps one more column of logits: the sinks.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.ir.block import HIDDEN
from gqa_fuser.lift.context import Context, fill_value
from gqa_fuser.lift.product import Product, is_product_of_activations
from gqa_fuser.lift.sinks import appends_sinks, drops_sinks
from gqa_fuser.probe.audited import leaves_of, overridable

_logger = logging.getLogger(__name__)

_LAST_AXIS_IS_DEFAULT_FROM_OPSET = 13

_LAYOUT = RESHAPES | {"Transpose", "Concat"}
REPLACING = frozenset({"Where", "Max", "Clip"})  # these put a constant in the place of some scores


@dataclass(frozen=True)
class Scores:
    """Everything that a layer does between its two products."""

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
    shown: tuple[Tensor, ...]  # the tensors among them that hold the weights, and go into outputs of the model


def read_scores(context: Context, softmax: Node) -> Scores:
    if softmax.op != "Softmax":
        found = f"the weights are computed with {softmax.proto.op_type}, and only a Softmax node can be read"
        raise Refuse(Code.OPERATOR_FORM if softmax.proto.domain else Code.SCORE_FUNCTION, found)
    _require_last_axis(context, softmax)
    logits = follow_logits(context, softmax)
    _require_self_attention(context, logits.product)
    function = read_score_function(context, logits)
    weights = follow_weights(context, softmax, has_sinks=logits.sinks is not None)
    nodes = (logits.product, *logits.steps, *logits.tail, softmax, *weights.nodes)
    shown = _shown_weights(context, nodes, weights)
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
        shown=shown,
    )


def _require_last_axis(context: Context, softmax: Node) -> None:
    rank = len(context.dims(softmax.output))
    default = -1 if context.facts.index.model.opset >= _LAST_AXIS_IS_DEFAULT_FROM_OPSET else 1
    if softmax.get("axis", default) not in (-1, rank - 1):
        raise Refuse(Code.SCORE_FUNCTION, "the Softmax is not over the last axis")


def _require_self_attention(context: Context, product: Node) -> None:
    tokens = context.signature.tokens
    if context.signature.token_source is None:
        raise Refuse(Code.NO_TOKENS, "no input holds a batch of tokens or embeddings")
    if tokens and tokens not in context.facts.reads(Product.of_scores(context, product).right.tensor):
        raise Refuse(Code.CROSS_ATTENTION, "the keys come from another input than the tokens")


def _shown_weights(context: Context, nodes: tuple[Node, ...], weights: AttentionWeights) -> tuple[Tensor, ...]:
    """The weights that the model outputs, which the operator can give too. Refuses any other use of them or the scores.

    A node that computed on from the weights could mix in those of padded tokens, which the operator does not keep.
    """
    own = {*nodes, weights.product}
    shown = []
    for tensor in (node.output for node in nodes):
        others = [user for user in context.users(tensor) if user not in own]
        if not others and not tensor.is_output:
            continue
        if tensor not in weights.final:
            use = f"read by '{others[0].label}'" if others else "an output"
            raise Refuse(Code.WEIGHTS_USED, f"the scores '{tensor.name}' are also {use}")
        for reader in (*others, *_readers_outside(context, tensor)):
            if not _only_shows(context, reader):
                raise Refuse(Code.WEIGHTS_USED, f"the weights '{tensor.name}' are also read by '{reader.label}'")
        shown.append(tensor)
    return tuple(shown)


def _readers_outside(context: Context, tensor: Tensor) -> list[Node]:
    """If the tensor is a result of a branch, the nodes that read it after the If."""
    owner = tensor.scope.owner
    results = zip(tensor.scope.outputs, owner.outputs, strict=False) if owner else ()
    outside = [outer for inner, outer in results if inner is tensor and outer]
    return [node for outer in outside for node in (*context.users(outer), *_readers_outside(context, outer))]


def _only_shows(context: Context, reader: Node) -> bool:
    """True if the node, and all that follows from it, only lays its input out for the model's outputs."""

    def readers(node: Node) -> list[Node]:
        return [*context.users(node.output), *_readers_outside(context, node.output)] if node.op in _LAYOUT else []

    return all(node.op in _LAYOUT for node in reachable([reader], readers))


@dataclass(frozen=True)
class Logits:
    """The nodes before the Softmax, in the order product -> steps -> tail -> Softmax."""

    product: Node
    steps: tuple[Node, ...]  # in order; they scale, cap and mask the scores
    tail: tuple[Node, ...]  # these append the sinks and subtract each row's maximum
    sinks: Tensor | None

    @property
    def biased(self) -> Tensor:
        last = self.steps[-1] if self.steps else self.product
        return last.output


@dataclass(frozen=True)
class ScoreFunction:
    """What happens to the product of queries and keys before the Softmax: a scale, a softcap, then the mask."""

    scale: float
    softcap: float | None
    unbiased: Tensor  # the scores before any mask
    biasing: tuple[Node, ...]  # the steps from there on


def follow_logits(context: Context, softmax: Node) -> Logits:
    """Walk back from the Softmax to a product of two activations."""
    steps: list[Node] = []
    tail: list[Node] = []
    sinks = None
    node = _producer(softmax.required(0))
    while not is_product_of_activations(context, node):
        in_tail = all(step.op in RESHAPES for step in steps)
        maximum = _subtracted_maximum(context, node) if in_tail else None
        if maximum:
            tail += [*steps, node, maximum]
            steps = []
        elif in_tail and sinks is None and appends_sinks(context, node):
            sinks = node.required(1)
            tail += [*steps, node]
            steps = []
        else:
            _require_only_scores(context, node)
            steps.append(node)
        node = _producer(context.facts.data_inputs(node)[0])
    return Logits(node, tuple(reversed(steps)), tuple(tail), sinks)


def _producer(scores: Tensor) -> Node:
    if scores.producer is None:
        raise Refuse(Code.SCORE_FUNCTION, "the scores are not a plain product of queries and keys")
    return scores.producer


def _subtracted_maximum(context: Context, node: Node) -> Node | None:
    """If the node is x - max(x) over each row, return the ReduceMax. Softmax gives the same result without both."""
    if node.op != "Sub":
        return None
    maximum = node.required(1).producer
    if maximum is None or maximum.op != "ReduceMax" or maximum.input(0) is not node.input(0):
        return None
    per_row = context.dims(maximum.output) == (*context.dims(node.output)[:-1], 1)
    return maximum if per_row else None


def _require_only_scores(context: Context, node: Node) -> None:
    """Refuse a node that combines the scores with any other activation."""
    facts = context.facts
    data = facts.data_inputs(node)
    if len(data) == 1 and not node.bodies:
        return
    for tensor in data:
        inputs = facts.reads(tensor)
        if context.signature.tokens not in inputs:
            names = ", ".join(sorted(f"'{source.name}'" for source in inputs))
            raise Refuse(Code.MASK_INPUT, f"the mask or bias comes from the input {names}, so it need not be causal")
    raise Refuse(Code.SCORE_FUNCTION, f"{node.op} ('{node.label}') combines the scores with other activations")


def read_score_function(context: Context, logits: Logits) -> ScoreFunction:
    """Recognise biased = softcap * tanh(scale * product / softcap) + bias, or scale * product + bias."""
    scale = 1.0
    softcap: float | None = None
    unbiased = logits.product.output
    biasing: list[Node] = []
    for node in logits.steps:
        factor = context.factor(node)
        if factor is not None:
            scale *= factor
            if softcap:
                softcap *= factor
        elif node.op == "Tanh" and softcap is None and not biasing:
            softcap = 1.0
        elif node.op not in RESHAPES and not _adds_bias(context, node):
            raise _unreadable(context, node)

        if biasing or _adds_bias(context, node):
            biasing.append(node)
        else:
            unbiased = node.output
    _require_usable(softcap)
    _require_still_hidden(context, biasing)
    return ScoreFunction(scale, softcap, unbiased, tuple(biasing))


def _unreadable(context: Context, node: Node) -> Refuse:
    found = f"the scores pass through {node.op} ('{node.label}')"
    others = [tensor for tensor in node.reads if not context.facts.is_data(tensor)]
    leaves = [leaf for tensor in others for leaf in leaves_of(context.evaluator, context.scope, tensor)]
    for leaf in leaves:
        if leaf.default is not None:
            return Refuse(Code.SCORE_FUNCTION, f"{found} with {overridable(leaf)}")
    return Refuse(Code.SCORE_FUNCTION, found)


def common_factor(context: Context, nodes: Sequence[Node]) -> float:
    """The product of the constant factors that these nodes apply."""
    factors = [context.factor(node) for node in nodes]
    return math.prod(factor for factor in factors if factor is not None)


def _require_still_hidden(context: Context, biasing: Sequence[Node]) -> None:
    """A constant that replaces a score must hide its key after the later factors too."""
    for position, node in enumerate(biasing):
        value = replacement(context, node)
        if value is not None and not _hides(value * common_factor(context, biasing[position:])):
            found = f"'{node.label}' replaces scores by a value that a later factor makes visible"
            raise Refuse(Code.SCORE_FUNCTION, found)


def _require_usable(softcap: float | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise Refuse(Code.SCORE_FUNCTION, f"the scores are capped at {softcap}")


def _adds_bias(context: Context, node: Node) -> bool:
    """Whether the node gives scores + something, or a value so low that the scores no longer matter."""
    if node.op == "Add":
        return True
    if node.op == "Sub":
        return context.facts.is_data(node.required(0))
    return _hides(replacement(context, node))


def replacement(context: Context, node: Node) -> float | None:
    """The constant that a Where puts in the place of some scores, or the floor that a Max or a Clip gives them."""
    facts = context.facts
    others = [tensor for tensor in node.reads if not facts.is_data(tensor)]
    if node.op not in REPLACING or not others:
        return None
    if node.op == "Where":
        return None if facts.is_data(node.required(0)) else fill_value(facts, others[-1])
    only_a_floor = len(others) == 1 and others[0] is not node.input(2)
    return facts.scalar(others[0]) if only_a_floor else None


def _hides(value: float | None) -> bool:
    return value is not None and value <= HIDDEN


@dataclass(frozen=True)
class AttentionWeights:
    """The nodes after the Softmax, in the order Softmax -> nodes -> tensor -> product with the values."""

    nodes: tuple[Node, ...]
    tensor: Tensor
    product: Node
    final: frozenset[Tensor]  # those on the way that have one weight for each key, and none for the sinks


def follow_weights(context: Context, softmax: Node, has_sinks: bool) -> AttentionWeights:
    """Walk on from the Softmax to a product of two activations. The column of the sinks must be dropped before it."""
    tensor = softmax.output
    nodes: list[Node] = []
    final: set[Tensor] = set()
    while True:
        final |= set() if has_sinks else {tensor}
        users = sorted(context.users(tensor), key=lambda user: _only_shows(context, user))
        products = [user for user in users if is_product_of_activations(context, user)]
        if products and not has_sinks:
            return AttentionWeights(tuple(nodes), tensor, products[0], frozenset(final))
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
    """If the node is Where(IsNaN(weights), 0, weights), return the IsNaN. It changes only rows that see no key."""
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
