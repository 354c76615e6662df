"""The usual names for a decoder's inputs and outputs, which genai and transformers.js find them by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.block import AttentionBlock, CacheSide

_INPUT_NAMES = {
    Role.TOKENS: "input_ids",
    Role.EMBEDDINGS: "inputs_embeds",
    Role.MASK: "attention_mask",
    Role.POSITIONS: "position_ids",
    Role.BRANCH: "use_cache_branch",
}
_USUAL_NAMES = {*_INPUT_NAMES.values(), "token_type_ids"}


@dataclass(frozen=True)
class Interface:
    """A decoder's inputs, logits and caches. Each dictionary maps a usual name to the tensor's own name."""

    inputs: dict[str, str]
    logits: str
    cache: dict[str, str]
    layers: int

    @property
    def names(self) -> dict[str, str]:
        return self.inputs | {"logits": self.logits} | self.cache


@dataclass(frozen=True)
class _LayerPasts:
    key: Tensor
    value: Tensor


def read_interface(facts: Facts, blocks: Sequence[AttentionBlock], consumer: str) -> Interface:
    presents = facts.signature.presents
    is_standard = all(_is_standard(cache) for block in blocks for cache in block.caches)
    if not is_standard or len(presents) % 2 != 0:
        raise UsageError(
            f"{consumer} needs a key and a value cache of shape [batch, heads, tokens, size] for each layer. "
            "Export with a current exporter, or leave --layout out."
        )
    layers = _layers(list(presents), blocks)
    cache: dict[str, str] = {}
    for number, layer in enumerate(layers):
        for kind, past in (("key", layer.key), ("value", layer.value)):
            cache[f"past_key_values.{number}.{kind}"] = past.name
            cache[f"present.{number}.{kind}"] = presents[past].name
    return Interface(_input_names(facts), _logits_name(facts), cache, len(layers))


def _is_standard(side: CacheSide) -> bool:
    if side.state is None or side.past is None:
        return side.standard
    is_own = side.past.tensor is side.state.input or side.state.kind is StateKind.TRIMMED
    return side.standard and is_own and side.write is None


def _logits_name(facts: Facts) -> str:
    """The name of the logits. Of several heads, one that is called `logits` wins, since consumers already read it."""
    states = {state.output for state in facts.signature.states}
    if any(output.name == "logits" and output not in states for output in facts.index.main.outputs):
        return "logits"
    return facts.signature.logits.name


def _input_names(facts: Facts) -> dict[str, str]:
    """Map each usual input name to the model's own. An input of unknown role counts if it has a usual name."""
    roles = facts.signature.roles
    open_names = {tensor.name for tensor, role in roles.items() if role in (Role.UNKNOWN, Role.UNUSED)}
    names = {}
    for role, usual in _INPUT_NAMES.items():
        tensor = facts.signature.having(role)
        if tensor:
            _require_no_doubt(facts, tensor, usual)
            names[usual] = tensor.name
        elif usual in open_names:
            names[usual] = usual
    return names


def _require_no_doubt(facts: Facts, tensor: Tensor, usual: str) -> None:
    """Raise if an input's role is only likely, and its name is the usual one for another role."""
    if tensor in facts.signature.likely and tensor.name in _USUAL_NAMES - {usual}:
        role = facts.signature.roles[tensor]
        raise UsageError(
            f"The graph suggests that the input '{tensor.name}' has the role {role}, and does not prove it. It would "
            f"be fed as '{usual}'. State its role with --role {tensor.name}=ROLE, or leave --layout out."
        )


def _layers(pasts: list[Tensor], blocks: Sequence[AttentionBlock]) -> list[_LayerPasts]:
    """The key and value input of each layer. Those of layers that were not lifted are paired as they come."""
    layers = []
    paired: set[Tensor] = set()
    for block in blocks:
        keys, values = block.caches
        if keys.state is None or values.state is None or block.is_kv_reader:
            continue
        layer = _LayerPasts(keys.state.input, values.state.input)
        if layer.key in pasts and layer.value in pasts:
            layers.append(layer)
            paired |= {layer.key, layer.value}
    rest = [past for past in pasts if past not in paired]
    layers += [_LayerPasts(key, value) for key, value in zip(rest[::2], rest[1::2], strict=False)]
    return sorted(layers, key=lambda layer: pasts.index(layer.key))


def with_names(model: Model, usual: dict[str, str], taken: set[str]) -> Model:
    """The model with each tensor of `usual` (usual name to own name) under its usual name."""
    names = {own: name for name, own in usual.items() if own != name}
    if not names:
        return model
    in_the_way = [name for name in names.values() if name in taken and name not in names]
    names |= {name: f"{name}/inner" for name in in_the_way}
    model = model.copy()
    graph = model.proto.graph
    for node in graph.node:
        rename(node, lambda name: names.get(name, name))
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    return model.renamed(names)
