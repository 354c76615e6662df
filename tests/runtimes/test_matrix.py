"""Families of models and options, each on the real runtimes that its report names."""

import functools
from pathlib import Path

import numpy as np
import pytest
from support import cuda, require, require_modules
from support.decoder import open_session, webgpu_device
from support.genai import NO_END
from support.round_trips import export
from support.runtimes import cpu_runtime, installed_releases, last_logits

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.files.read import load
from gqa_fuser.runtime.releases import parse_version
from gqa_fuser.runtime.session import INSTALLED

WORDS = {
    **{precision: {"precision": precision} for precision in ("fp16", "bf16", "int8", "int4", "w8a8")},
    **{padding: {"padding": padding} for padding in ("right", "compact")},
    "kv8": {"kv_cache": "int8"},
    "kv4": {"kv_cache": "int4"},
    "blocks256": {"block_size": 256},
    "genai": {"layout": "genai", "eos_token_id": NO_END},
    "web": {"layout": "transformers.js"},
    "capture": {"graph_capture": True},
    "shared": {"shared_buffer": True},
    "window": {"window_cache": True, "shared_buffer": True},
    "last": {"last_token_logits": True},
    "skip": {"skip_padding": True},
    "no-lean": {"lean": False},
    "no-rotary": {"do_rotary": False},
    "pad-values": {"pad_values": True},
    "newest": {"ort_version": "1.32"},
}
# A line has a fixture, and then the options of each of its cases.
ON_THE_CPU = """
optimum-llama: , fp16, int8, int4, w8a8, kv8, kv4, fp16 kv8, int4 genai, right, compact last, skip, web, web int4
optimum-llama-fp16: , int8, int4, kv8, genai
optimum-llama-slim-q4-fp16cast: , right
optimum-llama-q8:
optimum-qwen3: , fp16, int4, int8 kv8 genai, newest, web int8, web fp16
optimum-mistral: , right, window, int4 genai, fp16 no-lean
optimum-gemma2: , fp16, int8 genai
optimum-gpt_oss: , fp16, int4, kv8
optimum-gptj: fp16, genai
optimum-phi: int4, shared
optimum-bloom: , fp16
optimum-phi3-longrope: , fp16 genai
optimum-deepseek_v3: pad-values, pad-values fp16
optimum1x-gpt_bigcode: , int8
optimum116-llama-merged: , fp16
dynamo-llama-opset23: , fp16, int4 genai
genai-llama-int4: , kv8
dynamo-deepseek_v3: , fp16, int4
dynamo-gemma3-trimmed: , fp16
dynamo-gemma4: , fp16, int4
dynamo-lfm2: , fp16, int8
dynamo-llama-static: , fp16
dynamo-llama-tensorscatter:
dynamo-mimo_v2_flash: , fp16
hf-granitemoehybrid: fp16, int4
hf-jamba: , fp16
"""
ON_CUDA = """
optimum-llama: fp16, bf16, int8, int4, int4 blocks256, fp16 kv8, fp16 genai, int4 genai, fp16 capture, fp16 right last
optimum-llama: fp16 no-rotary, fp16 no-rotary capture, bf16 genai capture, int4 genai capture, fp16 newest, fp16 skip
optimum-llama-fp16: , genai, shared
optimum-qwen3: fp16, bf16, int4 genai, fp16 newest, fp16 capture, int8 kv8 genai
optimum-mistral: fp16, fp16 capture, fp16 window genai
optimum-gemma2: fp16, bf16, int4 genai capture
dynamo-gemma2: fp16
optimum-gpt_oss: fp16, bf16, int4
optimum-gptj: fp16, bf16 genai
optimum-glm: fp16, int4 capture
optimum-phi: bf16, fp16 genai
optimum-phi3-longrope: fp16, fp16 genai
dynamo-llama-opset23: fp16, fp16 capture, bf16 genai
genai-llama: fp16, int4 capture
torchscript-llama-bf16:
dynamo-gemma4: fp16, bf16
dynamo-lfm2: fp16, bf16
"""
ON_WEBGPU = """
optimum-llama: fp16, int8, int4, fp16 genai, web int4, web int8
optimum-qwen3: int4 blocks256, fp16 newest
optimum-gpt_oss: fp16
dynamo-llama-opset23: int4
dynamo-lfm2: fp16
"""
CAPTURED_ON_WEBGPU = """
optimum-llama: fp16 capture, int4 genai capture
optimum-qwen3: capture
optimum-gptj: capture
dynamo-llama-opset23: fp16 capture
"""
CAPACITY, WINDOW = 32, 8  # of a shared buffer; of the fixtures that have one
EXACT, ROUNDED = 5e-4, 3e-2  # as a share of the largest logit
# Of a lossy model's logits with the export's. The fixtures' random weights lose far more than trained ones do, so this
# only tells sense from nonsense. The same file in two runtimes is held to the tolerances above.
LEAST_CORRELATION = 0.5


