"""Models of one operator each, which show where a registered kernel raises or is wrong.

Their inputs are initializers, so a runtime needs no feeds. Each output is cast to float32.
"""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.runtime.operators import Use, computing_type, type_name

OPSET = 18  # the newest for which every surveyed release of each provider has its kernels
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
NUMBERS = (*FLOATS, TensorProto.INT32, TensorProto.INT64)
BLOCK_SIZES = (16, 32, 64, 128, 256)
TOLERANCE = 0.03  # which allows for bfloat16, and for activations in 8 bits

ON_FLOATS = """Ceil Cos Erf Exp Floor HardSigmoid LeakyRelu Log LogSoftmax Reciprocal Round Sigmoid Sin Softmax Softplus
    Sqrt Tanh com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu"""
ON_NUMBERS = "Abs Clip Identity Neg Relu Sign Transpose Trilu"
ARITHMETIC = "Add Div MatMul Max Min Mul Pow Sub"
COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"


@dataclass(frozen=True)
class Probe:
    op: str
    calls: list  # the inputs of each node. A kernel may have one path for a prompt, and another for one token
    outputs: list  # their types
    attributes: dict = field(default_factory=dict)
    varied: dict = field(default_factory=dict)  # the attributes that a limit may depend on, as `Use` has them
    tolerance: float | None = None  # as a share of the largest value, if the values are to be compared

    @cached_property
    def use(self):
        inputs = [each is not None and helper.np_dtype_to_tensor_dtype(each.dtype) for each in self.calls[0]]
        slots = {f"i{at}": dtype for at, dtype in enumerate(inputs) if dtype}
        slots |= {f"o{at}": dtype for at, dtype in enumerate(self.outputs)}
        return Use(self.op, OPSET, computing_type(slots.values()), slots, self.varied)

    @property
    def conditions(self):
        return {"type": type_name(self.use.dtype)} | {name: str(value) for name, value in self.varied.items()}

    @cached_property
    def name(self):
        return " ".join([self.op, *(f"{name}={value}" for name, value in self.conditions.items())])

    @property
    def in_float32(self):
        """The name of the probe that differs from this one only in its type."""
        return self.name.replace(f"type={type_name(self.use.dtype)}", "type=float")

    def model(self):
        domain, _, op = self.op.rpartition(".")
        nodes, stored, results = [], [], []
        for call, arrays in enumerate(self.calls):
            inputs = ["" if array is None else f"input_{call}_{at}" for at, array in enumerate(arrays)]
            outputs = [f"output_{call}_{at}" for at in range(len(self.outputs))]
            stored += [numpy_helper.from_array(array, name) for array, name in zip(arrays, inputs, strict=True) if name]
            nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **self.attributes))
            nodes.append(helper.make_node("Cast", outputs[:1], [f"result_{call}"], to=TensorProto.FLOAT))
            results.append(helper.make_tensor_value_info(f"result_{call}", TensorProto.FLOAT, None))
        return model_of(helper.make_graph(nodes, "probe", [], results, stored), OPSET)


def model_of(graph, opset):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MS.rstrip("."), 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def numbers(dtype, *shape):
    """Values from 1 to 2, which are the same for each float type, up to its rounding."""
    return (1 + np.random.default_rng(0).random(shape)).astype(helper.tensor_dtype_to_np_dtype(dtype))


def integers(*values, dtype=np.int64):
    return np.array(values, dtype)


def on_any_numbers(dtype):
    x = numbers(dtype, 2, 4, 4)
    for op in ON_NUMBERS.split():
        yield Probe(op, [[x]], [dtype])
    for op in ARITHMETIC.split():
        yield Probe(op, [[x, x]], [dtype])
    for op in COMPARISONS.split():
        yield Probe(op, [[x, x]], [TensorProto.BOOL])
    for op in REDUCTIONS.split():
        yield Probe(op, [[x, integers(-1)], [x]], [dtype])
    for op in ("ArgMax", "ArgMin"):
        yield Probe(op, [[x]], [TensorProto.INT64], {"axis": -1})
    yield Probe("Concat", [[x, x]], [dtype], {"axis": 1})
    yield Probe("CumSum", [[x, np.array(1)]], [dtype])
    yield Probe("Einsum", [[x, x]], [dtype], {"equation": "bij,bkj->bik"})
    yield Probe("Expand", [[x, integers(2, 1, 1, 1)]], [dtype])
    yield Probe("Gather", [[x, integers(1)]], [dtype])
    yield Probe("GatherElements", [[x, np.zeros((1, 4, 4), np.int64)]], [dtype])
    yield Probe("GatherND", [[x, integers([1])]], [dtype])
    yield Probe("Mod", [[x, x]], [dtype], {"fmod": int(dtype in FLOATS)})
    yield Probe("Pad", [[x, integers(0, 0, 1, 0, 0, 1)]], [dtype])
    yield Probe("Slice", [[x, integers(0), integers(1)]], [dtype])
    yield Probe("Tile", [[x, integers(1, 2, 1)]], [dtype])
    yield Probe("TopK", [[x, integers(2)]], [dtype, TensorProto.INT64])
    for reduction in ("none", "add", "mul", "max", "min"):
        chosen = {"reduction": reduction}
        yield Probe("ScatterElements", [[x, np.zeros((1, 4, 4), np.int64), x[:1]]], [dtype], chosen, chosen)
        yield Probe("ScatterND", [[x, integers([1]), x[:1]]], [dtype], chosen, chosen)


