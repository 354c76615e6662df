"""The files of the folder."""

from __future__ import annotations

import math
from typing import Any

from gqa_fuser.errors import UsageError
from gqa_fuser.files.destination import Destination
from gqa_fuser.files.serialize import starts_faster_mapped
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.layouts.genai.config import configure
from gqa_fuser.layouts.genai.files import other_files
from gqa_fuser.layouts.genai.providers import PROVIDERS
from gqa_fuser.layouts.genai.values import CONFIG, encoded, without_nulls
from gqa_fuser.layouts.genai.windows import CPU_SLACK, windows_in
from gqa_fuser.layouts.package import LaidOut, LayoutJob
from gqa_fuser.layouts.plain import MODEL, side_files
from gqa_fuser.probe.step import Step

_SPARE_NAME = "decoder.onnx"  # if the config has another graph under the usual one
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = ("tokenizer.json", _TOKENIZER_CONFIG)


def package(job: LayoutJob) -> LaidOut:
    if job.report.target not in PROVIDERS:
        raise UsageError(f"onnxruntime-genai does not run on {job.report.target}. Use --target webgpu.")
    warnings: list[str] = []
    model, settings, batches = configure(job, warnings.append)
    model, restrictions = batches.applied_to(model, job)

    extras = side_files(job.config.folder) | other_files(job.config)
    name = job.name or (_SPARE_NAME if MODEL in extras else MODEL)
    settings["model"]["decoder"]["filename"] = name
    extras[CONFIG] = encoded(without_nulls(settings))
    if _TOKENIZER_CONFIG in extras and job.config.read(CONFIG) is None:
        extras[_TOKENIZER_CONFIG] = encoded(_with_finite_numbers(job.config.read(_TOKENIZER_CONFIG) or {}))
    missing = [file for file in _TOKENIZER_FILES if file not in extras]
    if missing:
        warnings.append(f"The export has no {' or '.join(missing)}, which onnxruntime-genai needs to tokenize.")
    cache_bytes = _cache_bytes(job, settings["search"]["max_length"])
    data = unique(f"{name}.data", set(extras)) if starts_faster_mapped(model) else None
    destination = Destination(job.output, name, data, is_folder=True, extras=extras)
    return LaidOut(model, destination, tuple(warnings), cache_bytes, "onnxruntime-genai", batches.keeps, restrictions)


def _with_finite_numbers(content: dict[str, Any]) -> dict[str, Any]:
    """Python writes an endless model_max_length as Infinity, which genai's parser rejects."""
    return {key: value for key, value in content.items() if not isinstance(value, float) or math.isfinite(value)}


def _cache_bytes(job: LayoutJob, length: int) -> int:
    windows = windows_in(job.model)
    slack = CPU_SLACK if job.report.target == "cpu" else 0
    declared = {value.name: value.type.tensor_type for value in job.model.proto.graph.input}
    total = 0
    for past in job.facts.signature.caches:
        dtype = declared[past.name].elem_type
        slots = min(windows[past.name] + slack, length) if past.name in windows else length
        size = math.prod(Step.plain(1, 1, 1).shape(job.facts[past].dims)) * slots * numpy_type(dtype).itemsize
        total += size // 2 if job.options.kv_cache == "int4" else size
    return total
