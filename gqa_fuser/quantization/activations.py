"""The pass for `--precision w8a8`: 8-bit weights, and activations with a scale for each token."""

from __future__ import annotations

from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.lossy import LossyRewrite


class ActivationsPass(LossyRewrite):
    name = "weights"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.has_integer_products

    def rewrite(self) -> Model:
        raise NotImplementedError
