"""genai_config.json for a decoder that has lost GroupQueryAttention, so that its cache has to grow."""

from __future__ import annotations

from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.ops import GQA
from gqa_fuser.layouts.genai.values import CONFIG, encoded
from gqa_fuser.report import UnfuseReport
from gqa_fuser.unfusing.differences import NEW_PADDING, PADDED_STATE

# Graph capture needs a shared buffer, and only GroupQueryAttention reads a cache that the provider quantizes.
_NEED_THE_KERNEL = ("enable_cuda_graph", "enable_graph_capture", "enableGraphCapture", "kvCacheQuantizationBits")
_CAPTURES_BY_DEFAULT = "dml"


def edited_config(config: Config, report: UnfuseReport, decoder_file: str | None = None) -> bytes:
    """The folder's own, with the decoder under that name if one is given."""
    settings = config.read(CONFIG) or {}
    grows = GQA in report.replaced
    if settings.get("engine") and not {NEW_PADDING, PADDED_STATE}.isdisjoint(report.restrictions):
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
    if not decoder.get("sliding_window", {}).get("slide_key_value_cache", True):  # the kernel was to slide it
        del decoder["sliding_window"]
    for entry in decoder.get("session_options", {}).get("provider_options", []):
        for provider, options in entry.items():
            _turn_off(provider, options)


def _turn_off(provider: str, options: dict[str, str]) -> None:
    for name in options.keys() & _NEED_THE_KERNEL:
        options[name] = "0"
    if provider.lower() == _CAPTURES_BY_DEFAULT:
        options["enable_graph_capture"] = "0"
