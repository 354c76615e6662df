"""What a model says of its own inputs."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from gqa_fuser.graph.index import Index, Tensor

Dim = int | str | None  # None is left open

_LONGEST_NUMBER = 18  # digits that fit int64


@dataclass(frozen=True)
class Declaration:
    dtype: int
    shape: tuple[Dim, ...] | None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.shape or ()


def declarations(index: Index) -> dict[Tensor, Declaration]:
    """The declared type and shape of each input that a caller has to feed, in the graph's order."""
    values = {value.name: value for value in index.main.proto.input}
    return {tensor: declaration(values[tensor.name]) for tensor in index.main.inputs}


def declaration(value: onnx.ValueInfoProto) -> Declaration:
    return Declaration(value.type.tensor_type.elem_type, declared_shape(value))


def declared_shape(value: onnx.ValueInfoProto) -> tuple[Dim, ...] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(map(_dim, value.type.tensor_type.shape.dim))


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    text = dim.dim_param
    if text.isascii() and text.isdigit() and len(text) <= _LONGEST_NUMBER:
        return int(text)
    return text or None
