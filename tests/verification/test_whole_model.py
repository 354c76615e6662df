"""`fuse` ends by comparing whole models, which catches what no layer's own check can see."""

import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic
from support import fixture
from support.edits import add_node
from support.synthetic import Variant, build, save

import gqa_fuser
from gqa_fuser import Options, VerificationError, pipeline
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.lift import model as lifting
from gqa_fuser.lower.check import LayerVerifier
from gqa_fuser.lower.nodes import projections
from gqa_fuser.verification import reduced_model, rewrite_check

KINDS_OF_WEIGHTS = [
    "optimum-llama",
    "optimum-llama-q4",
    "optimum-llama-q8",
    "optimum-gptj",
    "optimum116-llama-merged",
    "dynamo-gemma2",
    "genai-llama-int4",
    "torchscript-gpt2-ortattention",
    "torchscript-llama-bf16",
    "torchscript-llama-functions",
]


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", 0)


def test_a_leak_that_recognition_missed_stops_fuse(monkeypatch, tmp_path):
    model = build()
    shifted = add_node(model, "CumSum", "logits", np.int64(1))
    model.graph.output.append(helper.make_tensor_value_info(shifted, TensorProto.FLOAT, None))
    monkeypatch.setattr(lifting._Lifter, "note_leaks", lambda self: None)
    with pytest.raises(VerificationError, match=rf"whole model, in the scenario '.*padded.*in '{shifted}'"):
        gqa_fuser.fuse(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


class Corrupting(Rewrite):
    """Doubles the last present, which no later step reads."""

    name = "corrupting"

    def rewrite(self):
        model = self.decoder.model.copy()
        present = model.proto.graph.output[-1].name
        for node in model.proto.graph.node:
            node.output[:] = ["true" if name == present else name for name in node.output]
        model.proto.graph.node.append(helper.make_node("Add", ["true", "true"], [present]))
        return model

    def check(self, rewritten):
        pass


def test_the_presents_are_compared_too(monkeypatch):
    place = pipeline.PASSES.index(pipeline.ComparePass)
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES[:place], Corrupting, *pipeline.PASSES[place:]))
    with pytest.raises(VerificationError, match="whole model"):
        gqa_fuser.fuse(build())


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", KINDS_OF_WEIGHTS)
def test_a_large_model_is_compared_with_narrow_weights(name):
    report = gqa_fuser.fuse(fixture(name), options=Options(padding="right")).report
    assert "narrow weights agrees" in report.verification
    facts = derive(load(fixture(name)))
    weights = [
        sum(
            len(tensor.raw_data)
            for tensor in onnx.load_from_string(reduced_model.reduced_model(facts, narrow)).graph.initializer
        )
        for narrow in (False, True)
    ]
    assert weights[1] < 0.85 * weights[0]  # a fixture's quantized rows have only four blocks


@pytest.mark.usefixtures("as_if_large")
def test_narrow_weights_still_show_a_wrongly_packed_projection(monkeypatch):
    correct = projections._joined_values
    monkeypatch.setattr(projections, "_joined_values", lambda *given: correct(*given)[:, ::-1])
    monkeypatch.setattr(LayerVerifier, "verify", lambda self, plan: 0.0)
    with pytest.raises(VerificationError, match="whole model"):
        gqa_fuser.fuse(fixture("optimum-llama"))


@pytest.mark.parametrize("name", ["optimum-llama", "genai-llama-int4"])
def test_running_the_original_early_changes_no_scenario(name, monkeypatch):
    reduced = []
    reduce = rewrite_check.reduced_model
    monkeypatch.setattr(
        rewrite_check, "reduced_model", lambda *given, **named: reduced.append(1) or reduce(*given, **named)
    )
    early = gqa_fuser.fuse(fixture(name)).report.scenarios
    assert len(reduced) == 2  # so the comparison took the early session, and made none of its own for the original
    monkeypatch.setattr(pipeline, "PASSES", [each for each in pipeline.PASSES if each is not pipeline.EarlyRunPass])
    assert early and early == gqa_fuser.fuse(fixture(name)).report.scenarios


def test_no_thread_outlives_a_run_that_fails(monkeypatch):
    before = set(threading.enumerate())
    during = set()

    def fail(self, plan):
        during.update(threading.enumerate())
        raise VerificationError("wrong")

    monkeypatch.setattr(LayerVerifier, "verify", fail)
    with pytest.raises(VerificationError, match="wrong"):
        gqa_fuser.fuse(fixture("optimum-llama"))
    assert during - before and set(threading.enumerate()) <= before


