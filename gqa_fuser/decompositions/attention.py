"""The fused attention operators, other than GroupQueryAttention."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.decompositions.decomposition import Bias, Decomposition, Heads, Visible
from gqa_fuser.decompositions.integers import integer_product
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.index import Tensor

_STANDARD_ATTRIBUTES = (
    "is_causal",
    "kv_num_heads",
    "left_window_size",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softcap",
    "softmax_precision",
)
_CONTRIB_ATTRIBUTES = ("mask_filter_value", "num_heads", "scale", "unidirectional")
_CONTRIB_HIDDEN = -10000.0  # the default of mask_filter_value


def decompose_standard_attention(e: Decomposition) -> None:
    node = e.node
    e.understands(7, _STANDARD_ATTRIBUTES, {"right_window_size": -1})
    e.gives_only(3)
    query, key, value = map(node.required, range(3))
    is_flat = len(e.dims(query)) == 3
    heads = node.get("q_num_heads", 0) if is_flat else e.fixed(query, 1)
    kv_heads = node.get("kv_num_heads", 0) if is_flat else e.fixed(key, 1)

    def by_head(tensor: Tensor, count: int) -> str:
        return e.split_heads(tensor, count) if is_flat else tensor.name

    given = Heads(
        query=by_head(query, heads),
        key=e.append(node.input(4), by_head(key, kv_heads)),
        value=e.append(node.input(5), by_head(value, kv_heads)),
        heads=heads,
        kv_heads=kv_heads,
        size=e.fixed(query, -1) // max(heads, 1) if is_flat else e.fixed(query, -1),
    )
    result = e.attend(given, _standard_biases(e, given))
    e.finish(e.merge_heads(result) if is_flat else result, given.key, given.value)


def _standard_biases(e: Decomposition, given: Heads) -> list[Bias]:
    node = e.node
    distance = _distance(e, given, node.input(4))
    biases: list[Bias] = []
    filled_b = node.input(6)
    if filled_b:  # the last query of each row is then the last key that is in use
        if node.input(4):
            raise e.refuse("both a past and nonpad_kv_seqlen")
        filled_b111 = e.b.op("Reshape", filled_b, [-1, 1, 1, 1])
        distance = e.b.op("Add", distance, e.b.op("Sub", filled_b111, e.length(given.query, 2)))
        biases.append(Visible(e.b.op("Less", e.b.op("Range", 0, e.length(given.key, 2), 1), filled_b111)))
    if node.get("is_causal"):
        biases.append(e.causal(distance))
    if node.get("left_window_size", -1) >= 0:
        biases.append(e.window(distance, node.get("left_window_size") + 1))
    mask = node.input(3)
    if mask:
        biases.append(e.hide(mask) if e.facts[mask].dtype == TensorProto.BOOL else mask)
    return biases


def decompose_multi_head_attention(e: Decomposition) -> None:
    node = e.node
    e.understands(8, _CONTRIB_ATTRIBUTES, {})
    e.gives_only(3)
    heads = node.get("num_heads", 1)
    query, key, value = _with_bias_by_head(e, heads)
    if node.get("unidirectional") and e.dims(node.required(0))[1] != e.dims(node.required(1))[-2]:
        raise e.refuse("unidirectional and more keys than queries, which its kernels do not align alike")
    given = Heads(
        query=query,
        key=e.append(node.input(6), key),
        value=e.append(node.input(7), value),
        heads=heads,
        kv_heads=heads,
        size=e.fixed(node.required(0), -1) // max(heads, 1),
    )
    past_length = e.length(node.input(6), 2) if node.input(6) else 0
    biases = _contrib_biases(e, given, past_length, mask=node.input(4), bias=node.input(5))
    e.finish(e.merge_heads(e.attend(given, biases)), given.key, given.value)


def _with_bias_by_head(e: Decomposition, heads: int) -> list[str]:
    """MultiHeadAttention's query, key and value, each with its bias added and its heads first.

    Keys and values that have their heads first already come from a cache, and get no bias.
    """
    tensors = [tensor for tensor in e.node.inputs[:3] if tensor]
    bias = e.node.input(3)
    ranks = [len(e.dims(tensor)) for tensor in tensors]
    if ranks not in ([3, 3, 3], [3, 4, 4]):
        raise e.refuse("packed inputs")
    operands = []
    start = 0
    for tensor, rank in zip(tensors, ranks, strict=True):
        end = start + e.fixed(tensor, -1)
        x = e.b.op("Add", tensor, e.b.slice(bias, start, end)) if bias and rank == 3 else tensor.name
        operands.append(e.split_heads(x, heads) if rank == 3 else x)
        start = end
    return operands


def decompose_projecting_attention(e: Decomposition) -> None:
    """com.microsoft Attention, which holds the projections, and whose past has keys and values on its first axis."""
    b = e.b
    node = e.node
    defaults = {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0}
    e.understands(6, (*_CONTRIB_ATTRIBUTES, "qkv_hidden_sizes"), defaults)
    e.gives_only(2)
    packed = b.op("MatMul", node.input(0), node.input(1))
    _attend_packed(e, packed, past=node.input(4), bias=node.input(5), mask=node.input(3))


def decompose_quantized_attention(e: Decomposition) -> None:
    """QAttention: the same, with projections on integers."""
    e.understands(9, _CONTRIB_ATTRIBUTES, {"do_rotary": 0, "past_present_share_buffer": 0})
    x, weights, _, x_scale, scales, mask, x_zero, zeros, past = map(e.node.input, range(9))
    _attend_packed(e, integer_product(e, (x, x_scale, x_zero), (weights, scales, zeros)), past, None, mask)


def _attend_packed(
    e: Decomposition, packed: str, past: Tensor | None, bias: Tensor | None, mask: Tensor | None
) -> None:
    """Finish a node whose first three inputs are the tokens, the projections and their bias, from its product."""
    b = e.b
    node = e.node
    heads = node.get("num_heads", 1)
    if node.input(2):
        packed = b.op("Add", packed, node.input(2))
    third = e.fixed(node.required(1), 1) // 3
    widths = node.get("qkv_hidden_sizes", [third, third, third])
    query, key, value = (e.split_heads(part, heads) for part in b.split(packed, widths))
    past_key = b.op("Gather", past, 0, axis=0) if past else None
    past_value = b.op("Gather", past, 1, axis=0) if past else None
    given = Heads(query, e.append(past_key, key), e.append(past_value, value), heads, heads, widths[0] // max(heads, 1))
    past_length = e.length(past, 3) if past else 0
    biases = _contrib_biases(e, given, past_length, mask, bias)
    present = b.concat([b.along("Unsqueeze", each, [0]) for each in (given.key, given.value)], axis=0)
    e.finish(e.merge_heads(e.attend(given, biases)), present)


def _distance(e: Decomposition, given: Heads, past_bgpd: Argument) -> str:
    """How far each key is behind each query. The first query follows the node's past, however many keys follow."""
    first = 0 if past_bgpd is None else e.length(past_bgpd, 2)
    return e.distance(first, e.length(given.query, 2), e.length(given.key, 2))


