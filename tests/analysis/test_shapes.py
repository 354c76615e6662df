"""Every type, size and value that inference claims is what onnxruntime computes."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import MANIFEST, fixture, op_counts
from support.expression import RESULT, decoder_around

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.size import Expr, substitute, symbol, symbols
from gqa_fuser.files.read import load

# Each is batch, new and past. onnxruntime's GroupQueryAttention takes several tokens after a cache only in one row.
PROMPT = (2, 5, 0)
DECODE = (3, 1, 11)
CHUNK = (1, 3, 4)
FIRST_TOKEN = (1, 1, 0)
ENCODER_LENGTH = 6
SIZED_SHARE = 0.9  # of a fixture's tensors, at least. The statistics that a fused norm puts out have no rule


def open_session(model):
    """Unoptimised, with every tensor of the main graph as an output."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    del exposed.graph.value_info[:]
    for node in exposed.graph.node:
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(exposed.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(session, feeds):
    """Every tensor by name, the inputs too."""
    names = [output.name for output in session.get_outputs()]
    return feeds | dict(zip(names, session.run(names, feeds), strict=True))


def make_feeds(model, sizes, entry):
    roles = entry.get("io_roles", {})
    feeds = {}
    for value in model.graph.input:
        declared = value.type.tensor_type
        dims = [dim.dim_param or dim.dim_value for dim in declared.shape.dim]
        array = make_feed(roles.get(value.name, value.name), dims, sizes, entry.get("head_dim"))
        feeds[value.name] = array.astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return feeds


def make_feed(role, dims, sizes, head_size):
    batch, new, past = sizes
    if role == "use_cache_branch":
        return np.array([past > 0])
    if role == "attention_mask":
        return np.ones((batch, past + new))
    if role == "position_ids":
        return np.tile(np.arange(past, past + new), (batch, 1))
    if role in ("input_ids", "token_type_ids"):
        return np.ones((batch, new))
    if role == "inputs_embeds":
        return np.ones((batch, new, dims[-1]))
    # The rest are caches and encoder states. Their open axes are, in order, the batch, the length and the head size.
    length = ENCODER_LENGTH if "encoder" in role else past
    batch_is_fixed = dims[0] == 1
    open_sizes = iter([length, head_size] if batch_is_fixed else [batch, length, head_size])
    return np.ones([int(dim) if str(dim).isdigit() else next(open_sizes) for dim in dims])


def solve_symbols(facts, arrays):
    """The value of each symbol, from the input axes that have just that symbol as their size."""
    solved = {}
    for tensor in facts.index.main.inputs:
        for dim, size in zip(facts[tensor].shape, arrays[tensor.name].shape, strict=True):
            for name in symbols(dim):
                if dim == symbol(name):
                    solved.setdefault(name, size)
    return solved


def refuted(claims, actual, solved):
    """Whether any claim that is not None differs from its actual number."""
    if len(claims) != len(actual):
        return True
    for claim, number in zip(claims, actual, strict=True):
        expected = substitute(claim, solved) if isinstance(claim, Expr) else claim
        if isinstance(expected, float):
            # An operator such as Pow may round its last bit either way.
            if not np.isclose(expected, number, rtol=1e-6, atol=0, equal_nan=True):
                return True
        elif expected is not None and expected != number:
            return True
    return False


def false_claims(facts, tensors, arrays):
    solved = solve_symbols(facts, arrays)
    found = []
    for tensor in tensors:
        info = facts[tensor]
        array = arrays[tensor.name]
        if info.dtype and helper.tensor_dtype_to_np_dtype(info.dtype) != array.dtype:
            found.append(f"{tensor.name} has type {array.dtype}, not {info.dtype}")
        if info.shape is not None and refuted(info.shape, array.shape, solved):
            found.append(f"{tensor.name} has shape {array.shape}, not {info.shape}, at {solved}")
        if info.values is not None and refuted(info.values, array.ravel().tolist(), solved):
            found.append(f"{tensor.name} holds {array}, not {info.values}, at {solved}")
    return found


def infer(model):
    """The cautious facts, and the optimistic ones."""
    return [derive(load(model), optimistic=optimistic) for optimistic in (False, True)]


def computed_tensors(scope, branch=None):
    """The inputs and the nodes' outputs, with those inside one branch of each If."""
    tensors = list(scope.inputs)
    for node in scope.nodes:
        tensors.extend(filter(None, node.outputs))
        if branch in node.bodies:
            tensors.extend(computed_tensors(node.bodies[branch]))
    return tensors


def with_branch_inlined(model, branch):
    """A merged decoder, which is one If node, as one of its branches."""
    (choice,) = model.graph.node
    body = helper.get_node_attr_value(choice, branch)
    inlined = onnx.ModelProto()
    inlined.CopyFrom(model)
    del inlined.graph.node[:]
    inlined.graph.node.extend(body.node)
    inlined.graph.initializer.extend(body.initializer)
    for inner, outer in zip(body.output, choice.output, strict=True):
        if inner.name != outer:
            inlined.graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
    return inlined


def widen_bfloat16(model):
    """The CPU provider has no bfloat16 kernels."""
    constants = list(model.graph.initializer)
    for node in model.graph.node:
        for attribute in node.attribute:
            constants.append(attribute.t)
            if attribute.name == "to" and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
    for constant in constants:
        if constant.data_type == TensorProto.BFLOAT16:
            widened = numpy_helper.to_array(constant).astype(np.float32)
            constant.CopyFrom(numpy_helper.from_array(widened, constant.name))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def plan_runs(model):
    """The sizes at which to run each branch. A model without branches has the one branch None."""
    inputs = model.graph.input
    if any(value.name == "use_cache_branch" for value in inputs):
        return {"else_branch": [PROMPT, FIRST_TOKEN], "then_branch": [DECODE, (1, 1, 4)]}
    has_cache = any(len(value.type.tensor_type.shape.dim) > 2 for value in inputs)
    if not has_cache:
        return {None: [PROMPT, (3, 11, 0), FIRST_TOKEN]}
    if inputs[0].type.tensor_type.shape.dim[0].dim_value == 1:
        return {None: [(1, 5, 0), (1, 1, 11), CHUNK]}
    if op_counts(model)["MultiHeadAttention"]:  # the mask that comes with it fails on a chunk
        return {None: [PROMPT, DECODE, FIRST_TOKEN]}
    return {None: [PROMPT, DECODE, CHUNK]}


@pytest.mark.parametrize("name", MANIFEST)
def test_the_facts_of_a_fixture_are_true_and_nearly_complete(name):
    model = onnx.load(fixture(name))
    widen_bfloat16(model)
    both = infer(model)
    for branch, steps in plan_runs(model).items():
        session = open_session(with_branch_inlined(model, branch) if branch else model)
        runs = [run(session, make_feeds(model, sizes, MANIFEST[name])) for sizes in steps]
        for facts in both:
            tensors = computed_tensors(facts.index.main, branch)
            for arrays in runs:
                assert false_claims(facts, tensors, arrays) == []
            sized = [tensor for tensor in tensors if facts[tensor].is_sized and facts[tensor].dtype]
            assert len(sized) / len(tensors) >= SIZED_SHARE


def checked_result(expression):
    """What is inferred of the expression, once all that is inferred on the way has been found true."""
    model = decoder_around(expression)
    session = open_session(model)
    cautious, _ = infer(model)
    tensors = computed_tensors(cautious.index.main)
    for sizes in (PROMPT, DECODE, CHUNK, FIRST_TOKEN):
        arrays = run(session, make_feeds(model, sizes, {}))
        assert false_claims(cautious, tensors, arrays) == []
    return cautious[cautious.index.main.tensors[RESULT]]


SIZED = [
    "Slice(keys, [-1], [-END], [2], [-1])",
    "Slice(x, [6], [1], [2], [-2])",
    "Slice(x, [100], [-100], [2], [-3])",
    "Slice(keys, [1], [END], [2], [3])",
    "Slice(keys, [-4], [END], [2])",
    "Slice(keys, [2], [-1], [-2])",
    "Slice(keys, [-END], [6], [2])",
    "Slice(keys, vector(past), vector(total), [2])",
    "Slice(keys, vector(-new), [END], [2])",
    "Slice(x, [0, 1], [1, 3])",
    "Split(x, axis=2, num_outputs=3, outputs=3)",
    "Split(Concat(x, x, Slice(x, [0], [1], [1]), axis=1), axis=1, num_outputs=2, outputs=2)",
    "Split(keys, vector(past, new), axis=-2, outputs=2)",
    "Pad(x, [1, 2, 3, 4], None, [-1, 1])",
    "Pad(x, [0, 0, -1, 0, 0, -2])",
    "Pad(x, vector(past, 0), None, [1])",
    "Range(1, total, 3)",
    "Range(total, 0, -2)",
    "Range(4, total, 1)",
    "Range(0.0, float(total), 2.0)",
    "Einsum(keys, ones(8, 3), equation='...i,ij->...j')",
    "Einsum(keys, ones(1, 5, 3, 8), equation='...ti, ...si -> ...st')",
    "Einsum(x, x, equation='Abc,Adc->dAb')",
    "Conv(Transpose(x, perm=[0, 2, 1]), ones(4, 8, 3), pads=[2, 1], strides=[2])",
    "Conv(keys, ones(5, 1, 2, 3), pads=[3, 0, 0, 0], dilations=[3, 2])",
    "TopK(x, [3], outputs=2)",
    "TopK(keys, vector(new), axis=2, outputs=2)",
    "GatherND(keys, np.zeros((3, 5, 2), np.int64))",
    "GatherND(x, Unsqueeze(positions * 0, [2]), batch_dims=1)",
    "GatherElements(mask, positions, axis=1)",
    "Gather(keys, positions, axis=-2)",
    "Reshape(keys, [0, -1, 4])",
    "Reshape(keys, vector(-1, total))",
    "Reshape(Slice(keys, [0], vector(past), [2]), vector(batch, 1, past, 2, 4))",
    "Flatten(keys, axis=-1)",
    "Flatten(keys, axis=0)",
    "Squeeze(ones(1, 3, 1))",
    "Unsqueeze(x, [-1, 0])",
    "Transpose(keys)",
    "Tile(x, vector(2, past, 1))",
    "Expand(q, vector(batch, 1, past))",
    "ConstantOfShape(vector(past, 2))",
    "ReduceSum(keys, [-2, 0], keepdims=0)",
    "ReduceMax(keys)",
    "ReduceSum(keys, noop_with_empty_axes=1)",
    "MatMul(keys, ones(8))",
    "MatMul(ones(8), Transpose(x, perm=[0, 2, 1]))",
    "MatMul(keys, ones(3, 8, 2))",
    "ms_FusedMatMul(x, x, transA=1)",
    "ms_FusedMatMul(x, x, transB=1)",
    "Gemm(ones(8, 3), Flatten(x, axis=2), transA=1, transB=1)",
    "Pow(x, 2)",
    "IsNaN(x)",
    "CastLike(x, mask)",
    "QuantizeLinear(x, 0.5)",
    "DequantizeLinear(QuantizeLinear(x, 0.5, np.int8(0)), 0.5)",
    "ms_DynamicQuantizeMatMul(x, np.ones((8, 3), np.uint8), 0.5)",
    "ms_MatMulIntegerToFloat(QuantizeLinear(x, 0.5), np.ones((8, 3), np.uint8), 0.5, 0.5)",
    "ms_EmbedLayerNormalization(int32(positions), None, ones(32, 4), ones(32, 4), None, ones(4), ones(4), outputs=3)",
    "ms_MultiHeadAttention(x, Squeeze(keys, [1]), Squeeze(keys, [1]), num_heads=2, outputs=3)",
    "ms_Attention(x, ones(8, 14), ones(14), num_heads=2, qkv_hidden_sizes=[4, 4, 6])",
    "Slice(ones(64), [0], vector(total)) + float(k)",
    "ArgMax(keys, axis=3)",
    "Slice(x, [-100], [-END], [2], [-1])",
    "Range(0, past, 1) + Range(0, Min(past, 1), 1)",
    "Range(0, Min(new, 1 + new / 20), 1) + Range(0, Min(total, 64), 1)",
]

VALUED = [
    "Shape(keys, start=1, end=-1)",
    "Size(keys)",
    "ReduceProd(Shape(keys))",
    "ReduceSum(Shape(keys))",
    "ReduceMax(Shape(keys))",
    "ReduceMin(vector(total, 4))",
    "Slice(Shape(keys), [-1], [-END], [0], [-2])",
    "Split(Shape(keys), [1, 3], outputs=2)",
    "Split(Shape(keys), num_outputs=2, outputs=2)",
    "Gather(Shape(keys), [[-1], [2]])",
    "Transpose(Reshape(Shape(keys), [2, 2]))",
    "Tile(vector(new, past), [2])",
    "Expand(new, [2, 3])",
    "Range(7, 0, -3)",
    "NonZero([0, 3, 0, 1])",
    "Div([7, -7, 7, -7], [2, 2, -2, -2])",
    "(total * 6 + 5) / 3",
    "total / new",
    "total % 4",
    "Abs(vector(total, -3))",
    "Min(total, 4, new)",
    "Max(past - 2, 0)",
    "Where(Equal(vector(new, -1), -1), 1, vector(new, -1))",
    "vector(total >= new, total > past, new < 1, past <= total)",
    "bool(new)",
    "float(total) * 2.0 - 1.0",
    "Reciprocal(Sqrt(8.0))",
    "Pow(2.0, -0.5)",
    "int64(Floor(-2.5)) + int64(Ceil(2.5)) + int64(-1.7)",
    "float16(0.1)",
    "Slice(Shape(keys), [-100], [-END], [0], [-1])",
]

# Inference may give up on these, but must not be wrong.
TRAPS = [
    "Slice(keys, [-2], [-END], [2], [-1])",
    "Slice(keys, vector(past - 2), [END], [2])",
    "Slice(x, [5], [END], [2], [-1])",
    "NonZero(1)",
    "Range(0, past / 20, 1) + Range(0, new / 20 + 1, 1)",
    "Range(0, total / 20 + 1, 1) + Range(0, past, 1)",
    "Squeeze(x)",
    "Range(0.0, float(total), 0.5)",
    "NonZero(mask)",
    "Conv(keys, ones(5, 1, 3, 3), auto_pad='SAME_UPPER', strides=[2, 2])",
    "bool(past)",
    "past > 0",
    "Equal(new, total)",
    "(past - 7) / 2",
    "Mod(past - 7, 3, fmod=1)",
    "Abs(past - 7)",
    "float(total) / 2.0",
    "float(total) * 0.5",
    "float16(total * 1001)",
    "ReduceSum(Reshape(Shape(keys), [2, 2]), [0])",
    "float(total) / float(new + 1)",
    "Range(0.0, float(total) / float(new + 1), 1.0)",
    "Pow(3, 39)",
    "LessOrEqual(np.nan, 1.0)",
    "Max(1.0, np.nan)",
    "Reshape(ones(6), vector(Min(past, 1) * 6))",
    "Reshape(ones(6), vector(Min(past, 1) * 7 - 1))",
    "Reshape(ones(1, 6), vector(Min(past, 1), -1))",
    "Range(0, new, 1) + Range(0, Min(new + past * Div(1, new), 64), 1)",
]


@pytest.mark.parametrize("expression", SIZED)
def test_a_rule_gives_the_true_shape(expression):
    result = checked_result(expression)
    assert result.dtype
    assert result.is_sized


@pytest.mark.parametrize("expression", VALUED)
def test_a_rule_gives_the_true_values(expression):
    assert checked_result(expression).is_known


@pytest.mark.parametrize("expression", TRAPS)
def test_a_rule_claims_nothing_false(expression):
    checked_result(expression)
