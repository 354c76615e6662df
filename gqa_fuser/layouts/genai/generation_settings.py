"""The search settings and the token ids of genai_config.json, such that a Generator can be made from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files import tokenizer
from gqa_fuser.files.config import Config
from gqa_fuser.layouts.genai.json_values import CONFIG, JsonObject, Warn, put
from gqa_fuser.options import Options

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
_OWN_INTEGERS = ("batch_size", "chunk_size", "random_seed")  # integer settings that genai has and transformers does not
# With other values genai raises, or inverts the scores.
_IS_USABLE: dict[str, Callable[[float], bool]] = {
    "num_beams": lambda value: value >= 1,
    "num_return_sequences": lambda value: value >= 1,
    "repetition_penalty": lambda value: value > 0,
    "temperature": lambda value: value >= 0,
    "top_p": lambda value: 0 <= value <= 1,
}

_ADVICE = "Pass --eos-token-id."


def new_search(config: Config) -> dict[str, Any]:
    generation = JsonObject(GENERATION_CONFIG, config.read(GENERATION_CONFIG) or {})
    search: dict[str, Any] = dict(_DEFAULTS)
    for key in _DEFAULTS:
        value = _converted(generation, key)
        if value is not None:
            search[key] = value
    return search


def convert_search(search: dict[str, Any]) -> None:
    """Convert each search setting of an existing config to the JSON type that genai parses."""
    entries = JsonObject(CONFIG, search)
    for key in _DEFAULTS:
        put(search, key, _converted(entries, key))
    for key in _OWN_INTEGERS:
        put(search, key, entries.whole(key))


def _converted(entries: JsonObject, key: str) -> bool | int | float | None:
    default = _DEFAULTS[key]
    if key == "early_stopping" and str(entries.content.get(key)).strip().lower() == "never":
        return False
    if isinstance(default, bool):
        return entries.flag(key)
    return entries.whole(key) if isinstance(default, int) else entries.real(key)


def fit_search(search: dict[str, Any], vocabulary: int, why_no_beams: str | None, warn: Warn) -> None:
    """Change the search settings that genai would raise on. `search` must already have its max_length."""
    fitter = _SearchFitter(search, warn)
    fitter.replace_unusable_values()
    fitter.fit_top_k(vocabulary)
    fitter.fit_beams(why_no_beams)
    fitter.limit("num_return_sequences", fitter["num_beams"], "onnxruntime-genai returns one sequence for each beam")
    fitter.limit("min_length", search["max_length"], "that is max_length")


class _SearchFitter:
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
        """Clamp top_k to [0, vocabulary]. That changes no result, since values outside exclude no token either."""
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


def new_token_ids(config: Config, options: Options, vocabulary: int, warn: Warn) -> dict[str, Any]:
    """The token ids for a new config. They include the tokenizer's end token, which ends a chat turn."""
    generation = JsonObject(GENERATION_CONFIG, config.read(GENERATION_CONFIG) or {})
    sources = (generation, JsonObject("config.json", config.entries))
    turn_end = None if options.eos_token_id else _turn_end(config)
    ids = _TokenIds(sources, options, vocabulary, warn)
    return ids.entries(turn_end, config.problem or "The export's configs and tokenizer name no end-of-sequence token.")


def update_token_ids(model: dict[str, Any], options: Options, vocabulary: int, warn: Warn) -> None:
    """Update the token ids of an existing config.

    Without an end token genai ends on the pad token, and without a pad token it pads with 0.
    """
    own = JsonObject(CONFIG, model)
    pad = _first(own.wholes("pad_token_id")) or 0
    defaults = JsonObject(CONFIG, {"eos_token_id": pad, "pad_token_id": pad})
    entries = _TokenIds((own, defaults), options, vocabulary, warn).entries(None, f"{CONFIG} names no end token.")
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        put(model, key, entries.get(key))


