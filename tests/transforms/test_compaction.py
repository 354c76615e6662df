"""`--padding compact`: every mask, with no bias."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import MANIFEST, fixture, folder_fixture, gqa_nodes, having, op_counts, require_modules, verdicts
from support.caches import Between, Pair
from support.compare import SCENARIOS, outcome
from support.decoder import open_session
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options

COMPACT = Options(padding="compact")
PADDED = {"left-padded", "right-padded", "gap-in-prompt"}
SCATTERED = np.array([[0, 1, 0, 1, 1, 0], [1] * 6, [0] * 5 + [1], [0] * 6])


def moves(report):
    (summary,) = next(each.summary for each in report.passes if each.name == "compaction")
    return int(summary.split()[-2])


@pytest.mark.parametrize("target", ["cuda", "trt-rtx", "webgpu", "webgpu-jsep"])
def test_every_target_takes_every_padding_without_a_bias(target, tmp_path):
    name = "optimum-llama-fp16"
    result = gqa_fuser.fuse(fixture(name), path := tmp_path / "fused.onnx", Options(target=target, padding="compact"))
    assert all(len(node.input) <= 9 for node in gqa_nodes(result.model))
    found = verdicts(name, path)
    assert having("ok", found) >= PADDED and not having("WRONG", found)


@pytest.mark.parametrize(
    "name",
    [
        "optimum-qwen3",
        "optimum1x-gpt_bigcode",
        "optimum116-llama-merged",
        "optimum-llama-nopast",
        "torchscript-llama-functions",
    ],
)
def test_other_exports(name, tmp_path):
    report = gqa_fuser.fuse(fixture(name), path := tmp_path / "fused.onnx", COMPACT).report
    found = verdicts(name, path)
    assert report.fused >= MANIFEST[name]["attention_layers"]
    assert having("ok", found) >= PADDED and not having("WRONG", found)


@pytest.mark.parametrize("do_rotary", [True, False])
def test_the_tokens_move_once_for_the_whole_model(do_rotary):
    options = Options(padding="compact", do_rotary=do_rotary, verify=False)
    counts = {moves(gqa_fuser.fuse(build(Variant(layers=n)), options=options).report) for n in (2, 5)}
    assert counts == {2 if do_rotary else 3}  # the positions move too


@pytest.mark.parametrize("kind", ["slots", "triangle", "neighbours", "outputs", "steered", "table"])
def test_what_depends_on_the_order_sees_the_original_one(kind, tmp_path):
    pair = Pair(Between(kind).model(), tmp_path, padding="compact", do_rotary=False, verify=False)
    outputs = ["hidden.1"] if kind == "outputs" else ["logits"]
    assert pair.outcome(SCATTERED, 6, at=SCATTERED == 1, outputs=outputs, tolerance=1e-2) == "ok"


def test_padding_in_a_later_step(tmp_path):
    gqa_fuser.fuse(
        fixture("optimum-llama"), path := tmp_path / "fused.onnx", Options(padding="compact", ort_version="1.32")
    )
    mask = np.array([[1, 0, 1, 0, 1, 1, 0, 0, 1], [0, 0, 0, 0, 0, 1, 1, 1, 1]])
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    step = type(SCENARIOS["single"][0])
    steps = [step(positions[:, a:b] + 5, mask[:, :b], positions[:, a:b]) for a, b in ((0, 3), (3, 7), (7, 8), (8, 9))]
    assert outcome(fixture("optimum-llama"), open_session(path), steps) == "ok"


def test_a_window_that_counts_padding_takes_it_on_the_left_only(tmp_path):
    gqa_fuser.fuse(fixture("optimum-mistral"), path := tmp_path / "fused.onnx", COMPACT)
    found = [outcome(fixture("optimum-mistral"), open_session(path), SCENARIOS[name]) for name in sorted(PADDED)]
    assert found == ["window_gap", "ok", "window_gap"]


@pytest.mark.parametrize(("do_rotary", "left"), [(None, "ok"), (True, "positions")])
def test_positions_that_count_padding_stay_outside_the_node_unless_asked(do_rotary, left, tmp_path):
    onnx.save(build(Variant(position_ids=False)), original := tmp_path / "original.onnx")
    options = Options(padding="compact", do_rotary=do_rotary)
    report = gqa_fuser.fuse(original, path := tmp_path / "fused.onnx", options).report
    assert report.layers[0].form.do_rotary == bool(do_rotary)
    assert outcome(original, open_session(path), SCENARIOS["left-padded"]) == left


@pytest.fixture(scope="module")
def compact():
    return gqa_fuser.fuse(fixture("optimum-qwen3"), options=Options(padding="compact", last_token_logits=True)).model


def test_it_is_read_back(compact):
    again = gqa_fuser.fuse(compact, options=COMPACT)
    assert {layer.status for layer in again.report.layers} == {"kept"} and op_counts(again.model) == op_counts(compact)
    for other in (gqa_fuser.fuse(compact).model, gqa_fuser.unfuse(compact).model):
        assert "ScatterElements" not in op_counts(other)
        scenarios = gqa_fuser.verify(fixture("optimum-qwen3"), other).scenarios
        assert {each.status for each in scenarios if "left" in each.name or "gaps" in each.name} == {"ok"}


@pytest.mark.parametrize("damage", ["record", "move"])
def test_it_is_left_if_its_moves_cannot_be_found(compact, damage):
    model = onnx.ModelProto.FromString(compact.SerializeToString())
    if damage == "record":
        del model.metadata_props[:]
    else:
        move = next(node for node in model.graph.node if node.output[0].endswith("/moved"))
        model.graph.node.append(onnx.helper.make_node("Cast", [move.input[0]], ["same"], to=TensorProto.FLOAT))
        move.input[0] = "same"
    assert {layer.refusal.code for layer in gqa_fuser.inspect(model).layers} == {"operator_form"}
    assert "com.microsoft.GroupQueryAttention" not in gqa_fuser.unfuse(model).report.replaced


def test_no_layer_is_written_again_unless_all_can_be(compact):
    model = onnx.ModelProto.FromString(compact.SerializeToString())
    model.graph.node.append(onnx.helper.make_node("ReduceMax", ["present.0.key"], ["largest"], keepdims=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info("largest", TensorProto.FLOAT, []))
    result = gqa_fuser.fuse(model, options=COMPACT)
    assert not result.report.fused and op_counts(result.model) == op_counts(model)


def test_a_graph_for_the_prompt_and_one_for_later_steps(tmp_path):
    options = Options(padding="compact", shared_buffer=True)
    report = gqa_fuser.fuse(folder_fixture("hf-llama"), first := tmp_path / "first", options).report
    assert report.ok and any("presents lack its padding" in each.message for each in report.restrictions)
    assert {layer.status for layer in gqa_fuser.inspect(first, options).layers} == {"kept"}
    with pytest.raises(gqa_fuser.UsageError, match="cache"):
        gqa_fuser.unfuse(first, tmp_path / "half", only=("prefill*",), verify=False)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_it_survives_onnxslim(target, tmp_path):
    require_modules("onnxslim")
    import onnxslim

    export = fixture("optimum-llama-fp16")
    model = gqa_fuser.fuse(export, options=Options(target=target, padding="compact", verify=False)).model
    onnx.save(onnxslim.slim(model), path := tmp_path / "slim.onnx")
    found = [
        outcome(export, open_session(path), SCENARIOS[name], 3e-2) for name in ("left-padded", "restarted-positions")
    ]
    assert found == ["ok", "positions"]
