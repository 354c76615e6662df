"""The export's JSON files. They never decide what is fused: they give a default bound, and reasons to warn."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gqa_fuser.block import AttentionBlock
from gqa_fuser.errors import InputError
from gqa_fuser.graph.locate import export_folder
from gqa_fuser.limits import MAX_CONFIG_BYTES

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "max_target_positions")
_STRETCHING = ("dynamic", "yarn")


def read_json(path: Path) -> dict[str, Any] | None:
    """None if there is no such file. Takes UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    if not path.is_file():
        return None
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError("it is too large")
        data = path.read_bytes()
        try:
            content = json.loads(data)
        except UnicodeDecodeError:  # a Windows code page, which can only affect text that is not read here
            content = json.loads(data.decode("cp1252"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON ({error}). Repair or remove it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Repair or remove it.")
    return content


def number(value: object) -> float | None:
    """A finite number, however it was typed: 2, 2.0 or "2"."""
    try:
        found = float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return None
    return found if math.isfinite(found) else None


@dataclass(frozen=True)
class Config:
    """config.json, with the text model's entries on top."""

    folder: Path | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    @staticmethod
    def beside(model_file: Path | None) -> Config:
        if model_file is None:
            return Config()
        folder = export_folder(model_file)
        try:
            entries = read_json(folder / "config.json") or {}
        except InputError as error:
            return Config(folder, problem=f"{error} It was ignored.")
        nested = entries.get("text_config")
        return Config(folder, entries | nested if isinstance(nested, dict) else entries)

    def count(self, *keys: str) -> int | None:
        """The first of these entries that is a positive whole number."""
        values = (number(self.entries.get(key)) for key in keys)
        return next((int(value) for value in values if value and 0 < value < 2**63 and value % 1 == 0), None)

    @property
    def max_positions(self) -> int | None:
        """The context that the model was made for. Some kinds of rotary scaling stretch the stated one."""
        stated, scaling = self.count(*_LENGTH_KEYS), self._scaling
        factor, base = number(scaling.get("factor")), Config(entries=scaling).count("original_max_position_embeddings")
        if stated and factor and 1 < factor < 2**20 and self._scaling_kind in _STRETCHING:
            return max(stated, int((base or stated) * factor))
        return stated

    @property
    def _scaling(self) -> dict[str, Any]:
        scaling = self.entries.get("rope_scaling") or self.entries.get("rope_parameters")
        return scaling if isinstance(scaling, dict) else {}

    @property
    def _scaling_kind(self) -> object:
        return self._scaling.get("rope_type") or self._scaling.get("type")

    def disagreements(self, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
        """What the config has and the graph does not."""
        if self.problem:
            yield self.problem
        for what in self._differences(blocks) if blocks else ():
            yield f"config.json {what}. The graph was followed; if the config is right, the export is faulty."

    def _differences(self, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
        entries = self.entries
        cap, caps = number(entries.get("attn_logit_softcapping")), {round(block.softcap or 0, 3) for block in blocks}
        if cap and cap > 0 and round(cap, 3) not in caps:
            yield f"has a softcap of {cap} on the attention scores, but the graph has {max(caps) or 'none'}"

        window, kinds = self.count("sliding_window"), entries.get("layer_types")
        slides = "sliding_attention" in kinds if isinstance(kinds, list) else entries.get("use_sliding_window", True)
        windows = {block.mask.window or 0 for block in blocks}
        reachable = window and window < (self.max_positions or window + 1)
        if slides and reachable and window not in windows and not any(block.mask.bias for block in blocks):
            yield f"has a sliding window of {window}, but the graph has {max(windows) or 'none'}"

        kind = self._scaling_kind
        rotaries = [block.rotary for block in blocks if block.rotary]
        if kind in ("longrope", "su", "dynamic") and rotaries and all(rotary.positions for rotary in rotaries):
            name = "dynamic NTK scaling" if kind == "dynamic" else "LongRoPE's switch"
            yield f"changes the rotary frequencies with the length ({name}), but the graph has one fixed set"

        for key, found in (
            ("num_attention_heads", {block.heads for block in blocks}),
            ("num_key_value_heads", {block.kv_heads for block in blocks}),
            ("head_dim", {block.head_size for block in blocks}),
        ):
            if (stated := self.count(key)) and stated not in found:
                yield f"has {key} = {stated}, but the graph has {max(found)}"