def _first(ids: Sequence[int]) -> int | None:
    return ids[0] if ids else None


def _turn_end(config: Config) -> int | None:
    """The id of the tokenizer's end token. Raises if it cannot be found, since a chat would run past its turn."""
    try:
        token = tokenizer.end_token(config)
        found = None if token is None else tokenizer.token_id(config, token)
    except InputError as error:
        raise InputError(f"{error} Or pass --eos-token-id, since the end token comes from it.") from error
    if token is not None and found is None:
        raise InputError(f"The tokenizer's files give no id for its end token {token!r}. {_ADVICE}")
    return found


class _TokenIds:
    """Chooses each special token id: from its option, or else from the first config that has it."""

    def __init__(self, sources: Sequence[JsonObject], options: Options, vocabulary: int, warn: Warn) -> None:
        self._sources = sources
        self._options = options
        self._vocabulary = vocabulary
        self._warn = warn

    def entries(self, turn_end: int | None, why_no_end: str) -> dict[str, Any]:
        self._require_valid_options()
        named = list(self._options.eos_token_id) or self._configured("eos_token_id")
        added = [] if turn_end is None or turn_end in named else [turn_end]
        if not named and not added:
            raise UsageError(f"{why_no_end} {_ADVICE}")
        ends = self._usable_ends([*added, *named])
        # The end of a turn is the last choice for padding, since prompts hold it.
        padding = next(each for each in (*named, *added) if each in ends)
        ids = {
            "bos_token_id": self._bos(),
            "eos_token_id": ends if len(ends) > 1 or self._has_a_list_of_ends() else ends[0],
            "pad_token_id": self._pad(padding),
        }
        return {key: value for key, value in ids.items() if value is not None}

    def _require_valid_options(self) -> None:
        options = self._options
        given: list[tuple[str, int | None]] = [("--eos-token-id", each) for each in options.eos_token_id]
        given += [("--pad-token-id", options.pad_token_id), ("--bos-token-id", options.bos_token_id)]
        for flag, token in given:
            if token is not None and not self._exists(token):
                raise UsageError(
                    f"{flag} {token} is no token of this model. Give one from 0 to {self._vocabulary - 1}."
                )

    def _exists(self, token: int) -> bool:
        return 0 <= token < self._vocabulary

    def _source_of(self, key: str) -> JsonObject | None:
        return next((source for source in self._sources if source.wholes(key)), None)

    def _configured(self, key: str) -> list[int]:
        source = self._source_of(key)
        return source.wholes(key) if source else []

    def _has_a_list_of_ends(self) -> bool:
        source = None if self._options.eos_token_id else self._source_of("eos_token_id")
        return source is not None and isinstance(source.content["eos_token_id"], list)

    def _usable_ends(self, ends: list[int]) -> list[int]:
        """The end tokens that are in the model's vocabulary. genai raises on any other."""
        usable = [each for each in ends if self._exists(each)]
        others = ", ".join(str(each) for each in ends if each not in usable)
        outside = f"eos_token_id {others} is outside the model's vocabulary of {self._vocabulary:,}"
        if not usable:
            raise UsageError(f"{outside}. {_ADVICE}")
        if others:
            self._warn(f"{outside}, and was left out.")
        return usable

    def _bos(self) -> int | None:
        if self._options.bos_token_id is not None:
            return self._options.bos_token_id
        return _first(self._configured("bos_token_id"))

    def _pad(self, otherwise: int) -> int:
        """The pad token, or else `otherwise`.

        It must be in the vocabulary, since the model embeds it like any other.
        """
        if self._options.pad_token_id is not None:
            return self._options.pad_token_id
        pad = _first(self._configured("pad_token_id"))
        if pad is None:
            return otherwise
        if self._exists(pad):
            return pad
        self._warn(f"pad_token_id {pad} is outside the model's vocabulary, so the end token {otherwise} pads a batch.")
        return otherwise
