"""Decompositions of the operators whose weights are quantized in blocks. Only `unfuse` uses them.

The weights stay as small as they were. A matrix that one kind of node reads is stored anew, in the type that
DequantizeLinear takes. Any other, such as an embedding that is tied to the head, keeps its bytes, and nodes unpack
them. A runtime folds those nodes when it loads the model.

Axis letters: n is a product's outputs or a table's rows, k their width, and g the blocks of a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.decompositions import packing
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.packing import BITS_IN_A_BYTE, INTEGER_TYPES, NIBBLES, middle
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.weights import Array

BLOCKS_SINCE = 21  # the opset in which DequantizeLinear got blocks and 4-bit types
_FLOAT = TensorProto.FLOAT
_UINT8 = TensorProto.UINT8
_BITS = (2, 4, 8)
_DEFAULT_BITS = 4
_DEFAULT_TABLE_BLOCK = 128
_INT8_ACTIVATIONS = 4  # an accuracy_level
_BYTES = np.arange(2**BITS_IN_A_BYTE, dtype=np.uint8)[:, None]
# What the 16 codes of bitsandbytes stand for, by quant_type: FP4, whose highest bit is the sign, and NF4.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW_ZERO = (-1, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363)
_NF4_ABOVE_ZERO = (0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1)
_CODE_BOOKS = {0: (*_FP4, *-_FP4), 1: (*_NF4_BELOW_ZERO, 0, *_NF4_ABOVE_ZERO)}


@dataclass(frozen=True)
class Rows:
    """Where a node's tensors, old and new, have its independent rows. Any of those can be run without the others.

    `axes` gives the first axis (0) or the last (-1), by the tensor's name. The new nodes do not depend on `count`.
    """

    count: int
    axes: Mapping[str, int]


class NewWeights:
    """The initializers that decompositions add, each once."""

    def __init__(self, index: Index) -> None:
        self.store = index.model.weights
        self._names = index.names
        self._made: dict[Hashable, TensorProto] = {}

    @property
    def tensors(self) -> list[TensorProto]:
        return list(self._made.values())

    def add(self, source: Tensor, make: Callable[..., TensorProto], *arguments: Hashable) -> str:
        """The name of `make(store, stored source, *arguments)`."""
        key = (source, make, *arguments)
        if key not in self._made:
            self._made[key] = make(self.store, source.stored, *arguments)
            self._made[key].name = unique(f"{source.name}/standard", self._names)
        return str(self._made[key].name)


@dataclass(frozen=True)
class _Format:
    width: int  # k
    bits: int
    block_size: int

    @property
    def blocks(self) -> int:
        return math.ceil(self.width / self.block_size)

    def bytes_for(self, count: int) -> int:
        return math.ceil(count * self.bits / BITS_IN_A_BYTE)

    @property
    def padded(self) -> int:
        return self.blocks * self.block_size

    @property
    def row_bytes(self) -> int:
        return self.bytes_for(self.padded)


def decompose_blocked_product(e: Decomposition, new: NewWeights) -> Rows:
    """MatMulNBits: x times the transpose of (integers - zero points) * scales, plus a bias."""
    node = e.node
    e.understands(6, ("K", "N", "accuracy_level", "bits", "block_size"), {"weight_prepacked": 0})
    count = node.get("N")
    form = _Format(node.get("K"), _bits(e), node.get("block_size"))
    weights, scales = node.required(1), node.required(2)
    zeros, groups, bias = (node.input(slot) for slot in (3, 4, 5))
    has_whole_zeros = zeros is None or e.facts[zeros].dtype == _UINT8
    _require_size(e, weights, count * form.row_bytes)
    _require_size(e, scales, count * form.blocks)
    if zeros:
        _require_size(e, zeros, count * (form.bytes_for(form.blocks) if has_whole_zeros else form.blocks))
    axes = {tensor.name: 0 for tensor in (weights, scales, zeros, bias) if tensor}
    x: Argument = node.required(0)
    if e.b.opset < BLOCKS_SINCE or groups or not has_whole_zeros:
        matrix_kn = _transposed(e.b, _by_arithmetic(e, form))
    else:
        # onnxruntime turns DequantizeLinear and MatMul into a MatMulNBits that rounds the activations to 8 bits, unless
        # there is a Transpose between them. So they stand side by side only if this node allowed that rounding.
        is_direct = node.get("accuracy_level") == _INT8_ACTIVATIONS
        if _can_be_stored_anew(node, form):
            operands = _stored_anew(e, new, form, transposed=is_direct)
            axes |= dict.fromkeys(operands, -1 if is_direct else 0)
        else:
            operands = [_transposed(e.b, each) if is_direct else each for each in _unpacked_operands(e, form)]
        matrix = e.b.op("DequantizeLinear", *operands, axis=0 if is_direct else 1, block_size=form.block_size)
        matrix_kn = matrix if is_direct else _transposed(e.b, matrix)
        if form.padded > form.width:  # the last block stays whole, since OpenVINO takes no other
            x = e.b.op("Pad", x, [0, form.padded - form.width], None, [-1])
    product = e.b.op("MatMul", x, matrix_kn)
    e.finish(e.b.op("Add", product, bias) if bias else product)
    return Rows(count, axes)


def _bits(e: Decomposition) -> int:
    bits: int = e.node.get("bits", _DEFAULT_BITS)
    if bits not in _BITS:
        raise e.refuse(f"{bits} bits")
    return bits


def _fixed_shape(e: Decomposition, tensor: Tensor) -> list[int]:
    return [e.fixed(tensor, axis) for axis in range(len(e.dims(tensor)))]


def _require_size(e: Decomposition, tensor: Tensor, size: int) -> None:
    found = math.prod(_fixed_shape(e, tensor))
    if found != size:
        raise e.refuse(f"{found} elements in '{tensor.name}', where its sizes call for {size}")


def _transposed(b: Builder, matrix: str) -> str:
    return b.op("Transpose", matrix, perm=[1, 0])


def _readers(tensor: Tensor) -> list[Node]:
    return [node for node in tensor.consumers if tensor in node.inputs]


def _is_private(node: Node, slot: int, *others: int) -> bool:
    """True if an input is a constant that only nodes of this one's kind read, with the same `others` beside it."""
    tensor = node.required(slot)

    def kind(reader: Node) -> Hashable:
        return reader.op, frozenset(reader.attribute_key()), *map(reader.input, (slot, *others))

    is_constant = tensor.constant is not None and not tensor.is_output
    return is_constant and all(kind(reader) == kind(node) for reader in _readers(tensor))


