"""`verify`: each graph of the original against the one with its name."""

from __future__ import annotations

import gc
import hashlib
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from gqa_fuser.errors import UsageError
from gqa_fuser.files.folder import Folder, find, listing, whole
from gqa_fuser.files.locate import find_model, top_models
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in, is_stub, tensors_in
from gqa_fuser.package.choosing import decoders_of, naming
from gqa_fuser.package.totals import named_scenarios
from gqa_fuser.report import Graph, Scenario, VerifyReport

Compare = Callable[[Model, Model], VerifyReport]


def find_both(original: Source, fused: Source, only: Sequence[str]) -> tuple[Folder | Source, Folder | Source]:
    """Either may lie inside the other, and is then no part of it."""
    root = _path(fused)
    is_folder = root is not None and os.path.isdir(root)
    before = find(original, only, root, is_one_wanted=not is_folder)
    after = find(fused, (), _path(original), is_one_wanted=False)
    if isinstance(before, Folder) and len(before.selected) > 1 and root and is_folder:
        if isinstance(after, Folder):
            return before, after
        written = whole(root)
        top = top_models(before.root)
        stood_alone = len(top) == len(written.graphs) == 1 and not only  # as it does for --layout genai
        return (top[0], after) if stood_alone else (before, written)
    return before, after


def _path(source: Source) -> Path | None:
    return None if isinstance(source, onnx.ModelProto) else Path(source)


def verify_folders(before: Folder | Source, after: Folder | Source, provider: str, compare: Compare) -> VerifyReport:
    if isinstance(before, Folder) and isinstance(after, Folder):
        pairs = {name: (before.root / name, _partner(name, after)) for name in before.selected}
        return _total([_graph(name, *pair, compare) for name, pair in pairs.items()], provider)
    original = _one(before, after)
    fused = _one(after, before)
    name = "" if isinstance(original, onnx.ModelProto) else Path(original).name
    return _total([_graph(name, original, fused, compare)], provider)


def _partner(name: str, folder: Folder) -> Path | None:
    """A layout may have moved it into `onnx`."""
    moved = posixpath.join(posixpath.dirname(name), "onnx", posixpath.basename(name))
    return next((folder.root / each for each in (name, moved) if each in folder.graphs), None)


def _one(source: Folder | Source, other: Folder | Source) -> Source:
    """The graph to compare with a model that stands alone: the one that is chosen, has its name, or is the decoder."""
    if not isinstance(source, Folder):
        return source
    name = "" if isinstance(other, onnx.ModelProto | Folder) else find_model(Path(other)).name
    paths = [source.root / graph for graph in source.selected]
    found = paths if len(paths) == 1 else [path for path in paths if path.name == name] or decoders_of(source)
    if len(found) > 1:
        names = [path.relative_to(source.root).as_posix() for path in found]
        raise UsageError(f"{source.root} holds several models: {listing(names)}. Give the path of one.")
    return found[0]


def _graph(name: str, original: Source, fused: Source | None, compare: Compare) -> Graph:
    if fused is None:
        return Graph(name, "missing", False, "the second folder has no such graph")
    gc.collect()
    with naming(name):
        before = load(original)
        after = load(fused)
        if _digest(before) == _digest(after):
            return Graph(name, "copied", True, "it has the same nodes and weights")
        report = compare(before, after)
    return Graph(name, "compared", report.ok, report=report)


def _digest(model: Model) -> bytes:
    """Of all that it computes, wherever its weights are stored and whatever its sizes are called."""
    digest = hashlib.sha256()
    proto = model.copy().proto
    for tensor in filter(is_stub, tensors_in(proto)):
        for piece in model.weights.detach(tensor).pieces():
            digest.update(piece)
        tensor.ClearField("data_location")
    for graph in (proto.graph, *graphs_in(proto.graph.node)):
        graph.ClearField("value_info")
        for value in graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        for value in graph.output:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    digest.update(proto.SerializeToString())
    return digest.digest()


def _total(graphs: list[Graph], provider: str) -> VerifyReport:
    reports = [graph.report for graph in graphs if isinstance(graph.report, VerifyReport)]
    loosest = max(reports, key=lambda report: report.tolerance, default=VerifyReport(provider, 0, "equality", ()))
    scenarios = named_scenarios({graph.name: _scenarios(graph) for graph in graphs})
    losses = [report.loss for report in reports if report.loss]
    largest = max(losses, key=lambda loss: loss.divergence, default=None)
    return replace(loosest, scenarios=scenarios, graphs=tuple(graphs), loss=largest)


def _scenarios(graph: Graph) -> tuple[Scenario, ...]:
    if isinstance(graph.report, VerifyReport):
        return graph.report.scenarios
    if graph.ok:
        return (Scenario("same content", "ok", 0.0),)
    return (Scenario("same content", "failed", detail=graph.reason),)
