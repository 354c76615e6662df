"""Giving GroupQueryAttention nodes a quantized cache, and taking it from them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import CacheQuantization
from gqa_fuser.runtime.gqa import Gqa

TYPES = {8: TensorProto.INT8, 4: TensorProto.UINT8}
_PER_CHANNEL = b"PER_CHANNEL"


def layers_of(facts: Facts) -> list[Node]:
    """Raises Refuse unless each has its cache to itself, straight from an input to an output."""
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
    """The model with its caches quantized so, or in the layers' own type."""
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
    """None unless every layer has a quantized cache of one width that can be written again."""
    if not any(node.op == GQA and Gqa.read(node).has_quantized_cache for node in facts.index.nodes()):
        return None
    with attempt("to read the quantized caches"):
        layers = layers_of(facts)
        widths = {Gqa.read(node).kv_cache_bit_width for node in layers}
        if len(widths) > 1:
            raise Refuse(Code.OPERATOR_FORM, "the layers are quantized in different ways")
        return CacheQuantization(
            widths.pop(), {name: scale for node in layers for name, scale in _scales(facts, node).items()}
        )
    return None


def _scales(facts: Facts, node: Node) -> dict[str, Array]:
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
