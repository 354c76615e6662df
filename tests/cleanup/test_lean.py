"""Norms and activations as one operator each, in any spelling, and what only looks like one."""

import math

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_graph, make_node, make_tensor_value_info
from support import fixture, op_counts
from support.caches import Custom, Pair
from support.compare import SCENARIOS, outcome
from support.decoder import open_session
from support.synthetic import HIDDEN, Spelling

import gqa_fuser
from gqa_fuser import Options, VerificationError
from gqa_fuser.cleanup.norms import find

NORM = "SkipSimplifiedLayerNormalization"
FUSED = {NORM, "QuickGelu", "FastGelu", "Gelu"}
WEIGHT = np.linspace(0.5, 1.5, HIDDEN)
SLOPE = math.sqrt(2 / math.pi)


class Applied(Custom):
    """`function(op, x)` follows the only layer. Its x is a residual sum, unless that is projected first."""

    def __init__(self, function, is_a_sum=True):
        super().__init__(layers=1)
        self.function, self.is_a_sum = function, is_a_sum

    def before_head(self, x):
        return self.function(self.op, x if self.is_a_sum else self.op("MatMul", x, self.matrix(HIDDEN, HIDDEN)))


def root(op, x, epsilon=0.5, axes=(-1,), exponent=2.0):
    return op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, exponent), axes=axes), epsilon))


def normed(op, x, weight=WEIGHT, **options):
    return op("Mul", op("Div", x, root(op, x, **options)), weight)


def by_a_sum(op, x):
    mean = op("Div", op("ReduceSum", op("Mul", x, x), [2]), float(HIDDEN))
    return op("Mul", op("Mul", WEIGHT, x), op("Pow", op("Add", 0.5, mean), -0.5))


def of_each_head(op, x):
    return op("Reshape", normed(op, op("Reshape", x, [0, 0, 3, 8]), WEIGHT[:8]), [0, 0, HIDDEN])


def gelu(op, x, curve, argument, half=0.5):
    return op("Mul", op("Mul", x, half), op("Add", op(curve, argument), 1.0))


def cubic(op, x, factor=0.044715):
    return op("Mul", op("Add", x, op("Mul", op("Pow", x, 3.0), factor)), SLOPE)


def factored_cubic(op, x):
    return op("Mul", op("Mul", x, SLOPE), op("Add", op("Mul", op("Mul", x, 0.044715), x), 1.0))


