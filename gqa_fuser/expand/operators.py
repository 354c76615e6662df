"""Fused operators, spelled out in standard ones, so that the same recognisers read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.inference import SIZE_OP
from gqa_fuser.facts.size import Size
from gqa_fuser.facts.tensor_info import TensorInfo
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.passes.attention.lift.context import Context


class Expansion:
    """The nodes that will stand for one node."""

    def __init__(self, context: Context, node: Node) -> None:
        self.context, self.node = context, node
        index = context.facts.index
        self.b = Builder(index.model.opset, index.names, f"gqa_fuser/{node.output.name}")
        self.dtype = context.facts[node.output].dtype

    def understands(self, inputs: set[int], outputs: int, attributes: str) -> None:
        """Raise if the node uses anything else."""
        node = self.node
        extra = [f"input {i}" for i, tensor in enumerate(node.inputs) if tensor and i not in inputs]
        extra += [f"the attribute {a.name}" for a in node.proto.attribute if a.name not in attributes.split()]
        if extra:
            raise Refuse(Code.OPERATOR_FORM, f"{node.proto.op_type} with {extra[0]}")
        if not self.context.used.isdisjoint(node.outputs[outputs:]):
            raise Refuse(Code.WEIGHTS_USED, f"{node.proto.op_type} also outputs its scores")

    def fixed(self, tensor: Tensor, axis: int) -> int:
        dim = (self.context.facts[tensor].shape or [None])[axis]
        if not isinstance(dim, int) or not dim:
            raise Refuse(Code.LAYOUT, f"axis {axis} of '{tensor.name}' has no fixed size")
        return dim

    def size(self, size: Size) -> str:
        name = self.b.name("size")
        self.context.facts.assume(name, TensorInfo(TensorProto.INT64, (), (size,)))
        self.b.node(SIZE_OP, [], [name])
        return name

    def heads(self, x_bsc: Argument, count: int) -> str:
        return self.b.op("Transpose", self.b.op("Reshape", x_bsc, [0, 0, count, -1]), perm=[0, 2, 1, 3])

    def merged(self, x_bhsd: str) -> str:
        return self.b.op("Reshape", self.b.op("Transpose", x_bhsd, perm=[0, 2, 1, 3]), [0, 0, -1])

    def finish(self, *results: str) -> None:
        for output, result in zip(self.node.outputs, results, strict=False):
            if output:
                self.b.node("Identity", [result], [output.name])
        self.context.facts.infer(self.context.scope.expand(self.node, self.b.nodes))

    def append(self, past: Argument, new: str) -> str:
        return new if past is None else self.b.op("Concat", past, new, axis=2)

    def hide(self, visible: str, value: float = -np.inf) -> str:
        return self.b.op("Where", visible, self.b.number(0, self.dtype), self.b.number(value, self.dtype))

    def distance(self, new: Size, total: Size, offset: Size) -> str:
        """[new, total]: how far each key is behind each query, whose first is at `offset`."""
        queries = self.b.op("Range", self.size(offset), self.size(offset + new), 1)
        return self.b.op("Sub", self.b.along("Unsqueeze", queries, [1]), self.b.op("Range", 0, self.size(total), 1))

    def causal(self, new: Size, total: Size, offset: Size) -> str:
        return self.hide(self.b.op("Greater", self.distance(new, total, offset), -1))

    def key_padding(self, mask: Tensor | None, value: float) -> list[str]:
        if mask is None:
            return []
        rank = len(self.context.dims(mask))
        if rank not in (2, 3):
            raise Refuse(Code.OPERATOR_FORM, f"{self.node.proto.op_type} with a mask of rank {rank}")
        wide = self.b.along("Unsqueeze", mask, [1, 2] if rank == 2 else [1])
        return [self.hide(self.b.op("Cast", wide, to=TensorProto.BOOL), value)]

    def attend(
        self, operands: Sequence[str], heads: int, kv_heads: int, size: int, biases: Sequence[Argument], sinks: str = ""
    ) -> str:
        """Attention of [batch, heads, tokens, size] operands, with the node's scale and softcap."""
        b, (query, key, value) = self.b, operands
        if kv_heads < 1 or heads % kv_heads:
            raise Refuse(Code.OPERATOR_FORM, f"{heads} heads over {kv_heads} KV heads")
        if heads != kv_heads:
            key, value = (b.op("Gather", x, np.arange(heads) // (heads // kv_heads), axis=1) for x in (key, value))

        def scaled(op: str, x: str, factor: float) -> str:
            return b.op(op, x, b.number(factor, TensorProto.FLOAT))

        scores = b.op("Cast", b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2])), to=TensorProto.FLOAT)
        scores = scaled("Mul", scores, self.node.get("scale") or size**-0.5)
        if softcap := self.node.get("softcap"):
            scores = scaled("Mul", b.op("Tanh", scaled("Div", scores, softcap)), softcap)
        scores = b.op("Cast", scores, to=self.dtype)
        for bias in biases:
            scores = b.op("Add", scores, bias)
        weights = b.op("Softmax", b.op("Concat", scores, sinks, axis=3) if sinks else scores, axis=3)
        return b.op("MatMul", b.slice(weights, 0, -1) if sinks else weights, value)


