"""Each refusal has a near miss: a model that fuses, and one change to it that stops the fusion."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import all_nodes, command, fixture, gqa_nodes, having, op_counts
from support.edits import add_input, add_node
from support.judge import judge
from support.synthetic import Spelling, Variant, build, save

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.graph.refusal import ADVICE
from gqa_fuser.options import declared_options

PLAIN = Variant(layers=2)
SHOWN = replace(PLAIN, twist="weights_output")


def with_summed_weights(model):
    summed = add_node(model, "ReduceSum", "weights", np.array([2]))
    model.graph.output.append(helper.make_tensor_value_info(summed, TensorProto.FLOAT, None))
    return model


def twisted(twist):
    return lambda: (build(PLAIN), build(replace(PLAIN, twist=twist)))


def edited(name, change):
    def pair():
        model = onnx.load(fixture(name)) if name else build(PLAIN)
        return model, change(onnx.ModelProto.FromString(model.SerializeToString()))

    return pair


def last(model, kind):
    return [node for node in all_nodes(model.graph) if node.op_type == kind][-1]


def in_double(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("float64"), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
            node.attribute[0].i = TensorProto.DOUBLE
    return model


def softmax_over_heads(model):
    last(model, "Softmax").attribute[0].i = 1
    return model


def followed_by(*steps):
    """More nodes after the logits. Each step is an operator, its constant inputs (or None) and its attributes."""

    def change(model):
        name = next(node for node in model.graph.node if node.output[0] == "logits").input[0]
        for number, (kind, constants, attributes) in enumerate(steps):
            names = [f"step{number}_{i}" if c else "" for i, c in enumerate(constants)]
            tensors = [numpy_helper.from_array(np.array(c), n) for n, c in zip(names, constants, strict=True) if n]
            model.graph.initializer.extend(tensors)
            inputs = [name, *(names or [name] * (kind == "Einsum"))]
            model.graph.node.append(helper.make_node(kind, inputs, [name := f"step{number}"], name, **attributes))
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        return model

    return edited(None, change)


SCRAMBLE = [("Transpose", [], {"perm": [0, 2, 1]}), ("Reshape", [[0, -1, 128]], {})]


def in_a_loop(model):
    """The whole graph, as the body of a loop that runs once."""
    graph = model.graph
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}/step" if name in {value.name for value in graph.output} else name for name in names]
    flags = [helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("go", "go_on")]
    steps = [helper.make_tensor_value_info(f"{value.name}/step", TensorProto.FLOAT, None) for value in graph.output]
    counter = helper.make_tensor_value_info("i", TensorProto.INT64, [])
    nodes = [*graph.node, helper.make_node("Identity", ["go"], ["go_on"])]
    body = helper.make_graph(nodes, "body", [counter, flags[0]], [flags[1], *steps])
    del graph.node[:]
    graph.initializer.append(helper.make_tensor("once", TensorProto.INT64, [], [1]))
    graph.node.append(helper.make_node("Loop", ["once", ""], [value.name for value in graph.output], "loop", body=body))
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    return model


def with_lengths_from_an_input(model):
    model.graph.input.append(helper.make_tensor_value_info("lengths", TensorProto.INT32, ["batch_size"]))
    last(model, "GroupQueryAttention").input[5] = "lengths"
    return model


def with_an_input_for_a_mask(model):
    shape = ["batch_size", 1, "sequence_length", "total"]
    softmax = last(model, "Softmax")
    biasing = next(node for node in model.graph.node if node.output[0] == softmax.input[0])
    biasing.input[1] = add_input(model, "bias", TensorProto.FLOAT, shape)
    return model


def with_another_reader_of_the_cache(model):
    model.graph.output.append(helper.make_tensor_value_info(add_node(model, "Tanh", "present.1.key"), 1, None))
    return model


def with_values_from_another_batch_row(model):
    """The last layer reads its values with the batch in reverse."""
    node = last(model, "Softmax")
    context = next(each for each in model.graph.node if node.output[0] in each.input)
    bounds = [helper.make_tensor(f"flip{i}", TensorProto.INT64, [1], [v]) for i, v in enumerate((-1, -(2**62), 0, -1))]
    model.graph.initializer.extend(bounds)
    model.graph.node.append(helper.make_node("Slice", [context.input[1], *(b.name for b in bounds)], ["flipped"]))
    context.input[1] = "flipped"
    return model


def with_keys_from_an_encoder(model):
    model.graph.input.append(helper.make_tensor_value_info("memory", TensorProto.FLOAT, ["batch_size", 4, "M", 16]))
    products = [node for node in model.graph.node if node.op_type == "Einsum"][-2:]
    softmax = last(model, "Softmax")
    softmax.input[0] = products[0].output[0]
    for node in products:
        node.input[1] = "memory"
    return model


def with_scores_summed_over_two_axes(model):
    """The last layer splits each head in two, and its Einsum sums over both parts. The scores stay the same."""
    scoring = [node for node in model.graph.node if node.op_type == "Einsum"][-2]
    operands, result = scoring.attribute[0].s.decode().split("->")
    scoring.attribute[0].s = f"{operands.replace(',', 'z,')}z->{result}".encode()
    scoring.input[:] = [add_node(model, "Reshape", name, [0, 0, 0, 2, 8]) for name in scoring.input]
    return model


def with_a_mask_that_fails(model):
    """The last layer's mask is multiplied by an element that lies outside a table."""
    biasing = next(node for node in model.graph.node if node.output[0] == last(model, "Softmax").input[0])
    outside = add_node(model, "Add", add_node(model, "Size", "input_ids"), 5)
    biasing.input[1] = add_node(model, "Mul", biasing.input[1], add_node(model, "Gather", np.ones(2, "f"), outside))
    return model


