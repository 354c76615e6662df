"""The protocol for a quantized matrix: what is stored for it, and the nodes that read that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence

from onnx import TensorProto

from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.weights import Array
from gqa_fuser.quantization.matrices import Matrix
from gqa_fuser.runtime.targets import Feature


class Encoding(ABC):
    """One matrix in one quantized format. The weights pass stores it once, however many nodes read it."""

    def __init__(self, matrix: Matrix, names: set[str]) -> None:
        self.matrix = matrix
        self.stubs: list[TensorProto] = []  # the stored tensors, without their data
        self.features: set[Feature] = set()  # what the nodes written so far need of the runtime
        self._names = names

    @property
    def key(self) -> Hashable:
        """Equal for encodings that store the same data."""
        return self

    def store(self, part: str, dtype: int, shape: Sequence[int]) -> str:
        """Declare a stored tensor, and return its name. `encode` gives the values of each, in this order."""
        name = unique(f"{self.matrix.tensor.name}/{part}", self._names)
        self.stubs.append(TensorProto(name=name, data_type=dtype, dims=shape))
        return name

    @abstractmethod
    def encode(self, values_nk: Array) -> Iterable[Array]:
        """The values of the stored tensors, whose stubs it may give a narrower type."""

    @abstractmethod
    def product(self, b: Builder, node: Node, x: Argument, output: str) -> None:
        """Write `output` [..., n] as the product of `x` [..., k] with the matrix, in place of `node`'s product."""

    @abstractmethod
    def lookup(self, b: Builder, node: Node, rows: Argument, output: str) -> None:
        """Write `output` [..., k] as these rows of the matrix, in place of the Gather `node`."""
