"""Models of the builder, and gqa-fuser's own, become standard ones that compute the same."""

import json

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import fixture, having, op_counts, verdicts
from support.callers import Loop
from support.compare import SCENARIOS, logits, outcomes
from support.decoder import Decoder, Step, open_session, script
from support.edits import add_input, add_node
from support.released import RELEASED
from support.standard import assert_standard, builder_model

import gqa_fuser
from gqa_fuser import Options

BUILT = ["genai-llama", "genai-gemma2", "genai08-llama", "genai08-llama-mha-fp32-cuda"]
PADDED = ["single", "chunked", "batch-chunked", "right-padded", "left-padded", "gap-in-prompt"]


def unfused(model, folder, **options):
    report = gqa_fuser.unfuse(model, path := folder / "unfused.onnx", **options).report
    assert report.ok and report.verified and not report.remaining
    assert_standard(onnx.load(path))
    return path


@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize("name", BUILT)
def test_a_builder_model_agrees_with_its_input(name, opset, tmp_path):
    found = verdicts(name, path := unfused(fixture(name), tmp_path, opset=opset))
    assert {"single", "long", "batch", "right-padded"} <= having("ok", found)
    assert having("WRONG", found) <= {"left-padded", "gap-in-prompt"}  # where it is the input that is wrong
    assert found["shared-buffer"] == "refused"
    before, after = onnx.load(fixture(name)).graph, onnx.load(path).graph
    assert [each.name for each in (*after.input, *after.output)] == [e.name for e in (*before.input, *before.output)]


def test_opset_23_has_the_standard_operators_but_for_a_softcap():
    counts = op_counts(gqa_fuser.unfuse(fixture("genai-llama"), opset=23, verify=False).model)
    assert [counts[op] for op in ("Attention", "RotaryEmbedding", "RMSNormalization", "Softmax")] == [2, 4, 5, 0]
    counts = op_counts(gqa_fuser.unfuse(fixture("genai-gemma2"), opset=23, verify=False).model)
    assert (counts["Attention"], counts["Softmax"]) == (0, 2)


def test_a_left_padded_row_gets_what_it_gets_alone(tmp_path):
    report = gqa_fuser.unfuse(fixture("genai-gemma2"), path := tmp_path / "m.onnx", verify=False).report
    assert "wrong on left padding" in report.warnings[0]
    steps = script(np.array([[0] * 4 + [1] * 9]), [1, 1])
    cuts = [slice(4, None), slice(None), slice(None)]
    row = [Step(s.tokens[:, cut], s.mask[:, 4:], s.positions[:, cut]) for s, cut in zip(steps, cuts, strict=True)]
    alone = logits(open_session(fixture("genai-gemma2")), row)
    np.testing.assert_allclose(logits(open_session(path), steps), alone, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "opset"),
    [
        ("optimum-llama", Options(), None),
        ("optimum-mistral", Options(padding="right", ort_version="1.23"), 23),
        ("optimum-gptj", Options(padding="right"), 23),
        ("optimum-gptj", Options(target="portable"), None),
        ("optimum-gpt_oss", Options(padding="right", ort_version="1.32"), 23),
        ("optimum-qwen3", Options(target="webgpu", ort_version="1.31", do_rotary=True), None),
        ("optimum-bloom", Options(), 23),
        ("torchscript-llama-functions", Options(), 23),
    ],
)
def test_a_fused_model_takes_again_what_its_export_took(name, options, opset, tmp_path):
    gqa_fuser.fuse(fixture(name), fused := tmp_path / "fused.onnx", Options(**vars(options) | {"verify": False}))
    path = unfused(fused, tmp_path, opset=opset)
    assert outcomes(fixture(name), open_session(path), PADDED) == dict.fromkeys(PADDED, "ok")
    assert b"gqa-fuser guard" not in path.read_bytes()
    records = [json.loads(entry.value) for entry in onnx.load(path).metadata_props if entry.key == "gqa_fuser"]
    assert all(record["short_masks"] and not (record["layers"] or record["target"]) for record in records)


def test_a_mask_of_one_column_is_no_shared_buffer_after_a_round_trip():
    model = gqa_fuser.fuse(fixture("optimum1x-llama"), options=Options(verify=False)).model
    again = Loop(gqa_fuser.fuse(gqa_fuser.unfuse(model, verify=False).model).model)
    Loop(onnx.load(fixture("optimum1x-llama"))).start(1, 4).step([[1]], 1)
    with pytest.raises(Exception, match="spare_slots"):
        again.start(1, 4).step([[1]], 1)


