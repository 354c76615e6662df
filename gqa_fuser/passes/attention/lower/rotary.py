"""Cosines and sines for a layer, as a table or for one step, and the nodes that apply them outside the operator."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.assertion import Assertions
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ort.session import CannotRun
from gqa_fuser.passes.attention.block import AttentionBlock, Rotary, Selection
from gqa_fuser.passes.attention.faults import Faults
from gqa_fuser.passes.attention.lower.guards import guarded
from gqa_fuser.passes.attention.lower.store import Store
from gqa_fuser.passes.attention.lower.views import selected
from gqa_fuser.passes.attention.plan import Plan
from gqa_fuser.passes.attention.restrictions import MAX_POSITIONS
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import TooLarge


@dataclass(frozen=True)
class Angles:
    cos: str  # [rows, dims / 2]
    sin: str
    rows_bs: str  # each token's row; not needed with do_rotary


class Rotaries:
    def __init__(self, evaluator: Evaluator, inputs: Inputs, assertions: Assertions, store: Store) -> None:
        self._evaluator = evaluator
        self._inputs = inputs
        self._b = inputs.b
        self._assertions = assertions
        self._store = store
        self._made: dict[object, Angles] = {}

    def angles(self, plan: Plan, rotary: Rotary) -> Angles:
        form = plan.form
        key = (rotary.identity, plan.block.dtype, plan.block.mask.padded, form.max_positions, form.do_rotary)
        if key not in self._made:
            self._made[key] = self._table(plan, rotary) if form.max_positions else self._of_step(plan, rotary)
        return self._made[key]

    def rotate(self, plan: Plan, rotary: Rotary, x_bsc: str, heads: int) -> str:
        b = self._b
        angles = self.angles(plan, rotary)
        size = plan.block.head_size
        if plan.form.rotary_node:
            attributes = {"interleaved": 1} if rotary.interleaved else {}
            if rotary.dims < size:
                attributes |= {"num_heads": heads, "rotary_embedding_dim": rotary.dims}
            return b.op(MS + "RotaryEmbedding", x_bsc, angles.rows_bs, angles.cos, angles.sin, **attributes)
        cos = b.along("Unsqueeze", b.op("Gather", angles.cos, angles.rows_bs), [2])
        sin = b.along("Unsqueeze", b.op("Gather", angles.sin, angles.rows_bs), [2])
        x_bshd = b.op("Reshape", x_bsc, [0, 0, heads, size])
        turned_bshd = b.rotate(x_bshd, cos, sin, rotary.dims, size, rotary.interleaved)
        return b.op("Reshape", turned_bshd, [0, 0, heads * size])

    def _of_step(self, plan: Plan, rotary: Rotary) -> Angles:
        """The graph's own angles for the new tokens, as a table with one row for each."""
        inputs = self._inputs
        b = self._b
        dtype = plan.block.dtype
        batch = inputs.signature.batch
        new = inputs.signature.new
        pairs = rotary.dims // 2

        def rows(selection: Selection) -> str:
            values = selected(inputs, selection, dtype)
            if not selection.arrangement.batched:
                values = b.op("Expand", values, inputs.shape([batch, new, pairs]))
            return b.op("Reshape", values, [-1, pairs])

        cos = rows(rotary.cos)
        sin = rows(rotary.sin)
        if min(rotary.signs) < 0:
            sin = b.op("Mul", sin, np.array(rotary.signs).astype(numpy_type(dtype)))
        numbers = b.op("Range", 0, inputs.scalar(batch * new), 1)
        return Angles(cos, sin, b.op("Reshape", numbers, inputs.shape([batch, new])))

    def _table(self, plan: Plan, rotary: Rotary) -> Angles:
        assert plan.form.max_positions and rotary.positions
        cos_table, sin_table = self._evaluated(plan.block, rotary, plan.form.max_positions)
        cos = self._stored("cos", cos_table, plan)
        sin = self._stored("sin", sin_table, plan)
        if plan.form.do_rotary:
            return Angles(cos, sin, "")
        positions_bs = self._inputs.positions_bs(rotary.positions, plan.block.mask.padded)
        # Some kernels read past the table without a word, so they must not run before the guard.
        return Angles(cos, sin, guarded(self._assertions, positions_bs, [MAX_POSITIONS], Faults(self._inputs, plan)))

    def _evaluated(self, block: AttentionBlock, rotary: Rotary, rows: int) -> tuple[Array, Array]:
        """The graph's own angles for one prompt of the greatest length."""
        mode = Mode(faithful=False, widened=block.dtype == TensorProto.BFLOAT16)
        cut = self._evaluator.unaudited_cut(block.scope, [rotary.cos.tensor, rotary.sin.tensor], mode=mode)
        try:
            step = self._evaluator.step(1, rows, 0)
            cos, sin = self._evaluator.run(cut, step)
        except (CannotRun, TooLarge) as error:
            raise UsageError(
                f"The graph cannot compute rotary angles for {rows:,} positions. Pass a smaller --max-positions."
            ) from error
        cos = rotary.cos.arrangement.tokens(cos, step.batch)[0][:, rotary.cos.columns]
        sin = rotary.sin.arrangement.tokens(sin, step.batch)[0][:, rotary.sin.columns]
        return cos, sin * np.array(rotary.signs, sin.dtype)

    def _stored(self, stem: str, table: Array, plan: Plan) -> str:
        values = np.ascontiguousarray(table, numpy_type(plan.block.dtype))
        key = (values.shape, plan.block.dtype, hashlib.sha256(values.tobytes()).digest())
        return self._store.add(key, f"{stem}_cache", plan.block.dtype, values.shape, lambda: values)
