"""The content of genai_config.json: a new one for a model, and what fusion changes in any."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.files.config import number
from gqa_fuser.layouts.naming import Interface
from gqa_fuser.layouts.package import Job
from gqa_fuser.layouts.plain import MODEL
from gqa_fuser.options import Options
from gqa_fuser.passes.attention.settings import DEFAULT_POSITIONS

_ProviderOptions = dict[str, dict[str, str]]  # by the provider's name
_TokenIds = int | list[int]

PROVIDERS: dict[str, list[_ProviderOptions]] = {
    "cpu": [],
    "portable": [],
    "cuda": [{"cuda": {"enable_cuda_graph": "0"}}],
    "dml": [{"dml": {}}],
    "webgpu": [{"webgpu": {"enableGraphCapture": "0"}}],
    "trt-rtx": [{"NvTensorRtRtx": {}}],
}
_GRAPH_CAPTURE = {"enable_cuda_graph", "enableGraphCapture"}
_UNFED_INPUTS = ("inputs_embeds", "use_cache_branch")  # of those that have a usual name
_SEARCH = {
    "diversity_penalty": 0.0,
    "do_sample": False,
    "early_stopping": True,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}


def new_config(job: Job, interface: Interface, cache_patterns: dict[str, str]) -> dict[str, Any]:
    vocabulary = _vocabulary_size(job.facts)
    _check_runnable(job.facts, interface, vocabulary)
    generation = job.config.read("generation_config.json") or {}
    token_ids = _token_ids(job, generation)
    length = job.options.max_positions or job.config.max_positions or job.report.max_positions or DEFAULT_POSITIONS
    model = {
        "context_length": length,
        "decoder": _decoder(job, interface, cache_patterns),
        **token_ids,
        "type": "decoder",
        "vocab_size": vocabulary,
    }
    search = dict(_SEARCH)
    for key in search:
        if generation.get(key) is not None:
            search[key] = generation[key]
    return {"model": model, "search": search}


def _vocabulary_size(facts: Facts) -> int | None:
    logits = facts[facts.signature.logits]
    if logits.shape and isinstance(logits.shape[-1], int):
        return logits.shape[-1]
    return None


def _check_runnable(facts: Facts, interface: Interface, vocabulary: int | None) -> None:
    advice = "Export a text decoder with past, or leave --layout out."
    unfed = _unfed_inputs(facts, interface)
    if unfed:
        raise UsageError(f"onnxruntime-genai cannot feed the input '{unfed[0]}'. {advice}")
    if not interface.layers or vocabulary is None:
        raise UsageError(f"onnxruntime-genai needs logits and a cache. {advice}")
    cache_shapes = {facts[past].shape for past in facts.signature.caches}
    if len(cache_shapes) > 1:
        raise UsageError("onnxruntime-genai needs one cache shape for all layers. Leave --layout out.")


def _unfed_inputs(facts: Facts, interface: Interface) -> list[str]:
    known = {*interface.inputs.values(), *interface.cache.values()}
    unknown = [tensor.name for tensor in facts.index.main.inputs if tensor.name not in known]
    unsupported = [own for usual, own in interface.inputs.items() if usual in _UNFED_INPUTS]
    return unknown + unsupported


def _decoder(job: Job, interface: Interface, cache_patterns: dict[str, str]) -> dict[str, Any]:
    block = job.blocks[0]
    pasts = {key: pattern for key, pattern in cache_patterns.items() if key.startswith("past")}
    presents = {key: pattern for key, pattern in cache_patterns.items() if key.startswith("present")}
    return {
        "session_options": {"log_id": "onnxruntime-genai"},
        "filename": MODEL,
        "head_size": block.head_size,
        "hidden_size": _hidden_size(job),
        "inputs": interface.inputs | pasts,
        "outputs": {"logits": interface.logits} | presents,
        "num_attention_heads": block.heads,
        "num_hidden_layers": interface.layers,
        "num_key_value_heads": block.kv_heads,
    }


def _hidden_size(job: Job) -> int:
    """From the graph, or else from config.json, or else the width of all heads together."""
    block = job.blocks[0]
    if block.projections:
        shape = job.facts[block.projections[0].input].shape
        if shape and isinstance(shape[-1], int) and shape[-1] > 0:
            return shape[-1]
    return job.config.count("hidden_size") or block.heads * block.head_size


def _token_ids(job: Job, generation: dict[str, Any]) -> dict[str, _TokenIds]:
    sources = (generation, job.config.entries)
    eos: _TokenIds | None = list(job.options.eos_token_id)
    if not eos:
        eos = _configured("eos_token_id", sources)
    if eos is None or eos == []:
        cause = job.config.problem or "The export's configs name no end-of-sequence token."
        raise UsageError(f"{cause} Pass --eos-token-id.")
    pad = _configured("pad_token_id", sources)
    if pad is None:
        pad = eos[0] if isinstance(eos, list) else eos
    bos = _configured("bos_token_id", sources)
    ids = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}
    return {key: value for key, value in ids.items() if value is not None}


def _configured(key: str, sources: Iterable[dict[str, Any]]) -> _TokenIds | None:
    """The entry of the first source that has one."""
    for source in sources:
        value = source.get(key)
        if isinstance(value, list):
            return [_token_id(each) for each in value]
        if value is not None:
            return _token_id(value)
    return None


def _token_id(value: object) -> int:
    found = number(value)
    if found is None or not found.is_integer():
        raise InputError(f"The export's configs have {value!r} as a token id. Make it a whole number.")
    return int(found)


def update_config(job: Job, settings: dict[str, Any]) -> int:
    """Set what depends on the fused form, and return max_length."""
    report = job.report
    model = settings["model"]
    search = settings.setdefault("search", {})
    model["decoder"]["filename"] = MODEL
    session = model["decoder"].setdefault("session_options", {})
    _select_providers(session, PROVIDERS[report.target])
    is_guarded = any(layer.form and layer.form.guard for layer in report.layers)
    _restrict_graph_capture(session["provider_options"], is_guarded)

    context = _length("context_length", model["context_length"])
    context = min(context, report.max_positions or context)
    model["context_length"] = context
    asked = _length("max_length", search.get("max_length") or context)
    search["max_length"] = min(asked, context)
    search["past_present_share_buffer"] = report.shared_buffer
    _override_token_ids(model, job.options)
    return int(search["max_length"])


def _length(key: str, value: object) -> int:
    found = number(value)
    if found is None or not found.is_integer() or found < 1:
        raise InputError(f"genai_config.json has {value!r} as {key}. Make it a positive whole number.")
    return int(found)


def _select_providers(session: dict[str, Any], wanted: list[_ProviderOptions]) -> None:
    """A session that names the wanted providers already keeps its own options for them."""
    current = session.get("provider_options", [])
    if _provider_names(current) != _provider_names(wanted) or "provider_options" not in session:
        session["provider_options"] = wanted


def _provider_names(providers: list[_ProviderOptions]) -> list[str]:
    return [name.lower() for provider in providers for name in provider]


def _restrict_graph_capture(providers: list[_ProviderOptions], is_guarded: bool) -> None:
    """Graph capture passes a mask of fixed width, and cannot replay the guards."""
    for provider in providers:
        for options in provider.values():
            captures = _GRAPH_CAPTURE & set(options)
            turned_off = dict.fromkeys(captures, "0") if is_guarded else {}
            options |= turned_off  # raises, guarded or not, for options that are not a JSON object


def _override_token_ids(model: dict[str, Any], options: Options) -> None:
    if options.bos_token_id is not None:
        model["bos_token_id"] = options.bos_token_id
    eos = list(options.eos_token_id)
    if eos:
        model["eos_token_id"] = eos[0] if len(eos) == 1 else eos
    if options.pad_token_id is not None:
        model["pad_token_id"] = options.pad_token_id
