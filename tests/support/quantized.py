"""Small models of onnxruntime's block-quantized operators, each with the values that it has to give."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def packed(integers, bits):
    """Along the last axis, with the first in the lowest bits, and each row filled up to a whole byte."""
    per_byte = 8 // bits
    whole = np.pad(integers, [(0, 0)] * (integers.ndim - 1) + [(0, -integers.shape[-1] % per_byte)])
    return (whole.reshape(*whole.shape[:-1], -1, per_byte) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def nibbles(name, integers, dtype):
    return helper.make_tensor(name, dtype, integers.shape, packed(integers.ravel() % 16, 4).tobytes(), raw=True)


def contrib(op, inputs, outputs=("y",), **attributes):
    return helper.make_node(op, inputs, outputs, domain="com.microsoft", **attributes)


def model_of(nodes, inputs, outputs, weights, opset=21):
    """`inputs` are arrays by name, whose first two axes may vary. `outputs` have the type and rank of each."""

    def declared(name, array):
        shape = [*["batch", "tokens"][: array.ndim], *array.shape[2:]]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    results = [helper.make_tensor_value_info(name, dtype, [None] * rank) for name, (dtype, rank) in outputs.items()]
    stored = [
        each if isinstance(each, TensorProto) else numpy_helper.from_array(each, n) for n, each in weights.items()
    ]
    graph = helper.make_graph(nodes, "g", [declared(*each) for each in inputs.items()], results, stored)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: dict
    expected: np.ndarray


@dataclass
class Matrix:
    """Random weights in the layout of MatMulNBits. `zeros` is None, "packed" or "float"."""

    rows: int = 24
    width: int = 96
    bits: int = 4
    block: int = 32
    zeros: str | None = None
    shuffled: bool = False
    dtype: type = np.float32
    name: str = "w"
    stored: dict = field(init=False)
    values: np.ndarray = field(init=False)

    def __post_init__(self):
        random = np.random.default_rng(0)
        blocks = math.ceil(self.width / self.block)
        integers = random.integers(0, 2**self.bits, (self.rows, blocks * self.block), np.uint8)
        scales = (random.normal(0, 0.2, (self.rows, blocks)) / 2**self.bits).astype(self.dtype)
        zeros = random.integers(0, 2**self.bits, scales.shape)
        groups = np.arange(self.width, dtype=np.int32) // self.block
        self.stored = {"q": packed(integers.reshape(self.rows, blocks, -1), self.bits), "scales": scales}
        if self.zeros == "packed":
            self.stored["zeros"] = packed(zeros, self.bits)
        elif self.zeros == "float":
            zeros = self.stored["zeros"] = (zeros / 2 + 0.25).astype(self.dtype)
        else:
            zeros[:] = 2 ** (self.bits - 1)
        if self.shuffled:
            groups = self.stored["groups"] = random.permutation(groups)
        self.values = (integers[:, : self.width] - zeros[:, groups].astype(np.float32)) * scales[:, groups]
        self.stored = {f"{self.name}_{part}": array for part, array in self.stored.items()}

    def inputs(self, *parts):
        return [name if (name := f"{self.name}_{part}") in self.stored else "" for part in parts]

    def product(self, x="x", y="y", bias="", **attributes):
        sizes = {"K": self.width, "N": self.rows, "bits": self.bits, "block_size": self.block}
        inputs = [x, *self.inputs("q", "scales", "zeros", "groups"), bias]
        return contrib("MatMulNBits", inputs, [y], **sizes | attributes)

    def lookup(self, ids="ids", y="y"):
        """The nodes with which the model builder reads the head as an embedding."""
        inputs = ["table", ids, *self.inputs("scales", "zeros")]
        return [
            helper.make_node("Constant", [], ["table_shape"], value=numpy_helper.from_array(np.array([self.rows, -1]))),
            helper.make_node("Reshape", [*self.inputs("q"), "table_shape"], ["table"]),
            contrib("GatherBlockQuantized", inputs, [y], bits=self.bits, block_size=self.block),
        ]

    @property
    def output(self):
        return {"y": (helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), 3)}


def product(opset=21, bias=False, flat=False, level=0, **options):
    matrix = Matrix(**options)
    random = np.random.default_rng(1)
    feeds = {"x": random.normal(size=(2, 5, matrix.width)).astype(matrix.dtype)}
    weights = {name: each.ravel() if flat and name != "w_q" else each for name, each in matrix.stored.items()}
    weights |= {"bias": random.normal(size=matrix.rows).astype(matrix.dtype)} if bias else {}
    node = matrix.product(bias="bias" if bias else "", accuracy_level=level)
    expected = feeds["x"].astype(np.float32) @ matrix.values.T + weights.get("bias", 0)
    return Case(model_of([node], feeds, matrix.output, weights, opset), feeds, expected)


def tied(opset=21, level=0, **options):
    matrix = Matrix(**{"rows": 200, "width": 3 * options.get("block", 32)} | options)
    feeds = {"ids": np.array([[0, 5, -1, matrix.rows - 1], [-matrix.rows, 7, 7, 150]])}
    nodes = [*matrix.lookup(y="x"), matrix.product(accuracy_level=level)]
    expected = matrix.values[feeds["ids"]] @ matrix.values.T
    return Case(model_of(nodes, feeds, matrix.output, matrix.stored, opset), feeds, expected)


def typed_table(dtype, shape=(200, 48), zeros=False, gather_axis=0, quantize_axis=1, opset=21):
    """A lookup in a table of a 4-bit type, as onnxruntime's quantizer writes it. Two indices are outside it."""
    random = np.random.default_rng(0)
    lowest = -8 if dtype == TensorProto.INT4 else 0
    groups = np.arange(shape[quantize_axis]) // 16
    by_block = [groups[-1] + 1 if axis == quantize_axis else size for axis, size in enumerate(shape)]
    integers, points = (random.integers(lowest, lowest + 16, each) for each in (shape, by_block))
    scales = random.normal(size=by_block).astype(np.float32)
    weights = {"q": nibbles("q", integers, dtype), "scales": scales}
    weights |= {"zeros": nibbles("zeros", points, dtype)} if zeros else {}
    values = (integers - (points * zeros).take(groups, quantize_axis)) * scales.take(groups, quantize_axis)
    count = shape[gather_axis]
    feeds = {"ids": np.array([[0, 5, -1, count], [-count, 7, count - 1, -count - 1]], np.int32)}
    expected = values.take(feeds["ids"] % count, gather_axis)
    np.moveaxis(expected, gather_axis + 1, 0)[3] = 0
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    node = contrib("GatherBlockQuantized", ["q", "ids", *list(weights)[1:]], block_size=16, **axes)
    return Case(model_of([node], feeds, {"y": (TensorProto.FLOAT, len(shape) + 1)}, weights, opset), feeds, expected)


