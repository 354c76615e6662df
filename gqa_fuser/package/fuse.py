"""`fuse` and `inspect` on a package: run the pipeline on each graph, and keep graphs that share a cache in step."""

from __future__ import annotations

import functools
import posixpath
from dataclasses import replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.analysis.derive import derive
from gqa_fuser.callers import ANYONE, TRANSFORMERS_JS, or_anyone
from gqa_fuser.cleanup.webgpu_and import spoils_ands, stretched_ands
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import load
from gqa_fuser.graph.refusal import Code
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import CacheSharing, Settings
from gqa_fuser.layouts import transformers_js
from gqa_fuser.layouts.dtypes import dtype_of
from gqa_fuser.layouts.genai import existing_config as genai_files
from gqa_fuser.layouts.genai import implied_settings as genai_options
from gqa_fuser.options import Options, Progress
from gqa_fuser.package import cache_partners, precisions, reports
from gqa_fuser.package.cache_partners import CachePorts, HalfPorts
from gqa_fuser.package.finishing import Finishing, Visit
from gqa_fuser.package.package import Package, Rank, StatedRoles, naming, rank, roles_for
from gqa_fuser.package.speech import fuse_speech
from gqa_fuser.package.writer import FolderWriter, Writer, writing
from gqa_fuser.pipeline import Exact, Result
from gqa_fuser.quantization import exclusion
from gqa_fuser.read_back import with_blank_report
from gqa_fuser.report import FuseReport, Graph, InspectReport
from gqa_fuser.verification.placement import find_placement

_NOT_THE_DECODER = "onnxruntime-genai does not run it as the decoder"
_NO_ATTENTION = "no causal attention was found in it"
_NOT_DECODING = (Code.NOT_CAUSAL, Code.NO_TOKENS, Code.CROSS_ATTENTION)


def inspect_package(package: Package, options: Options, progress: Progress, provider: str | None) -> InspectReport:
    run = _Run(precisions.without_spare_graphs(package, options), options, progress, rewrites=False)
    report = InspectReport(**vars(run.visit_all()))
    if provider is None:
        return report
    facts = derive(load(package.main_decoders()[0]), options.roles)
    return replace(report, placement=find_placement(facts, provider))


def fuse_package(
    package: Package, output: Path | None, options: Options, force: bool, progress: Progress
) -> Result[FuseReport]:
    if options.layout == "genai":
        chosen = package.for_genai()
        if not isinstance(chosen, Package):
            assert output
            return fuse_speech(package, chosen, output, options, force, progress)
        package = chosen
    package = precisions.without_spare_graphs(package, options)
    with writing(package, output, force, options) as writer:
        run = _Run(package, options, progress, rewrites=True, writer=writer)
        report = run.visit_all()
        model = run.visits[run.main].model
        if model is None or report.hazards:
            return Result(package.load(run.main), reports.as_unwritten(report))
        if writer:
            report = replace(report, folder=writer.finish(progress))
            made = {Path(file.path): file for visit in run.visits.values() for file in visit.files}
            report = reports.with_files(report, package, made, writer.written)
    return Result(model, report)


