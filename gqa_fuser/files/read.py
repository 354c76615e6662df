"""Load a model's structure, leaving its weights where they are."""

from __future__ import annotations

import math
import mmap
import os
import sys
import zlib
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto

from gqa_fuser.errors import InputError
from gqa_fuser.files import wire
from gqa_fuser.files.half_scales import with_plain_scales
from gqa_fuser.files.locate import find_model, reject_lfs_pointer, reject_other_formats
from gqa_fuser.files.record import has_record, read_record
from gqa_fuser.files.repeated_constants import drop_repeated_constants
from gqa_fuser.files.validate import check_limits, validate
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import (
    LARGE,
    Blob,
    Computed,
    FileRange,
    Weights,
    is_plain,
    is_stub,
    numpy_type,
    raw_size,
    tensors_in,
)

__all__ = ["Model", "Source", "data_locations", "is_fused", "load"]

Source = str | os.PathLike[str] | onnx.ModelProto


def load(source: Source) -> Model:
    if isinstance(source, onnx.ModelProto):
        model = _from_proto(source)
    else:
        try:
            model = _from_file(find_model(Path(source)))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or source}: {error.strerror}. Check the path.") from error
    if not model.proto.graph.output or not model.proto.opset_import:
        lacks = "operator sets" if model.proto.graph.output else "graph with outputs"
        raise InputError(
            f"{model.path or 'The model'} has no {lacks}: it is truncated, or not an ONNX model. "
            "Export or download it again."
        )
    drop_repeated_constants(model)
    validate(model)
    return read_record(with_plain_scales(model))


def data_locations(path: Path) -> set[str]:
    """The data files that a model names, without checking anything else. Empty if the file is not a model."""
    weights = Weights()
    try:
        proto = _parse(path, weights)
    except (DecodeError, InputError, ValueError):  # mmap raises ValueError for an empty file
        return set()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    external = [tensor for tensor in tensors_in(proto) if is_stub(tensor) and not weights.owns(tensor)]
    entries = [entry for tensor in external for entry in tensor.external_data if entry.key == "location"]
    return {entry.value for entry in entries if isinstance(entry.value, str)}


def stored_size(path: Path) -> int:
    """The bytes of a model file and its data files."""
    files = [path, *(path.parent / name for name in data_locations(path))]
    return sum(file.stat().st_size for file in files if file.is_file())


def is_fused(path: Path) -> bool | None:
    """Whether the file has gqa-fuser's record, without checking anything else. None if the file is not a model."""
    try:
        proto = _parse(path, Weights())
    except (DecodeError, InputError, ValueError, OSError):
        return None
    return has_record(proto) if proto.graph.output else None


def _from_proto(original: onnx.ModelProto) -> Model:
    check_limits(original)
    for tensor in tensors_in(original):
        if is_stub(tensor):
            raise InputError(
                f"The tensor '{tensor.name}' has external data that is not loaded. Give the model's path instead."
            )
    weights = Weights()
    stubbed = onnx.ModelProto(**_fields_except(original, "graph"))
    stubbed.graph.MergeFrom(onnx.GraphProto(**_fields_except(original.graph, "initializer")))
    for tensor in original.graph.initializer:
        blob = _borrowed(tensor)
        if blob.size < LARGE:
            stubbed.graph.initializer.append(tensor)
        else:
            stub = TensorProto(**_fields_except(tensor, "raw_data"))
            stubbed.graph.initializer.append(weights.attach(stub, blob))
    for tensor in tensors_in(stubbed):
        _check_size(tensor, weights)
    return Model(stubbed, weights)


def _fields_except(message: Message, name: str) -> dict[str, Any]:
    return {descriptor.name: value for descriptor, value in message.ListFields() if descriptor.name != name}


def _borrowed(tensor: TensorProto) -> Blob:
    """The data of a tensor that stays the caller's, who may edit it before the result is read."""
    data = tensor.raw_data
    size = len(data)
    checksum = zlib.crc32(data)

    def read() -> bytes:
        data: bytes = tensor.raw_data
        if len(data) != size or zlib.crc32(data) != checksum:
            raise InputError(f"The tensor '{tensor.name}' changed while it was in use. Read the result before editing.")
        return data

    return Computed(read, size)


