"""What onnxruntime's optimizer and its 8-bit quantizers write, each alone in a model, against its kernel."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.decoder import open_session
from support.quantized import assert_close, contrib, model_of
from support.standard import assert_standard

import gqa_fuser
from gqa_fuser import VerificationError
from gqa_fuser.decompositions import activations, integers
from gqa_fuser.verification import reduced_model

FLOAT, INT32, UINT8 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.UINT8


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def whole(dtype, *shape):
    """Signed ones are small, since some CPUs saturate on the sum of two products."""
    return np.random.default_rng(shape).integers(*((-60, 60) if dtype == np.int8 else (0, 256)), shape).astype(dtype)


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


def run(model, feeds):
    return open_session(model.SerializeToString()).run(None, feeds)


def assert_same(model, feeds, tolerance=None, **options):
    result = gqa_fuser.unfuse(model, **options)
    assert result.report.ok, result.report
    assert_standard(result.model)
    for wanted, found in zip(run(model, feeds), run(result.model, feeds), strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert_close(found.astype(np.float32), wanted.astype(np.float32), tolerance)


IDS = {
    "ids": np.array([[3, 9, 150, 0], [7, 7, 1, 2]], np.int32),
    "segments": np.array([[0, 0, 1, 1], [0, 1, 0, 0]], np.int32),
    "mask": np.array([[1, 1, 1, 0], [0, 1, 2, 1]], np.int32),
}
TABLES = {"words": (200, 8), "places": (300, 8), "kinds": (2, 8), "weight": (8,), "shift": (8,)}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    ("optional", "positions"),
    [("segments kinds mask", None), ("", None), ("mask", [[5, 6, 7, 9]]), ("segments kinds", [[1, 2, 3, 4], [0] * 4])],
    ids=["bert", "bare", "one row of positions", "positions"],
)
def test_embed_layer_normalization_gives_all_its_outputs(optional, positions, opset):
    names = ["ids", "segments", "words", "places", "kinds", "weight", "shift", "mask"]
    names = [name if name in optional or name not in ("segments", "kinds", "mask") else "" for name in names]
    feeds = {name: value for name, value in IDS.items() if name in names}
    weights = {name: normal(*shape) for name, shape in TABLES.items() if name in names}
    weights |= {"positions": np.array(positions, np.int32)} if positions else {}
    outputs = {"y": (FLOAT, 3), "lengths": (INT32, 1), "sum": (FLOAT, 3)}
    node = contrib("EmbedLayerNormalization", [*names, "positions" if positions else ""], outputs, epsilon=0.01)
    assert_same(model_of([node], feeds, outputs, weights, opset), feeds, verify=False)


def test_its_quantized_form():
    weights = {name: whole(np.uint8, *shape) for name, shape in TABLES.items()}
    weights |= {f"{name}_scale": scalar(0.01 + place / 100) for place, name in enumerate(TABLES)}
    weights |= {f"{name}_zero": scalar(120 + place, np.uint8) for place, name in enumerate(TABLES)}
    outputs = {"y": (FLOAT, 3), "lengths": (INT32, 1)}
    inputs = ["ids", "segments", *TABLES, "mask", *list(weights)[len(TABLES) :]]
    assert_same(
        model_of([contrib("QEmbedLayerNormalization", inputs, outputs)], IDS, outputs, weights, 14), IDS, verify=False
    )


def attention(mask, opset=14, multi_head=False, past=0, **attributes):
    """The mask is an input of any size, so that only the run can tell which form it has."""
    feeds = {"x": normal(2, 5, 8)}
    weights = {"packed": normal(8, 24), "bias": normal(24)} | ({"past": normal(2, 2, 2, past, 4)} if past else {})
    if multi_head:
        node = contrib("MultiHeadAttention", ["x", "x", "x", "bias", "mask"], num_heads=2, **attributes)
    else:
        inputs = ["x", "packed", "bias", "mask", "past" if past else ""]
        node = contrib("Attention", inputs, ["y", "present"][: 1 + bool(past)], num_heads=2, **attributes)
    weights["mask"] = np.array(mask, np.int32)
    model = model_of([node], feeds, {"y": (FLOAT, 3)}, weights, opset)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    return model, feeds


@pytest.mark.parametrize("opset", [14, 23])
@pytest.mark.parametrize(
    "options",
    [
        {"mask": [5, 2]},
        {"mask": [4, 3], "mask_filter_value": -1.0},
        {"mask": [5, 4, 1, 2]},
        {"mask": [5, 3, 0, 5, 8, 0, 5, 8]},
        {"mask": [8, 6], "past": 3, "unidirectional": 1},
        {"mask": [3, 5], "multi_head": True},
        {"mask": np.tril(np.ones((2, 5, 5)), 1)},
    ],
    ids=["lengths", "a weak mask", "starts", "offsets", "after a past", "MultiHeadAttention", "for each query"],
)
def test_each_form_of_mask(options, opset):
    assert_same(*attention(opset=opset, **options))


def test_a_mask_for_the_longest_text_is_cut_to_the_step():
    """Only the CUDA kernel takes this form, so the reference has the part that it reads."""
    mask = np.tril(np.ones((2, 1, 12, 12)), -1) + np.eye(12) * [[[[1]]], [[[0]]]]
    model, feeds = attention(mask, past=3)
    result = gqa_fuser.unfuse(model)
    assert not result.report.remaining and result.report.verified is False
    assert_close(run(result.model, feeds)[0], run(attention(mask[:, 0, 3:8, :8], past=3)[0], feeds)[0])


def test_cached_cross_attention_adds_only_the_bias_of_the_queries():
    feeds = {"x": normal(2, 5, 8)}
    weights = {"keys": normal(2, 2, 7, 4), "values": -normal(2, 2, 7, 4), "bias": normal(24)}
    model = model_of([contrib("MultiHeadAttention", ["x", *weights], num_heads=2)], feeds, {"y": (FLOAT, 3)}, weights)
    assert_same(model, feeds, verify=False)


def t5_bucket(distance, count, is_bidirectional):
    """`distance` is how far the key is behind the query."""
    first = 0
    if is_bidirectional:
        count //= 2
        first, distance = count * (distance < 0), abs(distance)
    exact = count // 2
    if distance < exact:
        return first + max(distance, 0)
    return first + min(exact + int(math.log2(distance / exact) / math.log2(128 / exact) * exact), count - 1)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_the_relative_bias_of_t5(is_bidirectional):
    """Only the CUDA provider has this operator, so `unfuse` compares the rest, and says so."""
    feeds, table = {"x": normal(1, 150, 1)}, normal(3, 32)
    nodes = [
        helper.make_node("Shape", ["x"], ["length"], start=1, end=2),
        contrib(
            "RelativePositionBias",
            ["table", "length", "length"],
            ["bias"],
            max_distance=128,
            is_bidirectional=is_bidirectional,
        ),
        helper.make_node("Unsqueeze", ["x", "heads_axis"], ["scores"]),
        helper.make_node("Add", ["scores", "bias"], ["y"]),
    ]
    weights = {"table": table.reshape(32, 3), "heads_axis": np.array([1])}
    result = gqa_fuser.unfuse(model_of(nodes, feeds, {"y": (FLOAT, 4)}, weights))
    assert_standard(result.model)
    assert not result.report.verified and "RelativePositionBias was NOT compared" in result.report.verification
    buckets = [[t5_bucket(query - key, 32, is_bidirectional) for key in range(150)] for query in range(150)]
    assert_close(run(result.model, feeds)[0], feeds["x"] + table[None, :, buckets])


def integer_model(op, dtype=np.int8, by_column=True, zeros=True, bias=True):
    size = (24,) if by_column else ()
    feeds = {"x": normal(2, 5, 8)}
    weights = {"w": whole(dtype, 8, 24), "scales": np.asarray(np.abs(normal(*size)) / 100), "bias": normal(24)}
    weights["zeros"] = np.asarray(whole(dtype, *size))
    zeros, bias = "zeros" if zeros else "", "bias" if bias else ""
    nodes = [helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"])]
    if op == "DynamicQuantizeMatMul":
        nodes = [contrib(op, ["x", "w", "scales", zeros, bias])]
    elif op == "MatMulIntegerToFloat":
        nodes.append(contrib(op, ["q", "w", "scale", "scales", "zero", zeros, bias]))
    else:
        nodes.append(contrib(op, ["q", "w", bias, "scale", "scales", "", "zero", zeros], num_heads=2))
    return model_of(nodes, feeds, {"y": (FLOAT, 3)}, weights, opset=14), feeds


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("options", [{}, {"dtype": np.uint8, "by_column": False}, {"zeros": False}], ids=str)
@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"])
def test_products_of_integers(op, options, is_large, monkeypatch):
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", -1 if is_large else 2**20)
    assert_same(*integer_model(op, **options))


def test_a_small_fault_in_a_product_of_integers_fails_verification(monkeypatch):
    """The comparison of whole models allows for roundings that fall the other way, and would let it pass."""
    right = integers.integer_product
    monkeypatch.setattr(integers, "integer_product", lambda e, *more: e.b.op("Mul", right(e, *more), scalar(1.002)))
    with pytest.raises(VerificationError, match="the DynamicQuantizeMatMul node"):
        gqa_fuser.unfuse(integer_model("DynamicQuantizeMatMul")[0])


A, B, RESULT = ["a", "a_scale", "a_zero"], ["b", "b_scale", "b_zero"], ["y_scale", "y_zero"]
STATIC = {
    **{"a_scale": scalar(0.013), "b_scale": scalar(0.007), "y_scale": scalar(0.011)},
    **{"a_zero": scalar(120, np.uint8), "b_zero": scalar(131, np.uint8), "y_zero": scalar(100, np.uint8)},
    "which": normal(6) > 0,
}


@pytest.mark.parametrize(
    "node",
    [
        contrib("QLinearAdd", [*A, *B, *RESULT]),
        contrib("QLinearMul", [*A, *B, *RESULT]),
        contrib("QLinearSigmoid", [*A, *RESULT]),
        contrib("QLinearLeakyRelu", [*A, *RESULT], alpha=0.3),
        contrib("QLinearSoftmax", [*A, *RESULT], axis=1, opset=13),
        contrib("QLinearConcat", [*RESULT, *A, *B], axis=2),
        contrib("QLinearWhere", ["which", *A, *B, *RESULT]),
        contrib("QLinearGlobalAveragePool", [*A, *RESULT]),
        contrib("QLinearAveragePool", [*A, *RESULT], kernel_shape=[3], pads=[1, 1], strides=[2]),
    ],
    ids=lambda node: node.op_type,
)
def test_static_quantization_differs_by_one_step_at_most(node):
    feeds = {"x": normal(2, 4, 6)}
    nodes = [
        contrib("QuantizeLinear", ["x", *A[1:]], ["a"]),
        helper.make_node("Cos", ["x"], ["other"]),
        contrib("QuantizeLinear", ["other", *B[1:]], ["b"]),
        node,
        contrib("DequantizeLinear", ["y", *RESULT], ["z"]),
    ]
    weights = STATIC | ({"y_scale": scalar(1 / 256)} if node.op_type == "QLinearSoftmax" else {})  # as the tool has it
    model = model_of(nodes, feeds, {"z": (FLOAT, 3)}, weights, opset=14)
    assert_same(model, feeds, tolerance=0.0111 / np.abs(run(model, feeds)[0]).max())


@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize("turned", [0, 1])
def test_a_quantized_gemm(turned, quantizes):
    feeds = {"x": normal(2, 4, 6)}
    weights = STATIC | {"b": whole(np.int8, *(6, 10)[:: 1 - 2 * turned]), "b_scale": np.abs(normal(10)) / 50}
    weights |= {"b_zero": np.zeros(10, np.int8), "c": whole(np.int32, 10) * 20, "rows": np.array([-1, 6])}
    nodes = [
        helper.make_node("Reshape", ["x", "rows"], ["flat"]),
        helper.make_node("QuantizeLinear", ["flat", *A[1:]], ["a"]),
        contrib("QGemm", [*A, *B, "c", *(RESULT if quantizes else [])], alpha=0.7, transB=turned),
    ]
    model = model_of(nodes, feeds, {"y": (UINT8 if quantizes else FLOAT, 2)}, weights)
    assert_same(model, feeds, 0.01 if quantizes else None)


def test_integers_of_16_bits_need_a_later_opset():
    feeds = {"x": normal(2, 4, 6)}
    weights = {"scale": scalar(1e-3), "zero": scalar(7, np.int16)}
    nodes = [contrib("QuantizeLinear", ["x", *weights], ["q"]), contrib("DequantizeLinear", ["q", *weights])]
    model = model_of(nodes, feeds, {"y": (FLOAT, 3)}, weights, opset=14)
    assert ["needs --opset 21" in each.reason for each in gqa_fuser.unfuse(model).report.left] == [True, True]
    assert_same(model, feeds, opset=21)


def picture_model(**attributes):
    """It takes no tokens."""
    feeds = {"x": normal(2, 3, 8, 8)}
    weights = {"filter": normal(3, 3, 3, 3), "bias": normal(3), "matrix": normal(5, 192), "shift": normal(5)}
    nodes = [
        contrib("FusedConv", ["x", "filter", "bias", "x"], ["c"], pads=[1] * 4, **attributes),
        helper.make_node("Flatten", ["c"], ["flat"]),
        contrib("FusedGemm", ["flat", "matrix", "shift"], transB=1, activation="LeakyRelu", activation_alpha=0.2),
    ]
    model = model_of(nodes, feeds, {"y": (FLOAT, 2)}, weights, opset=14)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    return model, feeds


@pytest.mark.parametrize(
    ("activation", "parameters"), [("Relu", None), ("Clip", [-0.5, 0.7]), ("HardSigmoid", [0.3, 0.4])]
)
def test_an_activation_after_a_product(activation, parameters):
    assert_same(*picture_model(activation=activation, activation_params=parameters))


def test_a_graph_without_tokens_is_compared_too(monkeypatch):
    model, _ = picture_model(activation="Relu")
    assert "on made-up inputs" in gqa_fuser.unfuse(model).report.verification
    monkeypatch.setattr(activations, "_activated", lambda e, activation, x, parameters: x)
    with pytest.raises(VerificationError, match="scenario 'made-up inputs'"):
        gqa_fuser.unfuse(model)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (picture_model(activation="Mish")[0], "FusedConv with the activation 'Mish'"),
        (attention([5, 2], past_present_share_buffer=1)[0], "the attribute past_present_share_buffer"),
    ],
    ids=["activation", "buffer"],
)
def test_another_form_is_left_with_a_reason(model, reason):
    report = gqa_fuser.unfuse(model, verify=False).report
    assert not report.ok and reason in report.left[0].reason
