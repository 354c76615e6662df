"""`--bits`."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support import all_nodes, attributes, command, fixture, folder_fixture

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.quantization.budget import best_buys

LLAMA = fixture("optimum-llama")


def bits_by_node(model):
    return {node.name: attributes(node)["bits"] for node in all_nodes(model.graph) if node.op_type == "MatMulNBits"}


def bits_a_weight(model):
    """From the file alone: its quantized tensors and their scales, over the weights that they stand for."""
    own = [each for each in model.graph.initializer if "/quantized" in each.name or "/scales" in each.name]
    sizes = [len(each.raw_data) for each in own if each.data_type != TensorProto.INT64]
    return 8 * sum(sizes) / (32 * sum(np.prod(each.dims) for each in own if "/scales" in each.name))


def test_more_bits_lose_less_and_stay_within_the_budget():
    results = {bits: gqa_fuser.fuse(LLAMA, options=Options(bits=bits)) for bits in (4.5, 5.5, 7, 8.5)}
    for bits, result in results.items():
        assert bits - 0.4 < bits_a_weight(result.model) <= bits
    losses = [result.report.loss.divergence for result in results.values()]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 20
    assert results[4.5].report.loss == gqa_fuser.fuse(LLAMA, options=Options(precision="int4")).report.loss


@pytest.mark.parametrize(
    ("layer", "options"), [(0, {}), (1, {"last_token_logits": True, "skip_padding": True}), (1, {"target": "cuda"})]
)
def test_the_matrix_that_loses_most_gets_the_bits(layer, options):
    """Some weights of one matrix are made large, and their inputs as much smaller. The model computes the same."""
    model = onnx.load(LLAMA)
    factors = np.where(np.arange(64) % 4 == 0, 50, 1).astype(np.float32)
    for name, change in (("down_proj", factors[:, None]), ("up_proj", 1 / factors)):
        node = next(node for node in model.graph.node if f"layers.{layer}/mlp/{name}" in node.name)
        weight = next(each for each in model.graph.initializer if each.name == node.input[1])
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * change, weight.name))
    found = bits_by_node(gqa_fuser.fuse(model, options=Options(bits=5.1, verify=False, **options)).model)
    (own,) = (bits for name, bits in found.items() if f"layers.{layer}/mlp/down_proj" in name)
    assert own == 8 and list(found.values()).count(8) <= 2


@pytest.mark.parametrize(
    "name", ["optimum116-llama-merged", "optimum-gpt_oss", "optimum-gpt_neo", "optimum-llama-fp16"]
)
def test_other_graphs(name):
    narrow, mixed = (gqa_fuser.fuse(fixture(name), options=Options(bits=bits)) for bits in (5.2, 7))
    assert set(bits_by_node(mixed.model).values()) == {4, 8}
    assert mixed.report.loss.divergence < narrow.report.loss.divergence


def test_the_command_on_a_folder(tmp_path):
    done = command("fuse", folder_fixture("optimum-whisper"), "-o", tmp_path / "out", "--bits", "6.5", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["loss"]["divergence"] > 0
    for path in (tmp_path / "out").glob("*.onnx"):
        assert set(bits_by_node(onnx.load(path)).values()) == {4, 8}


def test_a_large_gain_is_bought_even_if_better_buys_have_to_make_way():
    gains, prices = {"small": 2.0, "head": 9.0, "poor": 0.1}, {"small": 1, "head": 10, "poor": 5}
    assert best_buys(gains, prices, 10) == ["head"]
    assert best_buys(gains, prices, 11) == ["small", "head"]
    assert best_buys(gains, prices, 9) == ["small", "poor"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "It is over 4"),
        ({"bits": 16}, "at most 10"),
        ({"bits": float("nan")}, "It is over 4"),
        ({"bits": "5"}, "must be a number"),
        ({"bits": 4.3}, "take 4.5 each with their scales"),
        ({"bits": 5, "precision": "int8"}, "cannot go with --precision int8"),
        ({"bits": 5, "calibrate": False}, "--no-calibrate rules out"),
        ({"bits": 5, "target": "webgpu-jsep"}, "rejects MatMulNBits with 8 bits"),
    ],
)
def test_usage_errors(options, message):
    with pytest.raises(UsageError, match=message):
        gqa_fuser.fuse(LLAMA, options=Options(**options))


def test_a_model_that_sees_only_noise_cannot_be_measured():
    with pytest.raises(UsageError, match="--calibration takes real inputs"):
        gqa_fuser.fuse(fixture("dynamo-llama-embeds"), options=Options(bits=5))
