"""The execution providers in genai_config.json, the targets that stand for them, and their graph capture option."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from typing import Any, TypeVar

from gqa_fuser.callers import NeedsDynamicShapes
from gqa_fuser.decompositions.stacked_rotary import STACKS_TABLES
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import is_spelling_of, truth
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.genai.existing_config import decoder_of
from gqa_fuser.layouts.genai.json_values import CONFIG, Warn, section
from gqa_fuser.runtime.targets import DML, STATIC_SHAPE_SWITCHES

_ProviderOptions = dict[str, dict[str, Any]]  # by the provider's name

PROVIDERS: dict[str, list[_ProviderOptions]] = {
    "cpu": [],
    "portable": [],
    **{name: [{name: {STATIC_SHAPE_SWITCHES[name]: "0"}}] for name in ("cuda", "dml", "webgpu")},
    "trt-rtx": [{"NvTensorRtRtx": {}}],
}
_TARGETS = {"cuda": "cuda", "dml": "dml", "webgpu": "webgpu", "nvtensorrtrtx": "trt-rtx"}  # by genai's name

T = TypeVar("T")
_ON_BY_DEFAULT = "dml"
NO_BEAMS_WITH_STATIC_SHAPES = "a beam search does not share buffers, which graph capture needs"
ADVICE_TO_ALLOW_GUARDS = "Use another --target, or --no-graph-capture."
_TURNED_OFF = "Graph capture is turned off"
_ALWAYS_CAPTURES = (
    "The folder needs onnxruntime-genai 0.15 or later. Earlier releases always capture the graph on DirectML, and this "
    "one cannot be captured."
)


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
    """Make the target's provider the config's only accelerator. If it is listed already, its options are kept."""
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
    """Remove the provider option that switches between stacked RoPE tables. The fused model switches by itself."""
    for entry in listed_providers(decoder):
        for name, options in entry.items():
            entry[name] = {key: value for key, value in options.items() if not is_spelling_of(key, STACKS_TABLES)}


def keeping_static_shapes(decoder: Decoder, settings: Settings, run: Callable[[Decoder, Settings], T], warn: Warn) -> T:
    """Call `run`. If the model uses graph capture and no option says otherwise, try to keep that first."""
    if settings.leaves_shapes_open and _is_captured(decoder, settings):
        try:
            return run(decoder, settings.with_static_shapes())
        except NeedsDynamicShapes as error:
            warn(f"{_TURNED_OFF}: {error.reason}.")
        decoder = decoder.afresh()
    if settings.options.layout == "genai" and settings.kernel.target is DML and not settings.static_shapes:
        warn(_ALWAYS_CAPTURES)
    return run(decoder, settings)


def _is_captured(decoder: Decoder, settings: Settings) -> bool:
    """True if the model's annotations, or genai with the folder's config, turn graph capture on for this target."""
    target = settings.kernel.target.name
    if decoder.fusion.static_shapes and decoder.fusion.target == target:
        return True
    if settings.options.layout != "genai":
        return False
    config = settings.config.read(CONFIG)
    own = decoder_of(config) if config is not None else {}
    if target not in accelerators(listed_providers(own)):
        # Capture takes no guards, so it is not chosen if the model may have another caller than genai.
        return target == _ON_BY_DEFAULT and not settings.caller.is_unknown
    return _is_on(own, target)


def _is_on(decoder: dict[str, Any], target: str) -> bool:
    for name, options in (pair for entry in listed_providers(decoder) for pair in entry.items()):
        if target_name(name) == target and target in STATIC_SHAPE_SWITCHES:
            return truth(options.get(STATIC_SHAPE_SWITCHES[target], target == _ON_BY_DEFAULT)) is not False
    return False


def warn_if_on(decoder: dict[str, Any], target: str, warn: Warn) -> None:
    """Warn that graph capture is lost, for a config that keeps a provider on which attention will not run."""
    if _is_on(decoder, target):
        warn(f"{_TURNED_OFF}: it needs every node on that provider.")


def set_switches(decoder: dict[str, Any], is_on: bool) -> None:
    """Turns graph capture on or off for each provider of the config's decoder."""
    for name, options in (pair for entry in listed_providers(decoder) for pair in entry.items()):
        set_switch(name, options, is_on)


def set_switch(provider: str, options: dict[str, Any], is_on: bool) -> None:
    target = target_name(provider)
    options |= dict.fromkeys(options.keys() & STATIC_SHAPE_SWITCHES.values(), "0")
    if target in STATIC_SHAPE_SWITCHES and (is_on or target == _ON_BY_DEFAULT):
        options[STATIC_SHAPE_SWITCHES[target]] = str(int(is_on))
