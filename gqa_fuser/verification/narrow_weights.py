"""Make a model's weights small, and leave its graph as it is.

x @ W becomes (x @ A) @ W[:r], with one random A for each width of x. Every tensor keeps its shape, and the first rows
of packed weights are the packed first rows, so two models that agree still do. A table keeps its first rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.graph.weights import Array, FileRange, Weights, is_plain, is_stub, numpy_type, raw_size
from gqa_fuser.runtime.gqa import Gqa

TABLE_ROWS = 128  # more than any token or position in the scenarios that a narrow model runs
_RANK = 4
_GAIN = 0.5  # of A. Below 1, rounding errors die out from layer to layer
_BITS_IN_A_BYTE = 8
_SMALL_TABLE = 2048  # bytes


class Narrower:
    """Replaces nodes by ones with small weights. `weights` collects the new initializers."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._store = index.model.weights
        self._made: dict[Hashable, TensorProto] = {}

    @property
    def weights(self) -> list[TensorProto]:
        return list(self._made.values())

    def narrow(self, b: Builder, node: Node) -> None:
        """Add a node that takes the place of this one, if it has weights of a kind that can be made small."""
        rule = self._RULES.get(node.op)
        if rule:
            rule(self, b, node)

    def first_rows(self, tensor: Tensor | None, count: int = TABLE_ROWS) -> Argument:
        """The first rows of a constant, as a new initializer.

        A shorter constant, or any other tensor, is returned as it is.
        """
        stored = _stored(tensor)
        if stored is None or not stored.dims or stored.dims[0] <= count:
            return tensor
        return self._add(("rows", tensor, count), lambda: _first_rows(self._store, stored, count))

    def _first_columns(self, tensor: Tensor | None, rows: int, count: int) -> Argument:
        """The first columns of a constant, taken as a matrix with that many rows.

        The result keeps its first and last axis.
        """
        stored = _stored(tensor)
        if stored is None:
            return tensor
        return self._add(("columns", tensor, count), lambda: _first_columns(self._store, stored, rows, count))

    def _mixed(self, b: Builder, x: Tensor, width: int, count: int, dtype: int) -> str:
        def random() -> TensorProto:
            values = np.random.default_rng(width).normal(0, _GAIN / math.sqrt(count), (width, count))
            return numpy_helper.from_array(values.astype(numpy_type(dtype)))

        return b.op("MatMul", x, self._add(("mixer", width, count, dtype), random))

    def _add(self, key: Hashable, make: Callable[[], TensorProto]) -> str:
        if key not in self._made:
            self._made[key] = make()
            self._made[key].name = unique("gqa_fuser/narrow", self._index.names)
        return str(self._made[key].name)

    def _product(self, b: Builder, node: Node) -> None:
        """Narrow a product whose weights are [inputs, outputs] or, if they are transposed first, [outputs, inputs]."""
        weight = node.required(1)
        source = _before_transposing(weight)
        is_turned = source is not weight
        stored = _stored(source)
        if stored is None or len(stored.dims) != 2 or node.get("transA") or not is_plain(stored.data_type):
            return
        inputs_last = is_turned != bool(node.get("transB"))
        width = stored.dims[1 if inputs_last else 0]
        if width <= _RANK:
            return
        small = self._first_columns(source, stored.dims[0], _RANK) if inputs_last else self.first_rows(source, _RANK)
        if is_turned:
            small = b.op("Transpose", small, perm=[1, 0])
        if numpy_type(stored.data_type).kind in "iu":  # the other operand may be quantized too
            x = b.slice(node.required(0), 0, _RANK)
        else:
            x = self._mixed(b, node.required(0), width, _RANK, stored.data_type)
        _replace(b, node, [x, small, *node.inputs[2:]])

    def _blocked_product(self, b: Builder, node: Node) -> None:
        """Narrow a MatMulNBits. It keeps as many blocks as fill one byte of zero points, and loses any g_idx."""
        bits = node.get("bits", 4)
        rows = node.get("N")
        blocks = _BITS_IN_A_BYTE // bits
        count = blocks * node.get("block_size")
        _, weight, scales, zeros = (node.input(slot) for slot in range(4))
        stored_scales = _stored(scales)
        if node.get("K") <= count or stored_scales is None or _stored(weight) is None:
            return
        stored_zeros = _stored(zeros)
        are_packed = stored_zeros is not None and stored_zeros.data_type == TensorProto.UINT8
        inputs = [
            self._mixed(b, node.required(0), node.get("K"), count, stored_scales.data_type),
            self._first_columns(weight, rows, count * bits // _BITS_IN_A_BYTE),
            self._first_columns(scales, rows, blocks),
            self._first_columns(zeros, rows, 1 if are_packed else blocks),
        ]
        _replace(b, node, [*inputs, None, *node.inputs[5:]], K=count)

    def _coded_product(self, b: Builder, node: Node) -> None:
        """Narrow a MatMulBnb4. It keeps its first blocks, one for each output."""
        rows, count = node.get("N"), node.get("block_size")
        stored_scales = _stored(node.input(2))
        if node.get("K") <= count or stored_scales is None or _stored(node.input(1)) is None:
            return
        x = self._mixed(b, node.required(0), node.get("K"), count, stored_scales.data_type)
        _replace(
            b,
            node,
            [x, self.first_rows(node.input(1), rows * count // 2), self.first_rows(node.input(2), rows)],
            K=count,
        )

    def _lookup(self, b: Builder, node: Node) -> None:
        """Narrow a lookup to the first rows of its table.

        A table that is tied to the head can be that matrix, transposed.
        """
        source = _before_transposing(node.required(0))
        is_turned = source is not node.input(0)
        wrapper = None if is_turned else _row_wrapper(source)
        source = wrapper.required(0) if wrapper else source
        stored = _stored(source)
        if stored is None or not _is_table(stored) or stored.dims[1 if is_turned else 0] <= TABLE_ROWS:
            return
        if is_turned and (node.op != "Gather" or not is_plain(stored.data_type)):
            return
        if node.get("axis", 0) or node.get("gather_axis", 0) or node.get("quantize_axis", 1) == 0:
            return
        rows = b.op("Mod", b.cast(node.required(1), TensorProto.INT64), TABLE_ROWS)
        table: Argument
        if is_turned:
            table = b.op("Transpose", self._first_columns(source, stored.dims[0], TABLE_ROWS), perm=[1, 0])
        else:
            table = self.first_rows(source)
        if wrapper:
            table = b.op("Reshape", table, [TABLE_ROWS, -1]) if wrapper.op == "Reshape" else b.copy(wrapper, [table])
        _replace(b, node, [table, rows, *map(self.first_rows, node.inputs[2:])])

    def _embeddings(self, b: Builder, node: Node) -> None:
        """Narrow the tables of words, positions and segments, as `_lookup` would each one."""
        ids, segments, *tables = node.inputs[:5]
        folded = [
            b.op("Mod", each, b.number(TABLE_ROWS, TensorProto.INT32)) if each else None for each in (ids, segments)
        ]
        _replace(b, node, [*folded, *map(self.first_rows, tables), *node.inputs[5:]])

    def _rotary(self, b: Builder, node: Node) -> None:
        _replace(b, node, [*node.inputs[:1], *map(self.first_rows, node.inputs[1:])])

    def _attention(self, b: Builder, node: Node) -> None:
        gqa = Gqa.read(node)
        tables = (gqa.cos_cache, gqa.sin_cache)
        _replace(b, node, [self.first_rows(each) if each in tables else each for each in node.inputs])

    _RULES: dict[str, Callable[[Narrower, Builder, Node], None]] = {  # noqa: RUF012
        "MatMul": _product,
        "Gemm": _product,
        "MatMulInteger": _product,
        MS + "Attention": _product,
        MS + "DynamicQuantizeMatMul": _product,
        MS + "FusedGemm": _product,
        MS + "FusedMatMul": _product,
        MS + "MatMulBnb4": _coded_product,
        MS + "MatMulIntegerToFloat": _product,
        MS + "MatMulNBits": _blocked_product,
        MS + "QAttention": _product,
        MS + "EmbedLayerNormalization": _embeddings,
        MS + "QEmbedLayerNormalization": _embeddings,
        "Gather": _lookup,
        MS + "GatherBlockQuantized": _lookup,
        GQA: _attention,
        "RotaryEmbedding": _rotary,
        MS + "RotaryEmbedding": _rotary,
    }


def _before_transposing(matrix: Tensor) -> Tensor:
    node = matrix.producer
    if node and node.op == "Transpose" and node.get("perm", [1, 0]) == [1, 0]:
        return node.required(0)
    return matrix


def _is_table(stored: TensorProto) -> bool:
    """True for a matrix, and for one whose rows are blocks of bytes, unless it is as small as a table of all bytes."""
    if (raw_size(stored) or 0) <= _SMALL_TABLE:
        return False
    return len(stored.dims) == 2 or (len(stored.dims) == 3 and stored.data_type == TensorProto.UINT8)


def _row_wrapper(table: Tensor) -> Node | None:
    """The node that makes the table from a constant, row by row: a Cast, or a Reshape that joins blocks."""
    node = table.producer
    stored = _stored(node.input(0)) if node else None
    if node is None or stored is None or not stored.dims:
        return None
    shape = _stored(node.input(1)) if node.op == "Reshape" else None
    joins = shape is not None and table.scope.index.model.weights.array(shape).tolist() == [stored.dims[0], -1]
    return node if joins or node.op == "Cast" else None


def _stored(tensor: Tensor | None) -> TensorProto | None:
    """A tensor's constant, or its default if it is an input. A narrowed default can no longer be overridden."""
    if tensor is None:
        return None
    return tensor.default if tensor.stored is None else tensor.stored


def _replace(b: Builder, node: Node, inputs: list[Argument], **changes: Any) -> None:
    attributes = {each.name: node.get(each.name) for each in node.proto.attribute}
    b.node(node.op, inputs, node.proto.output, node.proto.name, **attributes | changes)


def _first_rows(store: Weights, stored: TensorProto, count: int) -> TensorProto:
    """The first rows of a tensor of any type. Only the start of its data is read."""
    if not is_stub(stored):
        return numpy_helper.from_array(store.array(stored)[:count])
    result = TensorProto(data_type=stored.data_type, dims=[count, *stored.dims[1:]])
    size = raw_size(result) or 0
    blob = store.blob(stored)
    data = bytearray()
    for piece in blob.pieces(max(size, 1)) if isinstance(blob, FileRange) else blob.pieces():
        data += piece[: size - len(data)]
        if len(data) == size:
            break
    result.raw_data = bytes(data)
    return result


def _first_columns(store: Weights, stored: TensorProto, rows: int, count: int) -> TensorProto:
    """The first columns of a tensor, taken as a matrix with that many rows. Its data is read a piece at a time."""
    dtype = numpy_type(stored.data_type)
    columns = math.prod(stored.dims) // rows
    pieces = store.blob(stored).pieces() if is_stub(stored) else [store.array(stored).tobytes()]
    kept: list[Array] = []
    rest = b""
    for piece in pieces:
        data = rest + piece if rest else piece
        whole_rows = len(data) // (columns * dtype.itemsize)
        matrix = np.frombuffer(data, dtype, whole_rows * columns).reshape(whole_rows, columns)
        kept.append(matrix[:, :count].copy())
        rest = bytes(data[matrix.nbytes :])
    shape = [rows, -1, stored.dims[-1]] if len(stored.dims) > 2 else [rows, count]
    return numpy_helper.from_array(np.concatenate(kept).reshape(shape))
