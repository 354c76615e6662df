"""The weights that can be quantized, with the nodes that read them."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.build import NAMES_JOINED_BY
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.weights import LARGE, Array, Weights, raw_size

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Matrix:
    """A stored weight, as [outputs, inputs]."""

    tensor: Tensor
    is_turned: bool  # it is stored as [inputs, outputs]

    @property
    def stored(self) -> TensorProto:
        assert self.tensor.constant is not None
        return self.tensor.constant

    @property
    def shape(self) -> tuple[int, int]:
        first, second = self.stored.dims
        return (second, first) if self.is_turned else (first, second)

    def values(self, store: Weights) -> Array:
        array = store.array(self.stored)
        return array.T if self.is_turned else array


@dataclass
class Uses:
    products: list[Node] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)  # of an embedding that is tied to it


def find_matrices(facts: Facts, exclude: Sequence[str], block_size: int, ties: bool) -> dict[Matrix, Uses]:
    """With `ties`, a table that equals one of them is read from it too."""
    products = {node: matrix for node in _own_nodes(facts) if (matrix := _multiplied_by(facts, node))}
    lookups = {node: matrix for node in _own_nodes(facts) if (matrix := _looked_up_by(facts, node))}
    excluded = _excluded(products | lookups, exclude)
    found: dict[Matrix, Uses] = {}
    for node, matrix in products.items():
        if node not in excluded:
            found.setdefault(matrix, Uses()).products.append(node)
    for node, table in lookups.items():
        if ties and node not in excluded and not table.shape[1] % block_size:
            tied = next((each for each in found if _are_equal(facts.index.model.weights, each, table)), None)
            if tied:
                found[tied].lookups.append(node)
    return found


def _own_nodes(facts: Facts) -> Iterator[Node]:
    return (node for node in facts.index.nodes() if node.original is node)


def _matrix(tensor: Tensor, is_turned: bool) -> Matrix | None:
    """None unless it is a constant, which no caller can override, or a transposed one."""
    while tensor.producer and tensor.producer.op in ("Identity", "Transpose"):
        is_turned ^= tensor.producer.op == "Transpose" and tensor.producer.get("perm", [1, 0]) == [1, 0]
        tensor = tensor.producer.required(0)
    stored = tensor.stored
    if stored is None or len(stored.dims) != 2 or stored.data_type not in HALVES | {TensorProto.FLOAT}:
        return None
    return Matrix(tensor, is_turned) if (raw_size(stored) or 0) >= LARGE else None


def _multiplied_by(facts: Facts, node: Node) -> Matrix | None:
    """A product with what is no activation, such as positions with frequencies, needs its precision."""
    if node.op not in ("MatMul", "Gemm") or not facts.is_data(node.required(0)):
        return None
    if node.get("transA", 0) or node.get("alpha", 1.0) != 1 or node.get("beta", 1.0) != 1:
        return None
    return _matrix(node.required(1), is_turned=not node.get("transB", 0))


def _looked_up_by(facts: Facts, node: Node) -> Matrix | None:
    if node.op != "Gather" or node.get("axis", 0) or not facts.is_data(node.required(1)):
        return None
    return _matrix(node.required(0), is_turned=False)


def _are_equal(store: Weights, first: Matrix, second: Matrix) -> bool:
    """Exporters store a tied head as a transposed copy."""
    if first == second or first.shape != second.shape:
        return first == second
    one, other = first.values(store), second.values(store)
    pieces = (slice(row, row + _ROWS_AT_A_TIME) for row in range(0, len(one), _ROWS_AT_A_TIME))
    return all(np.array_equal(one[rows], other[rows]) for rows in pieces)


def _excluded(candidates: dict[Node, Matrix], globs: Sequence[str]) -> set[Node]:
    excluded = set()
    for glob in globs:
        matching = {node for node, matrix in candidates.items() if fnmatch.filter(_names(node, matrix), glob)}
        if not matching:
            example = f", such as '{next(iter(candidates)).label}'" if candidates else ""
            raise UsageError(f"--exclude '{glob}' matches no node or weight that would be quantized{example}.")
        excluded |= matching
    return excluded


def _names(node: Node, matrix: Matrix) -> list[str]:
    """A packed projection goes by the names of its parts too."""
    weights = matrix.tensor.name.removeprefix("gqa_fuser/").removesuffix("/packed")
    return [*node.label.split(NAMES_JOINED_BY), *weights.split(NAMES_JOINED_BY)]
