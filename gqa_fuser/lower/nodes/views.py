"""Nodes that turn a `Selection` into [batch, tokens, channels], and back."""

from __future__ import annotations

from collections.abc import Sequence

from gqa_fuser.analysis.size import Size
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Tensor
from gqa_fuser.ir.block import Arrangement, Selection


def is_range(columns: Sequence[int]) -> bool:
    return list(columns) == list(range(columns[0], columns[0] + len(columns)))


def take(b: Builder, x_bsc: str, columns: Sequence[int], width: int) -> str:
    if not is_range(columns):
        return b.op("Gather", x_bsc, list(columns), axis=2)
    return x_bsc if len(columns) == width else b.slice(x_bsc, columns[0], columns[0] + len(columns))


def converted(b: Builder, name: str, source: int, target: int) -> str:
    return name if source == target else b.cast(name, target)


def as_tokens(inputs: StepInputs, tensor: Tensor, arrangement: Arrangement, name: str = "") -> str:
    """The whole tensor, or `name` if that is shaped like it, as [batch, tokens, channels]."""
    name = name or tensor.name
    batch = inputs.signature.batch if arrangement.batched else 1
    dims = inputs.facts[tensor].shape or ()
    if arrangement.is_flat:
        return _flattened(inputs, name, dims, batch, arrangement.width)
    if arrangement.outer == 1 and arrangement.batch_first:
        if len(dims) != 4 or (dims[0], dims[1], dims[3]) != (batch, arrangement.middle, arrangement.inner):
            name = inputs.b.op("Reshape", name, inputs.shape([batch, arrangement.middle, -1, arrangement.inner]))
        name = inputs.b.op("Transpose", name, perm=[0, 2, 1, 3])
    else:
        name = inputs.b.op("Reshape", name, inputs.shape(arrangement.five_axes(batch)))
        name = inputs.b.op("Transpose", name, perm=arrangement.permutation)
    return inputs.b.op("Reshape", name, [0, 0, arrangement.width])


def _flattened(inputs: StepInputs, name: str, dims: Shape, batch: Size, width: int) -> str:
    if len(dims) == 3 and dims[::2] == (batch, width):
        return name
    if len(dims) > 2 and dims[:2] == (batch, inputs.signature.new):
        return inputs.b.op("Reshape", name, [0, 0, width])
    return inputs.b.op("Reshape", name, inputs.shape([batch, -1, width]))


def selected(inputs: StepInputs, selection: Selection, dtype: int, name: str = "") -> str:
    whole = as_tokens(inputs, selection.tensor, selection.arrangement, name)
    part = take(inputs.b, whole, selection.columns, selection.arrangement.width)
    return converted(inputs.b, part, inputs.facts[selection.tensor].dtype, dtype)


def from_tokens(inputs: StepInputs, x_bsc: str, arrangement: Arrangement, dims: Sequence[Size]) -> str:
    """The inverse of `as_tokens`, to a tensor of shape `dims`."""
    if not arrangement.is_flat:
        five = inputs.b.op("Reshape", x_bsc, [0, 0, arrangement.outer, arrangement.middle, arrangement.inner])
        x_bsc = inputs.b.op("Transpose", five, perm=arrangement.inverse_permutation)
    return inputs.b.op("Reshape", x_bsc, inputs.shape(dims))
