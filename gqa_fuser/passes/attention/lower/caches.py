"""Between a model's cache tensors, in whatever type and order, and the operator's [batch, KV heads, tokens, size]."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.passes.attention.block import AttentionBlock, CacheSide, Selection
from gqa_fuser.passes.attention.lower.views import converted, from_tokens, selected, take
from gqa_fuser.passes.inputs import Inputs


def past_of(inputs: Inputs, block: AttentionBlock, side: CacheSide) -> str:
    b = inputs.b
    if side.past and not side.standard:
        past_bpgd = b.op("Reshape", selected(inputs, side.past, block.dtype), [0, 0, block.kv_heads, block.head_size])
        return b.op("Transpose", past_bpgd, perm=[0, 2, 1, 3])
    tensor = side.past.tensor if side.past else side.buffer
    if tensor:
        return converted(b, tensor.name, inputs.facts[tensor].dtype, block.dtype)
    # Some kernels need past inputs, even empty ones.
    empty = inputs.shape([inputs.signature.batch, block.kv_heads, 0, block.head_size])
    return b.op("Expand", np.zeros((1, 1, 0, 1), numpy_type(block.dtype)), empty)


def present_names(inputs: Inputs, block: AttentionBlock) -> list[str]:
    """The operator's two cache outputs. Adds the nodes that make the model's presents from them."""
    names = []
    to_make: dict[Tensor, list[tuple[CacheSide, str]]] = {}
    for side in block.caches:
        if side.present and side.standard and inputs.facts[side.present].dtype == block.dtype:
            names.append(side.present.name)
            continue
        names.append(inputs.b.name("present"))
        if side.present:
            to_make.setdefault(side.present, []).append((side, names[-1]))
    for present, parts in to_make.items():
        _make_present(inputs, block, present, parts)
    return names


def _make_present(inputs: Inputs, block: AttentionBlock, present: Tensor, parts: list[tuple[CacheSide, str]]) -> None:
    """From the keys, the values, or both."""
    rearranged = [(side.past, name) for side, name in parts if side.past and not side.standard]
    result = _like_the_past(inputs, rearranged) if rearranged else parts[0][1]
    result = converted(inputs.b, result, block.dtype, inputs.facts[present].dtype)
    inputs.b.node("Identity", [result], [present.name])


def _like_the_past(inputs: Inputs, parts: list[tuple[Selection, str]]) -> str:
    b = inputs.b
    flat_btc = [b.op("Reshape", b.op("Transpose", name, perm=[0, 2, 1, 3]), [0, 0, -1]) for _, name in parts]
    columns = [column for past, _ in parts for column in past.columns]
    ordered_btc = take(b, b.concat(flat_btc, axis=2), np.argsort(columns).tolist(), len(columns))
    past = parts[0][0]
    dims = list(inputs.facts[past.tensor].dims)
    dims[inputs.signature.time_axis(past.tensor)] = -1
    return from_tokens(inputs, ordered_btc, past.arrangement, dims)
