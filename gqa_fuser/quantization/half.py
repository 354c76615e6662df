"""The pass for half precision. Weights are converted as they are written, and casts go where the types meet."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import CASTS, GQA, MATRIX_PRODUCTS, MOVES, MS
from gqa_fuser.graph.standard_ops import opened
from gqa_fuser.graph.weights import Array, is_stub, numpy_type
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.verification.model_session import presents_of

_FLOAT = TensorProto.FLOAT
_MASK_VALUE = -1e9  # In a weight that also has positive numbers, only values at or below this are taken for a mask's.
_NAMES: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}

_COPIES = MOVES | {"Where", "If"}  # for these, rounding the input equals rounding the output
_SUMS = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "CumSum"}
_KEEPS_HUGE = _COPIES | {"Add", "Sub", "Mul", "Max", "Min", "Clip", "Neg", "Sum", "Trilu", "ScatterND"}
_ANY_TYPE = {"Shape", "Size"}
# onnxruntime's own operators whose float inputs and outputs are all of one type, which may be a half.
_OWN = {
    *(GQA, MS + "RotaryEmbedding", MS + "MatMulNBits", MS + "GatherBlockQuantized", MS + "FusedMatMul"),
    *(MS + "Gelu", MS + "FastGelu", MS + "BiasGelu", MS + "QuickGelu", MS + "Attention", MS + "MultiHeadAttention"),
    *("SimplifiedLayerNormalization", "LayerNormalization", MS + "SkipLayerNormalization"),
    MS + "SkipSimplifiedLayerNormalization",
}
_NO_BFLOAT16 = {MS + "Attention", MS + "MultiHeadAttention", MS + "Gelu", MS + "BiasGelu", MS + "GatherBlockQuantized"}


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
        _HalfConverter(facts, self.accuracy_level, self._dtype, interface).convert(facts.index.main, model.proto.graph)
        return model

    def _interface(self) -> set[Tensor]:
        """The inputs and outputs that become half: its own states and logits, but not another graph's tensors."""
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


class _HalfConverter:
    def __init__(
        self, facts: Facts, accuracy_level: Callable[[Node, bool], int], dtype: int, interface: set[Tensor]
    ) -> None:
        self._facts = facts
        self._accuracy_level = accuracy_level
        self._dtype = dtype
        self._narrowing = HalfPlan(facts, dtype, interface)
        self._halves = {tensor for tensor in interface if tensor.is_input}
        self._names: dict[Tensor, str] = {}  # the inner names of outputs that are cast on their way out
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
        """The node in its new precision. The casts that it needs are appended to `before`."""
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
        """The name of this float32 tensor in half or in full precision, with a cast if needed. None takes either."""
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
    """Clip a constant to the half type's range, as a mask's lowest value needs.

    Raises for a weight that does not fit.
    """
    lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
    if -largest <= lowest and highest <= largest:
        return values
    if is_weight and (highest > largest or (highest > 0 and lowest > _MASK_VALUE)):
        extreme = max(lowest, highest, key=abs)
        raise InputError(f"The weight '{name}' holds {extreme:.3g}, which float16 cannot. Use --precision bf16.")
    return np.asarray(values.clip(-largest, largest))


