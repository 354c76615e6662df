"""The node by which each attention layer is known: its Softmax, or what stands for one."""

from __future__ import annotations

from collections.abc import Container

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CONVOLUTIONS, MATRIX_PRODUCTS, MS

_MATRIX_OPS = MATRIX_PRODUCTS | CONVOLUTIONS
_SOFTMAXES = ("Softmax", MS + "BiasSoftmax", MS + "QLinearSoftmax")
_PARTS_OF_SOFTMAX = ("LogSoftmax", "Exp")


def find_anchors(facts: Facts, used: Container[Tensor]) -> list[Node]:
    """Each normalises a product of two activations. The Softmax of a router or a classifier does not."""
    scores: set[Tensor] = set()  # come from such a product, with no weights or anchor since
    anchors = []
    for node in facts.index.nodes():
        if node.op in _MATRIX_OPS:
            gives_scores = _multiplies_activations(facts, node)
        else:
            gives_scores = not scores.isdisjoint(node.value_reads)
        if not gives_scores:
            continue
        if node.output in used and _normalises(facts, node):
            anchors.append(node)
        else:
            scores.update(filter(None, node.outputs))
    return anchors


def _multiplies_activations(facts: Facts, node: Node) -> bool:
    return len(node.reads) > 1 and all(facts.is_data(tensor) for tensor in node.reads[:2])


def _normalises(facts: Facts, node: Node) -> bool:
    if node.op not in _PARTS_OF_SOFTMAX:
        return node.op in _SOFTMAXES
    later = _until_products(node)
    if any(each.op in _SOFTMAXES for each in later):
        return False
    weighs = any(each.op in _MATRIX_OPS and _multiplies_activations(facts, each) for each in later)
    return weighs and (node.op == "LogSoftmax" or _is_divided_by_sum(node, later))


def _is_divided_by_sum(exp: Node, later: set[Node]) -> bool:
    """As exp(x) / sum(exp(x)) and exp(x - logsumexp(x)) are. The decay of a recurrence is neither."""
    if any(node.op == "ReduceSum" for node in later):
        return True
    difference = exp.required(0).producer
    if difference is None or difference.op != "Sub":
        return False
    total = difference.required(1).producer
    return total is not None and total.op in ("ReduceLogSumExp", "ReduceLogSum", "Log")


def _until_products(start: Node) -> set[Node]:
    """The nodes that its values reach, up to and with the first product on each way."""
    reached: set[Node] = set()
    pending = [start]
    while pending:
        for tensor in filter(None, pending.pop().outputs):
            fresh = {node for node in tensor.consumers if tensor in node.value_reads} - reached
            reached |= fresh
            pending += [node for node in fresh if node.op not in _MATRIX_OPS]
    return reached
