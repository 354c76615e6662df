"""Words for layers: what they compute, how they are written, and why they are left."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gqa_fuser.report import Attention, Form, Layer, Refusal

_CROSS = "cross_attention"
_MOST_LISTED = 4  # of layers that come at equal steps


def counted(layers: Sequence[Layer]) -> tuple[int, int]:
    """The fused layers and all self-attention layers, as a person counts them: once, and not once in each branch."""
    own = [layer for layer in layers if not is_cross(layer)]
    total = _distinct(own)
    return total - _distinct([layer for layer in own if layer.refusal]), total


def _distinct(layers: Sequence[Layer]) -> int:
    by_branch = Counter(layer.branch for layer in layers)
    return by_branch.pop(None, 0) + max(by_branch.values(), default=0)


def is_cross(layer: Layer) -> bool:
    return layer.refusal is not None and layer.refusal.code == _CROSS


def cross_layers(layers: Sequence[Layer]) -> int:
    return _distinct([layer for layer in layers if is_cross(layer)])


def sizes_text(attention: Attention) -> str:
    heads = f"{attention.heads} heads, {attention.kv_heads} KV heads, head size {attention.head_size}"
    return ", ".join([heads, attention.dtype, *features_of(attention)])


def features_of(attention: Attention) -> Iterator[str]:
    if attention.rotary:
        yield _rotary(attention)
    if attention.window:
        yield f"window {attention.window}"
    if attention.softcap:
        yield f"softcap {attention.softcap:g}"
    if attention.sinks:
        yield "sinks"
    if attention.value_size:
        yield f"value size {attention.value_size}"
    if attention.cache_kind not in (None, "growing"):
        yield f"{attention.cache_kind} cache"
    if attention.mask == "custom":
        yield "custom mask" if attention.causal else "not causal"
    if attention.mask == "causal":
        yield "no padding mask"
    if not attention.cache:
        yield "no cache"


def _rotary(attention: Attention) -> str:
    text = f"{attention.rotary} rotary"
    if attention.rotary_dims and attention.rotary_dims < attention.head_size:
        text += f" on {attention.rotary_dims}"
    return text


def form_text(form: Form, attention: Attention) -> str:
    parts = [f"padding {form.padding}"]
    parts.append("packed QKV" if form.packed_qkv else "separate Q/K/V")
    if attention.rotary:
        parts.append("do_rotary" if form.do_rotary else "rotary outside the node")
    if form.qk_norm:
        parts.append("Q/K norm inside")
    if not form.causal:
        parts.append("causal=0")
    if form.borrowed:
        parts.append("borrowed K and V")
    if form.window_cache:
        parts.append("window-sized cache")
    if form.query_seqlens:
        parts.append("query_seqlens")
    if form.graph_capture:
        parts.append("graph capture")
    if not form.guard:
        parts.append("no guards")
    return ", ".join(parts)


def notes_of(layers: Sequence[Layer]) -> Iterator[str]:
    planned = [layer for layer in layers if layer.form]
    notes = [(layer.index, note) for layer in planned for note in layer.notes]
    return by_layers(notes, len(planned))


def refusals_of(layers: Sequence[Layer]) -> Iterator[str]:
    """Each code once, with its layers and the words of the first of them."""
    firsts: dict[str, Refusal] = {}
    indices: dict[str, list[int]] = {}
    for layer in layers:
        if layer.refusal:
            firsts.setdefault(layer.refusal.code, layer.refusal)
            indices.setdefault(layer.refusal.code, []).append(layer.index)
    for code, first in firsts.items():
        yield f"{span(indices[code])} [{code}] at '{first.node}': {first.found}. {first.advice}"


def by_layers(entries: Iterable[tuple[int, str]], total: int) -> Iterator[str]:
    """Each distinct text once, with its layers unless it holds for all."""
    groups: dict[str, list[int]] = {}
    for index, text in entries:
        groups.setdefault(text, []).append(index)
    for text, indices in groups.items():
        yield text if len(indices) == total else f"{span(indices)}: {text}"


def span(indices: Sequence[int]) -> str:
    """Such as "layers 0-2, 5"."""
    return f"{'layers' if len(indices) > 1 else 'layer'} {numbers(indices)}"


def numbers(indices: Sequence[int]) -> str:
    steps = {after - before for before, after in itertools.pairwise(indices)}
    if len(indices) > _MOST_LISTED and len(steps) == 1 and steps != {1}:
        return f"{indices[0]}, {indices[1]} ... {indices[-1]}"
    runs: list[list[int]] = []
    for index in indices:
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(ranges)
