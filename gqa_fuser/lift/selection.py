"""Work out which channels of a tensor attention reads, by sending element numbers through the graph.

Each element of a source tensor is set to its own flat index. Where the numbers arrive shows the memory order, and so
gives a `Selection`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Arrangement, Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.probe.audited import UNIFORM

_MAX_INDEX = 2**24  # float32 holds every integer up to here
_MAX_SCALED_INDEX = 2**21  # leaves room for the rounding of a few multiplications

_MIXED = "tokens or rows of the batch are mixed or reordered"

_SCALE_TOLERANCE = 1e-6  # relative: a few roundings in float32


@dataclass(frozen=True)
class _Axis:
    length: int
    stride: int  # in elements

    @property
    def span(self) -> int:
        return self.length * self.stride


def tokens_of(array_bhsd: Array) -> Array:
    """Rearrange [batch, heads, tokens, size] to [batch, tokens, channels]."""
    batch, heads, tokens, size = array_bhsd.shape
    return array_bhsd.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def as_indices(array: Array, scale: float = 1.0) -> Array:
    """Recover the flat indices that went through a subgraph as floats, and were multiplied by `scale` on the way."""
    values = np.asarray(array, np.float64) / scale
    limit = _MAX_INDEX if scale == 1 else _MAX_SCALED_INDEX
    if not np.isfinite(values).all() or np.abs(values).max(initial=0) > limit:
        raise Refuse(Code.PROBE_FAILED, "its tensors are too large to trace")
    return np.asarray(np.rint(values), np.int64)


def select(context: Context, tensor: Tensor, indices_bsc: Sequence[Array]) -> Selection:
    """The selection that picks the same elements of `tensor` as these indices do.

    `indices_bsc` holds, for each of the context's steps, the flat index in `tensor` of each selected element.
    """
    found = set()
    for step, index_bsc in zip(context.steps, indices_bsc, strict=True):
        size = math.prod(step.shape(context.dims(tensor)))
        arrangement = _arrangement(index_bsc, size)
        columns = _columns(index_bsc, size, arrangement)
        found.add(Selection(tensor, arrangement, columns))
    if len(found) > 1:
        raise Refuse(Code.LAYOUT, f"the layout of '{tensor.name}' changes with the sizes")
    return found.pop()


def _arrangement(index_bsc: Array, size: int) -> Arrangement:
    """Infer the memory order of a tensor of `size` elements from the strides to the next row and the next token."""
    batch, tokens, _ = index_bsc.shape
    origin = int(index_bsc[0, 0, 0])
    row_stride = int(index_bsc[1, 0, 0]) - origin if batch > 1 else 0
    batched = batch == 1 or row_stride != 0

    # An axis of length 1 has no stride to measure, so it is placed as far out as it can be.
    row_axis = _Axis(batch, row_stride) if row_stride else _Axis(1, size)
    token_stride = int(index_bsc[0, 1, 0]) - origin if tokens > 1 else row_axis.stride
    token_axis = _Axis(tokens, token_stride)

    batch_first = row_axis.stride >= token_axis.stride
    slow = row_axis if batch_first else token_axis
    fast = token_axis if batch_first else row_axis
    if fast.stride <= 0:
        raise Refuse(Code.LAYOUT, _MIXED)
    arrangement = Arrangement(
        outer=size // slow.span,
        middle=slow.stride // fast.span,
        inner=fast.stride,
        batch_first=batch_first,
        batched=batched,
    )
    if arrangement.width * row_axis.length * tokens != size:
        raise Refuse(Code.LAYOUT, _MIXED)
    return arrangement


def _columns(index_bsc: Array, size: int, arrangement: Arrangement) -> tuple[int, ...]:
    """The channels that the first token selects. Every other token must select the same."""
    everything_bsc = arrangement.tokens(np.arange(size), len(index_bsc))
    columns = np.searchsorted(everything_bsc[0, 0], index_bsc[0, 0]).clip(max=arrangement.width - 1)
    if not (everything_bsc[:, :, columns] == index_bsc).all():
        raise Refuse(Code.LAYOUT, _MIXED)
    return tuple(columns.tolist())


@dataclass(frozen=True)
class LinearOutput:
    """A query, a new key or a new value, as attention reads it."""

    tensor: Tensor
    indices_bhsd: Sequence[Array]  # for each of the context's steps, flat indices in `tensor`
    dtype: int  # the type of the attention; no node on the way may round to a narrower one


class LinearProbe:
    """Runs the nodes from a source tensor to a query, a new key or a new value, which are linear in the source."""

    def __init__(
        self, context: Context, source: Tensor, target: LinearOutput, coefficients: Sequence[Tensor] = ()
    ) -> None:
        self.context = context
        self.source = source
        self._probe = context.probe(UNIFORM, [target.tensor], [source, *coefficients])
        self.cut = self._probe.cut
        self._target = target

    def key(self) -> Hashable:
        """A memo key that is equal for probes with equal results, such as those of layers that are built alike."""
        inputs = tuple(self.cut.info(tensor) if tensor.constant is None else tensor for tensor in self.cut.fed)
        indices = tuple(index.tobytes() for index in self._target.indices_bhsd)
        return self.cut.key, inputs, indices

    def run(self, step_number: int, values: Mapping[Tensor, Array | float]) -> Array:
        """The target as [batch, heads, new, size], at one of the context's steps. A number fills its tensor."""
        context = self.context
        step = context.steps[step_number]
        given = {}
        for tensor, value in values.items():
            shape = step.shape(context.dims(tensor))
            given[tensor] = np.broadcast_to(np.asarray(value, np.float32), shape)
        (result,) = self._probe.run(step, given)
        index_bhsd = self._target.indices_bhsd[step_number]
        return np.asarray(result.reshape(-1)[index_bhsd], np.float64)


def common_scale(from_ones: Array) -> float:
    """The one factor by which every element was multiplied."""
    scale = float(from_ones.flat[0])
    usable = scale != 0 and np.isfinite(scale)
    if not usable or not np.allclose(from_ones, scale, rtol=_SCALE_TOLERANCE, atol=0):
        raise Refuse(Code.NO_MATCH, "its elements are scaled differently")
    return scale
