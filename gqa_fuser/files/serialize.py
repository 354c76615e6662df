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

PROTOBUF_LIMIT = 2**31 - 2**20
# Windows maps files in units of 64 KiB; that covers every page size too. Small tensors are not worth mapping.
_MAPPED, _MAPPED_ALIGNMENT, _ALIGNMENT = 2**20, 2**16, 64


def needs_data_file(model: Model) -> bool:
    """Whether the weights go in a second file: they came in one, or are too large for protobuf."""
    inline = sum(model.weights.blob(tensor).size for tensor in tensors_in(model.proto) if is_stub(tensor))
    return bool(model.data_files) or inline + model.proto.ByteSize() > PROTOBUF_LIMIT


def write_inline(model: Model, path: Path) -> None:
    buffer, marker = model.proto.SerializeToString(), STUB_KEY.encode()

    def restore(field: wire.Field) -> list[wire.Chunk]:
        tensor = TensorProto.FromString(buffer[field.payload : field.end])
        if not is_stub(tensor):
            return [buffer[field.payload : field.end]]
        blob = model.weights.detach(tensor)
        return [tensor.SerializeToString(), wire.header(wire.RAW_DATA, blob.size), blob]

    with path.open("wb") as file:
        for chunk in wire.replace_tensors(buffer, lambda f: buffer.find(marker, f.payload, f.end) >= 0, restore):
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
                continue
            blob = model.weights.detach(tensor)
            file.write(bytes(-file.tell() % (_MAPPED_ALIGNMENT if blob.size >= _MAPPED else _ALIGNMENT)))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", blob.size)):
                tensor.external_data.add(key=key, value=str(value))
            _write(file, blob)
    if proto.ByteSize() > PROTOBUF_LIMIT:
        raise OutputError("The model is over 2 GB without its raw weights. Save it with external data, then fuse that.")
    return proto


def relocated(proto: onnx.ModelProto, location: str) -> onnx.ModelProto:
    """A copy of a model from `write_data` that expects its data file under another name."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for tensor in filter(is_stub, tensors_in(copy)):
        tensor.external_data[0].value = location
    return copy


def _write(file: BinaryIO, chunk: bytes | Blob) -> None:
    for piece in [chunk] if isinstance(chunk, bytes) else chunk.pieces():
        file.write(piece)
