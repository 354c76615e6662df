"""What probes at small sizes, on zeros or on default values cannot show, is not taken for granted."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import fixture, gqa_nodes
from support.decoder import DTYPES, open_session
from support.synthetic import END, Spelling, Variant, _Decoder, build

import gqa_fuser
from gqa_fuser import Options

LOWEST = float(np.finfo(np.float32).min)
RIGHT = Options(padding="right")


def logits(path, mask=((1,) * 8,), first=0, **given):
    """Of a prompt."""
    session = open_session(path)
    mask = np.array(mask)
    slots = np.arange(mask.shape[1])[None]
    feeds = {"input_ids": slots * 7 % 101, "attention_mask": mask, "position_ids": slots + first}
    wanted = {each.name: each for each in session.get_inputs()}
    empty = {name: np.zeros((1, 2, 0, 16), DTYPES[each.type]) for name, each in wanted.items()}
    return session.run(["logits"], {name: feeds.get(name, empty[name]) for name in wanted} | given)[0]


class Fused:
    def __init__(self, model, folder, options=None):
        self.original = folder / "original.onnx"
        self.path = folder / "fused.onnx"
        onnx.save(model, self.original)
        self.report = gqa_fuser.fuse(self.original, self.path, options, force=True).report
        self.layer = self.report.layers[-1]

    def error(self, **feeds):
        assert self.layer.refusal is None
        want = logits(self.original, **feeds).astype(float)
        return np.abs(logits(self.path, **feeds) - want).max() / np.abs(want).max()


def decoder(variant=None, **methods):
    """With some of the builder's methods replaced."""
    return type("Edited", (_Decoder,), methods)(variant or Variant(), Spelling()).model()


def overridable(model, chosen):
    """List the chosen initializers as inputs, and return other values for them."""
    others = {}
    for weight in model.graph.initializer:
        array = numpy_helper.to_array(weight)
        if array.dtype == np.float32 and chosen(array):
            model.graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
            others[weight.name] = np.asarray(array * np.float32(0.7))
    assert others
    return others


WEIGHTS = {
    "matrices": lambda array: array.ndim == 2,
    "norm weights": lambda array: array.shape == (16,) and array[0] != array[8],
    "rotary frequencies": lambda array: array.shape == (16,) and array[0] == array[8],
    "mask constant": lambda array: array.size == 1 and array == LOWEST,
}


@pytest.mark.parametrize("options", [Options(), Options(padding="right", ort_version="1.32")], ids=["any", "right"])
@pytest.mark.parametrize("which", WEIGHTS)
def test_a_weight_that_is_an_input_can_still_be_overridden(which, options, tmp_path):
    model = build(Variant(qk_norm=which == "norm weights"))
    others = overridable(model, WEIGHTS[which])
    fused = Fused(model, tmp_path, options)
    assert fused.error() < 1e-4
    assert fused.error(**others) < 1e-4
    assert fused.layer.form.packed_qkv == (which != "matrices")
    assert fused.layer.form.attention_bias or which != "mask constant"


@pytest.mark.parametrize(
    ("variant", "chosen"),
    [
        (Variant(scale=0.3), lambda array: array.size == 1 and array == np.float32(0.3)),
        (Variant(softcap=3.0), lambda array: array.size == 1 and array == 3),
        (Variant(sinks=True), lambda array: array.ndim == 4),
    ],
    ids=["scale", "softcap", "sinks"],
)
def test_what_the_node_would_bake_in_must_be_constant(variant, chosen, tmp_path):
    model = build(variant)
    overridable(model, chosen)
    refusal = Fused(model, tmp_path).layer.refusal
    assert refusal.code == "score_function"
    assert "a caller can override" in refusal.found
    model.ir_version = 3  # in which such an input is a constant
    assert gqa_fuser.inspect(model).layers[0].refusal is None


def test_the_rank_of_an_adapter_stays_free(tmp_path):
    def project(self, x, size):
        for name, declared, empty in (("down", [24, "rank"], (24, 0)), ("up", ["rank", 24], (0, 24))):
            self.input(name, TensorProto.FLOAT, declared)
            self.weights.append(numpy_helper.from_array(np.zeros(empty, np.float32), name))
        return _Decoder.project(self, self.op("Add", x, self.op("MatMul", self.op("MatMul", x, "down"), "up")), size)

    fused = Fused(decoder(project=project), tmp_path)
    down = np.random.default_rng(0).normal(0, 0.2, (24, 4)).astype(np.float32)
    assert fused.error(down=down, up=down.T.copy()) < 1e-4


@pytest.mark.parametrize(("second_half", "rotary"), [(50_000.5, "half"), (1e9, "unproven")])
def test_a_far_switch_must_treat_both_channels_of_a_pair_alike(second_half, rotary, tmp_path):
    def op(self, kind, *inputs, **attributes):
        if kind in ("Cos", "Sin"):
            inputs = [self.op("Min", inputs[0], np.repeat([50_000.5, second_half], 8))]
        return _Decoder.op(self, kind, *inputs, **attributes)

    fused = Fused(decoder(op=op), tmp_path)
    assert fused.layer.attention.rotary == rotary
    assert fused.error(first=60_000) < 1e-4


