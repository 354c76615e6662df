"""MatMulNBits' float32 scales, stored as float16. That saves a tenth of a 4-bit file, and changes no value.

The file has a Cast behind each, which onnxruntime folds when it loads the model. The weights then go through a Reshape,
which it folds too. Without that, a session that folds nothing would prepack the weights without their scales, and the
CPU's kernel would give zeros or NaN with no error. Everything between loading and saving sees plain constants.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array, graphs_in, raw_size

T = TypeVar("T")

_STORED_FORM = ("Cast", "Reshape", TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT64)
_SCALES, _WEIGHTS = "/float16", "/rows"  # the ends of the stored tensors' names
_MOST_FOLDED_BYTES = 2**29  # onnxruntime folds no constant of over 1 GiB


def fit_float16(scales: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(scales.astype(np.float16), scales)


def _graphs(model: Model) -> list[GraphProto]:
    return [model.proto.graph, *graphs_in(model.proto.graph.node)]


def _operands(model: Model) -> Iterator[tuple[str, str]]:
    """The weights and the scales of each MatMulNBits."""
    for graph in _graphs(model):
        for node in graph.node:
            if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits") and node.input[2:]:
                yield node.input[1], node.input[2]


def _constants(graph: GraphProto) -> dict[str, TensorProto]:
    inputs = {value.name for value in graph.input}
    return {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}


def with_half_scales(model: Model) -> Model:
    """The model as it is to be stored."""
    if not model.has_half_scales:
        return model
    model = replace(model.copy(), has_half_scales=False)
    graph = model.proto.graph
    constants = _constants(graph)
    taken = {name for each in _graphs(model) for node in each.node for name in (*node.input, *node.output)}
    taken |= constants.keys()
    readers: dict[str, dict[str, None]] = {}
    for weights, name in _operands(model):
        readers.setdefault(name, {})[weights] = None
    nodes: dict[str, NodeProto] = {}
    for name, all_weights in readers.items():
        scales = constants.get(name)
        if scales is None or scales.data_type != TensorProto.FLOAT:
            continue
        if not all(each in nodes or _can_be_folded(constants.get(each)) for each in all_weights):
            continue
        if not fit_float16(model.weights.array(scales)):
            continue
        model.weights.convert(scales, TensorProto.FLOAT16)
        scales.name = unique(name + _SCALES, taken)
        nodes[name] = helper.make_node("Cast", [scales.name], [name], scales.name, to=TensorProto.FLOAT)
        for each in (each for each in all_weights if each not in nodes):
            stored = constants[each]
            shape = numpy_helper.from_array(np.array(stored.dims, np.int64), unique(f"{each}/shape", taken))
            graph.initializer.append(shape)
            stored.name = unique(each + _WEIGHTS, taken)
            stored.dims[1] *= stored.dims.pop()
            nodes[each] = helper.make_node("Reshape", [stored.name, shape.name], [each], stored.name)
    for node in nodes.values():
        graph.node.insert(0, node)
    return model


def _can_be_folded(weights: TensorProto | None) -> bool:
    return weights is not None and len(weights.dims) == 3 and (raw_size(weights) or 0) <= _MOST_FOLDED_BYTES


def with_plain_scales(model: Model) -> Model:
    """The model that `with_half_scales` was given. It is edited in place."""
    folded = _folded_at_load(model)
    if not folded:
        return model
    graph = model.proto.graph
    constants = _constants(graph)
    for name, node in folded.items():
        tensor = constants[node.input[0]]
        if node.op_type == "Cast":
            model.weights.convert(tensor, TensorProto.FLOAT)
        else:
            tensor.dims[:] = model.weights.array(constants[node.input[1]]).tolist()
        tensor.name = name
    gone = {name for node in folded.values() for name in node.input}
    _remove(graph.node, lambda node: not folded.keys().isdisjoint(node.output))
    gone -= _reads(model).keys()
    _remove(graph.initializer, lambda tensor: tensor.name in gone)
    _remove(graph.value_info, lambda value: value.name in gone)
    return replace(model, has_half_scales=True)


def _folded_at_load(model: Model) -> dict[str, NodeProto]:
    """Each Cast of scales and each Reshape of weights that is as `with_half_scales` writes it, by its output."""
    graph = model.proto.graph
    producers = {
        name: node for node in graph.node if node.op_type in _STORED_FORM and not node.domain for name in node.output
    }
    pairs = [
        (producers[weights], producers[scales])
        for weights, scales in _operands(model)
        if {weights, scales} <= producers.keys()
    ]
    constants = _constants(graph)
    reads = _reads(model) if pairs else {}
    folded: dict[str, NodeProto] = {}
    for reshape, cast in pairs:
        types = [name in constants and constants[name].data_type for name in (*cast.input, *reshape.input)]
        if (cast.op_type, reshape.op_type, *types) != _STORED_FORM:
            continue
        dims = model.weights.array(constants[reshape.input[1]])
        is_whole = dims.ndim == 1 and (dims > 0).all() and dims.prod() == raw_size(constants[reshape.input[0]])
        is_float = [attribute.i for attribute in cast.attribute if attribute.name == "to"] == [TensorProto.FLOAT]
        if is_whole and is_float and reads[cast.input[0]] == reads[reshape.input[0]] == 1:
            folded |= {reshape.output[0]: reshape, cast.output[0]: cast}
    return folded


def _reads(model: Model) -> Counter[str]:
    graphs = _graphs(model)
    reads = Counter(name for graph in graphs for node in graph.node for name in node.input)
    return reads + Counter(value.name for graph in graphs for value in graph.output)


def _remove(field: MutableSequence[T], goes: Callable[[T], bool]) -> None:
    for place in reversed([place for place, each in enumerate(field) if goes(each)]):
        del field[place]
