"""A folder that has a genai_config.json already, such as the model builder's: what it asks of the fused model."""

from __future__ import annotations

import re
from typing import Any

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.layouts.genai.interface import Fed, refusal
from gqa_fuser.layouts.genai.names import CACHE_NAMES
from gqa_fuser.layouts.genai.values import CONFIG, Entries, put, section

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
    for key in _SIZES:
        put(decoder, key, Entries(CONFIG, decoder).whole(key))
    options = section(decoder, "session_options")
    for key in _THREADS:
        put(options, key, Entries(CONFIG, options).whole(key))


def configured_names(settings: dict[str, Any], facts: Facts) -> Fed:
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
    return Fed({usual: name for usual, name in own.items() if name in inputs}, logits)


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
