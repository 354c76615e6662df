"""Small decoders built node by node: a `Variant` says what attention computes, a `Spelling` how it is written."""

from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HIDDEN, VOCABULARY, END = 24, 128, 2**62


@dataclass(frozen=True)
class Variant:
    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    layers: int = 1
    rotary: str | None = "half"
    rotary_dims: int | None = None
    position_ids: bool = True
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    scale: float | None = None
    qk_norm: bool = False
    bias: bool = False
    twist: str | None = None  # one of TWISTS, in the last layer


@dataclass(frozen=True)
class Spelling:
    opset: int = 17
    qkv: str = "separate"
    product: str = "matmul"
    groups: str = "expand"
    scale_on: str = "scores"
    mask: str = "add"
    rotation: str = "negate"
    shuffle: int | None = None  # the seed of another order of the nodes, and of needless Identity and Cast nodes


SPELLINGS = {
    "opset": (14, 17, 18, 21),
    "qkv": ("separate", "blocks", "per_group"),
    "product": ("matmul", "einsum"),
    "groups": ("expand", "gather", "broadcast"),
    "scale_on": ("scores", "divide", "query", "both"),
    "mask": ("add", "where", "arithmetic"),
    "rotation": ("negate", "pairs"),
}
TWISTS = {
    "tiled_heads": "query head h reads KV head h % kv_heads",
    "blocks": "a token sees only its own block of 32",
    "far_blocks": "a token sees only its own block of 4,096",
    "prefix": "the first 4 tokens see each other",
    "lookahead": "a token sees the next one",
    "far_lookahead": "from slot 4,100 on, a token sees the next one",
    "dilated": "a token sees every second key",
    "anchored_window": "a window of 6, and the first 2 tokens",
    "alibi": "a penalty by head and distance",
    "raw_cache": "the cache holds keys from before rotary",
    "clamped_positions": "positions stop at 100",
    "other_key_angles": "keys turn twice as fast as queries",
    "unequal_halves": "the two channels of a pair turn by different angles",
    "rotated_values": "values turn too",
    "length_temperature": "queries grow with the length",
    "head_temperature": "each head has its own scale",
    "relu_scores": "negative scores become 0",
    "damped_weights": "the weights are multiplied by 0.9",
    "weights_output": "the weights are an output",
    "ignores_padding": "the layer does not apply the mask input",
    "shared_kv": "the layer reads the keys and values of the one before",
    "narrow_values": "values have half the head size",
    "half_scores": "scores are rounded to float16",
    "mask_input": "an input is added to the scores",
}


def draw(seed):
    """An ordinary variant, and a spelling."""
    pick = random.Random(seed).choice
    kv_heads, size = pick([1, 2, 3]), pick([8, 16, 32])
    variant = Variant(
        heads=kv_heads * pick([1, 2, 3]),
        kv_heads=kv_heads,
        size=size,
        layers=pick([1, 1, 2]),
        rotary=pick(["half", "half", "interleaved", None]),
        rotary_dims=pick([None, None, size // 2]),
        position_ids=pick([True, True, False]),
        window=pick([None, None, 1, 2, 5, 20]),
        softcap=pick([None, None, 3.0]),
        sinks=pick([False, False, True]),
        scale=pick([None, 0.31]),
        qk_norm=pick([False, False, True]),
        bias=pick([False, True]),
    )
    return variant, Spelling(shuffle=pick([None, seed]), **{name: pick(each) for name, each in SPELLINGS.items()})


def build(variant=None, spelling=None):
    return _Decoder(variant or Variant(), spelling or Spelling()).model()


class _Graph:
    def __init__(self, spelling):
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []
        self.spelling, self.noise = spelling, random.Random(spelling.shuffle)

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, inputs, names, f"{kind}{len(self.nodes)}", **attributes))
        if outputs > 1:
            return names
        if self.spelling.shuffle is not None and kind != "Identity" and self.noise.random() < 0.08:
            return self.op("Identity", names[0])
        return names[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"c{len(self.weights)}"))
        return self.weights[-1].name

    def slice(self, x, start, stop, step=1, axis=-1):
        return self.op("Slice", x, [start], [stop], [axis], [step])

    def axis(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def shape(self, *sizes):
        return self.op("Concat", *(size if isinstance(size, str) else [size] for size in sizes), axis=0)

    def float(self, x):
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, tensor, shape):
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def ordered(self):
        """The nodes in a random order in which they can run."""
        if self.spelling.shuffle is None:
            return self.nodes
        ranks = {}
        for node in self.nodes:
            rank = max((ranks.get(name, 0) for name in node.input), default=0) + self.noise.uniform(0.1, 5)
            ranks |= dict.fromkeys(node.output, rank)
        return sorted(self.nodes, key=lambda node: ranks[node.output[0]])


