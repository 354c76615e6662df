"""The usual names for a decoder's inputs and outputs, which genai and transformers.js find them by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gqa_fuser.errors import UsageError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.interface import cache_pairs
from gqa_fuser.facts.tensor_info import FLOATS
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.passes.attention.block import AttentionBlock


@dataclass(frozen=True)
class Interface:
    """Each entry maps a tensor's usual name to its own."""

    inputs: dict[str, str]
    logits: str
    cache: dict[str, str]
    layers: int

    @property
    def names(self) -> dict[str, str]:
        return self.inputs | {"logits": self.logits} | self.cache


def read_interface(facts: Facts, blocks: Sequence[AttentionBlock], consumer: str) -> Interface:
    signature, pairs = facts.signature, cache_pairs(facts)
    embeds = signature.tokens is not None and facts[signature.tokens].dtype in FLOATS
    usual = {
        "inputs_embeds" if embeds else "input_ids": signature.tokens,
        "attention_mask": signature.mask,
        "position_ids": signature.positions,
        "use_cache_branch": signature.branch,
    }
    if not all(cache.standard for block in blocks for cache in block.caches) or len(pairs) % 2:
        raise UsageError(
            f"{consumer} needs a key and a value cache of shape [batch, heads, tokens, size] for each layer. "
            "Export with a current exporter, or leave --layout out."
        )
    cache: dict[str, str] = {}
    for number, layer in enumerate(layers := _layers(list(pairs), blocks)):
        for kind, past in zip(("key", "value"), layer, strict=True):
            cache |= {f"past_key_values.{number}.{kind}": past.name, f"present.{number}.{kind}": pairs[past].name}
    inputs = {name: tensor.name for name, tensor in usual.items() if tensor}
    return Interface(inputs, facts.index.main.outputs[0].name, cache, len(layers))


def _layers(pasts: list[Tensor], blocks: Sequence[AttentionBlock]) -> list[tuple[Tensor, Tensor]]:
    """The key and value input of each layer. Those of layers that were not lifted are paired as they come."""
    known = [
        (key.past.tensor, value.past.tensor) for key, value in (b.caches for b in blocks) if key.past and value.past
    ]
    known = [layer for layer in known if set(layer) <= set(pasts)]
    rest = [past for past in pasts if not any(past in layer for layer in known)]
    return sorted([*known, *zip(rest[::2], rest[1::2], strict=False)], key=lambda layer: pasts.index(layer[0]))


def with_names(model: Model, usual: dict[str, str], taken: set[str]) -> Model:
    """The model with each tensor of `usual` (usual name to own name) under its usual name."""
    names = {own: name for name, own in usual.items() if own != name}
    names |= {name: f"{name}/inner" for name in names.values() if name in taken and name not in names}
    if not names:
        return model
    model = model.copy()
    graph = model.proto.graph
    for node in graph.node:
        rename(node, lambda name: names.get(name, name))
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    return model
