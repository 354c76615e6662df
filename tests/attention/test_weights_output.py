"""A layer whose attention weights are an output of the model gives them from the operator's fourth output."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import all_nodes, folder_fixture, gqa_nodes
from support.decoder import Decoder, open_session, script
from support.edits import add_node
from support.synthetic import Variant, build, draw

import gqa_fuser
from gqa_fuser import Options, UsageError

SHOWN = Variant(layers=2, twist="weights_output")
MASK = np.array([[1] * 9, [0] * 3 + [1] * 6, [1] * 2 + [0] * 3 + [1] * 4])


def weights(model, name="weights", mask=MASK, capacity=0):
    """The weights of each unpadded token, as [tokens, heads, keys], for a prompt and two steps."""
    decoder = Decoder(open_session(model.SerializeToString()))
    decoder.reset(len(mask), capacity)
    found = []
    for step in script(mask, [1, 1]):
        (weights_bhst,) = decoder.session.run([name], decoder.feeds(step))
        weights_bhst = weights_bhst.reshape(len(mask), -1, *weights_bhst.shape[-2:])
        found.append(weights_bhst.swapaxes(1, 2)[step.mask[:, -step.tokens.shape[1] :] == 1])
        decoder.run(step)
    return found


def assert_same_weights(original, rewritten, tolerance=1e-5, name="weights", **how):
    for expected, found in zip(weights(original, name), weights(rewritten, name, **how), strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance)


def with_output(model, name):
    model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return model


@pytest.mark.parametrize("seed", range(12))
def test_every_spelling_keeps_its_weights(seed):
    variant, spelling = draw(seed)
    spelling = replace(spelling, groups=spelling.groups.replace("broadcast", "expand"))  # whose weights have five axes
    model = build(replace(variant, twist="weights_output"), spelling)
    result = gqa_fuser.fuse(model, options=Options(verify=False, padding=["any", "compact"][seed % 2]))
    assert result.report.ok and len(gqa_nodes(result.model)[-1].output) == 4
    assert result.report.oldest_onnxruntime >= "1.23"
    assert_same_weights(model, result.model)


def test_a_shared_buffer_gives_a_weight_for_each_key_and_no_more():
    model = build(SHOWN)
    assert_same_weights(model, gqa_fuser.fuse(model, options=Options(shared_buffer=True)).model, capacity=16)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (Options(last_token_logits=True), 1e-5),
        (Options(skip_padding=True), 1e-5),
        (Options(ort_version="1.32"), 1e-5),
        (Options(precision="fp16"), 2e-2),
    ],
    ids=["last-token", "skip-padding", "newest", "fp16"],
)
def test_other_options_keep_them_too(options, tolerance):
    model = build(SHOWN)
    result = gqa_fuser.fuse(model, options=options)
    assert result.report.ok
    assert_same_weights(model, result.model, tolerance)


def test_a_quantized_cache_is_a_usage_error():
    with pytest.raises(UsageError, match="outputs its attention weights"):
        gqa_fuser.fuse(build(SHOWN), options=Options(kv_cache="int8"))


def test_the_result_can_be_fused_again_and_unfused():
    model = build(replace(SHOWN, sinks=True))
    fused = gqa_fuser.fuse(model).model
    again = gqa_fuser.fuse(fused, options=Options(packed_qkv=False, ort_version="1.32"))
    unfused = [gqa_fuser.unfuse(fused, opset=opset) for opset in (None, 23)]
    for result in (again, *unfused):
        assert result.report.ok
        assert_same_weights(model, result.model)


def test_weights_that_are_laid_out_anew_for_an_output():
    model = build(SHOWN)
    stacked = add_node(model, "Concat", "weights", "weights", axis=1)
    result = gqa_fuser.fuse(with_output(model, stacked))
    assert result.report.ok
    assert_same_weights(model, result.model, name=stacked)


def summed_over_the_queries(model):
    return with_output(model, add_node(model, "ReduceSum", "weights", np.array([2])))


def with_the_scores_too(model):
    return with_output(model, [node for node in model.graph.node if node.op_type == "Softmax"][-1].input[0])


@pytest.mark.parametrize(
    ("change", "options", "found"),
    [
        (summed_over_the_queries, Options(), "are also read by"),
        (with_the_scores_too, Options(), "the scores"),
        (lambda model: model, Options(target="webgpu"), "webgpu rejects the attention weights as an output"),
        (lambda model: model, Options(ort_version="1.22"), "cpu in onnxruntime 1.22 rejects"),
    ],
)
def test_any_other_use_is_refused(change, options, found):
    refusal = gqa_fuser.inspect(change(build(SHOWN)), options).layers[-1].refusal
    assert refusal.code == "weights_used" and found in refusal.found


def test_cross_attention_that_outputs_its_weights_is_no_finding():
    model = onnx.load(folder_fixture("optimum-whisper") / "decoder_model.onnx")
    for softmax in [node for node in all_nodes(model.graph) if node.op_type == "Softmax"]:
        with_output(model, softmax.output[0])
    report = gqa_fuser.fuse(model).report
    assert report.ok and [layer.refusal and layer.refusal.code for layer in report.layers] == [
        None,
        "cross_attention",
    ] * (len(report.layers) // 2)
