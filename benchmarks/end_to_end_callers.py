"""For end_to_end.py: the ways in which people call a model. Each loads a folder, and gives a function of a request."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from turns import session_options

_HEAD_SIZE = 64  # of SmolLM2. The builder leaves that axis open
_MEL_SHAPE = (1, 80, 3000)  # Whisper's 30 seconds, to which every clip is padded


@dataclass(frozen=True)
class Request:
    title: str
    lengths: tuple[int, ...]  # of each row's text. Empty for sound
    tokens: int = 0  # to generate, whatever they turn out to be

    def inputs(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        if not self.lengths:
            return {"input_features": random.standard_normal(_MEL_SHAPE, np.float32)}
        mask = (np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]).astype(np.int64)
        return {"input_ids": random.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


Call = Callable[[Request], object]


def genai(folder: Path, threads: int) -> Call:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    options = {"session.force_spinning_stop": "1", **({"intra_op_num_threads": threads} if threads else {})}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = og.Model(config)

    def call(request: Request) -> None:
        (prompt,) = request.inputs()["input_ids"].astype(np.int32)
        parameters = og.GeneratorParams(model)
        length = len(prompt) + request.tokens
        parameters.set_search_options(min_length=length, max_length=length, do_sample=False)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        for _ in range(request.tokens):
            generator.generate_next_token()

    return call


def optimum(folder: Path, threads: int) -> Call:
    import torch
    from optimum import onnxruntime as classes

    torch.set_num_threads(1)  # it only chooses the tokens, and its idle threads would spin
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    name = {"whisper": "ORTModelForSpeechSeq2Seq", "t5": "ORTModelForSeq2SeqLM"}.get(kind, "ORTModelForCausalLM")
    model = getattr(classes, name).from_pretrained(folder, session_options=session_options(threads))
    settings = {"language": "en"} if kind == "whisper" else {}

    def call(request: Request) -> None:
        inputs = {name: torch.from_numpy(array) for name, array in request.inputs().items()}
        lengths = {"min_new_tokens": request.tokens, "max_new_tokens": request.tokens}
        model.generate(**inputs, **lengths, **settings, do_sample=False, num_beams=1)

    return call


def sessions(folder: Path, threads: int) -> Call:
    """A greedy loop over InferenceSession.run, with a growing cache and the names that optimum gives."""
    stems = (
        ["model"] if (folder / "model.onnx").exists() else ["encoder_model", "decoder_model", "decoder_with_past_model"]
    )
    graphs = [_Graph(folder / f"{stem}.onnx", threads) for stem in stems]

    def decoder_only(request: Request) -> None:
        (graph,) = graphs
        values = request.inputs() | graph.empty_caches()
        values["token_type_ids"] = np.zeros_like(values["input_ids"])
        values["position_ids"] = np.arange(max(request.lengths))[None]
        values |= graph.run(values)
        for past in range(max(request.lengths), max(request.lengths) + request.tokens - 1):
            values |= {"attention_mask": np.ones((1, past + 1), np.int64), "position_ids": np.array([[past]])}
            values |= graph.run(values | _next_token(values))

    def encoder_decoder(request: Request) -> None:
        encoder, first, later = graphs
        values = request.inputs()
        values["encoder_attention_mask"] = values.get("attention_mask")
        values["encoder_hidden_states"] = encoder.run(values)["last_hidden_state"]
        values |= first.run(values | {"input_ids": np.zeros((1, 1), np.int64)})
        for past in range(1, request.tokens):
            values |= later.run(values | _next_token(values) | {"cache_position": np.array([past])})

    return decoder_only if len(graphs) == 1 else encoder_decoder


def _next_token(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"input_ids": values["logits"][:, -1:].argmax(axis=-1)}


class _Graph:
    def __init__(self, path: Path, threads: int) -> None:
        self._session = ort.InferenceSession(path, session_options(threads), providers=["CPUExecutionProvider"])
        self._shapes = {each.name: each.shape for each in self._session.get_inputs()}
        self._outputs = [each.name.replace("present", "past_key_values") for each in self._session.get_outputs()]

    def empty_caches(self) -> dict[str, np.ndarray]:
        caches = {name: shape for name, shape in self._shapes.items() if name.startswith("past")}
        return {name: np.zeros((1, shape[1], 0, _HEAD_SIZE), np.float32) for name, shape in caches.items()}

    def run(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs, with each present under the name of its past."""
        outputs = self._session.run(None, {name: values[name] for name in self._shapes})
        return dict(zip(self._outputs, outputs, strict=True))
