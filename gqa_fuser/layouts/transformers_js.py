"""One graph of a folder that transformers.js loads: the name of its file, and those of its inputs and outputs."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator

from gqa_fuser.analysis.signature import Role
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination
from gqa_fuser.files.locate import top_models
from gqa_fuser.files.serialize import data_sizes, needs_data_file
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.dtypes import dtype_of, split_name
from gqa_fuser.layouts.io_names import read_interface, with_names
from gqa_fuser.layouts.job import LaidOut, LayoutJob
from gqa_fuser.layouts.plain import side_files

NAME = "transformers.js"
CONFIG_NAME = "config.json"
MODEL_FOLDER = "onnx"
# transformers.js reads each file into one buffer, and Chrome's buffers end a little below 2 GiB
CHUNK_BYTES = 2_000_000_000
_ALONE = "model"  # the stem of a model that is one graph
_MERGED = "decoder_model_merged"
_BRANCHES = ("decoder_model", "decoder_with_past_model")
_DECODER_STEMS = (_MERGED, *_BRANCHES, "language_model")
_FED_BY_A_GRAPH = (Role.EMBEDDINGS, Role.ENCODER_STATES)
_EMBEDDINGS = ("last_hidden_state", "token_embeddings", "sentence_embedding")  # outputs that callers read by name


def package(job: LayoutJob) -> LaidOut:
    require_config(job.config)
    name = in_model_folder(_file_name(job))
    model = _with_usual_names(job) if _is_decoder(job) else job.model
    extras = side_files(job.config.folder)
    data = data_name(name, model)
    destination = Destination(job.output, name, data, is_folder=True, extras=extras, chunk_bytes=CHUNK_BYTES)
    return LaidOut(model, destination, (*warnings(job), *_other_name(job, name)), consumer=NAME)


def require_config(config: Config) -> None:
    if config.read(CONFIG_NAME) is None:
        raise UsageError("transformers.js needs the model's config.json. Put it beside the model, and give its path.")


def in_model_folder(name: str) -> str:
    return name if "/" in name else f"{MODEL_FOLDER}/{name}"


def data_name(name: str, model: Model) -> str | None:
    return f"{name}_data" if needs_data_file(model, CHUNK_BYTES) else None


def loaded_in_place_of(stem: str, stems: Collection[str]) -> str | None:
    """The one of a folder's `stems` that transformers.js loads where this one would serve too, if there is one."""
    if stem in _BRANCHES and _MERGED in stems:
        return _MERGED
    return _ALONE if stem.startswith(f"{_ALONE}_") and _ALONE in stems else None


def warnings(job: LayoutJob) -> Iterator[str]:
    if any(each.code == "right_padding" for each in job.report.restrictions):
        yield (
            "transformers.js pads a batch on the left, which this form cannot take. Run one prompt at a time, or "
            "fuse with --padding compact."
        )
    largest = max(data_sizes(job.model, CHUNK_BYTES))
    if largest > CHUNK_BYTES:
        yield f"One weight has {largest:,} bytes, which is more than a browser can load. Quantize it."


def _is_decoder(job: LayoutJob) -> bool:
    return bool(job.blocks or job.facts.signature.caches)


def _other_name(job: LayoutJob, name: str) -> Iterator[str]:
    """Warn if transformers.js will not find or cannot use this graph under the name that it keeps in its folder."""
    if job.name is None or not _is_decoder(job) or _is_part_of_a_larger_model(job):
        return
    signature = job.facts.signature
    stem, _ = split_name(name)
    if not signature.caches or isinstance(signature.new, int):
        yield f"transformers.js cannot generate with {job.name}: it needs one graph for the prompt and later steps."
    elif stem != _ALONE:
        yield f"transformers.js finds {job.name} only if it is given the option model_file_name: '{stem}'."


def _with_usual_names(job: LayoutJob) -> Model:
    """The model with the names that transformers.js looks for.

    In a part of a larger model, caches that it can already pair keep their names, as those of an encoder-decoder must.
    """
    interface = read_interface(job.facts, job.blocks, NAME)
    names = {usual: own for usual, own in interface.names.items() if own not in _EMBEDDINGS}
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


def _file_name(job: LayoutJob) -> str:
    if job.name is None:
        return f"{_stem(job)}{dtype_of(job.facts).after(job.settings).suffix}.onnx"
    stem, dtype = split_name(job.name)
    if stem == _MERGED and job.is_renamed:
        return posixpath.join(posixpath.dirname(job.name), f"{_stem(job)}{dtype.suffix}.onnx")
    return job.name


def _stem(job: LayoutJob) -> str:
    """The output's base name. Only one part of a larger model keeps its own."""
    path = job.facts.index.model.path
    if path is None:
        return _ALONE
    stem, _ = split_name(path)
    if _is_decoder(job) and stem not in _DECODER_STEMS:
        return _ALONE
    others = {split_name(other)[0] for other in top_models(path.parent)} - {stem}
    if not _is_decoder(job):
        return stem if others - {_ALONE} else _ALONE
    is_part = others - {*_DECODER_STEMS, _ALONE} or path.parent.name == MODEL_FOLDER or _is_part_of_a_larger_model(job)
    return stem if is_part else _ALONE
