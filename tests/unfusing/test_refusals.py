"""One edit to a model that unfuses has to stop it, and a fault in the rewrite has to fail verification."""

import json
import shutil

import numpy as np
import onnx
import pytest
from support import fixture, gqa_nodes, op_counts
from support.edits import add_node, redirect
from support.standard import builder_model

import gqa_fuser
from gqa_fuser import Options, UsageError, VerificationError
from gqa_fuser.analysis.derive import derive
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.gqa import GqaDecomposer
from gqa_fuser.files.read import load
from gqa_fuser.graph.build import Builder
from gqa_fuser.verification import reduced_model

GQA = "com.microsoft.GroupQueryAttention"


def reasons(model, **options):
    """Why GroupQueryAttention stays. The norms go all the same."""
    result = gqa_fuser.unfuse(model, **options)
    report = result.report
    assert not report.ok and report.remaining == {GQA: 2} and op_counts(result.model)["GroupQueryAttention"] == 2
    return [each.reason for each in report.left]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"smooth_softmax": 1}, "the attribute smooth_softmax"),
        ({"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}, "a quantized cache"),
        ({"causal": 0, "local_window_size": 8}, "causal=0 and a window"),
        ({"softcap": -2.0}, "a negative scale or softcap"),
        ({"local_window_size": 0}, "local_window_size=0"),
        ({"rotary_interleaved": 2}, "rotary_interleaved=2"),
        ({"sliding_window_cache": 1, "local_window_size": 8}, "the attribute sliding_window_cache"),
    ],
)
def test_a_form_that_is_not_understood_is_left(attributes, reason):
    assert reasons(builder_model(**attributes), verify=False) == [f"GroupQueryAttention with {reason}"] * 2


def test_one_layer_that_stays_keeps_the_others():
    own, other = reasons(builder_model(layers=slice(1, 2), smooth_softmax=1))
    assert "smooth_softmax" in own and other == "another GroupQueryAttention node has to stay"


def test_scores_that_are_an_output_keep_the_node():
    model = builder_model(layers=slice(1), qk_output=1)
    gqa_nodes(model)[0].output.append("scores")
    model.graph.output.append(onnx.helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, None))
    assert "outputs its scores" in reasons(model, verify=False)[0]


def test_lengths_that_are_no_count_of_the_mask_are_left():
    model = builder_model()
    redirect(model, gqa_nodes(model)[0].input[5], lambda old: add_node(model, "Min", old, np.int32(4096)))
    assert "seqlens_k" in reasons(model, verify=False)[0]


def test_a_layer_that_borrows_another_layers_cache_is_spelled_out():
    model = builder_model()
    owner, borrower = gqa_nodes(model)
    packed = borrower.input[0]
    empty = add_node(model, "Slice", packed, [0, 0], [0, 32], [1, 2])
    borrower.input[:5] = [add_node(model, "Slice", packed, [0], [64], [2]), empty, empty, *owner.output[1:]]
    del borrower.output[1:], model.graph.output[2], model.graph.output[-1]
    report = gqa_fuser.unfuse(model).report
    assert report.ok and report.replaced["com.microsoft.GroupQueryAttention"] == 2


def test_a_buffer_of_fixed_size_is_left():
    model = builder_model()
    for value in (*model.graph.input[2:], *model.graph.output[1:]):
        value.type.tensor_type.shape.dim[2].dim_value = 64
    assert "fixed at 64 slots" in reasons(model, verify=False)[0]


def test_a_table_that_a_provider_option_splits_is_left(tmp_path):
    folder = shutil.copytree(fixture("genai-llama").parent, tmp_path / "in")
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [
        {"webgpu": {"multiRotaryCacheConcatOffset": "32"}}
    ]
    (folder / "genai_config.json").write_text(json.dumps(config))
    assert "two stacked ones" in reasons(folder, verify=False)[0]


