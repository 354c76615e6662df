"""Each way in which a graph can read a weight, in a graph of a few nodes that is compared with its original."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support import op_counts
from support.decoder import open_session
from support.small_graphs import distance, feeds, float_count, small_graph, summary

import gqa_fuser
from gqa_fuser import InputError, Options
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from gqa_fuser.verification.reduced_model import reduced_model

# Each has its nodes, the shapes of its weights, and how many MatMulNBits nodes it gets.
FORMS = {
    "gemm with factors": (
        "r = Reshape(x, rows) y = Gemm<alpha = 0.5, beta = 3.0>(r, w, c)",
        {"w": (32, 48), "c": (48,)},
        1,
    ),
    "gemm, both turned": (
        "r = Reshape(x, rows) t = Transpose(r) y = Gemm<transA = 1, transB = 1>(t, w)",
        {"w": (48, 32)},
        1,
    ),
    "gemm, on the left": ("r = Reshape(x, rows) y = Gemm<transB = 1>(w, r, c)", {"w": (48, 32), "c": (48, 1)}, 1),
    "gemm, turned on the left": (
        "r = Reshape(x, rows) t = Transpose(r) y = Gemm<transA = 1>(w, t)",
        {"w": (32, 32)},
        1,
    ),
    "on the left": ("t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(w, t)", {"w": (32, 32)}, 1),
    "gathered": ("e = Gather(w, last) t = Transpose(e) y = MatMul(x, t)", {"w": (3, 32, 32)}, 1),
    "gathered in the middle": ("e = Gather<axis = 1>(w, last) y = MatMul(x, e)", {"w": (32, 3, 32)}, 1),
    "sliced": ("s = Slice(w, one, two, zero) e = Squeeze(s, zero) y = MatMul(x, e)", {"w": (3, 32, 32)}, 1),
    "split": ("a, b = Split<axis = 1>(w) p = MatMul(x, a) q = MatMul(x, b) y = Sub(p, q)", {"w": (32, 64)}, 2),
    "reshaped": ("e = Reshape(w, rows) y = MatMul(x, e)", {"w": (2, 512)}, 1),
    "measured": ("s = Shape<start = 1>(w) z = ConstantOfShape(s) p = MatMul(x, w) y = Add(p, z)", {"w": (32, 48)}, 1),
    "giving its type": ("c = CastLike(x, w) y = MatMul(c, w)", {"w": (32, 48)}, 1),
    "stacked, one input": ("r = Reshape(x, rows) y = MatMul(r, w)", {"w": (3, 32, 32)}, 3),
    "stacked, broadcast": ("u = Unsqueeze(x, one) y = MatMul(u, w)", {"w": (1, 3, 32, 32)}, 3),
    "stacked twice": (
        "r = Reshape(x, rows) p = MatMul(r, w) y = MatMul(p, v)",
        {"w": (3, 32, 32), "v": (3, 32, 16)},
        6,
    ),
    "stacked on the left": ("r = Reshape(x, rows) t = Transpose(r) y = MatMul(w, t)", {"w": (3, 32, 32)}, 3),
    "stacked along the batch": ("y = MatMul(x, w)", {"w": (2, 32, 32)}, 0),
    "stacked on two axes": ("r = Reshape(x, rows) y = MatMul(r, w)", {"w": (2, 3, 32, 32)}, 0),
    "chosen by the input": (
        "s = Slice(x, zero, two, two) i = ArgMax<axis = 2, keepdims = 0>(s) e = Gather(w, i) "
        "u = Unsqueeze(x, two) y = MatMul(u, e)",
        {"w": (2, 32, 32)},
        0,
    ),
    "joined": ("e = Concat<axis = 1>(w, v) y = MatMul(x, e)", {"w": (32, 32), "v": (32, 48)}, 0),
    "einsum": ('y = Einsum<equation = "bsk,hkd->bshd">(x, w)', {"w": (32, 32, 17)}, 0),
    "pointwise filter": ("t = Transpose<perm = [0, 2, 1]>(x) y = Conv(t, w)", {"w": (48, 32, 1)}, 0),
    "filter": ("t = Transpose<perm = [0, 2, 1]>(x) y = Conv(t, w)", {"w": (8, 32, 3)}, 0),
    "added table": (
        "n = Shape<start = 1, end = 2>(x) p = Slice(w, zero, n, zero) a = Add(x, p) y = MatMul(a, v)",
        {"w": (20, 32), "v": (32, 32)},
        1,
    ),
}


def quantized(model, **options):
    return gqa_fuser.fuse(
        model, options=Options(**{"precision": "int8", "calibrate": False, "verify": False} | options)
    )


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.02), ("int4", 0.16), ("w8a8", 0.03)])
def test_it_is_stored_small_and_computes_the_same(name, precision, tolerance):
    nodes, shapes, kernels = FORMS[name]
    model = small_graph(nodes, shapes)
    result = quantized(model, precision=precision, calibrate=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert 0 < distance(model, result.model) < tolerance
    assert float_count(result.model) < float_count(model) / 8
    assert precision == "w8a8" or op_counts(result.model)["MatMulNBits"] == kernels


@pytest.mark.parametrize("name", ["filter", "added table", "einsum"])
def test_delicate_weights_and_odd_rows_keep_8_bits(name):
    nodes, shapes, _ = FORMS[name]
    assert f"{np.prod(shapes['w']):,} " in summary(quantized(small_graph(nodes, shapes), precision="int4"))
    packed = {
        each.name: each for each in quantized(small_graph(nodes, shapes), precision="int4").model.graph.initializer
    }
    assert np.prod(packed["w/quantized"].dims) == np.prod(shapes["w"])


@pytest.mark.parametrize("size", [1e-7, 1.0, 3e3])
def test_scales_are_float16_only_where_that_holds_them(size):
    model = small_graph(FORMS["filter"][0], {"w": np.random.default_rng(0).normal(0, size, (8, 32, 3))})
    result = quantized(model).model
    scales = next(each for each in result.graph.initializer if each.name == "w/scales")
    assert distance(model, result) < 0.01 and (scales.data_type == TensorProto.FLOAT16) == (size >= 1)


def executed(model, given, folder):
    """The profile of one run, as text."""
    session = open_session(model.SerializeToString(), profile=folder / "profile")
    session.run(None, given)
    return (folder / session.end_profiling()).read_text()


def test_onnxruntime_unpacks_at_load(tmp_path):
    model = quantized(small_graph(*FORMS["pointwise filter"][:2]), precision="int4").model
    events = executed(model, feeds(model), tmp_path)
    assert "Conv" in events and "Gather" not in events and "Cast" not in events


def test_a_float32_model_computes_nothing_in_float16(tmp_path):
    """Many devices have no float16 for WebGPU."""
    model = quantized(small_graph(EMBEDDING, {"w": (50, 32)}, "int64[batch, tokens] ids")).model
    assert TensorProto.FLOAT16 in {each.data_type for each in model.graph.initializer}
    events = executed(model, {"ids": np.array([[1]])}, tmp_path)
    assert "uint8" in events and "float16" not in events


SCORES = "p = MatMul(x, v) t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(p, t) "
LEFT = {
    "need their precision": ("p = MatMul(x, v) r = Slice(w, zero, one, zero) y = Mul(p, r)", {}),
    "such as masks": (SCORES + "m = Slice(w, zero, one, zero) n = Slice(m, zero, one, one) y = Add(s, n)", {}),
    "left by --exclude": ("p = MatMul(x, v) y = MatMul(p, w)", {"exclude": ("w",)}),
    "by --exclude": ("p = MatMul(x, v) r = Slice(w, zero, one, zero) y = Add(p, r)", {"exclude": ("w",)}),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_stays_float_is_unchanged_and_the_summary_says_why(reason):
    nodes, options = LEFT[reason]
    model = small_graph(nodes, {"w": (32, 32), "v": (32, 32)})
    result = quantized(model, **options)
    assert model.graph.initializer[0] in result.model.graph.initializer
    assert "50.0% of the weights stay float: 1,024 " in summary(result) and reason in summary(result)
    own = result.report.passes[-1]
    assert own.weights == 2048 and [count for words, count in own.float_weights if reason in words] == [1024]


def test_a_weight_that_can_be_overridden_stays():
    model = small_graph("p = MatMul(x, v) y = MatMul(p, w)", {"w": (32, 32), "v": (32, 32)})
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", TensorProto.FLOAT, [32, 32]))
    assert "1,024 that a caller can override" in summary(quantized(model))


def test_too_much_is_not_unpacked_at_load(monkeypatch):
    monkeypatch.setattr("gqa_fuser.quantization.matrices._MOST_UNPACKED_WEIGHTS", 2000)
    assert "1,536 that have no quantized kernel" in summary(quantized(small_graph(*FORMS["joined"][:2])))


@pytest.mark.parametrize("value", [-np.inf, np.finfo(np.float32).min, np.nan])
def test_an_added_table_with_extreme_values_stays(value):
    table = np.zeros((20, 32))
    table[-1, -1] = value
    model = small_graph(FORMS["added table"][0], {"w": table, "v": (32, 32)})
    assert "640 in tables with extreme values" in summary(quantized(model))


def test_a_matrix_that_is_not_finite_is_an_error():
    with pytest.raises(InputError, match="'w' is not finite"):
        quantized(small_graph("y = MatMul(x, w)", {"w": np.full((32, 32), np.inf)}))


def test_a_graph_with_nothing_to_quantize_says_so():
    report = quantized(small_graph("y = MatMul(x, w)", {"w": (32, 2)})).report
    assert not report.ok and "finds no weights" in report.warnings[-1]


@pytest.mark.parametrize(("flaw", "copies"), [(0.0, 1), (1e-3, 2)])
@pytest.mark.parametrize("reader", ["MatMul(x, {})", 'Einsum<equation = "bsk,kd->bsd">(x, {})'])
def test_equal_constants_in_two_branches_are_stored_once(reader, flaw, copies):
    branches = [f"{name}_branch = {name} () => (float[b, s, 32] {name}_y) {{ {name}_y = {reader.format(name + '_w')} }}"
                for name in ("then", "else")]  # fmt: skip
    nodes = "m = ReduceMean<keepdims = 0>(x) c = Cast<to = 9>(m) y = If<{}, {}>(c)".format(*branches)
    model = small_graph(nodes.replace("= then ()", "= a ()").replace("= else ()", "= b ()"), {})
    values = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    for branch in model.graph.node[-1].attribute:
        branch.g.initializer.append(numpy_helper.from_array(values, branch.name.replace("branch", "w")))
        values[5, 5] += flaw
    result = quantized(model).model
    assert sum(each.data_type == TensorProto.UINT8 for each in result.graph.initializer) == copies
    assert distance(model, result) < 0.02 and float_count(result) < 256


EMBEDDING = "y = Gather(w, ids)"


@pytest.mark.parametrize("width", [32, 40, 33])
@pytest.mark.parametrize(
    "nodes", [EMBEDDING, "e = Gather(w, ids) t = Transpose(w) p = MatMul(e, t) y = Concat<axis = 2>(e, p)"]
)
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.01), ("int4", 0.12)])
def test_an_embedding_gives_its_rows_and_raises_past_them(nodes, width, precision, tolerance):
    model = small_graph(nodes, {"w": (50, width)}, "int64[batch, tokens] ids")
    result = quantized(model, precision=precision).model
    assert sum(each.data_type == TensorProto.UINT8 for each in result.graph.initializer) == 1
    assert distance(model, result, {"ids": np.array([[0, 49, -1], [7, 7, -50]])}) < tolerance
    session = open_session(result.SerializeToString())
    assert session.run(None, {"ids": np.zeros((2, 0), np.int64)})[0].shape[:2] == (2, 0)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"ids": np.array([[50]])})


def test_a_table_whose_head_is_excluded_is_not_stored_twice():
    nodes = "e = Gather(w, ids) p = MatMul(e, v) t = Transpose(w) y = MatMul(p, t)"
    model = small_graph(nodes, {"w": (50, 32), "v": (32, 32)}, "int64[batch, tokens] ids")
    model.graph.node[-1].name = "head"
    result = quantized(model, exclude=("head",)).model
    assert [each.name for each in result.graph.initializer if each.name.startswith("w")] == ["w"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_quantized_embedding_can_be_made_narrow(target):
    """The checks of a large model run such a copy, so that their memory does not grow with it."""
    model = small_graph(EMBEDDING, {"w": (4096, 64)}, "int64[batch, tokens] ids")
    result = quantized(model, precision="int4", target=target).model
    narrow = reduced_model(derive(load(result)), narrow=True)
    assert len(narrow) < result.ByteSize() / 8
    assert distance(model, onnx.load_from_string(narrow), {"ids": np.array([[0, 127]])}) < 0.12


def test_a_second_run_leaves_the_scales_of_the_first():
    nodes = "e = Gather(w, ids) p = MatMul(e, v) y = MatMul(p, u)"
    model = small_graph(nodes, {"w": (50, 512), "v": (512, 512), "u": (512, 32)}, "int64[batch, tokens] ids")
    first = quantized(model, exclude=("u",)).model
    second = quantized(first, precision="int4")
    assert all(each in second.model.graph.initializer for each in first.graph.initializer if each.name != "u")
    assert "16,384 weights have 4 bits" in summary(second) and "8,992 in the scales of weights" in summary(second)
