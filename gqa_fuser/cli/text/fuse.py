"""The report of `fuse`, for a reader who does not know the kernel."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from gqa_fuser.cli.text.bench import bench_lines
from gqa_fuser.cli.text.graphs import graph_table, sections
from gqa_fuser.cli.text.layers import by_layers, counted, cross_layers, form_text, sizes_text
from gqa_fuser.cli.text.shared import field, printable
from gqa_fuser.cli.text.terms import findings_lines, terms_lines
from gqa_fuser.cli.text.verify import loss_text
from gqa_fuser.report import FuseReport, Graph, Layer
from gqa_fuser.runtime.targets import targets

_NOTHING = "Nothing was written."


def fuse_lines(report: FuseReport, source: Path | None = None) -> Iterator[str]:
    """With the `source` that was fused, it ends with the command to run next."""
    if len(report.graphs) > 1:
        yield from _folder_lines(report)
    elif report.layers:
        yield f"Fused {_count(report)} for {report.target}{_kept(report)}"
        yield from _graph_lines(report)
    else:
        yield f"Found no attention in the model. {_NOTHING}"
        return
    yield from terms_lines(report)
    yield from field("Warning", report.warnings)
    written = report.folder or report.output
    yield f"Wrote {printable(written)}" if written else _NOTHING
    if report.bench:
        yield ""
        yield from bench_lines(report.bench)
    elif source and written:
        yield from _next_lines(report, str(source), written)


def _folder_lines(report: FuseReport) -> Iterator[str]:
    decoders = [graph for graph in report.graphs if graph.status != "copied"]
    rewritten = sum(graph.status == "rewritten" for graph in decoders)
    yield f"Fused {rewritten} of {len(decoders)} decoders for {report.target}"
    yield from graph_table(report.graphs, _outcome)
    own = {graph.name: graph.report for graph in decoders}
    yield from sections({name: list(_graph_lines(each)) for name, each in own.items() if isinstance(each, FuseReport)})
    yield ""
    if report.folder:
        yield "The whole folder"


def _outcome(graph: Graph) -> str:
    if graph.status == "rewritten" and isinstance(graph.report, FuseReport):
        return f"fused {_count(graph.report)}{_kept(graph.report)}"
    return f"{'left as it is' if graph.status == 'left' else 'copied'}: {graph.reason}"


def _count(report: FuseReport) -> str:
    fused, total = counted(report.layers)
    return f"{0 if report.nodes_after is None else fused} of {total} attention layers"


def _kept(report: FuseReport) -> str:
    kept, _ = counted([layer for layer in report.layers if layer.status == "kept"])
    return f" ({kept} already were)" if kept else ""


def _graph_lines(report: FuseReport) -> Iterator[str]:
    if report.nodes_after is not None:
        yield from field("Changed", [" ".join(_changes(report))])
    yield from _descriptions(report.layers)
    if report.nodes_after is not None:
        yield from field("Verified", [_verification(report)])
    yield from field("Dims", [" ".join(_dims(report))])
    for step in report.passes if report.nodes_after is not None else ():
        yield from field(step.name.replace("_", " ").capitalize().replace("Kv", "KV"), step.summary)
    yield from field("Loss", [loss_text(report.loss)] if report.loss else [])
    yield from findings_lines(report)


def _changes(report: FuseReport) -> Iterator[str]:
    yield "Each fused layer's attention is one GroupQueryAttention node."
    yield f"The graph has {report.nodes_after:,} nodes, and had {report.nodes_before:,}."
    cross = cross_layers(report.layers)
    if cross:
        yield f"Cross attention, in {cross} layer{'s' if cross > 1 else ''}, stays as it is."
    if report.shared_buffer and not any(step.name == "caller" and step.summary for step in report.passes):
        uses = "is updated" if report.consumer == "onnxruntime-genai" else "can be updated"
        yield f"The cache {uses} in place, which is faster: each past and its present are then one shared buffer."


def _dims(report: FuseReport) -> Iterator[str]:
    """The names on the inputs matter to a caller who fixes a dimension by its name."""
    inputs = {entry.name for entry in report.signature}
    changed = [each for each in report.dims if each.actual]
    renamed = dict.fromkeys(f"{each.declared} -> {each.actual}" for each in changed if inputs & set(each.tensors))
    if renamed:
        yield f"Renamed on the inputs: {', '.join(renamed)}."
    false = sum(each.severity == "false" for each in changed)
    if false:
        yield f"Corrected {false} false declaration{'s' if false > 1 else ''}."


def _descriptions(layers: Sequence[Layer]) -> Iterator[str]:
    """What the planned layers compute, and how they are written."""
    sizes = []
    forms = []
    for layer in layers:
        if layer.attention and layer.form:
            sizes.append((layer.index, sizes_text(layer.attention)))
            forms.append((layer.index, form_text(layer.form, layer.attention)))
    yield from field("Attention", by_layers(sizes, len(sizes)))
    yield from field("Form", by_layers(forms, len(forms)))


def _verification(report: FuseReport) -> str:
    if report.max_error is not None:
        return f"largest error {report.max_error:.1e}, {report.verification}"
    if all(layer.status != "fused" for layer in report.layers):
        return report.verification or "nothing was rewritten"
    return "NO (--no-verify)"


def _next_lines(report: FuseReport, source: str, written: str) -> Iterator[str]:
    provider = next(target.provider for target in targets().targets if target.name == report.target)
    if report.target == "cpu" or provider is None:
        purpose = "see what it gained"
        words = ["bench", source, written]
    else:
        purpose = f"check it on a machine with {provider}"
        is_lossy = any(step.name in ("weights", "kv_cache", "precision") for step in report.passes)
        words = ["verify", written if is_lossy else source, written, "--provider", provider]
    yield f"Next, {purpose}: {printable(shlex.join(['gqa-fuser', *words]))}"
