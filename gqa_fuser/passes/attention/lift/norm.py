"""RMS norm of each head: x / sqrt(mean(x * x) + epsilon) * weight."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import Arrangement, Norm, Projection, Selection
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.probe.audit import require_no_length, require_uniform

# None of these has a threshold, so a match on data of several magnitudes holds for all data.
_SMOOTH = RESHAPES | {"Transpose", "Pow", "Mul", "Div", "Add", "Sqrt", "Reciprocal", "ReduceMean"}
_SMOOTH |= {"RMSNormalization", "SimplifiedLayerNormalization"}
_TINY = 1e-3


def read_norm(context: Context, operand: Selection, projection: Projection, head_size: int) -> Norm | None:
    """The norm between a projection and an operand, if that is all there is between them."""
    points = context.cut_points(
        operand.tensor, lambda node: node.op in _SMOOTH and projection.output not in node.outputs
    )
    if points[-1] is operand.tensor or not operand.is_whole:
        return None
    try:
        return _identify(context, points[-1], operand, head_size)
    except Refuse:
        return None


def _identify(context: Context, source: Tensor, operand: Selection, head_size: int) -> Norm:
    cut, step = context.evaluator.cut(context.scope, [operand.tensor], [source]), context.steps[0]
    require_uniform(cut)
    require_no_length(cut)
    width, dims = operand.arrangement.width, context.facts[source].dims
    others = [t for t in cut.fed if t is not source and t.constant is None and not cut.info(t).is_known]
    if others or dims != (context.signature.batch, context.signature.new, width):
        raise Refuse(Code.LAYOUT, "it is not a function of each token's channels")
    shape = (step.batch, step.new, width // head_size, head_size)

    def run(x_bshd: Array) -> Array:
        (result,) = context.evaluator.run(cut, step, {source: x_bshd.reshape(step.shape(dims))})
        return operand.arrangement.tokens(result, step.batch).reshape(shape).astype(np.float64)

    weight = run(np.full(shape, 1e3))[0, 0, 0]
    largest = np.abs(weight).argmax()
    with np.errstate(all="ignore"):
        epsilon = _TINY**2 * ((weight[largest] / run(np.full(shape, _TINY))[0, 0, 0, largest]) ** 2 - 1)
        for magnitude in (1e-4, 1e-2, 1, 100):
            x = np.random.default_rng(0).normal(0, magnitude, shape)
            expected = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight
            if not epsilon > 0 or not np.allclose(run(x), expected, rtol=1e-4, atol=0):
                raise Refuse(Code.LAYOUT, "it is not an RMS norm")
    before = Selection(source, Arrangement(1, 1, width), operand.columns)
    return Norm(before, tuple(weight.tolist()), float(f"{epsilon:.4e}"))
