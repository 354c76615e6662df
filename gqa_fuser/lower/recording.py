"""What the model's record says of a planned layer, and whether an earlier run has already written just that."""

from __future__ import annotations

from gqa_fuser.decompositions.inlining import OPERATORS_SINCE
from gqa_fuser.graph.fusion import FusedLayer, Trait
from gqa_fuser.lower.plan import History, Plan
from gqa_fuser.lower.restrictions import guards_of
from gqa_fuser.runtime.gqa import Lengths


def layer_record(plan: Plan, output: str) -> FusedLayer:
    codes = tuple(guard.code for guard in guards_of(plan))
    return FusedLayer(plan.block.scope.branch, output, plan.form, _traits(plan), codes)


def is_kept(plan: Plan, caller: str | None) -> bool:
    """True if an earlier run wrote the layer in this very form, for `caller`, and its guards are still there."""
    existing = plan.block.existing
    if existing is None or existing.record is None or caller != plan.caller.name:
        return False
    planned = layer_record(plan, existing.record.output)
    return existing.record == planned and existing.assertions >= len(planned.guards)


def _traits(plan: Plan) -> tuple[Trait, ...]:
    block = plan.block
    counts_tokens = plan.lengths is Lengths.TOKENS
    positions = block.rotary.positions if block.rotary and (plan.form.do_rotary or plan.form.static_shapes) else None
    has_blind_fix = plan.form.verbatim and plan.form.attention_bias
    hides_blind = bool(block.mask.bias) and not has_blind_fix and block.scope.index.model.opset >= OPERATORS_SINCE
    had_operator = any(node.original.op == "Attention" for node in block.products)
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
        Trait.CLEARS_BLIND: hides_blind and had_operator,
        Trait.AVERAGES_BLIND: hides_blind and not had_operator,
        Trait.COUNTS_MASK: block.counts_mask,
        Trait.BROADCASTS_MASK: plan.short_masks is Trait.BROADCASTS_MASK,
        Trait.EXTENDS_MASK: plan.short_masks is Trait.EXTENDS_MASK,
        Trait.RESTORES_CACHE: plan.history is History.RESTORED or plan.keeps_later_slots,
    }
    return tuple(trait for trait, holds in applies.items() if holds)
