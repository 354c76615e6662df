"""The pass. It also runs for a model that came with a quantized cache, which was taken off so that it could be read."""

from __future__ import annotations

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder, Request
from gqa_fuser.ir.precision import BITS
from gqa_fuser.options import Options
from gqa_fuser.quantization.calibration import CacheQuantization, Samples
from gqa_fuser.quantization.kv_cache.check import verify_layer
from gqa_fuser.quantization.kv_cache.layers import layers_of, pasts_of, with_caches
from gqa_fuser.quantization.kv_cache.scales import key_scales, value_scales
from gqa_fuser.quantization.lossy import LossyPass, require_feature
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.releases import show
from gqa_fuser.runtime.session import INSTALLED
from gqa_fuser.runtime.targets import CPU, Feature

FEATURES = {8: Feature.QUANTIZED_CACHE, 4: Feature.QUANTIZED_CACHE_4_BITS}


class KvCachePass(LossyPass):
    name = "kv_cache"

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        if options.kv_cache not in BITS:
            return False
        require_feature(options, FEATURES[BITS[options.kv_cache]], f"--kv-cache {options.kv_cache}")
        needed = Kernel(CPU, None).since(Feature.QUANTIZED_CACHE)
        if options.verify and needed > INSTALLED:
            raise UsageError(f"--kv-cache cannot be verified before onnxruntime {show(needed)}. Upgrade it.")
        return True

    def __init__(self, subject: Decoder, request: Request, samples: Samples) -> None:
        super().__init__(subject, request, samples)
        self._bits = BITS[request.options.kv_cache or ""]
        try:
            self._layers = layers_of(subject.facts)
        except Refuse as refuse:
            raise UsageError(f"--kv-cache cannot be used: {refuse.found}.") from refuse
        if self.kernel.target is not CPU and any(Gqa.read(node).attention_bias for node in self._layers):
            raise UsageError(f"--kv-cache cannot be used: {self.kernel.target.name} takes no bias beside it.")
        earlier = samples.cache_before
        self._earlier = earlier if earlier and earlier.bits == self._bits and not request.options.calibration else None
        if not self._earlier and samples.why_uncalibrated:
            raise UsageError(f"--kv-cache needs calibration for its scales, and {samples.why_uncalibrated}.")

    def rewrite(self) -> Model:
        quantized = self._earlier or CacheQuantization(self._bits, self._scales())
        return self.uses(with_caches(self.subject.facts, self._layers, quantized), FEATURES[self._bits])

    def _scales(self) -> dict[str, Array]:
        caches = self.samples.calibration.caches
        scales = {}
        for node in self._layers:
            key, value = (past.name for past in pasts_of(node))
            scales[key] = key_scales(caches[key], self._bits, self.samples.attention[key])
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
