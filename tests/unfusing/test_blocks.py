"""Weights that are quantized in blocks keep their values and their size."""

import tracemalloc

import numpy as np
import onnx
import onnx.reference
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from support import fixture, op_counts
from support.compare import SCENARIOS, logits
from support.decoder import open_session
from support.edits import add_input, add_node
from support.quantized import CASES, Matrix, assert_close, case, contrib, model_of, product, tied, typed_table
from support.standard import assert_standard

import gqa_fuser
from gqa_fuser import Options, VerificationError
from gqa_fuser.decompositions import blocks, packing
from gqa_fuser.report import FinalRun
from gqa_fuser.verification import reduced_model


def unfused(model, **options):
    result = gqa_fuser.unfuse(model, **options)
    assert result.report.ok and result.report.final_run.provider, result.report
    assert_standard(result.model)
    return result.model


def run(model, feeds):
    """With onnxruntime's default optimizations."""
    return open_session(model.SerializeToString()).run(None, feeds)[0]


def stored_bytes(model):
    return sum(len(each.raw_data) for each in model.graph.initializer)


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_the_size_stay(name):
    given = case(name)
    model = unfused(given.model)
    assert_close(run(model, given.feeds), given.expected)
    assert stored_bytes(model) <= 1.04 * stored_bytes(given.model)
    assert model.opset_import[0].version == given.model.opset_import[0].version


@pytest.mark.parametrize("make", [product, tied])
@pytest.mark.parametrize("options", [{}, {"zeros": "packed"}, {"bits": 8}, {"block": 64}], ids=str)
def test_onnxruntime_rounds_the_activations_only_where_the_input_allowed_it(make, options, tmp_path):
    for level in (0, 4):
        given = make(level=level, **options)
        model = unfused(given.model)
        settings = ort.SessionOptions()
        settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "optimized.onnx"), 3
        (found,) = ort.InferenceSession(model.SerializeToString(), settings).run(None, given.feeds)
        assert op_counts(onnx.load(tmp_path / "optimized.onnx"))["MatMulNBits"] == bool(level)
        assert_close(found, given.expected, 2e-2 if level else None)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_matrix_may_take_many_pieces(bits, level, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE", 100)
    monkeypatch.setattr(packing, "_STRIP", 300)
    given = product(rows=57, width=147, bits=bits, zeros="packed", level=level)
    (found,) = onnx.reference.ReferenceEvaluator(unfused(given.model)).run(None, given.feeds)
    assert_close(found, given.expected)


def test_zero_points_that_the_cpu_kernel_ignores_are_a_warning():
    assert not gqa_fuser.unfuse(case("g_idx, float zeros").model).report.warnings
    assert "ignores the zero points" in gqa_fuser.unfuse(case("g_idx, packed zeros").model).report.warnings[0]


def test_a_higher_opset_brings_dequantize_linear():
    model = onnx.load(fixture("optimum-llama-q4"))
    low, high = unfused(model), unfused(model, opset=21)
    assert (op_counts(low)["DequantizeLinear"], op_counts(high)["DequantizeLinear"]) == (0, 15)
    expected = logits(open_session(fixture("optimum-llama-q4")), SCENARIOS["batch"])
    for result in (low, high):
        assert_close(logits(open_session(result.SerializeToString()), SCENARIOS["batch"]), expected, 1e-4)


@pytest.mark.parametrize("opset", [14, 21])
@pytest.mark.parametrize("is_outer", [True, False])
def test_branches_share_an_outer_matrix_or_have_their_own(is_outer, opset):
    given, matrix = product(opset), Matrix()
    graph = given.model.graph
    own = [] if is_outer else list(graph.initializer)
    branches = {
        branch: helper.make_graph(
            [matrix.product(x, branch)],
            branch,
            [],
            [helper.make_tensor_value_info(branch, TensorProto.FLOAT, None)],
            own,
        )
        for branch, x in (("then_branch", "x"), ("else_branch", "negated"))
    }
    add_input(given.model, "which", TensorProto.BOOL, [1])
    del graph.node[:], graph.initializer[: len(own)]
    graph.node.extend(
        [helper.make_node("Neg", ["x"], ["negated"]), helper.make_node("If", ["which"], ["y"], **branches)]
    )
    model = unfused(given.model)
    for which, sign in ((True, 1), (False, -1)):
        assert_close(run(model, given.feeds | {"which": np.array([which])}), sign * given.expected)
    assert not is_outer or stored_bytes(model) == stored_bytes(given.model)


def test_a_caller_can_still_override_a_weight():
    given = product()
    add_input(given.model, "w_scales", TensorProto.FLOAT, [24, 3])
    model = unfused(given.model)
    assert_close(run(model, given.feeds), given.expected)
    assert_close(run(model, given.feeds | {"w_scales": 2 * Matrix().stored["w_scales"]}), 2 * given.expected)


def test_a_table_that_a_standard_node_reads_too_is_stored_once():
    given = typed_table(TensorProto.INT4)
    whole = add_node(given.model, "DequantizeLinear", "q", "scales", axis=1, block_size=16)
    given.model.graph.output.append(helper.make_tensor_value_info(whole, TensorProto.FLOAT, [200, 48]))
    model = unfused(given.model)
    assert_close(run(model, given.feeds), given.expected)
    assert stored_bytes(model) == stored_bytes(given.model)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("rows", "width"), [(8, 64), (7, 45), (6000, 96)])
