"""--layout genai writes a folder that onnxruntime-genai runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import fixture, require_modules
from support.consumers import genai_tokens, plain_tokens
from support.decoder import Decoder, Step, open_session
from support.genai import NO_END, PROMPTS, copy_of, edited, generator, packaged, warned
from support.synthetic import Variant, build, save

import gqa_fuser
from gqa_fuser import UsageError


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-llama", {}),
        ("optimum-llama", {"padding": "any"}),
        ("optimum-llama", {"last_token_logits": True}),
        ("optimum-llama", {"target": "portable"}),
        ("optimum-qwen3", {}),
        ("optimum-gptj", {}),
        ("optimum-llama-q4", {}),
        ("dynamo-llama-anon", {}),
        ("hf-llama", {}),
        ("torchscript-llama-int32", {}),
        ("torchscript-llama-functions", {}),
    ],
)
def test_genai_generates_the_exports_tokens(name, options, tmp_path):
    _, config = packaged(fixture(name), tmp_path, eos_token_id=NO_END, verify=True, **options)
    assert config["search"]["past_present_share_buffer"] == ("target" not in options)
    expected = [plain_tokens(fixture(name), prompt, 10) for prompt in PROMPTS]
    assert genai_tokens(tmp_path, PROMPTS[:1], 10) == expected[:1]
    assert genai_tokens(tmp_path, PROMPTS, 10) == expected


@pytest.mark.parametrize("name", ["dynamo-gemma2", "optimum-gpt_oss", "optimum-bloom", "dynamo-llama-nomask"])
def test_windows_sinks_biases_and_no_mask(name, tmp_path):
    packaged(fixture(name), tmp_path, eos_token_id=NO_END, verify=True)
    assert genai_tokens(tmp_path, PROMPTS[:1], 12) == [plain_tokens(fixture(name), PROMPTS[0], 12)]


def test_the_model_builder_refuses_gptj_which_runs_above(transformers_5, tmp_path):
    require_modules("onnxruntime_genai", "torch")
    words = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", fixture("optimum-gptj").parent]
    words += ["-o", tmp_path, "-c", tmp_path, "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
    done = subprocess.run(words, capture_output=True, text=True, env=transformers_5)
    assert "not currently supported" in done.stderr


def test_a_partly_fused_model_gets_a_growing_cache(tmp_path):
    original = save(build(Variant(layers=2, twist="tiled_heads")), tmp_path)
    report, config = packaged(original, tmp_path / "out", eos_token_id=NO_END, verify=True)
    assert report.fused == 1 and not config["search"]["past_present_share_buffer"]
    assert genai_tokens(tmp_path / "out", PROMPTS[:1], 6) == [plain_tokens(original, PROMPTS[0], 6)]


def test_sizes_come_from_the_graph_and_tokens_from_the_configs(tmp_path):
    export = shutil.copytree(fixture("optimum-qwen3").parent, tmp_path / "export")
    (export / "generation_config.json").write_text('{"eos_token_id": ["7", 9.0], "temperature": 0.6}')
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md"):
        (export / name).write_text("{}")
    report, config = packaged(export, tmp_path / "out")
    model, decoder = config["model"], config["model"]["decoder"]
    sizes = ("head_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
    assert [decoder[key] for key in sizes] == [32, 80, 4, 2, 2]
    assert (model["vocab_size"], model["context_length"], model["type"]) == (128, 256, "decoder")
    assert (model["bos_token_id"], model["eos_token_id"], model["pad_token_id"]) == (1, [7, 9], 0)
    assert {type(each) for each in model["eos_token_id"]} == {int}
    assert config["search"]["temperature"] == 0.6 and report.cache_bytes == 2 * 2 * 2 * 256 * 32 * 4
    assert {(layer.form.packed_qkv, layer.form.do_rotary) for layer in report.layers} == {(True, True)}
    copied = {path.name for path in export.iterdir()} - {"README.md"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == copied | {"genai_config.json"}


@pytest.mark.parametrize(
    ("target", "provider"), [("cuda", "cuda"), ("dml", "dml"), ("webgpu", "webgpu"), ("trt-rtx", "NvTensorRtRtx")]
)
def test_the_provider_follows_the_target(target, provider, tmp_path):
    require_modules("onnxruntime_genai")
    import onnxruntime_genai as og

    _, config = packaged(fixture("optimum-llama-fp16"), tmp_path, target=target)
    assert [list(entry) for entry in config["model"]["decoder"]["session_options"]["provider_options"]] == [[provider]]
    og.Config(str(tmp_path))  # raises on an unknown key


def test_an_unreadable_config_is_named_as_the_cause(tmp_path):
    export = shutil.copytree(fixture("optimum-llama").parent, tmp_path / "export")
    (export / "config.json").write_text('{"eos_token_id": 2,}')
    with pytest.raises(gqa_fuser.InputError, match=r"config\.json is not readable JSON.*--max-positions"):
        packaged(export, tmp_path / "out")
    with pytest.raises(UsageError, match=r"config\.json is not readable JSON.*Pass --eos-token-id"):
        packaged(export, tmp_path / "out", max_positions=64)


def test_a_builders_config_is_kept(tmp_path):
    before = json.loads(fixture("genai-llama").with_name("genai_config.json").read_text())
    gqa_fuser.fuse(fixture("genai-llama").parent, tmp_path / "any")
    assert json.loads((tmp_path / "any/genai_config.json").read_text()) == before
    assert genai_tokens(tmp_path / "any", PROMPTS, 8) == genai_tokens(fixture("genai-llama").parent, PROMPTS, 8)
    _, after = packaged(fixture("genai-llama").parent, tmp_path / "short", max_positions=100)
    before["model"]["context_length"] = before["search"]["max_length"] = 100
    assert after == before


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (onnx.load(fixture("optimum-llama")), {}, "Pass --eos-token-id"),
        (fixture("dynamo-llama-embeds"), {}, "cannot feed the input 'inputs_embeds'"),
        (fixture("optimum-llama-nopast"), {}, "needs logits and a cache"),
        (fixture("torchscript-gpt2-ortattention"), {}, "needs a key and a value cache"),
        (fixture("optimum-llama"), {"target": "webgpu-jsep"}, "Use --target webgpu"),
    ],
    ids=["no tokens", "embeddings", "no cache", "combined cache", "jsep"],
)
def test_what_genai_cannot_run(model, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        packaged(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def longrope(folder, switch):
    """The export, with its angles changing after so many tokens. Its config.json still says 32."""
    copy_of("dynamo-phi3-longrope", folder)
    model = onnx.load(folder / "model.onnx")
    (limit,) = [node.input[1] for node in model.graph.node if node.op_type == "Greater"]
    weight = next(each for each in model.graph.initializer if each.name == limit)
    weight.CopyFrom(onnx.numpy_helper.from_array(np.array(switch), limit))
    onnx.save(model, folder / "model.onnx")
    return folder


def logits_past_the_switch(folder, prompt):
    """The first logits for which the cache holds keys from before the switch, and the tokens that lead to them."""
    made = generator(folder, prompt, max_length=len(prompt) + 8)
    for _ in range(3):
        made.generate_next_token()
    return made.get_logits()[0, -1], made.get_sequence(0)


def test_longrope_gets_the_type_that_recomputes_its_keys(tmp_path):
    export = longrope(tmp_path / "export", 4096)
    report, config = packaged(export, tmp_path / "out", eos_token_id=NO_END, max_positions=4200)
    assert config["model"]["type"] == "phi3" and not warned(report, "LongRoPE")

    prompt = np.random.default_rng(0).integers(3, 120, 4095)
    logits, tokens = logits_past_the_switch(tmp_path / "out", prompt)
    decoder = Decoder(open_session(tmp_path / "out/model.onnx"))
    decoder.reset(1)
    at_once = decoder.run(Step(tokens[None], np.ones((1, len(tokens))), np.arange(len(tokens))[None]))[0, -1]
    np.testing.assert_allclose(logits, at_once, atol=1e-3)

    with pytest.raises(RuntimeError, match=r"\[stale_keys\]"):
        logits_past_the_switch(edited(tmp_path / "out", {"model.type": "decoder"}), prompt)


@pytest.mark.parametrize(
    ("switch", "context", "expected"), [(8192, 9000, "phi3small"), (4096, 4096, "decoder"), (32, 256, "decoder")]
)
def test_longrope_at_other_lengths(switch, context, expected, tmp_path):
    _, config = packaged(longrope(tmp_path / "export", switch), tmp_path / "out", max_positions=context)
    assert config["model"]["type"] == expected
