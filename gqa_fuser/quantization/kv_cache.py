"""The pass for `--kv-cache`: a KV cache in 8 or 4 bits, with a scale for each channel.

It also runs for a model that came with a quantized cache, whose quantization was taken off so that it could be read.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import UsageError, VerificationError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import CacheQuantization, Decoder
from gqa_fuser.ir.settings import CACHE_FEATURES, CacheSharing, Settings
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.runtime.gqa import SLOTS, Gqa
from gqa_fuser.runtime.session import CannotRun, small_session
from gqa_fuser.runtime.targets import CPU

TYPES = {8: TensorProto.INT8, 4: TensorProto.UINT8}
_PER_CHANNEL = b"PER_CHANNEL"

_HEADROOM = 1.25  # for values that are larger than any of the few that were seen
# Fractions of the largest value to clip at. With 4 bits, resolution is worth some clipping.
_CLIPS = np.linspace(0.4, _HEADROOM, 18)
_LEAST_SCALE = 1e-8

_PAST = 5
_NEW = 3
_TOLERANCE = 5e-4
_OPSET = 17
_IR_VERSION = 8
_RESULTS = ("context", "keys", "values")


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
        if settings.cache_sharing is not CacheSharing.ALONE:
            raise UsageError(
                "--kv-cache cannot be used: another graph shares this cache, and would not get the same scales. Give a "
                "merged decoder, or this graph in a folder of its own."
            )
        try:
            self._layers = layers_of(decoder.facts)
        except Refuse as refuse:
            raise UsageError(f"--kv-cache cannot be used: {refuse.found}.") from refuse
        if self.kernel.target is not CPU and any(Gqa.read(node).attention_bias for node in self._layers):
            raise UsageError(f"--kv-cache cannot be used: {self.kernel.target.name} takes no bias beside it.")
        if any(Gqa.read(node).qk_output for node in self._layers):
            raise UsageError("--kv-cache cannot be used: the model outputs its attention weights.")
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


def layers_of(facts: Facts) -> list[Node]:
    """The GroupQueryAttention nodes. Refuses unless each has a cache of its own, straight from input to output."""
    layers = [node for node in facts.index.nodes() if node.op == GQA]
    for node in layers:
        gqa = Gqa.read(node)
        for past, present in zip((gqa.past_key, gqa.past_value), (*node.outputs, None, None)[1:3], strict=True):
            if past is None or present is None or node.scope.owner or not (past.is_input and present.is_output):
                raise Refuse(Code.CACHE_UPDATE, f"the cache of '{node.label}' is not just an input and an output")
            if _value_readers(past) != [node] or _value_readers(present):
                raise Refuse(Code.CACHE_UPDATE, f"other nodes read the cache of '{node.label}' too")
    if 2 * len(layers) != len(facts.signature.caches) + len(facts.signature.static):
        raise Refuse(Code.CACHE_UPDATE, "some layer's cache is not the operator's")
    return layers


def _value_readers(tensor: Tensor) -> list[Node]:
    return [node for node in tensor.consumers if tensor in node.value_reads]


def pasts_of(node: Node) -> list[Tensor]:
    gqa = Gqa.read(node)
    return [past for past in (gqa.past_key, gqa.past_value) if past]


def head_size(facts: Facts, node: Node) -> int:
    return int(facts[node.output].dims[-1] // Gqa.read(node).num_heads)


def quantizing(gqa: Gqa[str], bits: int, key_scale: str, value_scale: str) -> Gqa[str]:
    gqa = replace(gqa, k_quant_type=_PER_CHANNEL, v_quant_type=_PER_CHANNEL)
    return replace(gqa, k_scale=key_scale, v_scale=value_scale, kv_cache_bit_width=bits)


def unquantized(gqa: Gqa[str]) -> Gqa[str]:
    gqa = replace(gqa, k_quant_type=Gqa.k_quant_type, v_quant_type=Gqa.v_quant_type)
    return replace(gqa, k_scale=None, v_scale=None, kv_cache_bit_width=0)


def with_caches(facts: Facts, layers: list[Node], quantized: CacheQuantization | None) -> Model:
    """The model with its caches quantized like this or, given None, in the layers' own float type."""
    index = facts.index
    b = Builder(index.model.opset, index.names, "gqa_fuser/kv_cache")
    declared: dict[str, tuple[int, int]] = {}
    for node in layers:
        gqa = unquantized(Gqa.read(node).with_inputs(node.proto.input))
        stored = (facts[node.output].dtype, head_size(facts, node))
        if quantized:
            scales = [b.argument(quantized.scales[past.name][None, :, None]) for past in pasts_of(node)]
            gqa = quantizing(gqa, quantized.bits, *scales)
            stored = (TYPES[quantized.bits], stored[1] * quantized.bits // 8)

        gqa.write(b, node.proto.output, node.proto.name)
        declared |= dict.fromkeys([*(past.name for past in pasts_of(node)), *node.proto.output[1:3]], stored)
    model = splice(index, {index.main: b.finish()})
    graph = model.proto.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in declared:
            value.type.tensor_type.elem_type, size = declared[value.name]
            for dim in value.type.tensor_type.shape.dim[3:]:
                dim.dim_value = size
    return model


def read_quantized(facts: Facts) -> CacheQuantization | None:
    """The model's cache quantization. None unless all layers have one of the same width that can be written again."""
    if not any(node.op == GQA and Gqa.read(node).has_quantized_cache for node in facts.index.nodes()):
        return None
    with attempt("to read the quantized caches"):
        layers = layers_of(facts)
        widths = {Gqa.read(node).kv_cache_bit_width for node in layers}
        if len(widths) > 1:
            raise Refuse(Code.OPERATOR_FORM, "the layers are quantized in different ways")
        return CacheQuantization(
            widths.pop(), {name: scale for node in layers for name, scale in _stored_scales(facts, node).items()}
        )
    return None


def _stored_scales(facts: Facts, node: Node) -> dict[str, Array]:
    gqa = Gqa.read(node)
    if not facts[node.output].is_sized:
        raise Refuse(Code.OPERATOR_FORM, f"the head size of '{node.label}' is not known")
    shape = (gqa.kv_num_heads, head_size(facts, node))
    scales = {}
    for past, scale in zip(pasts_of(node), (gqa.k_scale, gqa.v_scale), strict=True):
        if scale is None or scale.stored is None or facts[past].dtype != TYPES.get(gqa.kv_cache_bit_width):
            raise Refuse(Code.OPERATOR_FORM, f"the cache of '{node.label}' is not whole numbers times constant scales")
        values = facts.index.model.weights.array(scale.stored)
        if values.size not in (1, math.prod(shape)):
            raise Refuse(Code.OPERATOR_FORM, f"'{scale.name}' has no scale for each channel")
        scales[past.name] = np.resize(values, shape)
    return scales


def key_scales(keys_bgtd: Array, bits: int, block: AttentionBlock) -> Array:
    """The scale of each key channel.

    RoPE can rotate a pair's whole length into either channel, so that is its range.
    """
    if block.rotary is None and not block.rotary_left:
        return value_scales(keys_bgtd, bits)
    size = keys_bgtd.shape[-1]
    if block.rotary is None:  # the rotary is not proven, so any two channels may be a pair
        largest_g1 = np.abs(keys_bgtd).max(axis=(0, 2, 3))[:, None]
        return _scales(np.repeat(largest_g1 * np.sqrt(2), size, axis=1), bits)
    dims = block.rotary.dims
    rotated = np.arange(dims)
    partners = rotated ^ 1 if block.rotary.interleaved else (rotated + dims // 2) % dims
    reach_bgtd = np.abs(keys_bgtd)
    reach_bgtd[..., :dims] = np.hypot(keys_bgtd[..., :dims], keys_bgtd[..., partners])
    return value_scales(reach_bgtd, bits)


def value_scales(values_bgtd: Array, bits: int) -> Array:
    """The scale of each channel, from calibration's values. With 4 bits, the clipping with the least error wins."""
    largest_gd = np.abs(values_bgtd).max(axis=(0, 2))
    if bits == 8:
        return _scales(largest_gd * _HEADROOM, bits)
    candidates_cgd = np.stack([_scales(largest_gd * clip, bits) for clip in _CLIPS])
    errors_cgd = np.stack([_error(values_bgtd, scales_gd, bits) for scales_gd in candidates_cgd])
    return np.asarray(np.take_along_axis(candidates_cgd, errors_cgd.argmin(axis=0)[None], axis=0)[0])


def whole_numbers(values_bgtd: Array, scales_gd: Array, bits: int) -> Array:
    """Round values to the cache's integers, as the kernel does."""
    return np.asarray(np.rint(values_bgtd / scales_gd[:, None]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def _scales(limits_gd: Array, bits: int) -> Array:
    return np.asarray(np.maximum(limits_gd / (2 ** (bits - 1) - 1), _LEAST_SCALE), np.float32)


def _error(values_bgtd: Array, scales_gd: Array, bits: int) -> Array:
    restored_bgtd = whole_numbers(values_bgtd, scales_gd, bits) * scales_gd[:, None]
    return np.asarray(np.square(restored_bgtd - values_bgtd).sum(axis=(0, 2)))


def verify_layer(facts: Facts, node: Node) -> None:
    """Check a node with a quantized cache against attention over the dequantized cache, which must agree.

    It uses the node's own attributes and scales, on random operands of the size that those scales expect.
    """
    try:
        error = _KernelTrial(facts, node).error()
    except CannotRun as failure:
        raise VerificationError(f"The quantized cache of '{node.label}' does not run: {failure}.") from failure
    if not error <= _TOLERANCE:
        raise VerificationError(
            f"With a quantized cache, '{node.label}' is off by {error:.1e} from attention over the dequantized one. "
            "Nothing was written."
        )


class _KernelTrial:
    def __init__(self, facts: Facts, node: Node) -> None:
        read = Gqa.read(node)
        self._size = head_size(facts, node)
        self._bits = read.kv_cache_bit_width
        self._random = np.random.default_rng(0)
        stored = [scale.stored for scale in (read.k_scale, read.v_scale) if scale]
        self._scales = [facts.index.model.weights.array(each)[0, :, 0] for each in stored if each is not None]
        # Rotary, norms and the bias come before or after the cache, and the fusion's own check has covered them.
        self._gqa = replace(read.with_inputs([]), do_rotary=0, rotary_interleaved=0, sliding_window_cache=0)

    def error(self) -> float:
        gqa = self._gqa
        pasts = [self._numbers(_PAST) for _ in self._scales]
        news = [(self._numbers(_NEW) + self._noise(_NEW)) * scales[:, None] for scales in self._scales]
        query = (
            self._random.standard_normal((1, _NEW, gqa.num_heads * self._size)) / self._scales[0].max() / 2**self._bits
        )
        given = {"query": query, "k_scale": self._scales[0], "v_scale": self._scales[1]}
        context, *presents = self._run(gqa, given, news, [self._packed(past) for past in pasts])

        rounded = [whole_numbers(new, scales, self._bits) for new, scales in zip(news, self._scales, strict=True)]
        caches = [np.concatenate(pair, axis=2) for pair in zip(pasts, rounded, strict=True)]
        if not all(
            np.array_equal(present, self._packed(cache)) for present, cache in zip(presents, caches, strict=True)
        ):
            return np.inf
        floats = [cache * scales[:, None] for cache, scales in zip(caches, self._scales, strict=True)]
        old, new = ([each[:, :, part] for each in floats] for part in (slice(_PAST), slice(_PAST, None)))
        expected, *_ = self._run(unquantized(gqa), {"query": query}, new, old)
        return float(np.abs(context - expected).max() / np.abs(expected).max())

    def _numbers(self, tokens: int) -> Array:
        shape = (1, self._gqa.kv_num_heads, tokens, self._size)
        return self._random.integers(-(2 ** (self._bits - 1)), 2 ** (self._bits - 1), shape)

    def _noise(self, tokens: int) -> Array:
        """Random fractions that stay clear of ties, which may be rounded either way."""
        return self._random.uniform(-0.4, 0.4, (1, self._gqa.kv_num_heads, tokens, self._size))

    def _packed(self, numbers: Array) -> Array:
        if self._bits == 8:
            return numbers.astype(np.int8)
        nibbles = (numbers + 8).astype(np.uint8)
        return np.asarray(nibbles[..., ::2] | (nibbles[..., 1::2] << 4))

    def _run(self, gqa: Gqa[str], given: dict[str, Array], news: list[Array], pasts: list[Array]) -> list[Array]:
        key, value = (new.transpose(0, 2, 1, 3).reshape(1, _NEW, -1) for new in news)
        feeds = given | {"key": key, "value": value, "past_key": pasts[0], "past_value": pasts[1]}
        feeds = {
            name: np.ascontiguousarray(each, np.float32 if each.dtype.kind == "f" else None)
            for name, each in feeds.items()
        }
        feeds["seqlens_k"] = np.array([_PAST + _NEW - 1], np.int32)
        feeds["total_sequence_length"] = np.array(_PAST + _NEW, np.int32)
        b = Builder(_OPSET, set(), "trial")
        gqa.with_inputs([slot if slot in feeds else "" for slot in SLOTS]).write(b, _RESULTS)
        types = {name: helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in feeds.items()}
        inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
        graph = helper.make_graph(b.finish(), "trial", inputs, list(map(helper.make_empty_tensor_value_info, _RESULTS)))
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return small_session(model.SerializeToString()).run(feeds)
