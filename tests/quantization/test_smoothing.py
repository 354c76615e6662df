"""The smoothing of `--precision w8a8`: where its factors are folded in, and that nothing else sees them.

A token's scale that is left to a later product has to be hidden in the same way.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import all_nodes
from support.decoder import open_session

import gqa_fuser
from gqa_fuser import Options

WIDTH, VOCABULARY = 32, 64
LOUD = np.where(np.arange(WIDTH) % 8 == 3, 300.0, 1.0)
IDS = {"ids": np.arange(VOCABULARY).reshape(4, -1)}
MICROSOFT = {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}


class Graph:
    """Token ids, embedded as `x`. A case makes a tensor with loud channels, which quiet weights then multiply."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.constants, self.outputs = [], [], []
        self.x = self.op("Gather", self.random.standard_normal((VOCABULARY, WIDTH)), "ids", name="embedding")

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        self.constants.append(numpy_helper.from_array(values, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        domain = "com.microsoft" if op in MICROSOFT else ""
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def vector(self):
        return self.random.uniform(0.5, 1.5, WIDTH) * LOUD

    def matrix(self):
        return self.random.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5

    def loud_product(self):
        return self.op("MatMul", self.x, self.matrix() * LOUD)

    def norm(self):
        return self.op("LayerNormalization", self.x, self.vector(), self.vector())

    def seen(self, tensor):
        self.outputs.append(tensor)
        return tensor

    def quiet_product(self, tensor, **attributes):
        return self.op("MatMul", tensor, self.matrix() / LOUD[:, None], **attributes)

    def model(self, tensor):
        outputs = [self.quiet_product(tensor), *self.outputs]
        ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "tokens"])
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "smoothed", [ids], results, self.constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def also(graph, tensor, reader):
    graph.seen(reader(tensor))
    return tensor


def with_a_shared_weight(g):
    weight = g.constant(g.vector())
    g.seen(g.op("LayerNormalization", g.op("Tanh", g.x), weight))
    return g.op("LayerNormalization", g.x, weight)


def with_a_shared_matrix(g):
    weights = g.constant(g.matrix() / LOUD[:, None])
    first = g.norm()
    for tensor in (first, g.op("Mul", g.op("Tanh", g.x), g.vector())):
        g.seen(g.op("MatMul", tensor, weights))
    return first


def the_sum_of_a_skip_norm(g):
    loud = g.op("Mul", g.x, g.vector())
    g.op("SkipSimplifiedLayerNormalization", loud, g.op("Tanh", g.x), np.ones(WIDTH))
    g.nodes[-1].output.extend(["", "", "sum"])
    return "sum"


def with_a_gemms_bias(g):
    rows = g.op("Gemm", g.op("Flatten", g.x, axis=2), g.matrix() * LOUD, g.vector())
    return g.op("Reshape", rows, g.op("Shape", g.x))


