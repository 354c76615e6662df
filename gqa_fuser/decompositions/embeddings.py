"""Decompositions of the operators that look up tokens and positions. Only `unfuse` uses them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.norms import layer_norm
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.weights import Array

_FLOAT = TensorProto.FLOAT
_INT32 = TensorProto.INT32
_EPSILON = 1e-12  # the default of the attribute
# The inputs that EmbedLayerNormalization and its quantized form share.
_IDS, _SEGMENT_IDS, _WORDS, _POSITIONS, _SEGMENTS, _WEIGHT, _SHIFT, _MASK = range(8)
_POSITION_IDS = 8  # in the float form only
_TO_SCALE, _TO_ZERO_POINT = 6, 11  # how many inputs after a quantized one these are


def decompose_embed_norm(e: Decomposition) -> None:
    """EmbedLayerNormalization. Its outputs are the norm, each row's number of tokens, and the sum before the norm."""
    node = e.node
    e.understands(9, ("epsilon", "mask_index_type"), {})

    def rows(slot: int, indices: Argument) -> str:
        return e.b.convert(e.b.op("Gather", node.required(slot), indices), e.dtype, _FLOAT)

    total = _sum(e, rows, node.input(_POSITION_IDS))
    weight, shift = (e.b.convert(node.required(slot), e.dtype, _FLOAT) for slot in (_WEIGHT, _SHIFT))
    normed = layer_norm(e, total, weight, shift, node.get("epsilon", _EPSILON))
    e.finish(e.b.convert(normed, _FLOAT, e.dtype), _lengths(e), e.b.convert(total, _FLOAT, e.dtype))


def decompose_quantized_embed_norm(e: Decomposition) -> None:
    """QEmbedLayerNormalization, in which each table, the weight and the shift have one scale and one zero point."""
    b = e.b
    node = e.node
    e.understands(18, ("epsilon",), {})

    def dequantized(slot: int, integers: Argument) -> str:
        return b.op("DequantizeLinear", integers, node.required(slot + _TO_SCALE), node.input(slot + _TO_ZERO_POINT))

    total = _sum(e, lambda slot, indices: dequantized(slot, b.op("Gather", node.required(slot), indices)), None)
    weight, shift = (dequantized(slot, node.required(slot)) for slot in (_WEIGHT, _SHIFT))
    e.finish(layer_norm(e, total, weight, shift, node.get("epsilon", _EPSILON)), _lengths(e))


def _sum(e: Decomposition, rows: Callable[[int, Argument], str], positions: Argument) -> str:
    """The embeddings of the tokens, their positions and their segments, added up. `rows` looks one table up."""
    b = e.b
    ids = e.node.required(_IDS)
    total = b.op("Add", rows(_WORDS, ids), rows(_POSITIONS, positions or b.op("Range", 0, e.length(ids, 1), 1)))
    segments = e.node.input(_SEGMENT_IDS)
    return b.op("Add", total, rows(_SEGMENTS, segments)) if segments else total


def _lengths(e: Decomposition) -> str:
    """The number of ones in each row of the mask. Without a mask, the kernel gives zeros."""
    b = e.b
    mask = e.node.input(_MASK)
    if mask is None:
        return b.op("Expand", b.number(0, _INT32), b.slice(b.op("Shape", e.node.required(_IDS)), 0, 1))
    return b.along("ReduceSum", b.cast(b.op("Equal", mask, b.number(1, _INT32)), _INT32), [1], keepdims=0)


def decompose_relative_bias(e: Decomposition) -> None:
    """RelativePositionBias, T5's bias of [1, heads, queries, keys].

    Its table is declared as [buckets, heads], and holds the values of [heads, buckets].
    """
    b = e.b
    node = e.node
    e.understands(3, ("is_bidirectional", "max_distance"), {})
    table = node.required(0)
    count, heads = e.fixed(table, 0), e.fixed(table, 1)
    farthest = node.get("max_distance")
    is_bidirectional = bool(node.get("is_bidirectional"))
    on_each_side = count // 2 if is_bidirectional else count
    if not 0 < on_each_side // 2 < (farthest or 0):
        raise e.refuse(f"{count} buckets and max_distance={farthest}")
    behind = _buckets(on_each_side, farthest)
    ahead = behind + on_each_side if is_bidirectional else np.zeros_like(behind)
    by_distance = np.concatenate([ahead[:0:-1], behind])  # from -farthest to farthest
    queries, keys = (b.op("Reshape", node.required(slot), []) for slot in (1, 2))
    distance = b.op("Sub", b.along("Unsqueeze", b.op("Range", 0, queries, 1), [1]), b.op("Range", 0, keys, 1))
    place = b.op("Add", distance, farthest)
    place = b.op("Where", b.op("Less", place, 0), 0, place)
    place = b.op("Where", b.op("Greater", place, 2 * farthest), 2 * farthest, place)
    values = b.op("Gather", b.op("Reshape", table, [1, heads, count]), by_distance, axis=2)
    e.finish(b.op("Gather", values, place, axis=2))


def _buckets(count: int, farthest: int) -> Array:
    """The bucket of each distance up to `farthest`. Half hold one distance each, and the rest widen exponentially."""
    exact = count // 2
    far = np.arange(exact, farthest + 1, dtype=np.float32)
    share = np.log(far / np.float32(exact)) / np.log(np.float32(farthest / exact))
    wide = np.minimum(exact + (share * np.float32(count - exact)).astype(np.int64), count - 1)
    return np.concatenate([np.arange(exact), wide])
