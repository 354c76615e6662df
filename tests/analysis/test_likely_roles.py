"""Tokens, learned positions and token types all select rows of a table, and several outputs can come from a head."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from support.edits import add_input, add_node, redirect, renamed
from support.synthetic import HIDDEN, VOCABULARY, Variant, build, save

import gqa_fuser
from gqa_fuser import Options, UsageError

B, S = "batch_size", "sequence_length"
GENAI = {"layout": "genai", "eos_token_id": (2,), "max_positions": 64}


def random(*shape):
    return np.random.default_rng(3).standard_normal(shape, np.float32) * shape[-1] ** -0.5


def roles(model, **stated):
    return {entry.name: entry.role for entry in gqa_fuser.inspect(model, Options(roles=stated)).signature}


def lookup(model):
    return next(node for node in model.graph.node if node.op_type == "Gather" and "input_ids" in node.input)


def with_table(model, indices, rows):
    selected = add_node(model, "Gather", random(rows, HIDDEN), indices)
    return redirect(model, lookup(model).output[0], lambda x: add_node(model, "Add", x, selected))


def with_types(model, rows=16):
    return with_table(model, add_input(model, "token_type_ids", TensorProto.INT64, [B, S]), rows)


def learned(rows):
    return with_table(build(Variant(rotary=None)), "position_ids", rows)


def from_embeddings(model):
    lookup(model).CopyFrom(helper.make_node("Identity", ["input_ids"], lookup(model).output))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("input_ids", TensorProto.FLOAT, [B, S, HIDDEN]))
    return renamed(model, {"input_ids": "inputs_embeds"})


def with_head(model, width):
    head = next(node for node in reversed(model.graph.node) if node.op_type == "MatMul")
    weight = next(each for each in model.graph.initializer if each.name == head.input[1])
    weight.CopyFrom(numpy_helper.from_array(random(HIDDEN, width), weight.name))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = width
    return model


def genai_names(model, folder, **stated):
    gqa_fuser.fuse(model, folder, Options(roles=stated, **GENAI))
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]


def test_a_square_table_of_positions_is_not_the_vocabulary():
    found = roles(from_embeddings(learned(HIDDEN)))
    assert (found["inputs_embeds"], found["position_ids"]) == ("embeddings", "positions")
    found = roles(with_head(learned(HIDDEN), 5))
    assert (found["input_ids"], found["position_ids"]) == ("tokens", "positions")


def test_a_role_that_rests_on_sizes_can_be_overruled():
    model = from_embeddings(learned(VOCABULARY))
    assert roles(model)["position_ids"] == "tokens"
    assert roles(model, inputs_embeds="embeddings")["position_ids"] == "positions"


def test_a_role_that_the_head_shows_cannot():
    with pytest.raises(UsageError, match="'input_ids' has the role tokens"):
        roles(learned(64), position_ids="tokens")


def test_a_layout_does_not_swap_usual_names_on_sizes_alone(tmp_path):
    model = with_head(learned(64), 64)
    with pytest.raises(UsageError, match="--role position_ids=ROLE"):
        genai_names(model, tmp_path)
    inputs = genai_names(model, tmp_path, input_ids="tokens")["inputs"]
    assert (inputs["input_ids"], inputs["position_ids"]) == ("input_ids", "position_ids")


def test_other_names_are_mapped_by_their_likely_role(tmp_path):
    inputs = genai_names(renamed(learned(64), {"input_ids": "a", "position_ids": "b"}), tmp_path)["inputs"]
    assert (inputs["input_ids"], inputs["position_ids"]) == ("a", "b")


def with_counted_positions():
    model = build(Variant(rotary=None, position_ids=False))
    slots = [node.output[0] for node in model.graph.node if node.op_type == "Range"][1]
    return with_table(model, slots, 200)


@pytest.mark.parametrize("make", [lambda: build(Variant(position_ids=False)), with_counted_positions])
def test_token_types_are_not_the_positions_of_a_model_that_counts_its_own(make):
    assert roles(with_types(make()))["token_type_ids"] == "unknown"


def test_token_types_are_not_fed_as_positions(tmp_path):
    model = with_types(build(Variant(rotary=None, position_ids=False)))
    with pytest.raises(UsageError, match="--role token_type_ids=ROLE"):
        genai_names(model, tmp_path)
    with pytest.raises(UsageError, match="cannot feed the input 'token_type_ids'"):
        genai_names(model, tmp_path, token_type_ids="unknown")


@pytest.mark.parametrize(("length", "role"), [(1, "embeddings"), ("other_length", "unknown")])
def test_a_condition_before_the_embeddings_does_not_fix_their_length(length, role):
    model = build()
    voice = add_input(model, "voice", TensorProto.FLOAT, [B, length, HIDDEN])
    redirect(model, lookup(model).output[0], lambda x: add_node(model, "Add", x, voice))
    add_node(model, "Shape", voice)
    model = from_embeddings(model)
    model.graph.input.insert(0, model.graph.input.pop())
    result = gqa_fuser.fuse(model)
    assert {entry.name: entry.role for entry in result.report.signature}["inputs_embeds"] == role
    assert result.report.fused == (role == "embeddings")
    assert all(entry.shape[1] != 1 for entry in result.report.signature if entry.name == "inputs_embeds")


def convolved(model, state=False):
    """Each token's embedding is mixed across its channels. With a state, so are the two tokens before it."""

    def mix(x):
        x = add_node(model, "Transpose", x, perm=[0, 2, 1])
        if state:
            x = add_node(model, "Concat", add_input(model, "recent", TensorProto.FLOAT, [B, HIDDEN, 2]), x, axis=2)
            kept = add_node(model, "Slice", x, [-2], [2**62], [2])
            model.graph.output.append(helper.make_tensor_value_info(kept, TensorProto.FLOAT, [B, HIDDEN, 2]))
        mixed = add_node(model, "Conv", x, random(HIDDEN, HIDDEN, 3 if state else 1) / 5)
        return add_node(model, "Transpose", mixed, perm=[0, 2, 1])

    return redirect(model, lookup(model).output[0], mix)