NORMS = {
    "divided": normed,
    "reciprocal": lambda op, x: op("Mul", WEIGHT, op("Mul", x, op("Reciprocal", root(op, x)))),
    "sum": by_a_sum,
    "one plus a weight": lambda op, x: normed(op, x, op("Add", WEIGHT, 1.0)),
    "no weight": lambda op, x: op("Div", x, root(op, x)),
    "each head": of_each_head,
}
ACTIVATIONS = {
    "silu": ("QuickGelu", lambda op, x: op("Mul", op("Sigmoid", x), x)),
    "quick gelu": ("QuickGelu", lambda op, x: op("Mul", x, op("Sigmoid", op("Mul", x, 1.702)))),
    "gelu": ("Gelu", lambda op, x: gelu(op, x, "Erf", op("Div", x, math.sqrt(2)))),
    "tanh gelu": ("FastGelu", lambda op, x: gelu(op, x, "Tanh", cubic(op, x))),
    "factored tanh gelu": ("FastGelu", lambda op, x: gelu(op, x, "Tanh", factored_cubic(op, x))),
}
NEAR_MISSES = {
    "epsilon outside the root": lambda op, x: op("Div", x, op("Add", root(op, x, 0.0), 0.5)),
    "no epsilon": lambda op, x: normed(op, x, epsilon=0.0),
    "an epsilon for each channel": lambda op, x: normed(op, x, epsilon=WEIGHT),
    "fourth powers": lambda op, x: normed(op, x, exponent=4.0),
    "another tensor's root": lambda op, x: op("Div", x, root(op, op("Abs", op("Add", x, 1.0)))),
    "a sum over the rows too": lambda op, x: normed(op, x, axes=(0, -1)),
    "a shifted sigmoid": lambda op, x: op("Mul", x, op("Sigmoid", op("Add", x, 0.01))),
    "a slope for each channel": lambda op, x: op("Mul", x, op("Sigmoid", op("Mul", x, WEIGHT))),
    "a gate": lambda op, x: op("Mul", op("Abs", x), op("Sigmoid", x)),
    "a rounded root of two": lambda op, x: gelu(op, x, "Erf", op("Div", x, 1.414)),
    "another cubic": lambda op, x: gelu(op, x, "Tanh", cubic(op, x, 0.0447)),
    "a rounded sigmoid": lambda op, x: op(
        "Mul", x, op("Cast", op("Cast", op("Sigmoid", x), to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    ),
}


def operators(pair):
    """The fused ones, once the model is seen to be right."""
    assert pair.outcome(np.ones((2, 5)), 5) == pair.outcome(np.ones((1, 5)), 1) == "ok"
    return {op: count for op, count in op_counts(onnx.load(pair.report.output)).items() if op in FUSED}


@pytest.mark.parametrize("is_a_sum", [True, False])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm(name, is_a_sum, tmp_path):
    assert operators(Pair(Applied(NORMS[name], is_a_sum).model(), tmp_path, verify=False)) == {NORM: 1}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation(name, tmp_path):
    op, function = ACTIVATIONS[name]
    assert operators(Pair(Applied(function).model(), tmp_path, verify=False)) == {op: 1}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name, tmp_path):
    model = Applied(NEAR_MISSES[name]).model()
    del model.graph.input[[each.name for each in model.graph.input].index("attention_mask")]
    width = next(node.output[0] for node in model.graph.node if node.op_type == "Add")
    ones = onnx.helper.make_tensor("one", TensorProto.INT64, [1], [1])
    model.graph.initializer.append(ones)
    model.graph.node.append(make_node("Concat", ["one", width], ["mask_shape"], axis=0))
    model.graph.node.append(make_node("ConstantOfShape", ["mask_shape"], ["attention_mask"], value=ones))
    assert operators(Pair(model, tmp_path, verify=False)) == {}


def test_a_weight_that_a_caller_can_override_stays_outside(tmp_path):
    model = Applied(normed).model()
    weight = next(each for each in model.graph.initializer if each.dims == [HIDDEN])
    model.graph.input.append(make_tensor_value_info(weight.name, TensorProto.FLOAT, [HIDDEN]))
    pair = Pair(model, tmp_path)
    feeds = pair.feeds(np.ones((1, 4)), 4) | {weight.name: -WEIGHT.astype(np.float32)}
    assert np.allclose(*(session.run(["logits"], feeds)[0] for session in pair.sessions), atol=1e-4)


def after_a_weight_that_is_added(op, x):
    unit = op("Div", x, root(op, x))
    return normed(op, op("Add", unit, op("Mul", unit, WEIGHT)))


def of_two_splits(op, x):
    first = normed(op, op("Reshape", x, [0, 0, 3, 8]), WEIGHT[:8])
    return op("Reshape", normed(op, op("Reshape", first, [0, 0, 2, 12]), WEIGHT[:12]), [0, 0, HIDDEN])


@pytest.mark.parametrize("function", [after_a_weight_that_is_added, of_two_splits])
def test_two_norms_that_could_both_absorb_the_node_between_them(function, tmp_path):
    assert operators(Pair(Applied(function).model(), tmp_path)) == {NORM: 2}


class WithImages(Custom):
    def before_head(self, x):
        self.input("images", TensorProto.FLOAT, ["images", HIDDEN])
        return self.op("Add", x, self.op("ReduceSum", normed(self.op, "images"), [0]))


def test_a_norm_of_what_can_be_empty_stays(tmp_path):
    pair = Pair(WithImages().model(), tmp_path, verify=False)
    assert pair.outcome(np.ones((1, 4)), 4, images=np.zeros((0, HIDDEN), np.float32)) == "ok"


def subgraph(nodes, inputs, outputs):
    types = {"i": TensorProto.INT64, "going": TensorProto.BOOL}
    inputs, outputs = (
        [
            make_tensor_value_info(name, types.get(name, TensorProto.FLOAT), [] if name in types else None)
            for name in names
        ]
        for names in (inputs, outputs)
    )
    return make_graph([make_node(op, reads, [result]) for op, reads, result in nodes], "body", inputs, outputs)


def test_an_activation_that_nothing_reads(tmp_path):
    def in_a_branch(op, x):
        nodes = [("Neg", [x], "negative"), ("Sigmoid", ["negative"], "gate"), ("Mul", ["negative", "gate"], "idle")]
        branch = subgraph([*nodes, ("Abs", [x], "result")], [], ["result"])
        has_rows = op("Greater", op("Size", x), 0)
        return op("If", has_rows, then_branch=branch, else_branch=branch)

    assert operators(Pair(Applied(in_a_branch).model(), tmp_path)) == {}


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_stays_if_a_loop_hides_one_of_its_names(order, tmp_path):
    def looped(op, x):
        hidden, seen = (x, op("Identity", x))[::order]
        body = subgraph([("Add", [hidden, seen], "sum")], ["i", "going", hidden], ["going", "sum"])
        return op("Loop", 2, np.array(True), op("Neg", seen), body=body)

    class Looped(Custom):
        def embed(self):
            x = super().embed()
            self.output("looped", looped(self.op, x), [self.B, self.S, HIDDEN])
            return x

    pair = Pair(Looped().model(), tmp_path, verify=False)
    assert pair.outcome(np.ones((1, 4)), 4, outputs=["looped"]) == "ok"


def test_a_misread_epsilon_fails_verification(monkeypatch):
    norm = find.RmsNorm
    monkeypatch.setattr(find, "RmsNorm", lambda weight, epsilon: norm(weight, 2 * epsilon))
    with pytest.raises(VerificationError, match="--no-lean"):
        gqa_fuser.fuse(fixture("optimum-llama"))


@pytest.mark.parametrize(
    ("name", "norms", "activation"), [("optimum-qwen3", 9, "QuickGelu"), ("dynamo-gemma2", 9, "FastGelu")]
)
def test_real_exports_keep_no_idle_node(name, norms, activation):
    model = gqa_fuser.fuse(fixture(name), options=Options(verify=False)).model
    onnx.checker.check_model(model)
    counts = op_counts(model)
    assert (counts[NORM], counts[activation]) == (norms, 2)
    assert not {"Pow", "Sqrt", "Identity"} & set(counts)
    constants = {node.output[0] for node in model.graph.node if node.op_type == "Constant"}
    assert constants <= {
        name for node in model.graph.node if node.op_type in ("Gather", "MatMul") for name in node.input
    }
    assert {each.name for each in model.graph.initializer} <= {name for node in model.graph.node for name in node.input}


def test_sizes_are_computed_once(tmp_path):
    options = Options(layout="genai", last_token_logits=True, guard=False)
    model = gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "out", options).model
    assert [node.input[0] for node in model.graph.node if node.op_type == "Shape"] == ["input_ids"]


