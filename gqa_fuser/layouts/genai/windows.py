"""The entries of genai_config.json for window-sized caches."""

from __future__ import annotations

import re
from typing import Any

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.layouts.genai.names import CACHE_NAMES
from gqa_fuser.layouts.genai.values import CONFIG, Warn
from gqa_fuser.runtime.gqa import Gqa

_KEY = "sliding_window"
CPU_SLACK = 16  # slots that genai adds to the window there


def windows_in(model: Model) -> dict[str, int]:
    """The window of each input that is a buffer of one."""
    operators = [Gqa.read(node) for node in Index(model).nodes() if node.op == GQA]
    windowed = [gqa for gqa in operators if gqa.sliding_window_cache]
    return {past.name: gqa.local_window_size for gqa in windowed for past in (gqa.past_key, gqa.past_value) if past}


def fit_windows(decoder: dict[str, Any], windows: dict[str, int], is_shared: bool, warn: Warn) -> None:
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