def on_floats(dtype):
    x, channels = numbers(dtype, 2, 8, 8), numbers(dtype, 8)
    for op in ON_FLOATS.split():
        yield Probe(op, [[x]], [dtype])
    for op in ("Conv", "ConvTranspose"):
        yield Probe(op, [[x, numbers(dtype, 8, 8, 3)]], [dtype])
    for op in ("AveragePool", "MaxPool"):
        yield Probe(op, [[x]], [dtype], {"kernel_shape": [2]})
    for op in ("GlobalAveragePool", "GlobalMaxPool"):
        yield Probe(op, [[x]], [dtype])
    yield Probe("BatchNormalization", [[x, *[channels] * 4]], [dtype])
    yield Probe("Gemm", [[x[0], x[1]]], [dtype])
    yield Probe("InstanceNormalization", [[x, channels, channels]], [dtype])
    yield Probe("IsNaN", [[x]], [TensorProto.BOOL])
    yield Probe("LayerNormalization", [[x, channels, channels]], [dtype])
    yield Probe("SimplifiedLayerNormalization", [[x, channels]], [dtype])
    yield Probe("Where", [[np.array(True), x, x]], [dtype])
    for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        yield Probe(MS + op, [[x, x, channels]], [dtype])
    table = numbers(dtype, 8, 4)
    yield Probe(MS + "RotaryEmbedding", [[x[None], integers(range(8)), table, table]], [dtype])


def packed_weights(dtype, rows, blocks, block_size, bits):
    random = np.random.default_rng(1)
    packed = random.integers(0, 256, (rows, blocks, block_size * bits // 8), np.uint8)
    return packed, (numbers(TensorProto.FLOAT, rows, blocks) / 2**bits).astype(helper.tensor_dtype_to_np_dtype(dtype))


def quantized_weights(dtype):
    rows = 32
    for bits, block_size, level, padded in itertools.product((4, 8), BLOCK_SIZES, (0, 4), (0, 1)):
        width = 512 - padded * block_size // 2
        packed, scales = packed_weights(dtype, rows, 512 // block_size, block_size, bits)
        calls = [[numbers(dtype, 1, tokens, width), packed, scales.ravel()] for tokens in (8, 1)]
        chosen = {"bits": bits, "block_size": block_size, "accuracy_level": level}
        attributes = chosen | {"K": width, "N": rows}
        yield Probe(MS + "MatMulNBits", calls, [dtype], attributes, chosen | {"padded": padded}, tolerance=TOLERANCE)
    for bits, block_size in itertools.product((4, 8), BLOCK_SIZES):
        packed, scales = packed_weights(dtype, rows, 512 // block_size, block_size, bits)
        calls = [[packed.reshape(rows, -1), integers([1, 3]), scales]]
        chosen = {"bits": bits, "block_size": block_size}
        yield Probe(MS + "GatherBlockQuantized", calls, [dtype], chosen, chosen, tolerance=TOLERANCE)
    # The operator's first form has a type of 4 bits, and no `bits`.
    table = numbers(TensorProto.INT4, rows, 64)
    calls = [[table, integers([1, 3]), numbers(dtype, rows, 2)]]
    yield Probe(MS + "GatherBlockQuantized", calls, [dtype], {"block_size": 32}, {"bits": 0, "block_size": 32})


def attention(dtype):
    size, past = 64, 3
    for bits, stored in ((0, dtype), (8, TensorProto.INT8), (4, TensorProto.UINT8)):
        cache = numbers(stored, 1, 1, past, size // 2 if bits == 4 else size)
        scales = [*[None] * 5, *[numbers(TensorProto.FLOAT, 1, 1, 1, size)] * 2] if bits else []
        lengths = integers(past, dtype=np.int32), np.array(past + 1, np.int32)
        new = [numbers(dtype, 1, 1, heads * size) for heads in (2, 1, 1)]
        attributes = {"num_heads": 2, "kv_num_heads": 1}
        if bits:
            attributes |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": bits}
        call = [*new, cache, cache, *lengths, *scales]
        yield Probe(GQA, [call], [dtype, stored, stored], attributes, {"kv_cache_bit_width": bits})


def all_probes():
    probes = [probe for dtype in NUMBERS for probe in on_any_numbers(dtype)]
    return probes + [
        probe for make in (on_floats, quantized_weights, attention) for each in FLOATS for probe in make(each)
    ]
