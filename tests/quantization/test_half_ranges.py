"""Half precision for models whose values or weights are outside float16's range."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import fixture, having, overflowing, require, require_modules
from support.decoder import Decoder, open_session, script, webgpu_device
from support.judge import judge
from support.overflowing import CHANGES, RARE, cache_types, half_values, prompt, scaled, summary, wide_products

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.quantization.samples import Samples

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
LLAMA, MERGED = fixture("optimum-llama"), fixture("optimum116-llama-merged")
IN_ATTENTION = ("values", "keys", "queries")
UNRUN = {"verify": False, "calibrate": False}


def converted(original, precision="fp16", **options):
    path = original.with_name("half.onnx")
    return path, gqa_fuser.fuse(original, path, Options(precision=precision, **options)).report


def error_of(original, path, webgpu=False):
    """The largest, over a prompt and some steps."""
    steps = script(np.ones((1, 9), np.int64), [1, 1, 1])
    want, got = (
        np.hstack(Decoder(session).play(steps)) for session in (open_session(original), open_session(path, webgpu))
    )
    return np.abs(got - want).max() / np.abs(want).max()


def all_are_finite(path, step=None):
    return all(np.isfinite(values).all() for values in half_values(path, step or prompt(*range(3, 19))).values())


@pytest.mark.parametrize(
    ("change", "wide"),
    [
        ("feed-forward", {"up_proj", "down_proj"}),
        ("residual", {"down_proj"}),
        ("margin", {"down_proj"}),
        ("large weight", {"up_proj", "down_proj"}),
        ("small weight", {"up_proj", "down_proj"}),
        ("embedding", set()),
    ],
)
def test_only_the_parts_without_room_stay_in_float32(change, wide, tmp_path):
    original = scaled(LLAMA, CHANGES[change], tmp_path / "original.onnx")
    path, report = converted(original, verify=False)
    assert wide_products(path) == {f"/model/layers.0/mlp/{name}/MatMul" for name in wide}
    assert error_of(original, path) < 0.02 and all_are_finite(path)
    assert cache_types(path) == {HALF} and "for range" in summary(report)
    matrices = [tensor for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 2]
    assert {tensor.data_type for tensor in matrices if min(tensor.dims) > 1} == {HALF}


def test_a_model_with_room_to_spare_keeps_nothing_wide(tmp_path):
    path, report = converted(scaled(LLAMA, {"0/mlp/down_proj": 2}, tmp_path / "original.onnx"))
    assert not wide_products(path) and "In float32" not in summary(report)


def test_a_weight_that_no_factor_brings_into_range_is_stored_as_it_is(tmp_path):
    model = onnx.load(LLAMA)
    factors = np.where(np.arange(64) == 0, 1e12, 1)
    overflowing.change(model, "0/mlp/up_proj", lambda values: values * factors)
    overflowing.change(model, "0/mlp/down_proj", lambda values: values / factors[:, None])
    onnx.save(model, original := tmp_path / "original.onnx")
    path, _ = converted(original, verify=False)
    assert error_of(original, path) < 0.02
    assert {tensor.data_type for tensor in overflowing.weights_of(onnx.load(path), "0/mlp/up_proj")} == {FLOAT}


@pytest.mark.parametrize("options", [{"verify": False}, UNRUN, {"verify": False, "lean": False}], ids=str)
def test_a_token_that_no_sample_has_does_not_overflow(options, tmp_path, monkeypatch):
    original = overflowing.with_a_silent_neuron(LLAMA, tmp_path / "original.onnx")
    observe = Samples.observe

    def without_the_token(self, tensors, see):
        observe(self, tensors, lambda tensor, values: see(tensor, np.where(np.abs(values) > 40, 0, values)))

    monkeypatch.setattr(Samples, "observe", without_the_token)
    path, _ = converted(original, **options)
    step = prompt(5, RARE, 6, 7)
    (want,), (got,) = (Decoder(open_session(each)).play([step]) for each in (original, path))
    assert all_are_finite(path, step) and np.abs(got - want).max() < 0.02 * np.abs(want).max()


@pytest.mark.parametrize(("release", "dtype"), [("1.24", FLOAT), ("1.28", HALF)])
def test_the_mean_square_inside_a_fused_norm_counts_where_it_is_half(release, dtype, tmp_path):
    """Values of a few thousand fit, but not their squares."""
    original = scaled(fixture("optimum-bert"), {"embeddings/LayerNorm": 100}, tmp_path / "original.onnx")
    path, _ = converted(original, target="cuda", ort_version=release, verify=False)
    types = overflowing.computing_types(path)
    assert types["/bert/encoder/layer.0/attention/output/LayerNorm/LayerNormalization"] == dtype
    assert types["/bert/encoder/layer.1/output/LayerNorm/LayerNormalization"] == HALF


@pytest.mark.parametrize("change", IN_ATTENTION)
def test_any_caller_gets_a_float32_cache_where_the_target_has_one(change, tmp_path):
    original = scaled(LLAMA, CHANGES[change], tmp_path / "original.onnx")
    path, report = converted(original, verify=False)
    assert cache_types(path) == {FLOAT} and "Attention and its cache stay in float32, since" in summary(report)
    assert error_of(original, path) < 0.02 and all_are_finite(path)


@pytest.mark.parametrize(
    ("changes", "source", "options"),
    [
        (CHANGES["queries"], LLAMA, {"target": "cuda"}),
        (CHANGES["values"] | CHANGES["keys"], MERGED, {"target": "cuda", "packed_qkv": False}),
        (CHANGES["values"] | CHANGES["queries"], LLAMA, {"shared_buffer": True}),
    ],
    ids=["cuda", "merged", "own cache"],
)
def test_attention_is_rescaled_where_it_has_to_be_half(changes, source, options, tmp_path):
    original = scaled(source, changes, tmp_path / "original.onnx")
    path, report = converted(original, **options)
    assert cache_types(path) == {HALF} and "scaled by powers of two" in summary(report)
    assert report.loss.divergence < 1e-3 and error_of(original, path) < 0.02


def test_a_rescaled_model_can_be_fused_again_and_unfused(tmp_path):
    original = scaled(LLAMA, CHANGES["values"] | CHANGES["keys"], tmp_path / "original.onnx")
    path, _ = converted(original, target="cuda", verify=False)
    assert gqa_fuser.fuse(path, again := tmp_path / "again.onnx", Options(target="webgpu")).report.fused == 2
    gqa_fuser.unfuse(path, plain := tmp_path / "plain.onnx")
    assert error_of(original, again) < 0.02 and error_of(original, plain) < 0.02


def test_scores_that_overflow_keep_attention_in_float32(tmp_path):
    original = scaled(LLAMA, {"0/self_attn/q_proj": 300, "0/self_attn/k_proj": 300}, tmp_path / "original.onnx")
    path, report = converted(original, shared_buffer=True, verify=False)
    assert cache_types(path) == {FLOAT} and "the scores of" in summary(report)


def test_attention_that_can_be_neither_rescaled_nor_wide_is_refused(tmp_path):
    original = scaled(LLAMA, {"0/self_attn/q_proj": 1e5, "0/self_attn/k_proj": 1e5}, tmp_path / "original.onnx")
    with pytest.raises(UsageError, match=r"cannot be given float16: Q of .* reaches .* or use --precision bf16"):
        converted(original, target="cuda")
    assert not (tmp_path / "half.onnx").exists()
    assert cache_types(converted(original, "bf16", target="cuda")[0]) == {TensorProto.BFLOAT16}


def test_logits_that_do_not_fit_stay_float32(tmp_path):
    original = scaled(LLAMA, {"lm_head": 2e4}, tmp_path / "original.onnx")
    path, report = converted(original)
    assert onnx.load(path).graph.output[0].type.tensor_type.elem_type == FLOAT and cache_types(path) == {HALF}
    assert "Float32 is kept for the logits" in summary(report) and error_of(original, path) < 0.02


@pytest.mark.parametrize("source", [MERGED, fixture("optimum-llama-head12")], ids=["merged", "unfused"])
def test_both_branches_and_unfused_layers_are_covered(source, tmp_path):
    original = scaled(source, CHANGES["feed-forward"] | CHANGES["values"], tmp_path / "original.onnx")
    path, report = converted(original)
    assert report.loss.divergence < 1e-3 and cache_types(path) == {FLOAT}
    found = {key: verdict for key, (verdict, _) in judge(original, path, loose=True).items()}
    assert "left-padded" in having("ok", found) and not having("WRONG", found)
    assert path.stat().st_size < 0.8 * original.stat().st_size


def test_nodes_inside_functions_are_measured(tmp_path):
    model = onnx.load(fixture("torchscript-llama-functions"))
    table = max(model.graph.initializer, key=lambda tensor: "embed" in tensor.name)
    table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table) * np.float32(5e4), table.name))
    onnx.save(model, original := tmp_path / "original.onnx")
    path, report = converted(original)
    assert "for range" in summary(report) and report.loss.divergence < 1e-3 and all_are_finite(path)


@pytest.mark.parametrize("change", ["residual", "feed-forward"])
def test_quantized_weights_get_the_same_room(change, tmp_path):
    original = scaled(LLAMA, CHANGES[change], tmp_path / "original.onnx")
    path, report = converted(original, "int8", target="webgpu")
    assert "/model/layers.0/mlp/down_proj/MatMul/quantized" in wide_products(path) and len(wide_products(path)) <= 2
    assert report.loss.divergence < 0.05 and all_are_finite(path)


def test_a_model_that_is_not_run_keeps_what_is_unproven_wide(tmp_path, monkeypatch):
    monkeypatch.setattr(Samples, "observe", lambda *_: pytest.fail("the model was run"))
    original = scaled(LLAMA, {"0/mlp/down_proj": 30}, tmp_path / "original.onnx")
    path, report = converted(original, **UNRUN)
    assert "/model/layers.0/mlp/down_proj/MatMul" in wide_products(path) and cache_types(path) == {HALF}
    assert "--no-verify and --no-calibrate" in summary(report) and error_of(original, path) < 0.02


@pytest.mark.parametrize("skipped", UNRUN)
def test_either_option_alone_still_measures(skipped, tmp_path):
    path, _ = converted(scaled(LLAMA, {"0/mlp/down_proj": 30}, tmp_path / "original.onnx"), **{skipped: False})
    assert not wide_products(path)


def test_attention_is_not_rescaled_by_a_bound(tmp_path):
    original = scaled(LLAMA, CHANGES["values"], tmp_path / "original.onnx")
    with pytest.raises(UsageError, match="Leave out --no-calibrate"):
        converted(original, target="cuda", **UNRUN)
    assert cache_types(converted(original, **UNRUN)[0]) == {FLOAT}


@pytest.mark.xdist_group("webgpu")
@pytest.mark.parametrize("change", [("feed-forward", "values"), ("residual", "keys")], ids=str)
def test_it_is_right_on_a_provider_that_rounds_every_result(change, tmp_path):
    require_modules("onnxruntime_ep_webgpu")
    try:
        webgpu_device()
    except StopIteration:
        require(False, "a WebGPU adapter")
    original = scaled(LLAMA, CHANGES[change[0]] | CHANGES[change[1]], tmp_path / "original.onnx")
    path, _ = converted(original, target="webgpu", shared_buffer=True, verify=False)
    assert cache_types(path) == {HALF} and error_of(original, path, webgpu=True) < 0.05
