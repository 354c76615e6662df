"""An export's tokenizer files: the special tokens that they name, a token's id, and text as tokens."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config, number
from gqa_fuser.files.json_file import entry

_NAMING_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_TOKENIZER = "tokenizer.json"
_MAX_VOCABULARY_BYTES = 2**30  # the largest published tokenizers have tens of megabytes


def named_tokens(config: Config) -> dict[str, str]:
    """The text of each special token, by a name such as eos_token."""
    entries = [item for name in reversed(_NAMING_FILES) for item in (config.read(name) or {}).items()]
    return {name: text for name, token in entries if name.endswith("_token") and (text := _text(token))}


def end_token(config: Config) -> str | None:
    for name in _NAMING_FILES:
        token = _text((config.read(name) or {}).get("eos_token"))
        if token:
            return token
    return None


def token_id(config: Config, token: str) -> int | None:
    """The token's id. tokenizer.json is large, so it is read only if tokenizer_config.json does not list it."""
    for look_up in (_in_the_config, _in_the_tokenizer):
        found = number(look_up(config, token))
        if found is not None and found.is_integer():
            return int(found)
    return None


def _text(token: object) -> str | None:
    """The text of a token, which is saved as a string or as an object with a `content`."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def _in_the_config(config: Config, token: str) -> object:
    added = (config.read("tokenizer_config.json") or {}).get("added_tokens_decoder")
    if not isinstance(added, dict):
        return None
    return next((key for key, listed in added.items() if _text(listed) == token), None)


def _in_the_tokenizer(config: Config, token: str) -> object:
    tokenizer = config.read(_TOKENIZER, _MAX_VOCABULARY_BYTES) or {}
    added = tokenizer.get("added_tokens")
    for listed in added if isinstance(added, list) else ():
        if isinstance(listed, dict) and _text(listed) == token:
            return listed.get("id")
    model = tokenizer.get("model")
    return _in_vocabulary(model.get("vocab"), token) if isinstance(model, dict) else None


def _in_vocabulary(vocabulary: object, token: str) -> object:
    """The token's id. A Unigram model lists its tokens in order, and the other models map them to their ids."""
    if isinstance(vocabulary, dict):
        return vocabulary.get(token)
    if not isinstance(vocabulary, list):
        return None
    places = (place for place, pair in enumerate(vocabulary) if isinstance(pair, list) and pair[:1] == [token])
    return next(places, None)


def has_tokenizer(config: Config) -> bool:
    return config.folder is not None and (config.folder / _TOKENIZER).is_file()


def require_tokenizer(config: Config) -> Path:
    if config.folder is None or not has_tokenizer(config):
        raise UsageError(f"Text needs the model's {_TOKENIZER}. Put it beside the model, and give the model's path.")
    return config.folder / _TOKENIZER


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    types: list[int]  # for each token, which text of a pair it belongs to


class Tokenizer:
    """The export's tokenizer.json, with no padding or truncation."""

    def __init__(self, config: Config) -> None:
        import tokenizers  # late, since only lossy options need it

        self._path = require_tokenizer(config)
        content = (config.read(_TOKENIZER, _MAX_VOCABULARY_BYTES) or {}) | {"padding": None, "truncation": None}
        added = content.get("added_tokens")
        self.added = [entry(token, "id") for token in added] if isinstance(added, list) else []
        text = json.dumps(content)
        del content
        try:
            loaded = tokenizers.Tokenizer.from_str(text)
            # From 1.0 it is the compiled one that encodes, and transformers holds many installations below that.
            self._is_compiled = hasattr(loaded, "compile")
            self._library = loaded.compile() if self._is_compiled else loaded
        except Exception as error:  # the library raises no other class
            raise InputError(f"Cannot read {self._path}: {error}.") from error

    def encode(self, text: str, second: str | None = None, marked: bool = True) -> Encoding:
        """Encode a text or a pair. With `marked`, the tokenizer adds its special tokens."""
        texts = (text,) if second is None else ((text, second),) if self._is_compiled else (text, second)
        try:
            encoding = self._library.encode(*texts, add_special_tokens=marked)
        except Exception as error:  # the library raises no other class
            raise InputError(f"The tokenizer in {self._path} fails on some text: {error}.") from error
        return Encoding(list(encoding.ids), list(encoding.type_ids))
