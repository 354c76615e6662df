"""Expand the fused operators of a model, so that analysis sees only standard ones."""

from __future__ import annotations

from collections.abc import Mapping

from gqa_fuser.expand.grouped import expand_grouped
from gqa_fuser.expand.operators import EXPANDERS, Expansion
from gqa_fuser.graph.build import OLDEST_OPSET
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import Refusal

_EXPANDERS = EXPANDERS | {GQA: expand_grouped}


def expand_all(evaluator: Evaluator) -> tuple[Mapping[Scope, Context], dict[Node, Refusal]]:
    """A context for each scope, and a refusal for each attention operator that could not be expanded."""
    index = evaluator.facts.index
    used = index.used()
    contexts = {scope: Context(evaluator, scope, used) for scope in index.main.walk()}
    nodes = [n for n in index.nodes() if (n.op in _EXPANDERS or _is_attention(n)) and not used.isdisjoint(n.outputs)]
    refusals = {node: _expand(contexts[node.scope], node) for node in nodes}
    if nodes:
        used |= index.used()
    return contexts, {node: refusal for node, refusal in refusals.items() if refusal and _is_attention(node)}


def require_editable(scope: Scope) -> None:
    if (opset := scope.index.model.opset) < OLDEST_OPSET:
        raise Refuse(Code.OLD_OPSET, f"the model has opset {opset}, and the new nodes need {OLDEST_OPSET}")
    while scope.owner:
        if scope.owner.op != "If":
            raise Refuse(Code.IN_LOOP, f"it is inside the {scope.owner.proto.op_type} node '{scope.owner.label}'")
        scope = scope.owner.scope


def _is_attention(node: Node) -> bool:
    return node.proto.op_type.endswith("Attention") and node.proto.op_type != "LinearAttention"


def _expand(context: Context, node: Node) -> Refusal | None:
    try:
        require_editable(node.scope)
        if node.op not in _EXPANDERS:
            raise Refuse(Code.OPERATOR_FORM, f"the operator {node.op} is not one that can be read")
        _EXPANDERS[node.op](Expansion(context, node))
    except Refuse as refuse:
        return refuse.at(node.label)
    return None
