"""Fusing gives padded tokens other values, so what comes after a layer decides whether it may be fused."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.judge import judge
from support.synthetic import END, HIDDEN, Spelling, Variant, _Decoder, build, save

import gqa_fuser

INT, BOOL = TensorProto.INT64, TensorProto.BOOL


class Later(_Decoder):
    """A decoder with more nodes after its first layer. Each method takes and gives [batch, new, HIDDEN]."""

    def __init__(self, later, layers=2):
        super().__init__(Variant(layers=layers), Spelling())
        self.later = later

    def attention(self, x, layer):
        result = super().attention(x, layer)
        return self.later(self, result) if layer == 0 else result

    def kept(self):
        return self.op("Unsqueeze", self.float(self.slice(self.mask, 0, END, axis=1)), [2])

    def valid(self):
        """[batch, new, 1]"""
        return self.op("Slice", self.kept(), self.past, [END], [1])

    def flat(self, x):
        return self.op("Reshape", x, [-1, HIDDEN])

    def like(self, y, x):
        return self.op("Reshape", y, self.op("Shape", x))

    def turned(self, x):
        return self.op("Transpose", x, perm=[0, 2, 1])

    def conv(self, x, width=3):
        kernel = self.random.normal(0, 0.2, (HIDDEN, HIDDEN, width))
        return self.turned(self.op("Conv", self.turned(x), kernel, pads=[width - 1, 0]))

    def pooled(self, x, pool):
        self.output("pooled", pool, None)
        return x

    def latest(self, x):
        """As many of the last tokens as an input says."""
        count = self.op("ReduceMax", self.op("Reshape", self.mask, [-1]))
        return self.op("Slice", x, self.op("Neg", count), [END], [1])

    def routed(self, x, keep=None, back=None):
        """One expert, for the tokens whose first channel is positive."""
        op, rows = self.op, self.flat(x)
        chosen = op("Gather", op("NonZero", op("Greater", op("Gather", rows, 0, axis=1), 0.0)), 0)
        chosen = keep(chosen) if keep else chosen
        results = op("MatMul", op("Gather", rows, chosen), self.matrix(HIDDEN, HIDDEN))
        return self.like(op("ScatterND", rows, op("Unsqueeze", back(chosen) if back else chosen, [1]), results), x)

    def sorted(self, x, restore=True, ranked=False):
        op, rows = self.op, self.flat(x)
        _, order = op("TopK", op("Gather", rows, 0, axis=1), op("Mul", self.batch, self.new), outputs=2)
        results = op("Tanh", op("Gather", rows, order))
        if ranked:
            ranks = op("Range", 0, op("Squeeze", op("Mul", self.batch, self.new)), 1)
            results = op("Mul", results, op("Unsqueeze", self.float(op("Less", ranks, 4)), [1]))
        return self.like(op("ScatterND", rows, op("Unsqueeze", order, [1]), results) if restore else results, x)

    def branched(self, x, kind, *constants):
        """The operator in one branch of an If."""
        branches = {}
        names = [self.constant(each) for each in constants]
        nodes = {"then_branch": (kind, [x, *names]), "else_branch": ("Neg", [x])}
        for name, (op_type, inputs) in nodes.items():
            result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            branches[name] = helper.make_graph([helper.make_node(op_type, inputs, [name])], name, [], [result])
        return self.op("If", self.op("Greater", self.new, [1]), **branches)


ONES = np.ones(HIDDEN)
# fmt: off
HARMLESS = {
    "norm": lambda g, x: g.op("LayerNormalization", x, ONES),
    "softmax of channels": lambda g, x: g.turned(g.op("Softmax", g.turned(x), axis=1)),
    "flattened product": lambda g, x: g.like(g.op("Gemm", g.flat(x), g.matrix(HIDDEN, HIDDEN)), x),
    "integer sum of channels": lambda g, x: g.float(g.op("CumSum", g.op("Cast", g.op("Greater", x, 9.0), to=INT), 2)),
    "convolution of width 1": lambda g, x: g.conv(x, 1),
    "convolution after the mask": lambda g, x: g.conv(g.op("Mul", x, g.valid())),
    "sum after Where": lambda g, x: g.op("CumSum", g.op("Where", g.op("Cast", g.valid(), to=BOOL), x, 0.0), 1),
    "masked pooling": lambda g, x: g.pooled(x, g.op("ReduceSum", g.op("Mul", x, g.valid()), [1])),
    "pooling by a product": lambda g, x: g.pooled(x, g.op("MatMul", g.turned(g.valid()), x)),
    "last token": lambda g, x: g.pooled(x, g.op("Tanh", g.op("Gather", x, -1, axis=1))),
    "last few tokens": lambda g, x: g.pooled(x, g.op("Tanh", g.latest(x))),
    "routing": lambda g, x: g.routed(x),
    "sorting and back": lambda g, x: g.sorted(x),
    "branch": lambda g, x: g.branched(x, "CumSum", 2),
}
HARMFUL = {
    "norm over tokens": lambda g, x: g.turned(g.op("InstanceNormalization", g.turned(x), ONES, ONES)),
    "softmax of tokens": lambda g, x: g.op("Softmax", x, axis=1),
    "mean of the batch": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, axes=[0])),
    "integer sum of tokens": lambda g, x: g.like(g.float(g.op("CumSum", g.op("Cast", g.flat(x), to=INT), 0)), x),
    "convolution": lambda g, x: g.conv(x),
    "factor of 1 + mask": lambda g, x: g.conv(g.op("Mul", x, g.op("Add", g.valid(), 1.0))),
    "Where that keeps padding": lambda g, x: g.conv(g.op("Where", g.op("Cast", g.valid(), to=BOOL), 0.0, x)),
    "another row's mask": lambda g, x: g.conv(g.op("Mul", x, g.slice(g.valid(), -1, -END, -1, axis=0))),
    "shift by Pad": lambda g, x: g.op("Pad", x, [0, 1, 0, 0, -1, 0]),
    "shift by Concat": lambda g, x: g.op("Concat", g.slice(x, 1, END, axis=1), g.slice(x, 0, 1, axis=1), axis=1),
    "scramble": lambda g, x: g.like(g.turned(x), x),
    "linear attention": lambda g, x: g.op("MatMul", g.op("MatMul", x, g.turned(x)), x),
    "plain pooling": lambda g, x: g.pooled(x, g.op("ReduceMax", x, axes=[1])),
    "first token for all": lambda g, x: g.op("Add", x, g.slice(x, 0, 1, axis=1)),
    "pooling of the last few": lambda g, x: g.pooled(x, g.op("ReduceSum", g.latest(x), [1])),
    "capacity": lambda g, x: g.routed(x, keep=lambda chosen: g.slice(chosen, 0, 4)),
    "routing to a neighbour": lambda g, x: g.routed(x, back=lambda chosen: g.op("Sub", chosen, 1)),
    "capacity by rank": lambda g, x: g.sorted(x, ranked=True),
    "sorting": lambda g, x: g.sorted(x, restore=False),
    "branch": lambda g, x: g.branched(x, "CumSum", 1),
    "unknown operator": lambda g, x: g.op("MeanVarianceNormalization", x, axes=[1]),
}
# fmt: on


def outcomes(model):
    return [layer.refusal.code if layer.refusal else layer.status for layer in gqa_fuser.inspect(model).layers]


def require_exact(model, folder, layers):
    original, fused = save(model, folder), folder / "fused.onnx"
    assert [layer.status for layer in gqa_fuser.fuse(original, fused).report.layers] == layers
    verdicts = {name: verdict for name, (verdict, _) in judge(original, fused).items()}
    assert verdicts["left-padded"] == "ok" and "WRONG" not in verdicts.values()


@pytest.mark.parametrize("name", HARMLESS)
def test_later_nodes_that_keep_tokens_apart_are_exact(name, tmp_path):
    require_exact(Later(HARMLESS[name]).model(), tmp_path, ["fused", "fused"])


@pytest.mark.parametrize("name", HARMFUL)
def test_later_nodes_that_mix_tokens_stop_the_fusion(name):
    assert outcomes(Later(HARMFUL[name], layers=1).model()) == ["padding_leak"]


@pytest.mark.parametrize("twist", ["relu_scores", "damped_weights", "raw_cache", "prefix"])
def test_a_refused_layer_that_hides_padding_does_not_stop_earlier_ones(twist):
    found = outcomes(build(Variant(layers=3, twist=twist)))
    assert found[0] == "fused" and found[2] not in ("fused", "padding_leak")


class Spelled(_Decoder):
    """Its last layer has other weights, and perhaps another mask."""

    def __init__(self, weights, twist=None, hide=None):
        super().__init__(Variant(layers=2, twist=twist or "none"), Spelling())
        self.weigh, self.hidden = weights, hide

    def hide(self, scores):
        masked = super().hide(scores)
        return self.hidden(self, masked) if self.twist and self.hidden else masked

    def softmax(self, scores):
        return self.weigh(self, scores) if self.twist else super().softmax(scores)


def by_exp(g, scores):
    powers = g.op("Exp", g.op("Sub", scores, g.op("ReduceMax", scores, axes=[-1])))
    return g.op("Div", powers, g.op("ReduceSum", powers, [-1]))


def by_log(g, scores):
    return g.op("Exp", g.op("LogSoftmax", scores, axis=-1))


def far_from_its_product(g, scores):
    for _ in range(60):
        scores = g.op("Identity", scores)
    return g.op("Softmax", scores, axis=-1)


@pytest.mark.parametrize("weights", [by_exp, by_log])
def test_attention_without_softmax_is_counted(weights, tmp_path):
    assert outcomes(Spelled(weights, "ignores_padding").model()) == ["padding_leak", "score_function"]
    assert outcomes(Spelled(weights).model()) == ["fused", "score_function"]
    original, fused = save(Spelled(weights).model(), tmp_path), tmp_path / "fused.onnx"
    gqa_fuser.fuse(original, fused)
    assert judge(original, fused)["left-padded"][0] == "ok"


def test_a_mask_that_is_undone_hides_nothing():
    model = Spelled(by_log, hide=lambda g, masked: g.op("Max", masked, -2.0)).model()
    assert outcomes(model) == ["padding_leak", "score_function"]


def test_a_softmax_far_from_its_product_is_found():
    assert outcomes(Spelled(far_from_its_product).model()) == ["fused", "fused"]


def one_layer(source, tokens, bias=None):
    """Attention with one head and no cache. `source` gives [batch, tokens, 16]."""
    g = _Decoder(Variant(), Spelling())
    x = source(g)
    query, key, value = (g.op("MatMul", x, g.matrix(16, 16)) for _ in range(3))
    key = g.op("Transpose", g.op("Reshape", key, [0, tokens, 16]), perm=[0, 2, 1])
    scores = g.op("MatMul", query, key)
    weights = g.op("Softmax", scores if bias is None else g.op("Add", scores, bias), axis=-1)
    g.output("y", g.op("MatMul", weights, g.op("Reshape", value, [0, tokens, 16])), None)
    graph = helper.make_graph(g.nodes, "one", g.inputs, g.outputs, g.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def patches(g):
    image = g.input("image", TensorProto.FLOAT, ["batch", 3, 4, 4])
    grid = g.op("Conv", image, g.random.normal(0, 1, (16, 3, 2, 2)), strides=[2, 2])
    return g.op("Transpose", g.op("Reshape", grid, [0, 16, 4]), perm=[0, 2, 1])


@pytest.mark.parametrize(
    ("bias", "code"),
    [(None, "not_causal"), (np.eye(4), "not_causal"), (np.triu(np.full((4, 4), -1e9), 1), "no_tokens")],
)
def test_an_encoder_of_images_is_not_causal(bias, code):
    assert outcomes(one_layer(patches, 4, bias)) == [code]


def test_a_baked_in_number_of_tokens_is_no_fault_of_a_cache():
    model = one_layer(lambda g: g.op("Gather", g.matrix(9, 16), g.input("ids", INT, ["batch", "tokens"])), 3)
    (layer,) = gqa_fuser.inspect(model).layers
    assert layer.refusal.code == "layout" and "fixed at 3" in layer.refusal.found


def test_a_layer_in_which_a_padded_token_sees_nothing_hides_the_padding():
    assert gqa_fuser.fuse(build(Variant(layers=2, window=1), Spelling(mask="where"))).report.fused == 2
