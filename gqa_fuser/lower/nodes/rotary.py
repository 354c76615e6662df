"""Cosines and sines for a layer, as a table or for one step, and the nodes that apply them outside the operator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gqa_fuser.decompositions.adapters import made_by
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.assertion import Assertions
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.limits import SHORTEST_TABLE
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ir.block import Rotary, Selection, Switch
from gqa_fuser.lower.guard_conditions import GuardConditions
from gqa_fuser.lower.nodes.guards import guarded
from gqa_fuser.lower.nodes.store import SharedConstants
from gqa_fuser.lower.nodes.tables import evaluate_table
from gqa_fuser.lower.nodes.views import selected
from gqa_fuser.lower.plan import Plan
from gqa_fuser.lower.restrictions import MASK_WIDTH, MAX_POSITIONS
from gqa_fuser.probe.evaluate import Evaluator


@dataclass(frozen=True)
class CosSin:
    cos: str  # [rows, dims / 2]
    sin: str
    rows_bs: str  # each token's row; not needed with do_rotary


class Rotaries:
    def __init__(
        self, evaluator: Evaluator, inputs: StepInputs, assertions: Assertions, store: SharedConstants
    ) -> None:
        self._evaluator = evaluator
        self._inputs = inputs
        self._b = inputs.b
        self._assertions = assertions
        self._store = store
        self._made: dict[object, CosSin] = {}

    def angles(self, plan: Plan, rotary: Rotary) -> CosSin:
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
            attributes: dict[str, Any] = {"interleaved": 1} if rotary.interleaved else {}
            if rotary.dims < size:
                attributes |= {"num_heads": heads, "rotary_embedding_dim": rotary.dims}
            return b.op(MS + "RotaryEmbedding", x_bsc, angles.rows_bs, angles.cos, angles.sin, **attributes)
        cos = b.along("Unsqueeze", b.op("Gather", angles.cos, angles.rows_bs), [2])
        sin = b.along("Unsqueeze", b.op("Gather", angles.sin, angles.rows_bs), [2])
        x_bshd = b.op("Reshape", x_bsc, [0, 0, heads, size])
        turned_bshd = b.rotate(x_bshd, cos, sin, rotary.dims, size, rotary.interleaved)
        return b.op("Reshape", turned_bshd, [0, 0, heads * size])

    def _of_step(self, plan: Plan, rotary: Rotary) -> CosSin:
        """The graph's own angles for the new tokens, as a table with one row for each."""
        inputs = self._inputs
        b = self._b
        dtype = plan.block.dtype
        batch = inputs.signature.batch
        new = inputs.signature.new
        pairs = rotary.dims // 2

        def rows(selection: Selection) -> str:
            if earlier := self._earlier_table(plan, selection):
                return earlier.name
            values = selected(inputs, selection, dtype, self._after_the_masks_guard(plan, selection.tensor))
            if not selection.arrangement.batched:
                values = b.op("Expand", values, inputs.shape([batch, new, pairs]))
            return b.op("Reshape", values, [-1, pairs])

        cos = rows(rotary.cos)
        sin = rows(rotary.sin)
        if min(rotary.signs) < 0:
            sin = b.op("Mul", sin, np.array(rotary.signs).astype(numpy_type(dtype)))
        numbers = b.op("Range", 0, inputs.scalar(batch * new), 1)
        return CosSin(cos, sin, b.op("Reshape", numbers, inputs.shape([batch, new])))

    def _earlier_table(self, plan: Plan, selection: Selection) -> Tensor | None:
        """The table with a row for each new token that an earlier run made, if the selection is just its rows."""
        facts = self._inputs.facts
        signature = facts.signature
        existing = plan.block.existing
        lookup = made_by(selection.tensor, "Unsqueeze", "Gather")
        numbers = made_by(lookup.input(1) if lookup else None, "Reshape", "Range")
        if not (existing and lookup and numbers and selection.is_whole and selection.arrangement.is_flat):
            return None
        table = lookup.required(0)
        shapes = [facts[tensor].shape for tensor in lookup.reads]
        rows = [(signature.batch * signature.new, len(selection.columns)), (signature.batch, signature.new)]
        is_in_order = [facts.scalar(numbers.required(position)) for position in (0, 2)] == [0, 1]
        is_alike = existing.was_guarded(MASK_WIDTH.code) == (MASK_WIDTH.applies(plan) and MASK_WIDTH.is_guarded(plan))
        has_the_type = facts[table].dtype == facts[selection.tensor].dtype == plan.block.dtype
        return (
            table if shapes == rows and not lookup.get("axis") and is_in_order and is_alike and has_the_type else None
        )

    def _after_the_masks_guard(self, plan: Plan, angles: Tensor) -> str:
        """Angles that are counted from a mask of the wrong shape have a wrong shape too, so the guard comes first."""
        inputs = self._inputs
        is_counted = inputs.signature.mask in inputs.facts.reads(angles)
        if not (is_counted and MASK_WIDTH.applies(plan) and MASK_WIDTH.is_guarded(plan)):
            return ""
        one = guarded(self._assertions, self._b.argument([1]), [MASK_WIDTH], GuardConditions(inputs, plan))
        return self._b.op("Expand", angles, one)

    def _table(self, plan: Plan, rotary: Rotary) -> CosSin:
        assert rotary.positions
        rows = plan.form.max_positions
        assert rows
        if rotary.switch:
            return self._switched(plan, rotary, rotary.switch, rows)
        # A later run has to recognise the table. Without a guard, only its end keeps a caller within the bound.
        cos, sin = self._stored(plan, rotary, max(rows, SHORTEST_TABLE) if plan.form.guard else rows, {})
        if plan.form.do_rotary:
            return CosSin(cos, sin, "")
        positions_bs = self._inputs.positions_bs(rotary.positions, plan.block.mask.padded)
        # Some kernels read past the table without a word, so they must not run before the guard.
        # Positions that are counted from a mask of another shape are wrong for that reason, so it is named first.
        are_counted = rotary.positions != "input" and MASK_WIDTH.applies(plan)
        restrictions = [MASK_WIDTH, MAX_POSITIONS] if are_counted else [MAX_POSITIONS]
        return CosSin(
            cos, sin, guarded(self._assertions, positions_bs, restrictions, GuardConditions(self._inputs, plan))
        )

    def _switched(self, plan: Plan, rotary: Rotary, switch: Switch, rows: int) -> CosSin:
        """LongRoPE's two tables, of which an If picks one. The kernel raises if that is shorter than the sequence."""
        short = self._stored(plan, rotary, min(switch.short.rows or rows, rows), switch.short.given)
        long = self._stored(plan, rotary, rows, switch.long.given)
        sides = (long, short) if switch.is_long else (short, long)
        cos, sin = self._b.choose(switch.condition, *sides, plan.block.dtype)
        return CosSin(cos, sin, "")

    def _stored(self, plan: Plan, rotary: Rotary, rows: int, chosen: Mapping[Tensor, Array]) -> list[str]:
        """Adds the tables of cosines and of sines to the model's weights, and returns their names."""
        dtype = plan.block.dtype
        names = []
        for stem, selection, signs in (("cos", rotary.cos, [1] * len(rotary.signs)), ("sin", rotary.sin, rotary.signs)):
            table = evaluate_table(self._evaluator, plan.block, selection, signs, rows, chosen)
            key = (table.shape, dtype, table.digest)
            names.append(self._store.add_blob(key, f"{stem}_cache", dtype, table.shape, table.blob))
        return names
