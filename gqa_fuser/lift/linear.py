"""Running the part of a graph from a source to a query, a new key or a new value, which is linear in the source."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.lift.context import Context
from gqa_fuser.probe.audited import UNIFORM

_SCALE_TOLERANCE = 1e-6  # relative: a few roundings in float32


@dataclass(frozen=True)
class LinearOutput:
    """A query, a new key or a new value, as attention reads it."""

    tensor: Tensor
    indices_bhsd: Sequence[Array]  # for each of the context's steps, flat indices in `tensor`
    dtype: int  # of the attention; no node on the way may round to less


class LinearProbe:
    def __init__(
        self, context: Context, source: Tensor, target: LinearOutput, coefficients: Sequence[Tensor] = ()
    ) -> None:
        self.context = context
        self.source = source
        self._probe = context.probe(UNIFORM, [target.tensor], [source, *coefficients])
        self.cut = self._probe.cut
        self._target = target

    def key(self) -> Hashable:
        """Equal for probes that give equal results, as those of layers that are built alike do."""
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