def _contrib_biases(
    e: Decomposition, given: Heads, past_length: Argument, mask: Tensor | None, bias: Tensor | None
) -> list[Bias]:
    biases: list[Bias] = []
    if e.node.get("unidirectional"):
        new = e.length(e.node.required(0), 1)
        biases.append(e.causal(e.distance(past_length, new, e.b.op("Add", past_length, new))))
    if mask:
        hidden = e.node.get("mask_filter_value", _CONTRIB_HIDDEN)
        biases.append(e.hide(_visible_keys(e, given, past_length, mask), hidden))
    if bias:
        biases.append(bias)
    return biases


def _visible_keys(e: Decomposition, given: Heads, past_length: Argument, mask: Tensor) -> str:
    """What a mask shows, for any of its forms. Lifting reads only those that have an entry for each key."""
    rank = len(e.dims(mask))
    if rank not in (1, 4) or e.is_for_lifting:
        return e.key_padding(mask, hides_negatives=True).name
    b = e.b
    total = e.length(given.key, 2)
    if rank == 1:
        return _within_lengths(e, mask, b.op("Range", 0, total, 1))
    # [batch, 1, most tokens, most tokens], of which the step uses a part.
    first, end = (b.along("Unsqueeze", size, [0]) for size in (past_length, total))
    part = b.op("Slice", mask, b.concat([first, b.argument([0])], 0), b.concat([end, end], 0), [2, 3])
    return b.op("Greater", part, b.number(0, e.facts[mask].dtype))


def _within_lengths(e: Decomposition, mask: Tensor, keys_t: str) -> str:
    """A mask of one axis begins with each row's end. If it has two entries for each row, the starts follow."""
    b = e.b
    lengths = b.cast(mask, TensorProto.INT64)
    if e.facts[mask].dims == (e.facts[e.node.required(0)].shape or ())[:1]:
        return b.op("Less", keys_t, b.op("Reshape", lengths, [-1, 1, 1, 1]))
    batch = e.length(e.node.required(0), 0)
    rows_b111 = b.op("Reshape", b.op("Range", 0, batch, 1), [-1, 1, 1, 1])
    has_starts = b.cast(b.op("Equal", e.length(mask, 0), b.op("Mul", batch, 2)), TensorProto.INT64)
    ends = b.op("Gather", lengths, rows_b111)
    starts = b.op("Mul", b.op("Gather", lengths, b.op("Add", rows_b111, b.op("Mul", batch, has_starts))), has_starts)
    return b.op("And", b.op("Less", keys_t, ends), b.op("Not", b.op("Less", keys_t, starts)))
