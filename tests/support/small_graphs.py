"""Graphs of a few nodes, written in ONNX's text format, with random weights."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from support import all_nodes
from support.decoder import open_session

# The nodes may read these.
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "last": -1, "rows": [-1, 32]}


def small_graph(nodes, weights, given="float[batch, tokens, 32] x", opset=17):
    """A model with the output y. Each weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g ({given}) => (y) {{ {nodes} }}')
    random = np.random.default_rng(0)
    for name, values in weights.items():
        array = random.normal(0, 0.2, values) if isinstance(values, tuple) else values
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    read = {name for node in all_nodes(model.graph) for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in CONSTANTS.items() if k in read)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def feeds(model):
    width = model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    return {"x": np.random.default_rng(1).normal(size=(2, 16, width)).astype(np.float32)}


def distance(model, other, given=None, **options):
    """The relative error of the other model's output. `options` are for its session."""
    given = given or feeds(model)
    want = open_session(model.SerializeToString()).run(None, given)[0]
    got = open_session(other.SerializeToString() if isinstance(other, onnx.ModelProto) else other, **options)
    got = got.run(None, given)[0]
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def float_count(model):
    """The number of values in the model's float32 initializers, with those of its subgraphs."""
    graphs = [model.graph, *(each.g for node in all_nodes(model.graph) for each in node.attribute)]
    return sum(
        np.prod(each.dims) for graph in graphs for each in graph.initializer if each.data_type == TensorProto.FLOAT
    )


def summary(result):
    return " ".join(line for each in result.report.passes if each.name == "weights" for line in each.summary)
