"""Write the folder that transformers.js loads, and its section of config.json.

transformers.js fetches only the external data files that are counted in that section.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.signature import Role
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination, data_names
from gqa_fuser.files.locate import top_models
from gqa_fuser.files.read import data_locations
from gqa_fuser.files.serialize import data_sizes, needs_data_file
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.layouts.io_names import read_interface, with_names
from gqa_fuser.layouts.job import LaidOut, LayoutJob
from gqa_fuser.layouts.plain import side_files

NAME = "transformers.js"
SUFFIXES = ("_fp16", "_int8", "_uint8", "_quantized", "_q4", "_q4f16", "_q2", "_q2f16", "_q1", "_q1f16", "_bnb4")
# transformers.js reads each file into one buffer, and Chrome's buffers end a little below 2 GiB
CHUNK_BYTES = 2_000_000_000
_DECODER_STEMS = ("decoder_model_merged", "decoder_model", "decoder_with_past_model", "language_model")
_FED_BY_A_GRAPH = (Role.EMBEDDINGS, Role.ENCODER_STATES)
_INTEGER_PRODUCTS = {"MatMulInteger", MS + "DynamicQuantizeMatMul", MS + "MatMulIntegerToFloat"}

CONFIG_NAME = "config.json"
SECTION = "transformers.js_config"
_COUNTS = "use_external_data_format"

Content = dict[str, Any]


def package(job: LayoutJob) -> LaidOut:
    config = require_config(job.config)
    if job.name and job.settings.half_type:
        raise UsageError(
            f"transformers.js goes by the name of {job.name} for its type, and a graph of a folder keeps its name. "
            "Give that file alone."
        )
    model = _with_usual_names(job)
    name = in_model_folder(job.name or f"{_stem(job)}{_suffix(job)}.onnx")
    data = data_name(name, model)
    counts = {Path(name).name: len(data_names(model, data, CHUNK_BYTES))}
    if _has_half_caches(job):
        config = with_half_caches(config)
    extras = side_files(job.config.folder)
    extras[CONFIG_NAME] = with_counts(config, counts_in(job.output) | counts)
    destination = Destination(job.output, name, data, is_folder=True, extras=extras, chunk_bytes=CHUNK_BYTES)
    return LaidOut(model, destination, (*warnings(job), *_other_name(job)), consumer=NAME)


def _has_half_caches(job: LayoutJob) -> bool:
    names = {past.name for past in job.facts.signature.caches}
    return any(name in names and dtype == TensorProto.FLOAT16 for name, dtype in job.model.interface)


def require_config(config: Config) -> Content:
    content = config.read(CONFIG_NAME)
    if content is None:
        raise UsageError("transformers.js needs the model's config.json. Put it beside the model, and give its path.")
    return content


def in_model_folder(name: str) -> str:
    return name if "/" in name else f"onnx/{name}"


def data_name(name: str, model: Model) -> str | None:
    return f"{name}_data" if needs_data_file(model, CHUNK_BYTES) else None


def warnings(job: LayoutJob) -> Iterator[str]:
    if any(each.code == "right_padding" for each in job.report.restrictions):
        yield (
            "transformers.js pads a batch on the left, which this form cannot take. Run one prompt at a time, or "
            "fuse with --padding compact."
        )
    largest = max(data_sizes(job.model, CHUNK_BYTES))
    if largest > CHUNK_BYTES:
        yield f"One weight has {largest:,} bytes, which is more than a browser can load. Quantize it."


def _other_name(job: LayoutJob) -> Iterator[str]:
    """Warn if transformers.js will not find or cannot use this graph under the name that it keeps in its folder."""
    if job.name is None or _is_part_of_a_larger_model(job):
        return
    signature = job.facts.signature
    stem, _ = split_name(Path(job.name))
    if not signature.caches or isinstance(signature.new, int):
        yield f"transformers.js cannot generate with {job.name}: it needs one graph for the prompt and later steps."
    elif stem != "model":
        yield f"transformers.js finds {job.name} only if it is given the option model_file_name: '{stem}'."


def _with_usual_names(job: LayoutJob) -> Model:
    """The model with the names that transformers.js looks for.

    In a part of a larger model, caches that it can already pair keep their names, as those of an encoder-decoder must.
    """
    interface = read_interface(job.facts, job.blocks, NAME)
    names = interface.names
    if _is_part_of_a_larger_model(job) and _follows_the_caches(job):
        names = {usual: own for usual, own in names.items() if usual not in interface.cache}
    return with_names(job.model, names, job.facts.index.names)


def _follows_the_caches(job: LayoutJob) -> bool:
    for past, present in job.facts.signature.presents.items():
        is_usual = past.name.startswith("past_key_values.") and past.name.endswith((".key", ".value"))
        if not is_usual or present.name != past.name.replace("past_key_values", "present", 1):
            return False
    return True


def _is_part_of_a_larger_model(job: LayoutJob) -> bool:
    """Whether another graph computes some of its inputs."""
    signature = job.facts.signature
    return len(signature.states) > len(signature.caches) or any(map(signature.having, _FED_BY_A_GRAPH))


def split_name(path: Path) -> tuple[str, str]:
    """Split a file's stem into the base name and the suffix that names its precision."""
    suffix = next((each for each in SUFFIXES if path.stem.endswith(each)), "")
    return path.stem.removesuffix(suffix), suffix


