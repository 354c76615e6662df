"""`verify --lossy` as a gate: it has to fail a model that is broken anywhere."""

import copy
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import fixture, folder_fixture, gqa_nodes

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


def test_every_graph_of_a_folder(tmp_path):
    folder = folder_fixture("hf-llama")
    shutil.copytree(folder, broken := tmp_path / "broken")
    onnx.save(shuffled(onnx.load(folder / "prefill.onnx")), broken / "prefill.onnx")
    report = gqa_fuser.verify(folder, broken, lossy=True, max_divergence=1e-2)
    assert [graph.name for graph in report.graphs if not graph.ok] == ["prefill.onnx"] and report.loss.divergence > 0.1


def test_models_that_take_other_tokens():
    with pytest.raises(UsageError, match="same kind of tokens"):
        gqa_fuser.verify(LLAMA, fixture("dynamo-llama-embeds"), lossy=True)
