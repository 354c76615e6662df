"""The pass that lifts every attention layer of a graph, after restoring the export's formulas in a fused one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gqa_fuser.decompositions.counted_positions import why_only_counted
from gqa_fuser.decompositions.decompose import expand
from gqa_fuser.decompositions.restore import restore
from gqa_fuser.ir.decoder import Analysis, Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.lift.model import lift_model


@dataclass(frozen=True)
class AsFused:
    """The graph as lifting was given it, before any layer that an earlier run wrote got the export's formula back."""

    analysis: Analysis
    only_counted: str | None = None  # why it can take no other mask than a counted one, if so
    is_all_restored: bool = False  # the plain layers got the export's formula back too

    @staticmethod
    def of(lifted: Decoder) -> AsFused:
        return lifted.analysis.shared(AsFused, lambda: AsFused(lifted.analysis))


class LiftPass(Pass):
    def run(self, plain_too: bool = False) -> Decoder:
        """`plain_too` gives every layer that an earlier run wrote the export's formula back."""
        given = self.decoder
        as_fused = AsFused(given.analysis, why_only_counted(given.facts), plain_too)
        restored = restore(given.evaluator, plain_too)
        decoder = given.rewritten_as(restored.model)
        decoder.analysis.shared(AsFused, lambda: as_fused)
        decomposed = expand(decoder.evaluator, restored)
        layers = lift_model(decoder.evaluator, decomposed, self.settings.progress)
        return replace(decoder, layers=layers)
