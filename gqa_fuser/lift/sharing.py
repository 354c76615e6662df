"""Layers that attend to the same keys and values. The first owns them, and the others borrow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gqa_fuser.graph.index import Node
from gqa_fuser.ir.block import AttentionBlock

Blocks = Mapping[Node, AttentionBlock]


def groups_of(blocks: Blocks) -> list[list[Node]]:
    """The anchors of each store, in the order of `blocks`."""
    groups: dict[object, list[Node]] = {}
    for anchor, block in blocks.items():
        groups.setdefault((block.scope, block.store or anchor), []).append(anchor)
    return list(groups.values())


def find_strangers(blocks: Blocks) -> dict[Node, str]:
    """The layers whose cache is read by a product that is not of a layer just like them, and why they are left."""
    found: dict[Node, str] = {}
    for group in groups_of(blocks):
        own = frozenset().union(*(blocks[anchor].products for anchor in group))
        readers = frozenset().union(*(blocks[anchor].other_readers for anchor in group))
        strangers = sorted(node.label for node in readers - own)
        if strangers:
            found |= dict.fromkeys(group, f"its cache is also read by '{strangers[0]}', which cannot be fused with it")
        elif len({_storage(blocks[anchor]) for anchor in group}) > 1:
            found |= dict.fromkeys(group, "the layers that share its keys and values read them in different ways")
    return found


def _storage(block: AttentionBlock) -> object:
    return block.dtype, block.kv_heads, block.head_size, block.value_size, block.caches, block.value


def with_owners(blocks: Blocks) -> dict[Node, AttentionBlock]:
    marked = dict(blocks)
    for owner, *others in groups_of(blocks):
        marked[owner] = _marked(blocks[owner], lends=bool(others), borrows=False)
        marked |= {anchor: _marked(blocks[anchor], lends=False, borrows=True) for anchor in others}
    return marked


def _marked(block: AttentionBlock, lends: bool, borrows: bool) -> AttentionBlock:
    fallback = block.fallback and _marked(block.fallback, lends, borrows)
    return replace(block, lends=lends, borrows=borrows, fallback=fallback)
