"""`--skip-padding`: the same values, from products that see no padding."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import fixture, having, op_counts, verdicts
from support import recent as recent_models
from support.caches import Between, Custom, Hybrid, Pair
from support.compare import SCENARIOS, outcome
from support.decoder import Decoder, open_session, script
from support.synthetic import HIDDEN

import gqa_fuser
from gqa_fuser import Options, UsageError, VerificationError
from gqa_fuser.transforms.packed import PackedOrder

SKIP = Options(skip_padding=True)
PADDED = {"left-padded", "right-padded", "gap-in-prompt"}
SCATTERED = np.array([[0, 1, 0, 1, 1, 0], [1] * 6, [0] * 5 + [1], [0] * 6])


def share(report):
    """Of the products, those that skip the padding, and all."""
    (summary,) = next(each.summary for each in report.passes if each.name == "skip_padding")
    return int(summary.split()[0]), int(summary.split()[2])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-llama", {"padding": "any"}),
        ("optimum-qwen3", {"ort_version": "1.32"}),
        ("optimum-llama-q4", {}),
        ("optimum1x-gpt_bigcode", {}),
        ("optimum116-llama-merged", {}),
        ("optimum-llama-nopast", {}),
    ],
)
def test_every_padding_gives_the_exports_logits(name, options, tmp_path):
    options = Options(skip_padding=True, verify=False, **options)
    report = gqa_fuser.fuse(fixture(name), path := tmp_path / "fused.onnx", options).report
    found = verdicts(name, path)
    assert having("ok", found) >= PADDED and not having("WRONG", found)
    skipping, products = share(report)
    assert skipping == products > 0


@pytest.mark.parametrize("name", ["dynamo-lfm2", "dynamo-gemma4"])
def test_beside_convolutions_and_shared_caches(name, tmp_path):
    options = Options(skip_padding=True, ort_version="1.32", verify=False)
    report = gqa_fuser.fuse(recent_models.recent(name), tmp_path / "fused.onnx", options).report
    found = recent_models.verdicts(name, open_session(report.output), PADDED)
    assert found["left-padded"] == "ok" and not having("WRONG", found)


def test_the_products_get_the_unpadded_tokens_only(tmp_path):
    gqa_fuser.fuse(fixture("optimum-llama"), path := tmp_path / "fused.onnx", SKIP)
    session = open_session(path, profile=tmp_path / "profile")
    Decoder(session).play(script(SCATTERED[:3], []))
    events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    shapes = [each["input_type_shape"][0]["float"] for each in events if each.get("op_name") == "MatMul"]
    assert len(shapes) >= 11 and {tuple(shape[:2]) for shape in shapes} == {(1, SCATTERED.sum())}


@pytest.mark.parametrize("options", [{}, {"do_rotary": False}, {"padding": "any"}])
def test_a_batch_can_have_more_tokens_than_the_model_has_positions(options, tmp_path):
    export, path = fixture("optimum-llama"), tmp_path / "fused.onnx"
    gqa_fuser.fuse(export, path, Options(skip_padding=True, max_positions=64, verify=False, **options))
    want, got = (Decoder(open_session(each)).play(script(np.ones((5, 16), int), []))[0] for each in (export, path))
    assert np.allclose(want, got, atol=1e-4)


@pytest.mark.parametrize("kind", ["slots", "triangle", "neighbours", "outputs", "steered", "table"])
def test_what_depends_on_a_tokens_place_sees_the_padded_batch(kind, tmp_path):
    pair = Pair(Between(kind).model(), tmp_path, skip_padding=True, do_rotary=False, verify=False)
    outputs = ["hidden.1"] if kind == "outputs" else ["logits"]
    assert pair.outcome(SCATTERED, 6, at=SCATTERED == 1, outputs=outputs, tolerance=1e-2) == "ok"


class Pooled(Custom):
    """An embedding model: the mean of the unpadded tokens, after a projection."""

    def past_length(self):
        return self.constant([0])

    def append(self, new, name, size):
        return new

    def before_head(self, x):
        op = self.op
        unpadded = op("Unsqueeze", self.float(self.mask), [2])
        total = op("ReduceSum", op("Mul", op("MatMul", x, self.matrix(HIDDEN, HIDDEN)), unpadded), [1])
        return op("Div", total, op("Max", op("ReduceSum", unpadded, [1]), 1.0))


def test_a_pooled_output(tmp_path):
    pair = Pair(Pooled().model(), tmp_path, skip_padding=True, do_rotary=False)
    assert pair.outcome(SCATTERED, 6) == "ok" and share(pair.report)[0] == 5


def test_an_encoder(tmp_path):
    options = Options(skip_padding=True, ort_version="1.32")
    report = gqa_fuser.fuse(fixture("optimum-bert"), tmp_path / "fused.onnx", options).report
    tokens = np.random.default_rng(0).integers(3, 99, SCATTERED.shape)
    feeds = {"input_ids": tokens, "attention_mask": SCATTERED, "token_type_ids": 0 * tokens}
    want, got = (open_session(path).run(None, feeds)[0] for path in (fixture("optimum-bert"), report.output))
    assert np.allclose(want[SCATTERED == 1], got[SCATTERED == 1], atol=1e-4) and share(report)[0] >= 8


def test_products_whose_padding_a_state_reads_keep_it(tmp_path):
    pair = Pair(Hybrid().model(), tmp_path, skip_padding=True, padding="any")
    skipping, products = share(pair.report)
    assert 0 < skipping < products and any("still run on the padding" in each for each in pair.report.warnings)
    assert pair.outcome(SCATTERED[:3], 6, at=SCATTERED[:3] == 1) == "ok"


class TwoRows(Custom):
    B = 2


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (fixture("dynamo-llama-nomask"), {}, "needs a mask"),
        (recent_models.recent("dynamo-llama-static"), {}, "needs a mask"),
        (TwoRows().model(), {}, "any number of rows"),
        (fixture("optimum-llama"), {"target": "webgpu", "graph_capture": True}, "sizes from the mask"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(UsageError, match=cause):
        gqa_fuser.fuse(model, options=Options(skip_padding=True, verify=False, **options))


def test_tokens_that_come_back_to_other_places_fail_verification(monkeypatch):
    restoring = PackedOrder.restoring_bs2
    monkeypatch.setattr(PackedOrder, "restoring_bs2", lambda self, compact: restoring(self, not compact))
    with pytest.raises(VerificationError, match="wrong tokens"):
        gqa_fuser.fuse(fixture("optimum-llama"), options=SKIP)


@pytest.fixture(scope="module")
def skipping():
    return gqa_fuser.fuse(fixture("optimum-qwen3"), options=SKIP).model


@pytest.mark.parametrize("again", ["same", "default", "unfuse"])
def test_it_is_read_back(skipping, again, tmp_path):
    path = tmp_path / "again.onnx"
    if again == "unfuse":
        result = gqa_fuser.unfuse(skipping, path)
    else:
        result = gqa_fuser.fuse(skipping, path, SKIP if again == "same" else None)
    assert result.report.ok and ("NonZero" in op_counts(result.model)) == (again == "same")
    assert outcome(fixture("optimum-qwen3"), open_session(path), SCENARIOS["gap-in-prompt"]) == "ok"


def test_it_is_left_if_a_move_cannot_be_found(skipping):
    model = onnx.ModelProto.FromString(skipping.SerializeToString())
    move = next(node for node in model.graph.node if node.op_type == "GatherND" and node.output[0] != "logits")
    model.graph.node.append(onnx.helper.make_node("GatherND", move.input, ["spare"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("spare", onnx.TensorProto.FLOAT, None))
    assert not gqa_fuser.inspect(model).fused


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("optimum-llama", {}),
        ("optimum-llama", {"ort_version": "1.32"}),
        ("optimum-llama", {"last_token_logits": True}),
        ("optimum-llama", {"target": "webgpu"}),
        ("optimum-gemma2", {}),
        ("optimum116-llama-merged", {}),
    ],
    ids=str,
)
def test_its_logits_are_still_sampled_from_and_measured_as_such(name, more):
    loss = gqa_fuser.fuse(fixture(name), options=Options(skip_padding=True, precision="int8", **more)).report.loss
    assert (loss.measure, loss.text) == ("KL divergence", "sampled")


@pytest.mark.parametrize("lossy", [{"precision": "int8"}, {"precision": "fp16"}, {"kv_cache": "int8"}])
def test_with_lossy_options(lossy, tmp_path):
    options = Options(skip_padding=True, verify=False, **lossy)
    gqa_fuser.fuse(fixture("optimum-llama"), path := tmp_path / "fused.onnx", options)
    session = open_session(path)
    (step,) = script(SCATTERED[:3], [])
    model = Decoder(session)
    (together,) = model.play([step])
    kept = SCATTERED[0] == 1
    (alone,) = model.play([type(step)(step.tokens[:1, kept], step.mask[:1, kept], step.positions[:1, kept])])
    assert np.allclose(together[0, kept], alone[0], atol=2e-2)
