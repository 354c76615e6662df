"""Between a model's cache tensors, in whatever type and order, and the operator's [batch, KV heads, tokens, size]."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.passes.attention.block import AttentionBlock, CacheSide
from gqa_fuser.passes.attention.lower.views import converted, from_tokens, selected, take
from gqa_fuser.passes.inputs import Inputs


def past_of(inputs: Inputs, block: AttentionBlock, cache: CacheSide) -> str:
    b, tensor = inputs.b, cache.past.tensor if cache.past else cache.buffer
    if tensor is None:  # some kernels need past inputs, even empty ones
        empty = inputs.shape([inputs.signature.batch, block.kv_heads, 0, block.head_size])
        return b.op("Expand", np.zeros((1, 1, 0, 1), numpy_type(block.dtype)), empty)
    if cache.past is None or cache.standard:
        return converted(inputs, tensor.name, inputs.facts[tensor].dtype, block.dtype)
    heads = b.op("Reshape", selected(inputs, cache.past, block.dtype), [0, 0, block.kv_heads, block.head_size])
    return b.op("Transpose", heads, perm=[0, 2, 1, 3])


def present_names(inputs: Inputs, block: AttentionBlock) -> list[str]:
    """The operator's two cache outputs. Adds the nodes that make the model's presents from them."""
    b, facts, names = inputs.b, inputs.facts, []
    for cache in block.caches:
        direct = cache.present and cache.standard and facts[cache.present].dtype == block.dtype
        names.append(cache.present.name if cache.present and direct else b.name("present"))
    for present in dict.fromkeys(cache.present for cache in block.caches):
        if present is None or present.name in names:
            continue
        parts = [(cache, name) for cache, name in zip(block.caches, names, strict=True) if cache.present is present]
        past, result = parts[0][0].past, parts[0][1]
        if past and not parts[0][0].standard:
            flat = [b.op("Reshape", b.op("Transpose", name, perm=[0, 2, 1, 3]), [0, 0, -1]) for _, name in parts]
            columns = [column for cache, _ in parts if cache.past for column in cache.past.columns]
            joined = b.op("Concat", *flat, axis=2) if len(flat) > 1 else flat[0]
            dims = list(facts[past.tensor].dims)
            dims[inputs.signature.pasts[past.tensor]] = -1
            result = from_tokens(
                inputs, take(b, joined, np.argsort(columns).tolist(), len(columns)), past.arrangement, dims
            )
        b.node("Identity", [converted(inputs, result, block.dtype, facts[present].dtype)], [present.name])
    return names
