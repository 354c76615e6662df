"""Synthetic decoders with other caches and masks than a growing one, and one step on two models."""

import re

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import gqa_fuser
from support.decoder import DTYPES, open_session
from support.synthetic import END, HIDDEN, VOCABULARY, Spelling, Variant, _Decoder, save

FLOAT, INT = TensorProto.FLOAT, TensorProto.INT64
CAPACITY = 24


class Custom(_Decoder):
    """Subclasses change the inputs, the cache or the mask."""

    def __init__(self, spelling=None, **variant):
        super().__init__(Variant(**{"layers": 2} | variant), spelling or Spelling())

    def model(self):
        op = self.op
        x = self.embed()
        self.batch, self.new = self.axis(x, 0), self.axis(x, 1)
        self.positions = self.input("position_ids", INT, [self.B, "positions"])
        self.count()
        for layer in range(self.v.layers):
            self.twist = self.v.twist if layer == self.v.layers - 1 else None
            x = self.after(op("Add", x, self.attention(x, layer)), layer)
        self.output("logits", op("MatMul", self.before_head(x), self.matrix(HIDDEN, VOCABULARY)), [self.B, None, 128])
        self.finish()
        self.outputs.sort(key=lambda value: value.name != "logits")
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.spelling.opset)], ir_version=10)

    def embed(self):
        self.ids = self.input("input_ids", INT, [self.B, self.S])
        return self.op("Gather", self.random.normal(0, 1, (VOCABULARY, HIDDEN)), self.ids)

    def past_length(self):
        return self.axis("past_key_values.0.key", 2)

    def count(self):
        op = self.op
        self.mask = self.input("attention_mask", INT, [self.B, "total"])
        self.past = self.past_length()
        self.total = op("Add", self.past, self.new)
        self.key_slots = op("Range", 0, op("Squeeze", self.total), 1)
        self.query_slots = op("Range", op("Squeeze", self.past), op("Squeeze", self.total), 1)

    def after(self, x, layer):
        return x

    def before_head(self, x):
        return x

    def finish(self):
        pass


class Static(Custom):
    """Each row is written from its own `offset`, in one of three spellings."""

    def __init__(self, write, stride=1, **variant):
        super().__init__(Spelling(opset=24 if write == "TensorScatter" else 18), **variant)
        self.write, self.stride = write, stride

    def count(self):
        op = self.op
        self.mask = self.input("attention_mask", INT, [self.B, CAPACITY])
        self.offset = self.input("offset", INT, [self.B])
        self.total = self.constant([CAPACITY])
        counter = op("Mul", op("Range", 0, op("Squeeze", self.new), 1), self.stride)
        self.slots = op("Add", op("Reshape", self.offset, [-1, 1, 1, 1]), op("Reshape", counter, [-1, 1]))

    def append(self, new, name, size):
        op, shape = self.op, [self.B, self.v.kv_heads, CAPACITY, size]
        past = self.input(f"past_key_values.{name}", FLOAT, shape)
        if self.write == "TensorScatter":
            present = op("TensorScatter", past, new, self.offset)
        elif self.write == "ScatterElements":
            present = op("ScatterElements", past, op("Expand", self.slots, op("Shape", new)), new, axis=2)
        else:
            rows = op("Reshape", op("Range", 0, op("Squeeze", self.batch), 1), [-1, 1, 1, 1])
            parts = (rows, np.arange(self.v.kv_heads).reshape(-1, 1, 1), self.slots)
            whole = self.shape(self.batch, self.v.kv_heads, self.new, 1)
            present = op("ScatterND", past, op("Concat", *(op("Expand", each, whole) for each in parts), axis=3), new)
        self.output(f"present.{name}", present, shape)
        return present

    def hide(self, scores):
        op = self.op
        unpadded = op("Unsqueeze", op("Cast", self.mask, to=TensorProto.BOOL), [1, 2])
        visible = op("And", op("LessOrEqual", np.arange(CAPACITY), self.slots), unpadded)
        return op("Add", scores, op("Where", visible, 0.0, float(np.finfo(np.float32).min)))


