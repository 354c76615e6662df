"""The pass that plans each lifted layer, writes it as GroupQueryAttention, and checks it."""

from __future__ import annotations

import gc
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from gqa_fuser.analysis.given_roles import input_roles
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.decompositions.restore import has_standard_caches
from gqa_fuser.decompositions.stacked_rotary import require_one_rotary_table
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.fusion import Fusion
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import Analysis, Decoder
from gqa_fuser.ir.passes import NothingToWrite, Rewrite
from gqa_fuser.ir.settings import DEFAULT_POSITIONS, Settings
from gqa_fuser.lift.lift_pass import AsFused, LiftPass
from gqa_fuser.lift.model import with_role_advice
from gqa_fuser.lower import describe
from gqa_fuser.lower.check import LayerVerifier, require_feedable
from gqa_fuser.lower.config_check import disagreements
from gqa_fuser.lower.hazards import find_hazards
from gqa_fuser.lower.longrope import find_angle_change
from gqa_fuser.lower.model_plan import fit_together, restoring_refusals
from gqa_fuser.lower.nodes.emit import emit
from gqa_fuser.lower.plan import Plan, plan_layer
from gqa_fuser.lower.recording import is_kept, layer_record
from gqa_fuser.lower.remedies import remedy
from gqa_fuser.lower.restrictions import PADDED_BATCH, restrictions_of, without_repeats
from gqa_fuser.lower.short_masks import short_masks
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import FuseReport, Hazard, Layer, Refusal, Restriction
from gqa_fuser.runtime.releases import show
from gqa_fuser.runtime.targets import STATIC_SHAPE_SWITCHES, Feature

_logger = logging.getLogger(__name__)
_UNDESCRIBED = (Code.NOT_CAUSAL, Code.MASK_INPUT, Code.PADDING_LEAK, Code.SHARED_KV)  # as JSON schema 1 has them


