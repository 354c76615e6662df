"""`--precision fp16` and `bf16`."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import cuda, fixture, folder_fixture, having
from support.decoder import open_session
from support.judge import judge
from support.overflowing import cache_types, summary, weights_of, wide_products
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.analysis.derive import derive
from gqa_fuser.callers import declared_caller
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import load
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.half_advice import overflow_advice

FP16 = Options(precision="fp16")
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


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


@pytest.mark.parametrize("more", [{}, {"skip_padding": True}, {"ort_version": "1.32"}], ids=str)
def test_a_masked_language_models_scores_stay_float32(more):
    """transformers.js's pipelines, but for generation, raise on any other."""
    model = gqa_fuser.fuse(fixture("optimum-bert"), options=Options(precision="fp16", **more)).model
    assert model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def test_what_another_graph_feeds_keeps_its_type(tmp_path):
    gqa_fuser.fuse(folder_fixture("optimum-whisper"), tmp_path, FP16)
    for path in tmp_path.glob("decoder*.onnx"):
        graph = onnx.load(path).graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        assert {dtype for name, dtype in types.items() if "encoder" in name} == {TensorProto.FLOAT}
        assert {dtype for name, dtype in types.items() if ".decoder." in name} == {HALF}


def one_graph(nodes, inputs, weights, output="y"):
    """A model with float32 `weights` by name, and inputs as (name, type, shape)."""
    stored = [numpy_helper.from_array(np.asarray(values, np.float32), name) for name, values in weights.items()]
    declared = [helper.make_tensor_value_info(*each) for each in inputs]
    graph = helper.make_graph(nodes, "graph", declared, [helper.make_tensor_value_info(output, FLOAT, None)], stored)
    return onnx.shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    )


def assert_agree(original, converted, feeds, tolerance=5e-3):
    want, got = (open_session(model.SerializeToString()).run(None, feeds)[0] for model in (original, converted))
    assert got.dtype == np.float32 and np.abs(got - want).max() < tolerance * np.abs(want).max()


def stored_types(model):
    return {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) > 1}


def random():
    return np.random.default_rng(0)


TOKENS = ("input_ids", TensorProto.INT64, ["batch", "tokens"])
SOME_TOKENS = {"input_ids": np.array([[3, 90, 41, 7]])}


def test_an_embedding_graph_is_stored_small_and_gives_float32():
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["y"])]
    original = one_graph(nodes, [TOKENS], {"table": random().normal(0, 1, (128, 32))})
    converted = gqa_fuser.fuse(original, options=FP16).model
    assert stored_types(converted) == {HALF}
    assert_agree(original, converted, SOME_TOKENS)


@pytest.mark.parametrize("dtype", [FLOAT, TensorProto.UINT8])
def test_a_vision_tower_takes_and_gives_what_it_did(dtype):
    nodes = [
        helper.make_node("Cast", ["pixels"], ["x"], to=FLOAT),
        helper.make_node("Conv", ["x", "patch"], ["patches"], strides=[4, 4]),
        helper.make_node("Transpose", ["patches"], ["rows"], perm=[0, 2, 3, 1]),
        helper.make_node("LayerNormalization", ["rows", "gain"], ["normed"]),
        helper.make_node("MatMul", ["normed", "projection"], ["y"], name="projection"),
    ]
    weights = {
        "patch": random().normal(0, 20, (32, 3, 4, 4)),
        "gain": np.ones(32),
        "projection": random().normal(0, 1, (32, 48)),
    }
    original = one_graph(nodes, [("pixels", dtype, ["batch", 3, 16, 16])], weights)
    converted = gqa_fuser.fuse(original, options=FP16).model
    assert stored_types(converted) == types_of(converted, "MatMul") == {HALF}
    pixels = random().integers(0, 256, (1, 3, 16, 16)).astype(helper.tensor_dtype_to_np_dtype(dtype))
    assert_agree(original, converted, {"pixels": pixels})


def test_a_loop_stays_in_float32_between_half_layers():
    body = helper.make_graph(
        [
            helper.make_node("MatMul", ["state", "step"], ["product"]),
            helper.make_node("Add", ["product", "x"], ["next"]),
            helper.make_node("Identity", ["go"], ["on"]),
        ],
        "body",
        [
            helper.make_tensor_value_info(*each)
            for each in (("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, []), ("state", FLOAT, None))
        ],
        [helper.make_tensor_value_info("on", TensorProto.BOOL, []), helper.make_tensor_value_info("next", FLOAT, None)],
    )
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "first"], ["x"]),
        helper.make_node("Constant", [], ["trips"], value_int=3),
        helper.make_node("Loop", ["trips", "", "x"], ["y"], body=body),
    ]
    weights = {
        name: random().normal(0, 0.2, (rows, 32)) for name, rows in (("table", 128), ("first", 32), ("step", 32))
    }
    original = one_graph(nodes, [TOKENS], weights)
    result = gqa_fuser.fuse(original, options=FP16)
    assert HALF in types_of(result.model, "MatMul") and "in loops" in summary(result.report)
    assert_agree(original, result.model, SOME_TOKENS)


