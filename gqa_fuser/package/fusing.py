"""`fuse` and `inspect`."""

from __future__ import annotations

import gc
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.analysis.derive import derive
from gqa_fuser.callers import ANYONE, TRANSFORMERS_JS, or_anyone
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder, Request
from gqa_fuser.layouts import transformers_js
from gqa_fuser.layouts.genai import files as genai_files
from gqa_fuser.layouts.genai import options as genai_options
from gqa_fuser.options import Options, Progress
from gqa_fuser.package import cache_partners
from gqa_fuser.package.choosing import Rank, Roles, naming, rank
from gqa_fuser.package.totals import total
from gqa_fuser.package.writer import FolderWriter, writing
from gqa_fuser.pipeline import Result
from gqa_fuser.report import FuseReport, Graph, InspectReport


def inspect_folder(folder: Folder, options: Options, progress: Progress) -> InspectReport:
    run = _Run(folder, options, progress)
    run.visit_all()
    return InspectReport(**vars(run.report()))


def fuse_folder(
    folder: Folder, output: Path | None, options: Options, force: bool, progress: Progress
) -> Result[FuseReport]:
    with ExitStack() as stack:
        for_the_web = options.layout == transformers_js.NAME
        writer = stack.enter_context(writing(folder, output, force, for_the_web)) if output else None
        run = _FusingRun(folder, options, progress, output, writer)
        run.visit_all()
        report = run.report()
        if not report.fused or report.hazards:
            return Result(load(folder.root / run.main), _unwritten(report))
        if writer:
            progress("Writing", 0, 1)
            writer.finish()
            report = replace(report, folder=str(output))
    return Result(run.models[run.main], report)


def _unwritten(report: FuseReport) -> FuseReport:
    graphs = []
    for graph in report.graphs:
        own = replace(graph.report, output=None) if isinstance(graph.report, FuseReport) else None
        graphs.append(replace(graph, status="left" if graph.status == "rewritten" else graph.status, report=own))
    return replace(report, nodes_after=None, output=None, graphs=tuple(graphs))


@dataclass
class _Visit:
    """What is kept of a graph once the next one is read."""

    report: FuseReport
    rank: Rank
    is_rewritten: bool
    is_misfit: bool = False  # the options do not fit this graph
    reason: str = ""


