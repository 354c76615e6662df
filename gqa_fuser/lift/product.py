"""The two products of attention, as MatMul or Einsum, in terms of rows: one per batch row, head and query token."""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.analysis.shapes import einsum_labels
from gqa_fuser.analysis.size import Size
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import PRODUCTS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.lift.context import Context
from gqa_fuser.probe.step import Step

_MATMUL_EQUATION = b"...ij,...jk->...ik"


def is_product_of_activations(context: Context, node: Node) -> bool:
    return node.op in PRODUCTS and len(context.facts.data_inputs(node)) == 2


@dataclass(frozen=True)
class Rows:
    """The number of heads, and the order of the leading axes of the scores."""

    heads: int
    heads_first: bool  # batch, heads, tokens; otherwise batch, tokens, heads

    def split(self, array: Array, step: Step, trailing: int = 1) -> Array:
        """Reshape an array of score rows to [batch, heads, new, ...], keeping its last `trailing` axes."""
        rest = array.shape[array.ndim - trailing :]
        if self.heads_first:
            return array.reshape(step.batch, self.heads, step.new, *rest)
        return array.reshape(step.batch, step.new, self.heads, *rest).swapaxes(1, 2)


@dataclass(frozen=True)
class Labelled:
    """A tensor, with the Einsum label of each of its axes."""

    tensor: Tensor
    labels: str

    def arrange(self, array: Array, wanted: str) -> Array:
        """An array of the tensor's shape with its axes in the wanted order, and size 1 for those that it lacks."""
        missing = "".join(label for label in wanted if label not in self.labels)
        labels = self.labels + missing
        complete = array.reshape(array.shape + (1,) * len(missing))
        return complete.transpose([labels.index(label) for label in wanted])


@dataclass(frozen=True)
class Product:
    """result[rows, kept] = sum(left[rows, summed] * right[rows, summed, kept]). `right` may be broadcast over rows."""

    node: Node
    left: Labelled
    right: Labelled
    result: Labelled
    rows: str
    summed: str
    kept: str

    @staticmethod
    def of_scores(context: Context, node: Node) -> Product:
        """Read the product of queries (left) and keys (right). The rows are all but the last axis of the result."""
        operands, result = _labelled(context, node)
        kept = result.labels[-1:]
        if kept in operands[0].labels:
            operands.reverse()
        queries, keys = operands
        summed = "".join(set(queries.labels) - set(result.labels))
        product = Product(node, queries, keys, result, rows=result.labels[:-1], summed=summed, kept=kept)
        product._require_rows_times_matrix()
        return product

    @staticmethod
    def of_context(context: Context, node: Node, weights: Tensor) -> Product:
        """Read the product of weights (left) and values (right). The rows are all but the last axis of the weights."""
        operands, result = _labelled(context, node)
        if operands[0].tensor is not weights:
            operands.reverse()
        left, values = operands
        kept = "".join(set(result.labels) - set(left.labels))
        product = Product(node, left, values, result, rows=left.labels[:-1], summed=left.labels[-1:], kept=kept)
        product._require_rows_times_matrix()
        return product

    def _require_rows_times_matrix(self) -> None:
        rows = set(self.rows)
        matrix = {self.summed, self.kept}
        conditions = (
            len(self.summed) == 1,
            len(self.kept) == 1,
            all(len(set(each.labels)) == len(each.labels) for each in (self.left, self.right, self.result)),
            set(self.left.labels) == rows | {self.summed},
            set(self.result.labels) == rows | {self.kept},
            matrix <= set(self.right.labels) <= matrix | rows,
        )
        if not all(conditions):
            raise Refuse(Code.PRODUCT_FORM, f"{self.node.op} is not a product of rows with a matrix")

    def left_rows(self, context: Context, step: Step, rows: Rows) -> Array:
        """Flat indices of the left operand, as [batch, heads, new, summed]."""
        numbers = context.numbered(self.left.tensor, step)
        arranged = self.left.arrange(numbers, self.rows + self.summed)
        shape = (*self._row_shape(context, step), arranged.shape[-1])
        return rows.split(_spread(arranged, shape), step)

    def result_rows(self, context: Context, step: Step, rows: Rows) -> Array:
        """Flat indices of the result, as [batch, heads, new, kept]."""
        numbers = context.numbered(self.result.tensor, step)
        return rows.split(self.result.arrange(numbers, self.rows + self.kept), step)

    def right_heads(self, context: Context, step: Step, rows: Rows, values: Array) -> Array:
        """The values of the right operand, as [batch, heads, summed, kept]."""
        arranged = self.right.arrange(values, self.rows + self.summed + self.kept)
        stack_shape = arranged.shape[:-2]
        matrix_numbers = np.arange(np.prod(stack_shape, dtype=int)).reshape(stack_shape)
        matrix_of_row = _spread(matrix_numbers, self._row_shape(context, step))
        matrix_bhs = rows.split(matrix_of_row, step, trailing=0)
        if (matrix_bhs != matrix_bhs[:, :, :1]).any():
            raise Refuse(Code.LAYOUT, "the queries of one head read different keys or values")
        matrices = arranged.reshape(-1, *arranged.shape[-2:])
        return np.asarray(matrices[matrix_bhs[:, :, 0]])

    def size(self, context: Context, label: str) -> Size:
        """The size of the summed or the kept axis."""
        size: Size = context.dims(self.right.tensor)[self.right.labels.index(label)]
        return size

    def _row_shape(self, context: Context, step: Step) -> list[int]:
        shape = step.shape(context.dims(self.result.tensor))
        return [shape[self.result.labels.index(label)] for label in self.rows]


def _labelled(context: Context, node: Node) -> tuple[list[Labelled], Labelled]:
    """The node's two operands and its result, each with Einsum labels. A MatMul is read as an Einsum."""
    tensors = (node.required(0), node.required(1))
    ranks = [len(context.dims(tensor)) for tensor in tensors]
    if len(context.dims(node.output)) < 2 or min(ranks) < 2 or len(node.inputs) != 2:
        raise Refuse(Code.PRODUCT_FORM, f"{node.op} is not a product of matrices")
    (first, second), result = einsum_labels(node.get("equation", _MATMUL_EQUATION), ranks)
    only_letters = set(first + second) <= set(string.ascii_letters)
    if not only_letters or [len(first), len(second)] != ranks:
        raise Refuse(Code.PRODUCT_FORM, "the equation of Einsum does not fit its operands")
    operands = [Labelled(tensors[0], first), Labelled(tensors[1], second)]
    return operands, Labelled(node.output, result)


def _spread(array: Array, shape: Sequence[int]) -> Array:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise Refuse(Code.LAYOUT, "the operands of a product fit each other only at some sizes") from None
