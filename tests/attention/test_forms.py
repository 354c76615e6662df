"""The options and the target decide the form, and each form is exact or raises."""

import json

import numpy as np
import onnx
import pytest
from support import attributes, fixture, gqa_nodes, having, op_counts, verdicts
from support.decoder import Decoder, Step, open_session, script
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError

LLAMA = fixture("optimum-llama")
RIGHT_ONLY = {"left-padded", "gap-in-prompt"}
COUNTED_POSITIONS = {"shifted-positions", "restarted-positions"}


def fused(name, tmp_path, **options):
    result = gqa_fuser.fuse(fixture(name), path := tmp_path / "fused.onnx", Options(**options))
    return result.report, result.model, path


def projections(model, node):
    """The products with a weight that are nearest before the node's Q, K and V."""
    producers = {name: each for each in model.graph.node for name in each.output}
    found, pending = {}, list(filter(None, node.input[:3]))
    while pending:
        producer = producers[pending.pop()]
        if producer.op_type.startswith("MatMul"):
            found[producer.name] = producer
        else:
            pending.append(next(name for name in producer.input if name in producers))
    return list(found.values())


def run(path, steps):
    return Decoder(open_session(path)).play(steps)


@pytest.mark.parametrize(
    ("options", "packed", "do_rotary", "refused"),
    [
        ({}, True, False, set()),
        ({"packed_qkv": False}, False, False, set()),
        ({"padding": "right"}, True, True, RIGHT_ONLY | COUNTED_POSITIONS),
        ({"do_rotary": True, "packed_qkv": False}, False, True, COUNTED_POSITIONS),
        ({"padding": "right", "do_rotary": False}, True, False, RIGHT_ONLY),
        ({"target": "portable"}, False, False, set()),
    ],
)
def test_each_form(options, packed, do_rotary, refused, tmp_path):
    report, model, path = fused("optimum-llama", tmp_path, **options)
    for node in gqa_nodes(model):
        assert len(projections(model, node)) == (1 if packed else 3)
        assert attributes(node) == {"num_heads": 4, "kv_num_heads": 2} | ({"do_rotary": 1} if do_rotary else {})
        assert (node.input[1] == "") == (packed and do_rotary) and node.input[-1]
    assert len({tuple(node.input[5:]) for node in gqa_nodes(model)}) == 1
    found = verdicts("optimum-llama", path)
    assert set(found) - having("ok", found) == having("refused", found) == refused | {"batch-chunked"}
    codes = {each.code for each in report.restrictions}
    assert ("right_padding" in codes, "positions" in codes) == (refused >= RIGHT_ONLY, do_rotary)


@pytest.mark.parametrize(
    ("name", "product"),
    [("optimum-phi", "MatMul"), ("optimum-llama-q4", "MatMulNBits"), ("optimum-llama-q8", "MatMulInteger")],
)
def test_biased_and_quantized_projections_are_packed(name, product, tmp_path):
    report, model, _ = fused(name, tmp_path, padding="right")
    assert all(layer.form.packed_qkv for layer in report.layers)
    assert op_counts(model)[product] <= op_counts(onnx.load(fixture(name)))[product] - 4
    assert all(node.input[1] == "" for node in gqa_nodes(model))


def test_a_bias_that_is_an_alias_of_another_is_packed():
    model = onnx.load(fixture("optimum-phi"))
    value = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("0.self_attn.v_proj.bias"))
    model.graph.node.append(onnx.helper.make_node("Identity", [value.name.replace("v_proj", "k_proj")], [value.name]))
    model.graph.initializer.remove(value)
    assert all(layer.form.packed_qkv for layer in gqa_fuser.fuse(model).report.layers)