@pytest.mark.parametrize("opset", [None, 23])
def test_float16_stays_finite_on_left_padding(opset, tmp_path):
    name = "optimum-llama-fp16"
    gqa_fuser.fuse(fixture(name), fused := tmp_path / "fused.onnx", Options(target="cuda", verify=False))
    session = open_session(unfused(fused, tmp_path, opset=opset))
    assert outcomes(fixture(name), session, ["left-padded"], tolerance=2e-2) == {"left-padded": "ok"}
    assert all(np.isfinite(each).all() for each in Decoder(session).play(SCENARIOS["left-padded"]))


@pytest.mark.parametrize("name", ["llama-right", "llama-unguarded", "merged-right", "mistral-right-1.23"])
def test_a_released_model_is_unfused(name, tmp_path):
    model = RELEASED[f"ffd6c70-{name}"]
    session = open_session(unfused(model.path, tmp_path, opset=23))
    names = ["single", "right-padded-prompt", "left-padded"]
    assert outcomes(fixture(model.original), session, names) == dict.fromkeys(names, "ok")


def test_a_position_outside_the_table_still_raises():
    fused = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(target="portable", verify=False))
    result = gqa_fuser.unfuse(fused.model, verify=False)
    assert {each.code: each.enforced for each in result.report.restrictions}["max_positions"]
    with pytest.raises(Exception, match=r"\[max_positions\]"):
        Loop(result.model).step([[1] * 2], 2, position_ids=[[-2, -1]])


def test_a_cached_branch_that_took_one_token_still_raises_on_several(tmp_path):
    """The export lets them see each other, so a causal result would not be the export's."""
    session = open_session(unfused(RELEASED["ffd6c70-merged-right"].path, tmp_path))
    row = np.ones((1, 6), np.int64)
    one_by_one = logits(open_session(fixture("optimum116-llama-merged")), script(row, [1] * 4))
    np.testing.assert_allclose(logits(session, script(row, [1] * 4)), one_by_one, atol=1e-4)
    with pytest.raises(Exception, match="one_token"):
        logits(session, script(row, [4]))


def test_an_unfused_model_can_be_fused_again(tmp_path):
    report = gqa_fuser.fuse(unfused(fixture("genai-llama"), tmp_path)).report
    assert report.ok and report.fused == 2 and all(layer.form.compact_cache for layer in report.layers)


@pytest.mark.parametrize("opset", [None, 23])
def test_the_reference_runtime_agrees(opset):
    model = gqa_fuser.unfuse(fixture("genai-llama"), opset=opset, verify=False).model
    decoder = Decoder(open_session(fixture("genai-llama")), 16)
    decoder.reset(2)
    for step in SCENARIOS["batch"]:
        (found,) = ReferenceEvaluator(model).run(["logits"], decoder.feeds(step))
        np.testing.assert_allclose(found, decoder.run(step), atol=1e-4)


@pytest.mark.parametrize("opset", [None, 23])
def test_scores_beyond_float16_stay_finite(opset, tmp_path):
    model = gqa_fuser.fuse(fixture("optimum-llama-fp16"), options=Options(packed_qkv=False, verify=False)).model
    first = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    first.input[:2] = [add_node(model, "Mul", name, np.float16(200)) for name in first.input[:2]]
    result = gqa_fuser.unfuse(model, path := tmp_path / "unfused.onnx", opset=opset, verify=False)
    assert not result.report.remaining and np.isfinite(logits(open_session(path), SCENARIOS["single"])).all()


def test_a_recurrent_state_rules_padding_out():
    model = builder_model("genai-llama")
    head = next(node for node in model.graph.node if "logits" in node.output)
    state = add_input(model, "state", onnx.TensorProto.FLOAT, ["batch_size", 1, 64])
    hidden = head.input[0]
    head.input[0] = add_node(model, "Add", hidden, state)
    last = add_node(model, "Slice", head.input[0], [-1], [2**31], [1])
    model.graph.output.append(onnx.helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, ["batch_size", 1, 64]))
    report = gqa_fuser.unfuse(model).report
    assert report.verified and "padded_state" in {each.code for each in report.restrictions if each.enforced}
    assert {each.name: each.status for each in report.scenarios}["right-padded batch"] == "refused"
    assert "padded_state" not in {each.code for each in gqa_fuser.unfuse(fixture("genai-llama")).report.restrictions}