class Filled(Static):
    """The standard's own form: TensorScatter, and Attention with nonpad_kv_seqlen and no mask."""

    def count(self):
        self.offset = self.input("offset", INT, [self.B])
        self.filled = self.input("filled", INT, [self.B])

    def attention(self, x, layer):
        op, v = self.op, self.v
        query, key, value = (op("Transpose", each, perm=[0, 2, 1, 3]) for each in self.project(x, v.size))
        keys = self.append(self.rotate(key, self.positions), f"{layer}.key", v.size)
        values = self.append(value, f"{layer}.value", v.size)
        context = op(
            "Attention", self.rotate(query, self.positions), keys, values, "", "", "", self.filled, is_causal=1
        )
        flat = op("Reshape", op("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1])
        return op("MatMul", flat, self.matrix(v.heads * v.size, HIDDEN))


class CutShort(Custom):
    """It reads the last 3 cached tokens, however many it is given, and keeps as many."""

    def past_length(self):
        return self.op("Min", super().past_length(), [3])

    def count(self):
        super().count()
        first = self.op("Sub", self.axis(self.mask, 1), self.total)
        self.mask = self.op("Gather", self.mask, self.op("Add", first, self.key_slots), axis=1)

    def append(self, new, name, size):
        past = self.input(f"past_key_values.{name}", FLOAT, [self.B, self.v.kv_heads, self.P, size])
        joined = self.op("Concat", self.slice(past, -3, END, axis=2), new, axis=2)
        self.output(f"present.{name}", self.slice(joined, -3, END, axis=2), [self.B, self.v.kv_heads, "kept", size])
        return joined


class Stacked(Custom):
    """All layers' keys and values are one input, and one output."""

    def past_length(self):
        self.parts = []
        return self.axis(self.input("cache", FLOAT, [4, self.B, 2, self.P, 16]), 3)

    def append(self, new, name, size):
        joined = self.op("Concat", self.op("Gather", "cache", len(self.parts)), new, axis=2)
        self.parts.append(self.op("Unsqueeze", joined, [0]))
        return joined

    def finish(self):
        self.output("present", self.op("Concat", *self.parts, axis=0), [4, self.B, 2, self.T, 16])


class Inverted(Custom):
    """A 1 in its mask is padding."""

    def count(self):
        super().count()
        self.mask = self.op("Sub", 1, self.mask)


class Front(Custom):
    """`rows` learned embeddings, or else an input's, go before the tokens. Only the tokens get logits."""

    def __init__(self, rows=None, **variant):
        super().__init__(**variant)
        self.rows = rows

    def embed(self):
        tokens = super().embed()
        if self.rows:
            shape = self.shape(self.axis(tokens, 0), 1, 1)
            front = self.op("Expand", self.random.normal(0, 1, (1, self.rows, HIDDEN)), shape)
        else:
            front = self.input("image", FLOAT, [self.B, "patches", HIDDEN])
        return self.op("Concat", front, tokens, axis=1)

    def before_head(self, x):
        return self.op("Slice", x, self.op("Neg", self.axis(self.ids, 1)), [END], [1])


class Hybrid(Custom):
    """After the first layer, a running sum of all tokens, padded or not, is carried and added."""

    def after(self, x, layer):
        if layer:
            return x
        sums = self.op("Add", self.op("CumSum", x, 1), self.input("sum", FLOAT, [self.B, 1, HIDDEN]))
        self.output("next_sum", self.slice(sums, -1, END, axis=1), [self.B, 1, HIDDEN])
        return self.op("Add", x, self.op("Mul", sums, 0.1))


class ClearedInBatches(Hybrid):
    """The sum leaves out padded tokens, but only while the batch has from 2 to `most` rows."""

    def __init__(self, most):
        super().__init__()
        self.most = most

    def after(self, x, layer):
        op = self.op
        unpadded = op("Unsqueeze", self.float(op("Slice", self.mask, op("Neg", self.new), [END], [1])), [2])
        clears = op("And", op("Greater", self.batch, 1), op("LessOrEqual", self.batch, self.most))
        return super().after(op("Mul", x, op("Where", clears, unpadded, 1.0)), layer)


class Spans(Custom):
    """In the last layer, the tokens of an image see each other, padded or not."""

    def __init__(self, **variant):
        super().__init__(twist="spans", **variant)

    def hide(self, scores):
        if not self.twist:
            return super().hide(scores)
        op = self.op
        causal = op("GreaterOrEqual", op("Unsqueeze", self.query_slots, [1]), self.key_slots)
        visible = op("And", causal, op("Unsqueeze", op("Cast", self.mask, to=TensorProto.BOOL), [1, 2]))
        in_image = op("Equal", self.input("token_type_ids", INT, [self.B, "total"]), 1)
        asks = op("Unsqueeze", op("Gather", in_image, self.query_slots, axis=1), [1, 3])
        visible = op("Or", visible, op("And", asks, op("Unsqueeze", in_image, [1, 2])))
        return op("Add", scores, op("Where", visible, 0.0, float(np.finfo(np.float32).min)))


class Differential(Custom):
    """No cache. Two softmaxes have the halves of one tensor as their keys, and the same values."""

    def past_length(self):
        return self.constant([0])

    def attention(self, x, layer):
        op = self.op
        query, key, value = (
            op(
                "Transpose",
                op("Reshape", op("MatMul", x, self.matrix(HIDDEN, n * 16)), [0, 0, n, 16]),
                perm=[0, 2, 1, 3],
            )
            for n in (8, 4, 2)
        )
        contexts = []
        for half in (0, 1):
            pair = self.slice(query, 4 * half, 4 * half + 4, axis=1), self.slice(key, 2 * half, 2 * half + 2, axis=1)
            context = self.product(self.softmax(self.hide(self.scores(*pair))), value, self.total, 16, False)
            contexts.append(op("Reshape", op("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1]))
        return op("MatMul", op("Sub", *contexts), self.matrix(64, HIDDEN))


def in_float16(model):
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for weight in (*model.graph.initializer, *constants):
        if weight.data_type == FLOAT:
            values = np.maximum(numpy_helper.to_array(weight), np.finfo(np.float16).min)
            weight.CopyFrom(numpy_helper.from_array(values.astype(np.float16), weight.name))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == FLOAT:
            node.attribute[0].i = TensorProto.FLOAT16
    return model


class Latent(Custom):
    """One cache holds a row of 24 for each token, from which each head's keys and values are projected."""

    def __init__(self, shift=0.0, shows_values=False):
        super().__init__(kv_heads=4, rotary=None)
        self.shift, self.shows_values = shift, shows_values

    def past_length(self):
        return self.axis("past_key_values.0", 1)

    def attention(self, x, layer):
        op = self.op
        past = self.input(f"past_key_values.{layer}", FLOAT, [self.B, self.P, 24])
        rows = op("Concat", past, op("MatMul", x, self.matrix(HIDDEN, 24)), axis=1)
        self.output(f"present.{layer}", rows, [self.B, self.T, 24])

        def heads(source, size):
            return op("Transpose", op("Reshape", source, [0, 0, 4, size]), perm=[0, 2, 1, 3])

        flat = op("Reshape", rows, [-1, 24])
        keys = op("Gemm", flat, self.matrix(24, 64), np.full(64, self.shift))
        keys = heads(op("Reshape", keys, self.shape(self.batch, self.total, 64)), 16)
        values = heads(op("MatMul", rows, self.matrix(24, 32)), 8)
        if self.shows_values:
            self.output(f"values.{layer}", values, [self.B, 4, self.T, 8])
        weights = self.softmax(self.hide(self.scores(heads(op("MatMul", x, self.matrix(HIDDEN, 64)), 16), keys)))
        context = op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return op("MatMul", op("Reshape", context, [0, 0, -1]), self.matrix(32, HIDDEN))


class Between(Custom):
    """After each layer comes something that depends on a token's place."""

    def __init__(self, kind):
        super().__init__(layers=3)
        self.kind = kind

    def after(self, x, layer):
        op = self.op
        unpadded = op("Unsqueeze", self.float(op("Slice", self.mask, op("Neg", self.new), [END], [1])), [2])
        if self.kind == "slots":
            return op("Add", x, op("Sin", op("Unsqueeze", self.float(self.query_slots), [1])))
        if self.kind == "triangle":
            return op("Add", x, op("Trilu", x))
        if self.kind == "steered":
            return op("ScatterND", x, [[0, 1]], self.random.normal(0, 1, (1, HIDDEN)))
        if self.kind == "table":
            table = self.random.normal(0, 1, (4, 8, HIDDEN))
            return op(
                "Add", x, op("GatherElements", table, op("Cast", op("Greater", x, 0.0), to=TensorProto.INT64), axis=2)
            )
        if self.kind == "neighbours":
            kernel = self.random.normal(0, 1, (HIDDEN, 1, 2))
            mixed = op(
                "Conv", op("Transpose", op("Mul", x, unpadded), perm=[0, 2, 1]), kernel, group=HIDDEN, pads=[1, 0]
            )
            return op("Add", x, op("Transpose", mixed, perm=[0, 2, 1]))
        self.output(f"hidden.{layer}", x, [self.B, self.S, HIDDEN])
        return op("Identity", x)


class Pair:
    """A model, and what `fuse` makes of it."""

    def __init__(self, model, folder, **options):
        self.original = save(model, folder)
        self.report = gqa_fuser.fuse(self.original, folder / "fused.onnx", gqa_fuser.Options(**options)).report
        assert self.report.ok, [layer.refusal for layer in self.report.layers]
        self.sessions = [open_session(path) for path in (self.original, self.report.output)]

    def feeds(self, mask, new, past=None, **given):
        """What is not given is random, with caches as long as the past."""
        mask = np.array(mask)
        batch, width = len(mask), mask.shape[-1]
        past = width - new if past is None else past
        random = np.random.default_rng(0)
        values = {"input_ids": random.integers(0, 99, (batch, new)), "attention_mask": mask}
        values["position_ids"] = np.tile(np.arange(past, past + new), (batch, 1))
        feeds = {}
        for each in self.sessions[0].get_inputs():
            shape = [size if isinstance(size, int) else batch if "batch" in size else past for size in each.shape]
            value = (values | given).get(each.name, random.standard_normal(shape))
            feeds[each.name] = np.asarray(value, DTYPES[each.type], order="C")
        return feeds

    def outcome(self, mask, new, past=None, at=..., outputs=None, tolerance=1e-4, **given):
        """ "ok", "WRONG" or the code of the guard that raised. Logits are compared `at` some tokens, or at all."""
        feeds = self.feeds(mask, new, past, **given)
        want = self.sessions[0].run(outputs, feeds)
        try:
            got = self.sessions[1].run(outputs, feeds)
        except Exception as error:
            guard = re.search(r"gqa-fuser guard \[(\w+)\]", str(error))
            return guard[1] if guard else str(error)
        pairs = [(want[0][at], got[0][at]), *(zip(want[1:], got[1:], strict=True) if at is ... else ())]
        return "ok" if all(a.shape == b.shape and np.allclose(a, b, atol=tolerance) for a, b in pairs) else "WRONG"