def test_integers_in_floats_stay_exact():
    nodes = [
        helper.make_node("Cast", ["input_ids"], ["number"], to=FLOAT),
        helper.make_node("Add", ["number", "offset"], ["shifted"]),
        helper.make_node("Sub", ["shifted", "offset"], ["back"]),
        helper.make_node("Cast", ["back"], ["row"], to=TensorProto.INT64),
        helper.make_node("Gather", ["table", "row"], ["y"]),
    ]
    original = one_graph(nodes, [TOKENS], {"offset": 8192, "table": random().normal(0, 1, (128, 32))})
    converted = gqa_fuser.fuse(original, options=FP16).model
    assert types_of(converted, "Add", "Sub") == {FLOAT}
    assert_agree(original, converted, SOME_TOKENS)


@pytest.mark.parametrize(
    ("operator", "attributes", "options", "dtype"),
    [
        ("ScatterElements", {"reduction": "add"}, FP16, FLOAT),
        ("ScatterElements", {}, FP16, HALF),
        ("Floor", {}, Options(precision="bf16", target="cuda"), FLOAT),
        ("Floor", {}, Options(precision="bf16"), FLOAT),
        ("Floor", {}, Options(precision="fp16", target="cuda"), HALF),
    ],
)
def test_a_node_with_no_narrow_kernel_stays_wide(operator, attributes, options, dtype):
    inputs = ["x", "places", "x"] if operator == "ScatterElements" else ["x"]
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["x"]),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("ConstantOfShape", ["shape"], ["places"], value=numpy_helper.from_array(np.array([0]))),
        helper.make_node(operator, inputs, ["z"], **attributes),
        helper.make_node("MatMul", ["z", "projection"], ["y"]),
    ]
    weights = {"table": random().normal(0, 4, (128, 32)), "projection": random().normal(0, 1, (32, 32))}
    result = gqa_fuser.fuse(one_graph(nodes, [TOKENS], weights), options=options)
    assert types_of(result.model, operator) == {dtype} and FLOAT not in types_of(result.model, "Gather")
    assert ("with no kernel" in summary(result.report)) == (dtype == FLOAT)


@pytest.mark.parametrize(("name", "exclude"), [("optimum-gpt_oss", []), ("optimum-llama", ["*o_proj*", "*.0/Add"])])
def test_cuda_loads_a_bfloat16_norm_whose_input_is_wide(name, exclude, tmp_path):
    cuda.variables()
    options = Options(precision="bf16", target="cuda", exclude=exclude, verify=False)
    gqa_fuser.fuse(fixture(name), path := tmp_path / "half.onnx", options)
    assert cuda.open_session(path)


@pytest.mark.parametrize("glob", ["*lm_head*", "onnx::MatMul_803"])
def test_an_excluded_node_keeps_float32_and_its_weight(glob, tmp_path):
    options = Options(precision="fp16", exclude=[glob], verify=False)
    result = gqa_fuser.fuse(fixture("optimum-llama"), path := tmp_path / "half.onnx", options)
    assert wide_products(path) == {"/lm_head/MatMul"} and "1 node excluded" in summary(result.report)
    assert weights_of(result.model, "lm_head") == weights_of(onnx.load(fixture("optimum-llama")), "lm_head")
    assert interface(result.model) == {HALF}


@pytest.mark.parametrize(("glob", "dtype"), [("*layers.0/self_attn*", HALF), ("*self_attn*", FLOAT)])
def test_the_cache_keeps_float32_only_if_every_layer_is_excluded(glob, dtype, tmp_path):
    options = Options(precision="fp16", exclude=[glob], verify=False)
    gqa_fuser.fuse(fixture("optimum-llama"), path := tmp_path / "half.onnx", options)
    assert cache_types(path) == types_of(path, "GroupQueryAttention") == {dtype}
    assert "/model/layers.0/self_attn/o_proj/MatMul" in wide_products(path)


def test_what_is_excluded_from_quantization_is_half_like_the_rest(tmp_path):
    options = Options(precision="int4", target="cuda", exclude=["*lm_head*"], verify=False)
    gqa_fuser.fuse(fixture("optimum-llama"), path := tmp_path / "q4f16.onnx", options)
    assert not wide_products(path)


@pytest.mark.parametrize(
    ("options", "is_offered"),
    [({}, False), ({"target": "webgpu"}, False), ({"layout": "transformers.js"}, False), ({"target": "cuda"}, True)],
)
def test_bfloat16_is_advised_only_where_it_runs(options, is_offered):
    options = Options(precision="fp16", **options)
    advice = overflow_advice(Settings(options, declared_caller(options), Config()))
    assert "--exclude" in advice and ("bf16" in advice) == is_offered
