"""Reject a model that is past a limit or malformed, so that analysis may rely on every operator's schema.

The judge is onnxruntime, because `onnx.checker` rejects models that it runs: unsorted nodes, and its own operators.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as _state

from gqa_fuser import runtime
from gqa_fuser.errors import InputError
from gqa_fuser.graph.functions import Functions
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import STUB_KEY, graphs_in, is_stub, tensors_in
from gqa_fuser.limits import MAX_DEPTH, MAX_NODES

# A custom operator, or one of a later release. It is kept as it is, and what follows from it is unknown.
_UNKNOWN_OPERATOR = re.compile("is not a registered function/op|No Op registered for")


def validate(model: Model) -> None:
    _check_limits(model.proto)
    runtime.require_loadable(model.proto.ir_version, model.opset)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        # Unlike the public class, this only resolves the graph, so it needs no kernel for the model's types.
        _state.InferenceSession(options, _skeleton(model).SerializeToString(), False, False)
    except runtime.FAILURES as error:
        Index(model)  # has plainer words for a cycle or a dangling input
        if not _UNKNOWN_OPERATOR.search(str(error)):
            raise InputError(
                f"onnxruntime {ort.__version__} cannot load the model: {runtime.reason(error).rstrip('. ')}. "
                "Export it again, or upgrade onnxruntime if a later one loads it."
            ) from error


def _check_limits(proto: onnx.ModelProto) -> None:
    if len(proto.graph.node) > MAX_NODES or Functions(proto).count(proto.graph.node) > MAX_NODES:
        raise InputError(f"The model has more than {MAX_NODES:,} nodes, which is the limit. Split it.")
    if _depth(proto.graph.node) > MAX_DEPTH:
        raise InputError(f"Subgraphs are nested more than {MAX_DEPTH} deep, which is the limit. Flatten the model.")


def _depth(nodes: Sequence[onnx.NodeProto]) -> int:
    return max((1 + _depth(a.g.node) for node in nodes for a in node.attribute if a.HasField("g")), default=0)


def _skeleton(model: Model) -> onnx.ModelProto:
    """The model with inputs for its weights, and without the declared sizes, which `dims` is there to repair."""
    proto = model.copy().proto
    stand_ins: list[onnx.ValueInfoProto] = []

    def stand_in(weight: onnx.TensorProto, name: str) -> onnx.NodeProto:
        stand_ins.append(helper.make_tensor_value_info(f"{STUB_KEY}/{len(stand_ins)}", weight.data_type, weight.dims))
        return onnx.NodeProto(op_type="Identity", input=[stand_ins[-1].name], output=[name])

    for graph in (proto.graph, *graphs_in(proto.graph.node)):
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