def check_options(options: Options) -> None:
    """Raise UsageError for options that no model could have."""
    pipeline.require_consistent(options)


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
        self._keep_their_type: set[str] = set()  # the graphs whose cache has to stay float32 for a partner's sake
        self._excluded: set[str] = set()  # the globs of --exclude that have matched
        self._unpadded: set[str] = set()  # the graphs of a folder that take no mask, and so have no padding to skip
        self.visits: dict[str, Visit] = {}

    @property
    def main(self) -> str:
        """The name of the graph that stands for the package."""

        def standing(name: str) -> tuple[object, ...]:
            visit = self.visits[name]
            return visit.model is not None, self._ranks[name], bool(visit.report.fused), -len(name)

        return max(self.visits, key=standing)

    def visit_all(self) -> FuseReport:
        for name in self._sources_first():
            with self._package.working_on(name):
                self.visits[name] = self._visit(name)
        self.visits = {name: self.visits[name] for name in self._package.sources}
        self._roles.require_all_used()
        self._give_partners_one_type()
        self._leave_disagreeing_partners()
        graphs = [self._graph(name, visit) for name, visit in self.visits.items()]
        misfits = [name for name, visit in self.visits.items() if visit.is_misfit]
        if misfits and all(graph.status != "rewritten" for graph in graphs):
            with self._package.working_on(misfits[0]):
                raise UsageError(self.visits[misfits[0]].reason)
        if not any(graph.status in ("rewritten", "converted") for graph in graphs):  # all files would be copies
            self.visits = {name: replace(visit, model=None) for name, visit in self.visits.items()}
        return reports.combined(self._package, self.visits[self.main].report, graphs, reports.fuse_total)

    def _sources_first(self) -> list[str]:
        """A decoder's loss includes that of the graphs that feed it, so they go first. They have fewer inputs."""

        def input_count(name: str) -> int:
            with naming(name):
                return len(self._package.load(name).proto.graph.input)

        is_lossy = self._package.folder and self._rewrites and self._options.precision
        return sorted(self._package.sources, key=input_count) if is_lossy else list(self._package.sources)

    def _visit(self, name: str) -> Visit:
        model = self._package.load(name)
        if self._writer:
            self._writer.check_early(model)
        options = replace(self._options, roles=self._roles.of(model))
        decoder = Decoder.given(model, options.roles)
        self._ports[name] = CachePorts.of(decoder.facts)
        self._ranks[name] = rank(decoder.facts.signature, model.path)
        options = self._skipping_where_it_can(name, decoder, options)
        self._excluded |= exclusion.matching(options.exclude, decoder.facts.index)
        if len(self._ranks) == len(self._package.sources):
            exclusion.require_matched(options.exclude, self._excluded)
        blank = with_blank_report(decoder, pipeline.settings_for(decoder, options, self._progress)).report
        is_fused = not (self._package.folder and genai_files.is_other_graph(Config.beside(model.path), model.path))
        if not is_fused and not (self._rewrites and options.precision):
            return Visit(blank, reason=_NOT_THE_DECODER)
        try:
            settings = pipeline.settings_for(decoder, options, self._package.progress_of(name, self._progress))
            if not self._rewrites:
                return self._inspect(decoder, settings)
            return self._fuse(name, decoder, self._settings_of(name, decoder, settings), None if is_fused else blank)
        except UsageError as error:
            return Visit(blank, reason=str(error), is_misfit=True)

    def _skipping_where_it_can(self, name: str, decoder: Decoder, options: Options) -> Options:
        """In a folder, --skip-padding is for the graphs that take a mask. The others are fused as without it."""
        if not (options.skip_padding and self._package.folder and decoder.facts.signature.mask is None):
            return options
        self._unpadded.add(name)
        if len(self._unpadded) == len(self._package.sources):
            raise UsageError("--skip-padding needs a mask, and no graph of the folder takes one. Leave it out.")
        return replace(options, skip_padding=False)

    def _inspect(self, decoder: Decoder, settings: Settings) -> Visit:
        report = pipeline.inspect_graph(decoder, settings)
        return self._left_for_a_neighbour(decoder, settings, report) or Visit(
            report, decoder.model if report.fused else None
        )

    def _settings_of(self, name: str, decoder: Decoder, settings: Settings) -> Settings:
        writer = self._writer
        is_for_the_web = isinstance(writer, FolderWriter) and writer.is_for_the_web(name)
        settings = _for_the_consumer(settings, decoder, writer, is_for_the_web)
        signature = decoder.facts.signature
        # Other graphs read all that an encoder gives. With no tokens, the exact passes could not be verified.
        is_a_part = not signature.caches if self._package.folder else signature.tokens is None
        return replace(settings, needs_layers=is_a_part, cache_sharing=self._cache_sharing(name, decoder, settings))

    def _cache_sharing(self, name: str, decoder: Decoder, settings: Settings) -> CacheSharing:
        if not (settings.half_type or settings.cache_bits):
            return CacheSharing.ALONE
        if name in self._keep_their_type:
            return CacheSharing.KEEPS_TYPE
        if self._package.folder is None:
            own = self._ports[name]
            is_run_alone = own.is_complete and (settings.options.layout or settings.caller.shares_buffers)
            return CacheSharing.ALONE if is_run_alone else cache_partners.sharing_beside(decoder.model.path, own)
        self._read_all_ports()
        return cache_partners.sharing(name, self._ports, self._package.sources)

    def _read_all_ports(self) -> None:
        folder = self._package.folder
        assert folder
        others = [name for name in folder.graphs if name not in {*self._ports, *self._package.omitted}]
        self._ports |= cache_partners.read_ports({name: folder.root / name for name in others})

    def _give_partners_one_type(self) -> None:
        """Convert a graph again if its cache has become half, and the values of a partner's did not fit."""
        by_dtype: dict[str, dict[str, HalfPorts]] = {}
        for name, visit in self.visits.items():
            for dtype, model in visit.models.items():
                by_dtype.setdefault(dtype, {})[name] = self._ports[name].halves_in(model)
        for halves in by_dtype.values():
            self._keep_their_type.update(cache_partners.with_other_types(self._ports, halves))
        for name in sorted(self._keep_their_type):
            if isinstance(self._writer, FolderWriter):
                self._writer.withdraw(name)
            with self._package.working_on(name):
                self.visits[name] = self._visit(name)

    def _fuse(self, name: str, decoder: Decoder, settings: Settings, unfused: FuseReport | None) -> Visit:
        """A graph that is not to be fused comes with its report, as `unfused`."""
        own = dtype_of(decoder.facts)
        precisions.require_fit(settings, own)
        if unfused:
            settings = replace(settings, needs_layers=True)
            exact = Exact(decoder.model, decoder.facts, settings, unfused)
        else:
            exact = pipeline.fuse_exactly(decoder, settings)
        if left := self._left_for_a_neighbour(decoder, settings, exact.report):
            return left
        if exact.decoder is None and _takes_only_a_precision(decoder, settings, exact.report):
            exact = pipeline.as_it_is(decoder, settings, exact.report)
        if exact.decoder is None:
            return Visit(exact.report, reason=_NOT_THE_DECODER if unfused else "")
        folder = self._package.folder
        is_renamed = folder is not None and precisions.names_its_dtype(folder, name, self._options)
        earlier = [each for other, each in self.visits.items() if posixpath.dirname(other) == posixpath.dirname(name)]
        return Finishing(name, exact, own, self._writer, folder is not None, is_renamed, earlier).run()

    def _left_for_a_neighbour(self, decoder: Decoder, settings: Settings, report: FuseReport) -> Visit | None:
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
            self._read_all_ports()
        rewritten = {name: visit.report if visit.model else None for name, visit in self.visits.items()}
        for name, reason in cache_partners.disagreements(self._ports, rewritten).items():
            self.visits[name] = _left(self.visits[name].report, reason)
            if isinstance(self._writer, FolderWriter):
                self._writer.withdraw(name)

    def _graph(self, name: str, visit: Visit) -> Graph:
        if visit.model and (visit.report.fused or self._is_decoder(name, visit)):
            return Graph(name, "rewritten", visit.report.ok and visit.is_whole, report=visit.report)
        if visit.is_lossy:
            return Graph(name, "converted", visit.is_whole, report=visit.report)
        if visit.model and not self._package.folder:
            return Graph(name, "rewritten", visit.report.ok, report=visit.report)
        if not self._is_decoder(name, visit):
            lacks = "it has no weights to convert" if self._options.precision and self._rewrites else _NO_ATTENTION
            return Graph(name, "copied", visit.is_whole, visit.reason or lacks, visit.report)
        cause = "it has nodes that the target gets wrong" if visit.report.hazards else "none of its layers can be fused"
        return Graph(name, "left", False, visit.reason or cause, visit.report)

    def _is_decoder(self, name: str, visit: Visit) -> bool:
        """False for an encoder, whose layers are not findings, since no option would fuse them."""
        if visit.is_misfit or visit.report.hazards or any(layer.attention for layer in visit.report.layers):
            return True
        if self._package.folder is None:  # a graph that is given alone is taken for a decoder unless it shows otherwise
            has_other_layers = any(
                each.refusal and each.refusal.code not in _NOT_DECODING for each in visit.report.layers
            )
            return has_other_layers or bool(self._ports[name].takes)
        is_partner = any(name in group for group in cache_partners.groups(self._ports))
        return bool(visit.report.layers) and (is_partner or bool(self._ports[name].presents))