def _stem(job: LayoutJob) -> str:
    """The output's base name. transformers.js looks for a stand-alone decoder under `model`."""
    path = job.facts.index.model.path
    stem = split_name(path)[0] if path else ""
    if path is None or stem not in _DECODER_STEMS:
        return "model"
    others = {split_name(other)[0] for other in top_models(path.parent)} - {*_DECODER_STEMS, "model"}
    return stem if others or path.parent.name == "onnx" or _is_part_of_a_larger_model(job) else "model"


def _suffix(job: LayoutJob) -> str:
    """The precision suffix of the output's name: the input file's own, or else the one that fits the graph."""
    path = job.facts.index.model.path
    own = split_name(path)[1] if path else ""
    if own and not job.options.precision:
        return own
    if job.options.precision == "int8":
        return "_quantized"
    ops = {node.op for node in job.facts.index.nodes()}
    dtype = job.blocks[0].dtype if job.blocks else job.facts[job.facts.signature.logits].dtype
    is_half = dtype == TensorProto.FLOAT16 or job.settings.half_type is not None
    if MS + "MatMulNBits" in ops or job.options.precision == "int4":
        return "_q4f16" if is_half else "_q4"
    if ops & _INTEGER_PRODUCTS:
        return "_quantized"
    return "_fp16" if is_half else ""


def with_counts(config: Content, counts: Mapping[str, int]) -> bytes:
    """The bytes of config.json, with these numbers of data files for each model, on every device."""
    config = copy.deepcopy(config)
    _section(config)[_COUNTS] = {}
    for entries in _counting(config):
        entries[_COUNTS] = dict(counts)
    return json.dumps(config, indent=2).encode() + b"\n"


def with_half_caches(config: Content) -> Content:
    config = copy.deepcopy(config)
    section = _section(config)
    stated = section.get("kv_cache_dtype")
    section["kv_cache_dtype"] = (stated if isinstance(stated, dict) else {}) | {"fp16": "float16", "q4f16": "float16"}
    return config


def has_half_caches(config: Content) -> bool:
    return config == with_half_caches(config)


def counts_in(folder: Path) -> dict[str, int]:
    """The number of data files of each model that the output folder already holds, such as other precisions."""
    return {path.name: len(data_locations(path)) for path in sorted(folder.glob("onnx/*.onnx")) if path.is_file()}


def _section(config: Content) -> Content:
    if not isinstance(config.get(SECTION), dict):
        config[SECTION] = {}
    section: Content = config[SECTION]
    return section


def _counting(config: Content) -> Iterator[Content]:
    """Each object that has counts: the section, a device's entries in it, and those of a part such as text_config."""
    pending = [config]
    while pending:
        entries = pending.pop()
        pending += [value for value in entries.values() if isinstance(value, dict)]
        if _COUNTS in entries:
            yield entries
