"""The folder that onnxruntime-genai's model builder would have written."""

from __future__ import annotations

import json
import math
import re

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.files.serialize import needs_data_file
from gqa_fuser.files.write import Destination
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.layouts.genai_config import PROVIDERS, new_config, update_config
from gqa_fuser.layouts.genai_files import CONFIG, other_files
from gqa_fuser.layouts.naming import Interface, read_interface, with_names
from gqa_fuser.layouts.package import Job, Package
from gqa_fuser.layouts.plain import MODEL, side_files
from gqa_fuser.probe.step import Step

# The restrictions that its Generator keeps to, within the context that its config gives.
_KEEPS = (
    *("binary_mask", "cache_lengths", "mask_width", "right_padding", "positions", "max_positions"),
    *("batch_chunk", "spare_slots", "cache_history"),
)
_CACHE_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
_SPARE_NAME = "decoder.onnx"  # if the config has another graph under the usual one
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def runs_on(target: str) -> bool:
    return target in PROVIDERS


def package(job: Job) -> Package:
    if not runs_on(job.report.target):
        raise UsageError(f"onnxruntime-genai does not run on {job.report.target}. Use --target webgpu.")
    model = job.model
    settings = job.config.read(CONFIG)
    if settings is None:
        interface = read_interface(job.facts, job.blocks, "onnxruntime-genai")
        patterns = _cache_patterns(interface)
        if patterns is None:
            model = with_names(model, interface.cache, job.facts.index.names)
            patterns = _CACHE_NAMES
        settings = new_config(job, interface, patterns)
    try:
        max_length = update_config(job, settings)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{CONFIG} lacks the usual model and decoder entries. Repair or remove it.") from error

    extras = side_files(job.config.folder) | other_files(job.config)
    name = job.name or (_SPARE_NAME if MODEL in extras else MODEL)
    settings["model"]["decoder"]["filename"] = name
    extras[CONFIG] = json.dumps(settings, indent=4).encode() + b"\n"
    warnings = []
    missing = [file for file in _TOKENIZER_FILES if file not in extras]
    if missing:
        warnings.append(f"The export has no {' or '.join(missing)}, which onnxruntime-genai needs to tokenize.")
    cache_bytes = _cache_bytes_per_token(job.facts) * max_length
    data = unique(f"{name}.data", set(extras)) if needs_data_file(model) else None
    destination = Destination(job.output, name, data, is_folder=True, extras=extras)
    return Package(model, destination, tuple(warnings), cache_bytes, "onnxruntime-genai", _KEEPS)


def _cache_bytes_per_token(facts: Facts) -> int:
    step = Step.plain(1, 1, 1)
    total = 0
    for past in facts.signature.caches:
        info = facts[past]
        total += math.prod(step.shape(info.dims)) * numpy_type(info.dtype).itemsize
    return total


def _cache_patterns(interface: Interface) -> dict[str, str] | None:
    """The cache's own names with %d for the layer, if they can be written so."""
    patterns = {}
    for key, usual in _CACHE_NAMES.items():
        names = [interface.cache[usual % layer] for layer in range(interface.layers)]
        pattern = _pattern_of(names)
        if pattern is None:
            return None
        patterns[key] = pattern
    return patterns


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
