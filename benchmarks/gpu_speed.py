"""For gpu.py: a fused export beside the model builder's folder in onnxruntime-genai, with and without graph capture."""

from __future__ import annotations

import importlib
import importlib.util
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import CHECKPOINT, STORE, environment, exported, print_table, quietly

import gqa_fuser
from gqa_fuser import Options, UsageError

ROUNDS = 5
# By the target: the builder's name for it, its option for graph capture, and the plugin that genai has to be given.
BUILDERS = {
    "cuda": ("cuda", "enable_cuda_graph", None),
    "dml": ("dml", "enable_dml_graph", None),
    "trt-rtx": ("NvTensorRtRtx", "enable_cuda_graph", "onnxruntime_ep_nv_tensorrt_rtx"),
    "webgpu": ("webgpu", "enable_webgpu_graph", "onnxruntime_ep_webgpu"),
}


def built(target: str, captures: bool) -> Path:
    """SmolLM2 in float16, with logits for the last token only."""
    folder = STORE / f"builder-{target}{'-captured' * captures}"
    if not (folder / "model.onnx").exists():
        provider, switch, _ = BUILDERS[target]
        words = ["-m", CHECKPOINT, "-p", "fp16", "-e", provider, "-o", folder, "-c", STORE / "builder-cache"]
        extras = ["hf_token=false", "prune_lm_head=true", f"{switch}={str(captures).lower()}"]
        quietly(environment("current"), "-m", "onnxruntime_genai.models.builder", *words, "--extra_options", *extras)
    return folder


def one_generation(genai: object, model: object, prompt: np.ndarray, tokens: int) -> tuple[float, float]:
    """The milliseconds until the first token, and for each later one."""
    parameters = genai.GeneratorParams(model)
    length = len(prompt) + tokens + 1
    parameters.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = genai.Generator(model, parameters)
    start = time.perf_counter()
    generator.append_tokens(prompt)
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(tokens):
        generator.generate_next_token()
    return 1000 * (first - start), 1000 * (time.perf_counter() - first) / tokens


def race(
    target: str | None, folders: dict[str, Path], prompt: int, tokens: int, rounds: int = ROUNDS
) -> dict[str, list[float]]:
    """They take turns. The first round compiles shaders and captures, and does not count."""
    genai = importlib.import_module("onnxruntime_genai")
    plugin = BUILDERS[target][2] if target else None
    if plugin and importlib.util.find_spec(plugin):
        module = importlib.import_module(plugin)
        genai.register_execution_provider_library(f"genai-{target}", module.get_library_path())
    models = {name: genai.Model(str(folder)) for name, folder in folders.items()}
    pad = json.loads((next(iter(folders.values())) / "genai_config.json").read_text())["model"]["pad_token_id"]
    ids = np.random.default_rng(0).choice([token for token in range(3, 99) if token != pad], prompt).astype(np.int32)
    runs = [
        {name: one_generation(genai, model, ids, tokens) for name, model in models.items()} for _ in range(1 + rounds)
    ]
    return {name: [statistics.median(each[name][part] for each in runs[1:]) for part in (0, 1)] for name in models}


def print_speeds(target: str, export: Path | None, builders: list[Path] | None, prompt: int, tokens: int) -> None:
    export = export or exported("smollm2-fp16").parent
    folders = {folder.name: folder for folder in builders or (built(target, False), built(target, True))}
    with tempfile.TemporaryDirectory() as scratch:
        for name, captures in (("fused", False), ("fused, captured", True)):
            options = Options(target=target, layout="genai", last_token_logits=True, graph_capture=captures)
            try:
                gqa_fuser.fuse(export, Path(scratch, name), options)
            except UsageError as error:
                print(f"{name}: {error}")
                continue
            folders[name] = Path(scratch, name)
        times = race(target, folders, prompt, tokens)
    best = [min(own[part] for name, own in times.items() if not name.startswith("fused")) for part in (0, 1)]
    rows = [
        [name, *(f"{ms:.2f} ms, {best[part] / ms:.2f}x" for part, ms in enumerate(own))] for name, own in times.items()
    ]
    print_table([f"{target}, over the builder's best", f"Prompt of {prompt:,}", "Each later token"], rows)
