"""The pass for half precision: weights are converted as they are written, and casts go where the types meet."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA, MATRIX_PRODUCTS
from gqa_fuser.graph.standard_ops import opened
from gqa_fuser.graph.weights import Array, is_stub
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.quantization.narrowing import Narrowing
from gqa_fuser.verification.model_session import presents_of

_FLOAT = TensorProto.FLOAT
_MASK_VALUE = -1e9  # and below. Beside positive numbers, a value above this is no mask's
_NAMES: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}


class HalfPass(LossyRewrite):
    name = "precision"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.half_type is not None

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        if self.decoder.model.proto.functions:
            self.decoder = self.decoder.reread_as(opened(self.decoder.model), {})
        facts = self.decoder.facts
        self._dtype = settings.half_type or _FLOAT
        self._layers = [node for node in facts.index.nodes() if node.op == GQA]
        self._types = {facts[node.output].dtype for node in self._layers} or _types_of_products(facts)
        if _FLOAT in self._types:
            _require_convertible(facts)
        elif self._types != {self._dtype} and not settings.weight_bits:
            raise UsageError(
                f"--precision {settings.options.precision} converts from float32. Export the model in that."
            )

    def rewrite(self) -> Model:
        if _FLOAT not in self._types:
            return self.decoder.model
        facts = self.decoder.facts
        model = facts.index.model.copy()
        interface = {tensor for tensor in self._interface() if facts[tensor].dtype == _FLOAT}
        _Converter(facts, self.accuracy_level, self._dtype, interface).convert(facts.index.main, model.proto.graph)
        return model

    def _interface(self) -> set[Tensor]:
        """The model's own states and its logits. What another graph gives or takes keeps its type."""
        signature = self.decoder.facts.signature
        states = [state for state in signature.states if state.kind is not StateKind.CROSS]
        ends = {tensor for state in states for tensor in (state.input, state.output) if tensor}
        return {signature.logits, *ends, *presents_of(self._layers)}

    def summary(self) -> tuple[str, ...]:
        if _FLOAT not in self._types:
            return ("The model is in half precision already",)
        return (f"Weights, cache and logits are {_NAMES[self._dtype]}. Angles and the sums of norms stay in float32",)


def _types_of_products(facts: Facts) -> set[int]:
    """In a graph with no fused layer, the matrix products show which type it computes in."""
    products = [node for node in facts.index.nodes() if node.op in MATRIX_PRODUCTS]
    return {facts[node.output].dtype for node in products if facts.is_data(node.output)}


def _require_convertible(facts: Facts) -> None:
    if facts.quantizes_activations:
        raise UsageError("A model that quantizes its activations needs float32 for them. Convert its original.")
    for node in facts.index.nodes():
        if node.bodies and node.op != "If":
            raise UsageError(f"Half precision cannot be given to a model with the {node.op} node '{node.label}'.")


