"""--layout transformers.js writes a folder that transformers.js runs, in Node."""

import json
import shutil

import onnx
import pytest
from support import fixture, save_external
from support.consumers import plain_tokens, transformers_js

import gqa_fuser
from gqa_fuser import Options, UsageError

PROMPTS = [[5, 17, 33, 9, 80, 41], [23, 7]]
LAYOUT = Options(layout="transformers.js")


@pytest.mark.parametrize(
    ("name", "dtype", "file"),
    [
        ("optimum-llama", "fp32", "model.onnx"),
        ("optimum-mistral", "fp32", "model.onnx"),
        ("optimum-llama-q4", "q4", "model_q4.onnx"),
        ("optimum-llama-fp16", "fp16", "model_fp16.onnx"),
        ("dynamo-llama-anon", "fp32", "model.onnx"),
        ("hf-llama", "fp32", "model.onnx"),
        ("genai-llama", "fp32", "model.onnx"),
    ],
)
def test_a_left_padded_batch_continues_as_each_prompt_does_alone(name, dtype, file, tmp_path):
    report = gqa_fuser.fuse(fixture(name), out := tmp_path / "out", LAYOUT).report
    assert report.output == str(out / "onnx" / file) and not report.warnings
    assert transformers_js(out, PROMPTS, 6, dtype) == [plain_tokens(fixture(name), each, 6, 16) for each in PROMPTS]


def test_external_data_is_named_and_announced_for_each_precision(tmp_path):
    export = save_external(onnx.load(fixture("optimum-llama-q4")), tmp_path / "in/model.onnx", "weights.bin").parent
    shutil.copy(fixture("optimum-llama").with_name("config.json"), export)
    gqa_fuser.fuse(export, out := tmp_path / "out", LAYOUT)
    gqa_fuser.fuse(fixture("optimum-llama-q8"), out, LAYOUT, force=True)
    assert {path.name for path in (out / "onnx").iterdir()} == {
        "model_q4.onnx",
        "model_q4.onnx_data",
        "model_quantized.onnx",
    }
    section = json.loads((out / "config.json").read_text())["transformers.js_config"]
    assert section["use_external_data_format"] == {"model_q4.onnx": 1, "model_quantized.onnx": 0}
    assert transformers_js(out, PROMPTS[:1], 4, "q4") == [plain_tokens(fixture("optimum-llama-q4"), PROMPTS[0], 4)]


@pytest.mark.parametrize("graphs", [["model"], ["model", "model_q4"]], ids=["one graph", "two precisions"])
def test_data_in_several_chunks_is_counted_and_loads(graphs, monkeypatch, tmp_path):
    monkeypatch.setattr("gqa_fuser.layouts.transformers_js.CHUNK_BYTES", limit := 60_000)
    sources = {"model": ("optimum-llama", "fp32"), "model_q4": ("optimum-llama-q4", "q4")}
    for graph in graphs:
        save_external(onnx.load(fixture(sources[graph][0])), tmp_path / f"in/{graph}.onnx", f"{graph}.bin")
    shutil.copy(fixture("optimum-llama").with_name("config.json"), tmp_path / "in")
    report = gqa_fuser.fuse(tmp_path / "in", out := tmp_path / "out", LAYOUT).report
    assert report.ok and not report.warnings
    counts = json.loads((out / "config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    for graph in graphs:
        name, dtype = sources[graph]
        # In Node, onnxruntime opens the chunks itself. A browser gets only those that are counted.
        sizes = [path.stat().st_size for path in out.glob(f"onnx/{graph}.onnx_data*")]
        assert counts[f"{graph}.onnx"] == len(sizes) > 1 and max(sizes) <= limit
        assert transformers_js(out, PROMPTS[:1], 4, dtype) == [plain_tokens(fixture(name), PROMPTS[0], 4)]


def test_a_target_without_a_bias_takes_its_left_padding(tmp_path):
    export = fixture("optimum-llama")
    report = gqa_fuser.fuse(export, tmp_path, Options(layout="transformers.js", target="webgpu-jsep")).report
    assert not report.warnings and report.layers[0].form.padding == "compact"
    assert transformers_js(tmp_path, PROMPTS, 4) == [plain_tokens(export, prompt, 4) for prompt in PROMPTS]


def test_a_model_in_4_bits_is_written_under_that_name(tmp_path):
    options = Options(layout="transformers.js", precision="int4", verify=False)
    report = gqa_fuser.fuse(fixture("optimum-llama"), tmp_path, options).report
    assert report.output.endswith("onnx/model_q4.onnx")
    assert transformers_js(tmp_path, PROMPTS[:1], 4, "q4") == [plain_tokens(report.output, PROMPTS[0], 4)]


def test_right_padding_gets_a_warning_and_raises(tmp_path):
    options = Options(layout="transformers.js", padding="right")
    (warning,) = gqa_fuser.fuse(fixture("optimum-llama"), out := tmp_path / "out", options).report.warnings
    assert "pads a batch on the left" in warning
    with pytest.raises(AssertionError, match="right_padding"):
        transformers_js(out, PROMPTS, 4)


def test_it_needs_a_config(tmp_path):
    with pytest.raises(UsageError, match=r"needs the model's config\.json"):
        gqa_fuser.fuse(onnx.load(fixture("optimum-llama")), tmp_path / "out", LAYOUT)
