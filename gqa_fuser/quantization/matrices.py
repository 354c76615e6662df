"""Finds a model's weight matrices and their readers, with equal ones as one, and says why each other stays float."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import InputError
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.weights import LARGE, Array, Weights, numpy_type
from gqa_fuser.quantization.blocks import SMALLEST_BLOCK
from gqa_fuser.quantization.exclusion import is_excluded
from gqa_fuser.quantization.other_constants import Constants, Kind, Left, are_scales
from gqa_fuser.quantization.products import Product, product_of
from gqa_fuser.quantization.views import Matrix, view_of, with_values

__all__ = ["Matrix", "MatrixUses", "ModelWeights", "Product"]

# onnxruntime folds no constant of over 1 GiB, and holds about four copies of all that it folds while it loads a model.
_MOST_UNPACKED_WEIGHTS = 2**28
_LARGEST_IN_A_TABLE = 2.0**15  # more than this stands for a mask's infinity
_ROWS_AT_A_TIME = 1024


@dataclass
class MatrixUses:
    """What reads one weight matrix."""

    products: list[Product] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)  # the Gather nodes that take tokens' rows from it
    # Constants with its values, whose readers have no quantized kernel. Such a matrix has no other uses.
    constants: list[Tensor] = field(default_factory=list)
    is_delicate: bool = False  # it needs 8 bits


class ModelWeights:
    """All the float constants of a model, sorted into those that can be quantized and those that are left."""

    def __init__(self, facts: Facts, exclude: Sequence[str]) -> None:
        self.products: dict[Product, list[Matrix]] = {}  # each with its matrix, or those of its experts
        self.left: dict[Tensor, Left] = {}
        self.measuring: list[Node] = []  # they read the shape or type of a constant that is no longer needed
        self._facts = facts
        self._flow = Flow(facts.index)
        self._exclude = exclude
        self._lookups: dict[Node, Matrix] = {}
        self._unpacked: dict[Matrix, Kind] = {}
        self._find_readers()
        self._sort_constants()
        self.matrices = self._merged()

    def _find_readers(self) -> None:
        for node in self._facts.index.nodes():
            if node.original is not node:
                continue
            if found := product_of(self._facts, node):
                product, matrices = found
                if not is_excluded(self._exclude, node, [product.weight, matrices[0].tensor]):
                    self.products[product] = matrices
            elif (table := self._embedding_of(node)) and not is_excluded(self._exclude, node, [table.tensor]):
                self._lookups[node] = table

    def _embedding_of(self, node: Node) -> Matrix | None:
        """The table from which the node takes a row for each token id."""
        signature = self._facts.signature
        tokens = signature.tokens
        if node.op != "Gather" or tokens is None or signature.roles[tokens] is not Role.TOKENS:
            return None
        if node.get("axis", 0) not in (0, -2) or not self._flow.has(self._flow[node.required(1)].plain, tokens):
            return None
        table = view_of(self._facts, node.required(0))
        if table is None or len(table.shape) != 2 or table.shape[1] < SMALLEST_BLOCK:
            return None
        if are_scales(self._facts, node.output):
            return None
        return table if math.prod(table.shape) * numpy_type(table.dtype).itemsize >= LARGE else None

    def _sort_constants(self) -> None:
        replaced = {*(product.node for product in self.products), *self._lookups}
        constants = Constants(self._facts, self._flow, self._exclude, replaced)
        room = _MOST_UNPACKED_WEIGHTS
        for tensor in sorted(self._float_constants(), key=weight_count):
            kind = constants.kind_of(tensor)
            if kind is Kind.UNREAD:
                self.measuring += constants.measuring(tensor)
            elif isinstance(kind, Left):
                self.left[tensor] = kind
            elif (matrix := _as_rows(tensor, constants.is_filter(tensor))).shape[1] < SMALLEST_BLOCK:
                self.left[tensor] = Left.SMALL
            elif weight_count(tensor) > room:
                self.left[tensor] = Left.TOO_LARGE
            else:
                room -= weight_count(tensor)
                self._unpacked[matrix] = kind
        # A table that other nodes need whole would only be stored twice.
        whole = {*self.left, *(matrix.tensor for matrix in self._unpacked)}
        self._lookups = {node: table for node, table in self._lookups.items() if table.tensor not in whole}

    def _float_constants(self) -> Iterator[Tensor]:
        for scope in self._facts.index.main.walk():
            for tensor in scope.tensors.values():
                if tensor.weight is not None and tensor.weight.data_type in FLOATS and not tensor.is_virtual:
                    yield tensor

    def _merged(self) -> dict[Matrix, MatrixUses]:
        """The uses of each distinct matrix. A tied head and the branches of a merged decoder have equal ones."""
        store = self._facts.index.model.weights
        multiplied = [matrix for matrices in self.products.values() for matrix in matrices]
        first = _first_equals([*multiplied, *self._lookups.values()], store)
        found: dict[Matrix, MatrixUses] = {}
        for product, matrices in self.products.items():
            if not_finite := [matrix for matrix in matrices if matrix not in first]:
                raise InputError(
                    f"The weight '{not_finite[0].tensor.name}' is not finite. Leave it out with --exclude."
                )
            matrices[:] = [first[matrix] for matrix in matrices]
            for matrix in dict.fromkeys(matrices):
                found.setdefault(matrix, MatrixUses()).products.append(product)
        for node, table in self._lookups.items():
            if table in first:
                found.setdefault(first[table], MatrixUses()).lookups.append(node)
            else:
                self.left[table.tensor] = Left.EXTREME
        first = _first_equals(list(self._unpacked), store, _LARGEST_IN_A_TABLE)
        for matrix, kind in self._unpacked.items():
            if matrix in first:
                uses = found.setdefault(first[matrix], MatrixUses())
                uses.constants.append(matrix.tensor)
                uses.is_delicate |= kind is Kind.DELICATE
            else:
                self.left[matrix.tensor] = Left.EXTREME
        return found


def weight_count(constant: Tensor) -> int:
    assert constant.weight is not None
    return math.prod(constant.weight.dims)


def _as_rows(constant: Tensor, is_filter: bool) -> Matrix:
    """A constant as a matrix with rows to cut into blocks: a filter's outputs, or else the last axis."""
    whole = Matrix.of(constant)
    sizes = [size for size in whole.shape if size > 1]
    return whole.reshaped(sizes[0], -1) if is_filter else whole.reshaped(-1, sizes[-1])


def _first_equals(matrices: Sequence[Matrix], store: Weights, limit: float = math.inf) -> dict[Matrix, Matrix]:
    """Map each matrix to the first that has its values. One with a magnitude that is not below `limit` is left out."""
    alike: dict[tuple[object, ...], list[Matrix]] = {}
    first = {}
    for matrix, values in with_values(matrices, store):
        if -limit < float(values.min()) and float(values.max()) < limit:
            edges = hashlib.sha256(values[0].tobytes() + values[:, -1].tobytes()).digest()
            candidates = alike.setdefault((matrix.shape, matrix.dtype, edges), [])
            first[matrix] = next((each for each in candidates if _are_equal(each.values(store), values)), matrix)
            if first[matrix] is matrix:
                candidates.append(matrix)
        del values
    return first


def _are_equal(one: Array, other: Array) -> bool:
    pieces = (slice(row, row + _ROWS_AT_A_TIME) for row in range(0, len(one), _ROWS_AT_A_TIME))
    return all(np.array_equal(one[rows], other[rows]) for rows in pieces)