def on_an_image(model):
    """The rows that `at_opset` looks up in its table are the patches of an image instead."""
    del model.graph.input[:], model.graph.node[0]
    image = add_input(model, "image", TensorProto.FLOAT, ["batch_size", 3, 4, 6])
    patches = add_node(model, "Conv", image, np.ones((16, 3, 2, 2), "f"), strides=[2, 2])
    rows = add_node(model, "Reshape", patches, [0, 16, 6])
    model.graph.node.append(helper.make_node("Transpose", [rows], ["x"], perm=[0, 2, 1]))
    return model


def at_opset(opset):
    """Attention with no cache and a constant causal mask, in operators that every opset has."""
    weights = {name: numpy_helper.from_array(value, name) for name, value in _TINY.items()}
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["x"])]
    for name in "qkv":
        nodes += [
            helper.make_node("MatMul", ["x", f"w{name}"], [f"{name}0"]),
            helper.make_node("Reshape", [f"{name}0", "split"], [f"{name}1"]),
            helper.make_node("Transpose", [f"{name}1"], [name], perm=[0, 2, 3, 1] if name == "k" else [0, 2, 1, 3]),
        ]
    nodes += [
        helper.make_node("MatMul", ["q", "k"], ["scores"]),
        helper.make_node("Add", ["scores", "causal"], ["masked"]),
        helper.make_node("Softmax", ["masked"], ["weights"], "softmax", axis=3),
        helper.make_node("MatMul", ["weights", "v"], ["context"]),
        helper.make_node("Transpose", ["context"], ["turned"], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", ["turned", "join"], ["logits"]),
    ]
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch_size", 6])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch_size", 6, 16])
    graph = helper.make_graph(nodes, "tiny", [ids], [logits], list(weights.values()))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)


