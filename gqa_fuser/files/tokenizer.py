"""The end token that an export's tokenizer files name, and its id."""

from __future__ import annotations

from gqa_fuser.files.config import Config, number

_NAMING_FILES = ("tokenizer_config.json", "special_tokens_map.json")
MAX_VOCABULARY_BYTES = 2**30  # the largest published tokenizers have tens of megabytes


def end_token(config: Config) -> str | None:
    for name in _NAMING_FILES:
        token = _text((config.read(name) or {}).get("eos_token"))
        if token:
            return token
    return None


def token_id(config: Config, token: str) -> int | None:
    """tokenizer.json is large, so it is read only if tokenizer_config.json does not list the token."""
    for look_up in (_in_the_config, _in_the_tokenizer):
        found = number(look_up(config, token))
        if found is not None and found.is_integer():
            return int(found)
    return None


def _text(token: object) -> str | None:
    """A token is saved as its text, or as an object that holds it."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def _in_the_config(config: Config, token: str) -> object:
    added = (config.read("tokenizer_config.json") or {}).get("added_tokens_decoder")
    if not isinstance(added, dict):
        return None
    return next((key for key, entry in added.items() if _text(entry) == token), None)


def _in_the_tokenizer(config: Config, token: str) -> object:
    tokenizer = config.read("tokenizer.json", MAX_VOCABULARY_BYTES) or {}
    added = tokenizer.get("added_tokens")
    for entry in added if isinstance(added, list) else ():
        if isinstance(entry, dict) and _text(entry) == token:
            return entry.get("id")
    model = tokenizer.get("model")
    return _in_vocabulary(model.get("vocab"), token) if isinstance(model, dict) else None


def _in_vocabulary(vocabulary: object, token: str) -> object:
    """A Unigram model lists its tokens in order, each with a score. The others map them to their ids."""
    if isinstance(vocabulary, dict):
        return vocabulary.get(token)
    if not isinstance(vocabulary, list):
        return None
    places = (place for place, entry in enumerate(vocabulary) if isinstance(entry, list) and entry[:1] == [token])
    return next(places, None)
