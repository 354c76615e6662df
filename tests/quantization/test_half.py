"""`--precision fp16` and `bf16`."""

import onnx
import pytest
from onnx import TensorProto
from support import fixture, folder_fixture, having
from support.judge import judge
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load

FP16 = Options(precision="fp16")
HALF = TensorProto.FLOAT16


def types_of(model, *operators):
    facts = derive(load(model))
    return {facts[node.output].dtype for node in facts.index.nodes() if node.proto.op_type in operators}


def interface(model):
    return {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)} - {7, 9}


@pytest.mark.parametrize(
    "name",
    [
        *("optimum-qwen3", "optimum-bloom", "optimum-gpt_oss", "optimum116-llama-merged", "optimum-llama-q4"),
        *("torchscript-llama-functions", "dynamo-llama-opset23"),
    ],
)
def test_it_agrees_with_the_export_on_every_padding(name, tmp_path):
    result = gqa_fuser.fuse(fixture(name), path := tmp_path / "half.onnx", FP16)
    assert interface(result.model) == types_of(path, "GroupQueryAttention") == {HALF}
    assert 0 < result.report.loss.divergence < 1e-3
    found = {key: verdict for key, (verdict, _) in judge(fixture(name), path, loose=True).items()}
    assert {"single", "left-padded", "right-padded"} <= having("ok", found) and not having("WRONG", found)
    assert path.stat().st_size < fixture(name).stat().st_size


def test_angles_and_the_sums_of_norms_stay_in_float32():
    model = gqa_fuser.fuse(fixture("optimum-llama"), options=FP16).model
    assert types_of(model, "Cos", "Sin", "ReduceMean", "Pow", "Sqrt") == {TensorProto.FLOAT}
    assert types_of(model, "Sigmoid", "RotaryEmbedding") == {HALF}


def test_a_layer_that_is_left_keeps_its_masks_range(tmp_path):
    onnx.save(build(Variant(layers=2, twist="tiled_heads")), original := tmp_path / "original.onnx")
    gqa_fuser.fuse(original, path := tmp_path / "half.onnx", FP16)
    assert types_of(path, "Softmax") == {TensorProto.FLOAT}
    assert judge(original, path, loose=True)["left-padded"][0] == "ok"


def test_longropes_tables_are_chosen_in_half_precision():
    model = gqa_fuser.fuse(fixture("dynamo-phi3-longrope"), options=Options(precision="fp16", target="cuda")).model
    assert types_of(model, "If") == {HALF}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_float32_export_reaches_a_half_precision_target(precision):
    with pytest.raises(UsageError, match="--precision fp16"):
        gqa_fuser.fuse(fixture("optimum-llama"), options=Options(target="cuda"))
    result = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(target="cuda", precision=precision))
    assert interface(result.model) == {HALF if precision == "fp16" else TensorProto.BFLOAT16}
    assert result.report.loss.divergence < 1e-2
    assert {layer.status for layer in gqa_fuser.inspect(result.model, Options(target="cuda")).layers} == {"kept"}


def test_what_another_graph_feeds_keeps_its_type(tmp_path):
    gqa_fuser.fuse(folder_fixture("optimum-whisper"), tmp_path, FP16)
    for path in tmp_path.glob("decoder*.onnx"):
        graph = onnx.load(path).graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        assert {dtype for name, dtype in types.items() if "encoder" in name} == {TensorProto.FLOAT}
        assert {dtype for name, dtype in types.items() if ".decoder." in name} == {HALF}
