"""From where each element came from to a `Selection`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import Arrangement, Selection
from gqa_fuser.passes.attention.lift.context import Context

_EXACT_INTEGERS = 2**21  # in float32, with room for the rounding of a few multiplications


def tokens_of(array_bhsd: Array) -> Array:
    """[batch, heads, tokens, size] as [batch, tokens, channels]."""
    batch, heads, tokens, size = array_bhsd.shape
    return array_bhsd.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def as_indices(array: Array, scale: float = 1.0) -> Array:
    """Flat indices that went through a subgraph as floats."""
    values = np.asarray(array, np.float64) / scale
    if not np.isfinite(values).all() or np.abs(values).max(initial=0) > _EXACT_INTEGERS * 8 ** (scale == 1):
        raise Refuse(Code.LAYOUT, "its tensors are too large to trace")
    return np.asarray(np.rint(values), np.int64)


def select(context: Context, tensor: Tensor, indices: Sequence[Array]) -> Selection:
    """`indices` holds, for each of the context's steps, the flat index in `tensor` of each [batch, token, channel]."""
    sizes = [int(np.prod(step.shape(context.dims(tensor)))) for step in context.steps]
    found = {_solve(index_bsc, size) for index_bsc, size in zip(indices, sizes, strict=True)}
    if len(found) > 1:
        raise Refuse(Code.LAYOUT, f"the layout of '{tensor.name}' changes with the sizes")
    return Selection(tensor, *found.pop())


def _solve(index_bsc: Array, size: int) -> tuple[Arrangement, tuple[int, ...]]:
    batch, tokens, _ = index_bsc.shape
    origin = int(index_bsc[0, 0, 0])
    by_row = int(index_bsc[1, 0, 0]) - origin if batch > 1 else 0
    by_token = int(index_bsc[0, 1, 0]) - origin if tokens > 1 else by_row or size
    batched = batch == 1 or by_row != 0
    rows = batch if batched else 1
    by_row = by_row or size
    batch_first = by_row >= by_token
    (inner, repeats), (block, blocks) = sorted([(by_token, tokens), (by_row, rows)], key=lambda axis: axis[0])
    if by_token == by_row:
        repeats, blocks = tokens, rows
    if inner > 0:
        arrangement = Arrangement(size // (block * blocks), block // (inner * repeats), inner, batch_first, batched)
        if arrangement.width * rows * tokens == size:
            everything = arrangement.tokens(np.arange(size), batch)
            columns = np.searchsorted(everything[0, 0], index_bsc[0, 0]).clip(max=arrangement.width - 1)
            if (everything[:, :, columns] == index_bsc).all():
                return arrangement, tuple(columns.tolist())
    raise Refuse(Code.LAYOUT, "tokens or rows of the batch are mixed or reordered")
