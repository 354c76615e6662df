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

# A tag is a field's number, then three bits for its wire type.
_TYPE_BITS = 3
_TYPE_MASK = 0b111
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type

# Each byte of a varint holds a digit of seven bits, lowest first, and a flag that says whether more follow.
_DIGIT_BITS = 7
_DIGIT_MASK = 0x7F
_MORE = 0x80
_MAX_VARINT_BITS = 10 * _DIGIT_BITS  # ten digits hold any 64-bit number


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
        number = tag >> _TYPE_BITS
        wire_type = tag & _TYPE_MASK
        if number == 0:  # there is no such field, so this stops at the zeros of a partial download
            raise DecodeError("not a protobuf message")
        if wire_type == _LENGTH_DELIMITED:
            size, payload = _read_varint(buffer, position, end)
            position = payload + size
            if position <= end:
                yield Field(number, start, payload, position)
        elif wire_type == _VARINT:
            _, position = _read_varint(buffer, position, end)
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError("not a protobuf message")
    if position > end:
        raise DecodeError("it ends in the middle of a field")


def header(number: int, size: int) -> bytes:
    """Tag and length of a length-delimited field."""
    return _varint(number << _TYPE_BITS | _LENGTH_DELIMITED) + _varint(size)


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
            if child == "tensor":
                inner = replace(field)
            elif kind == "attribute":  # so the child is a subgraph
                inner = rewrite(child, field.payload, field.end, depth + 1)
            else:
                inner = rewrite(child, field.payload, field.end, depth)
            chunks += [buffer[position : field.start], header(field.number, size_of(inner)), *inner]
            position = field.end
        return [*chunks, buffer[position:end]]

    return rewrite("model", 0, len(buffer), 0)


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = 0
    shift = 0
    while position < end and shift < _MAX_VARINT_BITS:
        byte = buffer[position]
        position += 1
        value |= (byte & _DIGIT_MASK) << shift
        if byte < _MORE:
            return value, position
        shift += _DIGIT_BITS
    raise DecodeError("it ends in the middle of a field")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > _DIGIT_MASK:
        encoded.append(value & _DIGIT_MASK | _MORE)
        value >>= _DIGIT_BITS
    encoded.append(value)
    return bytes(encoded)
