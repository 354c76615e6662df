"""`fuse --layout genai` on a speech model: make genai's two graphs of the export, and run the pipeline on each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Claim
from gqa_fuser.final_run import with_final_run
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.layouts.dtypes import dtype_of
from gqa_fuser.layouts.genai.json_values import CONFIG
from gqa_fuser.layouts.genai.speech.check import compare_with_export
from gqa_fuser.layouts.genai.speech.export import SpeechExport
from gqa_fuser.layouts.genai.speech.folder import DECODER, ENCODER, SpeechLayout
from gqa_fuser.layouts.genai.speech.graphs import rebuilt, require_prompts
from gqa_fuser.layouts.job import LaidOut, LayoutJob
from gqa_fuser.options import Options, Progress
from gqa_fuser.package import reports
from gqa_fuser.package.package import Package, StatedRoles
from gqa_fuser.package.writer import Written
from gqa_fuser.pipeline import Exact, Fused, Result
from gqa_fuser.quantization import exclusion
from gqa_fuser.report import FuseReport, Graph, ModelFile, PassReport

_UNUSED = f"onnxruntime-genai needs only {ENCODER} and {DECODER}"
_CHANGES = {DECODER: "takes the prompt and the later tokens", ENCODER: "also gives the cross caches"}


@dataclass(frozen=True)
class _Finished:
    laid_out: LaidOut
    report: FuseReport
    file: ModelFile


def fuse_speech(
    package: Package, export: SpeechExport, output: Path, options: Options, force: bool, progress: Progress
) -> Result[FuseReport]:
    """`package` is the folder in which the export was found."""
    folder = package.folder
    assert folder
    encoder, decoder = export.encoder.name, export.later.name
    omitted = {name: _UNUSED for name in folder.graphs if name not in (encoder, decoder)}
    package = replace(package, omitted=omitted)
    claim = Claim(output, True, (CONFIG, ENCODER, DECODER), [folder.root / name for name in folder.files])
    with write.staged(claim, force) as stage:
        finished = _SpeechRun(package, export, output, options, progress).finish_both()
        if isinstance(finished, Graph):
            return Result(package.load(decoder), _unwritten(package, finished))
        progress("Writing", 0, 1)
        for each in finished.values():
            place = each.laid_out.destination
            for name, source in place.extras.items():
                stage.add(name, source)
            stage.add_model(place.model, each.laid_out.model, place.data)
        stage.commit()
    graphs = [_graph(name, each.report) for name, each in finished.items()]
    report = reports.combined(package, finished[decoder].report, graphs, reports.fuse_total)
    files = {Path(each.file.path): each.file for each in finished.values()}
    written = Written({path: file.graph for path, file in files.items()})
    report = reports.with_files(replace(report, folder=str(output)), package, files, written)
    return Result(finished[decoder].laid_out.model, report)


def _unwritten(package: Package, left: Graph) -> FuseReport:
    assert package.folder and isinstance(left.report, FuseReport)
    omitted = dict.fromkeys(package.folder.graphs, "nothing is written")
    return reports.combined(replace(package, omitted=omitted), left.report, [left], reports.fuse_total)


def _left(name: str, report: FuseReport) -> Graph:
    cause = "it has nodes that the target gets wrong" if report.hazards else "none of its layers can be fused"
    return Graph(name, "left", False, cause, reports.as_unwritten(report))


def _graph(name: str, report: FuseReport) -> Graph:
    if report.fused:
        return Graph(name, "rewritten", report.ok, report=report)
    return Graph(name, "converted", True, report=report)


class _SpeechRun:
    def __init__(
        self, package: Package, export: SpeechExport, output: Path, options: Options, progress: Progress
    ) -> None:
        self._package = package
        self._export = export
        self._output = output
        self._options = options
        self._progress = progress
        self._roles = StatedRoles(options.roles, package)
        self._graphs = rebuilt(export)
        self._layout = SpeechLayout(export, self._graphs, Config.beside(self._graphs.decoder.path))

    def finish_both(self) -> dict[str, _Finished] | Graph:
        """The graphs, by the names of those that they are made from. If one cannot be written, that graph."""
        graphs, export, options = self._graphs, self._export, self._options
        models = (graphs.decoder, graphs.encoder)
        matched = {glob for model in models for glob in exclusion.matching(options.exclude, Index(model))}
        exclusion.require_matched(options.exclude, matched)
        names = export.later.name, export.encoder.name
        with self._package.working_on(names[0]):
            exact_decoder = self._exact_decoder()
        if isinstance(exact_decoder, Graph):
            return exact_decoder
        with self._package.working_on(names[1]):
            exact_encoder = self._exact_encoder()
            if isinstance(exact_encoder, Graph):
                return exact_encoder
            encoder = pipeline.finish(exact_encoder, exact_encoder.settings, may_stay_exact=True)
        self._roles.require_all_used()
        if encoder.model is None or encoder.report.hazards:
            return _left(names[1], encoder.report)
        with self._package.working_on(names[0]):
            lossy = [encoder.model] * encoder.is_lossy
            settings = replace(exact_decoder.settings, partners=[graphs.encoder], lossy_partners=lossy)
            decoder = pipeline.finish(exact_decoder, settings)
            if decoder.model is None or decoder.report.hazards:
                return _left(names[0], decoder.report)
            # The decoder's layout comes first, since it decides the type of the cross caches.
            first = self._laid_out(names[0], exact_decoder, decoder, self._layout.decoder, DECODER)
        with self._package.working_on(names[1]):
            second = self._laid_out(names[1], exact_encoder, encoder, self._layout.encoder, ENCODER)
        return {names[0]: first, names[1]: second}

    def _exact_decoder(self) -> Exact | Graph:
        name = self._export.later.name
        exact = self._exact(name, self._graphs.decoder, self._options, needs_layers=False)
        if exact.decoder is None:
            return _left(name, exact.report)
        require_prompts(exact.report)
        if self._options.verify:
            exact.settings.progress("Comparing with the export", 0, 1)
            scenarios = (*exact.report.scenarios, compare_with_export(self._export, self._graphs))
            exact = replace(exact, report=replace(exact.report, scenarios=scenarios))
        return exact

    def _exact_encoder(self) -> Exact | Graph:
        name = self._export.encoder.name
        options = replace(self._options, layout=None, kv_cache=None, last_token_logits=False, shared_buffer=False)
        exact = self._exact(name, self._graphs.encoder, options, needs_layers=True)
        if exact.report.hazards:
            return _left(name, exact.report)
        if exact.decoder is None:
            exact = pipeline.as_it_is(Decoder.given(exact.given, {}), exact.settings, exact.report)
        return exact

    def _exact(self, name: str, model: Model, options: Options, needs_layers: bool) -> Exact:
        options = replace(options, roles=self._roles.of(model))
        given = Decoder.given(model, options.roles)
        settings = pipeline.settings_for(given, options, self._package.progress_of(name, self._progress))
        return pipeline.fuse_exactly(given, replace(settings, needs_layers=needs_layers))

    def _laid_out(
        self, name: str, exact: Exact, fused: Fused, layout: Callable[[LayoutJob], LaidOut], file_name: str
    ) -> _Finished:
        settings = fused.settings
        laid_out, report = pipeline.packaged(fused.job(self._output, file_name), layout)
        report = with_final_run(laid_out.model, report, settings, original=fused.original)
        dtype = dtype_of(exact.original).after(settings).name
        lossy = report.passes[len(exact.report.passes) :]
        file = ModelFile(str(laid_out.destination.path), name, dtype, 0, None, report.loss, lossy, report.final_run)
        step = PassReport("speech", (f"{name} has become {file_name}, which {_CHANGES[file_name]}",))
        return _Finished(laid_out, replace(report, passes=(step, *report.passes)), file)