def _from_file(path: Path) -> Model:
    reject_other_formats(path)
    weights = Weights()
    try:
        proto = _parse(path, weights)
    except DecodeError as error:
        raise InputError(
            f"{path} is truncated, corrupt or not an ONNX model ({error}). Export or download it again."
        ) from error
    check_limits(proto)
    files: dict[str, Path] = {}
    for tensor in tensors_in(proto):
        if is_stub(tensor) and not weights.owns(tensor):
            blob = _external_range(tensor, path, files)
            weights.attach(tensor, blob)
            if blob.size < LARGE:
                weights.fill(tensor)
        _check_size(tensor, weights)
    return Model(proto, weights, path, frozenset(files.values()))


def _parse(path: Path, weights: Weights) -> onnx.ModelProto:
    absolute = path.absolute()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
        status = os.fstat(file.fileno())

        def stub(tensor: wire.Field) -> list[wire.Chunk]:
            for raw in wire.fields(buffer, tensor.payload, tensor.end):
                if raw.number == wire.RAW_DATA and _is_large(raw):
                    without_data = buffer[tensor.payload : raw.start] + buffer[raw.end : tensor.end]
                    proto = TensorProto.FromString(without_data)
                    weights.attach(proto, FileRange.of(absolute, status, raw.payload, raw.end - raw.payload))
                    if sys.platform != "win32":  # Linux maps megabytes around each header that is read: give them back
                        buffer.madvise(mmap.MADV_DONTNEED)
                    return [proto.SerializeToString()]
            return [buffer[tensor.payload : tensor.end]]

        chunks = wire.replace_tensors(buffer, _is_large, stub)
    return onnx.load_model_from_string(b"".join(chunk for chunk in chunks if isinstance(chunk, bytes)))


def _is_large(field: wire.Field) -> bool:
    return field.end - field.payload >= LARGE


def _external_range(tensor: TensorProto, model_file: Path, files: dict[str, Path]) -> FileRange:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if location not in files:
        files[location] = _data_file(location, model_file)
    status = files[location].stat()
    available = status.st_size
    malformed = f"The external data entry of '{tensor.name}' is malformed. Export the model again."
    try:
        offset = int(entries.get("offset", 0))
        size = int(entries.get("length", 0)) or raw_size(tensor)
    except ValueError:
        raise InputError(malformed) from None
    if size is None:
        size = available - offset
    if offset < 0 or size < 0:
        raise InputError(malformed)
    if offset + size > available:
        raise InputError(
            f"The external data file {location} is too short: '{tensor.name}' ends at byte {offset + size:,} and the "
            f"file has {available:,}. Copy or download it again."
        )
    return FileRange.of(files[location], status, offset, size)


def _data_file(location: str, model_file: Path) -> Path:
    real = _resolve_in_folder(location, model_file)
    if real is None:
        raise InputError(
            f"The external data path '{location}' leaves the model's folder, which onnxruntime refuses too. "
            "Put the data file beside the model and refer to it by a relative name."
        )
    if not real.is_file():
        raise InputError(f"The external data file {location} is missing. Put it in {model_file.absolute().parent}.")
    reject_lfs_pointer(real)
    return real


def _resolve_in_folder(location: object, model_file: Path) -> Path | None:
    """A data file's real path, or None if it lies outside the model's folder and that of the model's link target.

    onnxruntime has the same rule.
    """
    if not isinstance(location, str):  # protobuf gives bytes for text that is not UTF-8
        return None
    if not location or "\0" in location or PureWindowsPath(location).anchor:
        return None
    real = Path(os.path.realpath(model_file.parent / location))
    homes = (model_file.parent.resolve(), model_file.resolve().parent)
    return real if any(real.is_relative_to(home) for home in homes) else None


def _check_size(tensor: TensorProto, weights: Weights) -> None:
    expected_bytes = raw_size(tensor)
    if expected_bytes is None:
        return
    if not _is_whole(tensor, weights, expected_bytes) or any(dim < 0 for dim in tensor.dims):
        raise InputError(
            f"The data of tensor '{tensor.name}' does not match its shape {list(tensor.dims)}. Export the model again."
        )


def _is_whole(tensor: TensorProto, weights: Weights, expected_bytes: int) -> bool:
    """Whether a tensor holds as much data as its shape calls for, in whichever field it keeps it."""
    if is_stub(tensor):
        return weights.blob(tensor).size == expected_bytes
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == expected_bytes
    entries = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    if not is_plain(tensor.data_type):  # narrow types have a byte in each entry
        return entries == expected_bytes
    is_complex = numpy_type(tensor.data_type).kind == "c"
    entries_per_element = 2 if is_complex else 1
    return entries == math.prod(tensor.dims) * entries_per_element
