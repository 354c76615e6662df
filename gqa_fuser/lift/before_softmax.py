"""From the product of queries and keys to the Softmax: the nodes on the way, and the function that they compute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.fill import fill_value
from gqa_fuser.lift.padding_probes import HIDDEN
from gqa_fuser.lift.product import is_product_of_activations
from gqa_fuser.lift.sinks import appends_sinks
from gqa_fuser.probe.audited import leaves_of, overridable

REPLACING = frozenset({"Where", "Max", "Clip"})  # these put a constant in the place of some scores


@dataclass(frozen=True)
class Logits:
    """product -> steps -> tail -> Softmax"""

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
    """The ReduceMax, if the node is x - max(x) over each row. A Softmax gives the same without it."""
    if node.op != "Sub":
        return None
    maximum = node.required(1).producer
    if maximum is None or maximum.op != "ReduceMax" or maximum.input(0) is not node.input(0):
        return None
    per_row = context.dims(maximum.output) == (*context.dims(node.output)[:-1], 1)
    return maximum if per_row else None


def _require_only_scores(context: Context, node: Node) -> None:
    """The scores are the only activation that the node reads."""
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
    """biased = softcap * tanh(scale * product / softcap) + bias, or scale * product + bias."""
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
    """By which these nodes multiply the scores."""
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
