"""Build a case's decoder, and keep what each input and output is for, so that the judge needs no names."""

import random
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support.fuzz.later import HARMLESS, MIXING
from support.synthetic import END, HIDDEN, VOCABULARY, _Decoder

MASK_TYPES = {"int32_mask": TensorProto.INT32, "bool_mask": TensorProto.BOOL, "float_mask": TensorProto.FLOAT}
MISLEADING = {"attention_mask": "position_ids", "position_ids": "input_ids", "input_ids": "attention_mask"}
OVERRIDDEN = 2  # initializers
LARGEST_OVERRIDDEN = 1e6
SLOTS = 64  # of a static cache


@dataclass(frozen=True)
class Cache:
    past: str
    present: str
    layer: int
    size: int


@dataclass
class Interface:
    """Tensors go by the names that they were built with. `names` has those that the model shows."""

    dtypes: dict = field(default_factory=dict)  # of the inputs that must be fed
    caches: list = field(default_factory=list)
    has_state: bool = False
    unused_is_wide: bool = False  # as the mask, and not as the tokens
    token_axes: dict = field(default_factory=dict)  # of the other outputs; None if there is one value for each row
    defaults: dict = field(default_factory=dict)  # of the overridable initializers
    mask_constants: set = field(default_factory=set)
    fixed: dict = field(default_factory=dict)  # of batch, new and past
    names: dict = field(default_factory=dict)


def build(case):
    """The model and its interface."""
    decoder = _Fuzzed(case)
    return decoder.model(), decoder.interface


