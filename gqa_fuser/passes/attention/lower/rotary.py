"""Cosines and sines for a layer, as a table or for one step, and the nodes that apply them outside the operator."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.passes.attention.block import Rotary, Selection
from gqa_fuser.passes.attention.lower.guards import Guards
from gqa_fuser.passes.attention.lower.plan import Plan
from gqa_fuser.passes.attention.lower.store import Store
from gqa_fuser.passes.attention.lower.views import selected
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import CannotRun, Evaluator
from gqa_fuser.probe.step import TooLarge


@dataclass(frozen=True)
class Angles:
    cos: str  # [rows, dims / 2]
    sin: str
    rows_bs: str  # each token's row; not needed with do_rotary


class Rotaries:
    def __init__(self, evaluator: Evaluator, inputs: Inputs, guards: Guards, store: Store) -> None:
        self._evaluator, self._inputs, self._guards, self._store = evaluator, inputs, guards, store
        self._made: dict[object, Angles] = {}

    def angles(self, plan: Plan, rotary: Rotary) -> Angles:
        form = plan.form
        key = (rotary.identity, plan.block.dtype, plan.block.mask.padded, form.max_positions, form.do_rotary)
        if key not in self._made:
            self._made[key] = self._table(plan, rotary) if form.max_positions else self._of_step(plan, rotary)
        return self._made[key]

    def rotate(self, plan: Plan, rotary: Rotary, x_bsc: str, heads: int) -> str:
        b, angles, size = self._inputs.b, self.angles(plan, rotary), plan.block.head_size
        if plan.form.rotary_node:
            attributes = {"interleaved": 1} if rotary.interleaved else {}
            attributes |= {"num_heads": heads, "rotary_embedding_dim": rotary.dims} if rotary.dims < size else {}
            return b.op(MS + "RotaryEmbedding", x_bsc, angles.rows_bs, angles.cos, angles.sin, **attributes)
        cos, sin = (
            b.along("Unsqueeze", b.op("Gather", each, angles.rows_bs), [2]) for each in (angles.cos, angles.sin)
        )
        turned = b.rotate(b.op("Reshape", x_bsc, [0, 0, heads, size]), cos, sin, rotary.dims, size, rotary.interleaved)
        return b.op("Reshape", turned, [0, 0, heads * size])

    def _of_step(self, plan: Plan, rotary: Rotary) -> Angles:
        """The graph's own angles for the new tokens, as a table with one row for each."""
        inputs, b, dtype = self._inputs, self._inputs.b, plan.block.dtype
        batch, new, half = inputs.signature.batch, inputs.signature.new, rotary.dims // 2

        def rows(selection: Selection) -> str:
            values = selected(inputs, selection, dtype)
            if not selection.arrangement.batched:
                values = b.op("Expand", values, inputs.shape([batch, new, half]))
            return b.op("Reshape", values, [-1, half])

        cos, sin = rows(rotary.cos), rows(rotary.sin)
        if min(rotary.signs) < 0:
            sin = b.op("Mul", sin, np.array(rotary.signs).astype(numpy_type(dtype)))
        numbers = b.op("Range", 0, inputs.scalar(batch * new), 1)
        return Angles(cos, sin, b.op("Reshape", numbers, inputs.shape([batch, new])))

    def _table(self, plan: Plan, rotary: Rotary) -> Angles:
        """The graph's own angles for one prompt of the greatest length."""
        block, rows = plan.block, plan.form.max_positions
        assert rows and rotary.positions
        mode = Mode(faithful=False, widened=block.dtype == TensorProto.BFLOAT16)
        cut = self._evaluator.cut(block.scope, [rotary.cos.tensor, rotary.sin.tensor], mode=mode)
        try:
            step = self._evaluator.step(block.scope, 1, rows, 0)
            results = self._evaluator.run(cut, step)
        except (CannotRun, TooLarge) as error:
            raise UsageError(
                f"The graph cannot compute rotary angles for {rows:,} positions. Pass a smaller --max-positions."
            ) from error
        names = []
        for stem, selection, result in zip(("cos", "sin"), (rotary.cos, rotary.sin), results, strict=True):
            table = selection.arrangement.tokens(result, step.batch)[0][:, selection.columns]
            names.append(
                self._stored(stem, table * np.array(rotary.signs, table.dtype) if stem == "sin" else table, plan)
            )
        positions = "" if plan.form.do_rotary else self._inputs.positions_bs(rotary.positions, block.mask.padded)
        # Some kernels read past the table without a word, so they must not run before the guard.
        return Angles(names[0], names[1], positions and self._guards.apply(positions, plan, only="max_positions"))

    def _stored(self, stem: str, table: Array, plan: Plan) -> str:
        values = np.ascontiguousarray(table, numpy_type(plan.block.dtype))
        key = (values.shape, plan.block.dtype, hashlib.sha256(values.tobytes()).digest())
        return self._store.add(key, f"{stem}_cache", plan.block.dtype, values.shape, lambda: values)
