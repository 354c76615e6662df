"""What follows from the operator table for a whole model: the releases that it needs, refusals and warnings."""

import json

import onnx
import pytest
from onnx import TensorProto, helper
from support import attributes, fixture, op_counts, verdicts
from support.genai import NO_END, config_of, packaged, warned

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.files.read import load

CAPTURED = {"target": "cuda", "precision": "fp16", "graph_capture": True}


def fuse(model, output=None, **options):
    model = fixture(model) if isinstance(model, str) else model
    return gqa_fuser.fuse(model, output, Options(**{"verify": False} | options))


def with_output(name, op, dtype=TensorProto.FLOAT):
    """The fixture, with one more output: that operator on its logits, in that type."""
    model = onnx.load(fixture(name))
    model.graph.node.append(helper.make_node("Cast", ["logits"], ["cast"], to=dtype))
    axes = ["last_axis"] if op.startswith("Reduce") else []
    model.graph.initializer.extend(helper.make_tensor(each, TensorProto.INT64, [1], [-1]) for each in axes)
    model.graph.node.append(helper.make_node(op, ["cast", *axes], ["extra"], "extra"))
    model.graph.output.append(helper.make_tensor_value_info("extra", dtype, [None] * 3))
    return model


@pytest.mark.parametrize(
    ("name", "options", "before", "oldest", "cause"),
    [
        ("optimum-llama-fp16", {"kv_cache": "int8"}, "1.28", "1.29", "raises on the GroupQueryAttention"),
        ("dynamo-llama-opset23", CAPTURED, "1.23", "1.24", "leaves to the CPU"),
        ("optimum-llama-slim-q4-fp16cast", {}, "1.27", "1.28", "raises on the Pow"),
    ],
)
def test_a_model_needs_the_release_that_runs_every_node(name, options, before, oldest, cause, tmp_path):
    report = fuse(name, tmp_path / "model.onnx", **options).report
    assert report.oldest_onnxruntime == load(tmp_path / "model.onnx").fusion.oldest_onnxruntime == oldest
    assert fuse(name, ort_version=oldest, **options).report.oldest_onnxruntime == oldest
    with pytest.raises(UsageError, match=rf"in onnxruntime {before} {cause} .* Name {oldest} or later"):
        fuse(name, ort_version=before, **options)


def test_float16_beside_weights_of_8_bits_needs_1_23():
    result = fuse("optimum-llama-fp16", precision="int8")
    assert result.report.oldest_onnxruntime == "1.23"
    with pytest.raises(UsageError, match=r"1\.22 raises on the MatMulNBits node .*bits=8"):
        fuse(result.model, ort_version="1.22")


def test_the_same_options_need_less_in_float32_or_without_capture():
    assert fuse("optimum-llama", kv_cache="int8").report.oldest_onnxruntime == "1.28"
    assert fuse("dynamo-llama-opset23", **CAPTURED | {"graph_capture": False}).report.oldest_onnxruntime == "1.23"


def test_a_range_ends_before_a_later_release_that_fails():
    report = fuse("optimum-llama-slim-q4-fp16cast", ort_version="1.22").report
    assert (report.oldest_onnxruntime, report.newest_onnxruntime) == ("1.22", "1.22")


def test_a_node_that_only_the_cpu_has_prevents_capture():
    assert fuse(with_output("optimum-llama", "Tanh"), **CAPTURED).report.ok
    with pytest.raises(UsageError, match=r"--graph-capture cannot be used: cuda leaves to the CPU the Asinh node"):
        fuse(with_output("optimum-llama", "Asinh"), **CAPTURED)


def test_weights_that_came_quantized_are_refused_where_the_kernel_raises_on_them():
    model = fuse("optimum-llama-fp16", precision="int4", block_size=256).model
    assert 256 in {attributes(node).get("block_size") for node in model.graph.node}
    with pytest.raises(UsageError, match=r"cuda raises on the MatMulNBits node .*block_size=256"):
        fuse(model, target="cuda")
    with pytest.raises(UsageError, match=r"dml gives wrong results with the MatMulNBits node .*a padded last block"):
        fuse(model, target="dml")
    assert fuse(fuse("optimum-llama-fp16", precision="int4").model, target="cuda").report.ok


