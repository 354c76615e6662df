"""The folder that transformers.js loads."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnx import TensorProto

from gqa_fuser.analysis.signature import Role
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination, data_names
from gqa_fuser.files.locate import top_models
from gqa_fuser.files.serialize import data_sizes, needs_data_file
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.layouts import web_config
from gqa_fuser.layouts.naming import read_interface, with_names
from gqa_fuser.layouts.package import LaidOut, LayoutJob
from gqa_fuser.layouts.plain import side_files

NAME = "transformers.js"
SUFFIXES = ("_fp16", "_int8", "_uint8", "_quantized", "_q4", "_q4f16", "_q2", "_q2f16", "_q1", "_q1f16", "_bnb4")
CHUNK_BYTES = 2_000_000_000  # it reads each file into one buffer, and Chrome's end a little below 2 GiB
_DECODER_STEMS = ("decoder_model_merged", "decoder_model", "decoder_with_past_model", "language_model")
_FED_BY_A_GRAPH = (Role.EMBEDDINGS, Role.ENCODER_STATES)
_INTEGER_PRODUCTS = {"MatMulInteger", MS + "DynamicQuantizeMatMul", MS + "MatMulIntegerToFloat"}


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
        config = web_config.with_half_caches(config)
    extras = side_files(job.config.folder)
    extras[web_config.NAME] = web_config.with_counts(config, web_config.counts_in(job.output) | counts)
    destination = Destination(job.output, name, data, is_folder=True, extras=extras, chunk_bytes=CHUNK_BYTES)
    return LaidOut(model, destination, (*warnings(job), *_other_name(job)), consumer=NAME)


def _has_half_caches(job: LayoutJob) -> bool:
    names = {past.name for past in job.facts.signature.caches}
    return any(name in names and dtype == TensorProto.FLOAT16 for name, dtype in job.model.interface)


def require_config(config: Config) -> web_config.Content:
    content = config.read(web_config.NAME)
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
    """In a folder of several graphs each keeps its name, which may not be the one that is looked for."""
    if job.name is None or _is_part_of_a_larger_model(job):
        return
    signature = job.facts.signature
    stem, _ = split_name(Path(job.name))
    if not signature.caches or isinstance(signature.new, int):
        yield f"transformers.js cannot generate with {job.name}: it needs one graph for the prompt and later steps."
    elif stem != "model":
        yield f"transformers.js finds {job.name} only if it is given the option model_file_name: '{stem}'."


def _with_usual_names(job: LayoutJob) -> Model:
    """Caches that it can already follow keep their names, as those of an encoder-decoder must."""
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
    """The stem, and the suffix that names the precision."""
    suffix = next((each for each in SUFFIXES if path.stem.endswith(each)), "")
    return path.stem.removesuffix(suffix), suffix


def _stem(job: LayoutJob) -> str:
    """It looks for a decoder that stands alone under `model`, whatever the exporter called it."""
    path = job.facts.index.model.path
    stem = split_name(path)[0] if path else ""
    if path is None or stem not in _DECODER_STEMS:
        return "model"
    others = {split_name(other)[0] for other in top_models(path.parent)} - {*_DECODER_STEMS, "model"}
    return stem if others or path.parent.name == "onnx" or _is_part_of_a_larger_model(job) else "model"


def _suffix(job: LayoutJob) -> str:
    """The input file's own, or the one for what the graph holds."""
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
