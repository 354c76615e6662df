"""The files that a genai_config.json names."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from pathlib import Path

from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import data_beside
from gqa_fuser.layouts.genai.values import CONFIG


def is_other_graph(config: Config, model: Path | None) -> bool:
    """Whether genai_config.json names it as something else than the decoder, such as the vision encoder."""
    folder = config.folder
    return (
        folder is not None and model is not None and any(folder / name == model.absolute() for name in _named(config))
    )


def is_named_decoder(config: Config, model: Path | None) -> bool:
    if config.folder is None or model is None:
        return False
    name = _decoder_entries(config).get("filename")
    return isinstance(name, str) and config.folder / name == model.absolute()


def other_files(config: Config) -> dict[str, Path]:
    """Those that the config names beside the decoder, with their data."""
    folder = config.folder
    if folder is None:
        return {}
    names = [name for name in _named(config) if (folder / name).is_file()]
    data = [each for name in names if name.endswith(".onnx") for each in sorted(data_beside(folder, name))]
    return {name: folder / name for name in (*data, *names) if _is_inside(name)}


def _settings(config: Config) -> dict[str, object]:
    try:
        model = (config.read(CONFIG) or {}).get("model")
    except InputError:  # the layout says so, if it needs the file
        return {}
    return model if isinstance(model, dict) else {}


def _decoder_entries(config: Config) -> dict[str, object]:
    decoder = _settings(config).get("decoder")
    return decoder if isinstance(decoder, dict) else {}


def _named(config: Config) -> Iterator[str]:
    own = _decoder_entries(config).get("filename")
    pending: list[object] = [_settings(config)]
    while pending:
        entries = pending.pop()
        if isinstance(entries, list):
            pending += entries
        if not isinstance(entries, dict):
            continue
        pending += entries.values()
        for key, value in entries.items():
            if key.endswith("filename") and isinstance(value, str) and value not in ("", own):
                yield posixpath.normpath(value)


def _is_inside(name: str) -> bool:
    return not posixpath.isabs(name) and name.split("/")[0] != ".."
