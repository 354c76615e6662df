"""`--kv-cache`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto
from support import attributes, fixture, gqa_nodes
from support.consumers import genai_tokens
from support.genai import NO_END, PROMPTS, packaged
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError, VerificationError
from gqa_fuser.quantization import kv_cache
from gqa_fuser.quantization.kv_cache import key_scales

LLAMA = fixture("optimum-llama")
INT8 = Options(kv_cache="int8")


def stored(model):
    past = next(value for value in model.graph.input if value.name.startswith("past")).type.tensor_type
    return past.elem_type, past.shape.dim[3].dim_value


@pytest.mark.parametrize(("width", "kind", "share", "most"), [("int8", (3, 16), 4, 1e-2), ("int4", (2, 8), 8, 1.0)])
def test_genai_runs_it_in_a_part_of_the_memory(width, kind, share, most, tmp_path):
    full, _ = packaged(LLAMA, tmp_path / "full", eos_token_id=NO_END)
    options = Options(layout="genai", kv_cache=width, eos_token_id=NO_END)
    result = gqa_fuser.fuse(LLAMA, tmp_path / "small", options)
    assert stored(result.model) == kind and result.report.cache_bytes * share == full.cache_bytes
    assert result.report.loss.divergence < most and result.report.oldest_onnxruntime == "1.28"
    assert "saves memory and costs time" in result.report.passes[-1].summary[0]
    small, whole = (genai_tokens(tmp_path / name, PROMPTS[:1], 4)[0] for name in ("small", "full"))
    assert small == whole if width == "int8" else len(small) == 4


@pytest.mark.parametrize(
    ("name", "options"), [("dynamo-gemma2", {"window_cache": True}), ("optimum-gpt_oss", {"precision": "fp16"})]
)
def test_beside_windows_softcap_sinks_and_half_precision(name, options):
    assert gqa_fuser.fuse(fixture(name), options=replace(INT8, **options)).report.loss.divergence < 0.03


@pytest.mark.parametrize(("rotary", "partner"), [("half", 4), ("interleaved", 1)])
def test_a_key_has_room_for_any_later_position(rotary, partner):
    block = SimpleNamespace(rotary=SimpleNamespace(dims=8, interleaved=rotary == "interleaved"))
    keys = np.zeros((1, 1, 1, 16), np.float32)
    keys[..., 0] = 100
    assert np.flatnonzero(key_scales(keys, 8, block)[0] > 0.5).tolist() == [0, partner]


@pytest.mark.parametrize("width", ["int8", "int4"])
def test_it_is_read_back(width):
    first = gqa_fuser.fuse(LLAMA, options=Options(kv_cache=width))
    again = gqa_fuser.fuse(first.model, options=Options(padding="right"))
    assert stored(again.model) == stored(first.model) and again.report.layers[0].form.do_rotary
    assert gqa_fuser.verify(first.model, again.model, lossy=True).loss.divergence < 1e-3
    assert "quantized_cache" in {
        each.feature for each in gqa_fuser.inspect(first.model, Options(target="webgpu")).hazards
    }
    back = gqa_fuser.fuse(first.model, options=Options(kv_cache="float", target="webgpu")).model
    assert stored(back) == (TensorProto.FLOAT, 16) and "k_quant_type" not in attributes(gqa_nodes(back)[0])
    assert gqa_fuser.verify(LLAMA, back).ok


def test_the_check_fails_if_the_kernel_rounds_otherwise(monkeypatch):
    monkeypatch.setattr(kv_cache, "whole_numbers", lambda values, scales, bits: np.floor(values / scales[:, None]))
    with pytest.raises(VerificationError, match="dequantized"):
        gqa_fuser.fuse(LLAMA, options=INT8)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (build, {"target": "webgpu"}, "webgpu rejects a quantized cache"),
        (build, {"calibrate": False}, "needs calibration"),
        (lambda: build(Variant(layers=2, twist="shared_kv")), {}, "other nodes read the cache"),
        (lambda: build(Variant(layers=2, twist="tiled_heads")), {}, "not the operator's"),
        (lambda: fixture("recent/dynamo-mistral-trimmed"), {}, "not just an input and an output"),
    ],
)
def test_usage_errors(model, options, message):
    with pytest.raises(UsageError, match=message):
        gqa_fuser.fuse(model(), options=replace(INT8, verify=False, **options))
