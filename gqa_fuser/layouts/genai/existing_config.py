"""Read a genai_config.json that a folder already has: the names that it feeds, and the files that it refers to."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import data_beside
from gqa_fuser.layouts.genai.caches import CACHE_NAMES
from gqa_fuser.layouts.genai.interface import FedNames, refusal
from gqa_fuser.layouts.genai.json_values import CONFIG, JsonObject, put, section

_FED_NAMES = {Role.TOKENS: "input_ids", Role.MASK: "attention_mask", Role.POSITIONS: "position_ids"}
_SIZES = ("head_size", "hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
_THREADS = ("intra_op_num_threads", "inter_op_num_threads")


def decoder_of(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings.get("model")
    decoder = model.get("decoder") if isinstance(model, dict) else None
    if not isinstance(decoder, dict):
        raise InputError(f"{CONFIG} lacks the usual model and decoder entries. Repair or remove it.")
    return decoder


def convert_sizes(decoder: dict[str, Any]) -> None:
    """Rewrite the decoder's sizes and thread counts as JSON integers, the only type that genai parses for them."""
    for key in _SIZES:
        put(decoder, key, JsonObject(CONFIG, decoder).whole(key))
    options = section(decoder, "session_options")
    for key in _THREADS:
        put(options, key, JsonObject(CONFIG, options).whole(key))


def configured_names(settings: dict[str, Any], facts: Facts) -> FedNames:
    """What genai feeds and reads under this config. Raises if that is not what the graph takes."""
    decoder = decoder_of(settings)
    if decoder.get("pipeline"):
        raise UsageError(f"{CONFIG} runs the decoder as a pipeline of graphs. Give an output that ends in .onnx.")
    names = section(dict(decoder), "inputs") | section(dict(decoder), "outputs")
    own = {usual: str(names.get(usual) or usual) for usual in (*_FED_NAMES.values(), "logits")}
    for role, usual in _FED_NAMES.items():
        tensor = facts.signature.having(role)
        if tensor and tensor.name != own[usual] and tensor not in facts.signature.likely:
            raise _other_name(usual, own[usual], tensor.name)
    _require_named_caches(names, facts)
    inputs = {tensor.name for tensor in facts.index.main.inputs}
    if own["input_ids"] not in inputs and "embedding" not in settings["model"]:
        raise refusal(f"needs token ids, or a graph that embeds them, and {CONFIG} gives it neither")
    if all(tensor.name != own["logits"] for tensor in facts.index.main.outputs):
        raise UsageError(f"{CONFIG} has '{own['logits']}' as logits, which is no output. Repair or remove that file.")
    logits = own.pop("logits")
    return FedNames({usual: name for usual, name in own.items() if name in inputs}, logits)


def _require_named_caches(names: dict[str, Any], facts: Facts) -> None:
    patterns = [str(names.get(key) or usual) for key, usual in CACHE_NAMES.items()]
    patterns += [str(names[key]) for key in ("past_names", "present_names") if key in names]
    expression = "|".join(re.escape(pattern).replace("%d", r"\d+") for pattern in patterns)
    for pair in facts.signature.presents.items():
        for tensor in pair:
            if not re.fullmatch(expression, tensor.name):
                raise UsageError(f"No pattern in {CONFIG} names the cache '{tensor.name}'. Repair or remove that file.")


def _other_name(key: str, configured: str, found: str) -> UsageError:
    return UsageError(f"{CONFIG} has '{configured}' as {key}, but the graph has '{found}'. Repair or remove that file.")


def is_other_graph(config: Config, model: Path | None) -> bool:
    """True if genai_config.json names this model as something other than the decoder, such as a vision encoder."""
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
    """The files that the config names apart from the decoder, with their external data."""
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
