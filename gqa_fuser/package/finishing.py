"""One graph after the exact passes: give it each precision, run the result, and hand that to the writer."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gqa_fuser import pipeline
from gqa_fuser.errors import GqaFuserError, UsageError
from gqa_fuser.final_run import with_final_run
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts import transformers_js
from gqa_fuser.layouts.dtypes import Dtype
from gqa_fuser.package import precisions, reports
from gqa_fuser.package.writer import FolderWriter, Writer
from gqa_fuser.pipeline import Exact, Fused
from gqa_fuser.report import FuseReport, ModelFile


@dataclass(frozen=True)
class Visit:
    """What is kept of a graph once the next one is read."""

    report: FuseReport
    model: Model | None = None  # None if the graph stays as it is. For `inspect`, this is the input
    reason: str = ""  # why it stays as it is, if the report does not say
    is_misfit: bool = False  # the options do not fit this graph
    models: Mapping[str, Model] = field(default_factory=dict)  # what `fuse` has made of it, by dtype
    files: tuple[ModelFile, ...] = ()  # one for each precision that it is written in, as yet without its sizes
    is_lossy: bool = False  # a lossy pass has run on it
    is_whole: bool = True  # it has every precision that was asked for


@dataclass(frozen=True)
class Finishing:
    name: str
    exact: Exact
    dtype: Dtype  # the input's
    writer: Writer | None
    is_in_a_folder: bool
    names_its_dtype: bool  # in its folder, the graph's name gets the suffix of its precision
    earlier: Sequence[Visit]  # of the graphs beside it, which may make its inputs

    def run(self) -> Visit:
        settings = self.exact.settings
        if settings.options.precision == "all":
            return self._in_all_precisions()
        return self._in(settings, may_stay_exact=self.is_in_a_folder and settings.needs_layers)

    def _in_all_precisions(self) -> Visit:
        """The result stands for float32. A precision that does not fit the graph is a finding, and no error."""
        exact, *lossy = precisions.variants(self.exact.settings)
        first = self._in(exact)
        if first.model is None:
            return first
        visits = {self.dtype.name: first}
        missing = []
        for settings in lossy:
            dtype = self.dtype.after(settings).name
            try:
                visits[dtype] = self._in_one_of_all(dtype, settings)
            except UsageError as error:
                missing.append(f"{self.name} was not written in {dtype}. {error}")
            gc.collect()  # this precision's analyses are full of cycles
        report = reports.of_all_precisions({dtype: visit.report for dtype, visit in visits.items()})
        return Visit(
            replace(report, warnings=(*report.warnings, *missing)),
            first.model,
            models={dtype: model for visit in visits.values() for dtype, model in visit.models.items()},
            files=tuple(file for visit in visits.values() for file in visit.files),
            is_lossy=any(visit.is_lossy for visit in visits.values()),
            is_whole=not missing,
        )

    def _in_one_of_all(self, dtype: str, settings: Settings) -> Visit:
        def progress(stage: str, done: int, total: int) -> None:
            settings.progress(f"{dtype}: {stage}", done, total)

        try:
            visit = self._in(replace(settings, progress=progress), may_stay_exact=True)
        except UsageError:
            raise
        except GqaFuserError as error:
            raise type(error)(f"In {dtype}: {error} To write the others, name each --precision.") from error
        if visit.model is None:  # no layer fuses, and the report ends with why this pass does not apply either
            raise UsageError(" ".join(visit.report.warnings[-1:]))
        return visit

    def _in(self, settings: Settings, may_stay_exact: bool = False) -> Visit:
        dtype = self.dtype.after(settings)
        converted = [each.models[dtype.name] for each in self.earlier if each.is_lossy and dtype.name in each.models]
        fused = pipeline.finish(self.exact, replace(settings, lossy_partners=converted), may_stay_exact)
        if fused.model is None:
            return Visit(fused.report)
        is_a_copy = fused.model is self.exact.given and not fused.report.fused
        if is_a_copy and not (self.writer and (self.names_its_dtype or not self.is_in_a_folder)):
            return Visit(self.exact.report)
        visit = Visit(fused.report, fused.model, models={dtype.name: fused.model}, is_lossy=fused.is_lossy)
        if self.writer is None:
            return replace(visit, report=with_final_run(fused.model, fused.report, settings, original=fused.original))
        model, report, file = self._write(fused, dtype, self.writer, is_a_copy)
        return replace(visit, report=report, model=model, files=(file,))

    def _write(
        self, fused: Fused, dtype: Dtype, writer: Writer, is_a_copy: bool
    ) -> tuple[Model, FuseReport, ModelFile]:
        """A graph with nothing to convert gets the suffix too, since a consumer looks for every graph under it."""
        settings = fused.settings
        job = fused.job(*writer.target(self.name))
        if job.name and self.names_its_dtype:
            job = replace(job, name=precisions.with_dtype(job.name, dtype), is_renamed=True)
        laid_out, report = pipeline.packaged(job)
        if isinstance(writer, FolderWriter) and writer.is_for_the_web(self.name) and not laid_out.consumer:
            report = replace(report, warnings=(*report.warnings, *transformers_js.warnings(job)))
        if not is_a_copy:
            report = with_final_run(laid_out.model, report, settings, original=fused.original)
        settings.progress("Writing", 0, 1)
        writer.put(self.name, laid_out.model, laid_out.destination)
        passes = report.passes[len(self.exact.report.passes) :]
        path = str(laid_out.destination.path)
        file = ModelFile(path, self.name, dtype.name, 0, None, report.loss, passes, report.final_run)
        return laid_out.model, report, file