def _can_be_stored_anew(node: Node, form: _Format) -> bool:
    """False if the old bytes would have to stay beside the new ones, or a caller can override any of them."""
    are_stored = all(tensor.stored is not None for tensor in node.inputs[2:4] if tensor)
    return (form.bits, False) in INTEGER_TYPES and are_stored and _is_private(node, 1, 2, 3, 4)


def _stored_anew(e: Decomposition, new: NewWeights, form: _Format, transposed: bool) -> list[str]:
    """The inputs of DequantizeLinear as initializers. Without zero points the integers are signed."""
    node = e.node
    zeros = node.input(3)
    by_block = (node.get("N"), form.blocks)
    operands = [
        new.add(node.required(1), packing.integer_matrix, (by_block[0], form.padded), transposed, form.bits, not zeros),
        new.add(node.required(2), packing.float_matrix, by_block, transposed),
    ]
    return (
        [*operands, new.add(zeros, packing.integer_matrix, by_block, transposed, form.bits, False)]
        if zeros
        else operands
    )


def _unpacked_operands(e: Decomposition, form: _Format) -> list[str]:
    """The inputs of DequantizeLinear, computed from the node's own, with integers of 8 bits."""
    b = e.b
    node = e.node
    zeros = node.input(3)
    packed = b.op("Reshape", node.required(1), [-1, form.row_bytes])
    operands = [
        _unpacked(b, packed, (2, form.row_bytes), form.bits, form.padded, centred=not zeros),
        b.op("Reshape", node.required(2), [-1, form.blocks]),
    ]
    return [*operands, _zero_points(b, zeros, form)] if zeros else operands


def _zero_points(b: Builder, zeros: Tensor, form: _Format) -> str:
    size = form.bytes_for(form.blocks)
    return _unpacked(b, b.op("Reshape", zeros, [-1, size]), (2, size), form.bits, form.blocks)


def _unpacked(b: Builder, packed: str, shape: tuple[int, int], bits: int, width: int, centred: bool = False) -> str:
    """The first `width` integers along the last axis. `shape` is the rank of the bytes, and the size of that axis."""
    if bits == BITS_IN_A_BYTE and not centred:
        return packed if width == shape[1] else b.slice(packed, 0, width)
    values = packing.unpack(_BYTES, bits)
    return _decoded(b, packed, shape, (values.astype(int) - middle(bits)).astype(np.int8) if centred else values, width)


