"""The folder that transformers.js loads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.files.serialize import needs_data_file
from gqa_fuser.files.write import Destination
from gqa_fuser.graph.ops import MS
from gqa_fuser.layouts.naming import read_interface, with_names
from gqa_fuser.layouts.package import Job, Package
from gqa_fuser.layouts.plain import side_files

_SECTION = "transformers.js_config"
_SUFFIXES = ("_fp16", "_int8", "_uint8", "_quantized", "_q4", "_q4f16", "_bnb4")
_INTEGER_PRODUCTS = {"MatMulInteger", MS + "DynamicQuantizeMatMul", MS + "MatMulIntegerToFloat"}


def package(job: Job) -> Package:
    config = job.config.read("config.json")
    if config is None:
        raise UsageError("transformers.js needs the model's config.json. Put it beside the model, and give its path.")
    interface = read_interface(job.facts, job.blocks, "transformers.js")
    model = with_names(job.model, interface.names, job.facts.index.names)
    name = f"model{_suffix(job)}.onnx"
    external = needs_data_file(model)
    config[_SECTION] = _updated_section(config.get(_SECTION), job, name, external)

    warnings = []
    if any(each.code == "right_padding" for each in job.report.restrictions):
        warnings.append(
            "transformers.js pads a batch on the left, which this form cannot take. Run one prompt at a time, or "
            "fuse with --padding any for the cpu or webgpu target."
        )
    extras = side_files(job.config.folder)
    extras["config.json"] = json.dumps(config, indent=2).encode() + b"\n"
    data = f"onnx/{name}_data" if external else None
    destination = Destination(job.output, f"onnx/{name}", data, is_folder=True, extras=extras)
    return Package(model, destination, tuple(warnings))


def _updated_section(old: object, job: Job, name: str, external: bool) -> dict[str, Any]:
    """transformers.js's own part of config.json, once the model file `name` is in the output."""
    section = dict(old) if isinstance(old, dict) else {}
    # The folder may already hold the same model in other precisions, each with its own entry.
    data_counts = _data_counts(job.output / "onnx")
    data_counts[name] = int(external)
    section["use_external_data_format"] = data_counts
    if any(job.facts[past].dtype == TensorProto.FLOAT16 for past in job.facts.signature.caches):
        section["kv_cache_dtype"] = {"fp16": "float16", "q4f16": "float16"}
    return section


def _data_counts(folder: Path) -> dict[str, int]:
    """The number of data files of each model in the folder."""
    if not folder.is_dir():
        return {}
    names = sorted(path.name for path in folder.glob("*"))
    counts = {}
    for model in names:
        if model.endswith(".onnx"):
            counts[model] = sum(name.startswith(f"{model}_data") for name in names)
    return counts


def _suffix(job: Job) -> str:
    """The input file's own, or the one for what the graph holds."""
    path = job.facts.index.model.path
    if path is not None:
        for suffix in _SUFFIXES:
            if path.stem.endswith(suffix):
                return suffix
    ops = {node.op for node in job.facts.index.nodes()}
    is_half = job.blocks[0].dtype == TensorProto.FLOAT16
    if MS + "MatMulNBits" in ops:
        return "_q4f16" if is_half else "_q4"
    if ops & _INTEGER_PRODUCTS:
        return "_quantized"
    return "_fp16" if is_half else ""
