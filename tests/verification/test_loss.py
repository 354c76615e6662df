"""`verify --lossy` as a gate: it has to fail a model that is broken anywhere."""

import copy
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import fixture, folder_fixture, gqa_nodes
from support.partners import graph, normal, tower, with_graphs

import gqa_fuser
from gqa_fuser import UsageError

LLAMA = fixture("optimum-llama")


def shuffled(model):
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.ndim == 2 and values.dtype == np.float32:
            tensor.raw_data = np.random.default_rng(0).permutation(values.ravel()).tobytes()
    return model


def test_a_broken_cache():
    """A prompt alone would not show it."""
    model = gqa_fuser.fuse(LLAMA, options=gqa_fuser.Options(precision="int8", verify=False)).model
    for node in gqa_nodes(model):
        node.output[1:] = node.output[:0:-1]
    assert not gqa_fuser.verify(LLAMA, model, lossy=True, max_divergence=0.1).ok


def test_an_output_that_is_no_distribution():
    encoder = onnx.load(fixture("optimum-bert"))
    hidden = [node for node in encoder.graph.node if node.op_type == "LayerNormalization"][-1].output[0]
    encoder.graph.output[0].CopyFrom(helper.make_tensor_value_info(hidden, onnx.TensorProto.FLOAT, [None] * 3))
    report = gqa_fuser.verify(encoder, shuffled(copy.deepcopy(encoder)), lossy=True, max_divergence=0.25)
    assert report.loss.measure == "relative error" and not report.ok
    assert gqa_fuser.verify(encoder, encoder, lossy=True).loss.divergence == 0


def test_a_decoders_other_outputs():
    def with_states(sign):
        model = onnx.load(LLAMA)
        head = next(node for node in model.graph.node if node.output[0] == "logits")
        model.graph.node.append(helper.make_node(sign, head.input[:1], ["states"]))
        model.graph.output.append(helper.make_tensor_value_info("states", onnx.TensorProto.FLOAT, [None] * 3))
        return model

    right = with_states("Identity")
    report = gqa_fuser.verify(right, with_states("Neg"), lossy=True, max_divergence=0.5)
    assert (report.ok, report.loss.divergence, report.loss.other_outputs) == (False, 0, pytest.approx(2))
    for more in ({}, {"last_token_logits": True}, {"skip_padding": True}):
        report = gqa_fuser.fuse(right, options=gqa_fuser.Options(precision="int8", **more)).report
        assert 0 < report.loss.other_outputs < 0.1 and "other outputs" in " ".join(str(report).split())
    assert gqa_fuser.verify(LLAMA, LLAMA, lossy=True).loss.other_outputs is None


def test_the_last_token_of_a_graph_with_no_past_is_measured_on_prefixes():
    options = gqa_fuser.Options(precision="int8", last_token_logits=True)
    loss = gqa_fuser.fuse(fixture("optimum-llama-nopast"), options=options).report.loss
    assert loss.tokens == 64 and loss.divergence < 0.01


def test_every_graph_of_a_folder(tmp_path):
    folder = folder_fixture("hf-llama")
    shutil.copytree(folder, broken := tmp_path / "broken")
    onnx.save(shuffled(onnx.load(folder / "prefill.onnx")), broken / "prefill.onnx")
    report = gqa_fuser.verify(folder, broken, lossy=True, max_divergence=1e-2)
    assert [graph.name for graph in report.graphs if not graph.ok] == ["prefill.onnx"] and report.loss.divergence > 0.1


def test_models_that_take_other_tokens():
    with pytest.raises(UsageError, match="same kind of tokens"):
        gqa_fuser.verify(LLAMA, fixture("dynamo-llama-embeds"), lossy=True)


def test_the_worst_of_an_encoders_outputs_counts():
    text = """both (float[batch, 3, 8, 64] pixels, float[batch, 64] other)
        => (float[batch, 3, 8, 64] main, float[batch, 16] second) {
        main = MatMul(pixels, first_weight)
        second = MatMul(other, second_weight)
    }"""
    exact, scaled = (graph(text, first_weight=normal(64, 64), second_weight=normal(64, 16) * by) for by in (1, 1.5))
    loss = gqa_fuser.verify(exact, scaled, lossy=True).loss
    assert loss.divergence == pytest.approx(0.5, 1e-4) and loss.made_up == ("drawn images", "noise")


def test_each_precision_of_a_graph_is_measured(tmp_path):
    names = ("decoder_model", "decoder_model_merged", "encoder_model")
    export = with_graphs(tmp_path / "export", **dict.fromkeys(names, tower(32)))
    (web := tmp_path / "web").mkdir()
    written = {
        "decoder_model_merged_q4": tower(32),
        "encoder_model": tower(32),
        "encoder_model_q4": shuffled(tower(32)),
    }
    with_graphs(web / "onnx", **written)
    report = gqa_fuser.verify(export, web, lossy=True, max_divergence=0.1)
    assert [(graph.name, graph.ok) for graph in report.graphs] == [
        ("decoder_model_merged.onnx", True),
        ("onnx/encoder_model.onnx", True),
        ("onnx/encoder_model_q4.onnx", False),
    ]
    (web / "onnx/decoder_model_merged_q4.onnx").unlink()
    assert [graph.status for graph in gqa_fuser.verify(export, web).graphs] == ["missing", "missing", "copied"]
