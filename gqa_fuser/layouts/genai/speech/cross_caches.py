"""Move the nodes that make the keys and values of cross attention from the prompt's decoder to the encoder."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.functions import rename, unique
from gqa_fuser.graph.index import Index, Node, Tensor, in_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import is_stub, tensors_in
from gqa_fuser.layouts.genai.speech.audio import STATES
from gqa_fuser.layouts.genai.speech.export import EXPORT_AGAIN
from gqa_fuser.verification.generator import cross_caches, encoder_inputs

_CACHE_RANK = 4


def given_caches(first: Facts) -> list[Tensor]:
    """The outputs whose values come from the encoder's states alone: each layer's keys, and then its values."""
    of_states = _computed_from(encoder_inputs(first)) - _of_tokens(first)
    outputs = [each for each in first.index.main.outputs if each in of_states and len(first[each].dims) == _CACHE_RANK]
    return _in_order_of_use(outputs, first)


def taken_caches(later: Facts) -> list[Tensor]:
    """The inputs that those are for, in the same order."""
    return _in_order_of_use(cross_caches(later), later)


def _computed_from(sources: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that depend on the values of these. To read their shapes does not count."""

    def following(tensor: Tensor) -> list[Tensor]:
        return [output for node in tensor.consumers if tensor in node.value_reads for output in node.outputs if output]

    return set(reachable(sources, following))


def _of_tokens(facts: Facts) -> set[Tensor]:
    return _computed_from(filter(None, [facts.signature.tokens]))


def _in_order_of_use(caches: Sequence[Tensor], facts: Facts) -> list[Tensor]:
    """Sort by where each first meets the tokens. Layers follow each other, and scores come before their values."""
    of_tokens = _of_tokens(facts)

    def uses(tensor: Tensor) -> list[tuple[tuple[int, ...], int]]:
        readers = [node for node in tensor.consumers if tensor in node.value_reads]
        found = [(node.order, node.reads.index(tensor)) for node in readers if node.output in of_tokens]
        apart = [output for node in readers if node.output not in of_tokens for output in node.outputs if output]
        return found + [use for output in apart for use in uses(output)]

    def first_use(cache: Tensor) -> tuple[tuple[int, ...], int]:
        tensor = cache
        while not (found := uses(tensor)) and tensor.producer:  # an output may be a copy of what attention reads
            tensor = tensor.producer.required(0)
        if not found:
            raise UsageError(f"No attention reads '{cache.name}', which looks like a cross cache. {EXPORT_AGAIN}")
        return min(found)

    return sorted(caches, key=first_use)


def with_cross_caches(encoder: Facts, first: Facts, caches: Sequence[Tensor], names: Sequence[str]) -> Model:
    """The encoder, which also gives these outputs of the prompt's decoder, under these names."""
    model = encoder.index.model.copy()
    source = first.index.model
    if source.opset != model.opset:
        raise UsageError(f"The encoder has opset {model.opset}, and the decoder {source.opset}. {EXPORT_AGAIN}")
    nodes, weights = _Cut(first).behind(caches)

    taken = {*Index(model).names, *names}
    own = {encoder_inputs(first)[0].name: encoder.signature.logits.name}
    own |= {cache.name: name for cache, name in zip(caches, names, strict=True)}

    def new_name(name: str) -> str:
        if name not in own:
            own[name] = unique(name, taken)
        return own[name]

    added = helper.make_model(helper.make_graph(nodes, "", [], [], weights))
    for tensor in filter(is_stub, tensors_in(added)):
        model.weights.attach(tensor, source.weights.blob(tensor))
    graph = model.proto.graph
    labels = {node.name for node in graph.node}
    for node in added.graph.node:
        rename(node, new_name)
        node.name = node.name and unique(node.name, labels)
    for tensor in added.graph.initializer:
        tensor.name = new_name(tensor.name)
    graph.node.extend(added.graph.node)
    graph.initializer.extend(added.graph.initializer)

    batch = next((dim.dim_param or dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim), None)
    for cache, name in zip(caches, names, strict=True):
        _, heads, _, size = (dim if isinstance(dim, int) else None for dim in first[cache].dims)
        graph.output.append(
            helper.make_tensor_value_info(name, first[cache].dtype, [batch or None, heads, STATES, size])
        )
    domains = {opset.domain for opset in model.proto.opset_import} | {"", "ai.onnx"}
    used = {node.domain for node in nodes}
    model.proto.opset_import.extend(each for each in source.proto.opset_import if each.domain in used - domains)
    return model


class _Cut:
    """The part of the prompt's decoder that reads nothing but the encoder's states."""

    def __init__(self, first: Facts) -> None:
        self._facts = first
        self._states = encoder_inputs(first)[0]

    def behind(self, outputs: Sequence[Tensor]) -> tuple[list[NodeProto], list[TensorProto]]:
        tensors = list(reachable(outputs, lambda tensor: self._reads(tensor.producer) if tensor.producer else []))
        for tensor in tensors:
            is_other_input = tensor.is_input and tensor.weight is None and tensor is not self._states
            if is_other_input or (tensor.producer and tensor.producer.bodies):
                raise UsageError(
                    f"The keys and values of cross attention depend on '{tensor.name}', so the encoder cannot give "
                    f"them, as onnxruntime-genai needs. {EXPORT_AGAIN}"
                )
        weights = [tensor.weight for tensor in tensors if tensor.weight is not None and not tensor.producer]
        nodes = []
        for node in in_order({tensor.producer for tensor in tensors if tensor.producer}):
            nodes.append(copy.deepcopy(node.proto))
            if shape := self._fixed_shape(node):
                nodes[-1].input[1] = unique(f"{node.output.name}/shape", self._facts.index.names)
                weights.append(numpy_helper.from_array(np.array(shape, np.int64), nodes[-1].input[1]))
        return nodes, weights

    def _reads(self, node: Node) -> list[Tensor]:
        return node.reads[:1] if self._fixed_shape(node) else node.reads

    def _fixed_shape(self, node: Node) -> list[int] | None:
        """The shape that a Reshape gives, with -1 for the one size that varies. An export reads that off the tokens."""
        if node.op != "Reshape" or not self._facts.is_data(node.output):
            return None
        length = self._facts[self._states].dims[1]
        sizes = [STATES if size == length else size for size in self._facts[node.output].dims]
        shape = [size if isinstance(size, int) else -1 for size in sizes]
        return shape if shape.count(-1) == 1 else None
