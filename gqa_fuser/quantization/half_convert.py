"""Write a model in the types that a plan gives its nodes. Casts go where the types meet."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.quantization.half_constants import Constants
from gqa_fuser.quantization.half_plan import HalfPlan

_FLOAT = TensorProto.FLOAT


class HalfConverter:
    """Weights are converted as they are written. Function calls are inlined, since each call may get other types."""

    def __init__(
        self,
        facts: Facts,
        plan: HalfPlan,
        constants: Constants,
        dtype: int,
        accuracy_level: Callable[[Node, bool], int],
    ) -> None:
        self._facts = facts
        self._plan = plan
        self._constants = constants
        self._dtype = dtype
        self._accuracy_level = accuracy_level
        self._taken = set(facts.index.names)
        self._halves: set[Tensor] = (
            set()
        )  # those that are half under the name that their node or initializer gives them
        self._names: dict[Tensor, str] = {}  # that name, for outputs that are cast on their way out
        self._factors: dict[Tensor, float] = {}  # what they have been multiplied by under it
        self._casts: dict[tuple[Scope, Tensor, bool], str] = {}

    def convert(self, interface: Collection[Tensor]) -> Model:
        index = self._facts.index
        model = index.model.copy()
        proto = model.proto
        self._halves |= {tensor for tensor in interface if tensor.is_input}
        self._convert_graph(index.main, proto.graph)
        imported = {opset.domain for opset in proto.opset_import}
        inlined = {opset.domain: opset for function in proto.functions for opset in function.opset_import}
        proto.opset_import.extend(opset for domain, opset in inlined.items() if domain not in imported)
        del proto.functions[:]
        proto.functions.extend(index.functions.used_by(proto.graph.node))
        return model

    def _convert_graph(self, scope: Scope, graph: GraphProto) -> None:
        """Edit `graph`, which is a copy of the scope's."""
        nodes: list[NodeProto] = []
        for initializer in graph.initializer:
            tensor = scope.tensors[initializer.name]
            self._convert_constant(tensor, initializer)
            if tensor in self._halves and not self._plan.is_read_as_half(tensor):
                self._as(tensor, False, scope, nodes)  # once, for all the branches that read it
        for node in scope.originals():
            nodes.append(self._converted(node, nodes))
        for place, (tensor, value) in enumerate(zip(scope.outputs, graph.output, strict=True)):
            if self._plan.is_float(tensor):
                is_half = self._plan.is_half_output(scope, place)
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
        """A matrix that a float32 node reads is stored in half precision too. onnxruntime widens it once, at load."""
        plan = self._plan
        if tensor.is_input or not plan.is_float(tensor):
            return
        factor: float | None = 1.0
        if not plan.is_read_as_half(tensor):
            factor = self._constants.storage_factor(tensor) if plan.may_be_rounded(tensor) else None
        if factor is not None:
            narrowed = functools.partial(self._constants.narrowed, factor=factor)
            self._facts.index.model.weights.convert(stored, self._dtype, narrowed)
            self._halves.add(tensor)
            self._factors[tensor] = factor

    def _converted(self, node: Node, before: list[NodeProto]) -> NodeProto:
        """The node in its new precision. The casts that it needs are appended to `before`."""
        plan = self._plan
        proto = copy.deepcopy(node.proto)
        is_half = node in plan.nodes
        for place, tensor in enumerate(node.inputs):
            if tensor and plan.is_float(tensor):
                proto.input[place] = self._as(tensor, plan.wanted_by(node, tensor), node.scope, before)
        if node in plan.attention.factors:
            self._rescale(node, proto, before)
        self._convert_attributes(node, proto, is_half)
        for place, tensor in enumerate(node.outputs):
            if tensor and plan.is_float(tensor):
                gives_half = is_half or tensor in self._halves or tensor in plan.half_results
                proto.output[place] = self._name_of_result(tensor, gives_half)
        return proto

    def _rescale(self, node: Node, proto: NodeProto, before: list[NodeProto]) -> None:
        """Multiply the float32 Q, K and V of an attention node. Its readers take the factor out of its result again."""
        factors = self._plan.attention.factors[node]
        for place, factor in enumerate(factors.of_inputs(node, self._facts)):
            name = proto.input[place]
            name = name if (factor == 1).all() else self._with("Mul", name, factor, "rescaled", before)
            proto.input[place] = self._cast(name, True, before)
        self._factors[node.output] = factors.value

    def _convert_attributes(self, node: Node, proto: NodeProto, is_half: bool) -> None:
        for attribute in proto.attribute:
            if attribute.name in node.bodies:
                self._convert_graph(node.bodies[attribute.name], attribute.g)
            elif node.op == "Constant" and attribute.name == "value":
                self._convert_constant(node.output, attribute.t)
            elif is_half and node.op == "Cast" and attribute.name == "to" and attribute.i == _FLOAT:
                attribute.i = self._dtype
            elif is_half and attribute.name == "accuracy_level":
                attribute.i = min(attribute.i, self._accuracy_level(node, is_half))

    def _name_of_result(self, tensor: Tensor, is_half: bool) -> str:
        if is_half:
            self._halves.add(tensor)
        scope = tensor.scope
        if tensor.is_output and scope.owner is None:
            is_alike = is_half == self._plan.is_half_output(scope, scope.outputs.index(tensor))
            if not is_alike or self._factors.get(tensor, 1) != 1:
                self._names[tensor] = unique(f"{tensor.name}/uncast", self._taken)
        return self._names.get(tensor, tensor.name)

    def _as(self, tensor: Tensor, half: bool | None, scope: Scope, nodes: list[NodeProto], result: str = "") -> str:
        """The name of this float32 tensor in half or in full precision, with a cast if needed. None takes either."""
        name = self._names.get(tensor, tensor.name)
        factor = self._factors.get(tensor, 1)
        if factor == 1 and (half is None or half == (tensor in self._halves)):
            return name
        half = bool(half)
        known = self._casts.get((scope, tensor, half))
        if known is None and not tensor.is_output:  # a branch has to make its own outputs
            known = self._casts.get((tensor.scope, tensor, half))
        if known and not result:
            return known
        if factor != 1:
            name = self._with("Mul", self._cast(name, False, nodes), np.array(1 / factor), "restored", nodes)
        if half and self._plan.is_huge(tensor):  # with minus infinity, the rows of left padding would be NaN
            name = self._with("Max", name, np.array(-self._constants.largest), "finite", nodes)
        if half or factor == 1 or result:
            name = self._cast(name, half, nodes, result)
        self._casts[scope, tensor, half] = name
        return name

    def _cast(self, name: str, half: bool, nodes: list[NodeProto], result: str = "") -> str:
        result = result or unique(f"{name}/{'half' if half else 'float'}", self._taken)
        nodes.append(helper.make_node("Cast", [name], [result], to=self._dtype if half else _FLOAT))
        return result

    def _with(self, op: str, name: str, constant: Array, stem: str, nodes: list[NodeProto]) -> str:
        """Apply an operator to a float32 tensor and a constant."""
        operand, result = (unique(f"{name}/{part}", self._taken) for part in (f"{stem}/constant", stem))
        value = numpy_helper.from_array(constant.astype(np.float32))
        nodes += [
            helper.make_node("Constant", [], [operand], value=value),
            helper.make_node(op, [name, operand], [result]),
        ]
        return result
