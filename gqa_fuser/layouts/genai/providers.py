"""The execution providers in genai_config.json, and the targets that stand for them."""

from __future__ import annotations

import copy
import json
from typing import Any

from gqa_fuser.decompositions.stacked_rotary import STACKS_TABLES
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import is_spelling_of
from gqa_fuser.layouts.genai.values import CONFIG, Warn, section
from gqa_fuser.runtime.targets import STATIC_SHAPE_SWITCHES

_ProviderOptions = dict[str, dict[str, Any]]  # by the provider's name

PROVIDERS: dict[str, list[_ProviderOptions]] = {
    "cpu": [],
    "portable": [],
    **{name: [{name: {STATIC_SHAPE_SWITCHES[name]: "0"}}] for name in ("cuda", "dml", "webgpu")},
    "trt-rtx": [{"NvTensorRtRtx": {}}],
}
_TARGETS = {"cuda": "cuda", "dml": "dml", "webgpu": "webgpu", "nvtensorrtrtx": "trt-rtx"}  # by genai's name


def listed_providers(decoder: dict[str, Any]) -> list[_ProviderOptions]:
    """The decoder's provider_options, which are added if it has none."""
    session = section(decoder, "session_options")
    listed = session.get("provider_options") or []
    if isinstance(listed, dict):
        listed = [listed]
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise InputError(f'{CONFIG} has {listed!r} as provider_options. Make it a list such as [{{"cuda": {{}}}}].')
    for entry in listed:
        for name in entry:
            options = section(entry, name)
            entry[name] = {key: _as_text(value) for key, value in options.items() if value is not None}
    session["provider_options"] = listed
    return listed


def _as_text(value: object) -> object:
    """genai parses a provider's options as strings, apart from the object that filters devices."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value) if isinstance(value, int | float) else value


def accelerators(providers: list[_ProviderOptions]) -> list[str]:
    """Every provider but the CPU's, by its target's name if it has one."""
    names = [target_name(name) for entry in providers for name in entry]
    return [name for name in dict.fromkeys(names) if name != "cpu"]


def target_name(provider: str) -> str:
    short = provider.lower().removesuffix("executionprovider")
    return _TARGETS.get(short, short)


def target_of(providers: list[_ProviderOptions]) -> str:
    names = accelerators(providers)
    if not names:
        return "cpu"
    if len(names) > 1 or names[0] not in _TARGETS.values():
        raise UsageError(
            f"{CONFIG} runs the model on {' and '.join(names)}, for which there is no target. Name the one to write "
            "for, such as --target cpu, or give an output that ends in .onnx."
        )
    return names[0]


def select_provider(decoder: dict[str, Any], target: str, warn: Warn) -> None:
    """A session that names the target's provider already keeps its own options for it."""
    listed = listed_providers(decoder)
    wanted = accelerators(PROVIDERS[target])
    kept = [entry for entry in listed if set(accelerators([entry])) <= set(wanted)]
    dropped = [entry for entry in listed if entry not in kept]
    if dropped:
        warn(
            f"The model is written for {target}, so {CONFIG} no longer has the provider options {json.dumps(dropped)}."
        )
    added = copy.deepcopy(PROVIDERS[target]) if accelerators(kept) != wanted else []
    decoder["session_options"]["provider_options"] = added + kept


def drop_table_offset(decoder: dict[str, Any]) -> None:
    """The fused model chooses between its rotary tables itself."""
    for entry in listed_providers(decoder):
        for name, options in entry.items():
            entry[name] = {key: value for key, value in options.items() if not is_spelling_of(key, STACKS_TABLES)}