class _Fuzzed(_Decoder):
    def __init__(self, case):
        super().__init__(case.variant, case.spelling)
        self.case = case
        self.odd = case.oddities
        self.chance = random.Random(f"model {case.seed}")
        self.pick = self.chance.choice
        self.interface = Interface()

    def model(self):
        self.declare_inputs()
        x = self.op("Gather", self.random.normal(0, 1, (VOCABULARY, HIDDEN)), "input_ids")
        if "token_types" in self.odd:
            x = self.op("Add", x, self.op("Gather", self.matrix(4, HIDDEN), "token_types"))
        for layer in range(self.v.layers):
            if layer == 0 or self.odd & {"own_lengths", "last_layer_extends"}:
                self.measure(layer)
            self.twist = self.v.twist if layer == self.v.layers - 1 else None
            x = self.follow(self.op("Add", x, self.attention(x, layer)), layer)
        self.output("logits", self.op("MatMul", x, self.matrix(HIDDEN, VOCABULARY)), [self.B, self.S, VOCABULARY])
        self.interface.token_axes["logits"] = 1
        if self.v.twist == "weights_output":
            self.interface.token_axes["weights"] = 2
        self.outputs.sort(key=lambda value: (value.name != "logits", "present" not in value.name))
        self.disguise()
        graph = helper.make_graph(self.ordered(), "decoder", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.spelling.opset)], ir_version=10)

    def input(self, name, dtype, shape):
        self.interface.dtypes[name] = helper.tensor_dtype_to_np_dtype(dtype)
        return super().input(name, dtype, shape)

    def declare_inputs(self):
        if "no_cache" in self.odd:
            self.T = self.S
        self.input("input_ids", TensorProto.INT64, [self.B, self.S])
        if "no_mask" not in self.odd:
            dtype = next((dtype for name, dtype in MASK_TYPES.items() if name in self.odd), TensorProto.INT64)
            has_own_width = self.odd & {"sliced_mask", "own_lengths", "trimmed_cache"}
            width = SLOTS if "static_cache" in self.odd else "mask_length" if has_own_width else self.T
            self.input("attention_mask", dtype, [self.B, width])
        if "static_cache" in self.odd:
            self.input("cache_position", TensorProto.INT64, [self.S])
        if self.v.position_ids:
            self.input("position_ids", TensorProto.INT64, [self.B, self.S])
        self.interface.unused_is_wide = self.pick([True, False])
        extras = {
            "unused_input": (TensorProto.INT64, [self.B, self.T if self.interface.unused_is_wide else self.S]),
            "token_types": (TensorProto.INT64, [self.B, self.S]),
            "position_offset": (TensorProto.INT64, [self.B, 1]),
            "documents": (TensorProto.INT64, [self.B, self.T]),
            "temperature": (TensorProto.FLOAT, [1]),
        }
        for name in sorted(self.odd & extras.keys()):
            self.input(name, *extras[name])
        self.batch = self.axis("input_ids", 0)
        self.new = self.axis("input_ids", 1)

    def measure(self, layer):
        """The lengths, the mask and the positions, from that layer's cache."""
        op = self.op
        if "own_lengths" in self.odd:
            self.P = f"past_{layer}"
            self.T = f"past_{layer} + {self.S}"
        self.past = self.constant([0]) if "no_cache" in self.odd else self.axis(f"past_key_values.{layer}.key", 2)
        self.total = op("Add", self.past, self.new)
        self.key_slots = op("Range", 0, op("Squeeze", self.total), 1)
        self.query_slots = op("Range", op("Squeeze", self.past), op("Squeeze", self.total), 1)
        if "static_cache" in self.odd:
            self.total = self.constant([SLOTS])
            self.key_slots, self.query_slots = self.constant(np.arange(SLOTS)), "cache_position"
        self.positions = "position_ids" if self.v.position_ids else op("Unsqueeze", self.query_slots, [0])
        if "no_mask" not in self.odd:
            self.read_mask(layer)
        if "position_offset" in self.odd:
            self.positions = op("Add", self.positions, "position_offset")

    def read_mask(self, layer):
        op = self.op
        mask = "attention_mask"
        if "extends_mask" in self.odd or ("last_layer_extends" in self.odd and layer):
            mask = self.extended(mask)
        if self.odd & {"own_lengths", "trimmed_cache"}:
            mask = op("Slice", mask, op("Neg", self.total), [END], [1])
        elif "sliced_mask" in self.odd:
            mask = op("Slice", mask, [0], self.total, [1])
        if "summed_positions" in self.odd:
            sums = op("CumSum", op("Cast", mask, to=TensorProto.INT64), 1)
            self.positions = self.newest(op("Max", op("Sub", sums, 1), 0))
        if "mask_equals_one" in self.odd:
            mask = op("Equal", op("Cast", mask, to=TensorProto.INT64), 1)
        if "mask_is_positive" in self.odd:
            mask = op("Greater", self.float(mask), 0.0)
        self.mask = mask

    def extended(self, mask):
        """With ones for the slots of the cache that it has no columns for, as prefix tuning has it."""
        op = self.op
        mask = op("Cast", mask, to=TensorProto.INT64)
        missing = op("Sub", self.total, self.axis("attention_mask", 1))
        spelling = self.pick(["concat", "pad", "slice"])
        if spelling == "pad":
            return op("Pad", mask, self.shape(0, missing, 0, 0), 1)
        ones = op("Expand", [[1]], self.shape(self.batch, missing if spelling == "concat" else self.total))
        return op("Slice", op("Concat", ones, mask, axis=1), op("Neg", self.total), [END], [1])

    def same_segment(self):
        """Whether a query and a key have one number in what is otherwise the mask."""
        op = self.op
        numbers = op("Cast", "attention_mask", to=TensorProto.INT64)
        queries, keys = op("Unsqueeze", self.newest(numbers), [1, 3]), op("Unsqueeze", numbers, [1, 2])
        spelling = self.pick(["difference", "bounds", "cast", "descending"])
        if spelling == "difference":
            return op("Equal", op("Sub", queries, keys), 0)
        if spelling == "bounds":
            return op("Not", op("Or", op("Less", queries, keys), op("Greater", queries, keys)))
        if spelling == "descending":
            return op("Not", op("Greater", queries, keys))
        return op("Not", op("Cast", op("Sub", self.float(queries), self.float(keys)), to=TensorProto.BOOL))

    def newest(self, x):
        return self.op("Slice", x, self.op("Neg", self.new), [END], [1])

    def append(self, new, name, size):
        if "no_cache" in self.odd:
            return new
        cache = Cache(f"past_key_values.{name}", f"present.{name}", int(name.split(".")[0]), size)
        self.interface.caches.append(cache)
        if "static_cache" in self.odd:
            return self.write(new, cache)
        if "trimmed_cache" in self.odd:
            past = self.input(cache.past, TensorProto.FLOAT, [self.B, self.v.kv_heads, self.P, size])
            keys = self.op("Concat", past, new, axis=2)
            kept = self.slice(keys, 1 - self.v.window, END, axis=2)
            self.output(cache.present, kept, [self.B, self.v.kv_heads, "kept_length", size])
            return keys
        if "new_keys_only" not in self.odd:
            return super().append(new, name, size)
        self.input(cache.past, TensorProto.FLOAT, [self.B, self.v.kv_heads, self.P, size])
        self.output(cache.present, new, [self.B, self.v.kv_heads, self.S, size])
        return self.op("Concat", cache.past, new, axis=2)

    def write(self, new, cache):
        shape = [self.B, self.v.kv_heads, SLOTS, cache.size]
        slots = self.op("Expand", self.op("Unsqueeze", "cache_position", [0, 1, 3]), self.op("Shape", new))
        present = self.op("ScatterElements", self.input(cache.past, TensorProto.FLOAT, shape), slots, new, axis=2)
        self.output(cache.present, present, shape)
        return present

    def scores(self, query, key):
        if "temperature" in self.odd:
            return self.op("Mul", super().scores(query, key), self.op("Add", "temperature", 1.0))
        return super().scores(query, key)

    def twisted_causality(self, queries, keys, distance):
        visible = super().twisted_causality(queries, keys, distance)
        if "segments" in self.odd:
            return self.op("And", visible, self.same_segment())
        if "documents" not in self.odd:
            return visible
        op = self.op
        same = op("Equal", op("Unsqueeze", self.newest("documents"), [1, 3]), op("Unsqueeze", "documents", [1, 2]))
        return op("And", visible, same)

    def hide(self, scores):
        if self.odd & {"no_mask", "segments"}:
            self.twist = "ignores_padding"
        first = len(self.weights)
        hidden = super().hide(scores)
        self.interface.mask_constants |= {tensor.name for tensor in self.weights[first:]}
        return hidden

    def follow(self, x, layer):
        for after, name in self.case.later:
            added = (MIXING | HARMLESS)[name](self, x) if after == layer else None
            if added:
                x = self.op("Add", x, added)
        return x

    def unpadded(self):
        """A factor of 1 for each new token and 0 for padding, [batch, new, 1]."""
        if self.odd & {"no_mask", "segments", "static_cache"}:
            return self.op("Expand", 1.0, self.shape(self.batch, self.new, 1))
        return self.op("Unsqueeze", self.float(self.newest(self.mask)), [2])

    def state(self, following):
        """A recurrent state's value before this step."""
        self.interface.has_state = True
        self.output("next_state", following, [self.B, 1, HIDDEN])
        return self.input("state", TensorProto.FLOAT, [self.B, 1, HIDDEN])

    def extra_output(self, tensor, shape, token_axis):
        name = f"extra_{len(self.outputs)}"
        self.output(name, tensor, shape)
        self.interface.token_axes[name] = token_axis

    def disguise(self):
        self.fix_sizes()
        self.blur_dims()
        if "overridable" in self.odd:
            self.expose_initializers()
        if "shuffled_inputs" in self.odd:
            self.chance.shuffle(self.inputs)
        if "shuffled_outputs" in self.odd:
            self.chance.shuffle(self.outputs)
        self.rename()

    def open_dims(self):
        values = self.inputs + self.outputs
        return [dim for value in values for dim in value.type.tensor_type.shape.dim if dim.dim_param]

    def fix_sizes(self):
        fixed = self.interface.fixed
        sizes = {}
        if self.odd & {"fixed_batch", "fixed_shapes"}:
            fixed["batch"] = sizes[self.B] = self.pick([1, 2])
        if "fixed_shapes" in self.odd:
            fixed["new"] = sizes[self.S] = self.pick([1, 5])
            fixed["past"] = 0 if "no_cache" in self.odd else self.pick([3, 6])
        for dim in self.open_dims():
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
            elif "past" in fixed:
                has_new = "+" in dim.dim_param or dim.dim_param == "mask_length"
                dim.dim_value = fixed["past"] + fixed["new"] if has_new else fixed["past"]

    def blur_dims(self):
        for number, dim in enumerate(self.open_dims()):
            if "anonymous_dims" in self.odd:
                dim.Clear()
            elif "unrelated_dims" in self.odd:
                dim.dim_param = f"unk__{number}"

    def expose_initializers(self):
        """Mostly the small ones, such as a scale, a softcap or the rotary frequencies."""
        floats = [tensor for tensor in self.weights if tensor.data_type == TensorProto.FLOAT]
        floats = [tensor for tensor in floats if 0 < np.abs(numpy_helper.to_array(tensor)).max() < LARGEST_OVERRIDDEN]
        weights = [1 if len(tensor.dims) == 2 else 4 for tensor in floats]
        for tensor in self.chance.choices(floats, weights, k=OVERRIDDEN):
            if tensor.name not in self.interface.defaults:
                self.interface.defaults[tensor.name] = numpy_helper.to_array(tensor)
                self.inputs.append(helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, tensor.dims))

    def rename(self):
        values = self.inputs + self.outputs
        names = {value.name: value.name for value in values}
        if "opaque_names" in self.odd:
            numbers = self.chance.sample(range(len(names)), len(names))
            names = {name: f"arg{number}" for name, number in zip(names, numbers, strict=True)}
        if "misleading_names" in self.odd:
            names = {name: _misleading(name) for name in names}
        self.interface.names = names
        for named in values + self.weights:
            named.name = names.get(named.name, named.name)
        for node in self.nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _misleading(name):
    if name.endswith(".key"):
        return name.removesuffix(".key") + ".value"
    if name.endswith(".value"):
        return name.removesuffix(".value") + ".key"
    return MISLEADING.get(name, name)