def test_a_model_that_cannot_be_compared_says_so():
    model = build(Variant(twist="ignores_padding"))
    noise = add_node(model, "RandomUniformLike", "logits")
    model.graph.output.append(helper.make_tensor_value_info(noise, TensorProto.FLOAT, None))
    assert "NOT compared: 'added" in gqa_fuser.fuse(model).report.verification


def test_odd_feeds_are_among_the_scenarios():
    scenarios = gqa_fuser.fuse(fixture("dynamo-llama-anon")).report.scenarios
    statuses = {scenario.name: scenario.status for scenario in scenarios}
    assert statuses["mask values other than 0 and 1"] == "ok" and "caches of different lengths" in statuses


def test_an_unguarded_operator_gets_no_mask_that_counts_past_its_cache():
    original = fixture("genai-llama")
    names = {scenario.name for scenario in gqa_fuser.verify(original, gqa_fuser.fuse(original).model).scenarios}
    assert "a mask of one column after a past" in names
    assert names.isdisjoint({"mask values other than 0 and 1", "a mask that is wider than the tokens"})


def with_token_ids(seed):
    model = build()
    noise = np.random.default_rng(seed).standard_normal(128, np.float32) * seed
    chosen = add_node(model, "ArgMax", add_node(model, "Add", "logits", noise), axis=-1, keepdims=0)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(chosen, TensorProto.INT64, None))
    return model


def test_verify_takes_token_ids_as_the_output():
    fused = gqa_fuser.fuse(with_token_ids(0)).model
    assert gqa_fuser.verify(with_token_ids(0), fused).ok and not gqa_fuser.verify(with_token_ids(3), fused).ok


def with_ranking(seed):
    """Many tokens have nearly the same score, so rounding alone reorders some of them."""
    model = build()
    noise = np.random.default_rng(seed).standard_normal(128, np.float32) * seed
    twins = add_node(model, "Gather", "logits", np.arange(8), axis=2)
    twins = add_node(model, "Div", add_node(model, "Mul", twins, np.float32(3)), np.float32(3))
    scores = add_node(model, "Concat", twins, add_node(model, "Add", "logits", noise), axis=2)
    add_node(model, "TopK", scores, [100])
    model.graph.node[-1].output.append("ranking")
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("ranking", TensorProto.INT64, None))
    return model


def test_near_ties_in_a_ranking_may_change_places():
    fused = gqa_fuser.fuse(with_ranking(0)).model
    assert gqa_fuser.verify(with_ranking(0), fused).ok and not gqa_fuser.verify(with_ranking(1), fused).ok


def with_banned_tokens(fill, scale=1):
    model = build()
    scaled = add_node(model, "Mul", "logits", np.float32(scale))
    model.graph.output[0].name = add_node(model, "Where", np.arange(128) < 3, np.float32(fill), scaled)
    return model


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_banned_tokens_do_not_hide_the_others(fill):
    fused = gqa_fuser.fuse(with_banned_tokens(fill))
    assert "the whole model agrees" in fused.report.verification
    assert not gqa_fuser.verify(with_banned_tokens(fill, scale=1.01), fused.model).ok


def test_rounding_that_grows_with_depth_is_not_a_fault(tmp_path):
    def verification(scale):
        source = save(build(Variant(layers=24, scale=scale)), tmp_path)
        quantize_dynamic(source, tmp_path / "quantized.onnx", op_types_to_quantize=["MatMul"])
        return gqa_fuser.fuse(tmp_path / "quantized.onnx").report.verification

    # Which roundings flip depends on the processor.
    assert any("narrow weights agrees" in verification(0.5 + step / 50) for step in range(40))


def test_a_mask_that_is_built_from_the_positions_raises_on_others():
    model = build(Variant(twist="ignores_padding"))
    queries = next(node for node in model.graph.node if node.op_type == "GreaterOrEqual").input[0]
    distance = next(node for node in model.graph.node if queries in node.output)
    distance.input[0] = add_node(model, "Unsqueeze", "position_ids", [1, 3])
    statuses = {scenario.name: scenario.status for scenario in gqa_fuser.fuse(model).report.scenarios}
    assert (statuses["prompt and decode"], statuses["shifted positions"]) == ("ok", "refused")


def test_verify_drives_an_encoder_decoder():
    report = gqa_fuser.verify(fixture("optimum-whisper"), gqa_fuser.fuse(fixture("optimum-whisper")).model)
    assert report.ok and sum(scenario.status == "ok" for scenario in report.scenarios) >= 4
