"""The pass that lifts every attention layer of a graph. It adds to the analysis, and changes no node."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.decompositions.decompose import expand
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.lift.model import lift_model


class LiftPass(Pass):
    def run(self) -> Decoder:
        evaluator = self.decoder.evaluator
        return replace(self.decoder, layers=lift_model(evaluator, expand(evaluator), self.settings.progress))
