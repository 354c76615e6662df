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
from gqa_fuser.folders.partners import Ends, fillers, layouts_of, suits
from gqa_fuser.options import Options, Progress
from gqa_fuser.passes.base import Subject
from gqa_fuser.passes.logic.rewrite import LogicPass, stretched_ands
from gqa_fuser.report import FuseReport


def why_no_partner(subject: Subject, options: Options, report: FuseReport, progress: Progress) -> str | None:
    """If the graphs that could be its partners would all give wrong values with it, however they were fused."""
    path = subject.model.path
    if path is None or not report.fused or ("right" not in layouts_of(report) and not LogicPass.is_wanted(options)):
        return None
    own = Ends.of(subject.facts, path)
    if own.is_complete:
        return None
    ends = {**_ends_beside(path), str(path): own}
    later = [name for name in ends if str(path) in fillers(name, ends)] if _compacts(report) else []
    for names, fills_ours in ((fillers(str(path), ends), True), (later, False)):
        reasons = [_why_not(Path(name), fills_ours, options, report, progress) for name in names]
        if reasons and all(reasons):
            return f"it shares its cache with {Path(names[0]).name}, which {reasons[0]}"
    return None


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


def _why_not(path: Path, fills_ours: bool, options: Options, ours: FuseReport, progress: Progress) -> str | None:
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
    agree = suits(theirs, ours) if fills_ours else suits(ours, theirs)
    return None if agree or "right" not in layouts_of(ours) else "cannot be given the same form"
