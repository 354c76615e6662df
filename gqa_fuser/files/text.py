"""A user's text as tokens, by the model's own tokenizer."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.tokenizer import MAX_VOCABULARY_BYTES

MAX_TEXT_BYTES = 2**24
_TOKENIZER = "tokenizer.json"


def tokenized_lines(path: Path, config: Config, most_tokens: int) -> list[list[int]]:
    """The lines that are not blank, until they have that many tokens."""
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
    content = (config.read(_TOKENIZER, MAX_VOCABULARY_BYTES) or {}) | {"padding": None, "truncation": None}
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
        # From 1.0 it is the compiled one that encodes, and transformers holds many installations below that.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises no other class
        raise InputError(f"Cannot read {config.folder / _TOKENIZER}: {error}.") from error
