"""What the model's record says of a planned layer, and whether an earlier run has already written just that."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.ort.gqa import Lengths
from gqa_fuser.ort.record import LayerRecord, Trait
from gqa_fuser.passes.attention.plan import Plan
from gqa_fuser.passes.attention.restrictions import CACHE_LENGTHS, guards_of


def layer_record(plan: Plan, output: str) -> LayerRecord:
    codes = tuple(guard.code for guard in guards_of(plan))
    return LayerRecord(plan.block.scope.branch, output, plan.form, _traits(plan), codes)


def is_kept(plan: Plan) -> bool:
    """Whether the layer is a node in this very form, which still has its guards."""
    existing = plan.block.existing
    if existing is None or existing.record is None:
        return False
    planned = layer_record(plan, existing.record.output)
    is_declared_alike = len(plan.signature.assumed_equal(plan.block.past)) == 1
    if is_declared_alike and CACHE_LENGTHS.code not in existing.record.guards:  # as no model of format 1 has
        planned = replace(planned, guards=tuple(code for code in planned.guards if code != CACHE_LENGTHS.code))
    return existing.record == planned and existing.assertions >= len(planned.guards)


def _traits(plan: Plan) -> tuple[Trait, ...]:
    block = plan.block
    counts_tokens = plan.lengths is Lengths.TOKENS
    positions = block.rotary.positions if block.rotary and (plan.form.do_rotary or plan.form.graph_capture) else None
    applies = {
        Trait.OLD_WINDOW: plan.newest is not None,
        Trait.WINDOW_COUNTS_PADDING: counts_tokens and block.mask.window_counts_padding,
        Trait.POSITIONS_COUNT_PADDING: counts_tokens and positions == "slots",
        Trait.POSITIONS_SKIP_PADDING: not counts_tokens and positions == "tokens",
        Trait.NO_PAST: block.caches[0].buffer is not None,
        Trait.STATIC: block.is_static,
        Trait.COMPACT: plan.compacts,
        Trait.SHOWS_ZEROS: block.mask.verbatim is not None and not block.mask.verbatim.hides_zeros,
        Trait.IGNORES_MASK: plan.signature.mask is not None and not (block.mask.padded or block.mask.verbatim),
        Trait.FINAL: plan.form.verbatim or block.latent is not None or block.pads_values,
    }
    return tuple(trait for trait, holds in applies.items() if holds)