def with_channels_moved(g):
    halves = g.op("Reshape", g.op("Mul", g.x, g.vector()), [0, -1, WIDTH // 2])
    return g.op("Reshape", g.op("Mul", halves, g.random.uniform(0.5, 1.5, WIDTH // 2)), [0, -1, WIDTH])


FOLDED = {
    "a norm with a bias": Graph.norm,
    "an RMS norm": lambda g: g.op("SimplifiedLayerNormalization", g.x, g.vector()),
    "a skip norm": lambda g: g.op("SkipLayerNormalization", g.x, g.op("Tanh", g.x), g.vector(), g.vector(), LOUD / 300),
    "a skip RMS norm": lambda g: g.op(
        "SkipSimplifiedLayerNormalization", g.x, g.op("Tanh", g.x), g.vector(), LOUD / 300
    ),
    "a weight and a bias": lambda g: g.op("Add", g.op("Mul", g.vector(), g.x), g.vector()),
    "one plus a weight": lambda g: g.op("Mul", g.x, g.op("Add", 1.0, g.vector())),
    "a gate": lambda g: g.op("Mul", g.op("Sigmoid", g.x), g.loud_product()),
    "Relu": lambda g: g.op("Relu", g.op("Add", g.loud_product(), g.vector())),
    "some tokens": lambda g: g.op("Gather", g.norm(), [0, -1], axis=1),
    "a second product": lambda g: also(g, g.norm(), g.quiet_product),
    "a weight that another norm has": with_a_shared_weight,
    "a matrix that another input has": with_a_shared_matrix,
}
UNFOLDED = {
    "an output": lambda g: g.seen(g.norm()),
    "a residual": lambda g: also(g, g.norm(), lambda tensor: g.op("Add", tensor, g.x)),
    "an excluded product": lambda g: also(g, g.norm(), lambda tensor: g.quiet_product(tensor, name="excluded")),
    "a gate whose product is an output": lambda g: g.op("Mul", g.op("Sigmoid", g.x), g.seen(g.loud_product())),
    "Softplus": lambda g: g.op("Softplus", g.op("Mul", g.x, g.vector())),
    "a square": lambda g: g.op("Mul", *[g.op("Mul", g.x, np.sqrt(g.vector()))] * 2),
    "a sum with an activation": lambda g: g.op("Add", g.op("Mul", g.x, g.vector()), g.op("Tanh", g.x)),
    "a denominator": lambda g: g.op("Div", g.op("Tanh", g.x), 1 / g.vector()),
    "other channels": lambda g: g.op("Gather", g.norm(), np.roll(np.arange(WIDTH), 8), axis=-1),
    "channels that were moved": with_channels_moved,
    "the sum of a skip norm": the_sum_of_a_skip_norm,
    "a Gemm's bias": with_a_gemms_bias,
}


@pytest.fixture
def quantized(tmp_path):
    """A function that quantizes a model, but for its named nodes."""
    np.savez(samples := tmp_path / "samples.npz", **IDS)

    def quantize(model, calibrate=True):
        names = tuple(node.name for node in model.graph.node if node.name)
        calibration = {"calibration": samples} if calibrate else {"calibrate": False}
        options = Options(precision="w8a8", verify=False, lean=False, exclude=names, **calibration)
        return gqa_fuser.fuse(model, options=options).model

    return quantize


def largest_error(model, other):
    """Of any output, with each channel relative to its own size, so that the loud ones do not hide the others."""
    expected, found = (open_session(each.SerializeToString()).run(None, IDS) for each in (model, other))
    return max(
        np.sqrt(np.square(a - b).sum(axis=(0, 1)) / np.square(a).sum(axis=(0, 1))).max()
        for a, b in zip(expected, found, strict=True)
    )


def divisions(model):
    """How many nodes were added in front of a quantizer."""
    producers = {name: node for node in all_nodes(model.graph) for name in node.output}
    inputs = [node.input[0] for node in producers.values() if node.op_type == "Abs"]
    return sum(name.startswith("gqa_fuser/") for name in inputs)


@pytest.mark.parametrize("case", FOLDED | UNFOLDED)
def test_loud_channels_cost_nothing_and_no_other_value_changes(case, quantized):
    graph = Graph()
    model = graph.model((FOLDED | UNFOLDED)[case](graph))
    result = quantized(model)
    assert largest_error(model, result) < 0.05
    assert divisions(result) == (case in UNFOLDED)


def test_without_calibration_they_drown_the_others(quantized):
    graph = Graph()
    model = graph.model(graph.norm())
    assert largest_error(model, quantized(model, calibrate=False)) > 0.5


def test_even_channels_get_no_node(monkeypatch, quantized):
    monkeypatch.setitem(globals(), "LOUD", np.ones(WIDTH))
    graph = Graph()
    assert divisions(quantized(graph.model(graph.seen(graph.norm())))) == 0


def test_a_channel_that_calibration_saw_silent_is_not_amplified_without_bound(quantized):
    graph = Graph()
    weight = graph.vector() * (np.arange(WIDTH) != 0)
    model = graph.model(graph.seen(graph.op("Mul", graph.x, weight)))
    result = quantized(model)
    (division,) = [
        node for node in result.graph.node if node.op_type == "Mul" and model.graph.output[1].name in node.input
    ]
    (factors,) = [node for node in result.graph.node if node.output[0] == division.input[1]]
    assert 1 < numpy_helper.to_array(factors.attribute[0].t).max() < 5


def test_a_product_with_its_channels_on_another_axis_is_not_smoothed(quantized):
    graph = Graph()
    scores = graph.op("MatMul", graph.op("Transpose", graph.x, perm=[0, 2, 1]), graph.x)  # [batch, WIDTH, WIDTH]
    mixed = graph.op("MatMul", graph.matrix(), graph.op("Mul", scores, graph.vector()))
    model = graph.model(mixed)
    assert largest_error(model, quantized(model)) < 0.05


def plain_product(g, tensor=None):
    return g.op("MatMul", tensor or g.x, g.matrix())


# Each with the number of products that leave their tokens' scales to a later one.
DEFERRED = {
    "a gate": (lambda g: g.op("Mul", g.op("Sigmoid", plain_product(g)), plain_product(g)), 1),
    "a Relu gate": (lambda g: g.op("Mul", g.op("Relu", plain_product(g)), plain_product(g)), 2),
    "a chain": (lambda g: plain_product(g, g.op("LeakyRelu", plain_product(g))), 2),
    "two readers": (lambda g: also(g, plain_product(g), g.quiet_product), 1),
    "an output": (lambda g: g.op("Relu", g.seen(plain_product(g))), 0),
    "an excluded reader": (lambda g: also(g, plain_product(g), lambda x: g.quiet_product(x, name="excluded")), 0),
    "a bias": (lambda g: g.op("Relu", g.op("Add", plain_product(g), g.vector())), 0),
    "a square": (lambda g: g.op("Mul", *[plain_product(g)] * 2), 0),
    "Tanh": (lambda g: g.op("Tanh", plain_product(g)), 0),
}


@pytest.mark.parametrize("case", DEFERRED)
def test_a_tokens_scale_is_left_to_a_later_product_only_if_nothing_else_sees_it(case, monkeypatch, quantized):
    monkeypatch.setitem(globals(), "LOUD", np.ones(WIDTH))
    make, count = DEFERRED[case]
    graph = Graph()
    model = graph.model(make(graph))
    result = quantized(model, calibrate=False)
    products = [node for node in result.graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert sum("unscaled" not in node.output[0] for node in products) == count
    assert largest_error(model, result) < 0.05