_RANDOM = np.random.default_rng(0)
_TINY = {name: _RANDOM.standard_normal((16, 16), np.float32) / 4 for name in ("wq", "wk", "wv")} | {
    "table": _RANDOM.standard_normal((128, 16), np.float32),
    "causal": np.triu(np.full((6, 6), -1e9, np.float32), 1),
    "split": np.array([0, 0, 2, 8]),
    "join": np.array([0, 0, 16]),
}
EINSUM = Spelling(product="einsum")
NEAR_MISSES = [
    ("not_causal", twisted("prefix")),
    ("not_causal", twisted("far_lookahead")),
    ("mask_input", edited(None, with_an_input_for_a_mask)),
    ("cross_attention", lambda: (build(PLAIN, EINSUM), with_keys_from_an_encoder(build(PLAIN, EINSUM)))),
    ("latent_attention", lambda: (build(PLAIN), build(replace(PLAIN, kv_heads=4, twist="narrow_values")))),
    ("head_size", lambda: (build(PLAIN), build(replace(PLAIN, size=12)))),
    ("head_mapping", twisted("tiled_heads")),
    ("shared_kv", edited(None, with_another_reader_of_the_cache)),
    ("cache_update", twisted("raw_cache")),
    ("weights_used", lambda: (build(SHOWN), with_summed_weights(build(SHOWN)))),
    ("score_function", twisted("relu_scores")),
    ("score_function", edited(None, softmax_over_heads)),
    ("layout", edited(None, with_values_from_another_batch_row)),
    ("no_tokens", lambda: (at_opset(14), on_an_image(at_opset(14)))),
    ("product_form", lambda: (build(PLAIN, EINSUM), with_scores_summed_over_two_axes(build(PLAIN, EINSUM)))),
    ("probe_failed", edited(None, with_a_mask_that_fails)),
    ("operator_form", edited("genai-llama", with_lengths_from_an_input)),
    ("padding_leak", twisted("ignores_padding")),
    ("padding_leak", followed_by(*SCRAMBLE)),
    ("padding_leak", followed_by(("ReduceMean", [], {"axes": [1]}))),
    ("padding_leak", followed_by(("Einsum", [], {"equation": "bsi,bsj->bij"}))),
    ("padding_leak", followed_by(("Slice", [[-1], [-(2**62)], [1], [-1]], {}))),
    ("padding_leak", followed_by(("Slice", [[0, -1], [2**62, -(2**62)], None, [1, -1]], {}))),
    ("in_loop", edited(None, in_a_loop)),
    ("precision", twisted("half_scores")),
    ("precision", edited(None, in_double)),
    ("old_opset", lambda: (at_opset(11), at_opset(10))),
    ("target_feature", lambda: (build(PLAIN), build(replace(PLAIN, softcap=3.0)))),
]


def test_every_code_has_a_near_miss():
    assert {code for code, _ in NEAR_MISSES} == set(ADVICE) - {"cache_partner"}  # which tests/package has


@pytest.mark.parametrize(("code", "pair"), NEAR_MISSES, ids=[code for code, _ in NEAR_MISSES])
def test_one_change_stops_the_fusion(code, pair):
    options = Options(target="webgpu" if code == "target_feature" else "cpu")
    working, changed = pair()
    assert all(layer.status == "fused" for layer in gqa_fuser.inspect(working, options).layers)
    refusals = [layer.refusal for layer in gqa_fuser.inspect(changed, options).layers if layer.refusal]
    # A layer that is left may read the padded tokens of an earlier one, which is then left too.
    assert refusals[-1].code == code and {refusal.code for refusal in refusals} <= {code, "padding_leak"}
    names = {node.name for node in all_nodes(changed.graph)}
    assert all(r.node in names and r.found for r in refusals)
    assert all(r.advice == ADVICE[r.code] or r.advice.startswith("It fuses") for r in refusals)


ASKED = [
    Options(),
    Options(ort_version="1.22"),
    Options(ort_version="1.32", pad_values=True),
    Options(target="webgpu", ort_version="1.32"),
    Options(target="webgpu-jsep", pad_values=False),
]


def followed(advice, options):
    """The options that the advice leads to, if it promises anything."""
    if release := re.fullmatch(r"It fuses (?:with --ort-version|for onnxruntime) ([\d.]+)(?: or later)?\.", advice):
        return [replace(options, ort_version=release[1])]
    if release := re.match(r"It fuses with --skip-padding\. So it does with --ort-version ([\d.]+),", advice):
        return [replace(options, skip_padding=True), replace(options, ort_version=release[1])]
    targets = re.fullmatch(r"It fuses for the targets? (.*)\.", advice)
    return [replace(options, target=name) for name in targets[1].split(", ")] if targets else []


