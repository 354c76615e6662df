"""The pass. It also runs for a model that came with a quantized cache, which was taken off so that it could be read."""

from __future__ import annotations

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import CacheQuantization, Decoder
from gqa_fuser.ir.settings import CACHE_FEATURES, Settings
from gqa_fuser.quantization.kv_cache.check import verify_layer
from gqa_fuser.quantization.kv_cache.layers import layers_of, pasts_of, with_caches
from gqa_fuser.quantization.kv_cache.scales import key_scales, value_scales
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.targets import CPU


class KvCachePass(LossyRewrite):
    name = "kv_cache"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.cache_bits is not None

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        decoder = self.decoder
        self._bits = settings.cache_bits or 0
        if not decoder.fusion.layers:
            raise UsageError("--kv-cache cannot be used: no layer is fused, and only the operator reads such a cache.")
        try:
            self._layers = layers_of(decoder.facts)
        except Refuse as refuse:
            raise UsageError(f"--kv-cache cannot be used: {refuse.found}.") from refuse
        if self.kernel.target is not CPU and any(Gqa.read(node).attention_bias for node in self._layers):
            raise UsageError(f"--kv-cache cannot be used: {self.kernel.target.name} takes no bias beside it.")
        earlier = decoder.origin and decoder.origin.cache
        self._earlier = earlier if earlier and earlier.bits == self._bits and not settings.options.calibration else None
        if not self._earlier and self.samples.why_uncalibrated:
            raise UsageError(f"--kv-cache needs calibration for its scales, and {self.samples.why_uncalibrated}.")

    def rewrite(self) -> Model:
        quantized = self._earlier or CacheQuantization(self._bits, self._scales())
        return self.uses(with_caches(self.decoder.facts, self._layers, quantized), CACHE_FEATURES[self._bits])

    def _scales(self) -> dict[str, Array]:
        caches = self.samples.calibration.caches
        blocks = {block.caches[0].past.tensor.name: block for block in self.decoder.blocks if block.caches[0].past}
        scales = {}
        for node in self._layers:
            key, value = (past.name for past in pasts_of(node))
            scales[key] = key_scales(caches[key], self._bits, blocks[key])
            scales[value] = value_scales(caches[value], self._bits)
        return scales

    def check(self, rewritten: Decoder) -> None:
        for node in layers_of(rewritten.facts):
            verify_layer(rewritten.facts, node)

    def summary(self) -> tuple[str, ...]:
        scales = "with the scales that it had" if self._earlier else "with a calibrated scale for each channel"
        cost = (
            ". On the CPU that saves memory and costs time, most on long prompts" if self.kernel.target is CPU else ""
        )
        return (f"The cache has {self._bits} bits, {scales}{cost}",)
