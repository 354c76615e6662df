"""Find and replace tensors in a serialized model without parsing it.

protobuf can only parse or write a message whole, which for a model with inline weights costs several times the
file's size. This walks the wire format instead, so that weights are left behind on reading and put back on writing.
"""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from gqa_fuser.graph.limits import check_depth, check_nodes
from gqa_fuser.graph.weights import Blob

Buffer = bytes | mmap.mmap
Chunk = bytes | Blob

RAW_DATA = 9  # field number in TensorProto
# For each message type of onnx.proto, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class Field(NamedTuple):
    """A length-delimited field: offsets of its tag, its payload and its end."""

    number: int
    start: int
    payload: int
    end: int


def fields(buffer: Buffer, position: int, end: int) -> Iterator[Field]:
    """The length-delimited fields of the message in `buffer[position:end]`."""
    while position < end:
        start = position
        tag, position = _read_varint(buffer, position, end)
        kind = tag & 7 if tag >> 3 else None  # there is no field 0, so this stops at the zeros of a partial download
        if kind == 0:
            _, position = _read_varint(buffer, position, end)
        elif kind in (1, 5):
            position += 8 if kind == 1 else 4
        elif kind == 2:
            size, payload = _read_varint(buffer, position, end)
            position = payload + size
            if position <= end:
                yield Field(tag >> 3, start, payload, position)
        else:
            raise DecodeError("not a protobuf message")
    if position > end:
        raise DecodeError("it ends in the middle of a field")


def header(number: int, size: int) -> bytes:
    """Tag and length of a length-delimited field."""
    return _varint(number << 3 | 2) + _varint(size)


def size_of(chunks: list[Chunk]) -> int:
    return sum(len(chunk) if isinstance(chunk, bytes) else chunk.size for chunk in chunks)


def replace_tensors(
    buffer: Buffer, wanted: Callable[[Field], bool], replace: Callable[[Field], list[Chunk]]
) -> list[Chunk]:
    """The model in `buffer`, with each tensor swapped for `replace(tensor)`. Only `wanted` messages are entered.

    Raises as soon as it has seen enough to know that the model is past a limit, which parsing it would not.
    """
    nodes = itertools.count(1)

    def rewrite(kind: str, position: int, end: int, depth: int) -> list[Chunk]:
        check_depth(depth)
        chunks: list[Chunk] = []
        for field in fields(buffer, position, end):
            child = _CHILDREN[kind].get(field.number)
            if child == "node":
                check_nodes(next(nodes))
            if child is None or not wanted(field):
                continue
            deeper = depth + (kind == "attribute")
            inner = replace(field) if child == "tensor" else rewrite(child, field.payload, field.end, deeper)
            chunks += [buffer[position : field.start], header(field.number, size_of(inner)), *inner]
            position = field.end
        return [*chunks, buffer[position:end]]

    return rewrite("model", 0, len(buffer), 0)


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError("it ends in the middle of a field")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
