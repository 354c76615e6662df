"""Tensor data that is read only when needed.

In a loaded model every large tensor is a stub: a TensorProto with its name, type and shape, whose external data
entry indexes a `Weights` store.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from gqa_fuser.errors import InputError, OutputError

Array = NDArray[Any]

STUB_KEY = "gqa-fuser/weight"
LARGE = 1024  # bytes from which a tensor becomes a stub
_PIECE = 1 << 22  # bytes that are copied at a time, so that no weight need be in memory whole

# Looking a name up in a protobuf class is slow, and these are needed for each node.
_GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_NUMBER_TYPES = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT)
_TENSOR = AttributeProto.TENSOR
_EXTERNAL = TensorProto.EXTERNAL
_PLAIN = frozenset(range(TensorProto.FLOAT, TensorProto.BFLOAT16 + 1)) - {TensorProto.STRING}
# The bits in an element of each later type. They are read off the names, since each onnx release adds types.
_NARROW_BITS = {
    dtype: int(match[1])
    for name, dtype in TensorProto.DataType.items()
    if (match := re.fullmatch(r"(?:U?INT|FLOAT)([248])(E.*)?", name))
}


@dataclass(frozen=True)
class FileRange:
    """Part of a file as it was when this was made. Reading raises if the file has changed since."""

    path: Path
    offset: int
    size: int
    version: tuple[int, int]

    @staticmethod
    def of(path: Path, status: os.stat_result, offset: int, size: int) -> FileRange:
        return FileRange(path, offset, size, _version(status))

    def pieces(self, limit: int = _PIECE) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                for done in range(0, self.size, limit):
                    wanted = min(limit, self.size - done)
                    piece = file.read(wanted)
                    if len(piece) < wanted or _version(os.fstat(file.fileno())) != self.version:
                        raise InputError(f"{self.path} changed while it was in use. Run the command again.")
                    yield piece
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Check the file, and try again.") from error

    def read(self) -> bytes:
        return b"".join(self.pieces(max(self.size, 1)))


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Computed:
    read: Callable[[], bytes | memoryview]
    size: int

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield self.read()


class Spooled:
    """Data that is too large to keep in memory, in a temporary file that goes when this does."""

    def __init__(self, pieces: Iterable[bytes] = ()) -> None:
        with _writing():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self.size = 0
        for piece in pieces:
            self.append(piece)

    def append(self, piece: bytes) -> Computed:
        """Add data, and return the part that holds it."""
        start = self.size
        with _writing():
            self._file.seek(start)
            self.size += self._file.write(piece)
            self._file.flush()
        end = self.size
        return Computed(lambda: self.read()[start:end], end - start)

    def pieces(self) -> Iterator[bytes]:
        for done in range(0, self.size, _PIECE):
            self._file.seek(done)
            yield self._file.read(_PIECE)

    def read(self) -> memoryview:
        """Map the data into memory, so that only the parts that are used take any."""
        return memoryview(mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ))


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with more room."
        ) from error


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing tries to write again
        file.close()


Blob = FileRange | Computed | Spooled


@functools.cache
def numpy_type(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


def is_stub(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == _EXTERNAL)


def is_plain(dtype: int) -> bool:
    """Whether one element of this type is one numpy element on disk too. Sub-byte types are not."""
    return dtype in _PLAIN


def raw_size(tensor: TensorProto) -> int | None:
    """The bytes that its type and shape call for. None for strings and unknown types."""
    count = math.prod(tensor.dims)
    dtype = tensor.data_type
    if is_plain(dtype):
        return count * numpy_type(dtype).itemsize
    if dtype in _NARROW_BITS:
        bits = count * _NARROW_BITS[dtype]
        return (bits + 7) // 8
    return None


class Weights:
    """The data behind a model's stubs."""

    def __init__(self) -> None:
        self._blobs: dict[str, Blob] = {}

    def attach(self, tensor: TensorProto, blob: Blob) -> TensorProto:
        """Make `tensor` a stub for `blob`."""
        key = str(len(self._blobs))
        self._blobs[key] = blob
        tensor.ClearField("raw_data")
        del tensor.external_data[:]
        tensor.external_data.add(key=STUB_KEY, value=key)
        tensor.data_location = TensorProto.EXTERNAL
        return tensor

    def owns(self, tensor: TensorProto) -> bool:
        entries = tensor.external_data
        return len(entries) == 1 and entries[0].key == STUB_KEY and entries[0].value in self._blobs

    def blob(self, stub: TensorProto) -> Blob:
        return self._blobs[stub.external_data[0].value]

    def detach(self, stub: TensorProto) -> Blob:
        """Turn a stub into a tensor without data, and return what it stood for."""
        blob = self.blob(stub)
        stub.ClearField("external_data")
        stub.ClearField("data_location")
        return blob

    def fill(self, tensor: TensorProto) -> None:
        """Put a stub's data back into it."""
        if is_stub(tensor):
            tensor.raw_data = bytes(self.detach(tensor).read())

    def array(self, tensor: TensorProto) -> Array:
        if not is_stub(tensor):
            return numpy_helper.to_array(tensor)
        if is_plain(tensor.data_type):
            data = self.blob(tensor).read()
            return np.frombuffer(data, numpy_type(tensor.data_type)).reshape(tensor.dims)
        whole = TensorProto()
        whole.CopyFrom(tensor)
        self.fill(whole)
        return numpy_helper.to_array(whole)

    def convert(
        self, tensor: TensorProto, dtype: int, change: Callable[[Array], Array] = lambda values: values
    ) -> None:
        """Give a tensor another type, in place. A stub's values are converted when they are read."""
        old = copy.deepcopy(tensor)

        def converted() -> Array:
            return change(self.array(old)).astype(numpy_type(dtype))

        new = self.deferred(dtype, old.dims, converted) if is_stub(old) else numpy_helper.from_array(converted())
        new.name = old.name
        tensor.CopyFrom(new)

    def deferred(self, dtype: int, shape: Sequence[int], compute: Callable[[], Array]) -> TensorProto:
        """A stub whose values are computed each time that they are read."""
        size = math.prod(shape) * numpy_type(dtype).itemsize

        def read() -> memoryview:
            values = np.ascontiguousarray(compute(), numpy_type(dtype))
            return values.reshape(-1).view(np.uint8).data

        return self.attach(TensorProto(data_type=dtype, dims=shape), Computed(read, size))


def graphs_in(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Every subgraph of these nodes, at any depth."""
    for node in nodes:
        for attribute in node.attribute[:]:
            if attribute.type in _GRAPH_TYPES:
                for graph in attribute.graphs or [attribute.g]:
                    yield graph
                    yield from graphs_in(graph.node)


def tensors_in(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor of the model: initializers and attributes, dense and sparse, in subgraphs and functions too."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        yield from _attribute_tensors(attribute for node in function.node for attribute in node.attribute)
    for training in model.training_info:
        yield from _graph_tensors(training.initialization)
        yield from _graph_tensors(training.algorithm)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(attribute for node in graph.node for attribute in node.attribute[:])


def _attribute_tensors(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        kind = attribute.type
        if kind in _NUMBER_TYPES:
            continue
        if kind == _TENSOR and attribute.HasField("t"):
            yield attribute.t
        elif kind == AttributeProto.TENSORS:
            yield from attribute.tensors
        elif kind in (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS):
            for sparse in attribute.sparse_tensors or [attribute.sparse_tensor]:
                yield from (sparse.values, sparse.indices)
        elif kind in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            for graph in attribute.graphs or [attribute.g]:
                yield from _graph_tensors(graph)
