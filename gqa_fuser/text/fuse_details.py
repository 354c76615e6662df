"""What `fuse --verbose` and `inspect --verbose` print: every layer, input, pass and restriction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from gqa_fuser.report import Attention, FuseReport, Graph, Input, InspectReport, Layer, ModelFile, PassReport, Placement
from gqa_fuser.text.bench import bench_lines
from gqa_fuser.text.final_run import final_run_text
from gqa_fuser.text.formatting import field, first_and_others, graph_table, plural, sections, table, written_line
from gqa_fuser.text.layers import (
    NO_ATTENTION,
    binding_restrictions,
    count_text,
    counted,
    cross_layers,
    descriptions,
    features_of,
    folder_count_text,
    form_text,
    hazards_of,
    notes_of,
    numbers,
    reason_text,
    refusals_of,
    renamed_dimensions,
)
from gqa_fuser.text.model_files import defaults_text, file_table, has_several_precisions, output_of, size_change
from gqa_fuser.text.verify import loss_text

_MIB = 2**20


def fuse_details(report: FuseReport) -> Iterator[str]:
    if len(report.graphs) > 1:
        yield from _folder_lines(report)
    else:
        yield headline(report) if report.layers or report.is_only_converted else NO_ATTENTION
        yield from _graph_lines(report)
    if report.layers or report.nodes_after is not None:
        yield from _terms_lines(report)
    yield from _file_lines(report)
    yield from field("Warning", report.warnings)
    yield written_line(output_of(report))
    if report.bench:
        yield ""
        yield from bench_lines(report.bench)


def headline(report: FuseReport) -> str:
    """How much is fused, and how much has only been given another precision."""
    others = [graph for graph in report.graphs if graph.status not in ("converted", "omitted")]
    converted = sum(graph.status == "converted" for graph in report.graphs)
    if report.is_only_converted:
        what = plural(converted, "graph") if len(report.graphs) > 1 else "the model"
        return f"Converted {what} for {report.target}. There is no causal attention to fuse"
    fused = folder_count_text(others) if len(report.graphs) > 1 else count_text(report)
    further = f", and converted {plural(converted, 'other graph')}" if converted else ""
    return f"Fused {fused} for {report.target}{further}"


def _folder_lines(report: FuseReport) -> Iterator[str]:
    yield headline(report)
    yield from graph_table(report.graphs, _outcome)
    own = {graph.name: graph.report for graph in report.graphs if graph.status != "copied"}
    yield from sections({name: list(_graph_lines(each)) for name, each in own.items() if isinstance(each, FuseReport)})
    yield ""
    if report.folder:
        yield "The whole folder"


def _outcome(graph: Graph) -> str:
    if graph.status == "rewritten" and isinstance(graph.report, FuseReport):
        return f"fused {count_text(graph.report)}"
    if graph.status == "converted":
        return graph.status
    return f"{'left as it is' if graph.status == 'left' else graph.status}: {reason_text(graph)}"


def _file_lines(report: FuseReport) -> Iterator[str]:
    if report.dtypes:
        available = ", ".join(report.dtypes.available) or "none that every graph has"
        yield from field("Dtypes", [f"{available}. By default: {defaults_text(report.dtypes)}."])
    if len(report.files) == 1:
        yield from field("Size", [size_change(report.files)])
    elif report.files:
        yield ""
        yield from file_table(report)
        lossy = [file for file in report.files if file.passes] if has_several_precisions(report) else []
        yield from sections({PurePath(file.path).name: list(_precision_lines(file)) for file in lossy})
        yield ""


def _precision_lines(file: ModelFile) -> Iterator[str]:
    yield from _pass_lines(file.passes)
    yield from field("Loss", [loss_text(file.loss)] if file.loss else [])
    yield from field("Run", [final_run_text(file.final_run)] if file.final_run else [])


def _pass_lines(passes: Sequence[PassReport]) -> Iterator[str]:
    for step in passes:
        yield from field(step.name.replace("_", " ").capitalize().replace("Kv", "KV"), step.summary)


def _graph_lines(report: FuseReport) -> Iterator[str]:
    if report.nodes_after is not None:
        yield from field("Changed", [" ".join(_changes(report))])
    for label, texts in descriptions(report.layers).items():
        yield from field(label, texts)
    if report.nodes_after is not None:
        yield from field("Verified", [_verification(report)])
        yield from field("Run", [final_run_text(report.final_run)] if report.final_run else [])
    yield from field("Dims", [" ".join(_dims(report))])
    yield from _pass_lines(report.passes if report.nodes_after is not None else ())
    yield from field("Loss", [loss_text(report.loss)] if report.loss else [])
    yield from _findings_lines(report)


def _changes(report: FuseReport) -> Iterator[str]:
    if report.fused:
        yield "Each fused layer's attention is one GroupQueryAttention node."
    yield f"The graph has {report.nodes_after:,} nodes, and had {report.nodes_before:,}."
    cross = cross_layers(report.layers)
    if cross:
        yield f"Cross attention, in {plural(cross, 'layer')}, stays as it is."
    if report.shared_buffer and not any(step.name == "caller" and step.summary for step in report.passes):
        uses = "is updated" if report.consumer == "onnxruntime-genai" else "can be updated"
        yield f"The cache {uses} in place, which is faster: each past and its present are then one shared buffer."


def _dims(report: FuseReport) -> Iterator[str]:
    renamed = renamed_dimensions(report)
    if renamed:
        yield f"Renamed on the inputs: {', '.join(renamed)}."
    false = sum(each.severity == "false" for each in report.dims if each.actual)
    if false:
        yield f"Corrected {plural(false, 'false declaration')}."


def _verification(report: FuseReport) -> str:
    if report.max_error is not None:
        return f"largest error {report.max_error:.1e}, {report.verification}"
    if all(layer.status != "fused" for layer in report.layers):
        return report.verification or "nothing was rewritten"
    return "NO (--no-verify)"


def _terms_lines(report: FuseReport) -> Iterator[str]:
    """What the fused model needs, and the input that it no longer takes."""
    yield from field("Needs", _needs(report))
    rules = binding_restrictions(report)
    enforced = [each.message for each in rules if each.enforced]
    unenforced = [each.message for each in rules if not each.enforced]
    yield from field("Limits", _rules("It raises an error on input that breaks", enforced))
    yield from field("Not checked", _rules("It can give wrong values on input that breaks", unenforced))


def _findings_lines(report: FuseReport) -> Iterator[str]:
    yield from field("Note", notes_of(report.layers))
    yield from field("Left unfused", refusals_of(report))
    yield from field("Unsafe nodes", hazards_of(report))


def _needs(report: FuseReport) -> Iterator[str]:
    if report.newest_onnxruntime:
        yield f"It is right only in onnxruntime {report.oldest_onnxruntime} to {report.newest_onnxruntime}."
    elif report.oldest_onnxruntime:
        yield f"It runs in onnxruntime {report.oldest_onnxruntime} or later."
    if report.max_positions:
        yield f"It takes up to {report.max_positions:,} positions (from {report.max_positions_source})."
    if report.cache_bytes is not None:
        yield f"Its cache takes {report.cache_bytes / _MIB:,.1f} MiB a sequence at max_length."


def _rules(opening: str, messages: Sequence[str]) -> Iterator[str]:
    if messages:
        yield f"{opening} {'one of these rules' if len(messages) > 1 else 'this rule'}:"
        yield from (f"- {message}." for message in messages)


def inspect_details(report: InspectReport) -> Iterator[str]:
    yield from _plan_lines(report)
    if report.placement:
        yield ""
        yield from _placement_lines(report.placement)


def _placement_lines(placement: Placement) -> Iterator[str]:
    sentences = []
    for provider, counts in placement.nodes.items():
        operators = ", ".join(f"{count} {op}" for op, count in counts.items())
        sentences.append(f"{provider} ran {sum(counts.values())} nodes: {operators}.")
    yield from field("Placement", sentences)
    copies = f"{placement.copies_to_host} to the host and {placement.copies_from_host} from it, in one step."
    yield from field("Copies", [copies])


def _plan_lines(report: FuseReport) -> Iterator[str]:
    if len(report.graphs) < 2:
        yield from _graph_plan_lines(report)
        return
    yield f"{len(report.graphs)} graphs"
    yield from graph_table(report.graphs, _planned_outcome)
    decoders = {graph.name: graph.report for graph in report.graphs if graph.status != "copied"}
    found = {name: own for name, own in decoders.items() if isinstance(own, FuseReport) and own.layers}
    yield from sections({name: list(_graph_plan_lines(own)) for name, own in found.items()})


def _planned_outcome(graph: Graph) -> str:
    if graph.status == "rewritten" and isinstance(graph.report, FuseReport):
        return "fuse {} of {} layers".format(*counted(graph.report.layers))
    return f"{ {'left': 'leave', 'omitted': 'omit'}.get(graph.status, 'copy') }: {reason_text(graph)}"


def _graph_plan_lines(report: FuseReport) -> Iterator[str]:
    yield from _layer_table(report) if report.layers else [NO_ATTENTION]
    yield ""
    yield from _input_table(report.signature)
    details = [*_terms_lines(report), *_findings_lines(report), *field("Warning", report.warnings)]
    if details:
        yield ""
        yield from details


def _layer_table(report: FuseReport) -> list[str]:
    """A table of the layers, in which equal ones share a row."""
    indices: dict[tuple[object, ...], list[int]] = {}
    for layer in report.layers:
        indices.setdefault((*_found(layer.attention), _plan(layer)), []).append(layer.index)
    header = ("Layers", "Heads", "KV", "Size", "Type", "Found", f"Plan for {report.target}")
    return table([header, *((numbers(own), *cells) for cells, own in indices.items())])


def _found(attention: Attention | None) -> tuple[object, ...]:
    """The cells of the layer table from Heads to Found."""
    if attention is None:
        return ("-", "-", "-", "-", "-")
    features = ", ".join(features_of(attention))
    return (attention.heads, attention.kv_heads, attention.head_size, attention.dtype, features or "-")


def _plan(layer: Layer) -> str:
    if layer.attention and layer.form:
        action = "keep" if layer.status == "kept" else "fuse"
        return f"{action}: {form_text(layer.form, layer.attention)}"
    if layer.refusal:
        return f"leave [{layer.refusal.code}]"
    return ""


def _input_table(signature: Sequence[Input]) -> list[str]:
    """A table of the inputs, in which states that are alike share a row."""
    groups: dict[Input, list[str]] = {}
    for each in signature:
        key = replace(each, name="", output=None) if each.role == "state" else each
        groups.setdefault(key, []).append(each.name)
    rows = [(first_and_others(names), _role(each), each.dtype, _shape(each)) for each, names in groups.items()]
    return table([("Input", "Role", "Type", "Shape"), *rows])


def _role(entry: Input) -> str:
    remarks = [entry.kind] if entry.kind else []
    if entry.stated:
        remarks.append("stated")
    return f"{entry.role} ({', '.join(remarks)})" if remarks else entry.role


def _shape(entry: Input) -> str:
    return "?" if entry.shape is None else f"[{', '.join(map(str, entry.shape))}]"
