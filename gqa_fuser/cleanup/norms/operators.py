"""Write one fused operator for each RMS norm or activation function that was found.

Every norm becomes SkipSimplifiedLayerNormalization, with or without a residual. onnxruntime's other RMS norm stands in
the standard domain, where `onnx.checker` rejects it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.cleanup.norms.find import Activation, FunctionMatch, RmsNorm
from gqa_fuser.cleanup.norms.normal_form import COPIES, NORMS
from gqa_fuser.emit.reordering import constant_shape
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import SKIP_RMS_NORM
from gqa_fuser.graph.weights import numpy_type

_RANK = 3  # the input rank that every kernel of the norm accepts


@dataclass(frozen=True)
class Replaced:
    """The inputs and outputs of a piece of the graph that was replaced by a fused operator."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    is_norm: bool


class NormWriter:
    """Writes the fused operators. Its methods return None if they leave the nodes as they are.

    `becomes_half` says that a later pass converts float32 to half precision.
    """

    def __init__(self, facts: Facts, builder: Builder, becomes_half: bool) -> None:
        self._facts = facts
        self._b = builder
        self._becomes_half = becomes_half
        self._written: set[Tensor] = set()  # a later operator reads these, and does not absorb their nodes

    def write(self, found: FunctionMatch) -> Replaced | None:
        replaced = self._write(found)
        self._written.update(replaced.outputs if replaced else ())
        return replaced

    def _write(self, found: FunctionMatch) -> Replaced | None:
        if isinstance(found.function, Activation):
            return self._activation(found, found.function)
        total = self._residual(found.source)
        if total:
            return self._with_residual(found, found.function, total)
        is_one_node = any(node.op in NORMS for node in found.nodes)
        return None if is_one_node or _is_centred(found.source) else self._alone(found, found.function)

    def _activation(self, found: FunctionMatch, activation: Activation) -> Replaced:
        name = f"{found.nodes[-1].label}/fused"
        self._b.node(activation.op, [found.source], [found.result.name], name, **activation.attributes)
        return Replaced((found.source,), (found.result,), is_norm=False)

    def _residual(self, tensor: Tensor) -> Node | None:
        """The residual Add that computes this tensor, if it is the sum of two activations of its own shape."""
        facts = self._facts
        info = facts[tensor]
        node = self._old_producer(tensor)
        while node and node.op in COPIES and facts[node.required(0)].dtype == info.dtype:
            node = self._old_producer(node.required(0))
        if node is None or node.op != "Add" or node.scope is not tensor.scope:
            return None
        are_alike = all(facts.is_data(each) and facts[each].shape == info.shape for each in node.reads)
        return node if are_alike and len(info.dims) == _RANK and len(set(node.reads)) == 2 else None

    def _old_producer(self, tensor: Tensor) -> Node | None:
        return None if tensor in self._written else tensor.producer

    def _with_residual(self, found: FunctionMatch, norm: RmsNorm, total: Node) -> Replaced:
        outputs = [found.result.name, "", "", total.output.name]
        self._norm(found, [*total.reads, self._weight(found, norm)], outputs, norm.epsilon)
        return Replaced(tuple(total.reads), (found.result, total.output), is_norm=True)

    def _alone(self, found: FunctionMatch, norm: RmsNorm) -> Replaced | None:
        """Write a norm that has no residual. The operator needs rank 3, so Reshape nodes around the norm are merged."""
        facts = self._facts
        dims = facts[found.source].dims
        if len(dims) == _RANK:
            self._without_residual(found, norm, found.source.name, found.result.name)
            return Replaced((found.source,), (found.result,), is_norm=True)
        source = self._before_reshaping(found.source)
        readers = found.result.consumers
        is_reshaped = len(readers) == 1 and self._before_reshaping(readers[0].output) is found.result
        result = readers[0].output if is_reshaped and not found.result.is_output else found.result
        back = constant_shape((dims[0], None, dims[-1]), facts[result].dims)
        if len(dims) < 2 or back is None:
            return None
        normed = self._b.name("normed")
        self._without_residual(found, norm, self._b.op("Reshape", source, [0, -1, dims[-1]]), normed)
        self._b.node("Reshape", [normed, back], [result.name])
        return Replaced((source,), (result,), is_norm=True)

    def _before_reshaping(self, tensor: Tensor) -> Tensor:
        """If the tensor comes from a Reshape that keeps the first axis, that node's input. Otherwise the tensor."""
        node = self._old_producer(tensor)
        if node is None or node.op != "Reshape" or node.required(0).scope is not tensor.scope:
            return tensor
        before, after = self._facts[node.required(0)], self._facts[tensor]
        keeps_rows = before.is_sized and after.is_sized and before.dims[:1] == after.dims[:1] != ()
        return node.required(0) if keeps_rows else tensor

    def _without_residual(self, found: FunctionMatch, norm: RmsNorm, x: str, result: str) -> None:
        """Write the skip norm with a dummy residual.

        The norm of x + x with four times the epsilon is that of x. In half precision that sum could overflow, so the
        residual is x - x there.
        """
        weight = self._weight(found, norm)
        if self._facts[found.source].dtype == TensorProto.FLOAT and not self._becomes_half:
            self._norm(found, [x, x, weight], [result], 4 * norm.epsilon)
        else:
            self._norm(found, [x, self._b.op("Sub", x, x), weight], [result], norm.epsilon)

    def _norm(self, found: FunctionMatch, inputs: list[Argument], outputs: list[str], epsilon: float) -> None:
        self._b.node(SKIP_RMS_NORM, inputs, outputs, f"{found.nodes[-1].label}/fused", epsilon=epsilon)

    def _weight(self, found: FunctionMatch, norm: RmsNorm) -> Argument:
        """The norm's weight: the model's own initializer if one has exactly these values, or else a new constant."""
        dtype = self._facts[found.source].dtype
        values = norm.weight.astype(numpy_type(dtype))
        for tensor in (tensor for node in reversed(found.nodes) for tensor in node.reads):
            stored = tensor.stored
            is_alike = stored is not None and (stored.data_type, tuple(stored.dims)) == (dtype, values.shape)
            if (
                stored is not None
                and is_alike
                and np.array_equal(self._facts.index.model.weights.array(stored), values)
            ):
                return tensor
        return values


def _is_centred(tensor: Tensor) -> bool:
    """True if the tensor is x - mean(x). The norm is then part of a LayerNorm, which providers fuse by themselves."""
    node = tensor.producer
    while node and node.op in COPIES:
        node = node.required(0).producer
    mean = node.required(1).producer if node and node.op == "Sub" else None
    return mean is not None and mean.op == "ReduceMean"
