"""`verify` on two packages: compare each graph of the original with its counterparts in the other."""

from __future__ import annotations

import gc
import hashlib
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from gqa_fuser import pipeline
from gqa_fuser.errors import UsageError
from gqa_fuser.files.folder import Folder, listing
from gqa_fuser.files.locate import top_models
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in, is_stub, tensors_in
from gqa_fuser.layouts.dtypes import DTYPES, Dtype, split_name
from gqa_fuser.layouts.genai.speech.folder import DECODER, is_speech_folder
from gqa_fuser.layouts.transformers_js import loaded_in_place_of
from gqa_fuser.options import Progress
from gqa_fuser.package.package import Package, find_package, naming
from gqa_fuser.package.reports import named_scenarios
from gqa_fuser.report import Graph, Scenario, VerifyReport
from gqa_fuser.runtime.session import CPU
from gqa_fuser.whole_model import LossMeter

Compare = Callable[[Model, Model], VerifyReport]


@dataclass(frozen=True)
class ByOutputs:
    """Compares the outputs of the first model on the CPU with those of the second on a provider."""

    provider: str
    progress: Progress

    def __call__(self, original: Model, fused: Model) -> VerifyReport:
        return pipeline.verify_graph(original, fused, self.provider, self.progress)


def open_both(original: Source, fused: Source, only: Sequence[str]) -> tuple[Package, Package]:
    """The two packages to compare. Either may lie inside the other, and is then no part of it."""
    root = _path(fused)
    is_folder = root is not None and os.path.isdir(root)
    before = find_package(original, only, root, is_one_wanted=not is_folder)
    after = find_package(fused, (), _path(original), is_one_wanted=False)
    if before.folder is None or len(before.sources) == 1 or after.folder or root is None or not is_folder:
        return before, after
    written = Folder.at(root)
    top = top_models(before.folder.root)
    if len(top) == len(written.graphs) == 1 and not only:  # --layout genai writes the top graph by itself
        return Package.of_one(top[0]), after
    return before, Package.of_folder(written, written.graphs)


def _path(source: Source) -> Path | None:
    return None if isinstance(source, onnx.ModelProto) else Path(source)


def verify_packages(before: Package, after: Package, provider: str, compare: Compare) -> VerifyReport:
    if before.folder and after.folder:
        _require_same_parts(before.folder, after.folder)
        graphs = [graph for name in before.sources for graph in _compared(name, before, after, compare)]
        missing = (_graph(name, source, None, compare) for name, source in before.sources.items())
        return _total(graphs or list(missing), provider)
    ((name, original),) = _narrowed(before, after).sources.items()
    if after.folder and len(_counterparts(name, before, after, compare)) > 1:
        return _total(_compared(name, before, after, compare), provider)
    fused = _narrowed(after, before).first
    if before.folder or after.folder:
        return _total([_graph(name, original, fused, compare)], provider)
    report = compare(load(original), load(fused))
    return replace(report, graphs=(Graph(name, "compared", report.ok),))


def _require_same_parts(before: Folder, after: Folder) -> None:
    if set(before.graphs).isdisjoint(after.graphs) and DECODER in after.graphs and is_speech_folder(after.root):
        raise UsageError(
            f"{after.root} has the graphs that onnxruntime-genai runs, whose inputs and outputs are not the export's. "
            f"`fuse` compares them with the export. To check one on a provider, give {after.root / DECODER} twice."
        )


def _compared(name: str, before: Package, after: Package, compare: Compare) -> list[Graph]:
    """A graph's comparison with each counterpart. One that a folder for transformers.js leaves out has none."""
    found = _counterparts(name, before, after, compare)
    stem, dtype = split_name(name)
    stems = {split_name(other)[0] for other in after.sources if posixpath.dirname(other) == _web_folder(name)}
    if not found and loaded_in_place_of(stem, stems) and any(split_name(each)[1] != dtype for each in after.sources):
        return []
    original = before.sources[name]
    if not found:
        return [_graph(name, original, None, compare)]
    return [
        _graph(other if found[1:] else name, original, after.sources[other], _behind_partners(compare, other, after))
        for other in found
    ]


def _behind_partners(compare: Compare, name: str, package: Package) -> Compare:
    """A graph's loss includes that of the graphs of its precision that feed it, such as its encoder."""
    if not isinstance(compare, LossMeter):
        return compare

    def kind(graph: str) -> tuple[str, Dtype]:
        return posixpath.dirname(graph), split_name(graph)[1]

    others = [other for other in package.sources if other != name and kind(other) == kind(name)]
    return lambda original, lossy: compare(original, lossy, list(map(package.load, others)))


def _counterparts(name: str, before: Package, after: Package, compare: Compare) -> list[str]:
    """The graph of that name, which a layout may have moved into an `onnx` subfolder.

    If there is none, or a loss is measured, each other precision of it counts too, unless the original has that one.
    """
    places = (posixpath.dirname(name), _web_folder(name))
    namesakes = [each for place in places if (each := posixpath.join(place, posixpath.basename(name))) in after.sources]
    if namesakes and not isinstance(compare, LossMeter):
        return namesakes[:1]
    stem, dtype = split_name(name)

    def precisions(package: Package) -> dict[str, Dtype]:
        beside = [other for other in package.sources if posixpath.dirname(other) in places]
        return {other: split_name(other)[1] for other in beside if split_name(other)[0] == stem}

    own = precisions(before).values()
    is_source = dtype == min(own, key=DTYPES.index, default=dtype)  # new ones come from the most precise
    return namesakes[:1] + [
        other for other, each in precisions(after).items() if is_source and each not in (*own, dtype)
    ]


def _web_folder(name: str) -> str:
    folder = posixpath.dirname(name)
    return folder if posixpath.basename(folder) == "onnx" else posixpath.join(folder, "onnx")


def _narrowed(package: Package, single: Package) -> Package:
    """The graph to compare with a single model: the one that is chosen, has its name, or is the decoder."""
    if package.folder is None or len(package.sources) == 1:
        return Package.of_one(package.first)
    namesakes = [source for name, source in package.sources.items() if posixpath.basename(name) in single.sources]
    found = namesakes or package.main_decoders()
    if len(found) > 1:
        names = [name for name, source in package.sources.items() if source in found]
        raise UsageError(f"{package.folder.root} holds several models: {listing(names)}. Give the path of one.")
    return Package.of_one(found[0])


def _graph(name: str, original: Source, fused: Source | None, compare: Compare) -> Graph:
    if fused is None:
        return Graph(name, "missing", False, "the second folder has no such graph")
    gc.collect()  # the last comparison's analyses are full of cycles
    with naming(name):
        before = load(original)
        after = load(fused)
        crosses_providers = isinstance(compare, ByOutputs) and compare.provider != CPU
        if not crosses_providers and _digest(before) == _digest(after):
            return Graph(name, "copied", True, "it has the same nodes and weights")
        report = compare(before, after)
    return Graph(name, "compared", report.ok, report=report)


def _digest(model: Model) -> bytes:
    """A hash of all that the model computes, wherever its weights are stored and whatever its sizes are called."""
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
