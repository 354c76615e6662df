"""The pass. It follows all that work on layers, since those expect them to read and write the model's cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gqa_fuser.analysis.given_roles import input_roles
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import Caller
from gqa_fuser.emit.shims import Shims
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lower.broadcast_inputs import TOKEN_INPUTS, UNEXPANDED, expand_rows, token_inputs
from gqa_fuser.lower.cache_layout import kept_presents, restore
from gqa_fuser.report import FuseReport, Restriction


class CallerPass(Rewrite):
    name = "caller"
    effect = Effect.NONE

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        self._restored: dict[Scope, list[Node]] = {}
        for node in facts.index.nodes():
            # Shims that the model still has could not be taken out, so they are there already.
            if facts.fused.has(node, Trait.RESTORES_CACHE) and not decoder.fusion.shims:
                self._restored.setdefault(node.scope, []).append(node)
        self._token_inputs = _restriction(self._guards(), facts, settings.caller)

    def _guards(self) -> list[bool]:
        """For each layer, and for a token region in a model with none: whether it may have guards."""
        fusion = self.decoder.fusion
        has_region = bool(fusion.selections or fusion.skips)
        return [bool(layer.form and layer.form.guard) for layer in fusion.layers] or [self.settings.guard] * has_region

    def rewrite(self) -> Model:
        facts = self.decoder.facts
        shims = Shims(facts, "caller")
        own = self.decoder.fusion
        if self._token_inputs == TOKEN_INPUTS:
            expand_rows(shims)
            own = replace(own, restrictions=tuple(dict.fromkeys((*own.restrictions, TOKEN_INPUTS))))
        for layers in self._restored.values():
            restore(shims, layers)
        if self._restored:  # the new nodes would hide which inputs are caches
            own = replace(own, inputs=own.inputs or input_roles(facts.signature))
        return shims.finish(own)

    def summary(self) -> tuple[str, ...]:
        if not any(kept_presents(node) for layers in self._restored.values() for node in layers):
            return ()
        return (
            "The cache is copied into the original's layout at every step, so that a caller may edit it. If yours "
            "only appends, --shared-buffer or a --layout saves those copies",
        )

    def report(self, report: FuseReport) -> FuseReport:
        return _with_restriction(super().report(report), self._token_inputs, self.settings.caller)


class RenewShimsPass(CallerPass):
    """Puts back the shims that the lossy passes took out. The report tells of them already."""

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return decoder.exact is not None

    def rewrite(self) -> Model:
        model = super().rewrite()
        require_valid_rewrite(model)
        return model

    def report(self, report: FuseReport) -> FuseReport:
        return report


def _restriction(guards: Sequence[bool], facts: Facts, caller: Caller) -> Restriction | None:
    """The restriction on inputs that have an entry for each new token. They are expanded only if it is enforced."""
    if not guards or not token_inputs(facts):
        return None
    return TOKEN_INPUTS if all(guards) and (caller.is_unknown or not caller.counts_mask) else UNEXPANDED


def with_token_inputs(report: FuseReport, facts: Facts, caller: Caller) -> FuseReport:
    """The report of `inspect`, with the restriction that this pass would add."""
    guards = [layer.form.guard for layer in report.layers if layer.form]
    return _with_restriction(report, _restriction(guards, facts, caller), caller)


def _with_restriction(report: FuseReport, found: Restriction | None, caller: Caller) -> FuseReport:
    if found is None:
        return report
    others = [each for each in report.restrictions if each.code != found.code]
    kept = (*report.kept_by_consumer, found.code) if found.code in caller.keeps else report.kept_by_consumer
    return replace(report, restrictions=(*others, found), kept_by_consumer=tuple(dict.fromkeys(kept)))
