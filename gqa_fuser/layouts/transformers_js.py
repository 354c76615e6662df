"""The folder that transformers.js loads."""

from __future__ import annotations

import json
from pathlib import Path

from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import read_json
from gqa_fuser.files.serialize import needs_data_file
from gqa_fuser.files.write import Destination
from gqa_fuser.graph.ops import MS
from gqa_fuser.layouts.naming import read_interface, with_names
from gqa_fuser.layouts.package import Job, Package
from gqa_fuser.layouts.plain import side_files

_SECTION, _FLAG = "transformers.js_config", "use_external_data_format"
_SUFFIXES = ("_fp16", "_int8", "_uint8", "_quantized", "_q4", "_q4f16", "_bnb4")


def package(job: Job) -> Package:
    folder = job.config.folder
    config = read_json(folder / "config.json") if folder else None
    if config is None:
        raise UsageError("transformers.js needs the model's config.json. Put it beside the model, and give its path.")
    interface = read_interface(job.facts, job.blocks, "transformers.js")
    model = with_names(job.model, interface.names, job.facts.index.names)
    name = f"model{_suffix(job)}.onnx"
    external = needs_data_file(model)

    # The folder may already hold the same model in other precisions, each with its own entry.
    section = config[_SECTION] = dict(config[_SECTION]) if isinstance(config.get(_SECTION), dict) else {}
    section[_FLAG] = _data_counts(job.output / "onnx") | {name: int(external)}
    if any(job.facts[past].dtype == TensorProto.FLOAT16 for past in job.facts.signature.pasts):
        section["kv_cache_dtype"] = {"fp16": "float16", "q4f16": "float16"}

    warnings = []
    if any(each.code == "right_padding" for each in job.report.restrictions):
        warnings.append(
            "transformers.js pads a batch on the left, which this form cannot take. Run one prompt at a time, or "
            "fuse with --padding any for the cpu or webgpu target."
        )
    extras = side_files(folder) | {"config.json": json.dumps(config, indent=2).encode() + b"\n"}
    destination = Destination(job.output, f"onnx/{name}", f"onnx/{name}_data" if external else None, True, extras)
    return Package(model, destination, tuple(warnings))


def _data_counts(folder: Path) -> dict[str, int]:
    names = sorted(path.name for path in folder.glob("*")) if folder.is_dir() else []
    return {
        model: sum(name.startswith(f"{model}_data") for name in names) for model in names if model.endswith(".onnx")
    }


def _suffix(job: Job) -> str:
    """The input file's own, or the one for what the graph holds."""
    path = job.facts.index.model.path
    if own := next((suffix for suffix in _SUFFIXES if path and path.stem.endswith(suffix)), None):
        return own
    ops, half = {node.op for node in job.facts.index.nodes()}, job.blocks[0].dtype == TensorProto.FLOAT16
    if MS + "MatMulNBits" in ops:
        return "_q4f16" if half else "_q4"
    if ops & {"MatMulInteger", MS + "DynamicQuantizeMatMul", MS + "MatMulIntegerToFloat"}:
        return "_quantized"
    return "_fp16" if half else ""
