"""Stored matrices of narrow integers, rearranged a piece at a time while they are written.

Integers of fewer than 8 bits share a byte, with the first in the lowest bits. onnxruntime's operators start each row on
a new byte. ONNX's 4-bit types do not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, numpy_helper

from gqa_fuser.graph.weights import Array, Computed, Weights, is_stub, numpy_type, raw_size

BITS_IN_A_BYTE = 8
NIBBLES = (TensorProto.INT4, TensorProto.UINT4)
# By the number of bits, and by whether it is signed.
INTEGER_TYPES = {
    (4, False): TensorProto.UINT4,
    (4, True): TensorProto.INT4,
    (8, False): TensorProto.UINT8,
    (8, True): TensorProto.INT8,
}
_NIBBLE = 4
_PIECE = 1 << 20  # bytes that are read at a time
_STRIP = 1 << 23  # bytes that are transposed in one pass over a matrix


def middle(bits: int) -> int:
    """The zero point of unsigned integers that are given none."""
    return 1 << (bits - 1)


def unpack(packed: Array, bits: int, axis: int = 1) -> Array:
    """The integers in a matrix of bytes, which hold them along this axis."""
    parts = [packed >> shift & (2**bits - 1) for shift in range(0, BITS_IN_A_BYTE, bits)]
    rows, columns = packed.shape
    return np.stack(parts, axis + 1).reshape((rows, -1) if axis else (-1, columns))


def rows_of(store: Weights, tensor: TensorProto, count: int) -> Iterator[Array]:
    """A tensor as a matrix of `count` rows, a few rows at a time. Of a 4-bit type, it gives the bits as uint8."""
    columns = math.prod(tensor.dims) // count
    dtype = numpy_type(TensorProto.UINT8 if tensor.data_type in NIBBLES else tensor.data_type)
    rest: Array = np.empty(0, dtype)
    for piece in _pieces(store, tensor):
        values = np.frombuffer(piece, dtype)
        if tensor.data_type in NIBBLES:
            values = unpack(values[None], _NIBBLE)[0]
        values = np.concatenate([rest, values])
        whole = min(len(values) // columns, count)
        count -= whole
        rest = values[whole * columns :]
        if whole:
            yield values[: whole * columns].reshape(whole, columns)


def _pieces(store: Weights, tensor: TensorProto) -> Iterator[memoryview]:
    pieces = store.blob(tensor).pieces() if is_stub(tensor) else [numpy_helper.from_array(store.array(tensor)).raw_data]
    for piece in pieces:
        yield from (memoryview(piece)[start : start + _PIECE] for start in range(0, len(piece), _PIECE))


def _columns_of(store: Weights, tensor: TensorProto, rows: int) -> Iterator[Array]:
    """The transpose of what `rows_of` gives, a few of its rows at a time."""
    columns = math.prod(tensor.dims) // rows
    step = max(_STRIP // (rows * numpy_type(tensor.data_type).itemsize), 1)
    for first in range(0, columns, step):
        strip = np.concatenate([part[:, first : first + step].copy() for part in rows_of(store, tensor, rows)])
        for part in np.array_split(strip, min(math.ceil(strip.nbytes / _PIECE), strip.shape[1]), axis=1):
            yield np.ascontiguousarray(part.T)


def as_bytes(dtype: int, parts: Iterable[Array]) -> Iterator[bytes]:
    """The data of a tensor of this type, from parts that are as `rows_of` gives them."""
    if dtype not in NIBBLES:
        yield from (part.tobytes() for part in parts)
        return
    rest: Array = np.empty(0, np.uint8)
    for part in parts:
        values = np.concatenate([rest, part.ravel()])
        even = len(values) - len(values) % 2
        rest = values[even:]
        yield (values[:even:2] | values[1:even:2] << _NIBBLE).tobytes()
    yield rest.tobytes()


@dataclass(frozen=True)
class _Streamed(Computed):
    """Computed data that need not be in memory whole."""

    stream: Callable[[], Iterator[bytes]]

    def pieces(self) -> Iterator[bytes]:
        return self.stream()


def _streamed(store: Weights, dtype: int, shape: Sequence[int], parts: Callable[[], Iterable[Array]]) -> TensorProto:
    def stream() -> Iterator[bytes]:
        return as_bytes(dtype, parts())

    stub = TensorProto(data_type=dtype, dims=shape)
    return store.attach(stub, _Streamed(lambda: b"".join(stream()), raw_size(stub) or 0, stream))


def float_matrix(store: Weights, tensor: TensorProto, shape: tuple[int, int], transposed: bool) -> TensorProto:
    """A stub for a tensor's values in this shape, or for the transpose of that."""
    read = _columns_of if transposed else rows_of
    dims = shape[::-1] if transposed else shape
    return _streamed(store, tensor.data_type, dims, lambda: read(store, tensor, shape[0]))


def integer_matrix(
    store: Weights, packed: TensorProto, shape: tuple[int, int], transposed: bool, bits: int, centred: bool
) -> TensorProto:
    """A stub in ONNX's own type for a matrix of packed rows, without any padding at their ends.

    If `centred`, the integers become signed, with the middle of their range at zero.
    """
    rows, width = shape
    sign = np.uint8(middle(bits) if centred else 0)  # flipping this bit subtracts it, in two's complement

    def by_row() -> Iterator[Array]:
        for part in rows_of(store, packed, rows):
            yield unpack(part, bits)[:, :width] ^ sign

    def by_column() -> Iterator[Array]:
        left = width
        for part in _columns_of(store, packed, rows):
            values = unpack(part, bits, axis=0)[:left]
            left -= len(values)
            yield values ^ sign

    dtype = INTEGER_TYPES[bits, centred]
    return _streamed(store, dtype, shape[::-1], by_column) if transposed else _streamed(store, dtype, shape, by_row)


def packed_rows(store: Weights, tensor: TensorProto) -> TensorProto:
    """A stub for a matrix of a 4-bit type as rows of bytes. Signed integers get 8 added, to be unsigned."""
    rows, width = tensor.dims
    sign = np.uint8(middle(_NIBBLE) if tensor.data_type == TensorProto.INT4 else 0)

    def parts() -> Iterator[Array]:
        for part in rows_of(store, tensor, rows):
            even = np.pad(part ^ sign, [(0, 0), (0, width % 2)])
            yield even[:, ::2] | even[:, 1::2] << _NIBBLE

    return _streamed(store, TensorProto.UINT8, [rows, math.ceil(width / 2)], parts)
