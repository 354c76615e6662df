"""The search settings of genai_config.json, such that a Generator can be made from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gqa_fuser.files.config import Config
from gqa_fuser.layouts.genai.values import CONFIG, Entries, Warn, put

GENERATION_CONFIG = "generation_config.json"

_MOST_BEAMS = 32
_DEFAULTS: dict[str, bool | int | float] = {
    "diversity_penalty": 0.0,
    "do_sample": False,
    "early_stopping": True,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}
_OWN_INTEGERS = ("batch_size", "chunk_size", "random_seed")  # genai's, which transformers does not have
# With other values genai raises, or inverts the scores.
_IS_USABLE: dict[str, Callable[[float], bool]] = {
    "num_beams": lambda value: value >= 1,
    "num_return_sequences": lambda value: value >= 1,
    "repetition_penalty": lambda value: value > 0,
    "temperature": lambda value: value >= 0,
    "top_p": lambda value: 0 <= value <= 1,
}


def new_search(config: Config) -> dict[str, Any]:
    generation = Entries(GENERATION_CONFIG, config.read(GENERATION_CONFIG) or {})
    search: dict[str, Any] = dict(_DEFAULTS)
    for key in _DEFAULTS:
        value = _converted(generation, key)
        if value is not None:
            search[key] = value
    return search


def convert_search(search: dict[str, Any]) -> None:
    """Give each setting of an existing config its type."""
    entries = Entries(CONFIG, search)
    for key in _DEFAULTS:
        put(search, key, _converted(entries, key))
    for key in _OWN_INTEGERS:
        put(search, key, entries.whole(key))


def _converted(entries: Entries, key: str) -> bool | int | float | None:
    default = _DEFAULTS[key]
    if key == "early_stopping" and str(entries.content.get(key)).strip().lower() == "never":
        return False
    if isinstance(default, bool):
        return entries.flag(key)
    return entries.whole(key) if isinstance(default, int) else entries.real(key)


def fit_search(search: dict[str, Any], vocabulary: int, why_no_beams: str | None, warn: Warn) -> None:
    """Change what genai would raise on. `search` has its max_length."""
    fitter = _Fitter(search, warn)
    fitter.replace_unusable_values()
    fitter.fit_top_k(vocabulary)
    fitter.fit_beams(why_no_beams)
    fitter.limit("num_return_sequences", fitter["num_beams"], "onnxruntime-genai returns one sequence for each beam")
    fitter.limit("min_length", search["max_length"], "that is max_length")


class _Fitter:
    def __init__(self, search: dict[str, Any], warn: Warn) -> None:
        self._search = search
        self._warn = warn

    def __getitem__(self, key: str) -> Any:
        return self._search.get(key, _DEFAULTS[key])

    def replace_unusable_values(self) -> None:
        for key, is_usable in _IS_USABLE.items():
            if not is_usable(self[key]):
                self._change(key, _DEFAULTS[key], "onnxruntime-genai cannot use that value")

    def fit_top_k(self, vocabulary: int) -> None:
        """Below 1, and from the size of the vocabulary, it excludes no token. So this changes no result."""
        fitted = min(max(self["top_k"], 0), vocabulary)
        if fitted != self["top_k"]:
            self._search["top_k"] = fitted

    def fit_beams(self, why_none: str | None) -> None:
        if why_none:
            self.limit("num_beams", 1, why_none)
        self.limit("num_beams", _MOST_BEAMS, "onnxruntime-genai takes no more")
        if self["num_beams"] > 1 and self["do_sample"]:
            self._change("do_sample", False, "onnxruntime-genai cannot sample in a beam search")

    def limit(self, key: str, most: int, reason: str) -> None:
        if self[key] > most:
            self._change(key, most, reason)

    def _change(self, key: str, value: object, reason: str) -> None:
        self._warn(f"search.{key} in {CONFIG} is {str(value).lower()}, not {str(self[key]).lower()}: {reason}.")
        self._search[key] = value