def test_projections_that_are_quantized_differently_stay_apart():
    model = onnx.load(fixture("optimum-llama-q4"))
    key = next(node for node in model.graph.node if "layers.0" in node.name and "k_proj" in node.name)
    for attribute in [each for each in key.attribute if each.name == "accuracy_level"]:
        key.attribute.remove(attribute)
    key.attribute.append(onnx.helper.make_attribute("accuracy_level", 2))
    first, second = gqa_fuser.fuse(model).report.layers
    assert (first.form.packed_qkv, second.form.packed_qkv) == (False, True)
    assert "differ in quantization" in first.notes[0]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"padding": "any", "do_rotary": True}, "--padding any --no-do-rotary, or --padding compact --do-rotary"),
        ({"target": "webgpu-jsep", "padding": "any"}, "silently ignores the attention_bias input. Use --padding right"),
        ({"target": "webgpu-jsep", "do_rotary": True}, "Use --no-do-rotary"),
        ({"target": "dml", "packed_qkv": True}, "Use --no-packed-qkv"),
        ({"target": "webgpu-jsep", "ort_version": "1.20"}, "No form of GroupQueryAttention is right"),
        ({"ort_version": "1.21", "padding": "any"}, "Use --padding right"),
        ({"ort_version": "1.19"}, "No form was tested"),
        ({"ort_version": "new"}, "Write it like 1.24"),
        ({"target": "cuda"}, "Export it in float16"),
        ({"target": "tpu"}, "Choose one of: cpu, cuda"),
        ({"padding": "left"}, "--padding is any, compact or right"),
        ({"max_positions": 0}, "must be from 1"),
        ({"layout": "genai"}, "writes a folder"),
    ],
)
def test_a_form_that_cannot_be_exact_is_a_usage_error(options, advice, tmp_path):
    with pytest.raises(UsageError, match=advice):
        gqa_fuser.fuse(LLAMA, tmp_path / "fused.onnx", Options(**options))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (script(np.array([[0, 1, 1]]), []), r"\[right_padding\]: attention_mask may .* --padding any"),
        (script(np.array([[1, 1, 1]]), [], offset=5), r"\[positions\]: .* --no-do-rotary"),
        (script(np.ones((1, 16), np.int64), [1]), r"\[max_positions\]: positions must be from 0 to 15"),
        ([Step(np.ones((1, 3)), np.ones((1, 5)), np.arange(3)[None])], r"\[mask_width\]"),
    ],
)
def test_a_guard_says_what_to_do(steps, message, tmp_path):
    *_, path = fused("optimum-llama", tmp_path, padding="right", max_positions=16)
    assert np.isfinite(run(path, script(np.ones((1, 15), np.int64), [1]))[-1]).all()
    with pytest.raises(Exception, match=message):
        run(path, steps)


def test_without_guards_the_report_says_that_nothing_raises(tmp_path):
    report, model, path = fused("optimum-llama", tmp_path, padding="right", guard=False)
    assert not any("guard" in node.name for node in model.graph.node)
    assert {each.code for each in report.restrictions if each.enforced} == {"batch_chunk"}
    assert having("WRONG", verdicts("optimum-llama", path)) == RIGHT_ONLY | {"restarted-positions"}


def test_the_bound_comes_from_the_option_then_the_config_then_the_default():
    def bound(model, **options):
        report = gqa_fuser.inspect(model, Options(**options))
        return report.max_positions, report.max_positions_source

    configured = json.loads(LLAMA.with_name("config.json").read_text())["max_position_embeddings"]
    assert bound(LLAMA) == (None, None)
    assert bound(LLAMA, max_positions=77) == (77, "--max-positions")
    assert bound(LLAMA, padding="right") == (configured, "config.json")
    assert bound(onnx.load(LLAMA), padding="right") == (32768, "the default")
    assert bound(fixture("optimum-gptj"), max_positions=10**6)[1] == "the graph's own table"


def test_a_position_past_the_table_raises_outside_the_node_too(tmp_path):
    *_, path = fused("optimum-llama", tmp_path, max_positions=16)
    steps = script(np.ones((1, 3), np.int64), [], offset=13)
    np.testing.assert_allclose(run(path, steps), run(LLAMA, steps), atol=1e-4)
    with pytest.raises(Exception, match="max_positions"):
        run(path, script(np.ones((1, 3), np.int64), [], offset=14))