CASES = {
    **{
        f"{bits} bits, {zeros} zeros, opset {opset}": (product, {"bits": bits, "zeros": zeros, "opset": opset})
        for bits in (2, 4, 8)
        for zeros in (None, "packed")
        for opset in (11, 21)
    },
    "float zeros": (product, {"zeros": "float"}),
    "bias, and flat scales": (product, {"bias": True, "flat": True, "zeros": "packed"}),
    "g_idx": (product, {"shuffled": True}),
    "g_idx, float zeros": (product, {"shuffled": True, "zeros": "float"}),
    "g_idx, packed zeros": (product, {"shuffled": True, "zeros": "packed"}),
    "a padded block, odd sizes": (product, {"rows": 7, "width": 71, "zeros": "packed"}),
    "a padded block, opset 14": (product, {"rows": 7, "width": 71, "opset": 14}),
    "less than a block": (product, {"width": 20, "bits": 8}),
    "float16": (product, {"dtype": np.float16, "zeros": "packed", "bias": True}),
    "float16, opset 14": (product, {"dtype": np.float16, "opset": 14}),
    "tied": (tied, {}),
    "tied, zeros": (tied, {"zeros": "packed"}),
    "tied, 8 bits": (tied, {"bits": 8}),
    "tied, 2 bits, opset 11": (tied, {"bits": 2, "opset": 11}),
    "tied, float16": (tied, {"dtype": np.float16}),
    "int4 table": (typed_table, {"dtype": TensorProto.INT4}),
    "int4 table, zeros, odd": (typed_table, {"dtype": TensorProto.INT4, "zeros": True, "shape": (201, 41)}),
    "uint4 table": (typed_table, {"dtype": TensorProto.UINT4}),
    "uint4 table, zeros, opset 18": (typed_table, {"dtype": TensorProto.UINT4, "zeros": True, "opset": 18}),
    "blocks down the table": (typed_table, {"dtype": TensorProto.INT4, "quantize_axis": 0, "shape": (208, 48)}),
    "columns of a table": (typed_table, {"dtype": TensorProto.UINT4, "zeros": True, "gather_axis": 1}),
    "table of three axes": (typed_table, {"dtype": TensorProto.INT4, "shape": (20, 3, 32), "quantize_axis": 2}),
}


def case(name):
    make, options = CASES[name]
    return make(**options)


def assert_close(found, expected, tolerance=None):
    """Relative to the largest value. By default, to what the type can hold."""
    tolerance = tolerance or (2e-3 if found.dtype == np.float16 else 2e-5)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
