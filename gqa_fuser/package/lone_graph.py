"""One graph of a pair that is given by itself. It still shares its cache with a graph beside it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gqa_fuser import pipeline
from gqa_fuser.analysis.derive import derive
from gqa_fuser.cleanup.webgpu_and import spoils_ands, stretched_ands
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.locate import export_folder, top_models
from gqa_fuser.files.read import load
from gqa_fuser.ir.decoder import Decoder, Request
from gqa_fuser.package.cache_partners import Ends, as_left, fillers, layouts_of
from gqa_fuser.package.choosing import Roles
from gqa_fuser.report import FuseReport


def beside_partners(subject: Decoder, request: Request, report: FuseReport) -> FuseReport:
    """The graph is left if all that could be its partners would give wrong values with it.

    A compact cache needs a partner that has one already. Nothing says that the user will go on to fuse the other.
    """
    path = subject.model.path
    is_compact = True in layouts_of(report) and subject.facts.signature.mask is not None
    spoils = spoils_ands(request.options, request.caller)
    own = Ends.of(subject.facts, path) if path and report.fused else None
    if path is None or own is None or own.is_complete or not (is_compact or spoils or own.closes_gaps):
        return report
    ends = {**_ends_beside(path), str(path): own}
    later = [name for name in ends if str(path) in fillers(name, ends)] if _compacts(report) or own.closes_gaps else []
    for names in (fillers(str(path), ends), later):
        if spoils and names and all(_keeps_an_unsafe_and(Path(name), request) for name in names):
            reason = "cannot be fused, and has an And that the target may get wrong"
        elif names and all(ends[name].closes_gaps != is_compact for name in names):
            reason = "lays it out in another way. Give the folder, so that both are fused together"
        else:
            continue
        return as_left(report, f"it shares its cache with {Path(names[0]).name}, which {reason}")
    return report


def _compacts(report: FuseReport) -> bool:
    """Only then are a prompt's presents not the original's."""
    return any(layer.form and layer.form.compact_cache and layer.form.padding == "compact" for layer in report.layers)


def _ends_beside(path: Path) -> dict[str, Ends]:
    ends = {}
    with suppress(OSError):  # a folder may let a file be opened, and not be listed
        for other in top_models(export_folder(path)):
            with suppress(InputError, OSError):  # what cannot be loaded gives no cache
                if not other.samefile(path):
                    ends[str(other)] = Ends.of(derive(load(other)), other)
    return ends


def _keeps_an_unsafe_and(path: Path, request: Request) -> bool:
    model = load(path)
    options = replace(request.options, roles=Roles(request.options.roles).of(model))
    subject = Decoder.given(model, options.roles)
    if not stretched_ands(subject.facts):
        return False
    try:
        return not pipeline.inspect_graph(subject, replace(request, options=options)).fused
    except UsageError:
        return True
