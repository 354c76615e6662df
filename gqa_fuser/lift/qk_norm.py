"""Recognise a Q/K norm, which is an RMS norm of each head: x / sqrt(mean(x * x) + epsilon) * weight."""

from __future__ import annotations

import logging

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES, SKIP_RMS_NORM
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Arrangement, HeadNorm, Projection, Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.probe.audited import PER_TOKEN

_logger = logging.getLogger(__name__)

# None of these has a threshold, so a match on data of several magnitudes holds for all data.
_SMOOTH = RESHAPES | {"Transpose", "Pow", "Mul", "Div", "Add", "Sqrt", "Reciprocal", "ReduceMean"}
_SMOOTH |= {"RMSNormalization", "SimplifiedLayerNormalization", SKIP_RMS_NORM, "Sub"}

_HUGE = 1e3  # epsilon vanishes beside its square, so the norm of it is the weight
_TINY = 1e-3  # its square is about as large as the usual epsilons, so the norm of it shows epsilon
_MAGNITUDES = (1e-4, 1e-2, 1, 100)  # from data that epsilon dominates to data that dominates epsilon
_TOLERANCE = 1e-4  # relative: epsilon is measured in float32, from a difference
_EPSILON_DIGITS = 5  # the significant digits that the measurement gets right


def read_norm(context: Context, operand: Selection, projection: Projection, head_size: int) -> HeadNorm:
    """Recognise operand = rms_norm(projection), with nothing else between them."""

    def passable(node: Node) -> bool:
        return node.op in _SMOOTH and projection.output not in node.outputs

    source = context.cut_points(operand.tensor, passable)[-1]
    if source is operand.tensor:
        raise Refuse(Code.NO_MATCH, f"no arithmetic of a norm leads to '{source.name}'")
    if not operand.is_whole:
        raise Refuse(Code.NO_MATCH, f"attention reads only some channels of '{operand.tensor.name}'")
    probe = _NormProbe(context, source, operand, head_size)
    probe.require_function_of_token()
    weight_d = probe.run_on_constant(_HUGE)
    with np.errstate(all="ignore"):
        epsilon = _measure_epsilon(probe, weight_d)
        _require_rms_norm(probe, weight_d, epsilon)
    epsilon = float(f"{epsilon:.{_EPSILON_DIGITS}g}")
    _logger.debug("norm: of each head of '%s', epsilon %g", source.name, epsilon)
    before = Selection(source, Arrangement(1, 1, operand.arrangement.width), operand.columns)
    return HeadNorm(before, tuple(weight_d.tolist()), epsilon)


class _NormProbe:
    def __init__(self, context: Context, source: Tensor, operand: Selection, head_size: int) -> None:
        self._context = context
        self._source = source
        self._arrangement = operand.arrangement
        self._probe = context.probe(PER_TOKEN, [operand.tensor], [source])
        self._step = context.steps[0]
        self._source_dims = (context.signature.batch, context.signature.new, operand.arrangement.width)
        self.shape_bshd = (self._step.batch, self._step.new, operand.arrangement.width // head_size, head_size)

    def require_function_of_token(self) -> None:
        if self._context.facts[self._source].dims != self._source_dims:
            raise Refuse(Code.NO_MATCH, f"'{self._source.name}' is not [batch, tokens, channels]")

    def run(self, x_bshd: Array) -> Array:
        step = self._step
        x_bsc = x_bshd.reshape(step.shape(self._source_dims))
        (result,) = self._probe.run(step, {self._source: x_bsc})
        result_bsc = self._arrangement.tokens(result, step.batch)
        return result_bsc.reshape(self.shape_bshd).astype(np.float64)

    def run_on_constant(self, value: float) -> Array:
        """The first head of the result, when every element is `value`."""
        return np.asarray(self.run(np.full(self.shape_bshd, value))[0, 0, 0])


def _measure_epsilon(probe: _NormProbe, weight_d: Array) -> float:
    """Solves y = x / sqrt(x * x + epsilon) * weight, in the channel with the largest weight."""
    channel = np.abs(weight_d).argmax()
    normed_d = probe.run_on_constant(_TINY)
    ratio = weight_d[channel] / normed_d[channel]
    return float(_TINY**2 * (ratio**2 - 1))


def _require_rms_norm(probe: _NormProbe, weight_d: Array, epsilon: float) -> None:
    if not epsilon > 0:
        raise Refuse(Code.NO_MATCH, f"it is not an RMS norm: its epsilon would be {epsilon:g}")
    for magnitude in _MAGNITUDES:
        x_bshd = np.random.default_rng(0).normal(0, magnitude, probe.shape_bshd)
        mean_square_bsh1 = (x_bshd * x_bshd).mean(axis=-1, keepdims=True)
        expected_bshd = x_bshd / np.sqrt(mean_square_bsh1 + epsilon) * weight_d
        if not np.allclose(probe.run(x_bshd), expected_bshd, rtol=_TOLERANCE, atol=0):
            raise Refuse(Code.NO_MATCH, f"it differs from an RMS norm on data of magnitude {magnitude:g}")