def test_the_tokens_are_found_through_a_convolution():
    found = roles(convolved(learned(64)))
    assert (found["input_ids"], found["position_ids"]) == ("tokens", "positions")
    assert gqa_fuser.fuse(convolved(build())).report.fused == 1


def test_the_state_of_a_quantized_convolution_is_no_cache(tmp_path):
    quantized = tmp_path / "quantized.onnx"
    quantize_dynamic(save(convolved(build(), state=True), tmp_path), quantized, op_types_to_quantize=["Conv"])
    assert any(node.op_type == "ConvInteger" for node in onnx.load(quantized).graph.node)
    report = gqa_fuser.fuse(quantized).report
    assert report.fused == 1 and {entry.name: entry.kind for entry in report.signature}["recent"] == "recurrent"


def with_two_heads(tail, value_first):
    model = renamed(build(), {"logits": "raw"})
    hidden = next(node for node in reversed(model.graph.node) if node.op_type == "MatMul").input[0]
    value = helper.make_tensor_value_info(add_node(model, "MatMul", hidden, random(HIDDEN, 1)), 1, [B, S, 1])
    model.graph.output[0].name = scores = tail(model)
    model.graph.output.insert(0 if value_first else 1, value)
    return renamed(model, {scores: "scores"})


TAILS = {
    "plain": lambda model: "raw",
    "banned": lambda model: add_node(model, "Where", np.arange(VOCABULARY) < 3, np.float32(-np.inf), "raw"),
    "floored": lambda model: add_node(model, "Max", "raw", np.float32(-2)),
}


@pytest.mark.parametrize("value_first", [False, True])
@pytest.mark.parametrize("tail", TAILS)
def test_a_value_head_is_not_the_logits(tail, value_first, tmp_path):
    assert genai_names(with_two_heads(TAILS[tail], value_first), tmp_path)["outputs"]["logits"] == "scores"


def test_the_last_token_is_cut_from_the_logits_or_from_nothing():
    cut = gqa_fuser.fuse(with_two_heads(TAILS["plain"], True), options=Options(last_token_logits=True)).model
    assert [value.type.tensor_type.shape.dim[1].dim_value for value in cut.graph.output[:2]] == [0, 1]
    with pytest.raises(UsageError, match="computes 'scores'"):
        gqa_fuser.fuse(with_two_heads(TAILS["banned"], False), options=Options(last_token_logits=True))
