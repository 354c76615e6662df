"""Encoders of sound and images take no tokens. Their layers fuse like any other, where the target has causal=0."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import fixture, folder_fixture, gqa_nodes, op_counts
from support.decoder import open_session
from support.edits import add_node

import gqa_fuser
from gqa_fuser import Options, UsageError, VerificationError
from gqa_fuser.lower import plan
from gqa_fuser.lower.check import LayerVerifier

NEWEST = Options(ort_version="1.32")
WIDTH, HEADS = 32, 2


def encoder(length="sequence_length", bias=False, tokens_first=False):
    """Two layers after a strided convolution of a wave, so that the number of tokens is no size of the input."""
    wave = helper.make_tensor_value_info("wave", TensorProto.FLOAT, ["rows", length])
    model = helper.make_model(helper.make_graph([], "encoder", [wave], []), ir_version=10)
    model.opset_import[0].version = 18
    random = np.random.default_rng(0)

    def op(kind, *inputs, **attributes):
        return add_node(model, kind, *inputs, **attributes)

    def weights(*shape):
        return random.normal(0, 0.3, shape).astype(np.float32)

    frames = op("Conv", op("Unsqueeze", "wave", [1]), weights(WIDTH, 1, 5), strides=[3])
    x = op("Transpose", frames, perm=[0, 2, 1])
    x = op("Transpose", x, perm=[1, 0, 2]) if tokens_first else x
    batch, token = (1, 0) if tokens_first else (0, 1)
    for _ in range(2):
        q, k, v = (op("Reshape", op("MatMul", x, weights(WIDTH, WIDTH)), [0, 0, HEADS, -1]) for _ in range(3))
        q, v = (op("Transpose", each, perm=[batch, 2, token, 3]) for each in (q, v))
        scores = op("Mul", op("MatMul", q, op("Transpose", k, perm=[batch, 2, 3, token])), np.float32(0.1))
        scores = op("Add", scores, weights(HEADS, 1, 1)) if bias else scores
        context = op(
            "Transpose", op("MatMul", op("Softmax", scores), v), perm=[2, 0, 1, 3] if token == 0 else [0, 2, 1, 3]
        )
        x = op("Add", x, op("Tanh", op("Reshape", context, [0, 0, WIDTH])))
    model.graph.output.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, [None, None, WIDTH]))
    return model


def assert_same(original, rewritten, shapes):
    before, after = (open_session(each.SerializeToString()) for each in (original, rewritten))
    for shape in shapes:
        feeds = {before.get_inputs()[0].name: np.random.default_rng(1).standard_normal(shape, np.float32)}
        for expected, found in zip(before.run(None, feeds), after.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize("length", ["sequence_length", "batch_size", 50])
def test_any_number_of_rows_and_frames(length, tokens_first):
    model = encoder(length, tokens_first=tokens_first)
    result = gqa_fuser.fuse(model, options=NEWEST)
    assert result.report.ok and len(gqa_nodes(result.model)) == 2 and "Softmax" not in op_counts(result.model)
    assert [dim.dim_param or dim.dim_value for dim in result.model.graph.input[0].type.tensor_type.shape.dim] == [
        "rows",
        length,
    ]
    shapes = [(1, 50), (3, 50), *([(2, 5), (4, 203)] if length != 50 else [])]
    for rewritten in (result, gqa_fuser.unfuse(result.model), gqa_fuser.fuse(result.model, options=NEWEST)):
        assert rewritten.report.ok
        assert_same(model, rewritten.model, shapes)
    assert gqa_fuser.verify(model, result.model).ok


def test_whispers_encoder_fuses_in_its_folder_once_a_release_is_named(tmp_path):
    source = folder_fixture("optimum-whisper")
    for options, status in ((Options(), "copied"), (NEWEST, "rewritten")):
        report = gqa_fuser.fuse(source, tmp_path / status, options).report
        assert report.ok and {each.name: each.status for each in report.graphs}["encoder_model.onnx"] == status
    original, fused = (onnx.load(folder / "encoder_model.onnx") for folder in (source, tmp_path / "rewritten"))
    sizes = [dim.dim_value for dim in original.graph.input[0].type.tensor_type.shape.dim[1:]]
    assert_same(original, fused, [(2, *sizes)])


def test_a_bias_is_refused_and_no_release_is_advised():
    for layer in gqa_fuser.inspect(encoder(bias=True), NEWEST).layers:
        assert layer.refusal.code == "not_causal" and "--ort-version" not in layer.refusal.advice


def test_the_whole_model_is_compared(monkeypatch):
    monkeypatch.setattr(LayerVerifier, "verify", lambda self, layer: 0.0)
    monkeypatch.setattr(plan, "is_non_causal", lambda block, new: False)
    with pytest.raises(VerificationError, match="whole model"):
        gqa_fuser.fuse(encoder(), options=NEWEST)


def test_verify_tells_two_encoders_apart():
    other = encoder()
    next(node for node in other.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    assert [each.status for each in gqa_fuser.verify(encoder(), other).scenarios] == ["wrong"]


def test_a_text_encoder_skips_its_padding_with_no_further_option():
    report = gqa_fuser.fuse(fixture("optimum-bert"), options=Options(skip_padding=True)).report
    assert report.ok and not report.warnings and report.oldest_onnxruntime == "1.30"


def test_decoders_with_no_mask_stay_fused_beside_an_encoder_that_skips_its_padding(tmp_path):
    source, options = tmp_path / "in", Options(skip_padding=True, verify=False)
    shutil.copytree(folder_fixture("optimum-whisper"), source, ignore=shutil.ignore_patterns("*merged*"))
    with pytest.raises(UsageError, match="no graph of the folder takes one"):
        gqa_fuser.fuse(source, tmp_path / "out", options)
    shutil.copy(fixture("optimum-bert"), source / "encoder_model.onnx")
    report = gqa_fuser.fuse(source, tmp_path / "out", options).report
    assert report.ok and [each.status for each in report.graphs] == ["rewritten"] * 3
    assert "unpadded tokens only" in str(report)
