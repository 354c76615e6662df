"""Take from the model's inputs every size that was read off a tensor that is going, or off the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.ir.block import AttentionBlock


def rebuild_sizes(
    facts: Facts, builders: Mapping[Scope, Builder], blocks: Sequence[AttentionBlock], from_mask: bool
) -> None:
    replaced: set[Tensor] = set()
    wanted: set[Tensor] = set()
    for scope, builder in builders.items():
        replaced.update(filter(None, map(scope.tensors.get, builder.taken_over)))
        wanted.update(filter(None, map(scope.lookup, builder.borrowed)))
    staying = facts.index.used(also=wanted, replaced=replaced)
    changed = replaced | {side.past.tensor for block in blocks for side in block.caches if side.past}
    rewritten = {block.scope for block in blocks}
    for scope, builder in builders.items():
        if not any(map(scope.is_within, rewritten)):
            continue
        inputs = StepInputs(builder, facts, scope, facts.past(scope), from_mask)
        for node in scope.leaves():
            if node.op in ("Shape", "Size") and _is_stale(node.required(0), changed, staying):
                _rebuild(inputs, node)


def _is_stale(source: Tensor, changed: set[Tensor], staying: set[Tensor]) -> bool:
    if source.producer and source not in staying:
        return True
    while source not in changed and source.producer and source.producer.op in ("Cast", "Identity"):
        source = source.producer.required(0)
    return source in changed


def _rebuild(inputs: StepInputs, node: Node) -> None:
    info = inputs.facts[node.output]
    if info.values and inputs.can_build(info.items):
        value = inputs.shape(info.items) if info.dims else inputs.scalar(info.items[0])
        inputs.b.node("Identity", [value], [node.output.name])
