"""The token ids of genai_config.json."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files import tokenizer
from gqa_fuser.files.config import Config
from gqa_fuser.layouts.genai.search import GENERATION_CONFIG
from gqa_fuser.layouts.genai.values import CONFIG, Entries, Warn, put
from gqa_fuser.options import Options

_ADVICE = "Pass --eos-token-id."


def new_token_ids(config: Config, options: Options, vocabulary: int, warn: Warn) -> dict[str, Any]:
    """A chat model ends its turn with the tokenizer's end token, which its configs often leave out."""
    generation = Entries(GENERATION_CONFIG, config.read(GENERATION_CONFIG) or {})
    sources = (generation, Entries("config.json", config.entries))
    turn_end = None if options.eos_token_id else _turn_end(config)
    ids = _Ids(sources, options, vocabulary, warn)
    return ids.entries(turn_end, config.problem or "The export's configs and tokenizer name no end-of-sequence token.")


def update_token_ids(model: dict[str, Any], options: Options, vocabulary: int, warn: Warn) -> None:
    """For an existing config. Without an end token genai ends on the pad token, and without that it pads with 0."""
    own = Entries(CONFIG, model)
    pad = _first(own.wholes("pad_token_id")) or 0
    defaults = Entries(CONFIG, {"eos_token_id": pad, "pad_token_id": pad})
    entries = _Ids((own, defaults), options, vocabulary, warn).entries(None, f"{CONFIG} names no end token.")
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        put(model, key, entries.get(key))


def _first(ids: Sequence[int]) -> int | None:
    return ids[0] if ids else None


def _turn_end(config: Config) -> int | None:
    """Without it a chat runs past its turn, so a tokenizer that does not give it is an error."""
    try:
        token = tokenizer.end_token(config)
        found = None if token is None else tokenizer.token_id(config, token)
    except InputError as error:
        raise InputError(f"{error} Or pass --eos-token-id, since the end token comes from it.") from error
    if token is not None and found is None:
        raise InputError(f"The tokenizer's files give no id for its end token {token!r}. {_ADVICE}")
    return found


class _Ids:
    """Each from its option, or else from the first source that has it."""

    def __init__(self, sources: Sequence[Entries], options: Options, vocabulary: int, warn: Warn) -> None:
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

    def _source_of(self, key: str) -> Entries | None:
        return next((source for source in self._sources if source.wholes(key)), None)

    def _configured(self, key: str) -> list[int]:
        source = self._source_of(key)
        return source.wholes(key) if source else []

    def _has_a_list_of_ends(self) -> bool:
        source = None if self._options.eos_token_id else self._source_of("eos_token_id")
        return source is not None and isinstance(source.content["eos_token_id"], list)

    def _usable_ends(self, ends: list[int]) -> list[int]:
        """genai raises on an end token that the model cannot give."""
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
        """The model looks the pad token up like any other."""
        if self._options.pad_token_id is not None:
            return self._options.pad_token_id
        pad = _first(self._configured("pad_token_id"))
        if pad is None:
            return otherwise
        if self._exists(pad):
            return pad
        self._warn(f"pad_token_id {pad} is outside the model's vocabulary, so the end token {otherwise} pads a batch.")
        return otherwise