def replacing(edit):
    def hide(self, scores):
        return _Decoder.hide(self, edit(self, scores))

    return decoder(hide=hide)


def erase_first_key(lift):
    def edit(self, scores):
        first = self.op("Equal", self.key_slots, 0)
        return self.op("Add", self.op("Where", first, -1e4, scores), self.op("Where", first, lift, 0.0))

    return edit


def floor_then(factor):
    return lambda self, scores: self.op("Mul", self.op("Max", self.op("Div", scores, factor), -1e4), factor)


@pytest.mark.parametrize("edit", [erase_first_key(1e4), floor_then(1e-4), floor_then(-1.0)], ids=range(3))
def test_a_constant_in_the_place_of_a_score_must_hide_it(edit, tmp_path):
    assert Fused(replacing(edit), tmp_path).layer.refusal.code == "score_function"


def test_a_floor_that_hides_is_fused(tmp_path):
    assert Fused(replacing(floor_then(1.0)), tmp_path).error() < 1e-4


DOCUMENTS = [[1, 1, 1, 2, 2, 3, 3, 3]]


def counting(values):
    def rotate(self, x, *_):
        mask = (
            self.mask
            if values
            else self.op("Cast", self.op("Greater", self.op("Abs", self.mask), 0), to=TensorProto.INT64)
        )
        counted = self.op("Sub", self.op("CumSum", mask, 1), 1)
        return _Decoder.rotate(self, x, self.op("Slice", counted, self.past, [END], [1]))

    return decoder(Variant(position_ids=False), rotate=rotate)


def test_positions_that_count_the_values_of_the_mask_are_guarded_where_they_are_rebuilt(tmp_path):
    assert Fused(counting(values=True), tmp_path).error(mask=DOCUMENTS) < 1e-4
    assert Fused(counting(values=False), tmp_path, RIGHT).error(mask=DOCUMENTS) < 1e-4
    fused = Fused(counting(values=True), tmp_path, RIGHT)
    assert fused.error() < 1e-4
    with pytest.raises(Exception, match="binary_mask"):
        logits(fused.path, mask=DOCUMENTS)


def test_lengths_that_sum_the_values_of_the_mask_are_guarded(tmp_path):
    gqa_fuser.fuse(fixture("genai-llama"), tmp_path / "fused.onnx", Options(padding="any"))
    logits(tmp_path / "fused.onnx")
    with pytest.raises(Exception, match="binary_mask"):
        logits(tmp_path / "fused.onnx", mask=DOCUMENTS)


def in_half_precision(sinks, slope):
    """Attention in float16, with a penalty counted back from the last key that is added in float32."""

    def append(self, new, name, size):
        past = self.input(f"past_key_values.{name}", TensorProto.FLOAT16, [self.B, 2, self.P, size])
        present = self.op("Concat", past, self.op("Cast", new, to=TensorProto.FLOAT16), axis=2)
        self.output(f"present.{name}", present, [self.B, 2, self.T, size])
        self.outputs[-1].type.tensor_type.elem_type = TensorProto.FLOAT16
        return present

    def product(self, rows, *others):
        return self.float(_Decoder.product(self, self.op("Cast", rows, to=TensorProto.FLOAT16), *others))

    def hide(self, scores):
        if slope:
            penalty = self.op("Mul", self.float(self.op("Sub", self.key_slots, self.total)), slope)
            scores = self.op("Add", scores, penalty)
        return _Decoder.hide(self, scores)

    return decoder(Variant(rotary=None, position_ids=False, sinks=sinks), append=append, product=product, hide=hide)


def test_a_float32_bias_keeps_its_precision_over_a_long_prompt(tmp_path):
    fused = Fused(in_half_precision(sinks=False, slope=0.7), tmp_path)
    assert len(gqa_nodes(onnx.load(fused.path))) == 1
    assert fused.error(mask=[[1] * 2000]) < 5e-3


def test_beside_sinks_a_float32_bias_is_refused(tmp_path):
    assert Fused(in_half_precision(sinks=True, slope=0.7), tmp_path).layer.refusal.code == "precision"
    assert Fused(in_half_precision(sinks=True, slope=0), tmp_path).error() < 5e-3


def test_only_the_cached_branch_of_a_merged_decoder_is_for_one_token_whatever_its_mask():
    model = decoder(twisted_causality=lambda self, queries, keys, distance: self.op("Greater", distance, -2))
    graph = model.graph
    body = helper.make_graph(graph.node, "body", [], graph.output)
    for node in body.node:
        for names in (node.input, node.output):
            names[:] = [f"inner {name}" if name.startswith(("present", "logits")) else name for name in names]
    for value in body.output:
        value.name = f"inner {value.name}"
    graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    del graph.node[:]
    outputs = [value.name for value in graph.output]
    graph.node.append(helper.make_node("If", ["always"], outputs, then_branch=body, else_branch=body))
    assert {layer.refusal.code for layer in gqa_fuser.inspect(model).layers} == {"not_causal"}
