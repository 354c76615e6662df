"""One graph of a pair that is given by itself. It still shares its cache with a graph beside it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.facts.derive import derive
from gqa_fuser.files.locate import export_folder, top_models
from gqa_fuser.files.read import load
from gqa_fuser.folders.choosing import Roles
from gqa_fuser.folders.partners import Ends, as_left, fillers, layouts_of, suits
from gqa_fuser.options import Options, Progress
from gqa_fuser.passes.base import Subject
from gqa_fuser.passes.logic.rewrite import LogicPass, stretched_ands
from gqa_fuser.report import FuseReport


def beside_partners(subject: Subject, options: Options, report: FuseReport, progress: Progress) -> FuseReport:
    """The graph is left if all that could be its partners would give wrong values with it, however they were fused."""
    path = subject.model.path
    needs_alike = "right" in layouts_of(report) and subject.facts.signature.mask is not None
    if path is None or not report.fused or not (needs_alike or LogicPass.is_wanted(options)):
        return report
    own = Ends.of(subject.facts, path)
    if own.is_complete:
        return report
    ends = {**_ends_beside(path), str(path): own}
    later = [name for name in ends if str(path) in fillers(name, ends)] if _compacts(report) else []
    ours = report if needs_alike else None
    for names, fills_ours in ((fillers(str(path), ends), True), (later, False)):
        reasons = [_why_not(Path(name), fills_ours, options, ours, progress) for name in names]
        if reasons and all(reasons):
            return as_left(report, f"it shares its cache with {Path(names[0]).name}, which {reasons[0]}")
        if names and needs_alike and not any(ends[name].closes_gaps for name in names):
            warning = f"It shares its cache with {Path(names[0]).name}. Fuse that with the same --padding too"
            report = replace(report, warnings=(*report.warnings, f"{warning}, or a padded batch can be wrong."))
    return report


def _compacts(report: FuseReport) -> bool:
    """Only then are a prompt's presents not the original's."""
    return any(layer.form and layer.form.padding == "compact" for layer in report.layers)


def _ends_beside(path: Path) -> dict[str, Ends]:
    ends = {}
    with suppress(OSError):  # a folder may let a file be opened, and not be listed
        for other in top_models(export_folder(path)):
            with suppress(InputError, OSError):  # what cannot be loaded gives no cache
                if not other.samefile(path):
                    ends[str(other)] = Ends.of(derive(load(other)), other)
    return ends


def _why_not(path: Path, fills_ours: bool, options: Options, ours: FuseReport | None, progress: Progress) -> str | None:
    """`ours` is None if any form will do."""
    model = load(path)
    options = replace(options, roles=Roles(options.roles).of(model))
    subject = Subject.given(model, options.roles)
    is_unsafe = LogicPass.is_wanted(options) and bool(stretched_ands(subject.facts))
    try:
        theirs: FuseReport = pipeline.inspect_graph(subject, options, progress)
    except UsageError:
        theirs = pipeline.blank_report(subject, options)
    if is_unsafe and not theirs.fused:
        return "cannot be fused, and has an And that the target may get wrong"
    if ours is None or (suits(theirs, ours) if fills_ours else suits(ours, theirs)):
        return None
    return "cannot be given the same form"