def test_the_codes_of_bitsandbytes(quant_type, rows, width, large):
    random = np.random.default_rng(0)
    feeds = {"x": random.normal(size=(2, 3, width)).astype(np.float32)}
    weights = {
        "codes": random.integers(0, 256, -(-rows * width // 2), np.uint8),
        "largest": random.random(-(-rows * width // 64), np.float32),
    }
    node = contrib("MatMulBnb4", ["x", *weights], K=width, N=rows, block_size=64, quant_type=quant_type)
    model = model_of([node], feeds, {"y": (TensorProto.FLOAT, 3)}, weights, opset=14)
    assert_close(run(unfused(model), feeds), run(model, feeds))


def _with(given, **attributes):
    node = given.model.graph.node[-1]
    kept = [each for each in node.attribute if each.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*each) for each in attributes.items())])
    return given


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (_with(product(), bits=3), "MatMulNBits with 3 bits"),
        (_with(product(), block_size=64), "1152 elements in 'w_q', where its sizes call for 1536"),
        (product(opset=10), "the model has opset 10"),
        (typed_table(TensorProto.INT4, quantize_axis=0, opset=18), "which needs --opset 21"),
    ],
    ids=["bits", "size", "opset", "table"],
)
def test_what_cannot_be_written_is_left_with_a_reason(given, reason):
    report = gqa_fuser.unfuse(given.model).report
    assert not report.ok and not report.replaced and reason in report.left[0].reason


@pytest.fixture
def large(monkeypatch):
    """Every model counts as large, so the whole is compared with narrow weights."""
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", 0)


def test_a_large_model_is_verified_in_two_parts(large):
    report = gqa_fuser.unfuse(fixture("genai-llama-int4")).report
    assert report.ok and "narrow weights agrees" in report.verification and "its kernel" in report.verification
    assert max(each.error or 0 for each in report.scenarios) < 1e-4  # although the input may round its activations
    assert report.final_run == FinalRun("CPUExecutionProvider", "narrow")


def test_a_matrix_with_g_idx_can_be_made_narrow(large, monkeypatch):
    monkeypatch.setattr(reduced_model, "_MOST_WHEN_NARROW", 400_000)
    assert gqa_fuser.unfuse(product(rows=2048, width=512, shuffled=True).model).report.ok


def _swapped(right):
    return lambda packed, bits, axis=1: right(packed << 4 | packed >> 4, bits, axis)


def _last_row_wrong(right):
    def float_matrix(store, tensor, shape, transposed):
        values = store.array(right(store, tensor, shape, transposed)).copy()
        (values.T if transposed else values)[-1] *= 1.1
        return store.deferred(tensor.data_type, values.shape, lambda: values)

    return float_matrix


@pytest.mark.parametrize(
    ("given", "owner", "name", "change"),
    [
        (lambda: product(level=4), packing, "unpack", _swapped),
        (lambda: product(opset=14), packing, "unpack", _swapped),
        (lambda: tied(), blocks, "middle", lambda right: lambda bits: right(bits) - 1),
        (lambda: product(rows=9000, level=4), packing, "float_matrix", _last_row_wrong),
        (lambda: product(rows=9000), packing, "float_matrix", _last_row_wrong),
    ],
    ids=["stored order", "unpacked order", "zero point", "last column", "last row"],
)
def test_a_fault_in_a_large_model_fails_verification(given, owner, name, change, large, monkeypatch):
    model = given().model
    assert gqa_fuser.unfuse(model).report.ok
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with pytest.raises(VerificationError, match=r"Verification failed for the (MatMulNBits|GatherBlockQuantized) node"):
        gqa_fuser.unfuse(model)


def test_no_matrix_is_in_memory_whole(tmp_path, large, monkeypatch):
    monkeypatch.setattr(packing, "_STRIP", 2**20)
    rows, width = 8192, 8192
    weights = {"q": np.resize(np.arange(251, dtype=np.uint8), (rows, width // 32, 16))}
    weights["scales"] = np.ones((rows, width // 32), np.float32)
    node = contrib("MatMulNBits", ["x", *weights], K=width, N=rows, bits=4, block_size=32, accuracy_level=4)
    model = model_of([node], {"x": np.zeros((1, 1, width), np.float32)}, {"y": (TensorProto.FLOAT, 3)}, weights)
    onnx.save(model, path := tmp_path / "in.onnx")
    gqa_fuser.unfuse(product().model)  # the imports
    tracemalloc.start()
    try:
        assert gqa_fuser.unfuse(path, tmp_path / "out.onnx").report.ok
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weights["q"].nbytes * 0.75


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-llama", {"precision": "int4"}),
        ("optimum-gemma2", {"precision": "int4", "last_token_logits": True}),
        ("optimum-gemma2", {"precision": "int8", "target": "cuda"}),
        ("optimum-gemma2", {"precision": "w8a8"}),
        ("optimum116-llama-merged", {"precision": "int4"}),
        ("optimum-bert", {"precision": "int8"}),
    ],
    ids=str,
)
def test_what_fuse_quantized_is_unfused(name, options):
    fused = gqa_fuser.fuse(fixture(name), options=Options(verify=False, **options)).model
    # A float32 DequantizeLinear takes float32 scales, where `fuse` stored halves.
    cast = {node.input[0] for node in fused.graph.node if node.op_type == "Cast"}
    half_scales = sum(len(each.raw_data) for each in fused.graph.initializer if each.name in cast)
    assert stored_bytes(unfused(fused)) <= 1.05 * (stored_bytes(fused) + half_scales)


def test_fuse_leaves_quantized_products_as_they_are_and_takes_them_unfused():
    assert op_counts(gqa_fuser.fuse(fixture("optimum-llama-q4"), options=Options(verify=False)).model)["MatMulNBits"]
    assert gqa_fuser.fuse(unfused(fixture("genai-llama-int4"))).report.fused == 2
