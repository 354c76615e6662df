"""The range of releases in a report, against older CPU releases of onnxruntime."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import ROOT, attributes, fixture, gqa_nodes, op_counts, require, run
from support.callers import Loop
from support.edits import with_large_activations

import gqa_fuser
from gqa_fuser import Options

# The original runs in the old release too, which it can: it has only standard operators.
COMPARE = """
import json, sys, onnxruntime
from support.compare import outcomes
from support.decoder import open_session
try:
    names = ["single", "right-padded-prompt"]
    found = set(outcomes(sys.argv[1], open_session(sys.argv[2]), names, tolerance=float(sys.argv[3])).values())
except Exception:
    found = {"does not load"}
print(json.dumps([onnxruntime.__version__, *found]))
"""
RIGHT = {"padding": "right"}


def compared_in(release, original, fused, tolerance=5e-4):
    package = Path(os.environ.get("GQA_FUSER_OLD_ORT", ""), release)
    require(package.is_dir(), f"onnxruntime {release} in GQA_FUSER_OLD_ORT")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(package), str(ROOT / "tests")])}
    return json.loads(run(sys.executable, "-c", COMPARE, original, fused, tolerance, env=env))


@pytest.mark.parametrize("release", ["1.22.1", "1.23.2"])
@pytest.mark.parametrize(
    ("name", "options", "outside"),
    [
        ("optimum-llama", {}, None),
        ("optimum-llama", RIGHT, None),
        ("optimum-llama", {"ort_version": "1.32"}, "does not load"),
        ("optimum-mistral", {}, None),
        ("optimum-mistral", RIGHT, "does not load"),
        ("optimum-mistral", RIGHT | {"ort_version": "1.22"}, None),
        ("optimum-llama", {"target": "webgpu"}, "does not load"),
        ("optimum-gpt_oss", {}, "does not load"),
    ],
)
def test_a_model_is_right_in_exactly_the_releases_that_its_report_names(name, options, outside, release, tmp_path):
    report = gqa_fuser.fuse(fixture(name), tmp_path / "fused.onnx", Options(**options)).report
    found = compared_in(release, fixture(name), report.output)
    named = report.oldest_onnxruntime <= release[:4] <= (report.newest_onnxruntime or "9")
    assert found == [release, "ok" if named else outside]


def test_the_old_window_raises_in_the_installed_release_and_inspect_says_so(tmp_path):
    original, path = fixture("optimum-mistral"), tmp_path / "old.onnx"
    gqa_fuser.fuse(original, path, Options(padding="right", ort_version="1.23"))
    with pytest.raises(Exception, match=r"\[release\].*before 1\.24"):
        Loop(path).step([[1] * 12], 12)
    assert {hazard.feature for hazard in gqa_fuser.inspect(path).hazards} == {"window"}


@pytest.mark.parametrize(
    ("name", "options", "attribute"),
    [
        ("optimum-llama", {"kv_cache": "int8"}, "qk_norm_epsilon"),  # 1.27 is wrong for a batch
        ("optimum-gpt_oss", {"target": "webgpu"}, "causal"),
    ],
)
def test_an_attribute_keeps_older_releases_out_until_the_model_is_retargeted(name, options, attribute):
    result = gqa_fuser.fuse(fixture(name), options=Options(verify=False, **options))
    assert attribute in attributes(gqa_nodes(result.model)[0])
    again = gqa_fuser.fuse(result.model, options=Options(kv_cache="float", verify=False)).model
    assert attribute not in attributes(gqa_nodes(again)[0])


def test_a_retargeted_model_loads_in_older_releases_again(tmp_path):
    original = fixture("optimum-mistral")
    gqa_fuser.fuse(original, new := tmp_path / "new.onnx", Options(padding="right"))
    gqa_fuser.fuse(new, old := tmp_path / "old.onnx", Options(padding="right", ort_version="1.23"))
    assert compared_in("1.23.2", original, old) == ["1.23.2", "ok"]


def test_the_oldest_half_precision_norm_takes_large_values(tmp_path):
    original = with_large_activations(fixture("optimum-llama-fp16"), tmp_path)
    result = gqa_fuser.fuse(original, tmp_path / "fused.onnx", Options(verify=False))
    assert op_counts(result.model)["SkipSimplifiedLayerNormalization"] == 5
    assert compared_in("1.22.1", original, result.report.output, 3e-2) == ["1.22.1", "ok"]