def test_an_exports_own_node_with_no_kernel_gets_a_warning():
    assert warned(fuse(with_output("optimum-llama-fp16", "Ceil", TensorProto.BFLOAT16), target="cuda").report, "Ceil")
    report = fuse(with_output("optimum-llama-fp16", "Neg", TensorProto.BFLOAT16), target="cuda").report
    assert not warned(report, "will load")


def test_a_node_that_needs_cudnn_gets_a_warning():
    def report(op):
        return fuse(with_output("optimum-llama-fp16", op), target="cuda").report

    assert warned(report("ReduceL2"), "cuDNN, for ReduceL2")
    assert report("ReduceSum").ok and not warned(report("ReduceSum"), "cuDNN")


@pytest.mark.parametrize(("target", "pinned"), [("cpu", "1.30"), ("webgpu", "1.31")])
@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"precision": "int4"}])
def test_nothing_for_transformers_js_needs_or_advises_a_release_that_it_lacks(options, target, pinned, tmp_path):
    report = fuse("optimum-gpt_oss", tmp_path / "web", layout="transformers.js", target=target, **options).report
    assert report.oldest_onnxruntime <= pinned and "1.32" not in json.dumps(report.to_dict())


def test_transformers_js_is_refused_a_node_that_its_wasm_build_lacks(tmp_path):
    def for_the_web(dtype):
        model = with_output("optimum-llama", "Exp", dtype)
        onnx.save(model, tmp_path / "model.onnx")
        (tmp_path / "config.json").write_text(fixture("optimum-llama").with_name("config.json").read_text())
        return fuse(tmp_path / "model.onnx", tmp_path / f"web{dtype}", layout="transformers.js")

    assert for_the_web(TensorProto.FLOAT).report.ok
    with pytest.raises(UsageError, match=r"in onnxruntime 1\.31 has no kernel for the Exp node 'extra' \(float64"):
        for_the_web(TensorProto.DOUBLE)


def test_directml_gets_an_opset_that_it_has_kernels_for(tmp_path):
    result = fuse("dynamo-llama-opset23", tmp_path / "model.onnx", target="dml", shared_buffer=True, verify=True)
    assert result.model.opset_import[0].version == 22 and "RMSNormalization" not in op_counts(result.model)
    onnx.checker.check_model(result.model, full_check=True)
    assert verdicts("dynamo-llama-opset23", tmp_path / "model.onnx")["shared-buffer"] == "ok"
    assert fuse("dynamo-llama-opset23", target="cuda", precision="fp16").model.opset_import[0].version == 23


def test_an_operator_that_the_older_opset_lacks_keeps_the_opset_and_prevents_capture():
    model = with_output("dynamo-llama-opset23", "Swish")
    model.opset_import[0].version = 24
    assert fuse(model, target="dml").model.opset_import[0].version == 24
    with pytest.raises(UsageError, match=r"dml leaves to the CPU the \w+ node .*opset 24"):
        fuse(model, target="dml", graph_capture=True)


@pytest.mark.parametrize(
    ("name", "options", "is_captured"),
    [("optimum-llama", {}, True), ("optimum-llama", {"graph_capture": False}, False), ("optimum-llama-q8", {}, False)],
)
def test_a_genai_folder_for_directml_can_be_captured_or_names_the_release_it_needs(
    name, options, is_captured, tmp_path
):
    report, _ = packaged(fixture(name), tmp_path, target="dml", eos_token_id=NO_END, **options)
    (provider,) = config_of(tmp_path)["model"]["decoder"]["session_options"]["provider_options"]
    assert provider == {"dml": {"enable_graph_capture": str(int(is_captured))}}
    assert warned(report, "onnxruntime-genai 0.15") is not is_captured