def _takes_only_a_precision(decoder: Decoder, settings: Settings, report: FuseReport) -> bool:
    """For a graph in which no layer fuses: true if it can be given the precision that is asked for all the same."""
    earlier = decoder.fusion
    is_refused_whole = report.hazards or earlier.layers or earlier.counts_mask or settings.options.layout == "genai"
    return bool(settings.options.precision) and settings.needs_layers and not is_refused_whole


def _left(report: FuseReport, reason: str) -> Visit:
    return Visit(reports.as_left_for_a_partner(report, reason), reason=reason)


def _for_the_consumer(settings: Settings, decoder: Decoder, writer: Writer | None, is_for_the_web: bool) -> Settings:
    """The settings for the program that runs the input's folder, if the output is a folder too."""
    if not isinstance(writer, FolderWriter):
        return genai_options.for_one_graph(settings, decoder) if writer and writer.is_folder else settings
    settings = genai_options.for_one_of_several(settings, decoder)
    if is_for_the_web and settings.caller == ANYONE and settings.options.target is None:
        settings = replace(settings, caller=or_anyone(TRANSFORMERS_JS))
        options, path = settings.options, decoder.model.path
        suits = options.precision not in (None, "bf16") and not (settings.cache_bits or options.window_cache)
        if suits and path and precisions.is_in_a_web_folder(path):  # the layout chooses each precision's form
            return settings.with_options(layout=transformers_js.NAME)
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
