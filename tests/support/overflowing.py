"""Real exports whose weights are changed so that some tensors leave float16's range, and ways to look at the result."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from support import all_nodes
from support.decoder import Decoder, Step, open_session

RARE = 97  # the token at which `with_a_silent_neuron` overflows

# Each has factors for the weights of some nodes. Most cancel, so that the model computes what it did.
CHANGES = {
    "feed-forward": {"0/mlp/up_proj": 3e4, "0/mlp/down_proj": 1 / 3e4},
    "residual": {"0/mlp/down_proj": 3e4},
    "margin": {"0/mlp/down_proj": 800},
    "large weight": {"0/mlp/up_proj": 1e6, "0/mlp/down_proj": 1e-6},
    "small weight": {"0/mlp/up_proj": 1e-7, "0/mlp/down_proj": 1e7},
    "embedding": {"embed_tokens": 1e6},
    "values": {"0/self_attn/v_proj": 1e5, "0/self_attn/o_proj": 1e-5},
    "keys": {"0/self_attn/k_proj": 1e5, "0/self_attn/q_proj": 1e-5},
    "queries": {"0/self_attn/q_proj": 1e5, "0/self_attn/k_proj": 1e-5},
}


def weights_of(model, part):
    """The initializers that the nodes with this in their name read."""
    names = {name for node in all_nodes(model.graph) if part in node.name for name in node.input}
    found = [tensor for tensor in model.graph.initializer if tensor.name in names and tensor.dims]
    assert found, part
    return found


def change(model, part, function):
    for tensor in weights_of(model, part):
        values = function(numpy_helper.to_array(tensor).copy())
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))


def scaled(source, factors, path):
    model = onnx.load(source)
    for part, factor in factors.items():
        change(model, part, lambda values, factor=factor: values * factor)
    onnx.save(model, path)
    return path


def with_a_silent_neuron(source, path):
    """A Llama in which one neuron takes the residual stream to a million at the token RARE, and is 0 at any other.

    That token alone has a value in the first channel, and the model never predicts it.
    """

    def setting(*entries):
        def function(values):
            for index, value in entries:
                values[index] = value
            return values

        return function

    model, everything = onnx.load(source), slice(None)
    change(model, "embed_tokens", setting(((everything, 0), 0), ((RARE, 0), 50)))
    change(model, "0/self_attn/o_proj", setting(((everything, 0), 0)))
    for part in ("0/mlp/gate_proj", "0/mlp/up_proj"):
        change(model, part, setting(((everything, 0), 0), ((0, 0), 10)))
    change(model, "0/mlp/down_proj", setting(((0, everything), 0), ((0, 1), 200)))
    change(model, "lm_head", setting(((everything, RARE), 0)))
    onnx.save(model, path)
    return path


def prompt(*tokens):
    return Step(np.array([tokens]), np.ones((1, len(tokens)), np.int64), np.arange(len(tokens))[None])


def half_values(path, step):
    """Every float16 result of the main graph. As outputs, they get the roundings that the CPU provider would skip."""
    model = onnx.load(path)
    facts = derive(load(path))
    names = [
        name
        for node in model.graph.node
        for name in node.output
        if name and facts[facts.index.main.tensors[name]].dtype == TensorProto.FLOAT16
    ]
    decoder = Decoder(open_session(path))
    decoder.reset(1)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    return dict(zip(names, open_session(model.SerializeToString()).run(names, decoder.feeds(step)), strict=True))


def computing_types(path):
    """The type of each node's result, by the node's name."""
    facts = derive(load(path))
    return {node.label: facts[node.output].dtype for node in facts.index.nodes()}


def wide_products(path):
    types = computing_types(path)
    products = [node.name for node in all_nodes(onnx.load(path).graph) if node.op_type.startswith("MatMul")]
    return {name for name in products if types[name] == TensorProto.FLOAT and "rotary" not in name}


def cache_types(path):
    graph = onnx.load(path, load_external_data=False).graph
    ends = [value for value in (*graph.input, *graph.output) if value.name.endswith((".key", ".value"))]
    return {value.type.tensor_type.elem_type for value in ends if ".encoder." not in value.name}


def summary(report):
    return " ".join(sentence for step in report.passes if step.name == "precision" for sentence in step.summary)
