"""A model that runs in stages gives what it gives whole, and shows the tensors inside it."""

import json
import os

import numpy as np
import onnxruntime as ort
import pytest
from support import command, fixture, require
from support.partners import graph, normal

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.files.read import load
from gqa_fuser.graph.index import Index
from gqa_fuser.verification import staged_session
from gqa_fuser.verification.samples import sampler
from gqa_fuser.verification.staged_session import StagedSession, key_of

BRANCHING = """branching (float[rows, 16] x, bool[1] flag) => (float[rows, 16] y, float[any] constant) {
    pieces = SplitToSequence(x)
    joined = ConcatFromSequence<axis = 0>(pieces)
    chosen, constant = If(flag) <
        then_branch = first () => (float[rows, 16] result, float[any] own) {
            inner = MatMul(joined, weight)
            result = Relu(inner)
            own = Constant<value = float[1] {5}>()
        },
        else_branch = second () => (float[rows, 16] result, float[any] own) {
            inner = Neg(joined)
            result = MatMul(inner, weight)
            own = Constant<value = float[2] {6, 7}>()
        }>
    y = Add(chosen, x)
}"""


def test_tensors_of_one_name_in_two_branches(monkeypatch):
    monkeypatch.setattr(staged_session, "_STAGE_WATCHES", 1)
    proto = graph(BRANCHING, weight=normal(16, 16))
    model = load(proto)
    tensors = [tensor for scope in Index(model).main.walk() for tensor in scope.tensors.values()]
    seen = {}
    session = StagedSession(model, False, list(map(key_of, tensors)), seen.__setitem__)
    x = normal(3, 16).astype(np.float32)
    feeds = [{"x": x[:rows], "flag": np.array([flag])} for rows, flag in ((3, True), (2, False))]
    for each, results in zip(feeds, session.run_all(feeds), strict=True):
        expected = ort.InferenceSession(proto.SerializeToString()).run(None, each)
        for found, wanted in zip(results.values(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(seen["chosen", "then_branch", "inner"], x @ normal(16, 16), atol=1e-5)
    np.testing.assert_array_equal(seen["chosen", "else_branch", "inner"], -x[:2])


@pytest.mark.parametrize("name", ["optimum-llama", "optimum116-llama-merged", "torchscript-llama-functions"])
def test_the_loss_does_not_depend_on_the_stages(name, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_KEPT_BYTES", 0)
    lossy = gqa_fuser.fuse(fixture(name), options=Options(precision="fp16", verify=False, calibrate=False)).model
    whole = gqa_fuser.verify(fixture(name), lossy, lossy=True).loss
    monkeypatch.setattr(staged_session, "_STAGE_BYTES", 20000)
    staged = gqa_fuser.verify(fixture(name), lossy, lossy=True).loss
    assert 0 < staged.divergence == pytest.approx(whole.divergence, rel=1e-2) and staged.divergence < 1e-3


@pytest.mark.parametrize("precision", ["int4", "fp16"])
def test_the_oldest_onnxruntime_measures_a_model_with_a_norm_on_its_heads(precision, tmp_path):
    """Up to 1.30, GroupQueryAttention infers a wrong width from a value of unknown rank."""
    require(os.environ.get("GQA_FUSER_OLD_ORT"), "GQA_FUSER_OLD_ORT")
    path = os.pathsep.join(
        filter(None, (os.path.join(os.environ["GQA_FUSER_OLD_ORT"], "1.23.2"), os.environ.get("PYTHONPATH")))
    )
    words = ("fuse", fixture("optimum-qwen3"), "-o", tmp_path / "out", "--precision", precision, "--json")
    done = command(*words, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0 and json.loads(done.stdout)["loss"]["text"] == "sampled"
    assert "not calibrated" not in done.stdout and "fails on the samples" not in done.stdout


def test_runs_share_what_follows_from_the_weights_and_no_output_is_made_unasked():
    text = """tied (float[rows, 16] x) => (float[rows, 16] y, float[16, 16] turned, float[rows, 16] other) {
        turned = Transpose(weight)
        y = MatMul(x, turned)
        other = Neg(x)
    }"""
    session = StagedSession(load(graph(text, weight=normal(16, 16))), keeps=False)
    x = normal(3, 16).astype(np.float32)
    first, second = session.run_all([{"x": x}, {"x": 2 * x}], ["y", "turned"])
    assert first["turned"] is second["turned"] and first.keys() == {"y", "turned"}
    np.testing.assert_allclose(second["y"], 2 * x @ normal(16, 16).T, atol=1e-5)


def test_large_scales_of_quantized_weights_stay_constants(monkeypatch):
    lossy = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(precision="int8", block_size=16)).model
    monkeypatch.setattr(sampler, "_MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(staged_session, "_FED_BYTES", 0)
    assert gqa_fuser.verify(fixture("optimum-llama"), lossy, lossy=True).loss.divergence < 1e-2
