"""Write the folder that onnxruntime-genai runs, with a new genai_config.json or an update of the existing one."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gqa_fuser.analysis.signature import NEW, StateKind
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.destination import Destination
from gqa_fuser.files.serialize import starts_faster_mapped
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.settings import DEFAULT_POSITIONS
from gqa_fuser.layouts.genai import caches, existing_config, generation_loop, providers
from gqa_fuser.layouts.genai.caches import CACHE_NAMES, CPU_SLACK, cache_patterns, fit_windows, windows_in, with_sizes
from gqa_fuser.layouts.genai.existing_config import other_files
from gqa_fuser.layouts.genai.generation_settings import (
    convert_search,
    fit_search,
    new_search,
    new_token_ids,
    update_token_ids,
)
from gqa_fuser.layouts.genai.interface import DrivenModel, FedNames, refusal
from gqa_fuser.layouts.genai.json_values import (
    CONFIG,
    LARGEST_INTEGER,
    JsonObject,
    Warn,
    encoded,
    section,
    without_nulls,
)
from gqa_fuser.layouts.genai.padded_batches import BatchPolicy, plan_batches
from gqa_fuser.layouts.genai.providers import PROVIDERS, set_switches, warn_if_on
from gqa_fuser.layouts.genai.recurrent_states import RecurrentStates, read_hybrid, without_counters
from gqa_fuser.layouts.io_names import Interface, read_interface, with_names
from gqa_fuser.layouts.job import LaidOut, LayoutJob
from gqa_fuser.layouts.plain import MODEL, side_files
from gqa_fuser.probe.step import Step

_SPARE_NAME = "decoder.onnx"  # the decoder's file name if the config has another graph under the usual one
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = ("tokenizer.json", _TOKENIZER_CONFIG)

ConfigJson = dict[str, Any]

_FED_INPUTS = ("input_ids", "attention_mask", "position_ids")
_SHARED = "past_present_share_buffer"
_WINDOW_NEEDS = "a window-sized cache needs the shared buffer"
_HEAD_SIZE_AXIS = 3
_PLANES_TYPE = "qwen2_5_vl_text"  # one of the types under which genai feeds three planes of positions
# Under that type genai looks for these in a prompt, and takes each to be token 0 unless it is told otherwise.
_NO_IMAGES = {"image_token_id": -1, "video_token_id": -1, "vision_start_token_id": -1}


def package(job: LayoutJob) -> LaidOut:
    require_provider(job)
    warnings: list[str] = []
    return with_files(job, *configure(job, warnings.append), warnings)


def require_provider(job: LayoutJob) -> None:
    if job.report.target not in PROVIDERS:
        raise UsageError(f"onnxruntime-genai does not run on {job.report.target}. Use --target webgpu.")


def with_files(
    job: LayoutJob, model: Model, settings: ConfigJson, batches: BatchPolicy, warnings: list[str]
) -> LaidOut:
    """The decoder under its batch policy, with the config and the other files of its folder."""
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
    """Drop infinite values. Python writes an unlimited model_max_length as Infinity, which genai rejects."""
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


def configure(job: LayoutJob, warn: Warn) -> tuple[Model, ConfigJson, BatchPolicy]:
    """The model to write, and its config. Raises UsageError if genai could not run them."""
    settings = job.config.read(CONFIG)
    if settings is None:
        return _new_folder(job, warn)
    return job.model, settings, _update_folder(job, settings, warn)


def _new_folder(job: LayoutJob, warn: Warn) -> tuple[Model, ConfigJson, BatchPolicy]:
    caches.require_growing_states(job.facts)
    interface = read_interface(job.facts, job.blocks, "onnxruntime-genai")
    hybrid = read_hybrid(job.facts, interface.layers)
    model, counters = without_counters(job.model, job.facts)
    if counters:
        warn(f"onnxruntime-genai cannot feed what only goes to {', '.join(map(repr, counters))}, so that is left out.")
    job = replace(job, model=model)
    inputs = {usual: own for usual, own in interface.inputs.items() if usual in _FED_INPUTS}
    driven = DrivenModel(job, FedNames(inputs, interface.logits))
    driven.require_all_fed(interface.cache | hybrid.names)
    require_drivable(job, driven)
    model, patterns = _model_and_patterns(job, driven, interface, hybrid)

    context = new_context(job, driven)
    entries = {
        "context_length": context,
        "decoder": decoder_entries(job, driven.fed, interface.layers, patterns, hybrid),
        **new_token_ids(job.config, job.options, driven.vocabulary, warn),
        "type": hybrid.type or generation_loop.GENERIC_TYPE,
        "vocab_size": driven.vocabulary,
    }
    if driven.has_planes and hybrid.type:
        raise refusal("has no model type with both three planes of positions and convolution states alone")
    if driven.has_planes:
        entries |= {"type": _PLANES_TYPE, **_NO_IMAGES}
    settings = {"model": entries, "search": new_search(job.config)}
    return model, settings, fit_to_form(job, driven, settings, windows_in(model), warn)


def _update_folder(job: LayoutJob, settings: ConfigJson, warn: Warn) -> BatchPolicy:
    decoder = existing_config.decoder_of(settings)

    driven = DrivenModel(job, existing_config.configured_names(settings, job.facts))
    require_drivable(job, driven)
    generation_loop.check_engine(job, bool(settings.get("engine")), warn)
    generation_loop.require_configured_steps(job, settings)

    entries = settings["model"]
    if not isinstance(entries.get("type"), str) or not entries["type"]:
        raise InputError(f"{CONFIG} has {entries.get('type')!r} as type. Make it one of genai's, such as decoder.")
    context = _required_length(entries, "context_length")
    entries["context_length"] = min(context, job.report.max_positions or context)
    entries["vocab_size"] = _required_length(entries, "vocab_size")
    if entries["vocab_size"] != driven.vocabulary:
        raise UsageError(
            f"{CONFIG} has {entries['vocab_size']} as vocab_size. Make it {driven.vocabulary}, as the logits."
        )
    existing_config.convert_sizes(decoder)
    update_token_ids(entries, job.options, driven.vocabulary, warn)
    convert_search(section(settings, "search"))
    return fit_to_form(job, driven, settings, windows_in(job.model), warn)


def _required_length(entries: dict[str, Any], key: str) -> int:
    length = JsonObject(CONFIG, entries).length(key)
    if length is None:
        raise InputError(f"{CONFIG} has {entries.get(key)!r} as {key}. Make it a positive whole number.")
    return length


def require_drivable(job: LayoutJob, driven: DrivenModel) -> None:
    caches.require_open_caches(job.facts, driven)
    generation_loop.require_drivable_form(job, driven)


def with_declared_sizes(job: LayoutJob, driven: DrivenModel, interface: Interface) -> Model:
    """The model with the sizes from which genai allocates its caches, states and logits."""
    block = _first_cached(job)
    sizes = dict(caches.cache_sizes(job.facts, driven, interface, (block.kv_heads, block.head_size)))
    if job.options.kv_cache == "int4":  # the declared sizes are those of the packed cache already
        sizes = {place: size for place, size in sizes.items() if place[1] != _HEAD_SIZE_AXIS}
    sizes[interface.logits, 1] = 1 if driven.has_one_token else NEW
    for state in job.facts.signature.of_kind(StateKind.RECURRENT):
        sizes |= {(state.input.name, axis): size for axis, size in enumerate(job.facts[state.input].dims) if axis}
    return with_sizes(job.model, sizes)


def _model_and_patterns(
    job: LayoutJob, driven: DrivenModel, interface: Interface, hybrid: RecurrentStates
) -> tuple[Model, dict[str, str]]:
    model = with_declared_sizes(job, driven, interface)
    patterns = cache_patterns(interface, [value.name for value in model.proto.graph.input])
    if patterns is None or hybrid.names:
        return with_names(model, interface.cache | hybrid.names, job.facts.index.names), CACHE_NAMES
    return model, patterns


def _first_cached(job: LayoutJob) -> AttentionBlock:
    """The layer whose sizes the config states. genai takes those of the others from their declarations."""
    return next((block for block in job.blocks if block.has_past), job.blocks[0])


def new_context(job: LayoutJob, driven: DrivenModel) -> int:
    if not job.options.max_positions:
        job.config.require_readable()
    asked = job.options.max_positions or job.config.max_positions or job.report.max_positions or DEFAULT_POSITIONS
    bounds = (asked, job.report.max_positions, driven.position_rows, LARGEST_INTEGER)
    return min(bound for bound in bounds if bound)


def decoder_entries(
    job: LayoutJob, fed: FedNames, layers: int, patterns: dict[str, str], hybrid: RecurrentStates
) -> dict[str, Any]:
    block = _first_cached(job)
    pasts = {key: pattern for key, pattern in patterns.items() if key.startswith("past")}
    presents = {key: pattern for key, pattern in patterns.items() if key.startswith("present")}
    return {
        "session_options": {"log_id": "onnxruntime-genai"},
        "head_size": block.head_size,
        "hidden_size": _hidden_size(job),
        "inputs": {**fed.inputs, **pasts, **hybrid.inputs},
        "outputs": {"logits": fed.logits} | presents | hybrid.outputs,
        "num_attention_heads": block.heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": block.kv_heads,
        **hybrid.decoder,
    }


def _hidden_size(job: LayoutJob) -> int:
    """The hidden size, from the graph, or else from config.json, or else as the width of all heads together."""
    block = job.blocks[0]
    if block.projections:
        shape = job.facts[block.projections[0].input].shape
        if shape and isinstance(shape[-1], int) and shape[-1] > 0:
            return shape[-1]
    return job.config.count("hidden_size") or block.heads * block.head_size


def fit_to_form(
    job: LayoutJob, driven: DrivenModel, settings: ConfigJson, windows: dict[str, int], warn: Warn
) -> BatchPolicy:
    """Set the entries that depend on the fused form, in a new config or an existing one."""
    entries = settings["model"]
    is_on_target = _fit_providers(job, entries["decoder"], warn)
    generation_loop.fit_angles(job, entries, warn)
    batches = plan_batches(job, driven, entries.get("pad_token_id"), "encoder" in entries)
    search = settings["search"]
    context = entries["context_length"]
    search["max_length"] = min(JsonObject(CONFIG, search).length("max_length") or context, context)
    # A draft model is copied as it is, and the one setting is for both.
    suits_the_draft = "draft" not in entries or bool(JsonObject(CONFIG, search).flag(_SHARED))
    search[_SHARED] = job.report.shared_buffer and is_on_target and suits_the_draft
    fit_windows(entries["decoder"], windows, search[_SHARED], warn)
    why_no_beams = generation_loop.why_no_beams(job, driven, batches.takes_one_row)
    fit_search(search, driven.vocabulary, _WINDOW_NEEDS if windows else why_no_beams, warn)
    return batches


def _fit_providers(job: LayoutJob, decoder: dict[str, Any], warn: Warn) -> bool:
    """Set the config's execution provider and its options. Returns whether that provider is the target's."""
    own = providers.accelerators(providers.listed_providers(decoder))
    is_on_target = job.options.target is not None or not own
    if is_on_target:
        providers.select_provider(decoder, job.report.target, warn)
    else:
        warn(
            f"{CONFIG} keeps its provider. But {own[0]} has no GroupQueryAttention for this model's type, so attention "
            "is written for the CPU, and will run there. Build the model in float16, or pass --target cpu."
        )
        warn_if_on(decoder, own[0], warn)
    set_switches(decoder, job.settings.static_shapes)
    providers.drop_table_offset(decoder)
    return is_on_target
