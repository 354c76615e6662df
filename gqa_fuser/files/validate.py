"""Reject a model that is past a limit or malformed, so that analysis may rely on every operator's schema.

The judge is onnxruntime, because `onnx.checker` rejects models that it runs: unsorted nodes, and its own operators.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as _state

from gqa_fuser.errors import InputError
from gqa_fuser.graph.functions import Functions
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.limits import check_depth, check_nodes
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import STUB_KEY, graphs_in, is_plain, is_stub, tensors_in
from gqa_fuser.ort import session

# A custom operator, or one of a later release. It is kept as it is, and what follows from it is unknown.
_UNKNOWN_OPERATOR = re.compile("is not a registered function/op|No Op registered for")


def validate(model: Model) -> None:
    if damaged := next((name for name in _names(model.proto) if isinstance(name, bytes)), None):
        raise InputError(f"The name {damaged!r} is not UTF-8, so the model is corrupt. Export or download it again.")
    session.require_loadable(model.proto.ir_version, model.opset)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        # Unlike the public class, this only resolves the graph, so it needs no kernel for the model's types.
        _state.InferenceSession(options, _skeleton(model).SerializeToString(), False, False)
    except session.FAILURES as error:
        Index(model)  # has plainer words for a cycle or a dangling input
        if not _UNKNOWN_OPERATOR.search(str(error)):
            raise InputError(
                f"onnxruntime {ort.__version__} cannot load the model: {session.reason(error).rstrip('. ')}. "
                "Export it again, or upgrade onnxruntime if a later one loads it."
            ) from error


def check_limits(proto: onnx.ModelProto) -> None:
    """This comes before anything that copies the model, or recurses into it."""
    check_nodes(len(proto.graph.node))
    for holder in (proto.graph, *proto.functions):
        _check_nesting(holder.node, 0)
    check_nodes(Functions(proto).count(proto.graph.node))


def _check_nesting(nodes: Sequence[onnx.NodeProto], depth: int) -> None:
    check_depth(depth)
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            _check_nesting(graph.node, depth + 1)


def _names(proto: onnx.ModelProto) -> Iterator[str | bytes]:
    """protobuf gives bytes for a string that it cannot decode."""
    graphs = [proto.graph, *(each for holder in (proto.graph, *proto.functions) for each in graphs_in(holder.node))]
    for holder in (proto, *proto.functions):
        yield from (opset.domain for opset in holder.opset_import)
    for graph in graphs:
        yield from (tensor.name for tensor in graph.initializer)
        for value in (*graph.input, *graph.output, *graph.value_info):
            yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for node in (node for holder in (*graphs, *proto.functions) for node in holder.node):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def _as_input(weight: onnx.TensorProto, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, weight.data_type, weight.dims)


def _skeleton(model: Model) -> onnx.ModelProto:
    """The model with inputs for its weights, and without the declared sizes, which `dims` is there to repair."""
    proto = model.copy().proto
    stand_ins: list[onnx.ValueInfoProto] = []

    def stand_in(weight: onnx.TensorProto, name: str) -> onnx.NodeProto:
        stand_ins.append(_as_input(weight, f"{STUB_KEY}/{len(stand_ins)}"))
        return onnx.NodeProto(op_type="Identity", input=[stand_ins[-1].name], output=[name])

    main = proto.graph
    for graph in (main, *graphs_in(main.node)):
        graph.ClearField("value_info")
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for value in graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        for node in graph.node:
            simple = node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1
            if simple and is_stub(node.attribute[0].t):
                node.CopyFrom(stand_in(node.attribute[0].t, node.output[0]))
        declared = {value.name for value in graph.input}
        weights = {tensor.name: tensor for tensor in graph.initializer if is_stub(tensor)}
        if graph is main:
            stand_ins += [_as_input(weight, name) for name, weight in weights.items() if name not in declared]
        else:  # Identity takes narrow types only in late operator sets
            weights = {name: weight for name, weight in weights.items() if is_plain(weight.data_type)}
            graph.node.extend(stand_in(weight, name) for name, weight in weights.items() if name not in declared)
        small = [tensor for tensor in graph.initializer if tensor.name not in weights]
        graph.ClearField("initializer")
        graph.initializer.extend(small)
    proto.graph.input.extend(stand_ins)
    for function in proto.functions:
        function.ClearField("value_info")
    for tensor in tensors_in(proto):  # a function cannot read an input of the graph
        model.weights.fill(tensor)
    return proto
