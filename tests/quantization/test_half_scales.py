"""MatMulNBits' scales are stored as float16, and no session or command minds."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, numpy_helper
from support import fixture, op_counts

import gqa_fuser
from gqa_fuser import Options

LLAMA = fixture("optimum-llama")


def scale_types(model):
    return [each.data_type for each in model.graph.initializer if "/scales" in each.name]


def logits(path, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL, **named):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    session = ort.InferenceSession(path, options, **named)
    ids = np.array([[3, 9, 27, 81]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(4)[None]}
    caches = [each for each in session.get_inputs() if each.name not in feeds]
    feeds |= {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches}
    return session.run(["logits"], feeds)[0]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return gqa_fuser.fuse(LLAMA, tmp_path_factory.mktemp("int4") / "model.onnx", Options(precision="int4"))


def test_the_file_and_the_report_agree(written):
    model = onnx.load(written.report.output)
    onnx.checker.check_model(model)
    assert set(scale_types(model)) == {TensorProto.FLOAT16} and model == written.model
    assert written.report.nodes_after == sum(op_counts(model).values())


@pytest.mark.parametrize(
    "unfolded", [{"level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL}, {"disabled_optimizers": ["ConstantFolding"]}]
)
def test_a_session_that_folds_nothing_gives_the_same_logits(written, unfolded):
    expected = logits(written.report.output)
    assert np.abs(logits(written.report.output, **unfolded) - expected).max() < 0.05 * np.abs(expected).max()


def test_a_default_session_has_nothing_left_to_do_at_each_step(written, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(written.report.output, options)
    graph = onnx.load(tmp_path / "optimized.onnx").graph
    operands = {name for node in graph.node if node.op_type == "MatMulNBits" for name in node.input[1:3]}
    assert operands and operands <= {each.name for each in graph.initializer}


def test_later_commands_keep_the_scales_small(written, tmp_path):
    source = written.report.output
    retargeted = gqa_fuser.fuse(source, tmp_path / "again.onnx", Options(padding="right"))
    assert retargeted.report.nodes_before == written.report.nodes_after
    for model in (retargeted.model, gqa_fuser.dims(source).model):
        assert scale_types(model) == scale_types(written.model)
    assert not any(node.domain for node in gqa_fuser.unfuse(source).model.graph.node)


@pytest.mark.parametrize("factor", [1e-7, 1e8])
def test_scales_beyond_float16_keep_float32(factor):
    model = onnx.load(LLAMA)
    head = next(node for node in model.graph.node if "lm_head" in node.name and node.op_type == "MatMul")
    weight = next(each for each in model.graph.initializer if each.name == head.input[1])
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), weight.name))
    fused = gqa_fuser.fuse(model, options=Options(precision="int8", calibrate=False)).model
    assert scale_types(fused).count(TensorProto.FLOAT) == 1
    expected = logits(model.SerializeToString())
    assert np.abs(logits(fused.SerializeToString()) - expected).max() < 0.1 * np.abs(expected).max()
