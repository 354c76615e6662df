"""Reading one JSON file of an export."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gqa_fuser.errors import InputError
from gqa_fuser.graph.limits import MAX_CONFIG_BYTES


def read_json(path: Path, most_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any] | None:
    """The JSON object in a file of UTF-8, UTF-16 or UTF-32 text, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        if path.stat().st_size > most_bytes:
            raise ValueError("it is too large")
        content = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON ({error}). Repair or remove it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Repair or remove it.")
    return content


def entry(content: object, *keys: str) -> object:
    """The value under these keys, one inside the other. None if there is none."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content
