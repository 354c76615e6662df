"""Decompose each fused operator of a model into standard ones, so that lifting can read it.

It adds to the index and to the facts, and nothing after it does. The model itself keeps its nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions import attention, operators
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.gqa import decompose_gqa
from gqa_fuser.decompositions.gqa_lengths import LengthsReader
from gqa_fuser.decompositions.restore import Restored
from gqa_fuser.graph.build import OLDEST_OPSET
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.runtime.attention_ops import is_attention_op

_DECOMPOSITIONS: dict[str, Callable[[Decomposition], None]] = {
    "Attention": attention.decompose_standard_attention,
    "RotaryEmbedding": operators.decompose_standard_rotary,
    MS + "Attention": attention.decompose_projecting_attention,
    MS + "FusedMatMul": operators.decompose_fused_matmul,
    MS + "MultiHeadAttention": attention.decompose_multi_head_attention,
    MS + "RotaryEmbedding": operators.decompose_contrib_rotary,
}


@dataclass(frozen=True)
class Decomposed:
    used: set[Tensor]  # the tensors whose values reach an output
    grouped: dict[Node, ExistingGqa] = field(default_factory=dict)
    unreadable: dict[Node, Refuse] = field(default_factory=dict)  # attention operators that stay closed


def expand(evaluator: Evaluator, restored: Restored | None = None) -> Decomposed:
    """Decomposes the operators of the evaluator's model, which is the one in `restored` if that is given."""
    facts = evaluator.facts
    restored = restored or Restored(facts.index.model)
    expanded = Decomposed(facts.index.used())
    reader = LengthsReader(evaluator)
    nodes = [node for node in facts.index.nodes() if _is_wanted(node, expanded.used)]
    anchors = [node for node in facts.index.nodes() if node.output.name in restored.layers] if restored.layers else []
    expanded.grouped.update({node: restored.layers[node.output.name] for node in anchors})
    for node in nodes:
        with attempt(f"to expand {node.proto.op_type} '{node.label}'") as outcome:
            if restored.refused and node.op == GQA:
                raise restored.refused
            _expand(facts, node, reader, expanded)
        if outcome.refused and is_attention_op(node):
            expanded.unreadable[node] = outcome.refused
    if nodes:
        expanded.used.update(facts.index.used())
    return expanded


def _is_wanted(node: Node, used: Collection[Tensor]) -> bool:
    return (node.op in _DECOMPOSITIONS or is_attention_op(node)) and any(tensor in used for tensor in node.outputs)


def _expand(facts: Facts, node: Node, reader: LengthsReader, expanded: Decomposed) -> None:
    require_editable(node.scope)
    decomposition = Decomposition(facts, node, expanded.used)
    if node.op == GQA:
        expanded.grouped[node] = decompose_gqa(decomposition, reader)
    elif node.op in _DECOMPOSITIONS:
        _DECOMPOSITIONS[node.op](decomposition)
    else:
        raise Refuse(Code.OPERATOR_FORM, f"the operator {node.op} is not one that can be read")


def require_editable(scope: Scope) -> None:
    opset = scope.index.model.opset
    if opset < OLDEST_OPSET:
        raise Refuse(Code.OLD_OPSET, f"the model has opset {opset}, and the new nodes need {OLDEST_OPSET}")
    while scope.owner:
        if scope.owner.op != "If":
            raise Refuse(Code.IN_LOOP, f"it is inside the {scope.owner.proto.op_type} node '{scope.owner.label}'")
        scope = scope.owner.scope
