"""Embeddings that a model puts in front of its tokens, such as an image's or a soft prompt's."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW, lengths_in
from gqa_fuser.analysis.size import Size, symbol, symbols
from gqa_fuser.runtime.attention_ops import is_attention_op

_RANK = 3  # [batch, tokens, channels]


def find_front(facts: Facts) -> Size:
    """How many rows the layers see before the tokens' own: a number, or the length of another input."""
    signature = facts.signature
    if signature.tokens is None or isinstance(signature.new, int):
        return 0
    for node in facts.index.main.leaves():
        if node.op == "Softmax" or is_attention_op(node):
            break
        shapes = [facts[tensor].shape or () for tensor in node.reads]
        if node.op != "Concat" or node.get("axis") not in (1, -2) or any(len(shape) != _RANK for shape in shapes):
            continue
        *fronts, own = shapes
        is_of_tokens = own[:2] == (signature.batch, signature.new) and signature.tokens in facts.reads(node.reads[-1])
        has_a_cache = any(signature.caches.keys() & facts.reads(tensor) for tensor in node.reads)
        if is_of_tokens and fronts and not has_a_cache and all(_is_own_length(shape[1]) for shape in fronts):
            front: Size = sum(shape[1] for shape in fronts)
            return front
    return 0


def _is_own_length(size: Size | None) -> bool:
    if size is None or isinstance(size, int):
        return size is not None
    return any(size == symbol(name) for name in symbols(size) - {BATCH, NEW} - lengths_in(size))