def test_a_node_whose_record_is_lost_is_left():
    options = Options(padding="right", verify=False)
    model = gqa_fuser.fuse(fixture("optimum-mistral"), options=options).model
    del model.metadata_props[:]
    assert "another tool has dropped" in reasons(model)[0]


def test_experts_remain_and_the_layers_after_them_are_unfused():
    model = builder_model()
    random = np.random.default_rng(0)
    router, up, down = (random.normal(0, 0.1, s).astype(np.float32) for s in [(64, 2), (2, 64, 64), (2, 64, 64)])

    def experts(hidden):
        routes = add_node(model, "Reshape", add_node(model, "MatMul", hidden, router), [-1, 2])
        return add_node(model, "MoE", hidden, routes, up, np.zeros((2, 64), np.float32), down, domain="com.microsoft")

    redirect(model, next(node for node in model.graph.node if "down_proj" in node.name).output[0], experts)
    report = gqa_fuser.unfuse(model).report
    assert report.verified and not report.ok and report.remaining == {"com.microsoft.MoE": 1}
    assert [each.reason for each in report.left] == ["gqa-fuser has no decomposition of MoE"]


@pytest.mark.parametrize(
    ("opset", "message"),
    [(10, "must be from 11 to"), (99, "must be from 11 to"), (18, "cannot lower"), ("23", "must be a whole number")],
)
def test_an_opset_that_cannot_be_had(opset, message):
    with pytest.raises(UsageError, match=message):
        gqa_fuser.unfuse(fixture("genai-llama"), opset=opset)


def _changed(owner, name, change):
    right = getattr(owner, name)
    return owner, name, lambda *arguments: change(right, *arguments)


FAULTS = {
    "a wider window": _changed(Decomposition, "window", lambda right, e, distance, keys: right(e, distance, keys + 1)),
    "padding is seen": _changed(Decomposition, "key_padding", lambda right, e, mask: e.causal(e.b.argument(0))),
    "a window over slots": _changed(
        GqaDecomposer, "_distance_in_tokens", lambda _, s: s._e.distance(s._past, s._new, s._total)
    ),
    "other rotary pairs": _changed(Builder, "rotate", lambda right, *given: right(*given[:-1], True)),
    "another epsilon": _changed(Builder, "root_mean_square", lambda right, b, x, axes, _: right(b, x, axes, 0.1)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_verification_and_nothing_is_written(fault, monkeypatch, tmp_path):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(VerificationError, match="Verification failed for the whole model"):
        gqa_fuser.unfuse(fixture("genai-gemma2"), tmp_path / "out")
    assert not list(tmp_path.iterdir())
    onnx.checker.check_model(gqa_fuser.unfuse(fixture("genai-gemma2"), verify=False).model)


@pytest.mark.parametrize("opset", [None, 23])
def test_a_large_model_is_compared_with_narrow_weights(opset, monkeypatch):
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", 0)
    assert "narrow weights agrees" in gqa_fuser.unfuse(fixture("genai-gemma2"), opset=opset).report.verification
    monkeypatch.setattr(*FAULTS["a wider window"])
    with pytest.raises(VerificationError):
        gqa_fuser.unfuse(fixture("genai-gemma2"), opset=opset)


def test_embeddings_that_are_the_transposed_head_are_made_narrow_too(monkeypatch):
    model = builder_model()
    head = next(node for node in model.graph.node if "logits" in node.output).input[1]
    lookup = next(node for node in model.graph.node if node.op_type == "Gather" and "input_ids" in node.input)
    redirect(model, lookup.input[0], lambda _: add_node(model, "Transpose", head, perm=[1, 0]))
    narrow = onnx.load_from_string(reduced_model.reduced_model(derive(load(model)), narrow=True))
    assert head not in {tensor.name for tensor in narrow.graph.initializer}
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", 0)
    assert "narrow weights agrees" in gqa_fuser.unfuse(model).report.verification
