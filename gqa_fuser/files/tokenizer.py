"""An export's tokenizer files: the end token that they name, a token's id, and a user's text as tokens."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config, number

_NAMING_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_TOKENIZER = "tokenizer.json"
MAX_TEXT_BYTES = 2**24
_MAX_VOCABULARY_BYTES = 2**30  # the largest published tokenizers have tens of megabytes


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
    return next((key for key, entry in added.items() if _text(entry) == token), None)


def _in_the_tokenizer(config: Config, token: str) -> object:
    tokenizer = config.read(_TOKENIZER, _MAX_VOCABULARY_BYTES) or {}
    added = tokenizer.get("added_tokens")
    for entry in added if isinstance(added, list) else ():
        if isinstance(entry, dict) and _text(entry) == token:
            return entry.get("id")
    model = tokenizer.get("model")
    return _in_vocabulary(model.get("vocab"), token) if isinstance(model, dict) else None


def _in_vocabulary(vocabulary: object, token: str) -> object:
    """The token's id. A Unigram model lists its tokens in order, and the other models map them to their ids."""
    if isinstance(vocabulary, dict):
        return vocabulary.get(token)
    if not isinstance(vocabulary, list):
        return None
    places = (place for place, entry in enumerate(vocabulary) if isinstance(entry, list) and entry[:1] == [token])
    return next(places, None)


def tokenized_lines(path: Path, config: Config, most_tokens: int) -> list[list[int]]:
    """The token ids of each line of the file that is not blank, up to `most_tokens` in all."""
    tokenizer = _tokenizer(config)
    lines: list[list[int]] = []
    left = most_tokens
    for line in filter(str.strip, _read(path).splitlines()):
        try:
            lines.append(list(tokenizer.encode(line).ids)[:left])
        except Exception as error:  # the library raises no other class
            raise InputError(f"The model's tokenizer fails on {path}: {error}.") from error
        left -= len(lines[-1])
        if not left:
            break
    if not any(lines):
        raise InputError(f"{path} has no text.")
    return [line for line in lines if line]


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(
                f"{path} is over {MAX_TEXT_BYTES // 2**20} MiB. Only its start is used, so give just that."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}).") from error


def _tokenizer(config: Config) -> Any:
    if config.folder is None or not (config.folder / _TOKENIZER).is_file():
        raise UsageError(f"Text needs the model's {_TOKENIZER}. Put it beside the model, and give the model's path.")
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise UsageError('Text needs the tokenizers library: pip install "gqa-fuser[text]".') from error
    content = (config.read(_TOKENIZER, _MAX_VOCABULARY_BYTES) or {}) | {"padding": None, "truncation": None}
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
        # From 1.0 it is the compiled one that encodes, and transformers holds many installations below that.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises no other class
        raise InputError(f"Cannot read {config.folder / _TOKENIZER}: {error}.") from error
