"""Ordinary models and ordinary mistakes get a true answer, and no crash."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import fixture, gqa_nodes
from support.synthetic import HIDDEN, Variant, build
from typer.testing import CliRunner

import gqa_fuser
from gqa_fuser import InputError, Options
from gqa_fuser.cli import app


def with_constants(*values):
    model = build()
    logits = next(node for node in model.graph.node if node.output[0] == "logits")
    logits.op_type = "Mul"
    logits.input.append("twice")
    for number, value in enumerate(values):
        tensor = numpy_helper.from_array(np.float32(value), f"value{number}")
        model.graph.node.insert(0, helper.make_node("Constant", [], ["twice"], value=tensor))
    return model


def test_equal_constants_may_write_one_name():
    fused = gqa_fuser.fuse(with_constants(2, 2), options=gqa_fuser.Options(lean=False)).model
    assert len(gqa_nodes(fused)) == 1
    assert [node.op_type for node in fused.graph.node if "twice" in node.output] == ["Constant"]


def test_unequal_constants_may_not():
    with pytest.raises(InputError, match="twice"):
        gqa_fuser.fuse(with_constants(2, 3))


def test_a_decoder_in_a_loop_with_its_weights_is_refused():
    step = build().graph
    truth = helper.make_tensor_value_info("going", TensorProto.BOOL, [])
    still = helper.make_tensor_value_info("still", TensorProto.BOOL, [])
    count = helper.make_tensor_value_info("count", TensorProto.INT64, [])
    nodes = [*step.node, helper.make_node("Identity", ["going"], ["still"])]
    body = helper.make_graph(nodes, "body", [count, truth], [still, step.output[0]], step.initializer)
    loop = helper.make_node("Loop", ["steps", ""], ["all"], body=body)
    steps = numpy_helper.from_array(np.array(2), "steps")
    output = helper.make_tensor_value_info("all", TensorProto.FLOAT, None)
    graph = helper.make_graph([loop], "search", step.input, [output], [steps])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    assert [layer.refusal.code for layer in gqa_fuser.inspect(model).layers] == ["in_loop"]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["fuse", "model.onnx"], "fuse"),
        (["inspect", "model.onnx", "--padding", "left"], "inspect"),
        (["targets", "--unheard-of"], "targets"),
        (["unheard-of"], None),
        ([], None),
    ],
)
def test_the_parser_s_errors_are_json_too(words, name):
    done = CliRunner().invoke(app, [*words, "--json"])
    report = json.loads(done.stdout)
    assert done.exit_code == 2
    assert (report["command"], report["ok"], report["error"]["type"]) == (name, False, "UsageError")
    assert not CliRunner().invoke(app, words).stdout.startswith("{")


def with_learned_positions(rows):
    model = build(Variant(rotary=None))
    position, lookup = next(
        (i, node) for i, node in enumerate(model.graph.node) if node.input[-1] == "input_ids" != node.input[0]
    )
    embedded = lookup.output[0]
    lookup.output[0] = "words"
    model.graph.initializer.append(numpy_helper.from_array(np.ones((rows, HIDDEN), np.float32), "table"))
    model.graph.node.insert(position + 1, helper.make_node("Gather", ["table", "position_ids"], ["places"]))
    model.graph.node.insert(position + 2, helper.make_node("Add", ["words", "places"], [embedded]))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_learned_positions(40),
        lambda: gqa_fuser.fuse(build(), None, Options(max_positions=40, guard=False)).model,
    ],
    ids=["learned", "recorded"],
)
def test_bench_says_what_is_past_the_context(make):
    for timing in gqa_fuser.bench([make()], contexts=[39, 40], prompts=[40, 41], rounds=1).timings:
        is_past = timing.past + timing.new > 40
        assert (timing.median_ms is None) == is_past
        assert timing.detail.startswith("past the model's context") == is_past


def test_bench_stops_at_the_end_of_a_rotary_table():
    timings = gqa_fuser.bench([fixture("genai-llama")], contexts=[100_000], prompts=[], rounds=1).timings
    assert {"rotary table" in timing.detail for timing in timings} == {True}


@pytest.mark.parametrize("length", [float("nan"), -5, 2.5, "long"])
def test_a_max_length_that_is_no_length(length, tmp_path):
    folder = shutil.copytree(fixture("genai-llama").parent, tmp_path / "in")
    settings = json.loads((folder / "genai_config.json").read_text())
    settings["search"]["max_length"] = length
    (folder / "genai_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="as max_length"):
        gqa_fuser.fuse(folder, tmp_path / "out", Options(verify=False))


@pytest.mark.parametrize(
    ("attributes", "feature", "too_old"),
    [
        ({"sliding_window_cache": 1}, "window_cache", "1.28"),
        ({"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}, "quantized_cache", "1.26"),
    ],
)
def test_newer_caches_are_hazards_where_they_do_not_run(attributes, feature, too_old):
    model = onnx.load(fixture("genai-llama"))
    for node in gqa_nodes(model):
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())

    def hazards(**options):
        return {hazard.feature for hazard in gqa_fuser.inspect(model, Options(**options)).hazards}

    assert feature in hazards(target="webgpu")
    assert feature in hazards(ort_version=too_old)
    assert feature not in hazards()


def test_tensorrt_rtx_takes_the_builder_s_window_and_softcap():
    report = gqa_fuser.inspect(fixture("genai-gemma2"), Options(target="trt-rtx"))
    assert {hazard.feature for hazard in report.hazards} == {"float32"}
