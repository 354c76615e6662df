"""Drop Constant nodes that repeat another under the same name. That is not valid ONNX, but onnxruntime runs it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import onnx

from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Weights, graphs_in, raw_size


def drop_repeated_constants(model: Model) -> None:
    """Keep the first of equal constants. Unequal ones of one name all stay, since it is not known which is meant."""
    for holder in (model.proto.graph, *model.proto.functions):
        _drop_repeats(holder, model.weights)
        for graph in graphs_in(holder.node):
            _drop_repeats(graph, model.weights)


def _drop_repeats(holder: onnx.GraphProto | onnx.FunctionProto, weights: Weights) -> None:
    constants = {position: node for position, node in enumerate(holder.node) if _is_constant(node)}
    writers = Counter(node.output[0] for node in constants.values())
    firsts: dict[Hashable, int] = {}
    repeats = []
    for position, node in constants.items():
        if writers[node.output[0]] == 1:
            continue
        key = (node.output[0], _value(node.attribute[0], weights))
        if firsts.setdefault(key, position) != position:
            repeats.append(position)
    for position in reversed(repeats):
        del holder.node[position]


def _is_constant(node: onnx.NodeProto) -> bool:
    is_standard = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    return is_standard and len(node.output) == len(node.attribute) == 1


def _value(attribute: onnx.AttributeProto, weights: Weights) -> Hashable:
    """A key that is equal for equal values, whatever the tensor is called and whichever field holds its data."""
    tensor = attribute.t
    if not attribute.HasField("t") or raw_size(tensor) is None:
        return bytes(attribute.SerializeToString())
    return tensor.data_type, tuple(tensor.dims), weights.array(tensor).tobytes()
