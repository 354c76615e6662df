"""The angles of a rotation: that both halves of a pair share them, and whether a table could hold them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import Positions, Rotary, Selection
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.operand import Turn, coefficient_id, partners
from gqa_fuser.probe.audit import landmarks, require_pointwise
from gqa_fuser.probe.cut import Cut
from gqa_fuser.probe.evaluate import CannotRun
from gqa_fuser.probe.step import Step, TooLarge

_NEAR = 14  # positions that any table has


def turn_id(context: Context, turn: Turn) -> tuple[object, ...]:
    """Equal for turns that do the same."""
    factors = [(coefficient_id(context, each.tensor), each.arrangement, each.columns) for each in (turn.cos, turn.sin)]
    return turn.dims, turn.interleaved, turn.signs, *factors


def read_rotary(context: Context, turn: Turn) -> Rotary | None:
    """None if the turn is not a rotation after all."""
    identity = turn_id(context, turn)
    return context.once(("rotary", identity), lambda: _Angles(context, turn).describe(identity))


class _Angles:
    def __init__(self, context: Context, turn: Turn) -> None:
        self._context, self._turn = context, turn
        self._cut: Cut = context.evaluator.cut(context.scope, [turn.cos.tensor, turn.sin.tensor])
        self._reads = context.facts.reads(turn.cos.tensor) | context.facts.reads(turn.sin.tensor)

    def describe(self, identity: tuple[object, ...]) -> Rotary | None:
        turn, channels = self._turn, np.arange(self._turn.dims)
        partner, signature = partners(turn.dims, turn.interleaved), self._context.signature
        others = self._reads - {signature.positions, signature.mask, signature.branch}
        if any(self._context.facts[tensor].shape != (signature.new,) for tensor in others):
            return None  # probes cannot vary an input whose meaning is unknown
        rows = self._table_rows()
        seen = [values for step in self._probes(rows) if (values := self._at(step)) is not None]
        if not seen or not all(_agree(cos, cos[..., partner]) and _agree(sin, -sin[..., partner]) for cos, sin in seen):
            return None
        second = channels[channels > partner]

        def halved(selection: Selection) -> Selection:
            return replace(selection, columns=tuple(selection.columns[channel] for channel in second))

        positions, varies = None, ""
        try:
            require_pointwise(self._cut)
            positions = self._positions()
        except Refuse as error:
            varies = str(error)
        signs = tuple(turn.signs[channel] for channel in second)
        return Rotary(
            turn.dims, turn.interleaved, halved(turn.cos), halved(turn.sin), signs, identity, positions, varies, rows
        )

    def _at(self, step: Step) -> tuple[Array, Array] | None:
        """The factors of each channel and of its partner, as [batch, new, dims]; None if the model cannot run it."""
        try:
            results = self._context.evaluator.run(self._cut, step)
        except (CannotRun, TooLarge):
            return None
        factors = []
        for selection, array in zip((self._turn.cos, self._turn.sin), results, strict=True):
            if (
                array.size
                != (step.batch if selection.arrangement.batched else 1) * step.new * selection.arrangement.width
            ):
                return None
            values = selection.arrangement.tokens(array, step.batch)[:, :, selection.columns]
            factors.append(np.broadcast_to(values, (step.batch, step.new, self._turn.dims)))
        return factors[0], factors[1] * np.array(self._turn.signs, np.float32)

    def _table_rows(self) -> int | None:
        """The longest constant table, if positions really end there."""
        facts = self._context.facts
        tensors = [*self._cut.fed, *(t for n in self._cut.nodes for body in n.bodies.values() for t in body.outputs)]
        lengths = {
            max(dims[:-1])
            for tensor in tensors
            if tensor.constant is not None and len(dims := facts[tensor].dims) > 1 and max(dims[:-1]) > _NEAR
        }
        for rows in sorted(lengths, reverse=True):
            if self._at(self._context.step(1, 1, rows)) is None and self._at(self._context.step(1, 1, rows - 1)):
                return int(rows)
            if self._context.past == 0 and self._at(self._context.step(1, rows + 1, 0)) is None:
                return int(rows)
        return None

    def _probes(self, rows: int | None) -> Iterator[Step]:
        context = self._context
        yield from context.steps
        if rows:
            yield context.step(1, rows, 0)
        for landmark in sorted(landmarks(self._cut)):
            if landmark < MAX_POSITIONS:
                step = context.step(1, 3, landmark)
                yield Step(step.mask, step.positions + (landmark - step.past))

    def _positions(self) -> Positions:
        """Which numbering of the tokens gives the same angles as a plain prompt does."""
        context, random = self._context, np.random.default_rng(0)
        reference = self._at(context.step(1, _NEAR, 0))
        if reference is None or reference[0].shape[1] != _NEAR:
            raise Refuse(Code.LAYOUT, "the model's sequence length is fixed")
        if context.signature.positions and len(context.facts[context.signature.positions].dims) > 2:
            raise Refuse(Code.LAYOUT, "it has several planes of positions")
        if not self._reads <= {context.signature.positions, context.signature.mask}:
            raise Refuse(Code.LAYOUT, "it depends on other inputs than positions and the mask")
        kinds: list[Positions] = ["input"] if context.signature.positions in self._reads else ["slots", "tokens"]
        for plain in (context.step(3, 5, 9), context.step(2, _NEAR, 0), context.step(2, 1, _NEAR - 1)):
            mask = (random.random(plain.mask.shape) < 0.7).astype(np.int64)
            step = Step(mask, random.integers(0, plain.total, plain.positions.shape))
            if (found := self._at(step)) is None:
                continue
            numbering = {"input": step.positions, "slots": plain.positions, "tokens": Step.of(mask, step.new).positions}
            for kind in list(kinds):
                rows = numbering[kind][step.valid].clip(max=_NEAR - 1)
                if not all(_agree(a[step.valid], b[0, rows]) for a, b in zip(found, reference, strict=True)):
                    kinds.remove(kind)
        if not kinds:
            raise Refuse(Code.LAYOUT, "the angles depend on more than a token's position")
        return kinds[0]


def _agree(a: Array, b: Array) -> bool:
    return bool(np.allclose(a, b, rtol=0, atol=1e-6))
