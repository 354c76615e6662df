"""Where a layer, lifted or not, would hide the padding from its queries."""

from __future__ import annotations

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.lift.before_softmax import follow_logits
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.fill import fill_value
from gqa_fuser.lift.padding_probes import Gate


def read_gate(context: Context, anchor: Node, proven: bool) -> Gate:
    if anchor.op not in ("Softmax", "LogSoftmax", "Exp"):
        raise Refuse(Code.PADDING_LEAK, f"{anchor.op} adds a bias of its own")
    logits = follow_logits(context, anchor)
    unbiased = logits.biased
    biasing = []
    for node in reversed(logits.steps):
        if not _only_adds(context, node):
            break
        biasing.append(node)
        (unbiased,) = context.facts.data_inputs(node)
    dims = context.dims(logits.biased)
    if anchor.op != "Exp" and anchor.get("axis", -1) not in (-1, len(context.dims(anchor.output)) - 1):
        raise Refuse(Code.PADDING_LEAK, "it is not over the last axis")
    weights = _weights(context, anchor)
    if not proven:
        weights = [tensor for tensor in weights if (context.facts[tensor].shape or ())[-1:] == dims[-1:]]
    return Gate(anchor.scope, unbiased, logits.biased, tuple(biasing), dims, frozenset(weights), proven)


def _only_adds(context: Context, node: Node) -> bool:
    """Whether scores of 0 show what the node does to any scores."""
    facts = context.facts
    if node.op == "Where":
        return not facts.is_data(node.required(0))
    if node.op in ("Sub", "Max", "Clip"):
        return facts.is_data(node.required(0))
    return node.op == "Add" or node.op in RESHAPES or (context.factor(node) or 0) > 0


def _weights(context: Context, anchor: Node) -> list[Tensor]:
    """The tensors that are 0 for a hidden key."""
    found = [anchor.output]
    if anchor.op == "LogSoftmax":
        found = [node.output for node in context.users(anchor.output) if node.op == "Exp"]
    for tensor in found:
        found += [node.output for node in context.users(tensor) if _keeps_zeros(context, node, tensor)]
    return found


def _keeps_zeros(context: Context, node: Node, weights: Tensor) -> bool:
    facts = context.facts
    if node.op == "Where":
        others = [tensor for tensor in node.reads[1:] if tensor is not weights]
        return len(others) == 1 and fill_value(facts, others[0]) == 0
    if node.op == "Slice":
        ranges = facts.slices(node)
        return bool(ranges) and all(start == 0 and step == 1 for _, start, _, step in ranges)
    if node.op == "Mul":
        return True
    return node.op in RESHAPES | {"Div", "Dropout"} and node.input(0) is weights
