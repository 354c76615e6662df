"""The configs of a folder for transformers.js, and what a later run leaves of an earlier one."""

import json
import shutil

import onnx
import pytest
from support import contents, fixture, save_external

import gqa_fuser
from gqa_fuser import InputError, Options
from gqa_fuser.layouts import transformers_js
from gqa_fuser.layouts.default_dtypes import name_defaults

SECTION = "transformers.js_config"


@pytest.fixture
def export(tmp_path):
    return shutil.copytree(fixture("optimum-llama").parent, tmp_path / "in")


def add(source, out, precision=None):
    options = Options(layout="transformers.js", precision=precision, verify=False, calibrate=False)
    return gqa_fuser.fuse(source, out, options, force=True).report


def read(path):
    return json.loads(path.read_text())


def defaults(wasm, others=None):
    return {"wasm": wasm, "webgpu": others or wasm, "cpu": others or wasm}


@pytest.mark.parametrize(
    ("stated", "files", "expected"),
    [
        ({}, "model", defaults("fp32")),
        ({}, "model model_quantized model_q4", defaults("q8", "fp32")),
        ({}, "model model_q4", defaults("fp32")),
        ({}, "model_fp16 model_q4", defaults("q4")),
        ({}, "model_q4f16 model_O4", defaults("q4f16")),
        ({}, "decoder_model decoder_model_merged_q4 encoder_model encoder_model_q4", defaults("q4")),
        ({}, "a b_q4", defaults({"a": "fp32", "b": "q4"})),
        ({"dtype": "q4"}, "model model_quantized model_q4", defaults("q4")),
        ({"dtype": "q4"}, "model", defaults("fp32")),
        ({"dtype": "auto"}, "model", defaults("fp32")),
        ({"dtype": {"a": "q4"}}, "a_q4 b", defaults({"a": "q4", "b": "fp32"})),
        ({"dtype": 4, "device_config": []}, "model model_quantized", defaults("q8", "fp32")),
        ({"device_config": {"wasm": {"dtype": "q8"}}}, "model_q4", defaults("q4")),
        ({"device_config": {"webgpu": {"dtype": "fp16"}}}, "model model_fp16", defaults("fp32") | {"webgpu": "fp16"}),
    ],
)
def test_each_device_gets_a_default_that_is_there(stated, files, expected):
    section = json.loads(json.dumps(stated))
    assert name_defaults(section, [f"{stem}.onnx" for stem in files.split()]).defaults == expected
    for device, dtype in expected.items():
        assert (section | dict(section.get("device_config") or {}).get(device, {}))["dtype"] == dtype


def test_later_runs_add_to_the_folder(export, tmp_path):
    out = tmp_path / "out"
    assert add(export, out, "fp16").dtypes.defaults == defaults("fp16")
    first = contents(out)
    config = read(out / "config.json")
    config[SECTION]["free_dimension_overrides"] = {"batch_size": 1}
    (out / "config.json").write_text(json.dumps(config | {"own": 1}))
    assert add(export, out).dtypes.defaults == defaults("fp32")
    report = add(export, out, "int8")
    assert report.dtypes.defaults == defaults("q8", "fp32") and "dtypes: fp32, fp16, q8." in str(report)
    config = read(out / "config.json")
    assert config["own"] == 1 and config[SECTION]["free_dimension_overrides"] == {"batch_size": 1}
    assert config[SECTION]["kv_cache_dtype"]["fp16"] == "float16"
    assert contents(out)["onnx/model_fp16.onnx"] == first["onnx/model_fp16.onnx"]


def test_a_default_that_the_publisher_chose_stays(export, tmp_path):
    add(export, out := tmp_path / "out", "int4")
    add(export, out)
    config = read(out / "config.json")
    config[SECTION]["dtype"] = "q4"
    (out / "config.json").write_text(json.dumps(config))
    assert add(export, out, "int8").dtypes.defaults == defaults("q4")


@pytest.mark.parametrize("graphs", [["model"], ["model", "other"]], ids=["one graph", "a folder"])
def test_the_data_of_a_replaced_model_goes_with_it(graphs, export, tmp_path, monkeypatch):
    for graph in graphs:
        save_external(onnx.load(fixture("optimum-llama")), export / f"{graph}.onnx", f"{graph}.bin")
    with monkeypatch.context() as patch:
        patch.setattr(transformers_js, "CHUNK_BYTES", 30_000)
        add(export, out := tmp_path / "out")
        add(export, out, "int4")
    (out / "onnx/model.onnx_data.txt").write_text("the publisher's")
    before = contents(out)
    assert "onnx/model.onnx_data_2" in before
    add(export, out)
    after = contents(out)
    assert sorted(name for name in after if "model.onnx_data" in name) == [
        "onnx/model.onnx_data",
        "onnx/model.onnx_data.txt",
    ]
    in_4_bits = [name for name in before if "model_q4.onnx" in name]
    assert all(after[name] == before[name] for name in in_4_bits) and not list(tmp_path.rglob(".gqa-fuser*"))
    counts = read(out / "config.json")[SECTION]["use_external_data_format"]
    assert (counts["model.onnx"], counts["model_q4.onnx"]) == (1, len(in_4_bits) - 1)


def test_the_files_of_another_model_are_no_default(export, tmp_path):
    add(fixture("optimum-mistral"), out := tmp_path / "out")
    report = add(export, out, "int4")
    assert report.dtypes.defaults == defaults("q4") and "model.onnx, of another model" in report.warnings[-1]
    assert "sliding_window" not in read(out / "config.json")


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        (None, {"chat_template.jinja": "é {{ x }}"}, "é {{ x }}"),
        ("old", {"chat_template.jinja": "new"}, "new"),
        (None, {"chat_template.json": '{"chat_template": "images"}'}, "images"),
        ("text", {"chat_template.json": '{"chat_template": "images"}'}, "text"),
        (None, {}, None),
        (
            None,
            {"chat_template.jinja": "plain", "additional_chat_templates/tools.jinja": "tools"},
            [{"name": "default", "template": "plain"}, {"name": "tools", "template": "tools"}],
        ),
    ],
)
def test_the_tokenizer_gets_the_chat_template(own, files, expected, export, tmp_path):
    config = {"eos_token": "</s>"} | ({"chat_template": own} if own else {})
    for name, text in (files | {"tokenizer_config.json": json.dumps(config), "tokenizer.json": "{}"}).items():
        (export / name).parent.mkdir(exist_ok=True)
        (export / name).write_text(text, encoding="utf-8")
    assert not add(export, tmp_path / "out").warnings
    written = read(tmp_path / "out/tokenizer_config.json")
    assert (written["eos_token"], written.get("chat_template")) == ("</s>", expected)


def test_a_tokenizer_that_the_library_cannot_read_is_named(export, tmp_path):
    (export / "tokenizer_config.json").write_text("{}")
    assert "only from tokenizer.json" in add(export, tmp_path / "out").warnings[0]
    (export / "chat_template.jinja").write_bytes(b"\xff\xfe")
    with pytest.raises(InputError, match=r"chat_template\.jinja is not UTF-8"):
        add(export, tmp_path / "other")