def cases(table):
    lines = (line.split(":") for line in table.strip().splitlines())
    found = [(name, each.split()) for name, variants in lines for each in variants.split(",")]
    return pytest.mark.parametrize(("name", "words"), found, ids=["+".join([name, *words]) for name, words in found])


def fused(name, words, target, folder):
    options = {key: value for word in words for key, value in WORDS[word].items()}
    output = folder / ("folder" if "layout" in options else "model.onnx")
    report = gqa_fuser.fuse(export(name), output, Options(target=target, verify=False, **options)).report
    assert report.ok
    return report


def manner(report):
    """How the model's caller runs it."""
    form = next(layer.form for layer in report.layers if layer.form)
    capacity = WINDOW if form.window_cache and report.target == "cuda" else CAPACITY
    shares_buffers = report.shared_buffer and report.caller in ("genai", "shared-buffer")
    return {"capacity": capacity * shares_buffers, "fixed_mask": form.graph_capture}


@functools.cache
def exported(name):
    return last_logits(name, open_session(export(name)))


def distance(found, expected):
    """That of the median step, since in a model with experts a near tie may choose another one."""
    return np.median(np.abs(found - expected).max(axis=-1)) / np.abs(expected).max()


def is_exact(name, words):
    changes_values = any({"precision", "kv_cache"} & WORDS[word].keys() for word in words)
    return not changes_values and not any(part in name for part in ("fp16", "int4", "q8"))


@cases(ON_THE_CPU)
def test_the_oldest_cpu_release_that_is_named_agrees_with_the_newest(name, words, tmp_path):
    installed_releases("GQA_FUSER_OLD_ORT")
    report = fused(name, words, "cpu", tmp_path)
    is_installed = parse_version(report.oldest_onnxruntime) == INSTALLED
    oldest, newest = cpu_runtime(None if is_installed else report.oldest_onnxruntime), cpu_runtime()
    old, new = (last_logits(name, each.open(report.output), 2, **manner(report)) for each in (oldest, newest))
    rounds_activations = {"int4", "int8", "w8a8", "kv8", "kv4"} & {*words, *name.split("-")} or "q8" in name
    assert distance(old, new) < (EXACT if is_exact(name, words) else 3 * ROUNDED if rounds_activations else ROUNDED)
    assert np.corrcoef(new[:, :1].ravel(), exported(name).ravel())[0, 1] > LEAST_CORRELATION
    assert distance(new[:, :1], exported(name)) < EXACT or not is_exact(name, words)


@cases(ON_CUDA)
def test_cuda_loads_and_launches_it_without_cudnn(name, words, tmp_path):
    releases = installed_releases("GQA_FUSER_DRY_CUDA")
    report = fused(name, words, "cuda", tmp_path)
    named = [each for each in releases if parse_version(each) >= parse_version(report.oldest_onnxruntime)]
    if any("cuDNN" in warning for warning in report.warnings):  # the export's own Conv, for example
        assert not {"ReduceMax", "ReduceMin"} & set(" ".join(report.warnings).replace(",", " ").split())
        cuda.open_session(report.output)
        return
    for release in dict.fromkeys([named[0], max(named[0], cuda.FIRST_WITHOUT_CUDNN), named[-1]]):
        session = cuda.open_session(report.output, release, capture="capture" in words)
        if parse_version(release) < (1, 24) and load(Path(report.output)).opset > 20:
            continue  # its shapes pass between the CPU and the device, where the stand-in makes zeros of them
        logits = last_logits(name, session, **manner(report))
        counts = session.runtime.call("counts")
        assert logits.shape[:2] == (3, 1)
        assert counts["replays"] == 1 if "capture" in words else counts["launches"] > 0


@pytest.fixture
def _adapter():
    require_modules("onnxruntime_ep_webgpu")
    try:
        webgpu_device()
    except StopIteration:
        require(False, "a WebGPU adapter")


@pytest.mark.xdist_group("webgpu")
@pytest.mark.usefixtures("_adapter")
@cases(ON_WEBGPU)
def test_webgpu_agrees_with_the_cpu(name, words, tmp_path):
    report = fused(name, words, "webgpu", tmp_path)
    found = last_logits(name, open_session(report.output, webgpu=True))
    if "newest" in words:  # the CPU's kernel has no Q/K norm
        assert distance(found, exported(name)) < ROUNDED
    else:
        assert distance(found, last_logits(name, open_session(report.output))) < 3 * ROUNDED


@pytest.mark.xdist_group("webgpu")
@pytest.mark.usefixtures("_adapter")
@cases(CAPTURED_ON_WEBGPU)
def test_webgpu_takes_the_whole_graph_for_capture(name, words, tmp_path):
    report = fused(name, words, "webgpu", tmp_path)
    session = open_session(report.output, webgpu={"enableGraphCapture": "1"})
    assert session.get_providers()[0] == "WebGpuExecutionProvider"
