"""Choose the layout of an output, and warn of the export's files that it leaves behind."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gqa_fuser.files.destination import Destination
from gqa_fuser.files.folder import listing
from gqa_fuser.files.locate import export_folder, models_below, top_models
from gqa_fuser.layouts import plain, transformers_js
from gqa_fuser.layouts.genai import folder as genai
from gqa_fuser.layouts.job import LaidOut, LayoutJob


def lay_out(job: LayoutJob) -> LaidOut:
    package = _package(job)
    if job.name:
        return package
    return replace(package, warnings=(*package.warnings, *left_behind(job.model.path, package.destination)))


def _package(job: LayoutJob) -> LaidOut:
    is_folder = job.name is not None or not plain.is_file_name(job.output)
    if job.options.layout == "transformers.js":
        return transformers_js.package(job)
    if job.options.layout == "genai":
        return genai.package(job)
    warnings = tuple(plain.optimum_warnings(job.config, job.blocks)) if is_folder else ()
    return LaidOut(job.model, plain.plain(job.model, job.output, job.config, job.name), warnings)


def left_behind(source: Path | None, destination: Destination) -> Iterator[str]:
    """A warning that names the export's other graphs and adapters, unless the output has them or lies beside them."""
    if source is None:
        return
    folder = export_folder(source)
    place = (destination.root / destination.model).parent
    if os.path.realpath(place) == os.path.realpath(source.absolute().parent):
        return
    try:
        others = [*top_models(folder), *sorted(folder.glob("*.onnx_adapter"))]
        below = [path for path in models_below(folder) if destination.is_folder and not _is_in(path, destination)]
    except OSError:  # a folder may let a file be opened, and not be listed
        return
    written = {*destination.extras, os.path.relpath(source, folder).replace(os.sep, "/")}
    names = [path.relative_to(folder).as_posix() for path in (*others, *below)]
    names = [name for name in names if name not in written]
    if names:
        yield (
            f"Only {source.name} was written. Its folder also holds {listing(names)}. If the model needs them, give "
            "the whole folder as the input, a folder as the output, and --only '*'."
        )


def _is_in(path: Path, destination: Destination) -> bool:
    return Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(destination.root))
