"""Cut the part of a graph that computes some tensors out as a model of its own."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.tensor_info import HALVES, INTEGERS, TensorInfo
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import Array, numpy_type, tensors_in
from gqa_fuser.ort.marks import window_of
from gqa_fuser.ort.releases import WINDOW_INCLUDES_SELF
from gqa_fuser.ort.session import INSTALLED


@dataclass(frozen=True)
class Mode:
    faithful: bool  # run the model's own nodes, rather than expansions and symbolic shape arithmetic
    widened: bool  # compute half precision in float32


PROBE = Mode(faithful=False, widened=True)


@dataclass
class Cut:
    """`fixed` tensors become constants of the cut model, and `fed` ones its inputs."""

    facts: Facts
    scope: Scope
    mode: Mode
    outputs: Sequence[Tensor]
    nodes: list[Node] = field(default_factory=list)
    fixed: list[Tensor] = field(default_factory=list)
    fed: list[Tensor] = field(default_factory=list)
    names: dict[Tensor, str] = field(default_factory=dict)
    key: Hashable = None  # equal for cuts that make the same model
    loaded: dict[Tensor, Array] = field(default_factory=dict)

    def info(self, tensor: Tensor) -> TensorInfo:
        return self.facts.seen_from(self.scope, tensor)

    def dtype(self, tensor: Tensor) -> int:
        dtype = self.facts[tensor].dtype
        return TensorProto.FLOAT if self.mode.widened and dtype in HALVES else dtype

    def inputs_of(self, node: Node) -> Sequence[Tensor | None]:
        return (
            node.inputs[:1] if node.op == "CastLike" or (node.op == "Guard" and not self.mode.faithful) else node.inputs
        )


def cut_out(facts: Facts, scope: Scope, outputs: Sequence[Tensor], free: Collection[Tensor], mode: Mode) -> Cut:
    """The nodes between the `free` tensors (or the model's inputs) and `outputs`."""
    cut = Cut(facts, scope, mode, outputs)
    names, nodes = cut.names, dict[Node, None]()
    pending = list(reversed(outputs))
    while pending:
        tensor = pending.pop()
        if tensor in names:
            continue
        names[tensor] = f"cut:{len(names)}"
        node, info = tensor.producer, cut.info(tensor)
        if tensor not in free and _is_folded(tensor, info, mode):
            (cut.fixed if info.is_static else cut.fed).append(tensor)
        elif tensor in free or node is None or tensor.constant is not None:
            cut.fed.append(tensor)
        else:
            if mode.faithful and node.origin and not node.origin.is_call and not tensor.is_virtual:
                node = node.origin
            if node not in nodes:
                nodes[node] = None
                pending += filter(None, (*cut.inputs_of(node), *node.captures))
    cut.nodes = in_order(nodes)
    cut.key = (
        mode,
        tuple(_node_key(cut, node) for node in nodes),
        tuple((names[tensor], cut.info(tensor)) for tensor in cut.fixed),
        tuple((names[tensor], cut.facts[tensor].dtype) for tensor in cut.fed),
        tuple(names[tensor] for tensor in outputs),
    )
    return cut


def _is_folded(tensor: Tensor, info: TensorInfo, mode: Mode) -> bool:
    if not info.is_known:
        return False
    node = tensor.producer
    if node is None or tensor.constant is not None or tensor.is_virtual:
        return True
    if mode.faithful:
        return node.op in ("Shape", "Size") and node.required(0).producer is not None
    return info.is_static or info.dtype in INTEGERS


def _node_key(cut: Cut, node: Node) -> Hashable:
    wiring = [tensor and cut.names.get(tensor) for tensor in (*cut.inputs_of(node), None, *node.outputs)]
    detail = node.proto.doc_string if node.op == GQA else node.proto.name if node.op == "Guard" else node.proto.overload
    return node.op, node.attribute_key(), tuple(wiring), detail, cut.facts[node.output].dtype


def to_model(cut: Cut) -> bytes:
    source = cut.facts.index.model
    nodes = [each for node in cut.nodes for each in _copy(cut, node)]
    nodes += [helper.make_node("Identity", [cut.names[t]], [f"out:{i}"]) for i, t in enumerate(cut.outputs)]
    constants = [
        numpy_helper.from_array(np.array(info.items, numpy_type(cut.dtype(t))).reshape(info.dims), cut.names[t])
        for t in cut.fixed
        for info in [cut.info(t)]
    ]
    graph = helper.make_graph(
        nodes,
        "cut",
        [helper.make_tensor_value_info(cut.names[t], cut.dtype(t), None) for t in cut.fed],
        [onnx.ValueInfoProto(name=f"out:{i}") for i in range(len(cut.outputs))],
        constants,
    )
    opsets = {opset.domain: opset.version for opset in source.proto.opset_import} | {"": source.opset}
    model = helper.make_model(
        graph,
        ir_version=max(source.proto.ir_version, 7),
        opset_imports=[helper.make_opsetid(d, opsets.get(d, 1)) for d in sorted({"", *(n.domain for n in nodes)})],
        functions=cut.facts.index.functions.used_by(nodes),
    )
    for tensor in tensors_in(model):
        source.weights.fill(tensor)
        if cut.mode.widened and tensor.data_type in HALVES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    return bytes(model.SerializeToString())


def _copy(cut: Cut, node: Node) -> list[NodeProto]:
    known = {t.name: cut.names.get(t, f"unused:{t.name}") for t in (*node.reads, *node.outputs) if t}
    known |= {t.name: f"shadowed:{t.name}" for t in node.outputs if t and (t in cut.fed or t in cut.fixed)}
    proto = NodeProto()
    proto.CopyFrom(node.proto)
    rename(proto, lambda name: known.get(name, name))
    proto.domain = "" if proto.domain == "ai.onnx" else proto.domain
    proto.name = f"{node.proto.name} ({proto.output[0]})"
    if node.op == "Guard" and not cut.mode.faithful:
        return [helper.make_node("Identity", proto.input[:1], proto.output)]
    if node.op in ("Cast", "CastLike") and (declared := cut.facts[node.output].dtype):
        source, steps = proto.input[0], []
        if declared != cut.dtype(node.output) and cut.mode.faithful and not cut.facts.is_data(node.output):
            # Rotary tables hold rounded values, so those computed at run time must be rounded too.
            steps = [helper.make_node("Cast", [source], [source := f"{proto.output[0]}:rounded"], to=declared)]
        return [*steps, helper.make_node("Cast", [source], proto.output, to=cut.dtype(node.output))]
    for attribute in proto.attribute:
        if node.op == GQA and attribute.name == "local_window_size" and (window := window_of(proto)):
            attribute.i = window - (INSTALLED < WINDOW_INCLUDES_SELF)
        elif attribute.type == onnx.AttributeProto.GRAPH and cut.mode.widened:
            for value in (*attribute.g.output, *attribute.g.value_info):
                value.ClearField("type")
    return _with_norms_in_front(node, proto) if node.op == GQA and node.input(14) and node.input(1) else [proto]


def _with_norms_in_front(node: Node, proto: NodeProto) -> list[NodeProto]:
    """The CPU kernel has no Q/K norm, so the operator's definition of it stands in."""
    steps, epsilon = [], node.get("qk_norm_epsilon", 1e-6)
    for slot, heads in enumerate((node.get("num_heads"), node.get("kv_num_heads"))):
        apart, flat, split, normed, joined = (f"{proto.output[0]}:{slot}:{i}" for i in range(5))
        steps += [
            helper.make_node("Constant", [], [apart], value_ints=[0, 0, heads, -1]),
            helper.make_node("Constant", [], [flat], value_ints=[0, 0, -1]),
            helper.make_node("Reshape", [proto.input[slot], apart], [split]),
            helper.make_node(
                "SimplifiedLayerNormalization", [split, proto.input[14 + slot]], [normed], epsilon=epsilon
            ),
            helper.make_node("Reshape", [normed, flat], [joined]),
        ]
        proto.input[slot], proto.input[14 + slot] = joined, ""
    while not proto.input[-1]:
        del proto.input[-1]
    attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    attributes.pop("qk_norm_epsilon", None)
    return [*steps, helper.make_node(proto.op_type, proto.input, proto.output, domain=proto.domain, **attributes)]