def test_the_default_form_has_no_bound(tmp_path):
    *_, path = fused("optimum-llama", tmp_path)
    steps = script(np.ones((1, 5), np.int64), [1], offset=3_000_000)
    np.testing.assert_allclose(run(path, steps)[1], run(LLAMA, steps)[1], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "size", "releases"),
    [
        ({}, 8, ("1.22", None)),
        ({"padding": "right"}, 8, ("1.24", None)),
        ({"padding": "right", "ort_version": "1.23"}, 7, ("1.20", "1.23")),
    ],
)
def test_the_window_follows_the_release(options, size, releases, tmp_path):
    report, model, _ = fused("optimum-mistral", tmp_path, **options)
    assert {attributes(node)["local_window_size"] for node in gqa_nodes(model)} == {size}
    record = json.loads({entry.key: entry.value for entry in model.metadata_props}["gqa_fuser"])
    assert (report.oldest_onnxruntime, report.newest_onnxruntime) == releases
    assert (record["oldest_onnxruntime"], record["newest_onnxruntime"]) == releases


@pytest.mark.parametrize("padding", ["any", "right"])
def test_onnxruntime_1_32_takes_chunks_in_a_batch(padding, tmp_path):
    report, _, path = fused("optimum-llama", tmp_path, ort_version="1.32", padding=padding)
    found = verdicts("optimum-llama", path)
    assert found["batch-chunked"] == "ok" and not having("WRONG", found)
    assert report.oldest_onnxruntime == "1.32" and "batch_chunk" not in {each.code for each in report.restrictions}


@pytest.mark.parametrize(
    ("target", "padding", "packed", "do_rotary", "inputs"),
    [
        ("CPUExecutionProvider", "any", True, False, 11),
        ("CUDAExecutionProvider", "compact", True, True, 9),
        ("trt-rtx", "compact", True, True, 9),
        ("DmlExecutionProvider", "compact", False, False, 7),
        ("WebGpuExecutionProvider", "any", True, False, 11),
        ("webgpu-jsep", "compact", False, False, 7),
        ("portable", "compact", False, False, 7),
    ],
)
def test_each_targets_default(target, padding, packed, do_rotary, inputs, tmp_path):
    report, model, path = fused("optimum-llama-fp16", tmp_path, target=target)
    assert {(f.padding, f.packed_qkv, f.do_rotary) for f in (layer.form for layer in report.layers)} == {
        (padding, packed, do_rotary)
    }
    assert {len(node.input) for node in gqa_nodes(model)} == {inputs}
    assert not gqa_fuser.inspect(path, Options(target=target)).hazards
    assert gqa_fuser.verify(fixture("optimum-llama-fp16"), path).ok
    assert any("read, not run" in warning for warning in report.warnings) == (
        report.target in ("cuda", "trt-rtx", "dml")
    )


@pytest.mark.parametrize(
    ("variant", "target"),
    [
        (Variant(softcap=3.0), "webgpu"),
        (Variant(window=5), "webgpu-jsep"),
        (Variant(sinks=True), "webgpu-jsep"),
        (Variant(window=5), "portable"),
    ],
)
def test_a_feature_that_the_target_ignores_is_never_emitted(variant, target):
    result = gqa_fuser.fuse(build(variant), options=Options(target=target))
    assert [layer.refusal.code for layer in result.report.layers] == ["target_feature"]
    assert not gqa_nodes(result.model)


def test_cuda_gets_no_rotary_node_for_its_optimizer_to_fold(tmp_path):
    _, model, path = fused("optimum-llama-fp16", tmp_path, target="cuda", do_rotary=False)
    assert "RotaryEmbedding" not in op_counts(model)
    assert {"single", "shifted-positions"} <= having("ok", verdicts("optimum-llama-fp16", path))


@pytest.mark.parametrize("name", ["optimum-llama", "dynamo-llama-embeds", "optimum116-llama-merged", "genai-llama"])
def test_last_token_logits_are_each_rows_last_unpadded_token(name, tmp_path):
    _, model, path = fused(name, tmp_path, last_token_logits=True)
    assert model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    steps = script(np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]), [1])
    before, after = (Decoder(open_session(each), 16).play(steps) for each in (fixture(name), path))
    for whole, only, last in zip(before, after, ([4, 1], [0, 0]), strict=True):
        np.testing.assert_allclose(only, whole[[0, 1], last][:, None], atol=2e-4)
    assert gqa_fuser.verify(fixture(name), path).ok


def test_last_token_logits_need_a_head():
    model = build()
    logits = next(node for node in model.graph.node if node.output[0] == "logits")
    logits.op_type = "Relu"
    with pytest.raises(UsageError, match="Leave the option out"):
        gqa_fuser.fuse(model, options=Options(last_token_logits=True))
