"""What a person gives by mistake gets an error that says what to give."""

import numpy as np
import onnx
import pytest
from support import command, fixture

import gqa_fuser
from gqa_fuser import InputError, Options, UsageError

LLAMA = fixture("optimum-llama")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gqa_fuser.fuse(None), "model must be a path or an onnx.ModelProto"),
        (lambda: gqa_fuser.fuse(LLAMA.read_bytes()), "not an object of type bytes"),
        (lambda: gqa_fuser.fuse(onnx.load(LLAMA).graph), "not an object of type GraphProto"),
        (lambda: gqa_fuser.fuse(LLAMA, Options()), "output must be a path or None"),
        (lambda: gqa_fuser.fuse(LLAMA, None, {"target": "cpu"}), "options must be a gqa_fuser.Options"),
        (lambda: gqa_fuser.fuse(LLAMA, force="no"), "force must be True or False"),
        (lambda: gqa_fuser.fuse(LLAMA, progress=True), "progress must be a function"),
        (lambda: gqa_fuser.inspect(LLAMA, Options(ort_version=1.30)), "ort_version must be a string"),
        (lambda: gqa_fuser.inspect(LLAMA, Options(max_positions="4096")), "max_positions must be a whole number"),
        (lambda: gqa_fuser.inspect(LLAMA, Options(guard="false")), "guard must be True or False"),
        (lambda: gqa_fuser.inspect(LLAMA, Options(eos_token_id=2)), "eos_token_id must be a list"),
        (lambda: gqa_fuser.inspect(LLAMA, Options(only="*.onnx")), "only must be a list"),
        (lambda: gqa_fuser.inspect(onnx.load(LLAMA), Options(only=("*",))), "the model is not a path"),
        (lambda: gqa_fuser.verify(LLAMA, 3), "fused must be a path"),
        (lambda: gqa_fuser.verify(LLAMA, LLAMA, provider=["cpu"]), "provider must be a string"),
        (lambda: gqa_fuser.dims(LLAMA, rename=["a=b"]), "rename must be a dict of strings"),
        (lambda: gqa_fuser.unfuse(LLAMA, opset=True), "opset must be a whole number"),
        (lambda: gqa_fuser.verify(LLAMA, LLAMA, lossy=True, max_divergence="1"), "max_divergence must be a number"),
        (lambda: gqa_fuser.bench([LLAMA], batch=[4, 2.5]), "Each of batch must be a whole number"),
        (lambda: gqa_fuser.bench(str(LLAMA)), "models must be a list"),
        (lambda: gqa_fuser.bench([LLAMA], contexts=128), "contexts must be a list"),
    ],
)
def test_a_wrong_type_is_a_usage_error(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_values_as_they_come_from_json_or_numpy_are_taken():
    options = Options(max_positions=np.int64(64), eos_token_id=[2], guard=1, only=None, padding="right")
    assert gqa_fuser.fuse(str(LLAMA), None, options).report.to_dict()["max_positions"] == 64
    assert gqa_fuser.inspect(LLAMA, Options(max_positions=64.0, only=np.array(["*"]))).max_positions == 64
    assert gqa_fuser.bench({"a": LLAMA}.values(), contexts={4}, prompts=np.array([4]), rounds=1).timings


def test_none_stands_for_the_default_of_an_option():
    report = gqa_fuser.inspect(LLAMA, Options(padding="right", guard=None))
    assert all(layer.form.guard for layer in report.layers) and report.layers


def test_a_path_that_is_too_long():
    with pytest.raises(InputError, match="File name too long"):
        gqa_fuser.inspect("x" * 5000)


@pytest.mark.parametrize("given", ["openai/whisper-tiny", "https://huggingface.co/openai/whisper-tiny"])
def test_a_hub_id_gets_the_export_command(given, tmp_path):
    done = command("fuse", given, "-o", "out", cwd=tmp_path)
    assert done.returncode == 1 and "optimum-cli export onnx --model openai/whisper-tiny export/" in done.stderr


@pytest.mark.parametrize("given", ["exports/missing", "other/model.onnx"])
def test_a_missing_path_is_not_taken_for_a_hub_id(given, tmp_path, monkeypatch):
    (tmp_path / "exports").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"does not exist\. Give an \.onnx file"):
        gqa_fuser.inspect(given)
