"""Reports as text for a terminal. Whatever comes from a model is printed as text, never as markup or control codes."""

from __future__ import annotations

import itertools
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gqa_fuser.report import (
    Attention,
    BenchReport,
    DimFinding,
    DimsReport,
    Form,
    FuseReport,
    InspectReport,
    Layer,
    Support,
    TargetsReport,
    VerifyReport,
)

_LABEL = 14


def printable(text: object) -> str:
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _field(label: str, texts: Iterable[str]) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size((110, 0)).columns, 60), 120)
    for number, text in enumerate(texts):
        first = f"  {label if number == 0 else '':{_LABEL}}"
        yield from textwrap.wrap(
            printable(text),
            width,
            initial_indent=first,
            subsequent_indent=" " * (_LABEL + 4),
            break_long_words=False,
            break_on_hyphens=False,
        )


def _span(indices: Sequence[int]) -> str:
    runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(indices) > 1)} {text}"


def _by_layers(entries: Iterable[tuple[int, str]], total: int) -> Iterator[str]:
    """Each distinct text once, with its layers unless it holds for all."""
    groups: dict[str, list[int]] = {}
    for index, text in entries:
        groups.setdefault(text, []).append(index)
    return (text if len(indices) == total else f"{_span(indices)}: {text}" for text, indices in groups.items())


def _listed(*parts: object) -> str:
    return ", ".join(part for part in parts if part and isinstance(part, str))


def _sizes(attention: Attention) -> str:
    heads = f"{attention.heads} heads, {attention.kv_heads} KV heads, head size {attention.head_size}"
    return _listed(heads, attention.dtype, _features(attention))


def _features(attention: Attention) -> str:
    rotary = attention.rotary and f"{attention.rotary} rotary"
    partial = attention.rotary_dims and attention.rotary_dims < attention.head_size
    parts = [
        f"{rotary} on {attention.rotary_dims}" if partial else rotary,
        attention.window and f"window {attention.window}",
        attention.softcap and f"softcap {attention.softcap:g}",
        attention.sinks and "sinks",
        attention.mask == "custom" and "custom mask",
        attention.mask == "causal" and "no padding mask",
        not attention.cache and "no cache",
    ]
    return _listed(*parts)


def _form(form: Form, attention: Attention) -> str:
    rotary = attention.rotary and ("do_rotary" if form.do_rotary else "rotary outside the node")
    parts = [f"padding {form.padding}", "packed QKV" if form.packed_qkv else "separate Q/K/V", rotary]
    extras = {"Q/K norm inside": form.qk_norm, "query_seqlens": form.query_seqlens, "no guards": not form.guard}
    return _listed(*parts, *(text for text, shown in extras.items() if shown))


def _refusals(layers: Sequence[Layer]) -> Iterator[str]:
    refused = [(layer.index, layer.refusal) for layer in layers if layer.refusal]
    for code in dict.fromkeys(refusal.code for _, refusal in refused):
        indices, first = [i for i, r in refused if r.code == code], next(r for _, r in refused if r.code == code)
        yield f"{_span(indices)} [{code}] at '{first.node}': {first.found}. {first.advice}"


def _details(report: FuseReport) -> Iterator[str]:
    planned = [layer for layer in report.layers if layer.form]
    if report.oldest_onnxruntime:
        later = f"to {report.newest_onnxruntime} only" if report.newest_onnxruntime else "or later"
        yield from _field("onnxruntime", [f"{report.oldest_onnxruntime} {later}"])
        bound = (
            f"up to {report.max_positions:,} positions (from {report.max_positions_source})"
            if report.max_positions
            else "no new bound"
        )
        yield from _field("Context", [bound + "; past and present can share a buffer" * report.shared_buffer])
    if report.cache_bytes is not None:
        yield from _field("Cache", [f"{report.cache_bytes / 2**20:,.1f} MiB a sequence at max_length"])
    yield from _field("Raises unless", (each.message for each in report.restrictions if each.enforced))
    yield from _field("Not checked", (each.message for each in report.restrictions if not each.enforced))
    yield from _field("Note", _by_layers(((each.index, note) for each in planned for note in each.notes), len(planned)))
    yield from _field("Left unfused", _refusals(report.layers))
    yield from _field("Unsafe nodes", (f"'{each.node}': {each.message}" for each in report.hazards))
    yield from _field("Warning", report.warnings)


def fuse_lines(report: FuseReport) -> Iterator[str]:
    if not report.layers:
        yield "Found no attention in the model. Nothing was written."
        return
    kept = sum(layer.status == "kept" for layer in report.layers)
    count = 0 if report.nodes_after is None else report.fused
    yield (
        f"Fused {count} of {len(report.layers)} attention layers for {report.target}"
        + f" ({kept} already were)" * bool(kept)
    )
    described = [
        (layer.index, layer.attention, layer.form) for layer in report.layers if layer.attention and layer.form
    ]
    yield from _field("Attention", _by_layers(((i, _sizes(a)) for i, a, _ in described), len(described)))
    yield from _field("Form", _by_layers(((i, _form(form, a)) for i, a, form in described), len(described)))
    if report.nodes_after is not None:
        yield from _field("Nodes", [f"{report.nodes_before:,} -> {report.nodes_after:,}"])
        verified = "nothing was rewritten" if kept == report.fused else "NO (--no-verify)"
        if report.max_error is not None:
            verified = f"largest error {report.max_error:.1e}, {report.verification}"
        yield from _field("Verified", [verified])
    changes = [f"{each.declared} -> {each.actual}" for each in report.dims if each.actual]
    yield from _field("Dims", [", ".join(dict.fromkeys(changes))] if changes else [])
    yield from _details(report)
    yield f"Wrote {printable(report.output)}" if report.output else "Nothing was written."


