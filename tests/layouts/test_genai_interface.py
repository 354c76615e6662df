"""An export that genai can drive gets a folder that gives its tokens. Any other is refused, with the cause."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import fixture
from support.consumers import genai_tokens, plain_tokens
from support.edits import add_input, add_node, redirect, renamed
from support.genai import NO_END, PROMPTS, packaged
from support.synthetic import Variant, build, save

import gqa_fuser
from gqa_fuser import Options, UsageError

B, S = "batch_size", "sequence_length"
PROMPT = PROMPTS[0]


def llama():
    return onnx.load(fixture("optimum-llama"))


def declaration(model, name):
    return next(each for each in (*model.graph.input, *model.graph.output) if each.name == name).type.tensor_type


def retyped(name, dtype):
    """The input has another type, and is cast to its old one."""
    model = llama()
    declaration(model, name).elem_type = dtype
    return redirect(model, name, lambda x: add_node(model, "Cast", x, to=TensorProto.INT64))


def with_logits(make, shape, dtype=TensorProto.FLOAT):
    model = renamed(llama(), {"logits": "all"})
    model.graph.node.append(helper.make_node("Identity", [make(model, "all")], ["logits"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", dtype, shape))
    return model


def last_slot(index, shape):
    return with_logits(lambda model, x: add_node(model, "Gather", x, index, axis=1), shape)


def with_double_logits():
    double = TensorProto.DOUBLE
    return with_logits(lambda model, x: add_node(model, "Cast", x, to=double), [B, S, 128], double)


def without_head():
    return with_logits(lambda model, x: model.graph.node[-1].input[0], [B, S, 64])


def with_batch(size):
    model = llama()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = size
    return model


def with_temperature(name, dtype, shape):
    """An input that divides the logits."""

    def divided(model, logits):
        return add_node(model, "Div", logits, add_node(model, "Cast", name, to=TensorProto.FLOAT))

    model = with_logits(divided, [B, S, 128])
    add_input(model, name, dtype, shape)
    return model


def with_unread(name):
    model = onnx.load(fixture("dynamo-llama-nomask"))
    add_input(model, name, TensorProto.INT64, [B, S])
    return model


def with_default_temperature():
    model = with_temperature("heat", TensorProto.FLOAT, [1])
    model.graph.initializer.append(numpy_helper.from_array(np.float32([2]), "heat"))
    return model


def counting(change):
    """The export with num_logits_to_keep, which it reads after this change."""
    model = onnx.load(fixture("interfaces/logits-to-keep"))
    return redirect(model, "num_logits_to_keep", lambda count: change(model, count))


def plus_a_token_id(model, count):
    return add_node(model, "Add", count, add_node(model, "ReduceMin", "input_ids", keepdims=0))


def with_fixed_cache():
    model = llama()
    for value in model.graph.input:
        if value.name.startswith("past"):
            value.type.tensor_type.shape.dim[2].dim_value = 15
    return model


def with_int32_count():
    model = counting(lambda model, count: add_node(model, "Cast", count, to=TensorProto.INT64))
    declaration(model, "num_logits_to_keep").elem_type = TensorProto.INT32
    return model


def with_planes(planes):
    """Positions of [planes, batch, tokens], of which the first counts."""
    model = llama()
    shape = helper.make_tensor_value_info("position_ids", TensorProto.INT64, [planes, B, S]).type.tensor_type
    declaration(model, "position_ids").CopyFrom(shape)
    return redirect(model, "position_ids", lambda x: add_node(model, "Gather", x, 0))


def with_state():
    model = llama()
    state = add_input(model, "state", TensorProto.FLOAT, [B, 1, 1, 128])
    model.graph.node[-1].output[0] = "plain"
    model.graph.node.append(
        helper.make_node("Add", ["plain", add_node(model, "Reshape", state, [0, 1, 128])], ["logits"])
    )
    model.graph.node.append(helper.make_node("Tanh", [state], ["next_state"]))
    model.graph.output.append(helper.make_tensor_value_info("next_state", TensorProto.FLOAT, [B, 1, 1, 128]))
    return model


def with_half_values():
    """The last layer's values come in as float16."""
    model = llama()
    name = "past_key_values.1.value"
    declaration(model, name).elem_type = TensorProto.FLOAT16
    return redirect(model, name, lambda x: add_node(model, "Cast", x, to=TensorProto.FLOAT))