class AttentionPass(Rewrite):
    name = "attention"

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        self._facts = decoder.facts
        self._evaluator = decoder.evaluator
        self._plans: dict[int, Plan] = {}  # by the layer's index
        self._verification: str | None = None
        self._remedies: dict[str, str | None] = {}  # by what a refusal has found
        self._as_fused = AsFused.of(decoder).analysis
        lifted = decoder.layers
        earlier = self._earlier = self._as_fused.model.fusion
        self._lifted = {
            anchor: replace(each, was_counting=bool(earlier and earlier.counts_mask))
            for anchor, each in lifted.items()
            if isinstance(each, AttentionBlock)
        }
        blocks = list(self._lifted.values())
        self._settings = _with_defaults(_as_before(settings, earlier, blocks), decoder.facts, blocks)
        self._short_masks = short_masks(self._evaluator, blocks)
        self._angle_change = (
            find_angle_change(self._facts, blocks, settings.config) if settings.caller.counts_mask else None
        )
        planned = {anchor: self._planned(block) for anchor, block in self._lifted.items()}
        planned = fit_together(self._facts, self._lifted, planned, self._settings, AsFused.of(decoder).only_counted)
        if earlier and self._is_restored:
            planned |= restoring_refusals(lifted, planned, earlier, decoder.fusion.layers)
        self._layers: list[Layer] = []
        for index, (anchor, found) in enumerate(lifted.items()):
            if isinstance(found, Refusal):
                layer = Layer(index, found.node, "refused", refusal=found)
            else:
                layer = self._layer(index, anchor, planned[anchor])
            self._layers.append(replace(layer, branch="/".join(anchor.scope.branch) or None))
        # All or none: rewriting a layer changes sizes that the guards of the others read.
        is_same = all(is_kept(plan, earlier.caller if earlier else None) for plan in self._plans.values())
        if is_same and not (self._is_restored and earlier and len(self._plans) < len(earlier.layers)):
            for index in self._plans:
                self._layers[index] = replace(self._layers[index], status="kept")
        self._to_write = {layer.index: self._plans[layer.index] for layer in self._layers if layer.status == "fused"}
        if settings.options.shared_buffer:
            self._require_buffers()

    @property
    def _is_restored(self) -> bool:
        """True if the layers were lifted from a copy of the model that has the export's formulas back."""
        return self._as_fused is not self.decoder.analysis

    def _require_buffers(self) -> None:
        plans = list(self._plans.values())
        if any(plan.block.has_past for plan in plans) and not self._takes_buffers:
            raise UsageError(
                "--shared-buffer cannot be used: it needs every layer fused, with its lengths from a mask and a cache "
                "that only the operator writes. Leave it out."
            )

    @property
    def _takes_buffers(self) -> bool:
        plans = list(self._plans.values())
        if any(plan.rejects_buffers for plan in plans):
            return False
        return any(plan.takes_buffers for plan in plans) or describe.fills_static_caches(self._facts, plans)

    def _planned(self, block: AttentionBlock) -> Plan | Refuse:
        try:
            plan = self._plan(block)
            require_feedable(self._evaluator, plan)
        except Refuse as refuse:
            return refuse
        return replace(plan, short_masks=self._short_masks, angle_change=self._angle_change)

    def _layer(self, index: int, anchor: Node, plan: Plan | Refuse) -> Layer:
        block = self._lifted[anchor]
        if isinstance(plan, Refuse):
            _logger.debug("layer '%s' is left [%s]: %s", block.label, plan.code, plan.found)
            refusal = with_role_advice(self._facts, anchor, plan)
            if plan.found not in self._remedies:  # layers are mostly refused alike
                self._remedies[plan.found] = remedy(block, self._facts.signature, self._settings)
            refusal = replace(refusal, advice=self._remedies[plan.found] or refusal.advice)
            attention = None if plan.code in _UNDESCRIBED else describe.describe(block)
            return Layer(index, block.label, "refused", attention, refusal=refusal)
        self._plans[index] = plan
        return Layer(index, block.label, "fused", describe.describe(plan.block), plan.form, notes=plan.notes)

    def _plan(self, block: AttentionBlock) -> Plan:
        require_one_rotary_table(self.settings.config, self._facts)
        try:
            return plan_layer(block, self._facts.signature, self._settings, self.settings.config)
        except UsageError as error:
            if self.settings.writes or not block.existing:
                raise
            # `inspect` is there to say what a target makes of an existing node, even if it has no kernel for its type.
            raise Refuse(Code.PRECISION, str(error)) from error

    def run(self) -> Decoder:
        if self._leaves_an_earlier_node:
            given = replace(self.decoder, analysis=Analysis(self._as_fused.model, self._as_fused.analyse))
            return AttentionPass(LiftPass(given, self.settings).run(plain_too=True), self.settings).run()
        if self._hazards or self._has_lost_its_positions or not (self._plans or self._is_for_other_passes):
            raise NothingToWrite(self.report(self.decoder.report))
        after = super().run()
        is_changed = after.is_changed if self._to_write else self.decoder.is_changed
        blocks = tuple(plan.block for plan in self._plans.values())
        return replace(after, blocks=blocks, is_changed=is_changed, refusal=None if blocks else after.report)

    @property
    def _leaves_an_earlier_node(self) -> bool:
        """True if a node that an earlier run wrote is understood, is not fused again, and can become standard nodes."""
        again = {plan.block.existing.node for plan in self._plans.values() if plan.block.existing}
        lifted = {block.existing.node for block in self._lifted.values() if block.existing}
        earlier = set(self._facts.fused.layers)
        if earlier <= again or not earlier <= lifted or AsFused.of(self.decoder).is_all_restored:
            return False
        return has_standard_caches(self._as_fused.facts, windows_may_grow=self.settings.options.window_cache is False)

    @property
    def _has_lost_its_positions(self) -> bool:
        """True if a node that was written for a counted mask would stay, beside positions that no longer are."""
        return self._is_restored and self.decoder.fusion.is_counted and len(self._plans) < len(self._layers)

    @property
    def _is_for_other_passes(self) -> bool:
        """True if the other passes are to run although no layer is fused, and none was by an earlier run."""
        earlier = self._earlier or Fusion()
        return self._settings.asks_for_more_than_attention and not (earlier.layers or earlier.counts_mask)

    @cached_property
    def _hazards(self) -> tuple[Hazard, ...]:
        """The hazards of the model's GroupQueryAttention nodes. For `fuse`, only of the nodes that would remain."""
        switch = STATIC_SHAPE_SWITCHES.get(self._settings.kernel.target.name)
        is_configured = not self.settings.writes and switch and self.settings.config.provider_option(switch)
        facts = self._facts if self.settings.writes and self._to_write else self._as_fused.facts
        found = find_hazards(facts, self._settings.kernel, bool(is_configured) or self._settings.static_shapes)
        if self.settings.writes:
            for plan in self._to_write.values():
                if plan.block.existing:
                    found.pop(plan.block.existing.node, None)
        return tuple(hazard for hazards in found.values() for hazard in hazards)

    def rewrite(self) -> Model:
        self.settings.progress("Rewriting", 0, 1)
        others_read_padding = len(self._plans) < len(self._layers) or self._facts.quantizes_activations
        emitted = emit(self._evaluator, list(self._to_write.values()), clear_padding=others_read_padding)
        outputs = dict(zip(self._to_write, emitted.outputs, strict=True))
        layers = []
        for index, plan in self._plans.items():
            existing = plan.block.existing
            output = existing.node.output.name if existing and index not in outputs else outputs[index]
            layers.append(layer_record(plan, output))
        written = replace(self._fusion, layers=tuple(layers))
        has_switch = any(plan.block.rotary and plan.block.rotary.switch for plan in self._plans.values())
        has_odd_masks = bool(self._facts.signature.unsized)  # one of which could pass for the padding mask
        has_adapters = any(plan.has_adapters for plan in self._plans.values())
        if has_adapters or written.is_counted or has_switch or has_odd_masks:
            written = replace(written, inputs=input_roles(self._facts.signature))
        return replace(emitted.model if self._to_write else self._as_fused.model, fusion=written)

    def check(self, rewritten: Decoder) -> None:
        verifier = LayerVerifier(self._evaluator, Evaluator(rewritten.facts), self._fusion.shared_buffer)
        for done, (index, plan) in enumerate(self._to_write.items()):
            self.settings.progress("Verifying", done, len(self._to_write))
            self._layers[index] = replace(self._layers[index], error=verifier.verify(plan))
            self._verification = verifier.method
            gc.collect(1)  # the layer's cuts are in cycles, which would keep its weights in memory

    def summary(self) -> tuple[str, ...]:
        context = self._fusion.max_positions or self.settings.config.max_positions or DEFAULT_POSITIONS
        return tuple(describe.window_savings(list(self._plans.values()), context))

    def report(self, report: FuseReport) -> FuseReport:
        plans = list(self._plans.values())
        keeps = self.settings.caller.keeps if self._fusion.caller == self.settings.caller.name else ()
        errors = [layer.error for layer in self._layers if layer.error is not None]
        warnings = [
            *disagreements(self.settings.config, list(self._lifted.values())),
            *describe.warnings(self._facts, plans, self._settings.kernel),
        ]
        return replace(
            super().report(report),
            target=self._settings.kernel.target.name,
            layers=tuple(self._layers),
            oldest_onnxruntime=self._fusion.oldest_onnxruntime,
            newest_onnxruntime=self._fusion.newest_onnxruntime,
            max_positions=self._fusion.max_positions,
            max_positions_source=self._tightest.bound_source if self._tightest else None,
            shared_buffer=self._fusion.shared_buffer,
            restrictions=self._fusion.restrictions,
            caller=self._fusion.caller,
            kept_by_consumer=tuple(each.code for each in self._fusion.restrictions if each.code in keeps),
            hazards=self._hazards,
            warnings=(*report.warnings, *warnings),
            max_error=max(errors, default=None),
            verification=self._verification,
        )

    @cached_property
    def _tightest(self) -> Plan | None:
        """The plan with the shortest rotary table."""
        bounded = [plan for plan in self._plans.values() if plan.form.max_positions]
        return min(bounded, key=lambda plan: plan.form.max_positions or 0, default=None)

    @cached_property
    def _fusion(self) -> Fusion:
        """The annotations of the model as a whole, without those of its layers."""
        plans = list(self._plans.values())
        kernel = self._settings.kernel
        earlier = self._earlier
        oldest = max([describe.oldest_release(self._facts), *(plan.oldest for plan in plans)])
        newest = min((plan.newest for plan in plans if plan.newest), default=None)
        return Fusion(
            target=kernel.target.name,
            oldest_onnxruntime=show(oldest) if plans else None,
            newest_onnxruntime=show(newest) if newest else None,
            max_positions=self._tightest.form.max_positions if self._tightest else None,
            shared_buffer=kernel.can(Feature.SHARED_BUFFER) and self._takes_buffers,
            restrictions=self._restrictions(),
            roles={tensor.name: role.value for tensor, role in self._facts.signature.stated.items()},
            layers=(),
            lean=bool(earlier and earlier.lean),
            caller=self.settings.caller.name,
            input_ignores_positions=any(plan.input_ignores_positions for plan in plans),
            angle_change=self._angle_change.length if self._angle_change else None,
        )

    def _restrictions(self) -> tuple[Restriction, ...]:
        """The restrictions of the planned layers. Layers that are kept have those that the earlier run gave them."""
        earlier = self._earlier
        if earlier and self._plans and not self._to_write:
            return _without_the_layouts(earlier)
        return without_repeats([each.describe(plan) for plan in self._plans.values() for each in restrictions_of(plan)])