def inspect_lines(report: InspectReport) -> Iterator[str]:
    if not report.layers:
        yield "Found no attention in the model."
        return
    rows: list[Sequence[object]] = [("Layer", "Heads", "KV", "Size", "Type", "Found", f"Plan for {report.target}")]
    for layer in report.layers:
        a = layer.attention
        found = (a.heads, a.kv_heads, a.head_size, a.dtype, _features(a) or "-") if a else ("-",) * 5
        plan = f"leave [{layer.refusal.code}]" if layer.refusal else ""
        if a and layer.form:
            plan = f"{'keep' if layer.status == 'kept' else 'fuse'}: {_form(layer.form, a)}"
        rows.append((layer.index, *found, plan))
    yield from table(rows)
    yield ""
    yield from _details(report)


def _cause(error: str) -> str:
    """A guard's message, or the end of onnxruntime's."""
    guard = error.partition("gqa-fuser guard ")[2].partition("' Status")[0]
    return guard or error.rpartition("Status Message: ")[2][:120]


def verify_lines(report: VerifyReport) -> Iterator[str]:
    rows = [(s.name, s.status, "" if s.error is None else f"{s.error:.1e}", _cause(s.detail)) for s in report.scenarios]
    yield from table([("Scenario", "Result", "Error", ""), *rows])
    yield ""
    verdict = "The models agree" if report.ok else "The models were NOT shown to agree"
    tolerance = f"tolerance {report.tolerance:.0e}: {report.metric}, relative to the largest logit"
    yield f"{verdict} on {report.provider} ({tolerance})."


def _finding(finding: DimFinding) -> str:
    more = f" and {len(finding.tensors) - 1} more" * (len(finding.tensors) > 1)
    where = f"{finding.tensors[0]}{more}" + f", axis {finding.axis}" * (finding.axis is not None)
    change = f" ('{finding.declared}'" + f" -> {finding.actual}" * bool(finding.actual) + ")"
    sizes = ", ".join(f"{name}={value}" for name, value in (finding.example or {}).items())
    return (
        f"{where}: {finding.message}"
        + change * (finding.severity != "false")
        + f"; they differ at {sizes}" * bool(sizes)
    )


def dims_lines(report: DimsReport) -> Iterator[str]:
    counts = Counter(finding.severity for finding in report.findings)
    yield f"{counts['false']} false, {counts['unknown']} unknown, {counts['note']} unconventional"
    for severity in ("false", "unknown", "note"):
        yield from _field(severity.capitalize(), (_finding(f) for f in report.findings if f.severity == severity))
    if report.output:
        yield from _field("Renamed", (f"{old} -> {new}" for old, new in report.renamed.items()))
        yield f"Wrote {printable(report.output)}"
    elif report.findings:
        yield "Pass -o OUT to write a repaired model."


def bench_lines(report: BenchReport) -> Iterator[str]:
    rows: list[Sequence[object]] = [("Workload", "Model", "Cache", "Median ms", "Quartiles", "Speed-up")]
    for (past, new), group in itertools.groupby(report.timings, lambda timing: (timing.past, timing.new)):
        timings = list(group)
        base = next((timing.median_ms for timing in timings if timing.median_ms), 0)
        for t in timings:
            figures = (
                (f"{t.median_ms:.2f}", f"{t.low_ms:.2f}-{t.high_ms:.2f}", f"{base / t.median_ms:.2f}x")
                if t.median_ms
                else ("-", "-", _cause(t.detail))
            )
            rows.append((f"decode after {past}" if past else f"prompt of {new}", t.model, t.cache, *figures))
    yield from table(rows)
    yield ""
    yield f"{report.provider}, onnxruntime {report.onnxruntime}"
    yield from _field("Load time", (f"{seconds:.2f} s {model}" for model, seconds in report.load_seconds.items()))


def support_text(support: Support) -> str:
    word = {"right": "yes", "unknown": "?", "error": "error"}.get(support.status, support.status.upper())
    return word + f" {support.since}+" * bool(support.since) + " (read)" * (support.evidence == "read")


def target_rows(report: TargetsReport) -> list[list[str]]:
    targets = report.targets
    return [
        ["", *(target.name for target in targets)],
        *([feature, *(support_text(target.features[feature]) for target in targets)] for feature in report.features),
        ["default padding", *(target.padding for target in targets)],
        ["default packed QKV", *("yes" if target.packed_qkv else "no" for target in targets)],
    ]


def targets_lines(report: TargetsReport) -> Iterator[str]:
    yield from table(target_rows(report))
    yield ""
    yield "IGNORED and WRONG give a wrong result with no error. (read) was taken from source code; the rest was run."
    yield ""
    for target in report.targets:
        yield from _field(target.name, [target.description, *target.notes])
