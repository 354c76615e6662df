"""Which layout an output gets."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.layouts import plain, transformers_js
from gqa_fuser.layouts.genai import layout as genai
from gqa_fuser.layouts.left_behind import left_behind
from gqa_fuser.layouts.package import LaidOut, LayoutJob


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
