"""The type and symbolic shape of each operator's outputs.

A rule raises LookupError, TypeError or ValueError when it lacks what it needs; the outputs are then unknown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from gqa_fuser.facts.size import Size, at_least, clamps, floordiv, is_polynomial, maximum, minimum, product, within
from gqa_fuser.facts.tensor_info import Shape, TensorInfo
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import COMPARISONS, MS

ENDLESS = 2**31 - 1  # slice bounds from here on mean "to the end"


@dataclass(frozen=True)
class Call:
    """A node and the facts of its inputs."""

    node: Node
    inputs: Sequence[TensorInfo | None]
    optimistic: bool  # whether an unknown size that is broadcast against a known one is taken to equal it
    bounds: set[tuple[Size, int]]  # gets each (x, n) for which the node fails unless x <= n

    def __getitem__(self, position: int) -> TensorInfo:
        info = self.inputs[position]
        if info is None:
            raise LookupError("missing input")
        return info

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def parameter(self, position: int, attribute: str, default: Any = None) -> Any:
        """A list that is an input in newer operator sets and an attribute in older ones."""
        return list(self[position].items) if self.has(position) else self.node.get(attribute, default)

    def vector(self, position: int) -> Shape:
        """The values of a shape input, of which at least the length must be known."""
        info = self[position]
        return info.values if info.values is not None else (None,) * min(info.dims[0], 64)

    def broadcast(self, *shapes: Shape | None) -> Shape | None:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes) and not (self.optimistic and any(len(shape) > 2 for shape in known)):
            return None
        rank = max(map(len, known))
        result: Shape = (1,) * rank
        for shape in known:
            result = tuple(map(self._meet, result, (1,) * (rank - len(shape)) + shape))
        return result

    def _meet(self, a: Any, b: Any) -> Any:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        if a is None or b is None:
            return (a or b) if self.optimistic else None
        if is_polynomial(a) != is_polynomial(b):  # a slice of a table, which is whole in any run that succeeds
            whole, sliced = (a, b) if is_polynomial(a) else (b, a)
            if at_least(whole, sliced) or within(sliced, clamps(sliced)) == whole:
                self.bounds.update(bound for bound in clamps(sliced) if bound[0] == whole)
            return whole
        return maximum(a, b)


Rule = Callable[[Call], TensorInfo | list[TensorInfo]]
RULES: dict[str, Rule] = {}


def rule(standard: str = "", microsoft: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys([*standard.split(), *(MS + op for op in microsoft.split())], function))
        return function

    return register


def _with(shape: Shape, axis: int, *dims: Any) -> Shape:
    axis = range(len(shape))[axis]
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _total(dims: Sequence[Any]) -> Any:
    return None if None in dims else product(dims)


@rule(
    "Identity Guard Abs Neg Not Sqrt Reciprocal Exp Log Sin Cos Tanh Erf Sigmoid Relu LeakyRelu Gelu Elu Softplus "
    "Swish HardSigmoid HardSwish Floor Ceil Round Sign Clip Softmax LogSoftmax CumSum Trilu Dropout ScatterND "
    "ScatterElements TensorScatter LpNormalization LayerNormalization RMSNormalization SimplifiedLayerNormalization "
    "RotaryEmbedding",
    "Gelu FastGelu QuickGelu BiasGelu BiasSoftmax RotaryEmbedding Trilu MoE QMoE",
)
def _same(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, call[0].shape)


@rule(microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> list[TensorInfo]:
    result = TensorInfo(call[0].dtype, call.broadcast(call[0].shape, call[1].shape))
    return [result, TensorInfo(), TensorInfo(), result]


@rule(
    "Add Sub Mul Div Mod Pow Min Max Sum Mean And Or Xor BitwiseAnd BitwiseOr Where IsNaN IsInf "
    + " ".join(COMPARISONS)
)
def _elementwise(call: Call) -> TensorInfo:
    op, facts = call.node.op, [info for info in call.inputs if info]
    typed = facts[1:] if op == "Where" else facts[:1] if op == "Pow" else facts
    boolean = op in COMPARISONS or op.startswith("Is")
    return TensorInfo(
        TensorProto.BOOL if boolean else max(f.dtype for f in typed), call.broadcast(*(f.shape for f in facts))
    )


@rule("Cast CastLike")
def _cast(call: Call) -> TensorInfo:
    return TensorInfo(call[1].dtype if call.has(1) else int(call.node.get("to")), call[0].shape)


@rule("Shape")
def _shape(call: Call) -> TensorInfo:
    if call[0].shape is None:
        return TensorInfo(TensorProto.INT64, (None,))
    dims = call[0].dims[call.node.get("start", 0) : call.node.get("end")]
    return TensorInfo(TensorProto.INT64, (len(dims),), dims)


@rule("Size")
def _size(call: Call) -> TensorInfo:
    return TensorInfo(TensorProto.INT64, (), (_total(call[0].dims),))


@rule("Reshape")
def _reshape(call: Call) -> TensorInfo:
    old, copies = call[0].shape, not call.node.get("allowzero", 0)
    new = [(old[axis] if old else None) if dim == 0 and copies else dim for axis, dim in enumerate(call.vector(1))]
    if -1 in new:
        axis = new.index(-1)
        total, others = None if old is None else _total(old), _total(new[:axis] + new[axis + 1 :])
        new[axis] = None if total is None or not others else floordiv(total, others)
    return TensorInfo(call[0].dtype, tuple(new))


@rule("Flatten")
def _flatten(call: Call) -> TensorInfo:
    axis = call.node.get("axis", 1)
    return TensorInfo(call[0].dtype, (_total(call[0].dims[:axis]), _total(call[0].dims[axis:])))


@rule("Squeeze")
def _squeeze(call: Call) -> TensorInfo:
    dims, axes = call[0].dims, call.parameter(1, "axes")
    if not axes and not all(isinstance(dim, int) for dim in dims):
        raise LookupError("the rank depends on the sizes")
    gone = {axis % len(dims) for axis in axes} if axes else {axis for axis, dim in enumerate(dims) if dim == 1}
    return TensorInfo(call[0].dtype, tuple(dim for axis, dim in enumerate(dims) if axis not in gone))


@rule("Unsqueeze")
def _unsqueeze(call: Call) -> TensorInfo:
    dims, axes = list(call[0].dims), call.parameter(1, "axes")
    for axis in sorted(axis % (len(call[0].dims) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return TensorInfo(call[0].dtype, tuple(dims))


@rule("Transpose")
def _transpose(call: Call) -> TensorInfo:
    dims = call[0].dims
    return TensorInfo(call[0].dtype, tuple(dims[axis] for axis in call.node.get("perm", range(len(dims))[::-1])))


@rule("Concat")
def _concat(call: Call) -> TensorInfo:
    facts = [info for info in call.inputs if info]
    shapes = [info.shape for info in facts if info.shape is not None]
    shapes = [shape for shape in shapes if shape != (0,)] or shapes
    axis, columns = call.node.get("axis"), list(zip(*shapes, strict=True))
    others = tuple(next((dim for dim in reversed(column) if dim is not None), None) for column in columns)
    known = None not in columns[axis] and all(info.shape is not None for info in facts)
    return TensorInfo(max(info.dtype for info in facts), _with(others, axis, sum(columns[axis]) if known else None))


@rule("Split")
def _split(call: Call) -> list[TensorInfo]:
    axis, sizes, count = call.node.get("axis", 0), call.parameter(1, "split"), len(call.node.outputs)
    if not sizes:
        whole = call[0].dims[axis]
        part = None if whole is None else floordiv(whole + count - 1, count)
        sizes = [part] * (count - 1) + [None if part is None else whole - part * (count - 1)]
    return [TensorInfo(call[0].dtype, _with(call[0].dims, axis, size)) for size in sizes]


def slice_ranges(call: Call) -> list[tuple[int, Any, Any, Any]]:
    """Axis, start, end and step of each sliced axis."""
    starts, ends = (call.vector(i) if call.has(i) else call.node.get(n) for i, n in ((1, "starts"), (2, "ends")))
    axes, steps = call.parameter(3, "axes", range(len(starts))), call.parameter(4, "steps", [1] * len(starts))
    return list(zip(axes, starts, ends, steps, strict=True))


@rule("Slice")
def _slice(call: Call) -> TensorInfo:
    dims = call[0].dims
    for axis, start, end, step in slice_ranges(call):
        dims = _with(dims, axis, _slice_length(dims[axis], start, end, step))
    return TensorInfo(call[0].dtype, dims)


def _slice_length(dim: Any, start: Any, end: Any, step: Any) -> Size | None:
    if all(isinstance(each, int) for each in (dim, start, end, step)):
        return len(range(dim)[start:end:step])
    if None in (dim, start, end) or not isinstance(step, int):
        return None
    if step < 0:
        return dim if (start, step) == (-1, -1) and at_least(-ENDLESS, end) else None

    def place(index: Size) -> Size | None:
        if at_least(index, 0):
            return dim if at_least(index, ENDLESS) else minimum(index, dim)
        if at_least(-1, index):
            return 0 if at_least(-ENDLESS, index) else maximum(index + dim, 0)
        return None

    first, last = place(start), place(end)
    return None if first is None or last is None else floordiv(maximum(last - first, 0) + step - 1, step)


@rule("Gather")
def _gather(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, _with(call[0].dims, call.node.get("axis", 0), *call[1].dims))


@rule("GatherElements")
def _gather_elements(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, call[1].shape)


@rule("GatherND")
def _gather_nd(call: Call) -> TensorInfo:
    *outer, depth = call[1].dims
    return TensorInfo(call[0].dtype, (*outer, *call[0].dims[call.node.get("batch_dims", 0) + depth :]))


@rule("Expand")
def _expand(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, call.broadcast(call[0].shape, call.vector(1)))


@rule("Tile")
def _tile(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, tuple(map(_total, zip(call[0].dims, call.vector(1), strict=True))))


@rule("Pad")
def _pad(call: Call) -> TensorInfo:
    dims, pads = list(call[0].dims), call.parameter(1, "pads")
    axes = call.parameter(3, "axes", range(len(dims)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = None if None in (dims[axis], before, after) else dims[axis] + before + after
    return TensorInfo(call[0].dtype, tuple(dims))


@rule("Range")
def _range(call: Call) -> TensorInfo:
    bounds: list[Any] = [(call[i].values or [None])[0] for i in range(3)]
    start, limit, step = (int(v) if isinstance(v, float) and v.is_integer() else v for v in bounds)
    if not isinstance(step, int) or any(v is None or isinstance(v, float) for v in (start, limit)):
        return TensorInfo(call[0].dtype, (None,))
    span = limit - start if step > 0 else start - limit
    return TensorInfo(call[0].dtype, (floordiv(maximum(span, 0) + abs(step) - 1, abs(step)),))


@rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> TensorInfo:
    value = call.node.get("value")
    return TensorInfo(TensorProto.FLOAT if value is None else value.data_type, call.vector(0))


@rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp")
def _reduce(call: Call) -> TensorInfo:
    dims, axes, keep = call[0].dims, call.parameter(1, "axes"), call.node.get("keepdims", 1)
    if not axes and not call.node.get("noop_with_empty_axes", 0):
        axes = range(len(dims))
    gone = {axis % len(dims) for axis in axes or ()}
    return TensorInfo(
        call[0].dtype, tuple(1 if i in gone else dim for i, dim in enumerate(dims) if keep or i not in gone)
    )


@rule("TopK")
def _top_k(call: Call) -> list[TensorInfo]:
    dims = _with(call[0].dims, call.node.get("axis", -1), call.vector(1)[0])
    return [TensorInfo(call[0].dtype, dims), TensorInfo(TensorProto.INT64, dims)]


@rule("NonZero")
def _non_zero(call: Call) -> TensorInfo:
    return TensorInfo(
        TensorProto.INT64, (len(call[0].dims), sum(map(bool, call[0].items)) if call[0].is_static else None)
    )


@rule("Conv")
def _conv(call: Call) -> TensorInfo:
    (batch, _, *lengths), (channels, _, *kernel) = call[0].dims, call[1].dims
    rank = len(lengths)
    pads, strides = call.node.get("pads", [0] * 2 * rank), call.node.get("strides", [1] * rank)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, call.node.get("dilations", [1] * rank), strict=True)]
    explicit = call.node.get("auto_pad", b"NOTSET") == b"NOTSET"
    lengths = [
        floordiv(length + pads[i] + pads[rank + i] - spans[i], strides[i]) + 1 if explicit and length else None
        for i, length in enumerate(lengths)
    ]
    return TensorInfo(call[0].dtype, (batch, channels, *lengths))


@rule("MatMul MatMulInteger", "FusedMatMul MatMulIntegerToFloat DynamicQuantizeMatMul")
def _matmul(call: Call) -> TensorInfo:
    a, b, op = call[0].dims, call[1].dims, call.node.op
    if call.node.get("transBatchA") or call.node.get("transBatchB"):
        raise LookupError("transposed batch axes")
    rows = a[-1:] if call.node.get("transA") else a[-2:-1]
    columns = b[-2:-1] if call.node.get("transB") else b[-1:] if len(b) > 1 else ()
    dtype = TensorProto.INT32 if op == "MatMulInteger" else call[2 if op.endswith("ToFloat") else 0].dtype
    return TensorInfo(dtype, (*(call.broadcast(a[:-2], b[:-2]) or ()), *rows, *columns))


@rule("Gemm", "FusedGemm")
def _gemm(call: Call) -> TensorInfo:
    rows, columns = call[0].dims[call.node.get("transA", 0)], call[1].dims[1 - call.node.get("transB", 0)]
    return TensorInfo(call[0].dtype, (rows, columns))


@rule(microsoft="MatMulNBits MatMulBnb4")
def _matmul_quantized(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, _with(call[0].dims, -1, call.node.get("N")))


def einsum_labels(equation: bytes, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One letter per axis of each operand and of the result, with any ellipsis spelled out."""
    left, right = equation.decode().replace(" ", "").split("->")
    operands = left.split(",")
    spare = "".join(letter for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" if letter not in left)
    extra = [rank - len(text) + 3 if "..." in text else 0 for text, rank in zip(operands, ranks, strict=True)]
    spelled = [text.replace("...", spare[:count][::-1]) for text, count in zip(operands, extra, strict=True)]
    return spelled, right.replace("...", spare[: max(extra)][::-1])


@rule("Einsum")
def _einsum(call: Call) -> TensorInfo:
    shapes = [info.dims for info in call.inputs if info]
    operands, result = einsum_labels(call.node.get("equation"), [len(shape) for shape in shapes])
    sizes = [dict(zip(labels, shape, strict=True)) for labels, shape in zip(operands, shapes, strict=True)]
    return TensorInfo(call[0].dtype, call.broadcast(*(tuple(size.get(label, 1) for label in result) for size in sizes)))


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(call: Call) -> list[TensorInfo]:
    return [
        TensorInfo(TensorProto.UINT8, call[0].shape),
        TensorInfo(TensorProto.FLOAT, ()),
        TensorInfo(TensorProto.UINT8, ()),
    ]


@rule("QuantizeLinear", "QuantizeLinear")
def _quantize(call: Call) -> TensorInfo:
    return TensorInfo(
        call[2].dtype if call.has(2) else call.node.get("output_dtype") or TensorProto.UINT8, call[0].shape
    )


@rule("DequantizeLinear", "DequantizeLinear")
def _dequantize(call: Call) -> TensorInfo:
    return TensorInfo(call.node.get("output_dtype") or call[1].dtype, call[0].shape)


@rule(microsoft="GatherBlockQuantized")
def _gather_quantized(call: Call) -> TensorInfo:
    per_byte = 8 // call.node.get("bits", 4) if call[0].dtype == TensorProto.UINT8 else 1
    dims = _with(call[0].dims, -1, call[0].dims[-1] * per_byte)
    return TensorInfo(call[2].dtype, _with(dims, call.node.get("gather_axis", 0), *call[1].dims))


@rule(microsoft="EmbedLayerNormalization")
def _embed_norm(call: Call) -> list[TensorInfo]:
    result = TensorInfo(call[2].dtype, (*call[0].dims, call[2].dims[-1]))
    return [result, TensorInfo(TensorProto.INT32, call[0].dims[:1]), result]


def _attention_facts(call: Call, context: Shape, kv_heads: Any, new: Any, sizes: Shape, past: int) -> list[TensorInfo]:
    total = new + call[past].dims[2] if call.has(past) else new
    dtype = call[past if call.has(past) else 0].dtype
    return [
        TensorInfo(call[0].dtype, context),
        *(TensorInfo(dtype, (context[0], kv_heads, total, size)) for size in sizes),
    ]


@rule(microsoft="GroupQueryAttention")
def _grouped_attention(call: Call) -> list[TensorInfo]:
    (batch, new, width), heads, kv_heads = call[0].dims, call.node.get("num_heads"), call.node.get("kv_num_heads")
    size = floordiv(width, heads if call.has(1) else heads + 2 * kv_heads)
    return _attention_facts(call, (batch, new, heads * size), kv_heads, new, (size, size), 3)


@rule("Attention", "MultiHeadAttention")
def _attention(call: Call) -> list[TensorInfo]:
    standard, query = call.node.op == "Attention", call[0].dims
    key, value = (
        dims if len(dims) == 4 else (dims[0], count, dims[1], floordiv(dims[2], count))
        for dims in (call[1].dims, call[2].dims)
        for count in [call.node.get("kv_num_heads" if standard else "num_heads")]
    )
    width = value[3] if len(query) == 4 else value[3] * call.node.get("q_num_heads" if standard else "num_heads")
    return _attention_facts(call, _with(query, -1, width), key[1], key[2], (key[3], value[3]), 4 if standard else 6)


@rule(microsoft="Attention QAttention")
def _projecting_attention(call: Call) -> list[TensorInfo]:
    (batch, new, _), heads = call[0].dims, call.node.get("num_heads")
    width = call.node.get("qkv_hidden_sizes", [call[1].dims[1] // 3])[-1]
    past, dtype = (4, call[0].dtype) if call.node.op == MS + "Attention" else (8, call[2].dtype)
    total = new + call[past].dims[3] if call.has(past) else new
    return [TensorInfo(dtype, (batch, new, width)), TensorInfo(dtype, (2, batch, heads, total, width // heads))]
