"""Write nodes that reorder a cache's slots or a batch's tokens, each row in an order of its own."""

from __future__ import annotations

from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Argument, Builder


def stable_places(b: Builder, ones_bt: str, counter_t: str) -> str:
    """Where each entry goes in a stable sort that puts a row's ones first and its zeros after them."""
    seen_bt = b.op("CumSum", ones_bt, 1)
    count_b1 = b.along("ReduceSum", ones_bt, [1], keepdims=1)
    padded_bt = b.op("Add", count_b1, b.op("Sub", counter_t, seen_bt))
    return b.op("Where", b.op("Equal", ones_bt, 0), padded_bt, b.op("Sub", seen_bt, 1))


def stable_order(b: Builder, ones_bt: str, counter_t: str) -> str:
    """The inverse of `stable_places`: for each place, the entry that goes there."""
    entries_bt = b.op("Expand", counter_t, b.op("Shape", ones_bt))
    return b.op("ScatterElements", entries_bt, stable_places(b, ones_bt, counter_t), entries_bt, axis=1)


def counter(b: Builder, length: str) -> str:
    """The range 0, 1, ... up to a length that is given as a tensor of shape [1]."""
    return b.op("Range", 0, b.along("Squeeze", length, [0]), 1)


def slot_rows(inputs: StepInputs, slots_bt: str, heads: int, length: str) -> str:
    """The row index of each of these slots in a `flattened` cache of that length, as [batch, heads, slots]."""
    b = inputs.b
    heads_n = counter(b, inputs.size(inputs.signature.batch * heads))
    starts_bg1 = b.op("Reshape", b.op("Mul", heads_n, length), inputs.shape([inputs.signature.batch, heads, 1]))
    return b.op("Add", starts_bg1, b.along("Unsqueeze", slots_bt, [1]))


def flattened(b: Builder, cache_bgtd: Argument) -> str:
    """The cache as a matrix with a row for each slot of each head. Gathering whole rows is a plain copy everywhere."""
    return b.op("Flatten", cache_bgtd, axis=3)


def constant_shape(before: Shape, after: Shape) -> list[int] | None:
    """A constant target for Reshape from `before` to `after`, using 0 and -1. None if it would need two -1s."""
    sizes = []
    for axis, size in enumerate(after):
        if before[axis : axis + 1] == (size,):
            sizes.append(0)
        else:
            sizes.append(size if isinstance(size, int) and size else -1)
    return sizes if sizes.count(-1) < 2 else None