def _decoded(b: Builder, packed: str, shape: tuple[int, int], values_of_byte: Array, width: int) -> str:
    """Look each byte up in a table of what it holds. That needs no BitShift, which OpenVINO computes wrongly."""
    rank, size = shape
    whole = size * values_of_byte.shape[1]
    values = b.op("Gather", values_of_byte, b.cast(packed, TensorProto.INT32))
    flat = b.op("Reshape", values, [*[0] * (rank - 1), whole])
    return flat if width == whole else b.slice(flat, 0, width)


def _by_arithmetic(e: Decomposition, form: _Format) -> str:
    """A product's matrix as [n, k], without DequantizeLinear."""
    b = e.b
    node = e.node
    zeros, groups = node.input(3), node.input(4)
    packed = b.op("Reshape", node.required(1), [-1, form.row_bytes])
    scales_ng = b.convert(b.op("Reshape", node.required(2), [-1, form.blocks]), e.dtype, _FLOAT)
    zeros_ng = None
    if zeros:
        is_packed = e.facts[zeros].dtype == _UINT8
        zeros_ng = b.cast(
            _zero_points(b, zeros, form) if is_packed else b.op("Reshape", zeros, [-1, form.blocks]), _FLOAT
        )
    integers_nk = _unpacked(b, packed, (2, form.row_bytes), form.bits, form.width if groups else form.padded, not zeros)
    if groups:
        groups_k = b.slice(groups, 0, form.width)
        matrix_nk = _scaled(b, integers_nk, zeros_ng, scales_ng, lambda each: b.op("Gather", each, groups_k, axis=1))
    else:
        blocks = b.op("Reshape", integers_nk, [0, form.blocks, form.block_size])
        scaled = _scaled(b, blocks, zeros_ng, scales_ng, lambda each: b.along("Unsqueeze", each, [2]))
        matrix_nk = b.op("Reshape", scaled, [0, form.padded])
        matrix_nk = matrix_nk if form.padded == form.width else b.slice(matrix_nk, 0, form.width)
    return b.convert(matrix_nk, _FLOAT, e.dtype)


def _scaled(b: Builder, integers: str, zeros: str | None, scales: str, spread: Callable[[str], str]) -> str:
    """(integers - zeros) * scales in float32. `spread` gives each integer the value of its block."""
    values = b.cast(integers, _FLOAT)
    return b.op("Mul", b.op("Sub", values, spread(zeros)) if zeros else values, spread(scales))


