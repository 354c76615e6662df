"""A graph for the later steps that is given by itself. Its cache still comes from a graph beside it."""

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
from gqa_fuser.report import FuseReport


def why_no_partner(subject: Subject, options: Options, report: FuseReport, progress: Progress) -> str | None:
    """If it would need a cache without gaps, and no graph that fills its cache can be made to give one."""
    path = subject.model.path
    if path is None or "right" not in layouts_of(report):
        return None
    own = Ends.of(subject.facts, path)
    if not own.presents or own.is_complete:
        return None
    others = fillers(str(path), {**_ends_beside(path), str(path): own})
    if not others or any(_can_follow(Path(other), options, report, progress) for other in others):
        return None
    return f"its cache comes from {Path(others[0]).name}, which cannot be given the same form"


def _ends_beside(path: Path) -> dict[str, Ends]:
    ends = {}
    with suppress(OSError):  # a folder may let a file be opened, and not be listed
        for other in top_models(export_folder(path)):
            with suppress(InputError, OSError):  # what cannot be loaded gives no cache
                if not other.samefile(path):
                    ends[str(other)] = Ends.of(derive(load(other)), other)
    return ends


def _can_follow(path: Path, options: Options, report: FuseReport, progress: Progress) -> bool:
    model = load(path)
    options = replace(options, roles=Roles(options.roles).of(model))
    try:
        theirs = pipeline.inspect_graph(Subject.given(model, options.roles), options, progress)
    except UsageError:
        return False
    return suits(theirs, report)
