"""The summaries of `fuse` and `inspect`: what happened, and what a user of the model has to know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gqa_fuser.report import FuseReport, Graph, InspectReport, Loss, Placement
from gqa_fuser.text.bench import bench_lines, speed_ups
from gqa_fuser.text.final_run import not_run_remarks, where_it_ran
from gqa_fuser.text.formatting import first_and_others, plural, written_line
from gqa_fuser.text.fuse_details import headline
from gqa_fuser.text.layers import (
    NO_ATTENTION,
    binding_restrictions,
    count_text,
    counted,
    descriptions,
    folder_count_text,
    hazards_of,
    is_encoder,
    reason_text,
    refusals_of,
    renamed_dimensions,
)
from gqa_fuser.text.model_files import (
    dtype_remarks,
    has_several_precisions,
    output_of,
    precision_table,
    size_remarks,
)
from gqa_fuser.text.restrictions import restriction_remarks
from gqa_fuser.text.summary import Remark, fitted, graph_rows, largest_error, naming_graphs, verified, wrapped
from gqa_fuser.text.verify import loss_text, made_up_text, other_outputs_text

_FEW_TOKENS = 32
_MIB = 2**20
_INNER_PASSES = ("lean", "compaction", "logic")  # what they say changes nothing for a user of the model
_WITH_A_RELEASE = "It fuses with --ort-version"
_Reports = Mapping[str, FuseReport]


def fuse_summary(report: FuseReport) -> list[str]:
    own = _own_reports(report)
    written = {name: each for name, each in own.items() if None not in (each.nodes_after, report.nodes_after)}
    remarks = [*_verification(written), *_loss(report, written), *size_remarks(report), *dtype_remarks(report)]
    tail = [written_line(output_of(report))]
    if report.bench and len(report.bench.load_seconds) == 2:
        remarks.append(Remark(f"Speed-up: {speed_ups(report.bench)}."))
    elif report.bench:  # a folder has a decoder in each of several precisions
        tail += ["", *bench_lines(report.bench)]
    if written:
        remarks += _terms(report)
    remarks += _findings(report, own)
    if written:
        remarks += [*_copied_encoders(report), *_changes(report, written)]
    precisions = precision_table(report) if has_several_precisions(report) else []
    return fitted([*_fuse_head(report), *precisions], remarks, tail, len(report.graphs))


def inspect_summary(report: InspectReport) -> list[str]:
    own = _own_reports(report)
    remarks = list(_model(report)) if len(report.graphs) < 2 else []
    if report.fused:
        remarks += _terms(report)
    remarks += _findings(report, own)
    if report.placement:
        remarks += _placement(report.placement)
    remarks.append(Remark(fuller="--verbose has a table of the layers, and one of the inputs."))
    return fitted(_inspect_head(report), remarks, (), len(report.graphs))


def _own_reports(report: FuseReport) -> dict[str, FuseReport]:
    """The report of each graph that was worked on, by its name."""
    if len(report.graphs) < 2:
        return {"": report}
    graphs = [graph for graph in report.graphs if graph.status != "copied"]
    return {graph.name: graph.report for graph in graphs if isinstance(graph.report, FuseReport)}


def _fuse_head(report: FuseReport) -> list[str]:
    if len(report.graphs) > 1:
        kept = [(graph.name, _outcome(graph)) for graph in report.graphs if graph.status != "omitted"]
        return [f"{headline(report)}.", *graph_rows([*kept, *_omitted(report.graphs)])]
    if report.is_only_converted:
        return wrapped(f"{headline(report)}.")
    if not report.layers:
        return [NO_ATTENTION]
    nodes = "" if report.nodes_after is None else f": {report.nodes_before:,} nodes became {report.nodes_after:,}"
    return wrapped(f"Fused {count_text(report)} for {report.target}{nodes}.")


def _outcome(graph: Graph) -> str:
    if graph.status not in ("rewritten", "converted") or not isinstance(graph.report, FuseReport):
        return f"{'left as it is' if graph.status == 'left' else 'copied'}, since {reason_text(graph)}"
    loss = graph.report.loss
    done = "converted" if graph.status == "converted" else f"fused {count_text(graph.report)}"
    return done + (f", {loss.measure} {loss.divergence:.2g}" if loss else "")


def _omitted(graphs: Sequence[Graph]) -> Iterator[tuple[str, str]]:
    """One row for all the graphs that the output lacks. A published folder has dozens."""
    omitted = [graph for graph in graphs if graph.status == "omitted"]
    reasons = {graph.reason for graph in omitted}
    if omitted:
        why = f", since {omitted[0].reason}" if len(reasons) == 1 else ". --verbose says why"
        yield first_and_others([graph.name for graph in omitted]), f"omitted{why}"


def _inspect_head(report: InspectReport) -> list[str]:
    if len(report.graphs) > 1:
        kept = [(graph.name, _plan(graph)) for graph in report.graphs if graph.status != "omitted"]
        rows = graph_rows([*kept, *_omitted(report.graphs)])
        return [f"Can fuse {folder_count_text(report.graphs)} for {report.target}.", *rows]
    return wrapped(f"Can fuse {_planned(report)} for {report.target}." if report.layers else NO_ATTENTION)


def _plan(graph: Graph) -> str:
    if graph.status == "rewritten" and isinstance(graph.report, FuseReport):
        return f"fuse {_planned(graph.report)}"
    return f"{'leave' if graph.status == 'left' else 'copy'}, since {reason_text(graph)}"


def _planned(report: FuseReport) -> str:
    fused, total = counted(report.layers)
    return f"{fused} of {total} attention layers{' of this encoder' if is_encoder(report) else ''}"


def _model(report: InspectReport) -> Iterator[Remark]:
    """What the layers compute, how they would be written, and what the inputs are for."""
    for label, texts in descriptions(report.layers).items():
        if texts:
            yield Remark(fuller=f"{label}: {'; '.join(texts)}.")
    kinds = Counter(each.kind for each in report.signature if each.role == "state")
    names = [f"{each.name} ({each.role})" for each in report.signature if each.role != "state"]
    states = [plural(count, f"{kind} {'state' if kind == 'recurrent' else 'cache'}") for kind, count in kinds.items()]
    if report.signature:
        yield Remark(fuller=f"Inputs: {', '.join([*names, *states])}.")


def _placement(placement: Placement) -> Iterator[Remark]:
    counts = [f"{provider} ran {plural(sum(ops.values()), 'node')}" for provider, ops in placement.nodes.items()]
    yield Remark(f"Placement: {', '.join(counts)}.")
    yield Remark(f"Copies in one step: {placement.copies_to_host} to the host, {placement.copies_from_host} from it.")


def _verification(written: _Reports) -> Iterator[Remark]:
    ran = where_it_ran(written.values())
    errors = []
    gaps = []
    for name, report in written.items():
        error = largest_error(report.scenarios)
        if error is not None:
            errors.append(max(error, report.max_error or 0.0))
        elif report.verification:  # which says why the whole model was not compared
            gaps.append((name, report.verification))
        elif any(layer.status == "fused" for layer in report.layers):
            gaps.append((name, "NO (--no-verify)"))
    if errors:
        yield verified("the fusion", max(errors), ran)
    elif ran:
        yield Remark(fuller=f"The result was {ran}.")
    yield from (Remark(f"Verified: {text}.") for text in naming_graphs(gaps, len(written)))
    yield from not_run_remarks(written)


def _loss(report: FuseReport, written: _Reports) -> Iterator[Remark]:
    """The largest loss of any graph, for tokens if some graph predicts them. In a folder, each row has its own."""
    if has_several_precisions(report):  # whose table has the figures
        yield from _made_up([file.loss for file in report.files if file.loss])
        return
    losses = [each.loss for each in written.values() if each.loss]
    if losses:
        loss = max(losses, key=lambda each: (each.measure == "KL divergence", each.divergence))
        label = "Largest loss" if sum(each.measure == loss.measure for each in losses) > 1 else "Loss"
        loss = replace(loss, made_up=_stand_ins(losses))
        yield Remark(f"{label}: {_loss_figures(loss)}.", f"{label}: {loss_text(loss)}.")


def _made_up(losses: Sequence[Loss]) -> Iterator[Remark]:
    if stand_ins := _stand_ins(losses):
        yield Remark(f"The losses are on made-up inputs ({', '.join(stand_ins)}).")


def _stand_ins(losses: Sequence[Loss]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each for loss in losses for each in loss.made_up))


def _loss_figures(loss: Loss) -> str:
    agreement = f", top-1 agreement {loss.agreement:.1%}" if loss.measure == "KL divergence" else ""
    agreement += f", on only {loss.tokens} tokens" if agreement and loss.tokens < _FEW_TOKENS else ""
    return f"{loss.measure} {loss.divergence:.2g}{agreement}{made_up_text(loss)}{other_outputs_text(loss)}"


def _terms(report: FuseReport) -> Iterator[Remark]:
    """What the fused model needs, and the input that it no longer takes."""
    needs = []
    if report.oldest_onnxruntime:
        end = f"to {report.newest_onnxruntime}" if report.newest_onnxruntime else "or later"
        needs.append(f"onnxruntime {report.oldest_onnxruntime} {end}")
    if report.max_positions:
        needs.append(f"at most {report.max_positions:,} positions")
    if report.cache_bytes is not None:
        needs.append(f"{report.cache_bytes / _MIB:,.1f} MiB of cache")
    if needs:
        text = f"Needs: {', '.join(needs)}"
        yield Remark(f"{text}.", "" if report.cache_bytes is None else f"{text} for each sequence at max_length.")
    rules = binding_restrictions(report)
    yield from restriction_remarks([each for each in rules if not (each.code == "max_positions" and each.enforced)])


def _findings(report: FuseReport, own: _Reports) -> Iterator[Remark]:
    # An encoder that was only to be converted has nothing left to do.
    converted = {graph.name if len(report.graphs) > 1 else "" for graph in report.graphs if graph.status == "converted"}
    own = {name: each for name, each in own.items() if name not in converted}
    for label, find in (("Left unfused", refusals_of), ("Unsafe nodes", hazards_of)):
        texts = [(name, text) for name, each in own.items() for text in find(each)]
        yield from (Remark(f"{label}: {text}") for text in naming_graphs(texts, len(own)))
    yield from (Remark(f"Warning: {warning}") for warning in report.warnings)


def _copied_encoders(report: FuseReport) -> Iterator[Remark]:
    """An encoder of sound or images often takes most of its folder's time, and gains by fusion where it can be."""
    for graph in report.graphs:
        own = graph.report
        if graph.status in ("copied", "converted") and isinstance(own, FuseReport) and is_encoder(own):
            advice = {layer.refusal.advice for layer in own.layers if layer.refusal}
            if len(advice) == 1 and (text := advice.pop()).startswith(_WITH_A_RELEASE):
                yield Remark(fuller=f"{graph.name}{text.removeprefix('It')}")


def _changes(report: FuseReport, written: _Reports) -> Iterator[Remark]:
    """What else has changed for a user of the model."""
    renamed = list(dict.fromkeys(text for each in written.values() for text in renamed_dimensions(each)))
    if renamed:  # a caller may fix a dimension by its name
        yield Remark(f"Renamed: {first_and_others(renamed)}.", f"Renamed dimensions: {', '.join(renamed)}.")
    steps = [step for each in written.values() for step in each.passes if step.name not in _INNER_PASSES]
    for sentence in dict.fromkeys(sentence for step in steps for sentence in step.summary):
        yield Remark(fuller=f"{sentence.removesuffix('.')}.")
    copies_cache = any(step.name == "caller" and step.summary for step in steps)
    if report.shared_buffer and report.caller == "anyone" and not copies_cache:
        yield Remark(fuller="Each past and its present can share one buffer, which is faster.")
