"""The base class of the lossy passes."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.samples import samples_of
from gqa_fuser.report import FuseReport
from gqa_fuser.runtime.releases import OLDEST, Version, parse_version, show
from gqa_fuser.runtime.targets import CPU, WEBGPU, Feature

_IN_INT8 = 4  # the accuracy_level at which a kernel may round the activations to 8 bits


class LossyRewrite(Rewrite):
    """The base of the lossy passes, which run after the exact fusion has been verified."""

    effect = Effect.LOSSY

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        self.samples = samples_of(self.decoder, settings)
        self.kernel = settings.own_kernel
        self._oldest: Version = OLDEST

    def uses(self, model: Model, *features: Feature) -> Model:
        """The model, annotated with the oldest release that has these features too."""
        own = self.decoder.facts.fusion
        before = parse_version(own.oldest_onnxruntime) if own and own.oldest_onnxruntime else OLDEST
        self._oldest = max([before, *map(self.kernel.since, features)])
        return model.annotated(oldest_onnxruntime=show(self._oldest))

    def accuracy_level(self, product: Node, is_half: bool) -> int:
        """MatMulNBits' accuracy_level for this product, as onnxruntime-genai's model builder would set it.

        With a level, the CPU provider's float16 kernel gives zeros unless its scales are constants of the node's own
        graph. They are not in a branch, nor behind the casts that the provider leaves if its optimizer is off.
        """
        target = self.kernel.target
        if is_half and (target is CPU or product.scope.owner):
            return 0
        return _IN_INT8 if target.name in (CPU.name, WEBGPU.name) else 0

    def report(self, report: FuseReport) -> FuseReport:
        before = parse_version(report.oldest_onnxruntime) if report.oldest_onnxruntime else OLDEST
        return replace(super().report(report), oldest_onnxruntime=show(max(before, self._oldest)))
