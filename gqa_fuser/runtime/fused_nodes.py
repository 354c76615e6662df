"""The GroupQueryAttention nodes of a model, each with its annotation if gqa-fuser wrote it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from gqa_fuser.graph.assertion import assertions_before
from gqa_fuser.graph.fusion import NAMESPACE, FusedLayer, Trait
from gqa_fuser.graph.index import Index, Node
from gqa_fuser.graph.ops import GQA
from gqa_fuser.runtime.gqa import Gqa


class FusedNodes:
    """Matches the model's annotated layers to its nodes."""

    def __init__(self, index: Index) -> None:
        nodes = gqa_nodes(index)
        fusion = index.model.fusion
        self.layers = _matched(fusion.layers, nodes) if fusion else {}
        self._nodes = nodes

    @cached_property
    def is_lost(self) -> bool:
        """Whether gqa-fuser wrote a node that could be misread without its entry, and the entry is gone."""
        return any(node not in self.layers and _is_ours(node) and _may_have_traits(node) for node in self._nodes)

    def has(self, node: Node, trait: Trait) -> bool:
        return node in self.layers and trait in self.layers[node].traits

    def keys_seen(self, node: Node) -> int | None:
        """The window of a GroupQueryAttention node, in the release that it was written for."""
        return Gqa.read(node).keys_seen(self.has(node, Trait.OLD_WINDOW))


def gqa_nodes(index: Index) -> list[Node]:
    """The model's GroupQueryAttention nodes, but for one in a function of ours, which tests the runtime's release."""
    nodes = [node for scope in index.main.walk() for node in scope.originals() if node.op == GQA]
    return [node for node in nodes if node.origin is None or node.origin.proto.domain != NAMESPACE]


def _is_ours(node: Node) -> bool:
    """Without guards, only the name of a tensor is left to show it."""
    lengths = Gqa.read(node).seqlens_k
    return lengths is not None and (bool(assertions_before(lengths)) or lengths.name.startswith(NAMESPACE))


def _may_have_traits(node: Node) -> bool:
    gqa = Gqa.read(node)
    return gqa.local_window_size > 0 or bool(gqa.do_rotary) or bool(node.scope.branch)


def _matched(layers: Sequence[FusedLayer], nodes: Sequence[Node]) -> dict[Node, FusedLayer]:
    """Matches by the output's name or, if another tool has renamed the tensors, by order."""
    matched: dict[Node, FusedLayer] = {}
    for branch in {layer.branch for layer in layers}:
        entries = {layer.output: layer for layer in layers if layer.branch == branch}
        own = [node for node in nodes if node.scope.branch == branch]
        named = {node: entries[node.output.name] for node in own if node.output.name in entries}
        if len(named) < len(own) == len(entries):
            named = dict(zip(own, entries.values(), strict=True))
        matched |= named
    return matched