def _fused_matmul(e: Expansion) -> None:
    e.understands({0, 1}, 1, "alpha transA transB transBatchA transBatchB")
    node, operands = e.node, []
    if node.get("transBatchA") or node.get("transBatchB") or len(e.context.facts.data_inputs(node)) != 2:
        return
    for tensor, flag in zip(node.reads, ("transA", "transB"), strict=True):
        *batch, rows, columns = range(len(e.context.dims(tensor)))
        operands.append(e.b.op("Transpose", tensor, perm=[*batch, columns, rows]) if node.get(flag) else tensor.name)
    product = e.b.op("MatMul", *operands)
    e.finish(product if node.get("alpha", 1) == 1 else e.b.op("Mul", product, e.b.number(node.get("alpha"), e.dtype)))


def _rotary(e: Expansion) -> None:
    e.understands({0, 1, 2, 3}, 1, "interleaved num_heads rotary_embedding_dim")
    b, node, x = e.b, e.node, e.node.required(0)
    cos, sin, positions = (node.input(i) for i in ((1, 2, 3) if node.op == "RotaryEmbedding" else (2, 3, 1)))
    if not cos or not sin or (positions and len(e.context.dims(positions)) != 2):
        return
    flat, width = len(e.context.dims(x)) == 3, e.fixed(x, -1)
    size = width if not flat else width // node.get("num_heads") if node.get("num_heads") else 2 * e.fixed(cos, -1)
    dims = node.get("rotary_embedding_dim") or size
    if dims != 2 * e.fixed(cos, -1):
        return
    rows = [b.op("Gather", table, positions) if positions else table for table in (cos, sin)]
    cos_rows, sin_rows = (b.along("Unsqueeze", each, [2 if flat else 1]) for each in rows)
    split = b.op("Reshape", x, [0, 0, -1, size]) if flat else x.name
    turned = b.rotate(split, cos_rows, sin_rows, dims, size, bool(node.get("interleaved")))
    e.finish(b.op("Reshape", turned, [0, 0, -1]) if flat else turned)


def _standard_attention(e: Expansion) -> None:
    names = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
    e.understands({0, 1, 2, 3, 4, 5}, 3, names)
    node, context = e.node, e.context
    tensors = [node.required(i) for i in range(3)]
    flat = len(context.dims(tensors[0])) == 3
    counts = [
        node.get(n, 0) if flat else e.fixed(t, 1)
        for n, t in zip(("q_num_heads", *["kv_num_heads"] * 2), tensors, strict=True)
    ]
    query, key, value = (e.heads(t, n) if flat else t.name for t, n in zip(tensors, counts, strict=True))
    key, value = e.append(node.input(4), key), e.append(node.input(5), value)
    past = context.dims(node.required(4))[2] if node.input(4) else 0
    new, total = context.dims(tensors[0])[-2], past + context.dims(tensors[1])[-2]
    biases = [e.causal(new, total, past)] if node.get("is_causal") else []
    if mask := node.input(3):
        biases.append(e.hide(mask.name) if context.facts[mask].dtype == TensorProto.BOOL else mask.name)
    size = e.fixed(tensors[0], -1) // (max(counts[0], 1) if flat else 1)
    result = e.attend((query, key, value), counts[0], counts[1], size, biases)
    e.finish(e.merged(result) if flat else result, key, value)


