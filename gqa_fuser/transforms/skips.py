"""Finding the nodes that drop the padding in a model, and taking them out again."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.edit import merged
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.runtime.gqa import Gqa


def is_served(layer: Node) -> bool:
    """Of a layer for compacted tokens: whether it gets them so from the moves that put the padding back."""
    return bool(_shortenings(layer))


def _shortenings(layer: Node) -> list[Node]:
    """Lengths are written with a Cast at their end. A Sub after that takes the padding off them."""
    gqa = Gqa.read(layer)
    producers = [tensor.producer for tensor in (gqa.seqlens_k, gqa.query_seqlens) if tensor]
    return [node for node in producers if node and node.op == "Sub"]


def find_skips(facts: Facts) -> list[Node]:
    """Each stands for its first input."""
    found: dict[Node, None] = {}
    for node in facts.index.nodes():
        if node.op == GQA and facts.fused.has(node, Trait.COMPACT):
            found |= dict.fromkeys(_shortenings(node))
        elif node.op == "GatherND" and _is_a_move(facts, node):
            found[node] = None
    return list(found)


def _is_a_move(facts: Facts, node: Node) -> bool:
    """Between the tokens of the rows and a list whose length only the mask's values tell."""
    signature = facts.signature
    ends = {(facts[tensor].shape or ())[:2] for tensor in (node.required(0), node.output)}
    is_listed = any(end[1:] == (None,) for end in ends)
    places = node.required(1)
    is_by_the_mask = signature.mask in facts.reads(places) and not facts.is_data(places)
    return (signature.batch, signature.new) in ends and is_listed and is_by_the_mask


def without_skips(facts: Facts) -> Model:
    """The model stays as it is if they are not all found. Its record then still counts them, and it is not read."""
    own = facts.fusion
    skips = find_skips(facts) if own and own.skips else []
    if own is None or not skips or len(skips) != own.skips:
        return facts.index.model
    names: dict[Tensor, Tensor] = {}
    for node in skips:
        source = node.required(0)
        names |= {source: node.output} if node.output.is_output else {node.output: source}
    stripped = merged(facts.index, skips, names)
    return stripped.annotated(skips=0)
