"""The pass: make every declared dimension true."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import FuseReport


class DimensionsPass(Rewrite):
    name = "dimensions"
    effect = Effect.NONE

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.dims

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        from gqa_fuser.cleanup.dimensions.repair import repair  # late, since sympy is slow to import

        super().__init__(decoder, settings)
        self._repaired = repair(decoder.facts, settings.config)

    def rewrite(self) -> Model:
        return self._repaired.model

    def check(self, rewritten: Decoder) -> None:
        """Only declarations change, so the inputs and outputs have to be the same ones."""
        if rewritten.model.interface != self.decoder.model.interface:
            raise VerificationError("Repairing the dimensions changed the interface. This is a fault in gqa-fuser.")

    def report(self, report: FuseReport) -> FuseReport:
        return replace(super().report(report), dims=self._repaired.findings)
