"""Nodes that turn a `Selection` into [batch, tokens, channels], and back."""

from __future__ import annotations

from collections.abc import Sequence

from gqa_fuser.block import Layout, Selection
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Tensor
from gqa_fuser.lower.inputs import Inputs
from gqa_fuser.probe.size import Size


def is_range(columns: Sequence[int]) -> bool:
    return list(columns) == list(range(columns[0], columns[0] + len(columns)))


def take(b: Builder, x_bsc: str, columns: Sequence[int], width: int) -> str:
    if not is_range(columns):
        return b.op("Gather", x_bsc, list(columns), axis=2)
    return x_bsc if len(columns) == width else b.slice(x_bsc, columns[0], columns[0] + len(columns))


def converted(inputs: Inputs, name: str, source: int, target: int) -> str:
    return name if source == target else inputs.b.op("Cast", name, to=target)


def as_tokens(inputs: Inputs, tensor: Tensor, layout: Layout, name: str = "") -> str:
    """The whole tensor (or `name`, which is shaped like it). The number of tokens is left to the tensor."""
    b, name = inputs.b, name or tensor.name
    batch = inputs.roles.batch if layout.batched else 1
    dims = inputs.facts[tensor].shape or ()
    if layout.is_flat:
        if len(dims) == 3 and dims[::2] == (batch, layout.width):
            return name
        leading = len(dims) > 2 and dims[:2] == (batch, inputs.roles.new)
        return b.op("Reshape", name, [0, 0, layout.width] if leading else inputs.shape([batch, -1, layout.width]))
    if (layout.outer, layout.batch_first) == (1, True):
        if len(dims) != 4 or (dims[0], dims[1], dims[3]) != (batch, layout.middle, layout.inner):
            name = b.op("Reshape", name, inputs.shape([batch, layout.middle, -1, layout.inner]))
        name = b.op("Transpose", name, perm=[0, 2, 1, 3])
    else:
        first, second = (batch, -1) if layout.batch_first else (-1, batch)
        name = b.op("Reshape", name, inputs.shape([layout.outer, first, layout.middle, second, layout.inner]))
        name = b.op("Transpose", name, perm=layout.permutation)
    return b.op("Reshape", name, [0, 0, layout.width])


def selected(inputs: Inputs, selection: Selection, dtype: int, name: str = "") -> str:
    whole = as_tokens(inputs, selection.tensor, selection.layout, name)
    part = take(inputs.b, whole, selection.columns, selection.layout.width)
    return converted(inputs, part, inputs.facts[selection.tensor].dtype, dtype)


def from_tokens(inputs: Inputs, x_bsc: str, layout: Layout, dims: Sequence[Size]) -> str:
    """The inverse of `as_tokens`, to a tensor of shape `dims`."""
    if not layout.is_flat:
        five = inputs.b.op("Reshape", x_bsc, [0, 0, layout.outer, layout.middle, layout.inner])
        x_bsc = inputs.b.op("Transpose", five, perm=[layout.permutation.index(axis) for axis in range(5)])
    return inputs.b.op("Reshape", x_bsc, inputs.shape(dims))
