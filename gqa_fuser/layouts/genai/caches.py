"""Check and declare a model's KV caches as onnxruntime-genai needs: their shapes, names and sliding windows."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.declarations import declared_shape
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import State, StateKind
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Index, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.layouts.genai.interface import DrivenModel, refusal, require_any_batch, shown, type_name
from gqa_fuser.layouts.genai.json_values import CONFIG, Warn
from gqa_fuser.layouts.io_names import Interface
from gqa_fuser.runtime.gqa import Gqa

_RANK = 4
_BATCH, _HEADS, _TOKENS, _SIZE = range(_RANK)
_TYPES = HALVES | {TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN}
_GROWING = "Export it with caches that keep every token"
_OTHER_KINDS = {
    StateKind.TRIMMED: ("allocates each present as long as all tokens so far, and '{}' drops old ones", _GROWING),
    StateKind.STATIC: ("does not say where to write in a cache, and '{}' is written in place", _GROWING),
    StateKind.CROSS: (
        "runs no encoder for a text decoder, and '{}' holds an encoder's output",
        "For Whisper, give the whole folder with its encoder. Otherwise export a decoder",
    ),
}

CACHE_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
_LONGEST_NAME = 63  # bytes that genai has room for when it fills a pattern in

# keyed by a tensor's name and axis; a string stands for any size that varies
Sizes = Mapping[tuple[str, int], int | str]

_KEY = "sliding_window"
CPU_SLACK = 16  # slots that genai adds to a window-sized cache on the CPU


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


def require_open_caches(facts: Facts, driven: DrivenModel) -> None:
    for past, state in facts.signature.caches.items():
        dims = driven.declared[past.name].dims
        length = dims[facts.signature.time_axis(past)]
        if state.kind is StateKind.GROWING and isinstance(length, int):
            cause = f"starts from an empty cache, and '{past.name}' is fixed at a length of {length}"
            raise refusal(cause, "Export it with a dynamic cache axis")
        if len(dims) == _RANK:
            require_any_batch(past.name, dims[_BATCH])


def cache_sizes(facts: Facts, driven: DrivenModel, interface: Interface, usual: tuple[int, int]) -> Sizes:
    """The declared axes from which genai sizes the caches. `usual` is the config's KV heads and head size."""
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


def _require_one_type(facts: Facts, driven: DrivenModel) -> None:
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
    """The number of KV heads and the head size of a cache. Raises if genai cannot allocate its shape."""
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


def cache_patterns(interface: Interface, inputs: Collection[str]) -> dict[str, str] | None:
    """The caches' own names with %d for the layer. None if genai would not find exactly the caches by them."""
    patterns = {}
    for key, usual in CACHE_NAMES.items():
        names = [interface.cache[usual % layer] for layer in range(interface.layers)]
        pattern = _pattern_of(names)
        if pattern is None or len(names[-1].encode()) > _LONGEST_NAME:
            return None
        patterns[key] = pattern
    if len(taken_for_keys(patterns["past_key_names"], inputs)) != interface.layers:
        return None
    return patterns


def taken_for_keys(pattern: str, inputs: Collection[str]) -> list[str]:
    """The inputs that genai counts as key caches: all that start and end as the pattern does."""
    expression = re.escape(pattern).replace("%d", ".+")
    return [name for name in inputs if re.fullmatch(expression, name)]


def _pattern_of(names: list[str]) -> str | None:
    """The first name with %d for one of its zeros, if that gives each layer's name."""
    if not names or "%" in names[0]:
        return None
    first = names[0]
    for zero in re.finditer("0", first):
        pattern = first[: zero.start()] + "%d" + first[zero.end() :]
        if names == [pattern % layer for layer in range(len(names))]:
            return pattern
    return None


def with_sizes(model: Model, sizes: Sizes) -> Model:
    """A copy of the model in which these axes of its inputs and outputs are declared with these sizes."""
    model = model.copy()
    graph = model.proto.graph
    for value in (*graph.input, *graph.output):
        for axis, declared in enumerate(declared_shape(value) or ()):
            size = sizes.get((value.name, axis))
            dim = value.type.tensor_type.shape.dim[axis]
            if isinstance(size, int):
                dim.dim_value = size
            elif size and isinstance(declared, int):
                dim.dim_param = size
    return model


def windows_in(model: Model) -> dict[str, int]:
    """The sliding window of each cache input that is only as long as its window."""
    operators = [Gqa.read(node) for node in Index(model).nodes() if node.op == GQA]
    windowed = [gqa for gqa in operators if gqa.sliding_window_cache]
    return {past.name: gqa.local_window_size for gqa in windowed for past in (gqa.past_key, gqa.past_value) if past}


def fit_windows(decoder: dict[str, Any], windows: dict[str, int], is_shared: bool, warn: Warn) -> None:
    """Write or remove the config's `sliding_window` entry, to match the model's window-sized caches."""
    before = decoder.pop(_KEY, None)
    if not windows:
        if before:
            warn(
                f"{_KEY} is taken out of {CONFIG}: the fused layers have caches that hold every token. They attend as "
                "the graph did, and the caches take more memory."
            )
        return
    if not is_shared:
        raise UsageError(
            "onnxruntime-genai needs a shared buffer for a window-sized cache, and this model cannot take one there. "
            "Pass --no-window-cache."
        )
    if len(set(windows.values())) > 1:
        raise UsageError("onnxruntime-genai has one window size for all layers. Pass --no-window-cache.")
    pattern = str((decoder.get("inputs") or {}).get("past_key_names") or CACHE_NAMES["past_key_names"])
    numbers = [re.fullmatch(re.escape(pattern).replace("%d", r"(\d+)"), name) for name in windows]
    decoder[_KEY] = {
        "cache_slack": 0,
        **(before if isinstance(before, dict) else {}),
        "window_size": max(windows.values()),
        "layers": sorted(int(number[1]) for number in numbers if number),
        "slide_key_value_cache": False,
        "slide_inputs": False,
    }
