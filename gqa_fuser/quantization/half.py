"""The pass for half precision. It plans which parts of a graph can have it, and converts those."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import CONVOLUTIONS, GQA, LOOKUPS, MATRIX_PRODUCTS, MS
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import NothingToConvert
from gqa_fuser.ir.settings import CacheSharing, Settings
from gqa_fuser.quantization import half_summary
from gqa_fuser.quantization.half_attention import AttentionPlan, describe, is_outside, kept_wide, plan_attention
from gqa_fuser.quantization.half_constants import Constants
from gqa_fuser.quantization.half_convert import HalfConverter
from gqa_fuser.quantization.half_interface import Interface, find_interface, sources_of
from gqa_fuser.quantization.half_kernels import HalfKernels
from gqa_fuser.quantization.half_plan import HalfPlan, Limits
from gqa_fuser.quantization.half_ranges import Ranges
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.runtime.operators import type_name
from gqa_fuser.runtime.releases import OLDEST, parse_version
from gqa_fuser.runtime.targets import Feature

_FLOAT = TensorProto.FLOAT
_ON_INTEGERS = MS + "MatMulIntegerToFloat"


class HalfPass(LossyRewrite):
    name = "precision"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.half_type is not None

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = self.decoder.facts
        self._dtype = settings.half_type or _FLOAT
        self._types = _computing_types(facts)
        self._kernels = HalfKernels(facts, settings.kernel, self._dtype)
        self._summary: tuple[str, ...] = ("The model is in half precision already",)
        option = f"--precision {settings.options.precision}"
        if _FLOAT in self._types:
            if facts.quantizes_activations or any(node.op == _ON_INTEGERS for node in facts.index.nodes()):
                raise UsageError("A model that quantizes its activations needs float32 for them. Convert its original.")
            if not self._kernels.kernel.runs("Cast", self._dtype, facts.index.model.opset):
                raise UsageError(f"{option} cannot be used: no Cast to that type runs on the target. Use another one.")
        elif not self._types and not settings.weight_bits:
            raise NothingToConvert(f"{option} finds no weights of a float type to convert.")
        elif self._types != {self._dtype} and not settings.weight_bits:
            raise UsageError(f"{option} converts from float32. Export the model in that.")

    def rewrite(self) -> Model:
        if _FLOAT not in self._types:
            return self.decoder.model
        facts, settings = self.decoder.facts, self.settings
        ranges = self._ranges()
        ends = find_interface(facts, self.exact.facts)
        layers = [node for node in facts.index.nodes() if node.op == GQA and facts[node.output].dtype == _FLOAT]
        attention = plan_attention(facts, layers, ends.caches, ranges, settings)
        halves, wide_ends = self._split(ends, attention, ranges)
        interface = {tensor for tensors in halves.values() for tensor in tensors}
        limits = self._limits(ranges)
        plan = HalfPlan(facts, limits, interface, attention)
        name = type_name(self._dtype)
        self._summary = (
            half_summary.headline(list(halves), plan.wide, name),
            *half_summary.of_attention(attention, bool(ends.caches)),
            *wide_ends,
            *half_summary.of_nodes(plan.wide, ranges, self._kernels.kernel.target.name, name),
        )
        return HalfConverter(facts, plan, limits.constants, self._dtype, self.accuracy_level).convert(interface)

    def _limits(self, ranges: Ranges | None) -> Limits:
        settings, model = self.settings, self.decoder.model
        release = settings.options.ort_version or self.decoder.fusion.oldest_onnxruntime
        oldest = settings.kernel.at(parse_version(release) if release else OLDEST)
        constants = Constants(model.weights, self._dtype)
        return Limits(self._kernels, constants, ranges, kept_wide(settings), not oldest.can(Feature.HALF_SKIP_NORM))

    def _ranges(self) -> Ranges | None:
        """None for bfloat16, which has the range of float32. All precisions of one graph share them."""
        if self._dtype != TensorProto.FLOAT16:
            return None
        exact = self.exact
        return exact.shared(Ranges, lambda: Ranges(exact.facts, self.samples, self.settings.options))

    def _split(
        self, ends: Interface, attention: AttentionPlan, ranges: Ranges | None
    ) -> tuple[dict[str, frozenset[Tensor]], list[str]]:
        """The inputs and outputs that become half, by what they are called, and a sentence on each of the others."""
        settings = self.settings
        caches = frozenset() if attention.why_wide else ends.caches
        # transformers.js has one type for all caches in its config, and only a merged decoder feeds these to itself.
        converts_cross = caches and settings.options.layout == "transformers.js" and self.decoder.facts.signature.branch
        candidates = {
            "cross-attention cache": ends.cross_caches if converts_cross else frozenset(),
            "recurrent states": frozenset() if settings.cache_sharing is CacheSharing.KEEPS_TYPE else ends.recurrent,
            "logits": ends.logits,
        }
        halves = {"cache": caches} if caches else {}
        sentences = []
        for what, tensors in candidates.items():
            outputs = [each for each in self.decoder.facts.index.main.outputs if each in tensors]
            sources = [source for output in outputs for source in sources_of(output) if source.producer]
            misfit = next((each for each in sources if ranges and is_outside(each, ranges)), None)
            if ranges and misfit:
                why = describe(ranges.room(misfit, with_masks=False))
                sentences.append(f"Float32 is kept for the {what}, since '{misfit.name}' {why}")
            elif tensors:
                halves[what] = tensors
        return halves, sentences

    def summary(self) -> tuple[str, ...]:
        return self._summary


def _computing_types(facts: Facts) -> set[int]:
    """The float types of the fused layers or, without any, of the products, or else of the embedding tables."""
    nodes = facts.index.nodes()
    for operators in ({GQA}, MATRIX_PRODUCTS | CONVOLUTIONS):
        own = [node.output for node in nodes if node.op in operators and facts.reads(node.output)]
        types = {facts[tensor].dtype for tensor in own if facts.is_data(tensor)} or {facts[each].dtype for each in own}
        if types:
            return types
    results = [node.output for node in nodes if node.op in LOOKUPS or facts.is_data(node.output)]
    return {facts[tensor].dtype for tensor in results} & FLOATS
