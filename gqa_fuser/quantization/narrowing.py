"""Which nodes of a float32 model compute in half precision.

Those on the tokens do, apart from a norm's sums and whatever holds a mask's huge values. Angles and masks follow from
no token, and stay in float32 up to the last nodes that only copy them.
"""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CASTS, GQA, MOVES, MS
from gqa_fuser.graph.weights import is_stub, numpy_type
from gqa_fuser.runtime.gqa import Gqa

_COPIES = MOVES | {"Where", "If"}  # rounding before one gives what rounding after it does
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


class Narrowing:
    def __init__(self, facts: Facts, dtype: int, interface: set[Tensor]) -> None:
        """`interface` has the inputs and outputs that become halves."""
        self._facts = facts
        self._dtype = dtype
        self._interface = interface
        self.largest = float(ml_dtypes.finfo(numpy_type(dtype)).max)
        self.nodes: set[Node] = set()
        self._huge: set[Tensor] = set()  # they may hold a mask's lowest value
        self._sums: set[Tensor] = set()  # and what is made of sums alone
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
        """Of the model or, given the If node, of one of its branches."""
        return owner in self.nodes if owner else tensor in self._interface

    def is_read_as_half(self, tensor: Tensor) -> bool:
        """By all of its readers."""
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
    """The last may stand for any number."""
    return str(parameters[min(place, len(parameters) - 1)].type_str)


def _after_its_readers(node: Node) -> tuple[int, ...]:
    """Later nodes first, and an If before the nodes in its branches."""
    return tuple(-place for place in node.order)
