"""The names and declarations by which onnxruntime-genai finds a model's caches and sizes its buffers."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from gqa_fuser.analysis.declarations import declared_shape
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.naming import Interface

CACHE_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
_LONGEST_NAME = 63  # bytes that genai has room for when it fills a pattern in

Sizes = Mapping[tuple[str, int], int | str]  # by a tensor's name and its axis. A name stands for any size that varies


def cache_patterns(interface: Interface, inputs: Collection[str]) -> dict[str, str] | None:
    """The cache's own names with %d for the layer, if genai finds just the cache by them."""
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
    """genai counts a layer for each input that starts and ends as the pattern does."""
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
    """The model with these axes of its inputs and outputs declared so."""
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
