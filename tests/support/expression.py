"""A decoder of one layer around an expression, so that a test case is one line of text.

The expression is Python. A capitalised name is an ONNX operator, or with `ms_` before it one of onnxruntime's.
Numbers, lists and arrays become constants. These tensors are at hand:

    batch, new, past, total    scalars
    q, k                       the slots of the queries, [new, 1], and of the keys, [1, total]
    mask, positions            the inputs, [batch, total] and [batch, new]
    x                          the embedded tokens, [batch, new, 8]
    keys                       the cache with the new keys appended, [batch, 1, total, 8]
"""

import functools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 8
VOCABULARY = 128
OPSET = 21
RESULT = "result"


def _operator(kind):
    return lambda *operands: operands[0].graph.op(kind, *operands)


def _reflected(kind):
    return lambda right, left: right.graph.op(kind, left, right)


class _Value:
    def __init__(self, graph, name):
        self.graph = graph
        self.name = name

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __mod__ = _operator("Mod")
    __neg__ = _operator("Neg")
    __and__ = _operator("And")
    __or__ = _operator("Or")
    __invert__ = _operator("Not")
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __radd__ = _reflected("Add")
    __rsub__ = _reflected("Sub")
    __rmul__ = _reflected("Mul")


class _Graph:
    def __init__(self):
        self.proto = onnx.GraphProto(name="decoder")

    def op(self, kind, *operands, outputs=1, **attributes):
        inputs = [self.name_of(operand) for operand in operands]
        names = [f"t{len(self.proto.node)}_{slot}" for slot in range(outputs)]
        domain = "com.microsoft" if kind.startswith("ms_") else ""
        self.proto.node.append(helper.make_node(kind.removeprefix("ms_"), inputs, names, domain=domain, **attributes))
        return _Value(self, names[0])

    def name_of(self, operand):
        if operand is None:
            return ""
        if isinstance(operand, _Value):
            return operand.name
        array = np.asarray(operand)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        name = f"c{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return name

    def input(self, name, dtype, shape):
        self.proto.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return _Value(self, name)

    def output(self, name, value):
        self.proto.node.append(helper.make_node("Identity", [value.name], [name]))
        self.proto.output.append(onnx.ValueInfoProto(name=name))

    def vector(self, *scalars):
        return self.op("Concat", *(self.op("Unsqueeze", scalar, [0]) for scalar in scalars), axis=0)


class _Names(dict):
    """What an expression can name."""

    def __init__(self, graph):
        super().__init__(np=np, END=2**63 - 1, vector=graph.vector)
        self.graph = graph
        self["ones"] = lambda *shape: np.ones(shape, np.float32)
        for name in ("BOOL", "INT32", "INT64", "FLOAT16", "FLOAT"):
            self[name.lower()] = functools.partial(graph.op, "Cast", to=getattr(TensorProto, name))

    def __missing__(self, kind):
        return functools.partial(self.graph.op, kind)


def decoder_around(expression, hides=False):
    """A model whose tensor RESULT is the expression. With `hides`, that says which keys a query sees."""
    graph = _Graph()
    op = graph.op
    random = np.random.default_rng(0)
    ids = graph.input("input_ids", TensorProto.INT64, ["batch", "new"])
    mask = graph.input("attention_mask", TensorProto.INT64, ["batch", "total"])
    positions = graph.input("position_ids", TensorProto.INT64, ["batch", "new"])
    past_keys = graph.input("past_key_values.0.key", TensorProto.FLOAT, ["batch", 1, "past", WIDTH])
    past_values = graph.input("past_key_values.0.value", TensorProto.FLOAT, ["batch", 1, "past", WIDTH])

    x = op("Gather", random.normal(size=(VOCABULARY, WIDTH)), ids)
    head = op("Unsqueeze", x, [1])
    angles = op("Cast", op("Unsqueeze", positions, [1, 3]), to=TensorProto.FLOAT)
    turned = head * op("Cos", angles)
    keys = op("Concat", past_keys, turned, axis=2)
    values = op("Concat", past_values, head, axis=2)

    batch = op("Gather", op("Shape", ids), 0)
    new = op("Gather", op("Shape", ids), 1)
    past = op("Gather", op("Shape", past_keys), 2)
    total = past + new
    q = op("Unsqueeze", op("Range", past, total, 1), [1])
    k = op("Unsqueeze", op("Range", 0, total, 1), [0])
    names = _Names(graph)
    names.update(batch=batch, new=new, past=past, total=total, q=q, k=k, mask=mask, positions=positions, x=x, keys=keys)
    result = eval(expression, {}, names)

    unpadded = op("Unsqueeze", op("Cast", mask, to=TensorProto.BOOL), [1, 2])
    visible = unpadded & (result if hides else k <= q)
    scores = op("MatMul", turned, op("Transpose", keys, perm=[0, 1, 3, 2]))
    weights = op("Softmax", scores + op("Where", visible, 0.0, np.finfo(np.float32).min), axis=-1)
    context = op("Squeeze", op("MatMul", weights, values), [1])
    graph.output("logits", op("MatMul", x + context, random.normal(size=(WIDTH, VOCABULARY))))
    graph.output("present.0.key", keys)
    graph.output("present.0.value", values)
    graph.output(RESULT, result)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph.proto, opset_imports=opsets, ir_version=10)