class _Converter:
    def __init__(
        self, facts: Facts, accuracy_level: Callable[[Node, bool], int], dtype: int, interface: set[Tensor]
    ) -> None:
        self._facts = facts
        self._accuracy_level = accuracy_level
        self._dtype = dtype
        self._narrowing = Narrowing(facts, dtype, interface)
        self._halves = {tensor for tensor in interface if tensor.is_input}
        self._names: dict[Tensor, str] = {}  # of outputs that are cast on their way out
        self._casts: dict[tuple[Scope, Tensor], str] = {}

    def convert(self, scope: Scope, graph: GraphProto) -> None:
        """Edit `graph`, which is a copy of the scope's."""
        for initializer in graph.initializer:
            self._convert_constant(scope.tensors[initializer.name], initializer)
        nodes: list[NodeProto] = []
        for node in scope.nodes:
            nodes.append(self._converted(node, nodes))
        for tensor, value in zip(scope.outputs, graph.output, strict=True):
            if self._narrowing.is_float(tensor):
                is_half = self._narrowing.is_half_output(tensor, scope.owner)
                value.name = self._as(tensor, is_half, scope, nodes, tensor.name if tensor in self._names else "")
                value.type.tensor_type.elem_type = self._dtype if is_half else _FLOAT
        del graph.node[:]
        graph.node.extend(nodes)
        types = {value.name: value.type.tensor_type.elem_type for value in graph.output}
        for value in (*graph.input, *graph.value_info):
            if value.name in types:
                value.type.tensor_type.elem_type = types[value.name]
            elif scope.lookup(value.name) in self._halves:
                value.type.tensor_type.elem_type = self._dtype

    def _convert_constant(self, tensor: Tensor, stored: TensorProto) -> None:
        narrowing = self._narrowing
        if not tensor.is_input and narrowing.is_float(tensor) and narrowing.is_read_as_half(tensor):
            within = functools.partial(_within, tensor.name, narrowing.largest, is_weight=is_stub(stored))
            self._facts.index.model.weights.convert(stored, self._dtype, within)
            self._halves.add(tensor)

    def _converted(self, node: Node, before: list[NodeProto]) -> NodeProto:
        """Adds the casts that it needs to `before`."""
        narrowing = self._narrowing
        proto = copy.deepcopy(node.proto)
        is_half = node in narrowing.nodes
        for place, tensor in enumerate(node.inputs):
            if tensor and narrowing.is_float(tensor):
                proto.input[place] = self._as(tensor, narrowing.wanted_by(node, tensor), node.scope, before)
        for attribute in proto.attribute:
            if attribute.name in node.bodies:
                self.convert(node.bodies[attribute.name], attribute.g)
            elif node.op == "Constant" and attribute.name == "value":
                self._convert_constant(node.output, attribute.t)
            elif is_half and node.op == "Cast" and attribute.name == "to" and attribute.i == _FLOAT:
                attribute.i = self._dtype
            elif is_half and attribute.name == "accuracy_level":
                attribute.i = min(attribute.i, self._accuracy_level(node, is_half))
        for place, tensor in enumerate(node.outputs):
            if tensor and narrowing.is_float(tensor):
                proto.output[place] = self._name_of_result(tensor, is_half or tensor in self._halves)
        return proto

    def _name_of_result(self, tensor: Tensor, is_half: bool) -> str:
        if is_half:
            self._halves.add(tensor)
        is_the_models = tensor.is_output and tensor.scope.owner is None
        if is_the_models and is_half != self._narrowing.is_half_output(tensor, None):
            self._names[tensor] = unique(f"{tensor.name}/uncast", self._facts.index.names)
        return self._names.get(tensor, tensor.name)

    def _as(self, tensor: Tensor, half: bool | None, scope: Scope, nodes: list[NodeProto], result: str = "") -> str:
        """The name of a float32 tensor of the original in that type."""
        name = self._names.get(tensor, tensor.name)
        if half is None or half == (tensor in self._halves):
            return name
        if (scope, tensor) in self._casts and not result:
            return self._casts[scope, tensor]
        taken = self._facts.index.names
        if half and self._narrowing.is_huge(tensor):  # with minus infinity, the rows of left padding would be NaN
            lowest, clipped = (unique(f"{tensor.name}/{part}", taken) for part in ("lowest", "finite"))
            value = numpy_helper.from_array(np.array(-self._narrowing.largest, np.float32))
            nodes += [
                helper.make_node("Constant", [], [lowest], value=value),
                helper.make_node("Max", [name, lowest], [clipped]),
            ]
            name = clipped
        cast = self._casts[scope, tensor] = result or unique(f"{tensor.name}/{'half' if half else 'float'}", taken)
        nodes.append(helper.make_node("Cast", [name], [cast], to=self._dtype if half else _FLOAT))
        return cast


def _within(name: str, largest: float, values: Array, is_weight: bool) -> Array:
    """A mask's lowest value becomes the lowest half. A weight has to fit."""
    lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
    if -largest <= lowest and highest <= largest:
        return values
    if is_weight and (highest > largest or (highest > 0 and lowest > _MASK_VALUE)):
        extreme = max(lowest, highest, key=abs)
        raise InputError(f"The weight '{name}' holds {extreme:.3g}, which float16 cannot. Use --precision bf16.")
    return np.asarray(values.clip(-largest, largest))
