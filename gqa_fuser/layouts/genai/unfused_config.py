"""Edit genai_config.json for an unfused decoder, whose cache has to grow since it has no GroupQueryAttention."""

from __future__ import annotations

from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.ops import GQA
from gqa_fuser.layouts.genai.json_values import CONFIG, encoded
from gqa_fuser.layouts.genai.providers import set_switch
from gqa_fuser.report import UnfuseReport

_ON_RAGGED_BATCHES = ("new_padding", "padded_state")  # the codes of restrictions
_CACHE_BITS = "kvCacheQuantizationBits"  # only GroupQueryAttention reads a cache that the provider quantizes


def edited_config(config: Config, report: UnfuseReport, decoder_file: str | None = None) -> bytes:
    """The folder's genai_config.json for the unfused model. `decoder_file`, if given, is the decoder's new name."""
    settings = config.read(CONFIG) or {}
    grows = GQA in report.replaced
    if settings.get("engine") and any(each.code in _ON_RAGGED_BATCHES for each in report.restrictions):
        raise UsageError(
            f"onnxruntime-genai's Engine cannot serve requests of different lengths with the unfused model, and "
            f"{CONFIG} sets that Engine up. Remove its `engine`, or write an .onnx file."
        )
    try:
        decoder = settings["model"]["decoder"]
        if decoder_file:
            decoder["filename"] = decoder_file
        if grows:
            settings.setdefault("search", {})["past_present_share_buffer"] = False
            _do_without_the_kernel(decoder)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{CONFIG} lacks the usual model and decoder entries. Repair or remove it.") from error
    return encoded(settings)


def _do_without_the_kernel(decoder: dict[str, Any]) -> None:
    if not decoder.get("sliding_window", {}).get("slide_key_value_cache", True):  # the operator used to slide it
        del decoder["sliding_window"]
    for entry in decoder.get("session_options", {}).get("provider_options", []):
        for provider, options in entry.items():
            set_switch(provider, options, is_on=False)  # replaying a step needs a shared buffer
            if _CACHE_BITS in options:
                options[_CACHE_BITS] = "0"
