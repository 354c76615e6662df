"""A layer that borrows a cache, for one token. It runs as in a decode step whose token is in the cache already."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.recorded_signature import input_roles
from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.fusion import FusedLayer, Trait
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.runtime.gqa import Gqa


def for_one_token(inputs: StepInputs, layer: Node, query_b1c: str) -> str:
    """Add the node, and return its first output."""
    b = inputs.b
    gqa = replace(Gqa.read(layer).with_inputs(layer.proto.input), query=query_b1c)
    if gqa.attention_bias and inputs.signature.mask:
        row_b1t = b.op("Gather", b.op("Flatten", gqa.attention_bias, axis=3), inputs.last_token_b1)
        gqa = replace(gqa, attention_bias=b.along("Unsqueeze", row_b1t, [1]))
    elif gqa.attention_bias:
        gqa = replace(gqa, attention_bias=b.slice(gqa.attention_bias, -1, ENDLESS, axis=2))
    later_b = _slots_after_the_last_token(inputs, inputs.facts.fused.layers[layer])
    if later_b:
        gqa = replace(gqa, seqlens_k=b.op("Sub", gqa.seqlens_k, inputs.as_int32(later_b)))
    outputs = [b.name("context"), *(b.name("unused_present") for _ in layer.outputs[1:])]
    gqa.write(b, outputs, layer.proto.name)
    return outputs[0]


def _slots_after_the_last_token(inputs: StepInputs, layer: FusedLayer) -> str | None:
    """Of those that the layer's lengths count."""
    b = inputs.b
    assert layer.form
    if inputs.signature.mask is None or (layer.form.padding == "right" and Trait.IGNORES_MASK not in layer.traits):
        return None
    if Trait.COMPACT in layer.traits:
        counts_b = inputs.row_sums(inputs.valid_bs)
        used_b = b.op("Where", b.op("Equal", counts_b, 0), 1, counts_b)
    else:
        used_b = b.op("Add", b.along("Squeeze", b.op("Sub", inputs.last_token_b1, inputs.row_starts_b1), [1]), 1)
    return b.op("Sub", inputs.size(inputs.signature.new), used_b)


def record_borrowers(facts: Facts, model: Model, outputs: Mapping[Node, str]) -> Model:
    """Their one token needs no moving, and they cannot be read back."""
    own = facts.fusion
    assert own
    changed = {}
    for node, output in outputs.items():
        entry = facts.fused.layers[node]
        traits = (*(trait for trait in entry.traits if trait not in (Trait.COMPACT, Trait.FINAL)), Trait.FINAL)
        changed[entry] = replace(entry, output=output, traits=traits)
    layers = tuple(changed.get(entry, entry) for entry in own.layers)
    return model.annotated(layers=layers, inputs=own.inputs or input_roles(facts.signature))
