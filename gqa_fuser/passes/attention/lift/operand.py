"""The way from a projection to a query, a new key or a new value.

operand = scale * rotate(select(source)). The subgraph is linear in its data, so a few runs on ones and on element
numbers give its matrix, and a run on random data confirms it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import Selection
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.selection import as_indices, select, tokens_of
from gqa_fuser.probe.audit import require_uniform
from gqa_fuser.probe.cut import Cut
from gqa_fuser.probe.step import Step


@dataclass(frozen=True)
class Turn:
    """out[d] = x[d] * cos[d] + signs[d] * x[partner of d] * sin[d], for d < dims."""

    dims: int
    interleaved: bool
    cos: Selection
    sin: Selection
    signs: tuple[int, ...]


@dataclass(frozen=True)
class Traced:
    selection: Selection
    scale: float
    turn: Turn | None


def partners(dims: int, interleaved: bool) -> Array:
    channels = np.arange(dims)
    return np.asarray(channels ^ 1 if interleaved else (channels + dims // 2) % dims)


def coefficient_id(context: Context, tensor: Tensor) -> int:
    """Equal for tensors that are computed alike."""
    evaluator = context.evaluator
    return context.once(("id", tensor), lambda: evaluator.fingerprint(evaluator.cut(context.scope, [tensor])))


def trace_plain(context: Context, target: Tensor, indices: Sequence[Array], dtype: int, scaled: bool) -> Traced:
    """The earliest tensor of which the operand is a selection, times a constant if `scaled`."""

    def passable(node: Node) -> bool:
        return (context.moves(node) or (scaled and bool(context.factor(node)))) and context.keeps_precision(node, dtype)

    problem = ""
    points = context.cut_points(target, passable)
    for source in sorted(reversed(points), key=lambda tensor: tensor.is_virtual):
        try:
            return next(_Probe(context, target, source, indices).solutions())
        except Refuse as error:
            problem = str(error)
    raise Refuse(Code.LAYOUT, f"'{target.name}' is not laid out by batch, head and token: {problem}")


def trace_rotated(context: Context, target: Tensor, indices: Sequence[Array], dtype: int) -> Iterator[Traced]:
    """Each reading of the operand as a rotation, earliest source first."""

    def passable(node: Node) -> bool:
        data = context.facts.data_inputs(node)
        mixes = (node.op in ("Add", "Sub") and len(data) == 2) or (len(data) == 1 and _coefficient(context, node))
        linear = context.moves(node) or context.factor(node) or node.op == "Neg" or mixes
        return bool(linear) and context.keeps_precision(node, dtype)

    for source in reversed(context.cut_points(target, passable)):
        try:
            probe = _Probe(context, target, source, indices)
            if not probe.groups:
                return
            yield from probe.solutions()
        except Refuse:
            continue


def _coefficient(context: Context, node: Node) -> Tensor | None:
    """What a Mul multiplies its data by, if that differs from token to token."""
    facts = context.facts
    others = [tensor for tensor in node.reads if not facts.is_data(tensor)]
    if node.op != "Mul" or len(others) != 1 or facts.scalar(others[0]) is not None:
        return None
    fixed_shape = all(isinstance(dim, int) for dim in facts[others[0]].shape or ())
    return None if others[0].constant is not None or (fixed_shape and not _varies(context, others[0])) else others[0]


def _varies(context: Context, tensor: Tensor) -> bool:
    cut = context.evaluator.cut(context.scope, [tensor])
    return any(each.constant is None for each in cut.fed)


class _Probe:
    def __init__(self, context: Context, target: Tensor, source: Tensor, indices: Sequence[Array]) -> None:
        self._context, self._source, self._indices = context, source, indices
        coefficients = _coefficients_between(context, target, source)
        grouped: dict[int, list[Tensor]] = {}
        for tensor in coefficients:
            grouped.setdefault(coefficient_id(context, tensor), []).append(tensor)
        self.groups = list(grouped.values())
        self._cut: Cut = context.evaluator.cut(context.scope, [target], [source, *coefficients])

    def solutions(self) -> Iterator[Traced]:
        require_uniform(self._cut)
        if len(self.groups) not in (0, 2):
            raise Refuse(Code.LAYOUT, "it is not multiplied by one cosine and one sine")
        for groups in (self.groups, self.groups[::-1]) if self.groups else ([],):
            tensors = [self._source, *(group[0] for group in groups)]
            names = self._cut.names
            key = (
                self._cut.key,
                tuple(self._cut.info(tensor) for tensor in self._cut.fed),
                tuple(tuple(names[tensor] for tensor in group) for group in groups),
                *(index.tobytes() for index in self._indices),
            )
            found = self._context.once(key, lambda groups=groups: self._attempt(groups))  # type: ignore[misc]
            if isinstance(found, Traced):
                yield _rebound(found, tensors)
            elif not groups:
                raise Refuse(Code.LAYOUT, found)

    def _attempt(self, groups: list[list[Tensor]]) -> Traced | str:
        try:
            return self._rotation(groups) if groups else self._selection()
        except Refuse as error:
            return str(error)

    def _run(self, position: int, data: Array | float, *factors: tuple[list[Tensor], Array | float]) -> Array:
        step = self._context.steps[position]
        given = {tensor: self._filled(tensor, step, value) for group, value in factors for tensor in group}
        given[self._source] = self._filled(self._source, step, data)
        (result,) = self._context.evaluator.run(self._cut, step, given)
        return np.asarray(result.reshape(-1)[self._indices[position]], np.float64)

    def _filled(self, tensor: Tensor, step: Step, value: Array | float) -> Array:
        return np.broadcast_to(np.asarray(value, np.float32), step.shape(self._context.dims(tensor)))

    def _selection(self) -> Traced:
        scale = _uniform(self._run(0, 1.0))
        numbers = [self._context.numbered(self._source, step) for step in self._context.steps]
        origins = [tokens_of(as_indices(self._run(i, each), scale)) for i, each in enumerate(numbers)]
        return Traced(select(self._context, self._source, origins), scale, None)

    def _rotation(self, groups: list[list[Tensor]]) -> Traced:
        context, (cos, sin) = self._context, groups
        scale = _uniform(self._run(0, 1.0, (cos, 1), (sin, 0)))
        signs = np.rint((self._run(0, 1.0, (cos, 0), (sin, 1)) - self._run(0, 1.0, (cos, 0), (sin, 0))) / scale)[
            0, 0, 0
        ]
        dims = int(np.count_nonzero(signs))
        if not dims or dims % 2 or (np.abs(signs[:dims]) != 1).any():
            raise Refuse(Code.LAYOUT, "it does not turn the first channels of each head")
        origins, cos_origins, sin_origins, kinds = [], [], [], {False, True}
        for i, step in enumerate(context.steps):
            x, c, s = (context.numbered(tensor, step) for tensor in (self._source, cos[0], sin[0]))
            own = as_indices(self._run(i, x, (cos, 1), (sin, 0)), scale)
            of_cos = as_indices(self._run(i, 1.0, (cos, c), (sin, 0)), scale)[:, :1, :, :dims]
            of_sin = np.abs(as_indices(self._run(i, 1.0, (cos, 0), (sin, s)), scale))[:, :1, :, :dims]
            random = np.random.default_rng(i)
            x, c, s = (random.uniform(1, 2, each.shape) for each in (x, c, s))
            found = self._run(i, x, (cos, c), (sin, s)) / scale
            x, c, s = (each.take(index, mode="clip") for each, index in ((x, own), (c, of_cos), (s, of_sin)))
            for interleaved in list(kinds):
                turned = x[..., :dims] * c + signs[:dims] * x[..., partners(dims, interleaved)] * s
                if not np.allclose(found, np.concatenate([turned, x[..., dims:]], axis=-1), rtol=0, atol=1e-4):
                    kinds.remove(interleaved)
            origins.append(tokens_of(own))
            cos_origins.append(of_cos[:, 0])
            sin_origins.append(of_sin[:, 0])
        if not kinds:
            raise Refuse(Code.LAYOUT, "it is not a rotation of pairs")
        factors = select(context, cos[0], cos_origins), select(context, sin[0], sin_origins)
        turn = Turn(dims, min(kinds), *factors, tuple(signs[:dims].astype(int).tolist()))
        return Traced(select(context, self._source, origins), scale, turn)


def _coefficients_between(context: Context, target: Tensor, source: Tensor) -> list[Tensor]:
    found: dict[Tensor, None] = {}
    pending, seen = [target], {source}
    while pending:
        if (tensor := pending.pop()) not in seen and tensor.producer:
            seen.add(tensor)
            if coefficient := _coefficient(context, tensor.producer):
                found[coefficient] = None
            pending += context.facts.data_inputs(tensor.producer)
    return list(found)


def _rebound(operand: Traced, tensors: list[Tensor]) -> Traced:
    """An operand that was found in one layer, with the tensors of another that is built alike."""
    turn = operand.turn and replace(
        operand.turn, cos=replace(operand.turn.cos, tensor=tensors[1]), sin=replace(operand.turn.sin, tensor=tensors[2])
    )
    return Traced(replace(operand.selection, tensor=tensors[0]), operand.scale, turn)


def _uniform(array: Array) -> float:
    value = float(array.flat[0])
    if not value or not np.isfinite(value) or not np.allclose(array, value, rtol=1e-6, atol=0):
        raise Refuse(Code.LAYOUT, "its elements are scaled differently")
    return value
