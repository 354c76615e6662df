"""Small edits to a model in memory."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import all_nodes


def graphs(graph):
    yield graph
    yield from (each.g for node in all_nodes(graph) for each in node.attribute if each.HasField("g"))


def renamed(model, names):
    """A copy with these tensors under other names."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
    return model


def declare(model, prefix, axis, dim):
    """Give an axis of every input and output whose name starts so another name."""
    for value in (*model.graph.input, *model.graph.output):
        if value.name.startswith(prefix):
            value.type.tensor_type.shape.dim[axis].dim_param = dim
    return model


def add_input(model, name, dtype, shape):
    model.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    return name


def add_node(model, kind, *inputs, **attributes):
    """Inputs that are not names become constants. The result is the new node's output."""
    output = f"added{len(model.graph.node)}"
    names = [each if isinstance(each, str) else f"{output}_{i}" for i, each in enumerate(inputs)]
    constants = [(name, each) for name, each in zip(names, inputs, strict=True) if not isinstance(each, str)]
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in constants)
    model.graph.node.append(helper.make_node(kind, names, [output], output, **attributes))
    return output


def redirect(model, old, make):
    """Whatever read the tensor `old` reads `make(old)`, which may add nodes."""
    readers = [node for node in model.graph.node if old in node.input]
    new = make(old)
    for node in readers:
        node.input[:] = [new if name == old else name for name in node.input]
    return model


def with_large_activations(export, folder):
    """The path of a copy whose embeddings' squares are far past the range of float16."""
    model = onnx.load(export)
    table = next(each for each in model.graph.initializer if "embed_tokens" in each.name)
    values = numpy_helper.to_array(table)
    table.CopyFrom(numpy_helper.from_array(values / np.abs(values).max() * values.dtype.type(20_000), table.name))
    onnx.save(model, path := folder / "large.onnx")
    return path


def with_two_ands(model):
    """Two more outputs: the mask, stretched along the keys and along the queries, over all pairs of tokens."""
    graph, make = model.graph, onnx.helper.make_node
    graph.node.append(make("Cast", ["attention_mask"], ["unpadded"], to=onnx.TensorProto.BOOL))
    for axis, name in ((1, "keys"), (2, "queries")):
        graph.node.append(make("Constant", [], [f"{name}_axis"], value_ints=[axis]))
        graph.node.append(make("Unsqueeze", ["unpadded", f"{name}_axis"], [name]))
    graph.node.append(make("Or", ["keys", "queries"], ["pairs"]))
    for name in ("queries", "keys"):
        graph.node.append(make("And", ["pairs", name], [f"by_{name}"]))
        graph.output.append(onnx.helper.make_tensor_value_info(f"by_{name}", onnx.TensorProto.BOOL, [None] * 3))
    return model
