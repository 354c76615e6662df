"""Name a hybrid model's convolution and recurrent states as onnxruntime-genai expects.

genai only carries them from step to step, so what each is called follows from its shape alone. Their layers are
numbered after those with attention.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, State, StateKind
from gqa_fuser.graph.edit import without_outputs
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.genai.interface import refusal, shown

_CONV_TYPE = "lfm2"  # the only type that takes convolution states without recurrent ones
_CONV_RANK = 3
_ADVICE = "Use genai's model builder"


@dataclass(frozen=True)
class RecurrentStates:
    """What a hybrid model's states add to genai_config.json."""

    names: dict[str, str] = field(default_factory=dict)  # maps each state's usual name to its own
    inputs: dict[str, str] = field(default_factory=dict)  # the name patterns for the config
    outputs: dict[str, str] = field(default_factory=dict)
    decoder: dict[str, Any] = field(default_factory=dict)  # further entries for the config's decoder
    type: str | None = None


def read_hybrid(facts: Facts, attention_layers: int) -> RecurrentStates:
    kinds: dict[object, list[State]] = {}
    for state in facts.signature.of_kind(StateKind.RECURRENT):
        kinds.setdefault((state.dtype, _fixed_shape(facts, state)), []).append(state)
    if not kinds:
        return RecurrentStates()
    groups = sorted(kinds.values(), key=lambda states: len(facts[states[0].input].dims))
    count = len(groups[0])
    is_conv_only = len(groups) == 1 and len(facts[groups[0][0].input].dims) == _CONV_RANK
    if not is_conv_only and [len(states) for states in groups] != [count, count]:
        raise refusal("needs the same convolution state, and perhaps recurrent state, in each such layer", _ADVICE)
    hybrid = RecurrentStates(
        decoder={"num_hidden_layers": attention_layers + count}, type=_CONV_TYPE if is_conv_only else None
    )
    for kind, states in zip(("conv", "recurrent"), groups, strict=False):
        past = hybrid.inputs[f"past_{kind}_names"] = f"past.%d.{kind}"
        present = hybrid.outputs[f"present_{kind}_names"] = f"present.%d.{kind}"
        for layer, state in enumerate(states, attention_layers):
            assert state.output
            hybrid.names.update({past % layer: state.input.name, present % layer: state.output.name})
    if is_conv_only:
        channels, size = _fixed_shape(facts, groups[0][0])
        layer_types = ["full_attention"] * attention_layers + ["conv"] * count
        hybrid.decoder.update(hidden_size=channels, conv_cache_size=size, layer_types=layer_types)
    return hybrid


def _fixed_shape(facts: Facts, state: State) -> tuple[int, ...]:
    batch, *dims = facts[state.input].dims
    if batch not in (1, facts.signature.batch) or not all(isinstance(dim, int) for dim in dims):
        found = f"'{state.input.name}' is {shown(facts[state.input].dims)}"
        raise refusal(f"needs every axis of a recurrent state but the batch to be fixed, and {found}", "Export it so")
    return tuple(dims)


def without_counters(model: Model, facts: Facts) -> tuple[Model, list[str]]:
    """Remove the outputs that only inputs of unknown role go into, such as a cache's own count of its tokens.

    Returns the model, and the names of the outputs that were removed.
    """
    signature = facts.signature
    outputs = facts.index.main.outputs
    unknown = {tensor for tensor, role in signature.roles.items() if role is Role.UNKNOWN}
    idle = [tensor for tensor in outputs if facts.reads(tensor) and facts.reads(tensor) <= unknown]
    needed = set().union(*(facts.reads(tensor) for tensor in outputs if tensor not in idle))
    idle = [tensor for tensor in idle if needed.isdisjoint(facts.reads(tensor)) and tensor is not signature.logits]
    names = [tensor.name for tensor in idle]
    return (without_outputs(model, names) if names else model), names
