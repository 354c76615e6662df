"""transformers.js's own part of config.json. It fetches only the data files that are counted there."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gqa_fuser.files.read import data_locations

NAME = "config.json"
SECTION = "transformers.js_config"
_COUNTS = "use_external_data_format"

Content = dict[str, Any]


def with_counts(config: Content, counts: Mapping[str, int]) -> bytes:
    """The file, with these numbers of data files for each model, on every device."""
    config = copy.deepcopy(config)
    _section(config)[_COUNTS] = {}
    for entries in _counting(config):
        entries[_COUNTS] = dict(counts)
    return json.dumps(config, indent=2).encode() + b"\n"


def with_half_caches(config: Content) -> Content:
    config = copy.deepcopy(config)
    section = _section(config)
    stated = section.get("kv_cache_dtype")
    section["kv_cache_dtype"] = (stated if isinstance(stated, dict) else {}) | {"fp16": "float16", "q4f16": "float16"}
    return config


def has_half_caches(config: Content) -> bool:
    return config == with_half_caches(config)


def counts_in(folder: Path) -> dict[str, int]:
    """Of the models that an output folder already holds, in other precisions."""
    return {path.name: len(data_locations(path)) for path in sorted(folder.glob("onnx/*.onnx")) if path.is_file()}


def _section(config: Content) -> Content:
    if not isinstance(config.get(SECTION), dict):
        config[SECTION] = {}
    section: Content = config[SECTION]
    return section


def _counting(config: Content) -> Iterator[Content]:
    """Each object that has counts: the section, a device's entries in it, and those of a part such as text_config."""
    pending = [config]
    while pending:
        entries = pending.pop()
        pending += [value for value in entries.values() if isinstance(value, dict)]
        if _COUNTS in entries:
            yield entries
