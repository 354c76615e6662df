"""The folder that onnxruntime-genai's model builder would have written."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import number, read_json
from gqa_fuser.files.serialize import needs_data_file
from gqa_fuser.files.write import Destination
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.layouts.naming import Interface, read_interface, with_names
from gqa_fuser.layouts.package import Job, Package
from gqa_fuser.layouts.plain import MODEL, side_files
from gqa_fuser.passes.attention.settings import DEFAULT_POSITIONS
from gqa_fuser.probe.step import Step

CONFIG = "genai_config.json"
_PROVIDERS: dict[str, list[dict[str, dict[str, str]]]] = {
    "cpu": [],
    "portable": [],
    "cuda": [{"cuda": {"enable_cuda_graph": "0"}}],
    "dml": [{"dml": {}}],
    "webgpu": [{"webgpu": {"enableGraphCapture": "0"}}],
    "trt-rtx": [{"NvTensorRtRtx": {}}],
}
_CACHE_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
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


def runs_on(target: str) -> bool:
    return target in _PROVIDERS


def package(job: Job) -> Package:
    if not runs_on(job.report.target):
        raise UsageError(f"onnxruntime-genai does not run on {job.report.target}. Use --target webgpu.")
    existing = read_json(job.config.folder / CONFIG) if job.config.folder else None
    model, warnings = job.model, []
    if existing is None:
        interface = read_interface(job.facts, job.blocks, "onnxruntime-genai")
        patterns = _patterns(interface)
        if patterns is None:
            model, patterns = with_names(model, interface.cache, job.facts.index.names), _CACHE_NAMES
        settings = _new_config(job, interface, patterns)
    else:
        settings = existing
    try:
        length = _update(job, settings)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{CONFIG} lacks the usual model and decoder entries. Repair or remove it.") from error

    extras = side_files(job.config.folder) | {CONFIG: json.dumps(settings, indent=4).encode() + b"\n"}
    if missing := [name for name in ("tokenizer.json", "tokenizer_config.json") if name not in extras]:
        warnings.append(f"The export has no {' or '.join(missing)}, which onnxruntime-genai needs to tokenize.")
    step, facts = Step.plain(1, 1, 1), job.facts
    per_token = sum(
        math.prod(step.shape(facts[p].dims)) * numpy_type(facts[p].dtype).itemsize for p in facts.signature.pasts
    )
    data = f"{MODEL}.data" if needs_data_file(model) else None
    return Package(model, Destination(job.output, MODEL, data, True, extras), tuple(warnings), per_token * length)


def _update(job: Job, settings: dict[str, Any]) -> int:
    """Set what depends on the fused form, and return max_length."""
    model, search, report = settings["model"], settings.setdefault("search", {}), job.report
    model["decoder"]["filename"] = MODEL
    session = model["decoder"].setdefault("session_options", {})
    wanted = _PROVIDERS[report.target]
    providers = [
        [name.lower() for each in entries for name in each] for entries in (session.get("provider_options", []), wanted)
    ]
    if providers[0] != providers[1] or "provider_options" not in session:
        session["provider_options"] = wanted
    for options in (values for each in session["provider_options"] for values in each.values()):
        # Graph capture passes a mask of fixed width, and cannot replay the guards.
        captures = {"enable_cuda_graph", "enableGraphCapture"} & set(options)
        options |= (
            dict.fromkeys(captures, "0") if any(layer.form and layer.form.guard for layer in report.layers) else {}
        )
    model["context_length"] = min(model["context_length"], report.max_positions or model["context_length"])
    search["max_length"] = min(search.get("max_length") or model["context_length"], model["context_length"])
    search["past_present_share_buffer"] = report.shared_buffer
    options = job.options
    given = {"bos": options.bos_token_id, "eos": list(options.eos_token_id) or None, "pad": options.pad_token_id}
    for kind, value in given.items():
        if value is not None:
            model[f"{kind}_token_id"] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return int(search["max_length"])


def _new_config(job: Job, interface: Interface, patterns: dict[str, str]) -> dict[str, Any]:
    facts, block = job.facts, job.blocks[0]
    known = {*interface.inputs.values(), *interface.cache.values()}
    others = [tensor.name for tensor in facts.index.main.inputs if tensor.name not in known]
    others += [own for usual, own in interface.inputs.items() if usual in ("inputs_embeds", "use_cache_branch")]
    vocabulary = (facts[facts.index.main.outputs[0]].shape or [None])[-1]
    if others or not interface.layers or not isinstance(vocabulary, int):
        problem = f"cannot feed the input '{others[0]}'" if others else "needs logits and a cache"
        raise UsageError(f"onnxruntime-genai {problem}. Export a text decoder with past, or leave --layout out.")
    if len({facts[past].shape for past in facts.signature.pasts}) > 1:
        raise UsageError("onnxruntime-genai needs one cache shape for all layers. Leave --layout out.")

    generation = (read_json(job.config.folder / "generation_config.json") if job.config.folder else None) or {}
    tokens = _token_ids(job, generation)
    hidden = block.projections and facts[block.projections[0].input].dims[-1]
    decoder = {
        "session_options": {"log_id": "onnxruntime-genai"},
        "filename": MODEL,
        "head_size": block.head_size,
        "hidden_size": hidden or job.config.count("hidden_size") or block.heads * block.head_size,
        "inputs": interface.inputs | {key: value for key, value in patterns.items() if key.startswith("past")},
        "outputs": {"logits": interface.logits} | {k: v for k, v in patterns.items() if k.startswith("present")},
        "num_attention_heads": block.heads,
        "num_hidden_layers": interface.layers,
        "num_key_value_heads": block.kv_heads,
    }
    length = job.options.max_positions or job.config.max_positions or job.report.max_positions or DEFAULT_POSITIONS
    search = {key: usual if generation.get(key) is None else generation[key] for key, usual in _SEARCH.items()}
    model = {"context_length": length, "decoder": decoder, **tokens, "type": "decoder", "vocab_size": vocabulary}
    return {"model": model, "search": search}


def _token_ids(job: Job, generation: dict[str, Any]) -> dict[str, Any]:
    def find(kind: str) -> Any:
        values = (source.get(f"{kind}_token_id") for source in (generation, job.config.entries))
        found = next((value for value in values if value is not None), None)
        if isinstance(found, list):
            return [_token_id(each) for each in found]
        return None if found is None else _token_id(found)

    eos = list(job.options.eos_token_id) or find("eos")
    if eos in (None, []):
        cause = job.config.problem or "The export's configs name no end-of-sequence token."
        raise UsageError(f"{cause} Pass --eos-token-id.")
    pad = find("pad")
    ids = {"bos_token_id": find("bos"), "eos_token_id": eos, "pad_token_id": pad if pad is not None else _first(eos)}
    return {key: value for key, value in ids.items() if value is not None}


def _token_id(value: object) -> int:
    found = number(value)
    if found is None or found % 1:
        raise InputError(f"The export's configs have {value!r} as a token id. Make it a whole number.")
    return int(found)


def _first(ids: Any) -> Any:
    return ids[0] if isinstance(ids, list) else ids


def _patterns(interface: Interface) -> dict[str, str] | None:
    """The cache's own names with %d for the layer, if they can be written so."""
    found = {}
    for key, usual in _CACHE_NAMES.items():
        names = [interface.cache[usual % layer] for layer in range(interface.layers)]
        first = names[0] if names and "%" not in names[0] else ""
        guesses = [f"{first[: zero.start()]}%d{first[zero.end() :]}" for zero in re.finditer("0", first)]
        fitting = [guess for guess in guesses if names == [guess % layer for layer in range(len(names))]]
        if not fitting:
            return None
        found[key] = fitting[0]
    return found
