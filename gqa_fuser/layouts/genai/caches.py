"""A model's states, against the buffers that onnxruntime-genai allocates for a text decoder."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import State, StateKind
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Tensor
from gqa_fuser.layouts.genai.interface import Driven, refusal, require_any_batch, shown, type_name
from gqa_fuser.layouts.genai.names import CACHE_NAMES, Sizes
from gqa_fuser.layouts.naming import Interface

_RANK = 4
_BATCH, _HEADS, _TOKENS, _SIZE = range(_RANK)
_TYPES = HALVES | {TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN}
_GROWING = "Export it with caches that keep every token"
_OTHER_KINDS = {
    StateKind.TRIMMED: ("allocates each present as long as all tokens so far, and '{}' drops old ones", _GROWING),
    StateKind.STATIC: ("does not say where to write in a cache, and '{}' is written in place", _GROWING),
    StateKind.CROSS: ("runs no encoder for a text decoder, and '{}' holds an encoder's output", "Export a decoder"),
}


def require_growing_states(facts: Facts) -> None:
    if not facts.signature.caches and not facts.signature.static:
        raise refusal("needs logits and a cache, since it feeds each token once")
    for state in facts.signature.states:
        name = state.input.name
        if state.kind in _OTHER_KINDS:
            cause, advice = _OTHER_KINDS[state.kind]
            raise refusal(cause.format(name), advice)
        if state.output is None:
            raise refusal(f"takes the next cache from an output, and none holds '{name}' with the new tokens")


def require_open_caches(facts: Facts, driven: Driven) -> None:
    for past, state in facts.signature.caches.items():
        dims = driven.declared[past.name].dims
        length = dims[facts.signature.time_axis(past)]
        if state.kind is StateKind.GROWING and isinstance(length, int):
            cause = f"starts from an empty cache, and '{past.name}' is fixed at a length of {length}"
            raise refusal(cause, "Export it with a dynamic cache axis")
        if len(dims) == _RANK:
            require_any_batch(past.name, dims[_BATCH])


def cache_sizes(facts: Facts, driven: Driven, interface: Interface, usual: tuple[int, int]) -> Sizes:
    """The declarations that genai sizes the caches by. `usual` is the config's KV heads and head size."""
    states = {past.name: state for past, state in facts.signature.caches.items()}
    _require_one_type(facts, driven)
    sizes: dict[tuple[str, int], int | str] = {}
    for layer in range(interface.layers):
        key = states[interface.cache[CACHE_NAMES["past_key_names"] % layer]]
        value = states[interface.cache[CACHE_NAMES["past_value_names"] % layer]]
        heads, size = _shared_widths(facts, key, value)
        for state in (key, value):
            assert state.output
            sizes[state.output.name, _TOKENS] = "total_sequence_length"
            if (heads, size) != usual:
                sizes[state.input.name, _HEADS] = heads
                sizes[state.input.name, _SIZE] = size
    return sizes


def _require_one_type(facts: Facts, driven: Driven) -> None:
    names = [tensor.name for pair in facts.signature.presents.items() for tensor in pair]
    first = driven.declared[names[0]].dtype
    if first not in _TYPES:
        raise refusal(f"has no cache of {type_name(first)}", "Export it in float32 or float16")
    for name in names:
        dtype = driven.declared[name].dtype
        if dtype != first:
            found = f"'{names[0]}' is {type_name(first)} while '{name}' is {type_name(dtype)}"
            raise refusal(f"gives all caches one type, and {found}", "Export them in one type")


def _shared_widths(facts: Facts, key: State, value: State) -> tuple[int, int]:
    keys = _widths(facts, key.input)
    values = _widths(facts, value.input)
    if keys != values:
        found = f"'{key.input.name}' has {keys[0]} heads of {keys[1]} while '{value.input.name}' has "
        raise refusal(
            f"gives a layer's keys and values one shape, and {found}{values[0]} of {values[1]}",
            "Export it with both padded to one size",
        )
    return keys


def _widths(facts: Facts, past: Tensor) -> tuple[int, int]:
    """Its heads, and their size."""
    dims = facts[past].dims
    signature = facts.signature
    if len(dims) == _RANK and signature.time_axis(past) == _TOKENS and dims[_BATCH] in (1, signature.batch):
        heads, size = dims[_HEADS], dims[_SIZE]
        if isinstance(heads, int) and isinstance(size, int):
            return heads, size
    raise refusal(
        f"needs a key and a value cache of [batch, heads, tokens, size], with fixed heads and size, and '{past.name}' "
        f"is {shown(dims)}",
        "Export with a current exporter",
    )
