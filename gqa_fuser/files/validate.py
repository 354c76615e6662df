"""Reject a model that is past a limit or malformed, so that analysis may rely on every operator's schema.

The judge is onnxruntime, because `onnx.checker` rejects models that it runs: unsorted nodes, and its own operators.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence

import onnx
from onnx import helper

from gqa_fuser.errors import InputError, VerificationError
from gqa_fuser.graph.functions import Functions
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.limits import check_depth, check_nodes
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import STUB_KEY, graphs_in, is_plain, is_stub, tensors_in
from gqa_fuser.runtime import session
from gqa_fuser.runtime.releases import show

# A custom operator, or one of a later release. It is kept as it is, and what follows from it is unknown.
_UNKNOWN_OPERATOR = re.compile("is not a registered function/op|No Op registered for")
_MANY_NODES = 1000  # fewer resolve at once


def validate(model: Model) -> None:
    for name in _names(model.proto):
        if isinstance(name, bytes):  # as protobuf gives a string that it cannot decode
            raise InputError(f"The name {name!r} is not UTF-8, so the model is corrupt. Export or download it again.")
    session.require_loadable(model.proto.ir_version, model.opset)
    if _resolves_without_repeats(model):
        return
    try:
        session.resolve(_skeleton(model).SerializeToString())
    except session.CannotLoad as error:
        Index(model)  # has plainer words for a cycle or a dangling input
        if not _UNKNOWN_OPERATOR.search(str(error.__cause__)):
            raise InputError(
                f"onnxruntime {show(session.INSTALLED)} cannot load the model: {error.found.rstrip('. ')}. "
                "Export it again, or upgrade onnxruntime if a later one loads it."
            ) from error


def _resolves_without_repeats(model: Model) -> bool:
    """A quicker proof that the model resolves. About half of an export's nodes repeat an earlier one, and so resolve
    if that one does. False proves nothing, and gives no error, since that has to name the model's own nodes.
    """
    if len(model.proto.graph.node) < _MANY_NODES or model.node_count > len(model.proto.graph.node):
        return False
    serialized = _without_repeats(_skeleton(model))
    if serialized is None:
        return False
    try:
        session.resolve(serialized)
    except session.CannotLoad:
        return False
    return True


def _without_repeats(proto: onnx.ModelProto) -> bytes | None:
    """Edit and serialize a model without subgraphs. None if a name is used twice, which dropping a node could hide."""
    graph = proto.graph
    outputs = {value.name for value in graph.output}
    tensors = [*{each.name for each in (*graph.input, *graph.initializer)}]
    tensors += [each.values.name for each in graph.sparse_initializer]
    firsts: dict[Hashable, list[str]] = {}
    renamed: dict[str, str] = {}
    kept = []
    for node in graph.node:
        old, results = node.input[:], node.output[:]
        inputs = [renamed.get(name, name) for name in old]
        attributes = [attribute.SerializeToString() for attribute in node.attribute[:]]
        first = firsts.setdefault(
            (node.domain, node.op_type, node.overload, *map(bool, results), *inputs, *attributes), results
        )
        tensors += results
        if first is not results and outputs.isdisjoint(results):
            renamed.update(zip(results, first, strict=True))
            continue
        if inputs != old:
            node.input[:] = inputs
        kept.append(node)
    if _has_repeats(tensors) or _has_repeats([node.name for node in graph.node]):
        return None
    del graph.node[:]
    graph.node.extend(kept)
    return bytes(proto.SerializeToString())


def _has_repeats(names: list[str]) -> bool:
    given = list(filter(None, names))
    return len(set(given)) < len(given)


def check_limits(proto: onnx.ModelProto) -> None:
    """Raise if the model has too many nodes or levels. Call this before anything copies it or recurses into it."""
    check_nodes(len(proto.graph.node))
    count, *_ = [_check_nesting(holder.node, 0) for holder in (proto.graph, *proto.functions)]
    check_nodes(Functions(proto).count(proto.graph.node) if proto.functions else count)


def _check_nesting(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
    """Raise if subgraphs are nested too deeply. Otherwise return the number of nodes, with those of the subgraphs."""
    check_depth(depth)
    count = len(nodes)
    for node in nodes:
        for attribute in node.attribute[:]:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs[:]:
                count += _check_nesting(graph.node, depth + 1)
    return count


def _names(proto: onnx.ModelProto) -> Iterator[str | bytes]:
    for holder in (proto, *proto.functions):
        yield from (opset.domain for opset in holder.opset_import)
    yield from _graph_names(proto.graph)
    for function in proto.functions:
        yield from _node_names(function.node)
    for holder in (proto.graph, *proto.functions):
        for graph in graphs_in(holder.node):
            yield from _graph_names(graph)


def _graph_names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    yield from (tensor.name for tensor in graph.initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        yield value.name
        yield from (dim.dim_param for dim in value.type.tensor_type.shape.dim)
    yield from _node_names(graph.node)


def _node_names(nodes: Sequence[onnx.NodeProto]) -> Iterator[str | bytes]:
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input[:], *node.output[:])
        for attribute in node.attribute[:]:
            yield attribute.name


def require_valid_rewrite(rewritten: Model) -> None:
    try:
        validate(rewritten)
    except InputError as error:
        raise VerificationError(
            f"The rewritten model does not load ({error.__cause__ or error}). This is a fault in gqa-fuser."
        ) from error


def _skeleton(model: Model) -> onnx.ModelProto:
    """A copy that onnxruntime can resolve without reading a weight, since the weights have become inputs.

    It has no declared sizes, because false ones are no reason to reject a model: `dims` repairs them.
    """
    proto = model.copy().proto
    weights = _WeightInputs()
    for graph in (proto.graph, *graphs_in(proto.graph.node)):
        _clear_sizes(graph)
        weights.replace_constants(graph)
        weights.replace_initializers(graph, is_main=graph is proto.graph)
    proto.graph.input.extend(weights.inputs)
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


class _WeightInputs:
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
