"""Token regions, and what may be in one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW
from gqa_fuser.analysis.size import product, symbols
from gqa_fuser.analysis.tokenwise import Mark, follow_tokens, tokens_in, varies_by_token
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, LOOKUPS, MS
from gqa_fuser.graph.refusal import Refuse

_ROTARY = MS + "RotaryEmbedding"


@dataclass(frozen=True)
class TokenRegion:
    """Nodes that treat each token alone, so that their tokens can be reordered, dropped or selected at the edge."""

    reads: dict[Node, list[Tensor]]  # its nodes, each with the inputs that have an entry for each token
    marks: dict[Tensor, Mark] = field(default_factory=dict)  # where the tokens are, unless the shape says so

    @property
    def entering(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for node in self.reads for tensor in self.entering_at(node)))

    @property
    def leaving(self) -> list[Tensor]:
        return [tensor for node in self.reads for tensor in self.leaving_at(node)]

    def entering_at(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in self.reads[node] if tensor.producer not in self.reads]

    def leaving_at(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in results_of(node) if tensor.is_output or any(self.readers_outside(tensor))]

    def readers_outside(self, tensor: Tensor) -> Iterator[Node]:
        """The nodes outside the region that read the tensor's values, and not only its shape."""
        return (node for node in tensor.consumers if tensor in node.value_reads and node not in self.reads)

    def readers_within(self, tensor: Tensor) -> set[Node]:
        return {node for node in tensor.consumers if node in self.reads}

    def drop(self, nodes: Iterable[Node]) -> None:
        for node in list(nodes):
            del self.reads[node]

    @property
    def moves(self) -> int:
        return len(self.entering) + len(self.leaving)


def results_of(node: Node) -> list[Tensor]:
    return [node.output] if node.op == GQA else [tensor for tensor in node.outputs if tensor]


def rows_mark(facts: Facts, tensor: Tensor) -> Mark | None:
    """Where the tokens are, if the tensor can be moved: it is [batch, new], with any further axes of fixed sizes."""
    signature = facts.signature
    dims = facts[tensor].shape or ()
    if dims[:2] != (signature.batch, signature.new) or not all(isinstance(dim, int) and dim for dim in dims[2:]):
        return None
    return tokens_in(dims, signature.batch, signature.new, product(dims[2:]))


def has_movable_edge(facts: Facts, region: TokenRegion, node: Node) -> bool:
    return all(rows_mark(facts, tensor) for tensor in (*region.entering_at(node), *region.leaving_at(node)))


def by_token(facts: Facts, nodes: Iterable[Node], given: Mapping[Node, list[Tensor]]) -> TokenRegion:
    """The nodes that work on the tokens and are indifferent to their order, together with the `given` ones."""
    region = TokenRegion({})
    for node in nodes:
        if node in given:
            region.reads[node] = given[node]
        elif _is_rotary_by_token(facts, node):
            region.reads[node] = node.reads[:2]
        else:
            _add_if_by_token(facts, region, node)
    return region


def _add_if_by_token(facts: Facts, region: TokenRegion, node: Node) -> None:
    varying = [tensor for tensor in node.value_reads if varies_by_token(facts, tensor)]
    given = {tensor: region.marks.get(tensor) or rows_mark(facts, tensor) for tensor in varying}
    known = {tensor: mark for tensor, mark in given.items() if mark}
    if not any(map(facts.is_data, varying)) or len(known) < len(given):
        return
    try:
        results = follow_tokens(facts, node, known)
    except Refuse:
        return
    # A move goes by the shape, so the tokens have to be where the shape suggests.
    if all(rows_mark(facts, tensor) in (None, mark) for tensor, mark in results.items()):
        region.marks.update(results)
        region.reads[node] = varying


def _is_rotary_by_token(facts: Facts, node: Node) -> bool:
    """True for a RotaryEmbedding that has a position for each token, by which it looks its angles up."""
    if node.op != _ROTARY or any(map(facts.is_data, node.reads[2:])):
        return False
    x, positions = node.reads[:2]
    return len(facts[x].shape or ()) == 3 and all(rows_mark(facts, tensor) for tensor in (x, positions))


def is_idle_start(facts: Facts, region: TokenRegion, node: Node) -> bool:
    """True if the region begins at the node, and would need no more moves if it began after it."""
    is_first = not any(tensor.producer in region.reads for tensor in region.reads[node])
    is_only_reader = all(region.readers_within(tensor) == {node} for tensor in region.reads[node])
    results = results_of(node)
    return is_first and is_only_reader and len(results) == 1 and rows_mark(facts, *results) is not None


def is_embedding(facts: Facts, node: Node) -> bool:
    """An embedding lookup costs no more than a move and checks every token, so it stays outside a region."""
    return node.op in LOOKUPS and not facts.is_data(node.required(0))


def operands_of(facts: Facts, layer: Node) -> list[Tensor]:
    """The query, key and value of a GroupQueryAttention node, leaving out any that are empty."""
    given = [tensor for tensor in layer.inputs[:3] if tensor]
    return [tensor for tensor in given if (facts[tensor].shape or ())[1:2] != (0,)]


def has_open_sizes(facts: Facts) -> bool:
    """True if the model takes any number of rows and tokens. Only then do the shapes show where those are."""
    signature = facts.signature
    return symbols(signature.new) == {NEW} and (signature.batch == 1 or symbols(signature.batch) == {BATCH})


def can_resize(facts: Facts, region: TokenRegion, node: Node) -> bool:
    """True if the node can run on another number of tokens: none of its other inputs is sized by them."""
    if is_embedding(facts, node):
        return False
    if node.op == "Tile" or (node.op == "Squeeze" and node.input(1) is None and not node.get("axes")):
        return False
    if node.op == _ROTARY:  # its tables are looked up
        return True
    shapes = [facts[tensor].shape for tensor in node.value_reads if tensor not in region.reads[node]]
    return all(shape is not None and all(isinstance(dim, int) for dim in shape) for shape in shapes)