def _without_the_layouts(earlier: Fusion) -> tuple[Restriction, ...]:
    """The earlier run's restrictions, without the one that a layout added. Its guard has been taken out."""
    return tuple(each for each in earlier.restrictions if each.code != PADDED_BATCH)


def _as_before(settings: Settings, earlier: Fusion | None, blocks: Collection[AttentionBlock]) -> Settings:
    """The settings, with any option that the earlier run needed to fuse a layer and that is not given now."""
    options = settings.options
    if options.pad_values is None and any(block.pads_values and block.existing for block in blocks):
        settings = settings.with_options(pad_values=True)
    is_same_target = earlier is not None and earlier.target == settings.kernel.target.name
    if earlier and is_same_target and options.ort_version is None and not all(form.causal for form in earlier.forms):
        settings = settings.with_options(ort_version=earlier.oldest_onnxruntime)
    return settings


def _with_defaults(settings: Settings, facts: Facts, blocks: Collection[AttentionBlock]) -> Settings:
    """The settings, with a padding that keeps the kind of cache that the original has, unless one is given."""
    options = settings.options
    if options.padding is not None:
        return settings
    has_windows = facts.signature.of_kind(StateKind.WINDOWED) and facts.fusion is None
    if has_windows and options.window_cache is not False:
        return settings.with_options(padding="right")
    if not settings.caller.is_unknown or settings.caller.counts_mask or not any(block.counts_mask for block in blocks):
        return settings
    # do_rotary would raise on positions that the original took as they came.
    reads_positions = any(block.rotary and block.rotary.positions == "input" for block in blocks)
    do_rotary = False if reads_positions and options.do_rotary is None else options.do_rotary
    return settings.with_options(padding="compact", do_rotary=do_rotary)
