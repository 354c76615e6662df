"""`--precision w8a8`: its arithmetic on one product, and what it composes with."""

import os
import pickle
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import all_nodes, fixture, folder_fixture, op_counts, require, run
from support.consumers import genai_tokens, greedy_tokens, plain_tokens
from support.decoder import Decoder, Step, open_session
from support.genai import NO_END, PROMPTS, packaged
from support.remote_session import Runtime

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.quantization import integers

LLAMA = fixture("optimum-llama")
PRODUCT = "MatMulIntegerToFloat"


def w8a8(model, output=None, **options):
    return gqa_fuser.fuse(model, output, Options(**{"precision": "w8a8", "verify": False} | options))


def one_product(weights_kn):
    """The quantized form of x @ weights, as bytes."""
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "tokens", size])]
        for name, size in zip("xy", weights_kn.shape, strict=True)
    ]
    weights = numpy_helper.from_array(weights_kn.astype(np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "one", *ends, [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return w8a8(model, calibrate=False).model.SerializeToString()


def result_of(model, x):
    return open_session(model).run(None, {"x": x.astype(np.float32)})[0]


def errors(found, expected):
    """Each token's largest error, relative to its largest value."""
    return np.abs(found - expected).max(axis=-1) / np.abs(expected).max(axis=-1)


def test_each_token_and_each_output_has_its_own_scale():
    random = np.random.default_rng(0)
    columns = 10.0 ** random.uniform(-6, 6, 48)
    weights = random.standard_normal((65, 48)) * columns
    weights[:, 7] = 0
    x = random.standard_normal((2, 9, 65)) * 10.0 ** random.uniform(-20, 20, (2, 9, 1))
    found = result_of(one_product(weights), x)
    assert errors(found / columns, x @ weights / columns).max() < 0.03 and not found[..., 7].any()


@pytest.mark.parametrize("other", [0.0, 1e-44, 3e38, np.inf, -np.inf, np.nan])
def test_a_token_gives_the_same_bits_whatever_else_is_in_the_batch(other):
    random = np.random.default_rng(0)
    model, x = one_product(random.standard_normal((64, 48))), random.standard_normal((3, 5, 64))
    alone = result_of(model, x[1:2, 2:3])
    batch = np.full_like(x, other)
    batch[1, 2] = x[1, 2]
    found = result_of(model, batch)
    assert np.array_equal(found[1, 2], alone[0, 0])
    if other == 0:
        assert not found[0].any()
    if not np.isfinite(other):
        assert not np.isfinite(found[0]).any()


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_there_may_be_no_tokens(shape):
    assert result_of(one_product(np.ones((64, 48))), np.ones((*shape, 64))).shape == (*shape, 48)


def test_a_sum_that_would_not_fit_32_bits_is_not_made_on_integers():
    for width, products in ((integers.MOST_INPUTS, 1), (integers.MOST_INPUTS + 1, 0)):
        weights = np.resize([1.0, 0.0], width)[:, None] * [1, -1]
        model = one_product(weights)
        assert op_counts(onnx.load_from_string(model))[PRODUCT] == products
        assert result_of(model, np.ones((1, 1, width))).ravel() == pytest.approx(weights.sum(axis=0), rel=0.02)


# With and without prepacking, since the weights of a tied head are not prepacked unless constants are folded.
RUN_ALL = """
import pathlib, pickle, sys, onnxruntime
path, results = pathlib.Path(sys.argv[1]), []
for model, x in pickle.loads(path.read_bytes()):
    results.append([])
    for unpacked in "01":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_prepacking", unpacked)
        session = onnxruntime.InferenceSession(model, options)
        results[-1] += [session.run(None, {"x": x[:, :tokens]})[0] for tokens in (1, 3, None)]
path.write_bytes(pickle.dumps(results))
"""


def test_avx2_without_vnni_gives_the_same_values(tmp_path, monkeypatch):
    """valgrind shows a program a processor with AVX2 and nothing later."""
    require(shutil.which("valgrind") and platform.machine() == "x86_64", "valgrind on x86-64")
    # Every pattern of four signs, with tokens that match them: the worst case for whichever pairs a kernel adds.
    signs = np.array([[1 - 2 * (pattern >> place & 1) for place in range(4)] for pattern in range(16)], np.float32)
    tokens = [np.tile(signs, 300)[None, :, :width] for width in (33, 64, 1031)]
    safe = [(one_product(x[0].T), x) for x in tokens]
    monkeypatch.setattr(integers, "_extent", lambda values: np.abs(values).max(axis=1))
    unsafe = [(one_product(x[0].T), x) for x in tokens]
    (path := tmp_path / "cases").write_bytes(pickle.dumps(safe + unsafe))
    run("valgrind", "--tool=none", "--quiet", sys.executable, "-c", RUN_ALL, path)
    results = pickle.loads(path.read_bytes())
    for (model, x), with_care, without in zip(safe, results[: len(safe)], results[len(safe) :], strict=True):
        exact, here = x @ x[0].T, result_of(model, x)
        assert errors(here, exact).max() < 0.01
        assert all(np.array_equal(found, here[:, : found.shape[1]]) for found in with_care)
        assert all(errors(found, exact[:, : found.shape[1]]).max() > 0.3 for found in without)


@pytest.mark.parametrize(
    "name",
    ["optimum1x-gpt_bigcode", "optimum116-llama-merged", "genai-llama", "optimum-llama-fp16", "optimum-gpt_oss"],
)
def test_every_product_with_weights_is_on_integers(name):
    result = w8a8(fixture(name), verify=True)
    counts = op_counts(result.model)
    assert counts[PRODUCT] >= 9 and not counts["Gemm"] and not counts["MatMulNBits"]
    assert 0 < result.report.loss.divergence < 0.05


def test_an_input_is_quantized_once_for_all_its_products():
    counts = op_counts(w8a8(LLAMA, packed_qkv=False).model)
    assert (counts[PRODUCT], counts["QuantizeLinear"]) == (2 * 7 + 1, 2 * 4 + 1)


def test_a_tied_embedding_is_stored_once_and_still_checks_its_tokens(tmp_path):
    source = folder_fixture("optimum-whisper") / "decoder_model_merged.onnx"
    result = w8a8(source, verify=True)
    table = next(node for node in all_nodes(result.model.graph) if node.op_type == "Transpose").input[0]
    stored = {tensor.name: tensor for tensor in result.model.graph.initializer}
    sizes = sorted(stored[table].dims)
    assert [name for name, tensor in stored.items() if sorted(tensor.dims) == sizes] == [table]
    assert stored[table].data_type == TensorProto.INT8 and result.report.loss.divergence < 0.03
    with pytest.raises(Exception, match="out of data bounds"):
        plain_tokens(w8a8(fixture("optimum-gpt_neo"), tmp_path / "out").report.output, [3, 5000], 1)


def last_logits(model, ids, mask):
    decoder = Decoder(open_session(model.SerializeToString()), None)
    decoder.reset(len(ids))
    return decoder.run(Step(np.array(ids), np.array(mask), np.maximum(np.cumsum(mask, axis=1) - 1, 0)))[:, -1]


@pytest.mark.parametrize("options", [{}, {"skip_padding": True}, {"skip_padding": True, "kv_cache": "int8"}])
def test_a_row_of_a_ragged_batch_is_as_it_is_alone(options):
    result = w8a8(LLAMA, last_token_logits=True, verify=True, **options)
    ids, mask = [[5, 17, 33, 9], [99, 98, 23, 7], [23, 7, 1, 2]], [[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0]]
    found, alone = last_logits(result.model, ids, mask), last_logits(result.model, [[23, 7]], [[1, 1]])
    assert errors(found[1:], alone).max() < 1e-5 and result.report.loss.divergence < 0.03


def test_exclusions_stay_float():
    counts = op_counts(w8a8(LLAMA, exclude=("*lm_head*", "*layers.0/mlp/up_proj*"), padding="right").model)
    assert (counts["MatMul"], counts[PRODUCT]) == (2, 9)


def test_it_generates_in_genai_and_is_the_same_each_time(tmp_path):
    options = {"precision": "w8a8", "eos_token_id": NO_END, "last_token_logits": True}
    report, _ = packaged(LLAMA, tmp_path / "first", **options)
    again, _ = packaged(LLAMA, tmp_path / "again", **options)
    assert onnx.load(report.output) == onnx.load(again.output)
    assert genai_tokens(tmp_path / "first", PROMPTS, 8) == [plain_tokens(report.output, each, 8) for each in PROMPTS]


@pytest.mark.parametrize(("layout", "product"), [(None, "MatMulNBits"), ("transformers.js", PRODUCT)])
def test_it_is_the_8_bit_form_for_transformers_js_only(layout, product, tmp_path):
    output = w8a8(LLAMA, tmp_path / "out", precision="int8", layout=layout).report.output
    assert {"MatMulNBits", PRODUCT} & set(op_counts(onnx.load(output))) == {product}
    assert output.endswith("model_quantized.onnx") == bool(layout)


@pytest.mark.parametrize("had_it", [False, True])
def test_it_can_be_fused_again_for_the_last_token(had_it):
    first = w8a8(LLAMA, last_token_logits=had_it).model
    again = gqa_fuser.fuse(first, options=Options(last_token_logits=True, skip_padding=True))
    ids, mask = [[5, 17, 33, 9]], [[1, 1, 1, 1]]
    assert again.report.loss is None and again.model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert errors(last_logits(again.model, ids, mask), last_logits(first, ids, mask)).max() < 1e-5


def test_its_cache_can_be_quantized_later_and_is_measured_on_its_own_text():
    loss = gqa_fuser.fuse(w8a8(LLAMA).model, options=Options(kv_cache="int8")).report.loss
    assert loss.measure == "KL divergence" and loss.divergence < 0.03 and not loss.made_up


def test_a_head_whose_scale_is_of_all_tokens_is_not_moved(tmp_path):
    model, options = onnx.load_from_string(one_product(np.ones((64, 48)))), Options(last_token_logits=True)
    assert (
        result_of(gqa_fuser.fuse(model, options=options).model.SerializeToString(), np.ones((2, 3, 64))).shape[1] == 1
    )
    largest = next(node for node in model.graph.node if node.op_type == "ReduceMax")
    largest.attribute[0].ints[:] = [1, 2]
    report = gqa_fuser.fuse(model, tmp_path / "out.onnx", options).report
    assert report.output is None and "found no linear layer" in report.warnings[-1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("optimum-llama", {"target": "cuda"}, "is for the CPU"),
        ("optimum-llama", {"target": "webgpu"}, "is for the CPU"),
        ("optimum-llama", {"block_size": 32}, "--block-size needs"),
        ("torchscript-llama-bf16", {}, "runs no bfloat16"),
    ],
)
def test_usage_errors(name, options, message):
    with pytest.raises(UsageError, match=message):
        w8a8(fixture(name), **options)


def test_it_is_not_converted_to_half_precision():
    with pytest.raises(UsageError, match="needs float32"):
        w8a8(w8a8(LLAMA).model, precision="fp16")


@pytest.mark.parametrize("release", ["1.22.1", "1.23.2"])
def test_an_older_release_gives_the_same_tokens(release, tmp_path):
    package = Path(os.environ.get("GQA_FUSER_OLD_ORT", ""), release)
    require(package.is_dir(), f"onnxruntime {release} in GQA_FUSER_OLD_ORT")
    output = w8a8(LLAMA, tmp_path / "out").report.output
    with Runtime(PYTHONPATH=package) as old:
        assert old.call("version") == release
        assert greedy_tokens(old.open(output), PROMPTS[0], 8) == plain_tokens(output, PROMPTS[0], 8)
