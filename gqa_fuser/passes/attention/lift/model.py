"""Find every attention layer of a model, and lift each into a block or a refusal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gqa_fuser.expand.stage import expand_all, require_editable
from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.index import Node, in_order
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.passes.attention.block import AttentionBlock
from gqa_fuser.passes.attention.lift.layer import lift_layer
from gqa_fuser.passes.attention.lift.padding import applies_mask, readers_of_padding
from gqa_fuser.passes.attention.lift.scores import is_attention
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import Refusal

Layer = AttentionBlock | Refusal


def lift_model(evaluator: Evaluator, progress: Callable[[int, int], None]) -> list[Layer]:
    """One entry for each attention layer, in the order of the graph."""
    facts = evaluator.facts
    contexts, unreadable = expand_all(evaluator)
    layers: dict[Node, Layer] = dict(unreadable)
    hides = {node: applies_mask(facts, node) for node in unreadable}
    softmaxes = [n for n in facts.index.nodes() if n.op == "Softmax" and n.output in contexts[n.scope].used]
    anchors = [node for node in softmaxes if is_attention(facts, node)]
    for done, softmax in enumerate(anchors):
        progress(done, len(anchors))
        try:
            require_editable(softmax.scope)
            layers[softmax] = block = lift_layer(contexts[softmax.scope], softmax)
            hides[softmax] = block.mask.padded
        except Refuse as refuse:
            layers[softmax] = refuse.at(softmax.label)
            foreign = refuse.code == "cross_attention"
            hides[softmax] = foreign or (not refuse.sees_padding and applies_mask(facts, softmax))
    return _with_buffers(_without_leaks(facts, [layers[node] for node in in_order(layers)], hides))


def _without_leaks(facts: Facts, layers: list[Layer], hides: dict[Node, bool]) -> list[Layer]:
    padded = [layer.context for layer in layers if isinstance(layer, AttentionBlock) and layer.mask.padded]
    readers = readers_of_padding(facts, padded, hides) if padded else {}
    # One branch of a merged decoder reads the cache that the other wrote.
    for node in (node for node, hidden in hides.items() if not hidden and node.scope.owner):
        readers |= {context: node for context in padded if context.scope is not node.scope}
    return [
        Refuse(Code.PADDING_LEAK, f"the later node '{readers[layer.context].label}' reads padded tokens").at(
            layer.label
        )
        if isinstance(layer, AttentionBlock) and layer.context in readers
        else layer
        for layer in layers
    ]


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