class _Run:
    """It inspects each graph."""

    def __init__(self, folder: Folder, options: Options, progress: Progress) -> None:
        self._folder = folder
        self._options = options
        self._progress = progress
        self._roles = Roles(options.roles)
        self._visits: dict[str, _Visit] = {}
        self._ends: dict[str, cache_partners.Ends] = {}

    def visit_all(self) -> None:
        for name in self._folder.selected:
            with naming(name):
                self._visit(name)
            gc.collect()  # an analysis is full of cycles
        self._roles.require_all_used()
        self._read_the_ends_of_the_others()
        reports = {name: visit.report if visit.is_rewritten else None for name, visit in self._visits.items()}
        for name, reason in cache_partners.disagreements(self._ends, reports).items():
            self._leave(name, reason)
        if not any(visit.is_rewritten for visit in self._visits.values()):
            self._raise_any_usage_error()

    def _visit(self, name: str) -> None:
        path = self._folder.root / name
        model = load(path)
        options = replace(self._options, roles=self._roles.of(model))
        subject = Decoder.given(model, options.roles)
        self._ends[name] = cache_partners.Ends.of(subject.facts, path)
        own_rank = rank(subject.facts.signature, path)

        def progress(stage: str, done: int, total: int) -> None:
            self._progress(f"{name}: {stage}", done, total)

        blank = _Visit(pipeline.blank_report(subject, options), own_rank, is_rewritten=False)
        if genai_files.is_other_graph(Config.beside(path), path):
            self._visits[name] = replace(blank, reason="onnxruntime-genai does not run it as the decoder")
            return
        try:
            request = pipeline.request_for(subject, options, progress)
            report, is_rewritten = self._rewrite(name, subject, request)
            self._visits[name] = _Visit(report, own_rank, is_rewritten)
        except UsageError as error:
            self._visits[name] = replace(blank, is_misfit=True, reason=str(error))

    def _rewrite(self, name: str, subject: Decoder, request: Request) -> tuple[FuseReport, bool]:
        report = pipeline.inspect_graph(subject, request)
        return report, bool(report.fused)

    def _read_the_ends_of_the_others(self) -> None:
        """Of the graphs that --only leaves out, where that can matter."""
        forms = [layer.form for visit in self._visits.values() for layer in visit.report.layers if layer.form]
        had_right_padding = any(ends.closes_gaps for ends in self._ends.values())
        if not any(form.compact_cache for form in forms) and not had_right_padding:
            return
        for name in self._folder.graphs:
            path = self._folder.root / name
            if name not in self._ends:
                with suppress(InputError):  # what cannot be loaded takes no cache
                    self._ends[name] = cache_partners.Ends.of(derive(load(path)), path)

    def _leave(self, name: str, reason: str) -> None:
        visit = self._visits[name]
        visit.is_rewritten = False
        visit.reason = reason
        visit.report = cache_partners.as_left(visit.report, reason)

    def _raise_any_usage_error(self) -> None:
        for name, visit in self._visits.items():
            if visit.is_misfit:
                raise UsageError(f"{name}: {visit.reason}")

    @property
    def main(self) -> str:
        visits = self._visits
        return max(visits, key=lambda name: (visits[name].is_rewritten, visits[name].rank, -len(name)))

    def report(self) -> FuseReport:
        decoders = {name: visit.report for name, visit in self._visits.items() if self._is_decoder(name)}
        graphs = [self._graph(name) for name in self._folder.graphs]
        return total(self._visits[self.main].report, decoders, graphs)

    def _is_decoder(self, name: str) -> bool:
        """An encoder's layers, which no option would fuse, are not findings."""
        visit = self._visits[name]
        if visit.is_misfit or visit.report.hazards or any(layer.attention for layer in visit.report.layers):
            return True
        is_partner = any(name in group for group in cache_partners.groups(self._ends))
        return bool(visit.report.layers) and (is_partner or bool(self._ends[name].presents))

    def _graph(self, name: str) -> Graph:
        visit = self._visits.get(name)
        if visit is None:
            return Graph(name, "copied", True, "--only leaves it out")
        if visit.is_rewritten:
            return Graph(name, "rewritten", visit.report.ok, report=visit.report)
        if self._is_decoder(name):
            return Graph(name, "left", False, visit.reason or _why_not(visit.report), visit.report)
        return Graph(name, "copied", True, visit.reason or "no causal attention was found in it", visit.report)


class _FusingRun(_Run):
    def __init__(
        self, folder: Folder, options: Options, progress: Progress, output: Path | None, writer: FolderWriter | None
    ) -> None:
        super().__init__(folder, options, progress)
        self._output = output
        self._writer = writer
        self.models: dict[str, Model] = {}

    def _rewrite(self, name: str, subject: Decoder, request: Request) -> tuple[FuseReport, bool]:
        if self._writer:
            request = genai_options.for_one_of_several(request, subject)
            if self._writer.is_for_the_web(name) and request.caller == ANYONE and request.options.target is None:
                request = replace(request, caller=or_anyone(TRANSFORMERS_JS))
        fused = pipeline.fuse_graph(subject, request)
        if fused.model is None:
            return fused.report, False
        if self._writer is None or self._output is None:
            self.models[name] = fused.model
            return fused.report, True
        home = self._writer.home(name)
        job = fused.job(self._output / home, name.removeprefix(home))
        package, report = pipeline.packaged(job)
        if self._writer.is_for_the_web(name) and not package.consumer:
            report = replace(report, warnings=(*report.warnings, *transformers_js.warnings(job)))
        configs = {file: content for file, content in package.destination.extras.items() if isinstance(content, bytes)}
        request.progress("Writing", 0, 1)
        self._writer.put(name, package.model, configs)
        self.models[name] = package.model
        return report, True

    def _leave(self, name: str, reason: str) -> None:
        super()._leave(name, reason)
        if self._writer:
            self._writer.withdraw(name)


def _why_not(report: FuseReport) -> str:
    return "it has nodes that the target gets wrong" if report.hazards else "none of its layers can be fused"
