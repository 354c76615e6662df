"""Which output continues which cache input."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import ATTENTION, MOVES


def cache_pairs(facts: Facts) -> dict[Tensor, Tensor]:
    """Each past input with the output that it is copied into, in the order of the model's inputs."""
    outputs, pairs = set(facts.index.main.outputs), {}
    for past in facts.signature.pasts:
        pending, seen = [past], {past}
        while pending and past not in pairs:
            tensor = pending.pop(0)
            if tensor in outputs:
                pairs[past] = tensor
            following = [each for each in _copies(tensor) if each and each not in seen]
            seen.update(following)
            pending += following
    return pairs


def _copies(tensor: Tensor) -> Iterator[Tensor | None]:
    owner: Node | None = tensor.scope.owner
    if owner and tensor.is_output and owner.op == "If":
        yield from owner.outputs[tensor.scope.outputs.index(tensor) :][:1]
    for node in tensor.consumers:
        slots, _ = ATTENTION.get(node.op, ((), 0))
        for position, slot in enumerate(slots):
            if node.input(slot) is tensor:
                yield from node.outputs[position + 1 : position + 2]
        if node.op in MOVES and tensor in node.value_reads:
            yield from node.outputs
