"""Whether a model can take a mask of which only each row's count means anything, as genai and graph capture pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import lengths_in
from gqa_fuser.facts.size import Expr
from gqa_fuser.graph.index import Tensor
from gqa_fuser.passes.attention.plan import Plan


def why_not_counted(facts: Facts, plans: Sequence[Plan]) -> str | None:
    """None if it can. The nodes that stay then have no use for the mask, or for the number of tokens so far."""
    for plan in plans:
        keeps_the_count = plan.form.padding == "right" or plan.block.counts_mask
        if not (keeps_the_count and plan.form.compact_cache):
            return f"the layer at '{plan.block.label}' takes more from the mask than each row's length"
    record = facts.recorded.record
    if record and record.is_counted:  # what stays of it was written for such a mask
        return None
    blocks = [plan.block for plan in plans]
    replaced = {block.context for block in blocks} | {side.present for block in blocks for side in block.caches}
    pending = [*facts.index.main.outputs, *(tensor for plan in plans for tensor in _read_by(plan))]
    seen = set(replaced)
    while pending:
        tensor = pending.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        info = facts[tensor]
        if tensor is facts.signature.mask or any(map(_is_a_length, info.values or ())):
            return f"a node that is not attention reads '{tensor.name}', which follows from the mask or its width"
        if tensor.producer and not info.is_known:
            pending += tensor.producer.value_reads
            pending += [output for body in tensor.producer.bodies.values() for output in body.outputs]
    return None


def _is_a_length(value: object) -> bool:
    return isinstance(value, Expr) and bool(lengths_in(value))


def _read_by(plan: Plan) -> Iterator[Tensor]:
    """Of the model's own tensors. A rotary's switch is one for the batch, so it may go by the longest row."""
    yield from (operand.tensor for operand in plan.block.operands)
    rotary = plan.block.rotary
    if rotary and not plan.form.max_positions:
        yield from (rotary.cos.tensor, rotary.sin.tensor)
