"""Which layout an output gets."""

from __future__ import annotations

from gqa_fuser.layouts import genai, plain, transformers_js
from gqa_fuser.layouts.package import Job, Package


def lay_out(job: Job) -> Package:
    is_folder = not plain.is_file_name(job.output)
    if job.options.layout == "transformers.js":
        return transformers_js.package(job)
    if job.options.layout == "genai" or (is_folder and _is_from_the_builder(job)):
        return genai.package(job)
    warnings = tuple(plain.optimum_warnings(job.config, job.blocks)) if is_folder else ()
    return Package(job.model, plain.plain(job.model, job.output, job.config), warnings)


def _is_from_the_builder(job: Job) -> bool:
    source = job.config.folder
    return source is not None and (source / genai.CONFIG).is_file() and genai.runs_on(job.report.target)