def decompose_blocked_lookup(e: Decomposition, new: NewWeights) -> Rows:
    """GatherBlockQuantized. Wherever the layout allows it, only the rows that are asked for are dequantized.

    Unlike Gather, it gives zeros for an index outside the table.
    """
    node = e.node
    e.understands(4, ("bits", "block_size", "gather_axis", "quantize_axis"), {})
    table, scales, zeros = node.required(0), node.required(2), node.input(3)
    dtype = e.facts[table].dtype
    if dtype not in (_UINT8, *NIBBLES):
        raise e.refuse(f"a table of {TensorProto.DataType.Name(dtype).lower()}")
    shape = _fixed_shape(e, table)
    gathered, quantized = node.get("gather_axis", 0) % len(shape), node.get("quantize_axis", 1) % len(shape)
    is_by_row = gathered == 0 and quantized == len(shape) - 1 > 0
    axes = {tensor.name: 0 for tensor in (table, scales, zeros) if tensor}
    block_size = node.get("block_size", _DEFAULT_TABLE_BLOCK)
    indices, is_inside = _inside(e, gathered, len(shape))
    if dtype == _UINT8:
        if not is_by_row:
            raise e.refuse("bytes that are not gathered on the first axis and quantized on the last")
        form = _Format(shape[-1] * BITS_IN_A_BYTE // _bits(e), _bits(e), block_size)
        rows = _rows(e, form, indices, table, zeros, centred=True)
    elif is_by_row and len(shape) == 2 and _is_private(node, 0) and (zeros is None or zeros.stored is not None):
        packed = [new.add(tensor, packing.packed_rows) if tensor else None for tensor in (table, zeros)]  # for Gather
        axes |= {name: 0 for name in packed if name}
        form = _Format(shape[-1], _DEFAULT_BITS, block_size)
        rows = _rows(e, form, indices, packed[0], packed[1], centred=dtype == TensorProto.INT4)
    elif e.b.opset >= BLOCKS_SINCE:
        whole = e.b.op("DequantizeLinear", table, scales, zeros, axis=quantized, block_size=block_size)
        rows = e.b.op("Gather", whole, indices, axis=gathered)
    else:
        raise e.refuse(f"a 4-bit table that has to stay as it is, which needs --opset {BLOCKS_SINCE}")
    e.finish(e.b.op("Mul", rows, is_inside))
    return Rows(shape[0], axes) if is_by_row else Rows(1, {})


def _inside(e: Decomposition, axis: int, rank: int) -> tuple[str, str]:
    """The indices with 0 for each that is outside the table, and a factor of 0 or 1 that broadcasts to the result."""
    b = e.b
    node = e.node
    indices = b.cast(node.required(1), TensorProto.INT64)
    is_quantized_along = axis == node.get("quantize_axis", 1) % rank
    count = (
        e.fixed(node.required(0), axis) if is_quantized_along else b.op("Gather", b.op("Shape", node.input(2)), axis)
    )
    is_inside = b.op("And", b.op("Less", indices, count), b.op("Greater", indices, b.op("Sub", -1, count)))
    factor = b.cast(is_inside, e.dtype)
    if later_axes := rank - 1 - axis:
        factor = b.along("Unsqueeze", factor, range(-later_axes, 0))
    return b.op("Where", is_inside, indices, 0), factor


def _rows(e: Decomposition, form: _Format, indices: str, table: Argument, zeros: Argument, centred: bool) -> str:
    """The dequantized rows of a table of bytes. If it has no zero points, `centred` says where zero is."""
    b = e.b
    node = e.node
    rank = len(e.dims(node.required(1))) + len(e.dims(node.required(0))) - 1

    def integers(packed: Argument, width: int, is_centred: bool) -> str:
        rows = b.op("Gather", packed, indices)
        return _unpacked(b, rows, (rank, form.bytes_for(width)), form.bits, width, is_centred)

    scales = b.convert(b.op("Gather", node.required(2), indices), e.dtype, _FLOAT)
    groups_k = b.op("Div", b.op("Range", 0, form.width, 1), form.block_size)
    rows = _scaled(
        b,
        integers(table, form.width, centred and not zeros),
        b.cast(integers(zeros, form.blocks, False), _FLOAT) if zeros else None,
        scales,
        lambda each: b.op("Gather", each, groups_k, axis=rank - 1),
    )
    return b.convert(rows, _FLOAT, e.dtype)


def decompose_code_book_product(e: Decomposition, new: NewWeights) -> Rows:
    """MatMulBnb4. A byte has its first code in the highest bits, and blocks run on from one row into the next."""
    b = e.b
    node = e.node
    e.understands(3, ("K", "N", "block_size", "quant_type", "training_mode"), {"transB": 1})
    count, width, block_size = node.get("N"), node.get("K"), node.get("block_size")
    if node.get("quant_type") not in _CODE_BOOKS:
        raise e.refuse(f"quant_type={node.get('quant_type')}")
    codes, scales = node.required(1), node.required(2)
    size = count * width
    _require_size(e, codes, math.ceil(size / 2))
    _require_size(e, scales, math.ceil(size / block_size))
    missing = -size % block_size  # from the last block
    packed = b.op("Pad", codes, [0, missing // 2]) if missing > 1 else codes
    book = np.array(_CODE_BOOKS[node.get("quant_type")], np.float32)[packing.unpack(_BYTES, _DEFAULT_BITS)[:, ::-1]]
    blocks = _decoded(b, b.op("Reshape", packed, [-1, block_size // 2]), (2, block_size // 2), book, block_size)
    values = b.op("Mul", blocks, b.convert(b.op("Reshape", scales, [-1, 1]), e.dtype, _FLOAT))
    if missing:
        values = b.slice(b.op("Reshape", values, [-1]), 0, size)
    matrix_nk = b.convert(b.op("Reshape", values, [-1, width]), _FLOAT, e.dtype)
    e.finish(b.op("MatMul", node.required(0), _transposed(b, matrix_nk)))
    # The shortest run of rows that ends with a block.
    return Rows(1, {}) if missing else Rows(size // math.lcm(width, block_size), {codes.name: 0, scales.name: 0})
