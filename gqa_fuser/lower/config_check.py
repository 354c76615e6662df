"""What the export's configs say of attention that the graph does not have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gqa_fuser.files.config import Config, number
from gqa_fuser.ir.block import AttentionBlock

_SOFTCAP_DIGITS = 3


def disagreements(config: Config, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    if config.problem:
        yield f"{config.problem} It was not needed."
    blocks = [block for block in blocks if block.latent is None]  # its heads are not the config's
    if not blocks:
        return
    for compare in (_softcap, _window, _rotary_switch, _head_counts):
        for difference in compare(config, blocks):
            yield f"config.json {difference}. The graph was followed; if the config is right, the export is faulty."


def _softcap(config: Config, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    stated = number(config.entries.get("attn_logit_softcapping"))
    found = {round(block.softcap or 0, _SOFTCAP_DIGITS) for block in blocks}
    if stated and stated > 0 and round(stated, _SOFTCAP_DIGITS) not in found:
        yield f"has a softcap of {stated} on the attention scores, but the graph has {max(found) or 'none'}"


def _window(config: Config, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    stated = config.count("sliding_window")
    if not stated or not _slides(config):
        return
    if config.max_positions and stated >= config.max_positions:
        return
    if any(block.mask.bias for block in blocks):  # the window may be in there
        return
    found = {block.mask.window or 0 for block in blocks}
    if stated not in found:
        yield f"has a sliding window of {stated}, but the graph has {max(found) or 'none'}"


def _slides(config: Config) -> bool:
    kinds = config.entries.get("layer_types")
    if isinstance(kinds, list):
        return "sliding_attention" in kinds
    return bool(config.entries.get("use_sliding_window", True))


def _rotary_switch(config: Config, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    if config.scaling_kind not in ("longrope", "su", "dynamic"):
        return
    rotaries = [block.rotary for block in blocks if block.rotary]
    if rotaries and all(rotary.positions for rotary in rotaries):
        name = "dynamic NTK scaling" if config.scaling_kind == "dynamic" else "LongRoPE's switch"
        yield f"changes the rotary frequencies with the length ({name}), but the graph has one fixed set"


def _head_counts(config: Config, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    counts = {
        "num_attention_heads": {block.heads for block in blocks},
        "num_key_value_heads": {block.kv_heads for block in blocks},
        "head_dim": {block.head_size for block in blocks},
    }
    for key, found in counts.items():
        stated = config.count(key)
        if stated and stated not in found:
            yield f"has {key} = {stated}, but the graph has {max(found)}"
