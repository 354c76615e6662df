"""The reports of `fuse` and `inspect`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gqa_fuser.cli.text.shared import field, printable, table
from gqa_fuser.cli.text.signature import signature_lines
from gqa_fuser.report import Attention, Form, FuseReport, InspectReport, Layer, Refusal

_MIB = 2**20


def fuse_lines(report: FuseReport) -> Iterator[str]:
    if not report.layers:
        yield "Found no attention in the model. Nothing was written."
        return
    kept = sum(layer.status == "kept" for layer in report.layers)
    yield _headline(report, kept)
    yield from _descriptions(report.layers)
    if report.nodes_after is not None:
        yield from field("Nodes", [f"{report.nodes_before:,} -> {report.nodes_after:,}"])
        yield from field("Verified", [_verification(report, kept)])
    changes = [f"{each.declared} -> {each.actual}" for each in report.dims if each.actual]
    if changes:
        yield from field("Dims", [", ".join(dict.fromkeys(changes))])
    for step in report.passes:
        yield from field(step.name.replace("_", " ").capitalize(), step.summary)
    yield from _details(report)
    yield f"Wrote {printable(report.output)}" if report.output else "Nothing was written."


def inspect_lines(report: InspectReport) -> Iterator[str]:
    if not report.layers:
        yield "Found no attention in the model."
        yield ""
        yield from signature_lines(report.signature)
        return
    header = ("Layer", "Heads", "KV", "Size", "Type", "Found", f"Plan for {report.target}")
    rows = [(layer.index, *_found(layer.attention), _plan(layer)) for layer in report.layers]
    yield from table([header, *rows])
    yield ""
    yield from signature_lines(report.signature)
    yield ""
    yield from _details(report)


def _headline(report: FuseReport, kept: int) -> str:
    count = 0 if report.nodes_after is None else report.fused
    headline = f"Fused {count} of {len(report.layers)} attention layers for {report.target}"
    if kept:
        headline += f" ({kept} already were)"
    return headline


def _descriptions(layers: Sequence[Layer]) -> Iterator[str]:
    """What the planned layers compute, and how they are written."""
    sizes = []
    forms = []
    for layer in layers:
        if layer.attention and layer.form:
            sizes.append((layer.index, _sizes(layer.attention)))
            forms.append((layer.index, _form(layer.form, layer.attention)))
    yield from field("Attention", _by_layers(sizes, len(sizes)))
    yield from field("Form", _by_layers(forms, len(forms)))


def _verification(report: FuseReport, kept: int) -> str:
    if report.max_error is not None:
        return f"largest error {report.max_error:.1e}, {report.verification}"
    if kept == report.fused:
        return "nothing was rewritten"
    return "NO (--no-verify)"


def _found(attention: Attention | None) -> tuple[object, ...]:
    """The cells from Heads to Found."""
    if attention is None:
        return ("-", "-", "-", "-", "-")
    features = ", ".join(_features(attention))
    return (attention.heads, attention.kv_heads, attention.head_size, attention.dtype, features or "-")


def _plan(layer: Layer) -> str:
    if layer.attention and layer.form:
        action = "keep" if layer.status == "kept" else "fuse"
        return f"{action}: {_form(layer.form, layer.attention)}"
    if layer.refusal:
        return f"leave [{layer.refusal.code}]"
    return ""


def _sizes(attention: Attention) -> str:
    heads = f"{attention.heads} heads, {attention.kv_heads} KV heads, head size {attention.head_size}"
    return ", ".join([heads, attention.dtype, *_features(attention)])


def _features(attention: Attention) -> Iterator[str]:
    if attention.rotary:
        yield _rotary(attention)
    if attention.window:
        yield f"window {attention.window}"
    if attention.softcap:
        yield f"softcap {attention.softcap:g}"
    if attention.sinks:
        yield "sinks"
    if attention.mask == "custom":
        yield "custom mask"
    if attention.mask == "causal":
        yield "no padding mask"
    if not attention.cache:
        yield "no cache"


def _rotary(attention: Attention) -> str:
    text = f"{attention.rotary} rotary"
    if attention.rotary_dims and attention.rotary_dims < attention.head_size:
        text += f" on {attention.rotary_dims}"
    return text


def _form(form: Form, attention: Attention) -> str:
    parts = [f"padding {form.padding}"]
    parts.append("packed QKV" if form.packed_qkv else "separate Q/K/V")
    if attention.rotary:
        parts.append("do_rotary" if form.do_rotary else "rotary outside the node")
    if form.qk_norm:
        parts.append("Q/K norm inside")
    if form.query_seqlens:
        parts.append("query_seqlens")
    if not form.guard:
        parts.append("no guards")
    return ", ".join(parts)


def _details(report: FuseReport) -> Iterator[str]:
    if report.oldest_onnxruntime:
        yield from field("onnxruntime", [_releases(report)])
        yield from field("Context", [_context(report)])
    if report.cache_bytes is not None:
        yield from field("Cache", [f"{report.cache_bytes / _MIB:,.1f} MiB a sequence at max_length"])
    yield from field("Raises unless", (each.message for each in report.restrictions if each.enforced))
    yield from field("Not checked", (each.message for each in report.restrictions if not each.enforced))
    yield from field("Note", _notes(report.layers))
    yield from field("Left unfused", _refusals(report.layers))
    yield from field("Unsafe nodes", (f"'{each.node}': {each.message}" for each in report.hazards))
    yield from field("Warning", report.warnings)


def _releases(report: FuseReport) -> str:
    if report.newest_onnxruntime:
        return f"{report.oldest_onnxruntime} to {report.newest_onnxruntime} only"
    return f"{report.oldest_onnxruntime} or later"


def _context(report: FuseReport) -> str:
    if report.max_positions:
        text = f"up to {report.max_positions:,} positions (from {report.max_positions_source})"
    else:
        text = "no new bound"
    if report.shared_buffer:
        text += "; past and present can share a buffer"
    return text


def _notes(layers: Sequence[Layer]) -> Iterator[str]:
    planned = [layer for layer in layers if layer.form]
    notes = [(layer.index, note) for layer in planned for note in layer.notes]
    return _by_layers(notes, len(planned))


def _refusals(layers: Sequence[Layer]) -> Iterator[str]:
    """Each code once, with its layers and the words of the first of them."""
    firsts: dict[str, Refusal] = {}
    indices: dict[str, list[int]] = {}
    for layer in layers:
        if layer.refusal:
            firsts.setdefault(layer.refusal.code, layer.refusal)
            indices.setdefault(layer.refusal.code, []).append(layer.index)
    for code, first in firsts.items():
        yield f"{_span(indices[code])} [{code}] at '{first.node}': {first.found}. {first.advice}"


def _by_layers(entries: Iterable[tuple[int, str]], total: int) -> Iterator[str]:
    """Each distinct text once, with its layers unless it holds for all."""
    groups: dict[str, list[int]] = {}
    for index, text in entries:
        groups.setdefault(text, []).append(index)
    for text, indices in groups.items():
        yield text if len(indices) == total else f"{_span(indices)}: {text}"


def _span(indices: Sequence[int]) -> str:
    """Such as "layers 0-2, 5"."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    noun = "layers" if len(indices) > 1 else "layer"
    return f"{noun} {', '.join(ranges)}"
