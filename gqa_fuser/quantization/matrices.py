"""Finds a model's weight matrices, and the nodes that multiply by them or look up their rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.weights import LARGE, Array, Weights, raw_size
from gqa_fuser.quantization.exclusion import is_excluded

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Matrix:
    """A stored weight, as [outputs, inputs]."""

    tensor: Tensor
    is_transposed: bool  # it is stored as [inputs, outputs]

    @property
    def stored(self) -> TensorProto:
        assert self.tensor.constant is not None
        return self.tensor.constant

    @property
    def shape(self) -> tuple[int, int]:
        first, second = self.stored.dims
        return (second, first) if self.is_transposed else (first, second)

    @property
    def dtype(self) -> int:
        """The float type that its readers compute in."""
        return int(self.stored.data_type)

    def values(self, store: Weights) -> Array:
        array = store.array(self.stored)
        return array.T if self.is_transposed else array


@dataclass(frozen=True)
class Product:
    """A node that multiplies an activation by a matrix."""

    node: Node
    input: Tensor
    bias: Tensor | None


@dataclass
class MatrixUses:
    """The nodes that read one weight matrix."""

    products: list[Product] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)  # the Gather nodes of an embedding that is tied to it


def find_matrices(facts: Facts, exclude: Sequence[str], block_size: int, ties: bool) -> dict[Matrix, MatrixUses]:
    """The weights that can be quantized, with their readers. With `ties`, an equal embedding table is shared too."""
    products = {node: matrix for node in _own_nodes(facts) if (matrix := _multiplied_by(facts, node))}
    lookups = {node: matrix for node in _own_nodes(facts) if (matrix := _looked_up_by(facts, node))}
    excluded = {node for node, matrix in (products | lookups).items() if is_excluded(exclude, node, [matrix.tensor])}
    found: dict[Matrix, MatrixUses] = {}
    for node, matrix in products.items():
        if node not in excluded:
            found.setdefault(matrix, MatrixUses()).products.append(Product(node, node.required(0), node.input(2)))
    for node, table in lookups.items():
        if ties and node not in excluded and not table.shape[1] % block_size:
            tied = next((each for each in found if _are_equal(facts.index.model.weights, each, table)), None)
            if tied:
                found[tied].lookups.append(node)
    return found


def _own_nodes(facts: Facts) -> Iterator[Node]:
    return (node for node in facts.index.nodes() if node.original is node)


def _matrix(tensor: Tensor, is_transposed: bool) -> Matrix | None:
    """The large float matrix behind a tensor, through any transposes.

    None if there is none, or it can be overridden.
    """
    while tensor.producer and tensor.producer.op in ("Identity", "Transpose"):
        is_transposed ^= tensor.producer.op == "Transpose" and tensor.producer.get("perm", [1, 0]) == [1, 0]
        tensor = tensor.producer.required(0)
    stored = tensor.stored
    if stored is None or len(stored.dims) != 2 or stored.data_type not in HALVES | {TensorProto.FLOAT}:
        return None
    return Matrix(tensor, is_transposed) if (raw_size(stored) or 0) >= LARGE else None


def _multiplied_by(facts: Facts, node: Node) -> Matrix | None:
    """The weight of a product with an activation. Other products, such as RoPE's angles, need their precision."""
    if node.op not in ("MatMul", "Gemm") or not facts.is_data(node.required(0)):
        return None
    if node.get("transA", 0) or node.get("alpha", 1.0) != 1 or node.get("beta", 1.0) != 1:
        return None
    return _matrix(node.required(1), is_transposed=not node.get("transB", 0))


def _looked_up_by(facts: Facts, node: Node) -> Matrix | None:
    if node.op != "Gather" or node.get("axis", 0) or not facts.is_data(node.required(1)):
        return None
    return _matrix(node.required(0), is_transposed=False)


def _are_equal(store: Weights, first: Matrix, second: Matrix) -> bool:
    """True if two matrices hold the same values, as a tied head does that the exporter stored as a transposed copy."""
    if first == second or first.shape != second.shape:
        return first == second
    one, other = first.values(store), second.values(store)
    pieces = (slice(row, row + _ROWS_AT_A_TIME) for row in range(0, len(one), _ROWS_AT_A_TIME))
    return all(np.array_equal(one[rows], other[rows]) for rows in pieces)
