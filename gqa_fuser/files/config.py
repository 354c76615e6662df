"""An export's config files. They supply defaults and provider options, and never decide what a graph computes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gqa_fuser.errors import InputError
from gqa_fuser.files.json_file import entry, read_json
from gqa_fuser.files.locate import export_folder
from gqa_fuser.graph.limits import MAX_CONFIG_BYTES

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "max_target_positions")
_STRETCHING = ("dynamic", "yarn")
_LONGROPE = ("longrope", "su")
_UNSTRETCHED = "original_max_position_embeddings"
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_NULLS = ("", "null", "none")
_COUNT_LIMIT = 2**63  # a count must fit in an int64
_FACTOR_LIMIT = 2**20  # no real model stretches its context so far


def number(value: object) -> float | None:
    """A finite number, however it was typed: 2, 2.0 or "2"."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        found = float(value)
    except (ValueError, OverflowError):
        return None
    return found if math.isfinite(found) else None


def truth(value: object) -> bool | None:
    """True or false, however it was typed: true, "True" or 1."""
    found = number(value)
    if found is not None:
        return bool(found) if found in (0, 1) else None
    return _TRUTHS.get(str(value).strip().lower())


def is_unset(value: object) -> bool:
    """Whether the value is null, or a null that was saved as text."""
    return value is None or (isinstance(value, str) and value.strip().lower() in _NULLS)


def _leaves(content: object) -> Iterator[tuple[str, object]]:
    """Each key that has a plain value, at any depth."""
    pending: list[tuple[str, object]] = [("", content)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, each) for each in value]
        else:
            yield key, value


def is_spelling_of(key: str, name: str) -> bool:
    return _plain(key) == _plain(name)


def _plain(option: str) -> str:
    """One spelling for an option that providers write as aName or a_name, and a session as ep.provider.aName."""
    return option.rpartition(".")[2].replace("_", "").lower()


@dataclass(frozen=True)
class Config:
    """The entries of config.json, where those of its `text_config` win, and access to the other JSON files."""

    folder: Path | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why config.json could not be read

    @staticmethod
    def beside(model_file: Path | None) -> Config:
        if model_file is None:
            return Config()
        folder = export_folder(model_file)
        try:
            entries = read_json(folder / "config.json") or {}
        except InputError as error:
            return Config(folder, problem=str(error))
        nested = entries.get("text_config")
        if isinstance(nested, dict):
            entries |= {key: value for key, value in nested.items() if value is not None}
        return Config(folder, entries)

    def require_readable(self) -> None:
        """Raise if config.json could not be read. Call this where the context length would otherwise be guessed."""
        if self.problem:
            raise InputError(f"{self.problem} Or pass --max-positions, since the context length comes from it.")

    def read(self, name: str, most_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any] | None:
        """A JSON file of the export as it is on disk, or None if there is no such file."""
        if self.folder is None:
            return None
        return read_json(self.folder / name, most_bytes)

    def provider_option(self, name: str) -> str | None:
        """The value that genai_config.json gives the decoder's provider, in either spelling. None if it is off."""
        for key, value in _leaves(self._session_options):
            if is_spelling_of(key, name) and not is_unset(value) and truth(value) is not False:
                return str(value)
        return None

    @cached_property
    def _session_options(self) -> object:
        try:
            return entry(self.read("genai_config.json"), "model", "decoder", "session_options")
        except InputError as error:
            if isinstance(error.__cause__, UnicodeDecodeError):  # onnxruntime-genai takes any bytes, and applies these
                raise
            return None  # no consumer applies the options of a file that is not JSON

    def count(self, *keys: str) -> int | None:
        """The first of these entries that is a positive whole number."""
        for key in keys:
            value = number(self.entries.get(key))
            if value is not None and value.is_integer() and 0 < value < _COUNT_LIMIT:
                return int(value)
        return None

    @property
    def max_positions(self) -> int | None:
        """The context that the model was made for. Some kinds of rotary scaling stretch the stated one."""
        stated = self.count(*_LENGTH_KEYS)
        if stated is None or self.scaling_kind not in _STRETCHING:
            return stated
        factor = number(self._scaling.get("factor"))
        if factor is None or not 1 < factor < _FACTOR_LIMIT:
            return stated
        unstretched = Config(entries=self._scaling).count(_UNSTRETCHED) or stated
        return max(stated, int(unstretched * factor))

    @property
    def longrope_switch(self) -> int | None:
        """The most tokens for which LongRoPE takes its short factors."""
        if self.scaling_kind not in _LONGROPE:
            return None
        return self.count(_UNSTRETCHED) or Config(entries=self._scaling).count(_UNSTRETCHED)

    @property
    def _scaling(self) -> dict[str, Any]:
        scaling = self.entries.get("rope_scaling") or self.entries.get("rope_parameters")
        return scaling if isinstance(scaling, dict) else {}

    @property
    def scaling_kind(self) -> object:
        return self._scaling.get("rope_type") or self._scaling.get("type")
