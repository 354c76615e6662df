"""Lay out a speech model's finished graphs under the names and the config that genai's model builder gives them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination
from gqa_fuser.files.json_file import entry, read_json
from gqa_fuser.files.serialize import starts_faster_mapped
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.genai import folder
from gqa_fuser.layouts.genai.caches import CACHE_NAMES, with_sizes
from gqa_fuser.layouts.genai.generation_settings import GENERATION_CONFIG, new_search, new_token_ids
from gqa_fuser.layouts.genai.interface import DrivenModel, FedNames
from gqa_fuser.layouts.genai.json_values import CONFIG, encoded
from gqa_fuser.layouts.genai.recurrent_states import read_hybrid
from gqa_fuser.layouts.genai.speech.audio import AUDIO_CONFIG, FRAMES, STATES, audio_config
from gqa_fuser.layouts.genai.speech.export import SpeechExport
from gqa_fuser.layouts.genai.speech.graphs import SpeechGraphs
from gqa_fuser.layouts.genai.speech.half_caches import giving, taking_halves
from gqa_fuser.layouts.io_names import read_interface, with_names
from gqa_fuser.layouts.job import LaidOut, LayoutJob

ENCODER, DECODER = "encoder.onnx", "decoder.onnx"

_TYPE = "whisper"
_FEATURES, _STATES = "audio_features", "hidden_states"
_FED = FedNames({"input_ids": "input_ids"}, "logits")
_OWN_CACHES = {
    "past_key_names": "past_key_self_%d",
    "past_value_names": "past_value_self_%d",
    "present_key_names": "present_key_self_%d",
    "present_value_names": "present_value_self_%d",
}
_TAKEN = {"cross_past_key_names": "past_key_cross_%d", "cross_past_value_names": "past_value_cross_%d"}
_GIVEN = {"cross_present_key_names": "present_key_cross_%d", "cross_present_value_names": "present_value_cross_%d"}
_IGNORED = ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids")
_SIZES = ("head_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")


class SpeechLayout:
    """The decoder is laid out first, since it decides the type of the cross caches."""

    def __init__(self, export: SpeechExport, graphs: SpeechGraphs, config: Config) -> None:
        self._graphs = graphs
        self._mel_bins = export.mel_bins
        self._audio = audio_config(config, export.mel_bins)
        encoder = export.encoder.facts
        width = encoder[encoder.signature.logits].dims[2]
        self._width = width if isinstance(width, int) else config.count("d_model")
        self._cross_type = 0

    def decoder(self, job: LayoutJob) -> LaidOut:
        folder.require_provider(job)
        warnings = list(_ignored_settings(job.config))
        interface = read_interface(job.facts, job.blocks, "onnxruntime-genai")
        driven = DrivenModel(job, FedNames(interface.inputs, interface.logits))
        folder.require_drivable(job, driven)
        settings = self._settings(job, driven, interface.layers, warnings)
        batches = folder.fit_to_form(job, driven, settings, {}, warnings.append)
        entries = settings["model"]
        entries["encoder"]["session_options"] = copy.deepcopy(entries["decoder"]["session_options"])
        laid_out = folder.with_files(
            job, folder.with_declared_sizes(job, driven, interface), settings, batches, warnings
        )

        taken = [name for _, name in self._graphs.cross]
        model, self._cross_type = taking_halves(laid_out.model, taken)
        names = {"logits": interface.logits, **interface.inputs, **_numbered(_TAKEN, taken)}
        for key, pattern in _OWN_CACHES.items():
            names |= {pattern % layer: interface.cache[CACHE_NAMES[key] % layer] for layer in range(interface.layers)}
        model = with_sizes(model, {(name, 2): STATES for name in taken})
        extras = {**laid_out.destination.extras, AUDIO_CONFIG: encoded(self._audio)}
        return replace(laid_out, model=_named(model, names), destination=replace(laid_out.destination, extras=extras))

    def _settings(self, job: LayoutJob, driven: DrivenModel, layers: int, warnings: list[str]) -> dict[str, Any]:
        decoder = folder.decoder_entries(job, _FED, layers, _OWN_CACHES, read_hybrid(job.facts, layers))
        decoder["inputs"] |= _TAKEN
        encoder = {
            "filename": ENCODER,
            "hidden_size": self._width or decoder["hidden_size"],
            "inputs": {_FEATURES: _FEATURES},
            "outputs": {"encoder_hidden_states": _STATES, **_GIVEN},
            **{key: decoder[key] for key in _SIZES},  # those of the cross caches
        }
        entries = {
            "context_length": folder.new_context(job, driven),
            "decoder": decoder,
            "encoder": encoder,
            **new_token_ids(job.config, job.options, driven.vocabulary, warnings.append),
            "type": _TYPE,
            "vocab_size": driven.vocabulary,
        }
        return {"model": entries, "search": new_search(job.config)}

    def encoder(self, job: LayoutJob) -> LaidOut:
        assert self._cross_type
        graphs = self._graphs
        given = [name for name, _ in graphs.cross]
        model = giving(job.model, given, self._cross_type)
        model = with_sizes(model, {(graphs.features, 1): self._mel_bins, (graphs.features, 2): FRAMES})
        model = _named(model, {_FEATURES: graphs.features, _STATES: graphs.states, **_numbered(_GIVEN, given)})
        data = f"{ENCODER}.data" if starts_faster_mapped(model) else None
        return LaidOut(model, Destination(job.output, ENCODER, data, is_folder=True))


def is_speech_folder(root: Path) -> bool:
    return entry(read_json(root / CONFIG), "model", "type") == _TYPE


def _ignored_settings(config: Config) -> Iterator[str]:
    generation = config.read(GENERATION_CONFIG) or {}
    if stated := [key for key in _IGNORED if generation.get(key) or config.entries.get(key)]:
        yield (
            f"onnxruntime-genai does not apply the export's {', '.join(stated)}. It may give any token, and the "
            "prompt has to name the language and the task."
        )


def _numbered(patterns: Mapping[str, str], caches: list[str]) -> dict[str, str]:
    """The builder's name for each of these caches, which are the keys and the values of each layer in turn."""
    names = [pattern % layer for layer in range(len(caches) // 2) for pattern in patterns.values()]
    return dict(zip(names, caches, strict=True))


def _named(model: Model, names: dict[str, str]) -> Model:
    return with_names(model, names, Index(model).names)
