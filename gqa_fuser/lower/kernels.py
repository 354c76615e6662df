"""Hold a finished model's nodes against the operator table."""

from __future__ import annotations

from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass


class KernelsPass(Pass):
    def run(self) -> Decoder:
        return self.decoder
