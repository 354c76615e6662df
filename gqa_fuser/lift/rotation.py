"""Recognise RoPE's arithmetic, however it is spelled: target = scale * rotation(select(source)).

The target is linear in the source, in the cosines and in the sines. So a few runs on ones and on element numbers give
its matrix, and a run on random data confirms it. A *coefficient* is a factor that differs from token to token, and so
may be the cosines or the sines.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.selection import LinearProbe, as_indices, common_scale, select, tokens_of
from gqa_fuser.probe.audited import leaves_of

_RANDOM_RANGE = (1, 2)  # away from 0, so that every term of the formula shows
_TOLERANCE = 1e-4  # absolute: far above float32's rounding of such values, and far below any of their products


@dataclass(frozen=True)
class Rotation:
    """out[d] = x[d] * cos[d] + signs[d] * x[partner of d] * sin[d], for d < dims.

    It is not yet proven that `cos` and `sin` come from one angle for each pair. `rotary.py` does that.
    """

    dims: int
    interleaved: bool
    cos: Selection
    sin: Selection
    signs: tuple[int, ...]


@dataclass(frozen=True)
class Rotated:
    """An operand, read as scale * rotation(selection)."""

    selection: Selection
    scale: float
    rotation: Rotation


@dataclass(frozen=True)
class _Origins:
    """At one step, the flat index of the element, the cosine and the sine that each element of the target takes."""

    source_bhsd: Array
    cos_b1sd: Array  # of the first head, and of the rotated channels only
    sin_b1sd: Array


def partners(dims: int, interleaved: bool) -> Array:
    """The channel that each channel is paired with: its neighbour, or the same one of the other half."""
    channels = np.arange(dims)
    if interleaved:
        return np.asarray(channels ^ 1)
    return np.asarray((channels + dims // 2) % dims)


def solve_rotation(probe: LinearProbe, cosines: Sequence[Tensor], sines: Sequence[Tensor]) -> Rotated:
    """Solve for the rotation that the probe computes. The tensors within `cosines`, and within `sines`, are equal."""
    cos_names = tuple(probe.cut.names[tensor] for tensor in cosines)
    sin_names = tuple(probe.cut.names[tensor] for tensor in sines)
    key = ("rotation", probe.key(), cos_names, sin_names)
    found = probe.context.once(key, _Solver(probe, cosines, sines).solve)

    # The solution may be that of an earlier layer which is built alike, and hold its tensors.
    cos = replace(found.rotation.cos, tensor=cosines[0])
    sin = replace(found.rotation.sin, tensor=sines[0])
    selection = replace(found.selection, tensor=probe.source)
    return Rotated(selection, found.scale, replace(found.rotation, cos=cos, sin=sin))


class _Solver:
    def __init__(self, probe: LinearProbe, cosines: Sequence[Tensor], sines: Sequence[Tensor]) -> None:
        self._probe = probe
        self._context = probe.context
        self._cosines = cosines
        self._sines = sines

    def solve(self) -> Rotated:
        context = self._context
        scale = common_scale(self._run(0, x=1, cos=1, sin=0))
        signs_d = self._signs(scale)
        origins = []
        pairings = {False, True}
        for step_number in range(len(context.steps)):
            origins.append(self._origins(step_number, scale, len(signs_d)))
            pairings &= self._fitting_pairings(step_number, scale, signs_d, origins[-1])
        if not pairings:
            raise Refuse(Code.NO_MATCH, "it is not a rotation of pairs")
        rotation = Rotation(
            dims=len(signs_d),
            interleaved=pairings == {True},  # both fit a single pair
            cos=select(context, self._cosines[0], [each.cos_b1sd[:, 0] for each in origins]),
            sin=select(context, self._sines[0], [each.sin_b1sd[:, 0] for each in origins]),
            signs=tuple(signs_d.astype(int).tolist()),
        )
        selection = select(context, self._probe.source, [tokens_of(each.source_bhsd) for each in origins])
        return Rotated(selection, scale, rotation)

    def _run(self, step_number: int, x: Array | float, cos: Array | float, sin: Array | float) -> Array:
        values = dict.fromkeys(self._cosines, cos) | dict.fromkeys(self._sines, sin)
        values[self._probe.source] = x
        return self._probe.run(step_number, values)

    def _signs(self, scale: float) -> Array:
        """The sign of the sine term of each rotated channel."""
        with_sine_bhsd = self._run(0, x=1, cos=0, sin=1)
        unrotated_bhsd = self._run(0, x=1, cos=0, sin=0)
        signs_d = np.rint((with_sine_bhsd - unrotated_bhsd) / scale)[0, 0, 0]
        dims = int(np.count_nonzero(signs_d))
        if dims == 0 or dims % 2 or (np.abs(signs_d[:dims]) != 1).any():
            raise Refuse(Code.NO_MATCH, "it does not rotate the first channels of each head")
        return np.asarray(signs_d[:dims])

    def _origins(self, step_number: int, scale: float, dims: int) -> _Origins:
        """Send element numbers through the source, then the cosines, then the sines, to see where each arrives."""
        context = self._context
        step = context.steps[step_number]
        x = context.numbered(self._probe.source, step)
        cos = context.numbered(self._cosines[0], step)
        sin = context.numbered(self._sines[0], step)
        source_bhsd = as_indices(self._run(step_number, x=x, cos=1, sin=0), scale)
        cos_bhsd = as_indices(self._run(step_number, x=1, cos=cos, sin=0), scale)
        sin_bhsd = np.abs(as_indices(self._run(step_number, x=1, cos=0, sin=sin), scale))
        return _Origins(source_bhsd, cos_bhsd[:, :1, :, :dims], sin_bhsd[:, :1, :, :dims])

    def _fitting_pairings(self, step_number: int, scale: float, signs_d: Array, origins: _Origins) -> set[bool]:
        """The values of `interleaved` with which the formula gives what the graph does, on random data."""
        step = self._context.steps[step_number]
        random = np.random.default_rng(step_number)

        def random_like(tensor: Tensor) -> Array:
            return random.uniform(*_RANDOM_RANGE, step.shape(self._context.dims(tensor)))

        x = random_like(self._probe.source)
        cos = random_like(self._cosines[0])
        sin = random_like(self._sines[0])
        found_bhsd = self._run(step_number, x=x, cos=cos, sin=sin) / scale

        x_bhsd = x.take(origins.source_bhsd, mode="clip")
        cos_b1sd = cos.take(origins.cos_b1sd, mode="clip")
        sin_b1sd = sin.take(origins.sin_b1sd, mode="clip")
        dims = len(signs_d)
        fitting = set()
        for interleaved in (False, True):
            partner_bhsd = x_bhsd[..., partners(dims, interleaved)]
            rotated_bhsd = x_bhsd[..., :dims] * cos_b1sd + signs_d * partner_bhsd * sin_b1sd
            expected_bhsd = np.concatenate([rotated_bhsd, x_bhsd[..., dims:]], axis=-1)
            if np.allclose(found_bhsd, expected_bhsd, rtol=0, atol=_TOLERANCE):
                fitting.add(interleaved)
        return fitting


def coefficient_id(context: Context, tensor: Tensor) -> int:
    """A number that is equal for coefficients that are computed alike."""
    return context.once(("id", tensor), lambda: context.fingerprint([tensor]))


def coefficient_of(context: Context, node: Node) -> Tensor | None:
    """If the node multiplies its data by a factor that differs from token to token, return that factor."""
    if node.op != "Mul":
        return None
    others = [tensor for tensor in node.reads if not context.facts.is_data(tensor)]
    if len(others) == 1 and _varies(context, others[0]):
        return others[0]
    return None


def _varies(context: Context, tensor: Tensor) -> bool:
    facts = context.facts
    if tensor.weight is not None or facts.scalar(tensor) is not None:
        return False
    shape = facts[tensor].shape or ()
    if not all(isinstance(dim, int) for dim in shape):
        return True
    return any(leaf.weight is None for leaf in leaves_of(context.evaluator, context.scope, tensor))


def coefficient_groups(context: Context, source: Tensor, target: Tensor) -> list[list[Tensor]]:
    """The coefficients on the way from `source` to `target`, with those that are computed alike in one group."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in _coefficients_between(context, source, target):
        groups.setdefault(coefficient_id(context, tensor), []).append(tensor)
    return list(groups.values())


def _coefficients_between(context: Context, source: Tensor, target: Tensor) -> list[Tensor]:
    found = []
    pending = [target]
    seen = {source}
    while pending:
        tensor = pending.pop()
        if tensor in seen or tensor.producer is None:
            continue
        seen.add(tensor)
        coefficient = coefficient_of(context, tensor.producer)
        if coefficient and coefficient not in found:
            found.append(coefficient)
        pending += context.facts.data_inputs(tensor.producer)
    return found