def _multi_head_attention(e: Expansion) -> None:
    e.understands({0, 1, 2, 3, 4, 5, 6, 7}, 3, "mask_filter_value num_heads scale unidirectional")
    node, context, heads = e.node, e.context, e.node.get("num_heads", 1)
    tensors = [tensor for tensor in node.inputs[:3] if tensor]
    ranks = [len(context.dims(tensor)) for tensor in tensors]
    if ranks not in ([3, 3, 3], [3, 4, 4]) or (node.input(3) and ranks[1] == 4):
        raise Refuse(Code.OPERATOR_FORM, "MultiHeadAttention with packed inputs")
    operands, start = [], 0
    for tensor, rank in zip(tensors, ranks, strict=True):
        x, end = tensor.name, start + e.fixed(tensor, -1)
        if node.input(3):
            x = e.b.op("Add", x, e.b.slice(node.input(3), start, end))
        operands.append(e.heads(x, heads) if rank == 3 else x)
        start = end
    key, value = e.append(node.input(6), operands[1]), e.append(node.input(7), operands[2])
    past = context.dims(node.required(6))[2] if node.input(6) else 0
    new, total = context.dims(tensors[0])[1], past + context.dims(tensors[1])[-2]
    biases = _microsoft_biases(e, node.input(4), node.input(5), new, total)
    size = e.fixed(tensors[0], -1) // max(heads, 1)
    e.finish(e.merged(e.attend((operands[0], key, value), heads, heads, size, biases)), key, value)


def _projecting_attention(e: Expansion) -> None:
    e.understands({0, 1, 2, 3, 4, 5}, 2, "mask_filter_value num_heads qkv_hidden_sizes scale unidirectional")
    b, node, heads, past = e.b, e.node, e.node.get("num_heads", 1), e.node.input(4)
    packed = b.op("MatMul", node.input(0), node.input(1))
    packed = b.op("Add", packed, node.input(2)) if node.input(2) else packed
    widths = node.get("qkv_hidden_sizes", [e.fixed(node.required(1), 1) // 3] * 3)
    query, key, value = (e.heads(part, heads) for part in b.split(packed, widths))
    key, value = (e.append(past and b.op("Gather", past, i, axis=0), x) for i, x in enumerate((key, value)))
    new = e.context.dims(node.required(0))[1]
    biases = _microsoft_biases(e, node.input(3), node.input(5), new, new + (e.context.dims(past)[3] if past else 0))
    result = e.attend((query, key, value), heads, heads, widths[0] // max(heads, 1), biases)
    e.finish(e.merged(result), b.op("Concat", *(b.along("Unsqueeze", x, [0]) for x in (key, value)), axis=0))


def _microsoft_biases(e: Expansion, mask: Tensor | None, bias: Tensor | None, new: Size, total: Size) -> list[str]:
    causal = [e.causal(new, total, total - new)] if e.node.get("unidirectional") else []
    return [*causal, *e.key_padding(mask, e.node.get("mask_filter_value", -10000.0)), *([bias.name] if bias else [])]


EXPANDERS: dict[str, Callable[[Expansion], None]] = {
    "Attention": _standard_attention,
    "RotaryEmbedding": _rotary,
    MS + "Attention": _projecting_attention,
    MS + "FusedMatMul": _fused_matmul,
    MS + "MultiHeadAttention": _multi_head_attention,
    MS + "RotaryEmbedding": _rotary,
}
