"""The pass for `--precision int4` and `int8`: MatMulNBits, and GatherBlockQuantized for a tied embedding."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.build import NAMES_JOINED_BY, Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import LARGE, Array, Spooled, Weights, numpy_type, raw_size
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import WEIGHT_FEATURES, Settings
from gqa_fuser.quantization.blocks import packed_shape, quantize
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.runtime.targets import CPU, Feature

_DEFAULT_BLOCK_SIZE = 32

_ROWS_AT_A_TIME = 1024


class WeightsPass(LossyRewrite):
    name = "weights"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.weight_bits is not None

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        decoder = self.decoder
        options = settings.options
        self._index = decoder.facts.index
        self._bits = settings.weight_bits or 0
        self._block_size = options.block_size or _DEFAULT_BLOCK_SIZE
        ties = self.kernel.can(Feature.QUANTIZED_TABLE)
        self._matrices = find_matrices(decoder.facts, options.exclude, self._block_size, ties)
        if not self._matrices:
            raise UsageError(f"--precision {options.precision} finds no weights of a float type to quantize.")
        self._has_table = any(uses.lookups for uses in self._matrices.values())

    def rewrite(self) -> Model:
        index = self._index
        weights = {matrix: self._stubs(matrix) for matrix in self._matrices}
        self._fill(weights)
        builders: dict[Scope, Builder] = {}
        for matrix, uses in self._matrices.items():
            for node in (*uses.products, *uses.lookups):
                b = builders.setdefault(node.scope, Builder(index.model.opset, index.names, "gqa_fuser/quantized"))
                write = self._lookup if node.op == "Gather" else self._product
                write(b, node, matrix, [stub.name for stub in weights[matrix]])
        additions = {scope: b.finish() for scope, b in builders.items()}
        model = splice(index, additions, [stub for stubs in weights.values() for stub in stubs])
        return self.uses(model, WEIGHT_FEATURES[self._bits], *([Feature.QUANTIZED_TABLE] if self._has_table else []))

    def _stubs(self, matrix: Matrix) -> list[TensorProto]:
        """The packed weights and their scales, without their data."""
        shape = packed_shape(*matrix.shape, self._bits, self._block_size)
        names = [unique(f"{matrix.tensor.name}/{part}", self._index.names) for part in ("quantized", "scales")]
        return [
            TensorProto(name=names[0], data_type=TensorProto.UINT8, dims=shape),
            TensorProto(name=names[1], data_type=matrix.stored.data_type, dims=shape[:2]),
        ]

    def _fill(self, weights: dict[Matrix, list[TensorProto]]) -> None:
        """Quantize each matrix into its stubs.

        Only one is in memory at a time, and the results go to a temporary file.
        """
        spooled = Spooled(self._pieces(self.samples.calibration.squares))
        start = 0
        for stub in (stub for stubs in weights.values() for stub in stubs):
            size = raw_size(stub) or 0
            self._index.model.weights.attach(stub, spooled.part(start, size))
            start += size

    def _pieces(self, squares: dict[str, Array]) -> Iterator[bytes]:
        for done, (matrix, uses) in enumerate(self._matrices.items()):
            self.settings.progress("Quantizing", done, len(self._matrices))
            values = matrix.values(self._index.model.weights)
            if not np.isfinite([values.min(), values.max()]).all():
                raise InputError(f"The weight '{matrix.tensor.name}' is not finite. Leave it out with --exclude.")
            seen = [squares[name] for node in uses.products if (name := node.required(0).name) in squares]
            packed, scales = quantize(values, np.sum(seen, axis=0) if seen else None, self._bits, self._block_size)
            del values
            yield packed.tobytes()
            yield scales.astype(numpy_type(matrix.stored.data_type)).tobytes()

    def _product(self, b: Builder, node: Node, matrix: Matrix, weights: Sequence[str]) -> None:
        rows, width = matrix.shape
        bias = node.input(2)
        output = b.name("product") if bias else node.output.name
        attributes = {"K": width, "N": rows, "bits": self._bits, "block_size": self._block_size}
        if level := self.accuracy_level(node, matrix.stored.data_type in HALVES):
            attributes["accuracy_level"] = level
        b.node(MS + "MatMulNBits", [node.required(0), *weights], [output], f"{node.label}/quantized", **attributes)
        if bias:
            b.node("Add", [output, bias], [node.output.name])

    def _lookup(self, b: Builder, node: Node, matrix: Matrix, weights: Sequence[str]) -> None:
        packed, scales = weights
        tokens: Argument = node.required(1)
        if self.kernel.target is CPU:  # there a Gather raises on an index past the table, and this operator does not
            tokens = b.op("Gather", b.op("Range", 0, matrix.shape[0], 1), tokens)
        inputs: list[Argument] = [b.op("Reshape", packed, [matrix.shape[0], -1]), tokens, scales]
        name = f"{node.label}/quantized"
        attributes = {"bits": self._bits, "block_size": self._block_size}
        b.node(MS + "GatherBlockQuantized", inputs, [node.output.name], name, **attributes)

    def summary(self) -> tuple[str, ...]:
        count = sum(math.prod(matrix.shape) for matrix in self._matrices)
        tied = ", the tied embedding among them" if self._has_table else ""
        what = (
            f"{count:,} weights{tied}, have {self._bits} bits" if tied else f"{count:,} weights have {self._bits} bits"
        )
        why_not = self.samples.why_uncalibrated
        how = (
            f"not calibrated, since {why_not}" if why_not else f"calibrated on {self.samples.calibration.tokens} tokens"
        )
        return (f"{what}, in blocks of {self._block_size}. Their scales are {how}",)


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

    def values(self, store: Weights) -> Array:
        array = store.array(self.stored)
        return array.T if self.is_transposed else array


@dataclass
class MatrixUses:
    """The nodes that read one weight matrix."""

    products: list[Node] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)  # the Gather nodes of an embedding that is tied to it


def find_matrices(facts: Facts, exclude: Sequence[str], block_size: int, ties: bool) -> dict[Matrix, MatrixUses]:
    """The weights that can be quantized, with their readers. With `ties`, an equal embedding table is shared too."""
    products = {node: matrix for node in _own_nodes(facts) if (matrix := _multiplied_by(facts, node))}
    lookups = {node: matrix for node in _own_nodes(facts) if (matrix := _looked_up_by(facts, node))}
    excluded = _excluded(products | lookups, exclude)
    found: dict[Matrix, MatrixUses] = {}
    for node, matrix in products.items():
        if node not in excluded:
            found.setdefault(matrix, MatrixUses()).products.append(node)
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
    """The names that --exclude matches. A packed projection goes by the names of its parts too."""
    weights = matrix.tensor.name.removeprefix("gqa_fuser/").removesuffix("/packed")
    return [*node.label.split(NAMES_JOINED_BY), *weights.split(NAMES_JOINED_BY)]
