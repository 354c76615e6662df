"""`fuse` and `inspect` on a package: run the pipeline on each graph, and keep graphs that share a cache in step."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.analysis.derive import derive
from gqa_fuser.callers import ANYONE, TRANSFORMERS_JS, or_anyone
from gqa_fuser.cleanup.webgpu_and import spoils_ands, stretched_ands
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import load
from gqa_fuser.final_run import with_final_run
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts import transformers_js
from gqa_fuser.layouts.genai import existing_config as genai_files
from gqa_fuser.layouts.genai import implied_settings as genai_options
from gqa_fuser.options import Options, Progress
from gqa_fuser.package import cache_partners, reports
from gqa_fuser.package.cache_partners import CachePorts
from gqa_fuser.package.package import Package, Rank, StatedRoles, rank, roles_for
from gqa_fuser.package.writer import FolderWriter, Writer, writing
from gqa_fuser.pipeline import Result
from gqa_fuser.read_back import with_blank_report
from gqa_fuser.report import FuseReport, Graph, InspectReport
from gqa_fuser.verification.placement import find_placement


def inspect_package(package: Package, options: Options, progress: Progress, provider: str | None) -> InspectReport:
    run = _Run(package, options, progress, rewrites=False)
    report = InspectReport(**vars(run.visit_all()))
    if provider is None:
        return report
    facts = derive(load(package.main_decoders()[0]), options.roles)
    return replace(report, placement=find_placement(facts, provider))


def fuse_package(
    package: Package, output: Path | None, options: Options, force: bool, progress: Progress
) -> Result[FuseReport]:
    if options.layout == "genai":
        package = package.for_genai()
    with writing(package, output, force, for_the_web=options.layout == transformers_js.NAME) as writer:
        run = _Run(package, options, progress, rewrites=True, writer=writer)
        report = run.visit_all()
        model = run.visits[run.main].model
        if model is None or report.hazards:
            return Result(package.load(run.main), reports.as_unwritten(report))
        if writer:
            report = replace(report, folder=writer.finish(progress))
    return Result(model, report)


def check_options(options: Options) -> None:
    """Raise UsageError for options that no model could have."""
    pipeline.require_consistent(options)


@dataclass(frozen=True)
class _Visit:
    """What is kept of a graph once the next one is read."""

    report: FuseReport
    model: Model | None = None  # None if the graph stays as it is. For `inspect`, this is the input
    reason: str = ""  # why it stays as it is, if the report does not say
    is_misfit: bool = False  # the options do not fit this graph


class _Run:
    def __init__(
        self, package: Package, options: Options, progress: Progress, rewrites: bool, writer: Writer | None = None
    ) -> None:
        self._package = package
        self._options = options
        self._progress = progress
        self._rewrites = rewrites
        self._writer = writer
        self._roles = StatedRoles(options.roles, package)
        self._ranks: dict[str, Rank] = {}
        self._ports: dict[str, CachePorts] = {}
        self.visits: dict[str, _Visit] = {}

    @property
    def main(self) -> str:
        """The name of the graph that stands for the package."""
        return max(self.visits, key=lambda name: (self.visits[name].model is not None, self._ranks[name], -len(name)))

    def visit_all(self) -> FuseReport:
        for name in self._package.sources:
            with self._package.working_on(name):
                self.visits[name] = self._visit(name)
        self._roles.require_all_used()
        self._leave_disagreeing_partners()
        misfits = [name for name, visit in self.visits.items() if visit.is_misfit]
        if misfits and self.visits[self.main].model is None:
            with self._package.working_on(misfits[0]):
                raise UsageError(self.visits[misfits[0]].reason)
        graphs = [self._graph(name, visit) for name, visit in self.visits.items()]
        return reports.combined(self._package, self.visits[self.main].report, graphs, reports.fuse_total)

    def _visit(self, name: str) -> _Visit:
        model = self._package.load(name)
        if self._writer:
            self._writer.check_early(model)
        options = replace(self._options, roles=self._roles.of(model))
        decoder = Decoder.given(model, options.roles)
        self._ports[name] = CachePorts.of(decoder.facts)
        self._ranks[name] = rank(decoder.facts.signature, model.path)
        blank = with_blank_report(decoder, pipeline.settings_for(decoder, options, self._progress)).report
        if self._package.folder and genai_files.is_other_graph(Config.beside(model.path), model.path):
            return _Visit(blank, reason="onnxruntime-genai does not run it as the decoder")
        try:
            settings = pipeline.settings_for(decoder, options, self._package.progress_of(name, self._progress))
            return self._fuse(name, decoder, settings) if self._rewrites else self._inspect(decoder, settings)
        except UsageError as error:
            return _Visit(blank, reason=str(error), is_misfit=True)

    def _inspect(self, decoder: Decoder, settings: Settings) -> _Visit:
        report = pipeline.inspect_graph(decoder, settings)
        return self._left_for_a_neighbour(decoder, settings, report) or _Visit(
            report, decoder.model if report.fused else None
        )

    def _fuse(self, name: str, decoder: Decoder, settings: Settings) -> _Visit:
        writer = self._writer
        is_for_the_web = isinstance(writer, FolderWriter) and writer.is_for_the_web(name)
        settings = _for_the_consumer(settings, decoder, writer, is_for_the_web)
        if self._package.folder and (settings.half_type or not decoder.facts.signature.caches):
            # Other graphs read what an encoder gives, and only fused layers show which outputs are a partner's cache.
            settings = replace(settings, needs_layers=True)
        fused = pipeline.fuse_graph(decoder, settings)
        left = self._left_for_a_neighbour(decoder, settings, fused.report)
        if left or fused.model is None:
            return left or _Visit(fused.report)
        if writer is None:
            return _Visit(with_final_run(fused.model, fused.report, settings), fused.model)
        job = fused.job(*writer.target(name))
        laid_out, report = pipeline.packaged(job)
        if is_for_the_web and not laid_out.consumer:
            report = replace(report, warnings=(*report.warnings, *transformers_js.warnings(job)))
        report = with_final_run(laid_out.model, report, settings)
        settings.progress("Writing", 0, 1)
        writer.put(name, laid_out.model, laid_out.destination)
        return _Visit(report, laid_out.model)

    def _left_for_a_neighbour(self, decoder: Decoder, settings: Settings, report: FuseReport) -> _Visit | None:
        """A package of one may still share its cache with a graph that lies beside it."""
        if self._package.folder:
            return None
        is_unsafe = functools.partial(_keeps_an_unsafe_and, settings)
        spoils = spoils_ands(settings)
        reason = cache_partners.conflict_with_neighbours(decoder.facts, report, is_unsafe if spoils else None)
        return _left(report, reason) if reason else None

    def _leave_disagreeing_partners(self) -> None:
        folder = self._package.folder
        if folder is None:
            return
        forms = [layer.form for visit in self.visits.values() for layer in visit.report.layers if layer.form]
        if any(form.compact_cache for form in forms) or any(each.is_compact for each in self._ports.values()):
            others = [name for name in folder.graphs if name not in self._ports]
            self._ports |= cache_partners.read_ports({name: folder.root / name for name in others})
        rewritten = {name: visit.report if visit.model else None for name, visit in self.visits.items()}
        for name, reason in cache_partners.disagreements(self._ports, rewritten).items():
            self.visits[name] = _left(self.visits[name].report, reason)
            if isinstance(self._writer, FolderWriter):
                self._writer.withdraw(name)

    def _graph(self, name: str, visit: _Visit) -> Graph:
        if visit.model:
            return Graph(name, "rewritten", visit.report.ok, report=visit.report)
        if not self._is_decoder(name, visit):
            return Graph(name, "copied", True, visit.reason or "no causal attention was found in it", visit.report)
        cause = "it has nodes that the target gets wrong" if visit.report.hazards else "none of its layers can be fused"
        return Graph(name, "left", False, visit.reason or cause, visit.report)

    def _is_decoder(self, name: str, visit: _Visit) -> bool:
        """False for an encoder, whose layers are not findings, since no option would fuse them."""
        if visit.is_misfit or visit.report.hazards or any(layer.attention for layer in visit.report.layers):
            return True
        is_partner = any(name in group for group in cache_partners.groups(self._ports))
        return bool(visit.report.layers) and (is_partner or bool(self._ports[name].presents))


def _left(report: FuseReport, reason: str) -> _Visit:
    return _Visit(reports.as_left_for_a_partner(report, reason), reason=reason)


def _for_the_consumer(settings: Settings, decoder: Decoder, writer: Writer | None, is_for_the_web: bool) -> Settings:
    """The settings for the program that runs the input's folder, if the output is a folder too."""
    if not isinstance(writer, FolderWriter):
        return genai_options.for_one_graph(settings, decoder) if writer and writer.is_folder else settings
    settings = genai_options.for_one_of_several(settings, decoder)
    if is_for_the_web and settings.caller == ANYONE and settings.options.target is None:
        return replace(settings, caller=or_anyone(TRANSFORMERS_JS))
    return settings


def _keeps_an_unsafe_and(settings: Settings, path: Path) -> bool:
    """True if the graph has an And that WebGPU gets wrong, and `fuse` would not rewrite it."""
    model = load(path)
    options = replace(settings.options, roles=roles_for(model, settings.options.roles))
    decoder = Decoder.given(model, options.roles)
    if not stretched_ands(decoder.facts):
        return False
    try:
        return not pipeline.inspect_graph(decoder, replace(settings, options=options)).fused
    except UsageError:
        return True
