"""Each of the smaller operators, alone in a model, against onnxruntime's kernel."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.standard import assert_standard

import gqa_fuser
from gqa_fuser import UsageError

RANDOM = np.random.default_rng(0)
WEIGHTS = {"scale": (8,), "shift": (8,), "bias": (8,), "matrix": (8, 8), "packed": (8, 24), "packed_bias": (24,)}
FEEDS = {"x": RANDOM.normal(0, 2, (2, 5, 8)).astype(np.float32)}


def fused(op, inputs, outputs=("y",), domain="com.microsoft", **attributes):
    return helper.make_node(op, inputs, outputs, domain=domain, **attributes)


def model_of(*nodes, opset=14, outputs=("y",)):
    """`x` is the input, and `h` a projection of it."""
    nodes = [helper.make_node("MatMul", ["x", "matrix"], ["h"]), *nodes]
    weights = [numpy_helper.from_array(RANDOM.normal(0, 0.5, s).astype(np.float32), n) for n, s in WEIGHTS.items()]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "tokens", 8])
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3) for name in outputs]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "g", [x], results, weights), opset_imports=imports, ir_version=8)


def assert_same(model, **options):
    result = gqa_fuser.unfuse(model, **options)
    assert result.report.ok
    assert_standard(result.model)
    want, got = (ort.InferenceSession(each.SerializeToString()).run(None, FEEDS) for each in (model, result.model))
    for wanted, found in zip(want, got, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize(
    "node",
    [
        fused("SimplifiedLayerNormalization", ["h", "scale"], domain="", epsilon=0.1),
        fused("LayerNormalization", ["h", "scale", "shift"], domain="", axis=2),
        fused("SkipSimplifiedLayerNormalization", ["h", "x", "scale", "bias"], ["y", "", "", "sum"], epsilon=0.1),
        fused("SkipLayerNormalization", ["h", "x", "scale", "shift", "bias"], ["y", "", "", "sum"]),
        fused("Gelu", ["h"]),
        fused("BiasGelu", ["h", "bias"]),
        fused("FastGelu", ["h", "bias"]),
        fused("QuickGelu", ["h"]),
        fused("FusedMatMul", ["h", "matrix"], alpha=0.5, transB=1),
        fused("MultiHeadAttention", ["h", "x", "h", "packed_bias"], num_heads=2),
        fused("Attention", ["h", "packed", "packed_bias"], num_heads=2, unidirectional=1),
    ],
    ids=lambda node: node.op_type,
)
def test_the_spelling_computes_what_the_kernel_does(node, opset):
    assert_same(model_of(node, outputs=[name for name in node.output if name]), opset=opset)


def test_raising_the_opset_keeps_the_meaning_of_the_other_nodes():
    model = model_of(
        fused("Gelu", ["h"], ["a"]),
        helper.make_node("Split", ["a"], ["b", "c"], axis=2),
        helper.make_node("Softmax", ["b"], ["d"], axis=2),
        helper.make_node("ReduceSum", ["c"], ["e"], axes=[2], keepdims=0),
        helper.make_node("Unsqueeze", ["e"], ["f"], axes=[2]),
        helper.make_node("ReduceMax", ["c"], ["g"], axes=[2]),
        helper.make_node("Sum", ["d", "f", "g"], ["y"]),
        opset=11,
    )
    helper.set_model_props(model, {"licence": "MIT"})
    assert_same(model, opset=23)
    assert gqa_fuser.unfuse(model, opset=23, verify=False).model.metadata_props == model.metadata_props


@pytest.mark.parametrize(
    "node", [helper.make_node("Softmax", ["a"], ["y"], axis=1), helper.make_node("Dropout", ["a"], ["y"], ratio=0.5)]
)
def test_a_node_that_would_change_its_meaning_stops_the_opset_from_rising(node):
    model = model_of(fused("Gelu", ["h"], ["a"]), node, opset=11)
    assert_same(model)
    with pytest.raises(UsageError, match=f"The {node.op_type} node .* means something else in opset 23"):
        gqa_fuser.unfuse(model, opset=23)


def test_inside_a_loop_a_norm_is_unfused_and_attention_is_left():
    def value(name, dtype, shape):
        return helper.make_tensor_value_info(name, dtype, shape)

    nodes = [
        fused("SimplifiedLayerNormalization", ["old", "scale"], ["new"], domain=""),
        helper.make_node("Identity", ["goes"], ["goes_on"]),
    ]
    inputs = [value("round", TensorProto.INT64, []), value("goes", TensorProto.BOOL, [])]
    body = helper.make_graph(
        nodes,
        "body",
        [*inputs, value("old", TensorProto.FLOAT, None)],
        [value("goes_on", TensorProto.BOOL, []), value("new", TensorProto.FLOAT, None)],
    )
    rounds = helper.make_node("Constant", [], ["rounds"], value_int=2)
    assert_same(model_of(rounds, helper.make_node("Loop", ["rounds", "", "h"], ["y"], body=body)), verify=False)
    body.node[0].CopyFrom(fused("MultiHeadAttention", ["old", "old", "old"], ["new"], num_heads=2))
    report = gqa_fuser.unfuse(model_of(rounds, helper.make_node("Loop", ["rounds", "", "h"], ["y"], body=body))).report
    assert not report.replaced and "inside the Loop" in report.left[0].reason


def test_a_model_of_a_very_old_opset_is_left():
    model = model_of(fused("Gelu", ["h"]), opset=10)
    assert "opset 10" in gqa_fuser.unfuse(model).report.left[0].reason
    with pytest.raises(UsageError, match="needs a model of opset 11 or later"):
        gqa_fuser.unfuse(model, opset=23)


def test_a_model_that_cannot_be_compared_is_a_finding():
    noise = helper.make_node("RandomNormalLike", ["a"], ["noise"])
    model = model_of(fused("Gelu", ["h"], ["a"]), noise, helper.make_node("Add", ["a", "noise"], ["y"]))
    result = gqa_fuser.unfuse(model)
    onnx.checker.check_model(result.model)
    assert (result.report.ok, result.report.verified) == (False, False)
    assert "NOT compared" in result.report.verification
    assert gqa_fuser.unfuse(model, verify=False).report.ok


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (fused("FusedMatMul", ["h", "x"], transBatchA=1, transBatchB=1, transB=1), "the attribute transBatchA"),
        (fused("SimplifiedLayerNormalization", ["h", "scale"], domain="", stash_type=11), "the attribute stash_type"),
        (fused("Attention", ["h", "packed", "packed_bias"], num_heads=2, do_rotary=1), "the attribute do_rotary"),
        (fused("DecoderMaskedMultiHeadAttention", ["h", "x", "h"], num_heads=2), "has no decomposition"),
    ],
    ids=lambda each: getattr(each, "op_type", ""),
)
def test_an_unknown_form_is_left_with_a_reason(node, reason):
    report = gqa_fuser.unfuse(model_of(node)).report
    assert not report.ok and not report.replaced and sum(report.remaining.values()) == 1
    assert reason in report.left[0].reason
