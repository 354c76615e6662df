"""Convert between a model's caches, in any type and order, and the operator's [batch, KV heads, tokens, size]."""

from __future__ import annotations

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.block import AttentionBlock, CacheSide, Selection
from gqa_fuser.lower.nodes.views import converted, from_tokens, selected, take


def pasts_of(inputs: StepInputs, block: AttentionBlock) -> tuple[str, str]:
    key, value = block.caches
    return _past(inputs, block, key, block.head_size), padded_values(
        inputs.b, block, _past(inputs, block, value, block.value_size)
    )


def _past(inputs: StepInputs, block: AttentionBlock, side: CacheSide, size: int) -> str:
    b = inputs.b
    if side.past and not side.standard:
        past_bpgd = b.op("Reshape", selected(inputs, side.past, block.dtype), [0, 0, block.kv_heads, size])
        return b.op("Transpose", past_bpgd, perm=[0, 2, 1, 3])
    tensor = side.past.tensor if side.past else side.buffer
    if tensor:
        return converted(b, tensor.name, inputs.facts[tensor].dtype, block.dtype)
    # Some kernels need past inputs, even empty ones.
    empty = inputs.shape([inputs.signature.batch, block.kv_heads, 0, size])
    return b.op("Expand", np.zeros((1, 1, 0, 1), numpy_type(block.dtype)), empty)


def padded_values(b: Builder, block: AttentionBlock, values: str) -> str:
    """Pads the last of the values' four axes with zeros, up to the size of the keys."""
    return b.op("Pad", values, [0] * 7 + [block.head_size - block.value_size]) if block.pads_values else values


def present_names(inputs: StepInputs, block: AttentionBlock) -> list[str]:
    """The operator's two cache outputs. Adds the nodes that make the model's presents from them."""
    b = inputs.b
    names = []
    to_make: dict[Tensor, list[tuple[CacheSide, str]]] = {}
    for side, is_padded in zip(block.caches, (False, block.pads_values), strict=True):
        if side.present and is_direct(inputs.facts, block, side) and not is_padded:
            names.append(side.present.name)
            continue
        names.append(b.name("present"))
        if side.present:
            own = b.slice(names[-1], 0, block.value_size) if is_padded else names[-1]
            to_make.setdefault(side.present, []).append((side, own))
    for present, parts in to_make.items():
        _make_present(inputs, block, present, parts)
    return names


def is_direct(facts: Facts, block: AttentionBlock, side: CacheSide) -> bool:
    """True if the present has the operator's layout and type."""
    return side.present is not None and side.standard and facts[side.present].dtype == block.dtype


def _make_present(
    inputs: StepInputs, block: AttentionBlock, present: Tensor, parts: list[tuple[CacheSide, str]]
) -> None:
    """Adds the nodes that make one of the model's presents from the operator's keys, its values, or both."""
    rearranged = [(side.past, name) for side, name in parts if side.past and not side.standard]
    result = _like_the_past(inputs, rearranged, parts[0][0].time_axis) if rearranged else parts[0][1]
    result = converted(inputs.b, result, block.dtype, inputs.facts[present].dtype)
    inputs.b.node("Identity", [result], [present.name])


def _like_the_past(inputs: StepInputs, parts: list[tuple[Selection, str]], time_axis: int) -> str:
    b = inputs.b
    flat_btc = [b.op("Reshape", b.op("Transpose", name, perm=[0, 2, 1, 3]), [0, 0, -1]) for _, name in parts]
    columns = [column for past, _ in parts for column in past.columns]
    ordered_btc = take(b, b.concat(flat_btc, axis=2), np.argsort(columns).tolist(), len(columns))
    past = parts[0][0]
    dims = list(inputs.facts[past.tensor].dims)
    dims[time_axis] = -1
    return from_tokens(inputs, ordered_btc, past.arrangement, dims)
