"""What the plans of a model's layers must agree on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind, lengths_in
from gqa_fuser.analysis.size import Expr
from gqa_fuser.callers import NeedsDynamicShapes
from gqa_fuser.decompositions.existing_gqa import padded_token_guards
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.fusion import FusedLayer, Fusion, Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lift.kv_sharing import groups_of
from gqa_fuser.lower.cache_history import choose_history
from gqa_fuser.lower.describe import can_share_buffers
from gqa_fuser.lower.nodes.caches import is_direct
from gqa_fuser.lower.plan import History, Plan
from gqa_fuser.lower.restrictions import guards_of
from gqa_fuser.report import Refusal
from gqa_fuser.runtime.gqa import Lengths
from gqa_fuser.runtime.targets import Feature

Planned = dict[Node, Plan | Refuse]
# A layer with the export's formula still relies on these guards of the model's inputs. Any other layer's will do.
_INPUT_GUARDS = frozenset({"binary_mask", "one_token", "max_positions"})


def fit_together(
    facts: Facts, blocks: Mapping[Node, AttentionBlock], planned: Planned, settings: Settings, only_counted: str | None
) -> Planned:
    """Completes or refuses each plan in view of the others. `only_counted` is why the model needs a counted mask."""
    planned = planned | _sharing_refusals(blocks, planned)
    takes_buffers = can_share_buffers(facts, list(_plans(planned).values()), settings)
    if not takes_buffers:
        planned |= _window_refusals(_plans(planned), settings)
    planned |= _compact_refusals(facts, _plans(planned))
    windowed = _windowed(facts, _plans(planned))
    beside_padded = any(plan.block.mask.padded for plan in _plans(planned).values())
    for node, plan in _plans(planned).items():
        plan = replace(plan, takes_buffers=takes_buffers, windowed=windowed, beside_padded=beside_padded)
        planned[node] = _with_history(plan, choose_history(plan))
    planned |= _for_the_callers_mask(facts, planned, settings, only_counted)
    if settings.static_shapes and _plans(planned):
        _require_capturable(facts, list(_plans(planned).values()), takes_buffers)
    return planned | _growing_refusals(_plans(planned))


def _plans(planned: Planned) -> dict[Node, Plan]:
    return {anchor: plan for anchor, plan in planned.items() if isinstance(plan, Plan)}


def _with_history(plan: Plan, history: History) -> Plan:
    is_compact = plan.lengths is Lengths.TOKENS and history is not History.RESTORED
    return replace(plan, history=history, form=replace(plan.form, compact_cache=is_compact))


def _for_the_callers_mask(facts: Facts, planned: Planned, settings: Settings, only_counted: str | None) -> Planned:
    plans = _plans(planned)
    if settings.static_shapes and len(plans) < len(planned):
        first = next(each for each in planned.values() if isinstance(each, Refuse))
        raise NeedsDynamicShapes(f"it needs every layer fused, and {first.found}")
    if settings.caller.counts_mask or settings.static_shapes or all(map(_goes_on_counting, plans.values())):
        obstacle = why_not_counted(facts, list(plans.values()), bool(only_counted))
        if obstacle is None:
            return {node: replace(plan, form=replace(plan.form, counted=True)) for node, plan in plans.items()}
        if settings.static_shapes and plans:
            raise NeedsDynamicShapes(f"under it the mask has a fixed width, and {obstacle}")
    return dict.fromkeys(plans, Refuse(Code.OPERATOR_FORM, only_counted)) if only_counted else {}


def restoring_refusals(
    lifted: Mapping[Node, AttentionBlock | Refusal], planned: Planned, earlier: Fusion, staying: Collection[FusedLayer]
) -> Planned:
    """Refuses every layer of a restored model, if one that is not fused again could not be left as it is.

    A layer that got the export's formula back has lost its guards. `staying` are the layers that are still operators.
    """
    plans = _plans(planned)
    again = [plan.block.existing.record for plan in plans.values() if plan.block.existing]
    left = [layer for layer in earlier.layers if layer not in again and layer not in staying]
    lost = {code for layer in left for code in layer.guards}
    written = {guard.code for plan in plans.values() for guard in guards_of(plan)}
    mixes_padding = any(padded_token_guards(layer, plan.signature) for layer in left for plan in plans.values())
    if not plans or (not mixes_padding and lost & _INPUT_GUARDS <= written):
        return {}
    first = next(each for each in (*planned.values(), *lifted.values()) if isinstance(each, Refuse | Refusal))
    found = f"this model's layers can only be fused again together, and in one of them {first.found}"
    return dict.fromkeys(plans, Refuse(Code.OPERATOR_FORM, f"{found}. Use the original export"))


def _goes_on_counting(plan: Plan) -> bool:
    """True if the original only counts its mask, and the layer takes the same masks with no node outside it."""
    rotary = plan.block.rotary
    return plan.block.counts_mask and (rotary is None or plan.form.do_rotary or rotary.positions == "input")


def _growing_refusals(plans: Mapping[Node, Plan]) -> Planned:
    """Refuses every layer, in both branches of a merged decoder, if the kernel needs a shared buffer and has none."""
    for plan in plans.values():
        needs_buffers = plan.block.has_past and plan.kernel.status(Feature.GROWING_CACHE) == "wrong"
        if needs_buffers and (plan.rejects_buffers or not plan.takes_buffers):
            reason = (
                "this model's mask could not tell that from a prefix. --shared-buffer says that it is a buffer"
                if plan.takes_buffers
                else "for that every layer must be fused, and take its lengths from a mask"
            )
            found = f"{plan.kernel.target.name} needs each past and its present in one buffer, and {reason}"
            return dict.fromkeys(plans, Refuse(Code.TARGET_FEATURE, found))
    return {}


def _require_capturable(facts: Facts, plans: list[Plan], takes_buffers: bool) -> None:
    if not takes_buffers:
        raise NeedsDynamicShapes("it needs each past and its present in one buffer, which this model cannot take")
    for block in (plan.block for plan in plans):
        if block.latent or block.pads_values or not all(is_direct(facts, block, side) for side in block.caches):
            raise NeedsDynamicShapes(
                f"the cache of '{block.label}' has another type or layout than the operator writes"
            )
    if facts.quantizes_activations:
        raise NeedsDynamicShapes("the model quantizes its activations, which GPU providers leave to the CPU")


def _sharing_refusals(blocks: Mapping[Node, AttentionBlock], planned: Planned) -> Planned:
    """Refuses the layers that share a cache, unless all of them are fused and lay it out alike."""
    plans = _plans(planned)
    refusals: Planned = {}
    for group in groups_of(blocks):
        fused = [anchor for anchor in group if anchor in plans]
        if len(fused) < len(group) or len({plans[anchor].lengths for anchor in fused}) > 1:
            found = "it shares its keys and values with a layer that cannot be given the same form"
            refusals |= dict.fromkeys(fused, Refuse(Code.SHARED_KV, found))
    return refusals


def _compact_refusals(facts: Facts, plans: Mapping[Node, Plan]) -> Planned:
    """Refuses every layer if a node for compacted tokens would stay, since the moves around it are made anew."""
    read = {plan.block.existing.node for plan in plans.values() if plan.block.existing}
    left = [node for node in facts.fused.layers if facts.fused.has(node, Trait.COMPACT) and node not in read]
    if not left:
        return {}
    found = f"the model compacts its tokens, and its layer at '{left[0].label}' cannot be written again"
    return dict.fromkeys(plans, Refuse(Code.OPERATOR_FORM, found))


def _window_refusals(plans: Mapping[Node, Plan], settings: Settings) -> Planned:
    """Refuses the layers with a window-sized cache. Its length is not the number of tokens, as other nodes expect."""
    windowed = [anchor for anchor, plan in plans.items() if plan.form.window_cache]
    needs = "needs every layer fused, with its lengths from a mask"
    if windowed and settings.options.window_cache:
        raise UsageError(f"--window-cache {needs}. `inspect` without it shows why this model is not.")
    return dict.fromkeys(windowed, Refuse(Code.CACHE_UPDATE, f"its cache is a buffer of one window, which {needs}"))


def _windowed(facts: Facts, plans: Mapping[Node, Plan]) -> frozenset[Tensor]:
    is_windowed = {state.input: True for state in facts.signature.of_kind(StateKind.WINDOWED)}
    for plan in plans.values():
        is_windowed |= {side.past.tensor: plan.form.window_cache for side in plan.block.caches if side.past}
    return frozenset(past for past, holds in is_windowed.items() if holds)


def why_not_counted(facts: Facts, plans: Sequence[Plan], is_counted_outside: bool) -> str | None:
    """Why the model cannot take a counted mask. None if no node that stays reads the mask or the tokens so far."""
    for plan in plans:
        keeps_the_count = plan.form.padding == "right" or plan.block.counts_mask
        if not (keeps_the_count and plan.form.compact_cache):
            return f"the layer at '{plan.block.label}' takes more from the mask than each row's length"
    if is_counted_outside:  # the nodes that stay were written for such a mask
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
    """The model's own tensors that the new nodes read. LongRoPE's switch is left out: it may go by the longest row."""
    yield from (operand.tensor for operand in plan.block.operands)
    rotary = plan.block.rotary
    if rotary and not plan.form.max_positions:
        yield from (rotary.cos.tensor, rotary.sin.tensor)
