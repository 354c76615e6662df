"""gqa-fuser itself, with the lowest onnxruntime that pyproject.toml allows installed."""

import json
import os

import pytest
from packaging.requirements import Requirement
from support import command, fixture
from support.installs import PROJECT
from support.runtimes import cpu_package

(LOWEST,) = (
    bound.version
    for each in map(Requirement, PROJECT["dependencies"])
    if each.name == "onnxruntime"
    for bound in each.specifier
)


def with_the_lowest(*arguments):
    path = os.pathsep.join(filter(None, [str(cpu_package(LOWEST)), os.environ.get("PYTHONPATH")]))
    done = command(*arguments, "--json", env=os.environ | {"PYTHONPATH": path})
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-qwen3", "--precision int4"),
        ("optimum-qwen3", "--precision fp16"),
        ("optimum-gemma2", "--precision int8 --layout genai --eos-token-id 2"),
        ("optimum-llama", "--precision w8a8"),
        ("optimum-llama", "--target cuda --precision fp16 --graph-capture"),
        ("optimum-llama", "--layout transformers.js --precision int4"),
    ],
)
def test_a_model_is_converted_and_measured(name, options, tmp_path):
    code, report = with_the_lowest("fuse", fixture(name), "-o", tmp_path / "out", *options.split())
    assert code == 0, report
    assert report["max_error"] < 1e-4 and 0 < report["loss"]["divergence"] < 1


@pytest.mark.parametrize("name", ["optimum-gpt_oss", "dynamo-llama-opset23"])
def test_a_model_is_fused_verified_and_unfused(name, tmp_path):
    fused, unfused = tmp_path / "fused.onnx", tmp_path / "unfused.onnx"
    for arguments in (("fuse", fixture(name), "-o", fused), ("unfuse", fused, "-o", unfused)):
        code, report = with_the_lowest(*arguments)
        assert code == 0 and max(each["error"] or 0 for each in report["scenarios"]) < 1e-4, report
    assert with_the_lowest("verify", fixture(name), unfused)[0] == 0


def test_a_form_that_it_cannot_verify_asks_for_a_later_release(tmp_path):
    code, report = with_the_lowest("fuse", fixture("optimum-llama"), "-o", tmp_path / "out", "--kv-cache", "int8")
    assert code == 2 and "before onnxruntime 1.28" in report["error"]["message"]