REFUSED = {
    "float mask": (lambda: retyped("attention_mask", TensorProto.FLOAT), "'attention_mask' is float32"),
    "bool mask": (lambda: retyped("attention_mask", TensorProto.BOOL), "'attention_mask' is bool"),
    "two types": (lambda: retyped("position_ids", TensorProto.INT32), "the mask and the positions in one type"),
    "two planes": (lambda: with_planes(2), r"position_ids as \[batch, tokens\] or \[3, batch, tokens\]"),
    "fixed lengths": (lambda: fixture("interfaces/fixed-shapes"), "fixed at a length of 1"),
    "fixed cache": (with_fixed_cache, "starts from an empty cache"),
    "trimmed cache": (lambda: fixture("interfaces/trimmed-cache"), "drops old ones"),
    "fixed batch": (lambda: with_batch(2), "fixed at a batch of 2"),
    "flat logits": (lambda: last_slot(-1, [B, 128]), r"'logits' is \[batch_size, 128\]"),
    "double logits": (with_double_logits, "'logits' is double"),
    "no head": (without_head, "as wide as the hidden state"),
    "another input": (lambda: with_temperature("heat", TensorProto.FLOAT, [1]), "cannot feed the input 'heat'"),
    "merged": (lambda: fixture("optimum116-llama-merged"), "the branch of a merged decoder"),
    "cross attention": (lambda: fixture("optimum-whisper"), "runs no encoder"),
    "recurrent state": (with_state, "the same convolution state"),
    "int32 count": (with_int32_count, r"feeds 'num_logits_to_keep' as int64 \[1\]"),
    "an unproven count": (lambda: counting(plus_a_token_id), "does not show that this keeps every token"),
    "two cache types": (with_half_values, "gives all caches one type"),
    "narrow values": (lambda: build(Variant(layers=2, twist="narrow_values")), "keys and values one shape"),
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_what_genai_cannot_drive_is_refused(make, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        packaged(make(), tmp_path / "out", eos_token_id=(2,))
    assert not list(tmp_path.iterdir())


# Each gives the tokens of optimum-llama, and some need a guard on their batches.
ACCEPTED = {
    "int32 ids": (lambda: retyped("input_ids", TensorProto.INT32), None),
    "a batch of one": (lambda: with_batch(1), None),
    "the last slot's logits": (lambda: last_slot([-1], [B, "kept", 128]), "those of the last slot"),
    "an input with a default": (with_default_temperature, None),
    "three planes": (lambda: with_planes(3), "takes for padding"),
}


@pytest.fixture(scope="module")
def llama_tokens():
    return plain_tokens(fixture("optimum-llama"), PROMPT, 6)


@pytest.mark.parametrize(("make", "limit"), ACCEPTED.values(), ids=ACCEPTED)
def test_what_genai_can_drive_is_written(make, limit, llama_tokens, tmp_path):
    report, _ = packaged(make(), tmp_path, eos_token_id=NO_END)
    assert genai_tokens(tmp_path, [PROMPT], 6) == [llama_tokens]
    guarded = [each.message for each in report.restrictions if each.code == "padded_batch" and each.enforced]
    assert limit in guarded[0] if limit else not guarded


def test_an_input_that_nothing_reads_is_not_fed(tmp_path):
    packaged(with_unread("token_type_ids"), tmp_path, eos_token_id=NO_END)
    assert genai_tokens(tmp_path, [PROMPT], 6) == [plain_tokens(fixture("dynamo-llama-nomask"), PROMPT, 6)]


def test_layers_may_differ_in_head_size(tmp_path):
    source = fixture("interfaces/two-head-sizes")
    report, _ = packaged(source, tmp_path, eos_token_id=NO_END)
    assert {layer.attention.head_size for layer in report.layers} == {16, 32}
    assert genai_tokens(tmp_path, [PROMPT], 6) == [plain_tokens(source, PROMPT, 6)]


def test_num_logits_to_keep_is_fed_by_genai(tmp_path):
    packaged(fixture("interfaces/logits-to-keep"), tmp_path / "out", eos_token_id=NO_END)
    reference = counting(lambda model, count: add_node(model, "Identity", [0]))
    reference.graph.input.remove(next(each for each in reference.graph.input if each.name == "num_logits_to_keep"))
    reference = save(reference, tmp_path)
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == [plain_tokens(reference, prompt, 6) for prompt in PROMPTS]


def test_cache_names_too_long_for_genai_are_replaced(llama_tokens, tmp_path):
    model = llama()
    names = {each.name: f"{'long_' * 12}{each.name}" for each in model.graph.input if "past" in each.name}
    _, config = packaged(renamed(model, names), tmp_path, eos_token_id=NO_END)
    assert config["model"]["decoder"]["inputs"]["past_key_names"] == "past_key_values.%d.key"
    assert genai_tokens(tmp_path, [PROMPT], 6) == [llama_tokens]


def test_a_provider_that_needs_a_shared_buffer_gets_no_model_without_one(tmp_path):
    model = onnx.load(fixture("optimum-llama-fp16"))
    weights = next(node.output[0] for node in model.graph.node if node.op_type == "Softmax")
    redirect(model, weights, lambda x: add_node(model, "Tanh", x))  # so that layer is left
    report = gqa_fuser.fuse(model, tmp_path, Options(layout="genai", target="dml", eos_token_id=(2,))).report
    assert "needs each past and its present in one buffer" in report.layers[1].refusal.found
    assert not report.fused and not list(tmp_path.iterdir())


def test_a_fixed_mask_is_refused_where_another_node_reads_its_width(tmp_path):
    options = {"target": "trt-rtx", "eos_token_id": (2,)}
    model = onnx.load(fixture("optimum-llama-fp16"))
    packaged(model, tmp_path / "fine", last_token_logits=True, **options)
    count = add_node(model, "Cast", add_node(model, "Size", "attention_mask"), to=onnx.TensorProto.FLOAT16)
    embedding = next(node for node in model.graph.node if "input_ids" in node.input and node.op_type == "Gather")
    redirect(model, embedding.output[0], lambda x: add_node(model, "Add", x, count))
    with pytest.raises(UsageError, match="a mask of fixed width"):
        packaged(model, tmp_path / "out", **options)
