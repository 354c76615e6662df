"""A model that onnxruntime can resolve without reading a weight."""

from __future__ import annotations

import onnx
from onnx import helper

from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import STUB_KEY, graphs_in, is_plain, is_stub, tensors_in


def skeleton(model: Model) -> onnx.ModelProto:
    """The model with inputs for its weights, and without the declared sizes, which `dims` is there to repair."""
    proto = model.copy().proto
    stand_ins = _StandIns()
    for graph in (proto.graph, *graphs_in(proto.graph.node)):
        _clear_sizes(graph)
        stand_ins.replace_constants(graph)
        stand_ins.replace_initializers(graph, is_main=graph is proto.graph)
    proto.graph.input.extend(stand_ins.inputs)
    for function in proto.functions:
        function.ClearField("value_info")
    for tensor in tensors_in(proto):  # a function cannot read an input of the graph
        model.weights.fill(tensor)
    return proto


def _clear_sizes(graph: onnx.GraphProto) -> None:
    graph.ClearField("value_info")
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


class _StandIns:
    """New inputs of the main graph, one for each weight."""

    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []

    def replace_constants(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            simple = node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1
            if simple and is_stub(node.attribute[0].t):
                node.CopyFrom(self._alias(node.attribute[0].t, node.output[0]))

    def replace_initializers(self, graph: onnx.GraphProto, is_main: bool) -> None:
        declared = {value.name for value in graph.input}
        staying = []
        for tensor in graph.initializer:
            # Identity takes narrow types only in late operator sets.
            if not is_stub(tensor) or not (is_main or is_plain(tensor.data_type)):
                staying.append(tensor)
            elif tensor.name in declared:
                continue
            elif is_main:
                self._add(tensor, tensor.name)
            else:
                graph.node.insert(0, self._alias(tensor, tensor.name))  # onnxruntime wants a subgraph sorted
        graph.ClearField("initializer")
        graph.initializer.extend(staying)

    def _add(self, weight: onnx.TensorProto, name: str) -> None:
        self.inputs.append(helper.make_tensor_value_info(name, weight.data_type, weight.dims))

    def _alias(self, weight: onnx.TensorProto, name: str) -> onnx.NodeProto:
        source = f"{STUB_KEY}/{len(self.inputs)}"
        self._add(weight, source)
        return onnx.NodeProto(op_type="Identity", input=[source], output=[name])
