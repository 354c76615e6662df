"""Fused models in onnxruntime-web, in headless Chromium, on the JSEP and the native WebGPU kernels."""

import pytest
from support import fixture, require
from support.browser import Browser, chromium, web_package
from support.compare import SCENARIOS, outcome, outcomes

import gqa_fuser
from gqa_fuser import Options

pytestmark = pytest.mark.xdist_group("browser")
LLAMA = fixture("optimum-llama")


def started(kernel, version):
    require(chromium() and web_package(version), f"Chromium, and onnxruntime-web {version} in GQA_FUSER_ORT_WEB")
    return Browser(kernel, version)


def fused(model, folder, **options):
    assert gqa_fuser.fuse(model, folder / "fused.onnx", Options(**options), force=True).report.ok
    return folder / "fused.onnx"


def ran_attention(session):
    return any("Attention" in program for program in session.dispatched)


def test_a_builder_model_fails_on_1_21_until_it_is_retargeted(tmp_path):
    original = fixture("genai08-llama")
    with started("jsep", "1.21.1") as browser:
        assert "do_rotary attribute is not supported" in outcome(original, browser.open(original), SCENARIOS["single"])
        session = browser.open(fused(original, tmp_path, target="webgpu-jsep", ort_version="1.21", padding="right"))
        # A session goes on working after a guard has raised.
        assert list(outcomes(original, session, ["left-padded", "single"]).values()) == ["right_padding", "ok"]
        assert ran_attention(session)


def test_jsep(tmp_path):
    with started("jsep", "1.31.1") as browser:
        session = browser.open(fused(LLAMA, tmp_path, target="webgpu-jsep", max_positions=24))
        found = outcomes(LLAMA, session)
        assert found == dict.fromkeys(found, "ok")
        assert ran_attention(session)
        session = browser.open(fused(LLAMA, tmp_path, target="portable", max_positions=13))
        assert list(outcomes(LLAMA, session, ["batch", "single"]).values()) == ["ok", "max_positions"]


def test_native(tmp_path):
    with started("native", "1.31.1") as browser:
        session = browser.open(fused(LLAMA, tmp_path, target="webgpu", max_positions=14))
        assert list(outcomes(LLAMA, session, ["chunked", "left-padded"]).values()) == ["max_positions", "ok"]
        assert ran_attention(session)
        session = browser.open(fused(LLAMA, tmp_path, target="webgpu", padding="right", ort_version="1.31"))
        assert list(outcomes(LLAMA, session, ["left-padded", "right-padded"]).values()) == ["right_padding", "ok"]
        assert ran_attention(session)
