"""Cross-layer KV sharing. The first layer owns the keys and values, and the later ones are its KV readers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gqa_fuser.graph.index import Node
from gqa_fuser.ir.block import AttentionBlock

Blocks = Mapping[Node, AttentionBlock]


def groups_of(blocks: Blocks) -> list[list[Node]]:
    """The anchors, grouped by the keys and values that their layers attend to, in the order of `blocks`."""
    groups: dict[object, list[Node]] = {}
    for anchor, block in blocks.items():
        groups.setdefault((block.scope, block.store or anchor), []).append(anchor)
    return list(groups.values())


def find_unfusable_sharing(blocks: Blocks) -> dict[Node, str]:
    """The layers that cannot be fused because of another reader of their cache, each with the reason."""
    found: dict[Node, str] = {}
    for group in groups_of(blocks):
        own = frozenset().union(*(blocks[anchor].products for anchor in group))
        readers = frozenset().union(*(blocks[anchor].other_readers for anchor in group))
        outsiders = sorted(node.label for node in readers - own)
        if outsiders:
            found |= dict.fromkeys(group, f"its cache is also read by '{outsiders[0]}', which cannot be fused with it")
        elif len({_storage(blocks[anchor]) for anchor in group}) > 1:
            found |= dict.fromkeys(group, "the layers that share its keys and values read them in different ways")
    return found


def _storage(block: AttentionBlock) -> object:
    return block.dtype, block.kv_heads, block.head_size, block.value_size, block.caches, block.value


def with_owners(blocks: Blocks) -> dict[Node, AttentionBlock]:
    """The blocks, with the owner and the KV readers of each group marked."""
    marked = dict(blocks)
    for owner, *others in groups_of(blocks):
        marked[owner] = _marked(blocks[owner], has_kv_readers=bool(others), is_kv_reader=False)
        marked |= {anchor: _marked(blocks[anchor], has_kv_readers=False, is_kv_reader=True) for anchor in others}
    return marked


def _marked(block: AttentionBlock, has_kv_readers: bool, is_kv_reader: bool) -> AttentionBlock:
    fallback = block.fallback and _marked(block.fallback, has_kv_readers, is_kv_reader)
    return replace(block, has_kv_readers=has_kv_readers, is_kv_reader=is_kv_reader, fallback=fallback)
