"""Reads a MatMul or a Gemm as a product of an activation with a constant matrix, and writes it around a new kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.weights import LARGE, numpy_type
from gqa_fuser.quantization.blocks import SMALLEST_BLOCK
from gqa_fuser.quantization.views import Matrix, view_of

_EXPERT_AXIS = -3
_SAMPLES = (TensorProto.UINT8, TensorProto.INT16)  # the types of raw pixels and sound

Kernel = Callable[[Builder, Node, Argument, str], None]  # writes the output [..., n] from an input [..., k]


@dataclass(frozen=True)
class Product:
    """A node that computes alpha * input @ weight + beta * bias, or has the weight on the left."""

    node: Node
    input: Tensor
    bias: Tensor | None
    weight: Tensor
    rank: int | None  # of the input
    dtype: int
    is_input_transposed: bool = False  # its channels are the last axis but one
    is_output_transposed: bool = False
    experts: int = 0  # the weight is a stack of this many matrices, each of which gives one slice of the output
    is_input_stacked: bool = False  # and has its own slice of the input

    @property
    def is_plain(self) -> bool:
        """True if the node is just input @ matrix + bias."""
        is_scaled = self.node.get("alpha", 1.0) != 1 or self.node.get("beta", 1.0) != 1
        return not (self.is_input_transposed or self.is_output_transposed or self.experts or is_scaled)

    def write(self, b: Builder, kernels: Sequence[Kernel]) -> None:
        """Take over the node's output. There is one kernel for each matrix that `product_of` gave."""
        x = self._transposed(b, self.input.name, self.rank) if self.is_input_transposed else self.input.name
        after: list[tuple[str, list[Argument], dict[str, object]]] = []
        if self.is_output_transposed:
            after.append(("Transpose", [], {"perm": _swap_last_axes(max(self.rank or 2, 3 if self.experts else 2))}))
        if (alpha := self.node.get("alpha", 1.0)) != 1:
            after.append(("Mul", [b.number(alpha, self.dtype)], {}))
        if self.bias and (beta := self.node.get("beta", 1.0)):
            after.append(("Add", [self.bias if beta == 1 else b.op("Mul", self.bias, b.number(beta, self.dtype))], {}))
        names = [*(b.name("product") for _ in after), self.node.output.name]
        if self.experts:
            self._write_experts(b, kernels, x, names[0])
        else:
            kernels[0](b, self.node, x, names[0])
        for (op, inputs, attributes), given, result in zip(after, names, names[1:], strict=False):
            b.node(op, [given, *inputs], [result], "", **attributes)

    def _transposed(self, b: Builder, x: str, rank: int | None) -> str:
        return b.op("Transpose", x, perm=_swap_last_axes(rank or 2))

    def _write_experts(self, b: Builder, kernels: Sequence[Kernel], x: str, output: str) -> None:
        """No quantized kernel takes a stack of matrices, so each expert gets its own."""
        if self.rank == 2:
            x = b.along("Unsqueeze", x, [0])
        results = [b.name("expert") for _ in kernels]
        for expert, (kernel, result) in enumerate(zip(kernels, results, strict=True)):
            kernel(b, self.node, b.slice(x, expert, expert + 1, _EXPERT_AXIS) if self.is_input_stacked else x, result)
        b.node("Concat", results, [output], axis=_EXPERT_AXIS)


def _swap_last_axes(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def is_activation(facts: Facts, tensor: Tensor) -> bool:
    """True if the tensor depends on the model's content. Others, such as RoPE's angles, need their precision."""
    sources = facts.reads(tensor) - {facts.signature.mask}
    return facts.is_data(tensor) or any(facts[source].dtype in _SAMPLES for source in sources)


def product_of(facts: Facts, node: Node) -> tuple[Product, list[Matrix]] | None:
    """The node as a product, with its matrix or its experts' matrices. None unless a quantized kernel can stand in."""
    if node.op not in ("MatMul", "Gemm"):
        return None
    is_on_the_left = is_activation(facts, node.required(1))
    weight, x = (node.required(0), node.required(1)) if is_on_the_left else (node.required(1), node.required(0))
    view = view_of(facts, weight) if is_activation(facts, x) else None
    if view is None or len(view.shape) < 2:
        return None

    turns_first, turns_second = bool(node.get("transA", 0)), bool(node.get("transB", 0))
    matrices = _unstacked(view)
    if turns_first if is_on_the_left else not turns_second:
        matrices = [matrix.transposed() for matrix in matrices]
    shape = (None, None) if node.op == "Gemm" else facts.seen_from(node.scope, x).shape
    if not matrices or not _is_worth_it(matrices[0]) or not _broadcasts_simply(shape, view, is_on_the_left):
        return None

    experts = len(matrices) if len(view.shape) > 2 else 0
    product = Product(
        node,
        x,
        node.input(2),
        weight,
        None if shape is None else len(shape),
        view.dtype,
        is_input_transposed=not turns_second if is_on_the_left else turns_first,
        is_output_transposed=is_on_the_left,
        experts=experts,
        is_input_stacked=experts > 1 and shape is not None and len(shape) > 2 and shape[_EXPERT_AXIS] == experts,
    )
    return product, matrices


def _unstacked(view: Matrix) -> list[Matrix]:
    """The matrices of a weight that has at most one axis of experts, before its last two."""
    if len(view.shape) == 2:
        return [view]
    if any(size != 1 for size in view.shape[:_EXPERT_AXIS]):
        return []
    stack = view.reshaped(*view.shape[_EXPERT_AXIS:])
    return [stack.part(expert) for expert in range(stack.shape[0])]


def _is_worth_it(matrix: Matrix) -> bool:
    size = math.prod(matrix.shape) * numpy_type(matrix.dtype).itemsize
    return size >= LARGE and matrix.shape[1] >= SMALLEST_BLOCK


def _broadcasts_simply(shape: tuple[object, ...] | None, weight: Matrix, is_on_the_left: bool) -> bool:
    """True if it is known which axes of an input of this shape meet the weight's."""
    if len(weight.shape) == 2 and not is_on_the_left:
        return True
    if shape is None or len(shape) < 2:
        return False
    if len(shape) == 2:
        return len(weight.shape) <= 3
    if len(weight.shape) == 2:
        return True
    experts = weight.shape[_EXPERT_AXIS]
    return len(shape) >= len(weight.shape) and (experts == 1 or shape[_EXPERT_AXIS] in (1, experts))
