"""Read the values of a JSON config, however they were typed, as the one type that onnxruntime-genai parses."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gqa_fuser.errors import InputError
from gqa_fuser.files.config import is_unset, number, truth

CONFIG = "genai_config.json"
LARGEST_INTEGER = 2**31 - 1  # genai reads every whole number as an int32

Warn = Callable[[str], None]


@dataclass(frozen=True)
class JsonObject:
    """One JSON object. Each reader gives None for a missing or null entry, and raises for one that it cannot use."""

    file: str
    content: Mapping[str, Any]

    def whole(self, key: str) -> int | None:
        value = self._single(key)
        return None if value is None else self._whole(key, value)

    def wholes(self, key: str) -> list[int]:
        value = self.content.get(key)
        values = value if isinstance(value, list) else [value]
        return [self._whole(key, each) for each in values if not is_unset(each)]

    def length(self, key: str) -> int | None:
        """A positive length, or None if it is missing or 0, which genai takes for "not given"."""
        found = self.whole(key)
        if found is not None and found < 0:
            raise self._error(key, found, "a positive whole number")
        return found or None

    def real(self, key: str) -> float | None:
        value = self._single(key)
        if value is None:
            return None
        found = number(value)
        if found is None:
            raise self._error(key, value, "a number")
        return found

    def flag(self, key: str) -> bool | None:
        value = self._single(key)
        if value is None:
            return None
        found = truth(value)
        if found is None:
            raise self._error(key, value, "true or false")
        return found

    def _single(self, key: str) -> object:
        value = self.content.get(key)
        if isinstance(value, list) and len(value) <= 1:
            value = next(iter(value), None)
        return None if is_unset(value) else value

    def _whole(self, key: str, value: object) -> int:
        found = number(value)
        if found is None or not found.is_integer():
            raise self._error(key, value, "a whole number")
        if abs(found) > LARGEST_INTEGER:
            raise self._error(key, value, f"a whole number of at most {LARGEST_INTEGER:,}")
        return int(found)

    def _error(self, key: str, value: object, wanted: str) -> InputError:
        return InputError(f"{self.file} has {value!r} as {key}. Make it {wanted}.")


def section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    """The object under that key of genai_config.json, which is added if there is none."""
    if parent.get(key) is None:
        parent[key] = {}
    found = parent[key]
    if not isinstance(found, dict):
        raise InputError(f"{CONFIG} has {found!r} as {key}. Make it a JSON object.")
    return found


def put(entries: dict[str, Any], key: str, value: object) -> None:
    """Set an entry, or remove it if the value is None. genai raises on a null, and has defaults for missing keys."""
    if value is None:
        entries.pop(key, None)
    else:
        entries[key] = value


def without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in content.items() if value is not None}
    return {key: without_nulls(value) if isinstance(value, dict) else value for key, value in given.items()}


def encoded(content: object) -> bytes:
    """The JSON as UTF-8, without the escaped character codes that genai rejects. A lone surrogate stays escaped."""
    return json.dumps(content, indent=4, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
