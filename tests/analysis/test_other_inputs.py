"""Float inputs that are neither embeddings nor states: a draft head's hidden states, and audio features."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic
from support import command, folder_fixture
from support.edits import add_input, add_node, declare, redirect
from support.synthetic import HIDDEN, build, save

import gqa_fuser
from gqa_fuser import Options

B, S = "batch_size", "sequence_length"


def with_hidden_states(model, length, joined):
    """The embeddings are joined with a further input, and an output of the same shape follows from them."""
    given = add_input(model, "hidden", TensorProto.FLOAT, [B, length, HIDDEN])
    embeddings = next(node for node in model.graph.node if "input_ids" in node.input and node.op_type == "Gather")
    weights = np.random.default_rng(0).normal(0, 0.2, (2 * HIDDEN, HIDDEN)).astype(np.float32)
    ways = {
        "concat": lambda x: add_node(model, "MatMul", add_node(model, "Concat", x, given, axis=-1), weights),
        "add": lambda x: add_node(model, "Add", x, given),
    }
    redirect(model, embeddings.output[0], ways[joined])
    head = next(node for node in model.graph.node if node.op_type == "MatMul" and "logits" in reached(model, node))
    following = add_node(model, "Identity", head.input[0])
    model.graph.output.append(helper.make_tensor_value_info(following, TensorProto.FLOAT, [B, length, HIDDEN]))
    return model


def reached(model, node):
    copies = [each for each in model.graph.node if each.op_type == "Identity" and each.input[0] == node.output[0]]
    return {node.output[0], *(each.output[0] for each in copies)}


def entry(model, name):
    return next(each for each in gqa_fuser.inspect(model).signature if each.name == name)


@pytest.mark.parametrize("joined", ["concat", "add"])
@pytest.mark.parametrize("length", [S, "draft_length"])
def test_an_input_with_a_row_for_each_token_is_no_state(length, joined):
    model = with_hidden_states(build(), length, joined)
    assert (entry(model, "hidden").role, entry(model, "hidden").shape) == ("unknown", (B, S, HIDDEN))
    report = gqa_fuser.verify(model, gqa_fuser.fuse(model).model)
    assert report.ok and sum(each.status == "ok" for each in report.scenarios) > len(report.scenarios) / 2
    assert gqa_fuser.fuse(model, options=Options(precision="fp16")).report.loss.divergence < 1e-3


def test_one_row_for_the_whole_step_is_a_state():
    assert entry(with_hidden_states(build(), 1, "add"), "hidden").kind == "recurrent"


def test_verify_does_not_agree_on_a_few_scenarios(tmp_path):
    """The original takes one token a step, and does not declare that."""
    model = build()
    redirect(model, "input_ids", lambda ids: add_node(model, "Reshape", ids, np.array([0, 1])))
    path = save(model, tmp_path)
    done = command("verify", path, path)
    assert done.returncode == 1 and "NOT shown to agree" in done.stdout and "Too little was compared" in done.stdout
    assert gqa_fuser.verify(build(), build()).ok


def test_a_mel_axis_is_no_sequence(tmp_path):
    model = onnx.load(folder_fixture("optimum-whisper") / "encoder_model.onnx")
    quantize_dynamic(declare(model, "input_features", 1, "feature_size"), path := tmp_path / "quantized.onnx")
    assert entry(path, "input_features").role == "unknown"
    assert gqa_fuser.dims(path).model.graph.input[0].type.tensor_type.shape.dim[1].dim_param == "feature_size"