class HalfPlan:
    """Decides which nodes of a float32 model compute in half precision.

    Nodes on activations do, apart from a norm's sums and whatever holds a mask's huge values. RoPE angles and masks
    stay in float32 up to the last nodes that only copy them.
    """

    def __init__(self, facts: Facts, dtype: int, interface: set[Tensor]) -> None:
        """`interface` has the inputs and outputs that become halves."""
        self._facts = facts
        self._dtype = dtype
        self._interface = interface
        self.largest = float(ml_dtypes.finfo(numpy_type(dtype)).max)
        self.nodes: set[Node] = set()
        self._huge: set[Tensor] = set()  # tensors that may hold a mask's lowest value
        self._sums: set[Tensor] = set()  # results of reductions, and what is computed from them alone
        nodes = facts.index.nodes()
        for node in nodes:
            self._follow(node)
        for node in sorted(nodes, key=_after_its_readers):
            if node.op in _COPIES and not self._is_on_the_tokens(node) and self._can_be_half(node):
                self._narrow_if_wanted(node)

    def is_float(self, tensor: Tensor | None) -> bool:
        return tensor is not None and self._facts[tensor].dtype == TensorProto.FLOAT

    def is_huge(self, tensor: Tensor) -> bool:
        if self._facts.signature.roles.get(tensor) is Role.SCORE_MASK or tensor in self._huge:
            return True
        constant = tensor.weight
        if constant is None or is_stub(constant) or not self.is_float(tensor):
            return False
        return bool((np.abs(self._facts.index.model.weights.array(constant)) > self.largest).any())

    def wanted_by(self, node: Node, tensor: Tensor) -> bool | None:
        """Whether the node reads it as a half. None if it takes either type."""
        if node.op in _ANY_TYPE or node.op == "Cast":
            return None
        if node.op == GQA and tensor in (Gqa.read(node).k_scale, Gqa.read(node).v_scale):
            return False
        return node in self.nodes

    def is_half_output(self, tensor: Tensor, owner: Node | None) -> bool:
        """True if an output becomes half. It is one of the model, or of a branch of the If node `owner`."""
        return owner in self.nodes if owner else tensor in self._interface

    def is_read_as_half(self, tensor: Tensor) -> bool:
        """True if some reader wants the tensor in half precision, and none needs it in float32."""
        readers = [node for node in tensor.consumers if tensor in node.inputs]
        wishes = [node in self.nodes if node.op == "Cast" else self.wanted_by(node, tensor) for node in readers]
        if tensor.is_output:
            wishes.append(self.is_half_output(tensor, tensor.scope.owner))
        return False not in wishes and True in wishes

    def _is_on_the_tokens(self, node: Node) -> bool:
        return any(self._facts.is_data(tensor) for tensor in node.outputs if tensor)

    def _follow(self, node: Node) -> None:
        results = {tensor for tensor in node.outputs if tensor}
        data = self._facts.data_inputs(node)
        is_huge = any(map(self.is_huge, node.value_reads)) or self._fills_with_huge(node)
        if is_huge and (node.op in _KEEPS_HUGE or not data):
            self._huge |= results
        if node.op in _SUMS or (data and self._sums.issuperset(data)):
            self._sums |= results
        is_summed = node.op in ("Pow", "Mul") and any(reader.op in _SUMS for reader in node.output.consumers)
        is_square = is_summed and len(set(data)) == 1
        needs_range = is_huge or is_square or node.op in _SUMS or not self._sums.isdisjoint(data)
        if data and (node.op in (GQA, "If") or not needs_range) and self._can_be_half(node):
            self.nodes.add(node)

    def _fills_with_huge(self, node: Node) -> bool:
        return node.op == "ConstantOfShape" and abs(self._facts.filling(node)) > self.largest

    def _narrow_if_wanted(self, node: Node) -> None:
        results = [tensor for tensor in node.outputs if tensor and self.is_float(tensor)]
        if results and all(map(self.is_read_as_half, results)):
            self.nodes.add(node)

    def _can_be_half(self, node: Node) -> bool:
        """Whether its schema lets all its float32 inputs and outputs be halves together."""
        if any(not self._facts[tensor].dtype for tensor in (*node.inputs, *node.outputs) if tensor):
            return False
        if node.op in _OWN:
            has_statistics = node.op.endswith("Normalization") and any(node.outputs[1:3])
            return not has_statistics and not (self._dtype == TensorProto.BFLOAT16 and node.op in _NO_BFLOAT16)
        opset = self._facts.index.model.opset
        if "." in node.op or not onnx.defs.has(node.op, opset):
            return False
        schema = onnx.defs.get_schema(node.op, opset)
        inputs = {_formal(schema.inputs, place) for place, tensor in enumerate(node.inputs) if self.is_float(tensor)}
        outputs = {_formal(schema.outputs, place) for place, tensor in enumerate(node.outputs) if self.is_float(tensor)}
        half = f"tensor({TensorProto.DataType.Name(self._dtype).lower()})"
        allowed = {each.type_param_str for each in schema.type_constraints if half in each.allowed_type_strs}
        follows_its_inputs = outputs <= inputs or node.op == "If" or (node.op in CASTS and bool(inputs))
        return follows_its_inputs and inputs | outputs <= allowed


def _formal(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], place: int) -> str:
    """The type variable of a schema's input or output at this position. The last one may be variadic."""
    return str(parameters[min(place, len(parameters) - 1)].type_str)


def _after_its_readers(node: Node) -> tuple[int, ...]:
    """A sort key that puts later nodes first, and an If before the nodes in its branches."""
    return tuple(-place for place in node.order)
