"""A cut: the part of a graph that computes some tensors, and a model of it that the installed CPU provider can run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import lengths_in
from gqa_fuser.analysis.tensor_info import HALVES, INTEGERS, TensorInfo
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.ops import CASTS, GQA
from gqa_fuser.graph.weights import Array, numpy_type, tensors_in
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.on_cpu import on_cpu


@dataclass(frozen=True)
class Mode:
    faithful: bool  # run the model's own nodes, rather than decompositions and symbolic shape arithmetic
    widened: bool  # compute half precision in float32
    measures_lengths: bool = False  # if faithful, take no cache's length from the facts, so that feeds may defy them


PROBE = Mode(faithful=False, widened=True)


@dataclass
class Cut:
    """The nodes that compute `outputs`.

    The `fixed` tensors become constants of the cut model, and the `fed` ones its inputs.
    """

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

    @cached_property
    def inputs(self) -> list[tuple[Tensor, str, np.dtype[Any] | None]]:
        """Each fed tensor, with its name in the cut model and its type there, if that is known."""
        types = map(self.dtype, self.fed)
        return [
            (t, self.names[t], numpy_type(dtype) if dtype else None) for t, dtype in zip(self.fed, types, strict=True)
        ]

    def info(self, tensor: Tensor) -> TensorInfo:
        return self.facts.seen_from(self.scope, tensor)

    def dtype(self, tensor: Tensor) -> int:
        dtype = self.facts[tensor].dtype
        return TensorProto.FLOAT if self.mode.widened and dtype in HALVES else dtype

    def inputs_of(self, node: Node) -> Sequence[Tensor | None]:
        """The inputs that a node needs in the cut.

        The second input of CastLike only gives a type, so it is left out.
        """
        return node.inputs[:1] if node.op == "CastLike" else node.inputs


def cut_out(facts: Facts, scope: Scope, outputs: Sequence[Tensor], free: Collection[Tensor], mode: Mode) -> Cut:
    """The nodes between the `free` tensors (or the model's inputs) and `outputs`."""
    cut = Cut(facts, scope, mode, outputs)
    nodes: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        tensor = pending.pop()
        if tensor in cut.names:
            continue
        cut.names[tensor] = f"cut:{len(cut.names)}"
        node = None if tensor in free else _computing_node(cut, tensor)
        if node is None:
            is_fixed = tensor not in free and cut.info(tensor).is_static
            (cut.fixed if is_fixed else cut.fed).append(tensor)
        elif node not in nodes:
            nodes[node] = None
            pending += filter(None, (*cut.inputs_of(node), *node.implicit_inputs))
    cut.nodes = in_order(nodes)
    cut.key = (
        mode,
        tuple(_node_key(cut, node) for node in nodes),
        tuple((cut.names[tensor], cut.info(tensor)) for tensor in cut.fixed),
        tuple((cut.names[tensor], facts[tensor].dtype) for tensor in cut.fed),
        tuple(cut.names[tensor] for tensor in outputs),
    )
    return cut


def _computing_node(cut: Cut, tensor: Tensor) -> Node | None:
    """The node that computes a tensor in the cut, or None if the cut starts at that tensor."""
    node = tensor.producer
    if node is None or tensor.constant is not None or _is_folded(cut, tensor, node):
        return None
    return node.original if cut.mode.faithful and not tensor.is_virtual else node


def _is_folded(cut: Cut, tensor: Tensor, node: Node) -> bool:
    """True if the tensor's values are taken from the facts, rather than computed by its node."""
    info = cut.info(tensor)
    if not info.is_known:
        return False
    if tensor.is_virtual:
        return True
    if cut.mode.faithful:  # only the shape of an activation, which would otherwise pull in the layers before
        if node.op not in ("Shape", "Size") or node.required(0).producer is None:
            return False
        return not (cut.mode.measures_lengths and any(map(lengths_in, info.items)))
    return info.is_static or info.dtype in INTEGERS


def _node_key(cut: Cut, node: Node) -> Hashable:
    name_of: Callable[[Any], str | None] = cut.names.get
    inputs = tuple(map(name_of, cut.inputs_of(node)))
    outputs = tuple(map(name_of, node.outputs))
    window = cut.facts.fused.keys_seen(node) if node.op == GQA else None
    return node.op, node.proto.overload, node.attribute_key(), inputs, outputs, window, cut.facts[node.output].dtype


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
    """The shape to declare for a fed tensor: open axes for a cache, and otherwise none.

    Given a cache of no known rank, onnxruntime infers that its present has only the new tokens.
    """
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
