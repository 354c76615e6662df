"""The nodes that run on compacted tokens: the layers, and as much between them as saves moves."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import NEW
from gqa_fuser.facts.size import product, symbols
from gqa_fuser.facts.tokenwise import Mark, follow_tokens, tokens_in, varies_by_token
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.ort.gqa import Gqa

_ROTARY = MS + "RotaryEmbedding"


@dataclass(frozen=True)
class Region:
    reads: dict[Node, list[Tensor]]  # its nodes, each with the inputs that have an entry for each token

    @property
    def entering(self) -> list[Tensor]:
        return list(
            dict.fromkeys(each for own in self.reads.values() for each in own if each.producer not in self.reads)
        )

    @property
    def leaving(self) -> list[Tensor]:
        results = [tensor for node in self.reads for tensor in _results(node)]
        return [tensor for tensor in results if tensor.is_output or any(self.readers_outside(tensor))]

    def readers_outside(self, tensor: Tensor) -> Iterator[Node]:
        """A reader of its shape alone is as well served by either order."""
        return (node for node in tensor.consumers if tensor in node.value_reads and node not in self.reads)

    @property
    def moves(self) -> int:
        return len(self.entering) + len(self.leaving)


def find_region(facts: Facts, scope: Scope, layers: Collection[Node]) -> Region:
    """`layers` are the scope's GroupQueryAttention nodes that need their tokens compacted."""
    least = Region({node: _operands(facts, node) for node in layers})
    if NEW not in symbols(facts.signature.new):  # then no shape shows which axis the tokens are on
        return least
    region = _candidates(facts, scope, least)
    while unfit := [node for node in region.reads if node not in layers and _is_unfit(facts, region, node)]:
        for node in unfit:
            del region.reads[node]
    _trim(facts, region, layers)
    return region if region.moves < least.moves else least


def _operands(facts: Facts, layer: Node) -> list[Tensor]:
    gqa = Gqa.read(layer)
    given = [tensor for tensor in (gqa.query, gqa.key, gqa.value) if tensor]
    return [tensor for tensor in given if (facts[tensor].shape or ())[1:2] != (0,)]


def _results(node: Node) -> list[Tensor]:
    return [node.output] if node.op == GQA else [tensor for tensor in node.outputs if tensor]


def _rows_mark(facts: Facts, tensor: Tensor) -> Mark | None:
    """Of a tensor that can be moved: [batch, new], or that with further axes of fixed sizes."""
    signature = facts.signature
    dims = facts[tensor].shape or ()
    if dims[:2] != (signature.batch, signature.new) or not all(isinstance(dim, int) and dim for dim in dims[2:]):
        return None
    return tokens_in(dims, signature.batch, signature.new, product(dims[2:]))


def _candidates(facts: Facts, scope: Scope, least: Region) -> Region:
    """Every node on the tokens that is indifferent to their order."""
    region = Region({})
    marks: dict[Tensor, Mark | None] = {}
    for node in scope.nodes:
        if node in least.reads:
            region.reads[node] = least.reads[node]
            continue
        if _is_rotary_by_token(facts, node):
            region.reads[node] = node.reads[:2]
            continue
        varying = [tensor for tensor in node.value_reads if varies_by_token(facts, tensor)]
        given = {tensor: marks.get(tensor) or _rows_mark(facts, tensor) for tensor in varying}
        known = {tensor: mark for tensor, mark in given.items() if mark}
        if not any(map(facts.is_data, varying)) or len(known) < len(given):
            continue
        try:
            results = follow_tokens(facts, node, known)
        except Refuse:
            continue
        # A move goes by the shape, so the tokens have to be where the shape suggests.
        if all(_rows_mark(facts, tensor) in (None, mark) for tensor, mark in results.items()):
            marks |= results
            region.reads[node] = varying
    return region


def _is_rotary_by_token(facts: Facts, node: Node) -> bool:
    """With a position for each token. That chooses the row of the tables, whatever their rows stand for."""
    if node.op != _ROTARY or any(map(facts.is_data, node.reads[2:])):
        return False
    x, positions = node.reads[:2]
    return len(facts[x].shape or ()) == 3 and all(_rows_mark(facts, tensor) for tensor in (x, positions))


def _is_unfit(facts: Facts, region: Region, node: Node) -> bool:
    """Whether it is at the region's edge with a tensor that cannot be moved."""
    entering = [tensor for tensor in region.reads[node] if tensor.producer not in region.reads]
    leaving = [tensor for tensor in _results(node) if tensor.is_output or any(region.readers_outside(tensor))]
    return not all(_rows_mark(facts, tensor) for tensor in (*entering, *leaving))


def _trim(facts: Facts, region: Region, layers: Collection[Node]) -> None:
    """Drop what saves no move, such as the head, whose logits are far wider than its input."""
    for node in reversed(list(region.reads)):
        readers = [reader for tensor in _results(node) for reader in tensor.consumers if reader in region.reads]
        inputs = set(region.reads[node])
        if node not in layers and not readers and len(inputs) == 1 and _rows_mark(facts, *inputs):
            del region.reads[node]
    for node in list(region.reads):
        is_first = not any(tensor.producer in region.reads for tensor in region.reads[node])
        results = _results(node)
        is_only_reader = all(_readers_within(region, tensor) == {node} for tensor in region.reads[node])
        if node not in layers and is_first and is_only_reader and len(results) == 1 and _rows_mark(facts, *results):
            del region.reads[node]


def _readers_within(region: Region, tensor: Tensor) -> set[Node]:
    return {node for node in tensor.consumers if node in region.reads}
