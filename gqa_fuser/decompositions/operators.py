"""Fused operators that are a part of attention."""

from __future__ import annotations

from gqa_fuser.decompositions.decomposition import Decomposition, RotaryOperands
from gqa_fuser.graph.index import Tensor


def decompose_fused_matmul(e: Decomposition) -> None:
    """alpha * A.B, with either transposed."""
    node = e.node
    e.understands(2, ("alpha", "transA", "transB"), {"transBatchA": 0, "transBatchB": 0})
    if len(e.facts.data_inputs(node)) != 2 and not e.is_inlined:
        raise e.refuse("a weight, which is no part of attention")
    operands = []
    for tensor, flag in zip(node.reads, ("transA", "transB"), strict=True):
        if len(e.dims(tensor)) < 2:
            raise e.refuse("a vector")
        *batch, rows, columns = range(len(e.dims(tensor)))
        operands.append(e.b.op("Transpose", tensor, perm=[*batch, columns, rows]) if node.get(flag) else tensor.name)
    product = e.b.op("MatMul", *operands)
    if node.get("alpha", 1) != 1:
        product = e.b.op("Mul", product, e.b.number(node.get("alpha"), e.dtype))
    e.finish(product)


def decompose_standard_rotary(e: Decomposition) -> None:
    _expand_rotary(e, cos=e.node.required(1), sin=e.node.required(2), positions=e.node.input(3))


def decompose_contrib_rotary(e: Decomposition) -> None:
    _expand_rotary(e, cos=e.node.required(2), sin=e.node.required(3), positions=e.node.input(1))


def _expand_rotary(e: Decomposition, cos: Tensor, sin: Tensor, positions: Tensor | None) -> None:
    """Decomposes RoPE, whose input is [batch, tokens, channels] or [batch, heads, tokens, size]."""
    e.understands(4, ("interleaved", "num_heads", "rotary_embedding_dim"), {"scale": 1.0, "is_packed_batching": 0})
    if positions and len(e.dims(positions)) != 2:
        raise e.refuse("an offset in place of positions")
    x = e.node.required(0)
    is_flat = len(e.dims(x)) == 3
    dims = 2 * e.fixed(cos, -1)
    size = _head_size(e, x, dims) if is_flat else e.fixed(x, -1)
    if dims != (e.node.get("rotary_embedding_dim") or size):
        raise e.refuse("tables that are wider than the channels that turn")
    e.finish(e.turn(x, RotaryOperands(cos, sin, positions, dims, size, bool(e.node.get("interleaved")))))


def _head_size(e: Decomposition, x_bsc: Tensor, turning: int) -> int:
    heads = e.node.get("num_heads")
    return int(e.fixed(x_bsc, -1) // heads) if heads else turning
