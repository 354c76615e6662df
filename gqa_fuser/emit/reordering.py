"""Nodes that move a cache's slots, each row in an order of its own."""

from __future__ import annotations

from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Argument, Builder


def stable_places(b: Builder, ones_bt: str, counter_t: str) -> str:
    """The place of each entry once a row's ones come first, and its zeros after them, both in their order."""
    seen_bt = b.op("CumSum", ones_bt, 1)
    count_b1 = b.along("ReduceSum", ones_bt, [1], keepdims=1)
    padded_bt = b.op("Add", count_b1, b.op("Sub", counter_t, seen_bt))
    return b.op("Where", b.op("Equal", ones_bt, 0), padded_bt, b.op("Sub", seen_bt, 1))


def stable_order(b: Builder, ones_bt: str, counter_t: str) -> str:
    """The inverse of `stable_places`: for each place, the entry that goes there."""
    entries_bt = b.op("Expand", counter_t, b.op("Shape", ones_bt))
    return b.op("ScatterElements", entries_bt, stable_places(b, ones_bt, counter_t), entries_bt, axis=1)


def counter(b: Builder, length: str) -> str:
    """0, 1, ... below a length of shape [1]."""
    return b.op("Range", 0, b.along("Squeeze", length, [0]), 1)


def slot_rows(inputs: StepInputs, slots_bt: str, heads: int, length: str) -> str:
    """As [batch, heads, slots]: the row of each of these slots, once a cache of that length is flattened to rows."""
    b = inputs.b
    heads_n = counter(b, inputs.size(inputs.signature.batch * heads))
    starts_bg1 = b.op("Reshape", b.op("Mul", heads_n, length), inputs.shape([inputs.signature.batch, heads, 1]))
    return b.op("Add", starts_bg1, b.along("Unsqueeze", slots_bt, [1]))


def flattened(b: Builder, cache_bgtd: Argument) -> str:
    """With a row for each slot of each head. A Gather of whole rows is a plain copy on every provider."""
    return b.op("Flatten", cache_bgtd, axis=3)


def constant_shape(before: Shape, after: Shape) -> list[int] | None:
    """Reshape's second input: 0 keeps an axis, and -1 is what is left."""
    sizes = []
    for axis, size in enumerate(after):
        if before[axis : axis + 1] == (size,):
            sizes.append(0)
        else:
            sizes.append(size if isinstance(size, int) and size else -1)
    return sizes if sizes.count(-1) < 2 else None
