"""The two products of attention, as MatMul or Einsum, in terms of rows: one per batch row, head and query token."""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.facts.shapes import einsum_labels
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.probe.step import Step


@dataclass(frozen=True)
class Rows:
    """How the leading axes of the scores are ordered."""

    heads: int
    heads_first: bool  # batch, heads, tokens; otherwise batch, tokens, heads

    def split(self, array: Array, step: Step, trailing: int = 1) -> Array:
        """[batch, heads, new, ...] from any array of rows with that many trailing axes."""
        rest = array.shape[array.ndim - trailing :]
        if self.heads_first:
            return array.reshape(step.batch, self.heads, step.new, *rest)
        return array.reshape(step.batch, step.new, self.heads, *rest).swapaxes(1, 2)


@dataclass(frozen=True)
class Product:
    """result[rows, kept] = sum(left[rows, summed] * right[rows, summed, kept]). `right` may be broadcast over rows."""

    node: Node
    left: Tensor
    right: Tensor
    labels: tuple[str, str, str]  # of left, right and the result
    rows: str
    summed: str
    kept: str

    @staticmethod
    def of_scores(context: Context, node: Node) -> Product:
        """The rows are all but the last axis of the result."""
        tensors, (first, second, result) = _labels(context, node)
        if result[-1:] in first:
            tensors, first, second = tensors[::-1], second, first
        summed = "".join(set(first) - set(result))
        return Product(node, *tensors, (first, second, result), result[:-1], summed, result[-1:]).checked()

    @staticmethod
    def of_context(context: Context, node: Node, weights: Tensor) -> Product:
        """The rows are all but the last axis of the attention weights."""
        tensors, (first, second, result) = _labels(context, node)
        if tensors[0] is not weights:
            tensors, first, second = tensors[::-1], second, first
        kept = "".join(set(result) - set(first))
        return Product(node, *tensors, (first, second, result), first[:-1], first[-1:], kept).checked()

    def checked(self) -> Product:
        left, right, result = map(set, self.labels)
        ends = {self.summed, self.kept}
        if (
            len(self.summed) != 1
            or len(self.kept) != 1
            or any(len(set(labels)) < len(labels) for labels in self.labels)
            or left != {*self.rows, self.summed}
            or result != {*self.rows, self.kept}
            or not ends <= right <= ends | set(self.rows)
        ):
            raise Refuse(Code.LAYOUT, f"{self.node.op} is not a product of rows with a matrix")
        return self

    def left_rows(self, context: Context, step: Step, rows: Rows) -> Array:
        """Flat indices of the left operand, as [batch, heads, new, summed]."""
        array = _arrange(context.numbered(self.left, step), self.labels[0], self.rows + self.summed)
        return rows.split(_spread(array, (*self._row_shape(context, step), array.shape[-1])), step)

    def result_rows(self, context: Context, step: Step, rows: Rows) -> Array:
        """Flat indices of the result, as [batch, heads, new, kept]."""
        return rows.split(
            _arrange(context.numbered(self.node.output, step), self.labels[2], self.rows + self.kept), step
        )

    def right_heads(self, context: Context, step: Step, rows: Rows, values: Array) -> Array:
        """The values of the right operand, as [batch, heads, summed, kept]."""
        array = _arrange(values, self.labels[1], self.rows + self.summed + self.kept)
        matrices = np.arange(np.prod(array.shape[:-2], dtype=int)).reshape(array.shape[:-2])
        which_bhs = rows.split(_spread(matrices, self._row_shape(context, step)), step, trailing=0)
        if (which_bhs != which_bhs[:, :, :1]).any():
            raise Refuse(Code.LAYOUT, "the queries of one head read different keys or values")
        return np.asarray(array.reshape(-1, *array.shape[-2:])[which_bhs[:, :, 0]])

    def size(self, context: Context, label: str) -> object:
        """The size of the summed or the kept axis."""
        return context.dims(self.right)[self.labels[1].index(label)]

    def _row_shape(self, context: Context, step: Step) -> list[int]:
        shape = step.shape(context.dims(self.node.output))
        return [shape[self.labels[2].index(label)] for label in self.rows]


def _labels(context: Context, node: Node) -> tuple[tuple[Tensor, Tensor], tuple[str, str, str]]:
    tensors = (node.required(0), node.required(1))
    ranks = [len(context.dims(tensor)) for tensor in tensors]
    if len(context.dims(node.output)) < 2 or min(ranks) < 2 or len(node.inputs) != 2:
        raise Refuse(Code.LAYOUT, f"{node.op} is not a product of matrices")
    (first, second), result = einsum_labels(node.get("equation", b"...ij,...jk->...ik"), ranks)
    if not set(first + second) <= set(string.ascii_letters) or [len(first), len(second)] != ranks:
        raise Refuse(Code.LAYOUT, "the equation of Einsum does not fit its operands")
    return tensors, (first, second, result)


def _spread(array: Array, shape: Sequence[int]) -> Array:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise Refuse(Code.LAYOUT, "the operands of a product fit each other only at some sizes") from None


def _arrange(array: Array, labels: str, wanted: str) -> Array:
    """The array with its axes in the wanted order, and size 1 for those that it lacks."""
    missing = "".join(label for label in wanted if label not in labels)
    return array.reshape(array.shape + (1,) * len(missing)).transpose([(labels + missing).index(x) for x in wanted])
