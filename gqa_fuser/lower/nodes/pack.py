"""The operator's query, key and value, with their projections packed into one or taken apart."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.edit import displaced
from gqa_fuser.lower.nodes.projections import ProjectionSlice, project
from gqa_fuser.lower.nodes.store import SharedConstants
from gqa_fuser.lower.nodes.views import as_tokens, converted, is_range, selected, take
from gqa_fuser.lower.plan import Plan


@dataclass(frozen=True)
class Qkv:
    """The query, key and value, each as [batch, new, channels]. `packed` holds all three, if one tensor does."""

    query: str
    key: str
    value: str
    packed: str = ""


def build_qkv(inputs: StepInputs, store: SharedConstants, plan: Plan) -> Qkv:
    packer = _Packer(inputs, store, plan)
    return packer.packed() if plan.form.packed_qkv else packer.apart()


class _Packer:
    def __init__(self, inputs: StepInputs, store: SharedConstants, plan: Plan) -> None:
        self._inputs = inputs
        self._store = store
        self._block = plan.block
        self._operands = plan.block.operands
        self._projections = plan.block.projections
        self._widths = [len(operand.columns) for operand in self._operands]
        self._columns = [column for operand in self._operands for column in operand.columns]
        self._has_one_source = len({(operand.tensor, operand.arrangement) for operand in self._operands}) == 1

    def apart(self) -> Qkv:
        if self._block.is_kv_reader or not self._is_one_whole_projection():
            return self._as_they_are()
        names = []
        for operand in self._operands:
            projected = project(self._inputs, self._store, [ProjectionSlice(self._projections[0], operand.columns)])
            names.append(self._as_tokens(projected, len(operand.columns)))
        return Qkv(*names)

    def packed(self) -> Qkv:
        if not self._has_one_source:
            return self._joined()
        first = self._operands[0]
        if self._is_one_whole_projection() and not is_range(self._columns):
            reordered = project(self._inputs, self._store, [ProjectionSlice(self._projections[0], self._columns)])
            packed = self._like_the_source(reordered)
        else:
            whole = self._like_the_source(first.tensor.name)
            packed = take(self._inputs.b, whole, self._columns, first.arrangement.width)
        query, key, value = self._inputs.b.split(packed, self._widths)
        return Qkv(query, key, value, packed)

    def _joined(self) -> Qkv:
        """One projection in place of several. It takes over their outputs, so whatever follows them stays."""
        distinct = list(dict.fromkeys(self._projections))
        if len(distinct) < 2:
            return self._as_they_are()
        joined = project(self._inputs, self._store, [ProjectionSlice(each, range(each.width)) for each in distinct])
        self._inputs.b.split(joined, [each.width for each in distinct], [each.output.name for each in distinct])
        are_whole = len(distinct) == len(self._operands) and all(operand.is_whole for operand in self._operands)
        if not (are_whole and self._are_projections()):
            return self._as_they_are()
        return replace(self._as_they_are(), packed=self._as_tokens(joined, sum(self._widths)))

    def _as_they_are(self) -> Qkv:
        # Without a past, an operand can itself be a present, which the operator is about to take over.
        presents = [side.present for side in self._block.caches if side.present]
        names = {present: displaced(present.scope, present.name) for present in presents}
        dtype = self._block.dtype
        return Qkv(*(selected(self._inputs, each, dtype, names.get(each.tensor, "")) for each in self._operands))

    def _are_projections(self) -> bool:
        """True if nothing comes between each projection and its operand."""
        for operand, projection in zip(self._operands, self._projections, strict=False):
            arrangement = operand.arrangement
            if (
                operand.tensor is not projection.output
                or not arrangement.is_flat
                or arrangement.width != projection.width
            ):
                return False
        return bool(self._projections)

    def _is_one_whole_projection(self) -> bool:
        """True if the operands use all of one projection. Rebuilding any other would store some weights twice."""
        uses_every_column = sorted(self._columns) == list(range(self._operands[0].arrangement.width))
        return self._has_one_source and self._are_projections() and uses_every_column

    def _like_the_source(self, name: str) -> str:
        """Converts a tensor that is shaped like the operands' one source to [batch, new, channels]."""
        first = self._operands[0]
        flat = as_tokens(self._inputs, first.tensor, first.arrangement, name)
        return converted(self._inputs.b, flat, self._inputs.facts[first.tensor].dtype, self._block.dtype)

    def _as_tokens(self, name: str, width: int) -> str:
        """The output of a new projection, which has the leading axes of the old one."""
        inputs = self._inputs
        info = inputs.facts[self._block.query.tensor]
        if info.dims[:-1] != (inputs.signature.batch, inputs.signature.new):
            name = inputs.b.op("Reshape", name, inputs.shape([inputs.signature.batch, -1, width]))
        return converted(inputs.b, name, info.dtype, self._block.dtype)
