"""Graph capture in genai_config.json, and keeping it for a model that has it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gqa_fuser.callers import NeedsDynamicShapes
from gqa_fuser.files.config import truth
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.genai.builder import decoder_of
from gqa_fuser.layouts.genai.providers import listed_providers, target_name
from gqa_fuser.layouts.genai.values import CONFIG, Warn
from gqa_fuser.runtime.targets import STATIC_SHAPE_SWITCHES

T = TypeVar("T")
_ON_BY_DEFAULT = "dml"
_TURNED_OFF = "Graph capture is turned off"


def keeping_static_shapes(decoder: Decoder, settings: Settings, run: Callable[[Decoder, Settings], T], warn: Warn) -> T:
    """Calls `run`. If the model is captured now and no option says otherwise, it stays so where it can."""
    if not (settings.leaves_shapes_open and _is_captured(decoder, settings)):
        return run(decoder, settings)
    try:
        return run(decoder, settings.with_static_shapes())
    except NeedsDynamicShapes as error:
        warn(f"{_TURNED_OFF}: {error.reason}.")
    return run(decoder.afresh(), settings)


def _is_captured(decoder: Decoder, settings: Settings) -> bool:
    """True if the model's annotations say so for this target or, for a genai folder, its config does."""
    target = settings.kernel.target.name
    if decoder.fusion.static_shapes and decoder.fusion.target == target:
        return True
    config = settings.config.read(CONFIG) if settings.options.layout == "genai" else None
    return config is not None and _is_on(decoder_of(config), target)


def _is_on(decoder: dict[str, Any], target: str) -> bool:
    for name, options in (pair for entry in listed_providers(decoder) for pair in entry.items()):
        if target_name(name) == target and target in STATIC_SHAPE_SWITCHES:
            return truth(options.get(STATIC_SHAPE_SWITCHES[target], target == _ON_BY_DEFAULT)) is not False
    return False


def warn_if_on(decoder: dict[str, Any], target: str, warn: Warn) -> None:
    """For a config that keeps a provider on which attention will not run."""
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
