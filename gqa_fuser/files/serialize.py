"""Stream a model to files, a weight at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from gqa_fuser.errors import OutputError
from gqa_fuser.files import wire
from gqa_fuser.files.half_scales import with_half_scales
from gqa_fuser.files.record import with_record
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import LARGE, STUB_KEY, Blob, is_stub, tensors_in

PROTOBUF_LIMIT = 2**31 - 2**20  # protobuf's 2 GiB, less room for the headers of the weights
_MAPPED = 2**20  # bytes from which a tensor is worth mapping into memory
_MAPPED_ALIGNMENT = 2**16  # Windows maps files in units of 64 KiB, which covers every page size too
_WORTH_MAPPING = 2**26  # bytes of a whole model
_ALIGNMENT = 64  # a cache line, and the widest vector load


def as_stored(model: Model) -> Model:
    """The model as its file has it."""
    return with_half_scales(with_record(model))


def needs_data_file(model: Model, limit: int | None = None) -> bool:
    """Whether the weights go in a second file: they came in one, or are too large for protobuf or for `limit`."""
    return bool(model.data_files) or model.weight_bytes + model.proto.ByteSize() > min(
        PROTOBUF_LIMIT, limit or PROTOBUF_LIMIT
    )


def starts_faster_mapped(model: Model) -> bool:
    """True if the model is so large that a session starts faster by mapping a data file than by parsing it."""
    return needs_data_file(model, _WORTH_MAPPING)


def data_sizes(model: Model, chunk_bytes: int | None) -> list[int]:
    """The size of each file that `write_data` would write."""
    sizes = [0]
    for place in _places(model, with_half_scales(model).proto, chunk_bytes):
        sizes[place.chunk :] = [place.offset + place.size]
    return sizes


def chunk_names(first: str, count: int) -> list[str]:
    return [f"{first}_{number}" if number else first for number in range(count)]


def write_inline(model: Model, path: Path) -> None:
    buffer: bytes = as_stored(model).proto.SerializeToString()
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


def write_data(model: Model, path: Path, chunk_bytes: int | None = None) -> onnx.ModelProto:
    """Write the weights to `path` and any further chunks, and return the model that refers to them by name."""
    proto = as_stored(model).copy().proto
    for tensor in filter(is_stub, tensors_in(proto)):
        if model.weights.blob(tensor).size < LARGE:
            model.weights.fill(tensor)
    places = list(_places(model, proto, chunk_bytes))
    for chunk, name in enumerate(chunk_names(path.name, places[-1].chunk + 1 if places else 1)):
        with path.with_name(name).open("wb") as file:
            for place in places:
                if place.chunk == chunk:
                    _append(file, name, place, model.weights.detach(place.tensor))
    if proto.ByteSize() > PROTOBUF_LIMIT:
        raise OutputError("The model is over 2 GB without its raw weights. Save it with external data, then fuse that.")
    return proto


@dataclass(frozen=True)
class _Place:
    tensor: TensorProto
    chunk: int
    offset: int
    size: int


def _places(model: Model, proto: onnx.ModelProto, chunk_bytes: int | None) -> Iterator[_Place]:
    """The place of each large tensor in the data files. One that is larger than a chunk has a chunk to itself."""
    chunk = 0
    end = 0
    for tensor in filter(is_stub, tensors_in(proto)):
        size = model.weights.blob(tensor).size
        if size < LARGE:
            continue
        alignment = _MAPPED_ALIGNMENT if size >= _MAPPED else _ALIGNMENT
        offset = end + -end % alignment
        if chunk_bytes and end and offset + size > chunk_bytes:
            chunk += 1
            offset = 0
        yield _Place(tensor, chunk, offset, size)
        end = offset + size


def _append(file: BinaryIO, location: str, place: _Place, blob: Blob) -> None:
    """Add a tensor's data to the data file, and make the tensor refer to it."""
    file.write(bytes(place.offset - file.tell()))
    place.tensor.data_location = TensorProto.EXTERNAL
    place.tensor.external_data.add(key="location", value=location)
    place.tensor.external_data.add(key="offset", value=str(place.offset))
    place.tensor.external_data.add(key="length", value=str(place.size))
    _write(file, blob)


def _write(file: BinaryIO, chunk: bytes | Blob) -> None:
    if isinstance(chunk, bytes):
        file.write(chunk)
        return
    for piece in chunk.pieces():
        file.write(piece)
