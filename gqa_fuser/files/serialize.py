"""Stream a model to files, a weight at a time."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from gqa_fuser.errors import OutputError
from gqa_fuser.files import wire
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import LARGE, STUB_KEY, Blob, is_stub, tensors_in

PROTOBUF_LIMIT = 2**31 - 2**20  # protobuf's 2 GiB, less room for the headers of the weights
_MAPPED = 2**20  # bytes from which a tensor is worth mapping into memory
_MAPPED_ALIGNMENT = 2**16  # Windows maps files in units of 64 KiB, which covers every page size too
_ALIGNMENT = 64  # a cache line, and the widest vector load


def needs_data_file(model: Model) -> bool:
    """Whether the weights go in a second file: they came in one, or are too large for protobuf."""
    inline = sum(model.weights.blob(tensor).size for tensor in tensors_in(model.proto) if is_stub(tensor))
    return bool(model.data_files) or inline + model.proto.ByteSize() > PROTOBUF_LIMIT


def write_inline(model: Model, path: Path) -> None:
    buffer: bytes = model.proto.SerializeToString()
    marker = STUB_KEY.encode()

    def holds_stub(field: wire.Field) -> bool:
        return buffer.find(marker, field.payload, field.end) >= 0

    def restore(field: wire.Field) -> list[wire.Chunk]:
        tensor = TensorProto.FromString(buffer[field.payload : field.end])
        if not is_stub(tensor):
            return [buffer[field.payload : field.end]]
        blob = model.weights.detach(tensor)
        return [tensor.SerializeToString(), wire.header(wire.RAW_DATA, blob.size), blob]

    with path.open("wb") as file:
        for chunk in wire.replace_tensors(buffer, holds_stub, restore):
            _write(file, chunk)


def write_data(model: Model, path: Path) -> onnx.ModelProto:
    """Write the weights to `path`, and return the model that refers to them by that file's name."""
    proto = model.copy().proto
    with path.open("wb") as file:
        for tensor in tensors_in(proto):
            if not is_stub(tensor):
                continue
            if model.weights.blob(tensor).size < LARGE:
                model.weights.fill(tensor)
            else:
                _append(file, path.name, tensor, model.weights.detach(tensor))
    if proto.ByteSize() > PROTOBUF_LIMIT:
        raise OutputError("The model is over 2 GB without its raw weights. Save it with external data, then fuse that.")
    return proto


def _append(file: BinaryIO, location: str, tensor: TensorProto, blob: Blob) -> None:
    """Add a tensor's data to the data file, and make the tensor refer to it."""
    alignment = _MAPPED_ALIGNMENT if blob.size >= _MAPPED else _ALIGNMENT
    padding = -file.tell() % alignment
    file.write(bytes(padding))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(file.tell()))
    tensor.external_data.add(key="length", value=str(blob.size))
    _write(file, blob)


def relocated(proto: onnx.ModelProto, location: str) -> onnx.ModelProto:
    """A copy of a model from `write_data` that expects its data file under another name."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for tensor in filter(is_stub, tensors_in(copy)):
        tensor.external_data[0].value = location
    return copy


def _write(file: BinaryIO, chunk: bytes | Blob) -> None:
    if isinstance(chunk, bytes):
        file.write(chunk)
        return
    for piece in chunk.pieces():
        file.write(piece)
