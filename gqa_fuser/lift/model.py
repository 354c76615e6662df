"""Find every attention layer of a model, and lift each into a block or a refusal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gqa_fuser.block import AttentionBlock
from gqa_fuser.graph.build import OLDEST_OPSET
from gqa_fuser.graph.index import Node, Scope, in_order
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.expand import EXPANDERS, Expansion
from gqa_fuser.lift.grouped import expand_grouped
from gqa_fuser.lift.layer import lift_layer
from gqa_fuser.lift.scores import is_attention
from gqa_fuser.probe.audit import Unproven
from gqa_fuser.probe.evaluate import CannotRun, Evaluator
from gqa_fuser.probe.ops import GQA
from gqa_fuser.refusals import Refusal, Refuse

Layer = AttentionBlock | Refusal

_EXPANDERS = EXPANDERS | {GQA: expand_grouped}


def lift_model(evaluator: Evaluator, progress: Callable[[int, int], None]) -> list[Layer]:
    """One entry for each attention layer, in the order of the graph."""
    facts, index = evaluator.facts, evaluator.facts.index
    used = index.used()
    contexts = {scope: Context(evaluator, scope, used) for scope in index.main.walk()}
    layers: dict[Node, Layer] = {}
    opened = False
    for node in index.nodes():
        if (node.op in _EXPANDERS or _is_fused_attention(node)) and not used.isdisjoint(node.outputs):
            opened = True
            if (refusal := _expand(contexts[node.scope], node)) and _is_fused_attention(node):
                layers[node] = refusal
    if opened:
        used |= index.used()

    anchors = [n for n in index.nodes() if n.op == "Softmax" and n.output in used and is_attention(facts, n)]
    for done, softmax in enumerate(anchors):
        progress(done, len(anchors))
        try:
            _require_editable(softmax.scope)
            layers[softmax] = lift_layer(contexts[softmax.scope], softmax)
        except Refuse as refuse:
            layers[softmax] = refuse.at(softmax.label)
    ordered = [layers[node] for node in in_order(layers)]
    return _with_buffers(_without_leaks(ordered))


def _is_fused_attention(node: Node) -> bool:
    return node.proto.op_type.endswith("Attention") and node.proto.op_type != "LinearAttention"


def _expand(context: Context, node: Node) -> Refusal | None:
    try:
        _require_editable(node.scope)
        if node.op not in _EXPANDERS:
            raise Refuse("operator_form", f"the operator {node.op} is not one that can be read")
        _EXPANDERS[node.op](Expansion(context, node))
    except Refuse as refuse:
        return refuse.at(node.label)
    except (Unproven, CannotRun) as error:
        return Refuse("operator_form", str(error)).at(node.label)
    return None


def _require_editable(scope: Scope) -> None:
    if (opset := scope.index.model.opset) < OLDEST_OPSET:
        raise Refuse("old_opset", f"the model has opset {opset}, and the new nodes need {OLDEST_OPSET}")
    while scope.owner:
        if scope.owner.op != "If":
            raise Refuse("in_loop", f"it is inside the {scope.owner.proto.op_type} node '{scope.owner.label}'")
        scope = scope.owner.scope


def _without_leaks(layers: list[Layer]) -> list[Layer]:
    """The operator gives padded tokens other values. A later layer that attends to them would show it."""
    result: list[Layer] = []
    leak: dict[Scope | None, str] = {}
    for layer in reversed(layers):
        if isinstance(layer, Refusal):
            if layer.code == "padding_leak":
                leak[None] = layer.node
        elif not layer.mask.padded:
            leak[layer.scope] = layer.label
        elif reader := leak.get(layer.scope) or leak.get(None):
            layer = Refuse("padding_leak", f"the later layer '{reader}' attends to padded tokens").at(layer.label)
        result.append(layer)
    return result[::-1]


def _with_buffers(layers: list[Layer]) -> list[Layer]:
    """In a merged decoder, give the branch without a cache the inputs in which the other branch keeps it."""
    blocks = [layer for layer in layers if isinstance(layer, AttentionBlock) and layer.mask.padded]
    pasts = {
        (block.scope.owner, block.scope.outputs.index(cache.present)): cache.past.tensor
        for block in blocks
        for cache in block.caches
        if block.scope.owner and cache.past and cache.present and cache.standard
    }

    def completed(block: AttentionBlock) -> AttentionBlock:
        if block.has_past or block.scope.owner is None or not block.mask.padded:
            return block
        slots = [block.scope.outputs.index(cache.present) if cache.present else -1 for cache in block.caches]
        key, value = (pasts.get((block.scope.owner, slot)) for slot in slots)
        if not key or not value:
            return block
        return replace(block, caches=(replace(block.caches[0], buffer=key), replace(block.caches[1], buffer=value)))

    return [completed(layer) if isinstance(layer, AttentionBlock) else layer for layer in layers]
