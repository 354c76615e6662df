"""Shape rules for fused attention operators, and for EmbedLayerNormalization."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.shapes.rules import Call, replace_axis, rule
from gqa_fuser.analysis.size import floordiv
from gqa_fuser.analysis.tensor_info import FLOATS, Shape, TensorInfo
from gqa_fuser.runtime.attention_ops import ATTENTION
from gqa_fuser.runtime.gqa import Gqa

_SPLIT_RANK = 4  # [batch, heads, tokens, head size], as against [batch, tokens, heads * head size]


@rule(microsoft="EmbedLayerNormalization QEmbedLayerNormalization")
def _embed_norm(call: Call) -> list[TensorInfo]:
    """The outputs are the result, the length of each row, and the sum before the norm."""
    ids = call[0]
    table = call[2]
    result = TensorInfo(table.dtype if table.dtype in FLOATS else TensorProto.FLOAT, (*ids.dims, table.dims[-1]))
    lengths = TensorInfo(TensorProto.INT32, ids.dims[:1])
    return [result, lengths, result]


@rule(microsoft="RelativePositionBias")
def _relative_bias(call: Call) -> TensorInfo:
    table = call[0]
    queries, keys = (call[slot].items[0] if call[slot].values else None for slot in (1, 2))
    return TensorInfo(table.dtype, (1, table.dims[1], queries, keys))


def _first_past(call: Call) -> int:
    return ATTENTION[call.node.op].pasts[0]


def _attention_facts(call: Call, context: Shape, kv_heads: Any, new: Any, sizes: Shape) -> list[TensorInfo]:
    """The context, and for each head size a present of [batch, kv_heads, past + new, size]."""
    batch = context[0]
    past = _first_past(call)
    total = new
    dtype = call[0].dtype
    if call.has(past):
        total = new + call[past].dims[2]
        dtype = call[past].dtype
    presents = [TensorInfo(dtype, (batch, kv_heads, total, size)) for size in sizes]
    return [TensorInfo(call[0].dtype, context), *presents]


@rule(microsoft="GroupQueryAttention")
def _grouped_attention(call: Call) -> list[TensorInfo]:
    """Without a key input, the first input holds the heads of queries, keys and values side by side."""
    batch, new, width = call[0].dims
    gqa = Gqa.read(call.node)
    heads_in_width = gqa.num_heads + 2 * gqa.kv_num_heads if gqa.is_packed else gqa.num_heads
    size = floordiv(width, heads_in_width)
    appended = new if gqa.is_packed else call[1].dims[1]  # 0 in a layer that reads another layer's KV cache
    stored = floordiv(size, 2) if gqa.packs_its_cache else size
    found = _attention_facts(call, (batch, new, gqa.num_heads * size), gqa.kv_num_heads, appended, (stored, stored))
    context, keys, _ = found
    return [*found, TensorInfo(context.dtype, (batch, gqa.num_heads, new, keys.dims[2]))]  # and the weights


@rule("Attention")
def _standard_attention(call: Call) -> list[TensorInfo]:
    return _separate_attention(call, call.node.get("q_num_heads"), call.node.get("kv_num_heads"))


@rule(microsoft="MultiHeadAttention")
def _multi_head_attention(call: Call) -> list[TensorInfo]:
    heads = call.node.get("num_heads")
    return _separate_attention(call, heads, heads)


def _separate_attention(call: Call, heads: Any, kv_heads: Any) -> list[TensorInfo]:
    """Queries, keys and values are three inputs. The context is laid out as the queries, with the values' head size."""
    query = call[0].dims
    _, key_heads, new, key_size = _split_heads(call[1].dims, kv_heads)
    *_, value_size = _split_heads(call[2].dims, kv_heads)
    width = value_size if len(query) == _SPLIT_RANK else value_size * heads
    context = replace_axis(query, -1, width)
    return _attention_facts(call, context, key_heads, new, (key_size, value_size))


def _split_heads(dims: Shape, heads: Any) -> Shape:
    if len(dims) == _SPLIT_RANK:
        return dims
    return (dims[0], heads, dims[1], floordiv(dims[2], heads))


@rule(microsoft="Attention")
def _float_attention(call: Call) -> list[TensorInfo]:
    return _projecting_attention(call, call[0].dtype)


@rule(microsoft="QAttention")
def _quantized_attention(call: Call) -> list[TensorInfo]:
    bias = call[2]
    return _projecting_attention(call, bias.dtype)


def _projecting_attention(call: Call, dtype: int) -> list[TensorInfo]:
    """One matrix gives queries, keys and values. The cache is [2, batch, heads, tokens, head size], keys first."""
    batch, new, _ = call[0].dims
    heads = call.node.get("num_heads")
    third = call[1].dims[1] // 3
    *_, value_width = call.node.get("qkv_hidden_sizes", [third])
    past = _first_past(call)
    total = new + call[past].dims[3] if call.has(past) else new
    context = TensorInfo(dtype, (batch, new, value_width))
    present = TensorInfo(dtype, (2, batch, heads, total, value_width // heads))
    return [context, present]