@pytest.mark.parametrize(("code", "pair"), NEAR_MISSES, ids=[code for code, _ in NEAR_MISSES])
def test_advice_names_no_option_that_was_given_or_would_not_help(code, pair):
    _, changed = pair()
    for options in ASKED:
        given = [
            field.flag for field in declared_options() if getattr(options, field.name) not in (None, field.default)
        ]
        for layer in gqa_fuser.inspect(changed, options).layers:
            advice = layer.refusal.advice if layer.refusal else ""
            assert not any(flag in advice for flag in given)
            assert "--" not in advice or followed(advice, options) or "--role" in advice
            assert "--ort-version" not in (layer.refusal.found if layer.refusal else "")
            for other in followed(advice, options):
                refusal = gqa_fuser.inspect(changed, other).layers[layer.index].refusal
                assert refusal is None


def test_the_advice_for_an_encoder_names_the_release_only_where_that_helps():
    def advice(**options):
        return gqa_fuser.inspect(fixture("optimum-bert"), Options(**options)).layers[0].refusal.advice

    assert advice() == "It fuses with --skip-padding. So it does with --ort-version 1.30, but slows short texts down."
    assert gqa_fuser.fuse(fixture("optimum-bert"), options=Options(skip_padding=True)).report.ok
    assert advice(ort_version="1.24") == "It fuses for onnxruntime 1.30 or later."
    assert advice(target="webgpu") == ADVICE["not_causal"]
    assert advice(target="webgpu", ort_version="1.32") == "It fuses for the target cpu."


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("optimum-bert", "not_causal"),
        ("optimum-deepseek_v3", "latent_attention"),
        ("optimum-llama-head12", "head_size"),
    ],
)
def test_real_exports_that_do_not_fit(name, code, tmp_path):
    report = gqa_fuser.fuse(fixture(name), tmp_path / "fused.onnx").report
    assert [layer.refusal.code for layer in report.layers] == [code] * 2
    assert not report.ok and not list(tmp_path.iterdir())


def test_a_partly_fused_model_runs_and_exits_3(tmp_path):
    original, fused = save(build(replace(PLAIN, twist="tiled_heads")), tmp_path), tmp_path / "fused.onnx"
    done = command("fuse", original, "-o", fused)
    assert done.returncode == 3
    assert "Fused 1 of 2" in done.stdout and "layer 1 [head_mapping]" in done.stdout
    model = onnx.load(fused)
    assert (len(gqa_nodes(model)), op_counts(model)["Softmax"]) == (1, 1)
    found = {scenario: verdict for scenario, (verdict, _) in judge(original, fused).items()}
    assert set(found) - having("ok", found) == {"batch-chunked", "shared-buffer"} and not having("WRONG", found)


@pytest.mark.parametrize("twist", ["blocks", "far_blocks", "dilated", "anchored_window", "alibi"])
def test_an_unusual_causal_mask_becomes_a_bias_only_where_the_target_honours_one(twist):
    model = build(Variant(twist=twist))
    (layer,) = gqa_fuser.inspect(model).layers
    assert (layer.attention.mask, layer.attention.window, layer.form.attention_bias) == ("custom", None, True)
    (layer,) = gqa_fuser.inspect(model, Options(target="webgpu-jsep")).layers
    assert layer.refusal.code == "target_feature"


def test_fixed_sizes_that_the_kernel_never_takes():
    def fixed(batch):
        model = build(Variant())
        sizes = {"input_ids": [batch, 5], "position_ids": [batch, 5], "attention_mask": [batch, 8]}
        for value in model.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, sizes.get(value.name, [batch, 2, 3]), strict=False):
                dim.dim_value = size
        return model

    (layer,) = gqa_fuser.fuse(fixed(2)).report.layers
    assert layer.refusal.code == "target_feature" and "2 rows of 5 tokens after a past" in layer.refusal.found
    assert gqa_fuser.fuse(fixed(1)).report.ok
    assert gqa_fuser.fuse(fixed(2), options=Options(ort_version="1.32")).report.ok