def test_comparisons_with_other_strings_are_no_repeats():
    model = Custom(spelling=Spelling(opset=19), layers=1).model()
    graph = model.graph
    graph.input.append(make_tensor_value_info("text", TensorProto.STRING, [1]))
    for word in map(str, range(100, 120)):
        graph.initializer.append(onnx.helper.make_tensor(word, TensorProto.STRING, [1], [word.encode()]))
        graph.node.append(make_node("Equal", ["text", word], [f"is {word}"]))
        graph.node.append(make_node("Not", [f"is {word}"], [f"not {word}"]))
        graph.output.append(make_tensor_value_info(f"not {word}", TensorProto.BOOL, [1]))
    fused = gqa_fuser.fuse(model, options=Options(verify=False)).model
    assert sum("text" in node.input for node in fused.graph.node) == 20


def test_no_lean_keeps_the_other_nodes():
    model = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(lean=False, verify=False)).model
    assert op_counts(model)["Pow"] == 5 and not FUSED & set(op_counts(model))


@pytest.mark.parametrize(("release", "norms"), [(None, 4), ("1.27", 4), ("1.28", 5)])
def test_cuda_gets_a_half_precision_norm_only_where_it_sums_in_float32(release, norms, tmp_path):
    """In this export only the first norm is in half precision."""
    export = fixture("optimum-llama-fp16")
    for_cpu = gqa_fuser.fuse(export, options=Options(verify=False)).model
    assert op_counts(for_cpu)[NORM] == 5
    result = gqa_fuser.fuse(for_cpu, tmp_path / "cuda.onnx", Options(target="cuda", ort_version=release, verify=False))
    assert op_counts(result.model)[NORM] == norms
    assert outcome(export, open_session(result.report.output), SCENARIOS["single"], 3e-2) == "ok"
