"""The pass: make every declared dimension true."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.cleanup.dimensions.repair import repair
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder, Pass, Request
from gqa_fuser.options import Options
from gqa_fuser.report import FuseReport


class DimensionsPass(Pass):
    name = "dimensions"

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.dims

    def __init__(self, subject: Decoder, request: Request) -> None:
        super().__init__(subject, request)
        self._repaired = repair(subject.facts, request.config)

    def rewrite(self) -> Model:
        return self._repaired.model

    def check(self, rewritten: Decoder) -> None:
        """Only declarations change, so the inputs and outputs have to be the same ones."""
        if rewritten.model.interface != self.subject.model.interface:
            raise VerificationError("Repairing the dimensions changed the interface. This is a fault in gqa-fuser.")

    def report(self, report: FuseReport) -> FuseReport:
        return replace(super().report(report), dims=self._repaired.findings)
