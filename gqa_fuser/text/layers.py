"""Words for a graph and its layers, which the summaries and the details of `fuse` and `inspect` share."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gqa_fuser.report import Attention, Form, FuseReport, Graph, Layer, Refusal, Restriction
from gqa_fuser.text.formatting import first_and_others, plural

NO_ATTENTION = "Found no attention in the model."
_CROSS = "cross_attention"
_MOST_LISTED = 4  # of layers that come at equal steps


def counted(layers: Sequence[Layer]) -> tuple[int, int]:
    """How many self-attention layers are fused, and how many there are. One in both branches of an If counts once."""
    own = [layer for layer in layers if not _is_cross(layer)]
    total = _distinct(own)
    return total - _distinct([layer for layer in own if layer.refusal]), total


def _distinct(layers: Sequence[Layer]) -> int:
    by_branch = Counter(layer.branch for layer in layers)
    return by_branch.pop(None, 0) + max(by_branch.values(), default=0)


def _is_cross(layer: Layer) -> bool:
    return layer.refusal is not None and layer.refusal.code == _CROSS


def cross_layers(layers: Sequence[Layer]) -> int:
    return _distinct([layer for layer in layers if _is_cross(layer)])


def is_encoder(report: FuseReport) -> bool:
    """True if the graph keeps no state, and its tokens attend to later ones in every layer."""
    may_be_a_decoder = any(each.role in ("state", "score_mask") for each in report.signature)
    return bool(report.layers) and not may_be_a_decoder and all(map(_looks_ahead, report.layers))


def _looks_ahead(layer: Layer) -> bool:
    if layer.attention:
        return not layer.attention.causal and layer.attention.cache_kind is None
    return layer.refusal is not None and layer.refusal.code == "not_causal" and "later tokens" in layer.refusal.found


def _holds_an_encoder(graph: Graph) -> bool:
    return isinstance(graph.report, FuseReport) and is_encoder(graph.report)


def count_text(report: FuseReport) -> str:
    """How many layers `fuse` has fused, as in "2 of 2 attention layers"."""
    fused, total = counted(report.layers)
    kept, _ = counted([layer for layer in report.layers if layer.status == "kept"])
    text = f"{0 if report.nodes_after is None else fused} of {total} attention layers"
    if is_encoder(report):
        text += " of this encoder"
    return f"{text} ({kept} already were)" if kept else text


def folder_count_text(graphs: Sequence[Graph]) -> str:
    """How many of a folder's graphs are fused, as in "3 of 3 decoders and 1 of 1 encoder"."""
    parts = []
    for noun, are_encoders in (("decoder", False), ("encoder", True)):
        own = [each for each in graphs if each.status != "copied" and _holds_an_encoder(each) == are_encoders]
        if own:
            parts.append(f"{sum(map(_is_fused, own))} of {plural(len(own), noun)}")
    return " and ".join(parts) or f"0 of {len(graphs)} graphs"


def _is_fused(graph: Graph) -> bool:
    """Other passes may have rewritten a graph in which no layer is fused."""
    return graph.status == "rewritten" and isinstance(graph.report, FuseReport) and graph.report.fused > 0


def reason_text(graph: Graph) -> str:
    """Why a graph of a folder is not rewritten."""
    if graph.status == "copied" and _holds_an_encoder(graph):
        return "it is an encoder"
    return graph.reason or "the folder cannot be written whole"


def descriptions(layers: Sequence[Layer]) -> dict[str, list[str]]:
    """By label, what the planned layers compute and how they are written."""
    sizes = []
    forms = []
    for layer in layers:
        if layer.attention and layer.form:
            sizes.append((layer.index, _sizes_text(layer.attention)))
            forms.append((layer.index, form_text(layer.form, layer.attention)))
    return {"Attention": list(_by_layers(sizes, len(sizes))), "Form": list(_by_layers(forms, len(forms)))}


def _sizes_text(attention: Attention) -> str:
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
    if form.static_shapes:
        parts.append("static shapes")
    if not form.guard:
        parts.append("no guards")
    return ", ".join(parts)


def notes_of(layers: Sequence[Layer]) -> Iterator[str]:
    planned = [layer for layer in layers if layer.form]
    notes = [(layer.index, note) for layer in planned for note in layer.notes]
    return _by_layers(notes, len(planned))


def refusals_of(report: FuseReport) -> Iterator[str]:
    """Each code once, with its layers and the words of the first. Cross attention counts only if there is no other."""
    layers = [layer for layer in report.layers if not _is_cross(layer)] or report.layers
    firsts: dict[str, Refusal] = {}
    indices: dict[str, list[int]] = {}
    for layer in layers:
        if layer.refusal:
            firsts.setdefault(layer.refusal.code, layer.refusal)
            indices.setdefault(layer.refusal.code, []).append(layer.index)
    for code, first in firsts.items():
        yield f"{_span(indices[code])} [{code}] at '{first.node}': {first.found}. {first.advice}"


def hazards_of(report: FuseReport) -> Iterator[str]:
    """Each message about unsafe nodes once, with the first of its nodes."""
    nodes: dict[str, list[str]] = {}
    for hazard in report.hazards:
        nodes.setdefault(hazard.message, []).append(f"'{hazard.node}'")
    return (f"{first_and_others(names)}: {message}" for message, names in nodes.items())


def binding_restrictions(report: FuseReport) -> list[Restriction]:
    """The restrictions that the model's caller could run into."""
    return [each for each in report.restrictions if each.code not in report.kept_by_consumer]


def renamed_dimensions(report: FuseReport) -> list[str]:
    """Each dimension of an input that was renamed, as "old -> new"."""
    inputs = {entry.name for entry in report.signature}
    changed = [each for each in report.dims if each.actual and inputs & set(each.tensors)]
    return list(dict.fromkeys(f"{each.declared} -> {each.actual}" for each in changed))


def _by_layers(entries: Iterable[tuple[int, str]], total: int) -> Iterator[str]:
    """Each distinct text once, with its layers unless it holds for all."""
    groups: dict[str, list[int]] = {}
    for index, text in entries:
        groups.setdefault(text, []).append(index)
    for text, indices in groups.items():
        yield text if len(indices) == total else f"{_span(indices)}: {text}"


def _span(indices: Sequence[int]) -> str:
    """Layers by their numbers, as in "layers 0-2, 5"."""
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
