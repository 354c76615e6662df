"""The way from the score product, through the Softmax, to the context product.

weights = softmax(softcap * tanh(scale * q.k / softcap) + bias), with perhaps one more column of logits: the sinks.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.size import at_least
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS, PRODUCTS, RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.passes.attention.block import HIDDEN
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.product import Rows

_MATRIX_OPS = PRODUCTS | {"Gemm", "MatMulInteger", "QLinearMatMul", "Conv"}
_MATRIX_OPS |= {MS + op for op in ("FusedMatMul", "MatMulNBits", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")}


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
    nodes: tuple[Node, ...]


def is_attention(facts: Facts, softmax: Node) -> bool:
    """Whether the Softmax is of a product of two activations. That of a router or a classifier is not."""
    pending, seen = [(softmax, 0)], {softmax}
    while pending:
        node, distance = pending.pop()
        data = facts.data_inputs(node)
        if node.op in _MATRIX_OPS:
            if len(node.reads) > 1 and all(map(facts.is_data, node.reads[:2])):
                return True
        elif distance < 40:
            earlier = {tensor.producer for tensor in data if tensor.producer} - seen
            seen |= earlier
            pending += [(each, distance + 1) for each in earlier]
    return False


def read_scores(context: Context, softmax: Node) -> Scores:
    rank = len(context.dims(softmax.output))
    if softmax.get("axis", -1 if context.facts.index.model.opset >= 13 else 1) not in (-1, rank - 1):
        raise Refuse(Code.SCORE_FUNCTION, "the Softmax is not over the last axis", sees_padding=True)
    chain, sinks, biased, tail = _before_softmax(context, softmax)
    product, *steps = chain
    scale, softcap, first_bias = 1.0, None, len(steps)
    for position, node in enumerate(steps):
        if (factor := context.factor(node)) is not None:
            scale *= factor
            softcap = softcap and softcap * factor
        elif node.op == "Tanh" and softcap is None and first_bias == len(steps):
            softcap = 1.0
        elif _adds_bias(context, node):
            first_bias = min(first_bias, position)
        elif node.op not in RESHAPES:
            raise Refuse(Code.SCORE_FUNCTION, f"the scores pass through {node.op} ('{node.label}')")
    if softcap is not None and not 0 < softcap < np.inf:
        raise Refuse(Code.SCORE_FUNCTION, f"the scores are capped at {softcap}")
    after, weights, context_product = _after_softmax(context, softmax, sinks is not None)
    nodes = (*chain, *tail, softmax, *after)
    for tensor in (node.output for node in nodes):
        others = [user for user in context.users(tensor) if user not in nodes and user is not context_product]
        if tensor.is_output or others:
            use = f"read by '{others[0].label}'" if others else "an output"
            raise Refuse(Code.WEIGHTS_USED, f"the scores or weights '{tensor.name}' are also {use}")
    unbiased = chain[first_bias].output
    return Scores(
        product, scale, softcap, unbiased, tuple(steps[first_bias:]), biased, sinks, weights, context_product, nodes
    )


def _before_softmax(context: Context, softmax: Node) -> tuple[list[Node], Tensor | None, Tensor, list[Node]]:
    """The nodes from the product to the biased scores; the sinks; those scores; the nodes from there on."""
    facts, tensor = context.facts, softmax.required(0)
    chain: list[Node] = []
    tail: list[Node] = []
    sinks = None
    while (node := tensor.producer) and not (node.op in PRODUCTS and len(facts.data_inputs(node)) == 2):
        data = facts.data_inputs(node)
        at_end = all(each.op in RESHAPES for each in chain)
        if at_end and (shift := _subtracted_maximum(context, node)):
            tail, chain = [*tail, *chain, node, shift], []
        elif at_end and not sinks and node.op == "Concat" and data == node.reads[:1] and _is_sink(context, node):
            tail, chain, sinks = [*tail, *chain, node], [], node.required(1)
        elif len(data) == 1 and not node.bodies:
            chain.append(node)
        else:
            loose = [t for t in data if context.signature.tokens not in facts.reads(t)]
            if loose:
                names = ", ".join(sorted(f"'{source.name}'" for source in facts.reads(loose[0])))
                raise Refuse(
                    Code.MASK_INPUT, f"the mask or bias comes from the input {names}, so it need not be causal"
                )
            raise Refuse(Code.SCORE_FUNCTION, f"{node.op} ('{node.label}') combines the scores with other activations")
        tensor = data[0]
    if node is None:
        raise Refuse(Code.SCORE_FUNCTION, "the scores are not a plain product of queries and keys")
    chain = [node, *reversed(chain)]
    return chain, sinks, chain[-1].output, tail


def _subtracted_maximum(context: Context, node: Node) -> Node | None:
    reduce = node.required(1).producer if node.op == "Sub" else None
    if reduce and reduce.op == "ReduceMax" and reduce.input(0) is node.input(0):
        per_row = context.dims(reduce.output) == (*context.dims(node.output)[:-1], 1)
        return reduce if per_row else None
    return None


def _is_sink(context: Context, concat: Node) -> bool:
    if len(concat.reads) != 2 or concat.get("axis") not in (-1, len(context.dims(concat.output)) - 1):
        return False
    return context.dims(concat.required(1))[-1] == 1 and not context.facts.reads(concat.required(1))


def _adds_bias(context: Context, node: Node) -> bool:
    """Whether the node gives scores + something, or a value so low that the scores no longer matter."""
    facts = context.facts
    others = [tensor for tensor in node.reads if not facts.is_data(tensor)]
    if node.op == "Add" or (node.op == "Sub" and facts.is_data(node.required(0))):
        return True
    if node.op == "Where" and not facts.is_data(node.required(0)):
        return (_uniform_value(context, others[-1]) or 0) <= HIDDEN
    if node.op in ("Max", "Clip") and len(others) == 1 and others[0] is not node.input(2):
        return (facts.scalar(others[0]) or 0) <= HIDDEN
    return False


def _uniform_value(context: Context, tensor: Tensor) -> float | None:
    """The one value of a constant, however it is broadcast."""
    while (value := context.facts.scalar(tensor)) is None and (node := tensor.producer):
        if node.op == "ConstantOfShape":
            return context.facts.filling(node)
        if node.op not in RESHAPES | {"Expand"}:
            break
        tensor = node.required(0)
    return value


def _after_softmax(context: Context, softmax: Node, has_sinks: bool) -> tuple[list[Node], Tensor, Node]:
    tensor, nodes = softmax.output, list[Node]()
    while True:
        users = context.users(tensor)
        products = [user for user in users if user.op in PRODUCTS and len(context.facts.data_inputs(user)) == 2]
        if products and not has_sinks:
            return nodes, tensor, products[0]
        node = next((user for user in users if user.op != "IsNaN"), None)
        if node is None:
            raise Refuse(Code.WEIGHTS_USED, "the attention weights are not applied to values")
        if node.op == "Where" and _replaces_nan(context, node, tensor):
            nodes += filter(None, [node.required(0).producer])
        elif node.op == "Slice" and has_sinks and _drops_last_column(context, node):
            has_sinks = False
        elif node.op == "Dropout" and (node.input(2) is None or context.facts.scalar(node.required(2)) == 0):
            pass
        elif context.factor(node) != 1 and not (node.op in RESHAPES and context.moves(node)):
            code = Code.WEIGHTS_USED if len(users) > 1 else Code.SCORE_FUNCTION
            raise Refuse(code, f"the attention weights pass through {node.op} ('{node.label}')")
        nodes.append(node)
        tensor = node.output


def _replaces_nan(context: Context, where: Node, weights: Tensor) -> bool:
    test = where.required(0).producer
    guarded = test is not None and test.op == "IsNaN" and test.input(0) is weights and where.input(2) is weights
    return guarded and _uniform_value(context, where.required(1)) == 0


def _drops_last_column(context: Context, node: Node) -> bool:
    before = context.dims(node.required(0))
    if not context.moves(node) or context.dims(node.output) != (*before[:-1], before[-1] - 1):
        return False
    slices = context.facts.slices(node)
    return bool(slices) and all(start == 0 and at_least(step, 1) for _, start, _, step in slices)


def read_sinks(context: Context, sinks: Tensor, rows: Rows) -> tuple[float, ...]:
    """One logit per head."""
    cut = context.evaluator.cut(context.scope, [sinks])
    found = [rows.split(context.evaluator.run(cut, step)[0], step) for step in context.steps]
    per_head = found[0][:1, :, :1]
    copies = all(node.op in RESHAPES | {"Expand", "Tile"} for node in cut.nodes)
    if not copies or any((each != per_head).any() for each in found):
        raise Refuse(Code.SCORE_FUNCTION, "the extra column of logits is not one constant per head")
    return tuple(per_head.ravel().tolist())