class _Decoder(_Graph):
    B, S, P, T = "batch_size", "sequence_length", "past_sequence_length", "past_sequence_length + sequence_length"

    def __init__(self, variant, spelling):
        super().__init__(spelling)
        self.v, self.random, self.twist, self.last_kv = variant, np.random.default_rng(0), None, None

    def model(self):
        v, op = self.v, self.op
        ids = self.input("input_ids", TensorProto.INT64, [self.B, self.S])
        self.mask = self.input("attention_mask", TensorProto.INT64, [self.B, self.T])
        self.batch, self.new = self.axis(ids, 0), self.axis(ids, 1)
        self.past = self.axis("past_key_values.0.key", 2)
        self.total = op("Add", self.past, self.new)
        self.key_slots = op("Range", 0, op("Squeeze", self.total), 1)
        self.query_slots = op("Range", op("Squeeze", self.past), op("Squeeze", self.total), 1)
        self.positions = op("Unsqueeze", self.query_slots, [0])
        if v.position_ids:
            self.positions = self.input("position_ids", TensorProto.INT64, [self.B, self.S])
        x = op("Gather", self.random.normal(0, 1, (VOCABULARY, HIDDEN)), ids)
        for layer in range(v.layers):
            self.twist = v.twist if layer == v.layers - 1 else None
            x = op("Add", x, self.attention(x, layer))
        self.output("logits", op("MatMul", x, self.matrix(HIDDEN, VOCABULARY)), [self.B, self.S, VOCABULARY])
        self.outputs.sort(key=lambda value: (value.name != "logits", "present" not in value.name))
        graph = helper.make_graph(self.ordered(), "decoder", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.spelling.opset)], ir_version=10)

    def matrix(self, rows, columns):
        return self.random.normal(0, 1.3 * rows**-0.5, (rows, columns))

    def attention(self, x, layer):
        v, op, twist = self.v, self.op, self.twist
        value_size = v.size // 2 if twist == "narrow_values" else v.size
        query, key, value = self.project(x, value_size)
        if v.qk_norm:
            query, key = self.norm(query), self.norm(key)
        query, key, value = (op("Transpose", each, perm=[0, 2, 1, 3]) for each in (query, key, value))
        query = self.rotate(query, self.positions)
        if twist != "raw_cache":
            key = self.rotate(key, self.positions, 2.0 if twist == "other_key_angles" else 1.0)
        if twist == "rotated_values":
            value = self.rotate(value, self.positions)
        if twist != "shared_kv":
            self.last_kv = self.append(key, f"{layer}.key", v.size), self.append(value, f"{layer}.value", value_size)
        key, value = self.last_kv
        if twist == "raw_cache":
            key = self.rotate(key, op("Unsqueeze", self.key_slots, [0]))
        if twist == "length_temperature":
            query = op("Mul", query, op("Add", op("Mul", self.float(self.total), 0.01), 1.0))
        weights = self.softmax(self.hide(self.scores(query, key)))
        if twist == "damped_weights":
            weights = op("Mul", weights, 0.9)
        if twist == "weights_output":
            self.output("weights", weights, [self.B, v.heads, self.S, self.T])
        context = op("Transpose", self.product(weights, value, self.total, value_size, False), perm=[0, 2, 1, 3])
        return op("MatMul", op("Reshape", context, [0, 0, -1]), self.matrix(v.heads * value_size, HIDDEN))

    def project(self, x, value_size):
        """Each as [batch, new, heads, size]. The three layouts have the same weights."""
        v, op, layout = self.v, self.op, self.spelling.qkv
        shapes = [(v.heads, v.size), (v.kv_heads, v.size), (v.kv_heads, value_size)]
        matrices = [self.matrix(HIDDEN + 1, heads * size) for heads, size in shapes]

        def linear(matrix):
            product = op("MatMul", x, matrix[:-1])
            return op("Add", product, matrix[-1]) if v.bias else product

        if layout == "separate":
            parts = [linear(matrix) for matrix in matrices]
        else:
            groups = v.kv_heads if layout == "per_group" else 1
            blocks = [matrix.reshape(HIDDEN + 1, groups, -1) for matrix in matrices]
            joined = op("Reshape", linear(np.concatenate(blocks, axis=2).reshape(HIDDEN + 1, -1)), [0, 0, groups, -1])
            parts = op("Split", joined, [block.shape[2] for block in blocks], axis=3, outputs=3)
        return [op("Reshape", part, [0, 0, *shape]) for part, shape in zip(parts, shapes, strict=True)]

    def norm(self, x):
        op, squares = self.op, self.op("Pow", x, 2.0)
        mean = op("ReduceMean", squares, [-1]) if self.spelling.opset >= 18 else op("ReduceMean", squares, axes=[-1])
        return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, 1e-6))), self.random.uniform(0.5, 1.5, self.v.size))

    def rotate(self, x, positions, speed=1.0):
        v, op, dims = self.v, self.op, self.v.rotary_dims or self.v.size
        if v.rotary is None:
            return x
        if self.twist == "clamped_positions":
            positions = op("Min", positions, 100)
        where = op("Unsqueeze", self.float(positions), [1, 3])
        own = speed * 500.0 ** (-np.arange(0, dims, 2) / dims)
        other = own * (1.5 if self.twist == "unequal_halves" else 1)
        interleaved = v.rotary == "interleaved"
        cuts = [(0, dims, 2), (1, dims, 2)] if interleaved else [(0, dims // 2), (dims // 2, dims)]
        first, second = (self.slice(x, *cut) for cut in cuts)

        def joined(a, b):
            if not interleaved:
                return op("Concat", a, b, axis=-1)
            return op("Reshape", op("Concat", op("Unsqueeze", a, [4]), op("Unsqueeze", b, [4]), axis=4), [0, 0, 0, -1])

        if self.spelling.rotation == "pairs" and self.twist != "unequal_halves":
            angles = op("Mul", where, own)
            cos, sin = op("Cos", angles), op("Sin", angles)
            turned = joined(
                op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
                op("Add", op("Mul", first, sin), op("Mul", second, cos)),
            )
        else:
            angles = op("Mul", where, np.stack([own, other], axis=int(interleaved)).ravel())
            whole, partners = x if dims == v.size else self.slice(x, 0, dims), joined(op("Neg", second), first)
            turned = op("Add", op("Mul", whole, op("Cos", angles)), op("Mul", partners, op("Sin", angles)))
        return turned if dims == v.size else op("Concat", turned, self.slice(x, dims, END), axis=-1)

    def append(self, new, name, size):
        past = self.input(f"past_key_values.{name}", TensorProto.FLOAT, [self.B, self.v.kv_heads, self.P, size])
        present = self.op("Concat", past, new, axis=2)
        self.output(f"present.{name}", present, [self.B, self.v.kv_heads, self.T, size])
        return present

    def product(self, rows, cache, inner, outer, transposed):
        """rows [batch, heads, new, inner] times each head's part of the cache."""
        v, op, how = self.v, self.op, self.spelling.groups
        repeats, size, lead = v.heads // v.kv_heads, inner if transposed else outer, "bh"
        if self.twist == "tiled_heads":
            cache = op("Tile", cache, [1, repeats, 1, 1])
        elif how == "gather":
            cache = op("Gather", cache, np.arange(v.heads) // repeats, axis=1)
        elif how == "expand":
            wide = op("Expand", op("Unsqueeze", cache, [2]), self.shape(self.batch, 1, repeats, self.total, size))
            cache = op("Reshape", wide, self.shape(self.batch, v.heads, self.total, size))
        else:
            rows, lead = op("Reshape", rows, self.shape(self.batch, v.kv_heads, repeats, self.new, inner)), "bhr"
        if self.spelling.product == "einsum":
            result = op("Einsum", rows, cache, equation=f"{lead}si,bh{'oi' if transposed else 'io'}->{lead}so")
        else:
            cache = op("Transpose", cache, perm=[0, 1, 3, 2]) if transposed else cache
            result = op("MatMul", rows, cache if lead == "bh" else op("Unsqueeze", cache, [2]))
        return result if lead == "bh" else op("Reshape", result, self.shape(self.batch, v.heads, self.new, outer))

    def scores(self, query, key):
        v, op, where, twist = self.v, self.op, self.spelling.scale_on, self.twist
        scale = v.scale or v.size**-0.5
        if where in ("query", "both"):
            query = op("Mul", query, scale if where == "query" else scale**0.5)
        scores = self.product(query, op("Mul", key, scale**0.5) if where == "both" else key, v.size, self.total, True)
        if where in ("scores", "divide"):
            scores = op("Mul", scale, scores) if where == "scores" else op("Div", scores, 1 / scale)
        if v.softcap:
            scores = op("Mul", op("Tanh", op("Div", scores, v.softcap)), v.softcap)
        if twist == "head_temperature":
            scores = op("Mul", scores, np.linspace(0.5, 1.5, v.heads).reshape(-1, 1, 1))
        if twist == "half_scores":
            scores = self.float(op("Cast", scores, to=TensorProto.FLOAT16))
        if twist == "mask_input":
            scores = op("Add", scores, self.input("extra", TensorProto.FLOAT, [self.B, 1, self.S, self.T]))
        return op("Relu", scores) if twist == "relu_scores" else scores

    def twisted_causality(self, queries, keys, distance):
        op, twist = self.op, self.twist
        visible = op("GreaterOrEqual", distance, -1 if twist == "lookahead" else 0)
        if twist == "prefix":
            visible = op("Or", visible, op("Less", keys, 4))
        if twist == "far_lookahead":
            visible = op("Or", visible, op("And", op("Equal", distance, -1), op("Greater", queries, 4099)))
        if twist in ("blocks", "far_blocks"):
            block = 32 if twist == "blocks" else 4096
            visible = op("And", visible, op("Equal", op("Div", queries, block), op("Div", keys, block)))
        if twist == "dilated":
            visible = op("And", visible, op("Equal", op("Mod", distance, 2), 0))
        if twist == "anchored_window":
            visible = op("And", visible, op("Or", op("Less", distance, 6), op("Less", keys, 2)))
        return visible

    def hide(self, scores):
        v, op, twist = self.v, self.op, self.twist
        queries, keys = op("Unsqueeze", self.query_slots, [1]), op("Unsqueeze", self.key_slots, [0])
        distance = op("Sub", queries, keys)
        visible = self.twisted_causality(queries, keys, distance)
        if twist == "alibi":
            slopes = np.linspace(0.05, 0.4, v.heads).reshape(-1, 1, 1)
            scores = op("Sub", scores, op("Mul", self.float(distance), slopes))
        if v.window:
            visible = op("And", visible, op("Greater", keys, op("Sub", queries, v.window)))
        if twist != "ignores_padding":
            visible = op("And", visible, op("Unsqueeze", op("Cast", self.mask, to=TensorProto.BOOL), [1, 2]))
        lowest = float(np.finfo(np.float32).min)
        if self.spelling.mask == "where":
            return op("Where", visible, scores, lowest)
        if self.spelling.mask == "add":
            return op("Add", scores, op("Where", visible, 0.0, lowest))
        return op("Add", op("Mul", op("Sub", 1.0, self.float(visible)), -1e9), scores)

    def softmax(self, scores):
        v, op = self.v, self.op
        if self.spelling.shuffle is not None:
            scores = self.float(scores)
        if not v.sinks:
            return op("Softmax", scores, axis=-1)
        sinks = op("Expand", self.random.normal(1, 1, (1, v.heads, 1, 1)), self.shape(self.batch, v.heads, self.new, 1))
        return self.slice(op("Softmax", op("Concat", scores, sinks, axis=-1), axis=-1), 0, -1)


def save(model, folder):
    onnx.save(model, path := folder / "original.onnx")
    return path
