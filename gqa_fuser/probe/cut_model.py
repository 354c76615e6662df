"""A cut as a model of its own, which the CPU provider of the installed onnxruntime can run."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CASTS, GQA
from gqa_fuser.graph.weights import numpy_type, tensors_in
from gqa_fuser.probe.cut import Cut
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.on_cpu import on_cpu

_OLDEST_IR_VERSION = 7


def output_name(position: int) -> str:
    return f"out:{position}"


def to_model(cut: Cut) -> bytes:
    source = cut.facts.index.model
    nodes = [copy for node in cut.nodes for copy in _copies(cut, node)]
    outputs = []
    for position, tensor in enumerate(cut.outputs):
        nodes.append(helper.make_node("Identity", [cut.names[tensor]], [output_name(position)]))
        outputs.append(onnx.ValueInfoProto(name=output_name(position), doc_string=tensor.name))
    inputs = [
        helper.make_tensor_value_info(cut.names[each], cut.dtype(each), _rank_of(cut, each), each.name)
        for each in cut.fed
    ]
    constants = [_constant(cut, tensor) for tensor in cut.fixed]
    versions = {opset.domain: opset.version for opset in source.proto.opset_import} | {"": source.opset}
    domains = sorted({"", *(node.domain for node in nodes)})
    model = helper.make_model(
        helper.make_graph(nodes, "cut", inputs, outputs, constants),
        ir_version=max(source.proto.ir_version, _OLDEST_IR_VERSION),
        opset_imports=[helper.make_opsetid(domain, versions.get(domain, 1)) for domain in domains],
        functions=cut.facts.index.functions.used_by(nodes),
    )
    for stored in tensors_in(model):
        source.weights.fill(stored)
        if cut.mode.widened and stored.data_type in HALVES:
            stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored).astype(np.float32), stored.name))
    return bytes(model.SerializeToString())


def _rank_of(cut: Cut, tensor: Tensor) -> list[None] | None:
    """Given a cache of no known rank, onnxruntime infers that its present has only the new tokens."""
    is_cache = tensor in cut.facts.signature.buffers
    return [None] * len(cut.facts[tensor].dims) if is_cache else None


def _constant(cut: Cut, tensor: Tensor) -> TensorProto:
    info = cut.info(tensor)
    values = np.array(info.items, numpy_type(cut.dtype(tensor))).reshape(info.dims)
    return numpy_helper.from_array(values, cut.names[tensor])


def _copies(cut: Cut, node: Node) -> list[NodeProto]:
    proto = _renamed(cut, node)
    if node.op in CASTS and cut.facts[node.output].dtype:
        return _cast(cut, node, proto)
    if node.op == GQA:
        return _grouped(cut, node, proto)
    for attribute in proto.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and cut.mode.widened:
            for value in (*attribute.g.output, *attribute.g.value_info):
                value.ClearField("type")
    return [proto]


def _renamed(cut: Cut, node: Node) -> NodeProto:
    names = {tensor.name: cut.names.get(tensor, f"unused:{tensor.name}") for tensor in node.reads}
    for tensor in filter(None, node.outputs):
        is_computed = tensor in cut.names and tensor not in cut.fed and tensor not in cut.fixed
        names[tensor.name] = cut.names[tensor] if is_computed else f"unused:{tensor.name}"
    proto = NodeProto()
    proto.CopyFrom(node.proto)
    rename(proto, lambda name: names.get(name, name))
    if proto.domain == "ai.onnx":
        proto.domain = ""
    proto.name = f"{node.proto.name} ({proto.output[0]})"
    return proto


def _cast(cut: Cut, node: Node, proto: NodeProto) -> list[NodeProto]:
    declared = cut.facts[node.output].dtype
    computed = cut.dtype(node.output)
    if declared == computed or not cut.mode.faithful or cut.facts.is_data(node.output):
        return [helper.make_node("Cast", proto.input[:1], proto.output, to=computed)]
    # Rotary tables hold rounded values, so those computed at run time must be rounded too.
    rounded = f"{proto.output[0]}:rounded"
    return [
        helper.make_node("Cast", proto.input[:1], [rounded], to=declared),
        helper.make_node("Cast", [rounded], proto.output, to=computed),
    ]


def _grouped(cut: Cut, node: Node, proto: NodeProto) -> list[NodeProto]:
    b = Builder(cut.facts.index.model.opset, set(), proto.output[0])
    gqa = Gqa.read(node).with_inputs(proto.input)
    on_cpu(b, gqa, cut.facts.fused.keys_seen(node), cut.dtype(node.output)).write(b, proto.output, proto.name)
    return b.finish()
