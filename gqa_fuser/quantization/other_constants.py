"""Decides on the constants that no quantized kernel can read: which may be stored small, and why the rest may not.

A constant is followed through the nodes that only move its values, to those that compute with it. Each of these has to
take it as a weight, or add it to a hidden state.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from enum import Enum

from onnx import TensorProto

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MOVES, MS, RESHAPES, ROTARY
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import LARGE, raw_size
from gqa_fuser.quantization.exclusion import is_excluded
from gqa_fuser.quantization.products import is_activation
from gqa_fuser.quantization.views import WEIGHT_TYPES

_CONVOLUTIONS = ("Conv", "ConvTranspose", MS + "FusedConv")
# The inputs that are weights. None stands for any input.
_WEIGHT_SLOTS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("MatMul", "Gemm", MS + "FusedMatMul", MS + "FusedGemm"), (0, 1)),
    **dict.fromkeys((*_CONVOLUTIONS, MS + "Attention"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Einsum": None,
    MS + "MoE": (2, 4, 6),
}
_QUANTIZED = ("DequantizeLinear", MS + "MatMulNBits", MS + "GatherBlockQuantized", MS + "QMoE")
_TABLE_SLOTS = {MS + "EmbedLayerNormalization": (2, 3, 4)}


class Kind(Enum):
    """What a constant is to the nodes that read it."""

    UNREAD = "only replaced nodes read its values"
    WEIGHT = "a matrix, which takes the bits that were asked for"
    DELICATE = "a table that is added, or a filter, which takes 8 bits"


class Left(Enum):
    """Why a constant stays float, in the words of the summary."""

    EXCLUDED = "left by --exclude"
    OVERRIDABLE = "that a caller can override"
    SMALL = "in norms, biases and other small tensors"
    ROTARY = "in rotary tables, whose length --max-positions sets"
    SCALES = "in the scales of weights that were quantized before"
    EXTREME = "in tables with extreme values"
    TOO_LARGE = "that have no quantized kernel and are too large to unpack at load"
    OTHER = "in constants that need their precision, such as masks and angles"


def are_scales(facts: Facts, tensor: Tensor) -> bool:
    """True if the tensor holds the scales of quantized weights: an operator takes it so, or it multiplies integers."""

    def reshaped(tensor: Tensor) -> list[Tensor]:
        return [node.output for node in tensor.consumers if node.op in RESHAPES and node.input(0) is tensor]

    def sources(tensor: Tensor) -> list[Tensor]:
        node = tensor.producer
        return node.reads if node and node.op in ("Cast", "Sub", "Gather") else []

    readers = [node for each in reachable([tensor], reshaped) for node in each.consumers]
    factors = [each for node in readers if node.op == "Mul" for each in reachable(node.reads, sources)]
    return any(node.op in _QUANTIZED for node in readers) or any(
        each.constant is not None and each.constant.data_type in (TensorProto.UINT8, TensorProto.INT8)
        for each in factors
    )


class Constants:
    """`replaced` are the nodes that will read a quantized matrix in place of their constant."""

    def __init__(self, facts: Facts, flow: Flow, exclude: Sequence[str], replaced: Container[Node]) -> None:
        self._facts = facts
        self._flow = flow
        self._exclude = exclude
        self._replaced = replaced

    def kind_of(self, constant: Tensor) -> Kind | Left:
        stored = constant.weight
        assert stored is not None
        if constant.is_input:
            return Left.OVERRIDABLE
        copies = self._copies(constant)
        ends = [(node, each) for each in copies for node in self._readers(each) if not self._passes_on(node, each)]
        is_output = any(each.is_output for each in copies)
        if not ends and not is_output:
            return Kind.UNREAD
        if sum(size > 1 for size in stored.dims) < 2 or (raw_size(stored) or 0) < LARGE:
            return Left.SMALL
        if any(is_excluded(self._exclude, node, [each]) for each in copies for node in self._readers(each)):
            return Left.EXCLUDED
        if any(node.original.op in (*ROTARY, MS + "GroupQueryAttention") for node, _ in ends):
            return Left.ROTARY
        if any(are_scales(self._facts, tensor) for _, tensor in ends):
            return Left.SCALES
        kinds = {self._use(node, tensor) for node, tensor in ends}
        if None in kinds or is_output or stored.data_type not in WEIGHT_TYPES:
            return Left.OTHER
        return Kind.DELICATE if Kind.DELICATE in kinds else Kind.WEIGHT

    def measuring(self, constant: Tensor) -> list[Node]:
        """The nodes that read only the shape or the type of the constant, and would keep it in the model."""
        nodes = [node for each in self._copies(constant) for node in each.consumers if each not in node.value_reads]
        return [node for node in nodes if node.op == "CastLike" or self._facts[node.output].is_static]

    def is_filter(self, constant: Tensor) -> bool:
        """True if a convolution reads the constant, so that all axes but the first belong to one output."""
        return any(node.op in _CONVOLUTIONS for each in self._copies(constant) for node in each.consumers)

    def _readers(self, tensor: Tensor) -> list[Node]:
        """The nodes that go on reading the tensor's values, without any If around them."""
        nodes = (node for node in tensor.consumers if tensor in node.inputs and tensor in node.value_reads)
        return [node for node in nodes if node not in self._replaced or (node.op == "Gemm" and node.input(2) is tensor)]

    def _copies(self, constant: Tensor) -> list[Tensor]:
        """The constant, and the tensors that hold its values, perhaps scaled or added to another table's."""

        def following(tensor: Tensor) -> list[Tensor | None]:
            return [each for node in self._readers(tensor) if self._passes_on(node, tensor) for each in node.outputs]

        return list(reachable([constant], following))

    def _passes_on(self, node: Node, tensor: Tensor) -> bool:
        if node.op in MOVES:
            return node.op == "Concat" or node.input(0) is tensor
        others = [each for each in node.reads if each is not tensor]
        if node.op in ("Mul", "Div"):
            return len(others) == 1 and self._facts.scalar(others[0]) is not None
        return node.op == "Add" and not is_activation(self._facts, node.output)

    def _use(self, node: Node, tensor: Tensor) -> Kind | None:
        slots = {slot for slot, each in enumerate(node.inputs) if each is tensor}
        if not is_activation(self._facts, node.output):
            return None
        if node.op == "Add":  # what is added to attention's scores is a mask or a bias, which has to stay exact
            return None if self._flow[node.output].product else Kind.DELICATE
        if slots <= set(_TABLE_SLOTS.get(node.op, ())):
            return Kind.DELICATE
        if node.op not in _WEIGHT_SLOTS or not slots <= set(_WEIGHT_SLOTS[node.op] or slots):
            return None
        if node.op in _CONVOLUTIONS:
            shape = self._facts[tensor].shape
            is_pointwise = shape is not None and None not in shape and math.prod(shape[2:]) == 1
            return Kind.WEIGHT if is_pointwise else Kind.DELICATE
        return Kind.WEIGHT
