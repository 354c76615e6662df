"""The pass for `--precision int4` and `int8`: MatMulNBits, and GatherBlockQuantized for a tied embedding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array, Spooled, numpy_type, raw_size
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import WEIGHT_FEATURES, Settings
from gqa_fuser.quantization.blocks import packed_shape, quantize
from gqa_fuser.quantization.encoding import Encoding
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.quantization.matrices import Matrix, MatrixUses, Product, find_matrices
from gqa_fuser.runtime.targets import CPU, Feature

_DEFAULT_BLOCK_SIZE = 32


class WeightsPass(LossyRewrite):
    """Finds the weights, stores each once and reports on them. A subclass may choose other encodings."""

    name = "weights"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.weight_bits is not None

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        options = settings.options
        self.index = self.decoder.facts.index
        self.bits = settings.weight_bits or 8
        self.block_size = options.block_size or _DEFAULT_BLOCK_SIZE
        ties = self.kernel.can(Feature.QUANTIZED_TABLE)
        self.matrices = find_matrices(self.decoder.facts, options.exclude, self.block_size, ties)
        if not self.matrices:
            raise UsageError(f"--precision {options.precision} finds no weights of a float type to quantize.")
        self._builders: dict[Scope, Builder] = {}

    def encoding_for(self, matrix: Matrix, uses: MatrixUses) -> Encoding:
        return _Blocks(matrix, self)

    def builder(self, scope: Scope) -> Builder:
        """The new nodes of this scope. `rewrite` splices them all in."""
        if scope not in self._builders:
            self._builders[scope] = Builder(self.index.model.opset, self.index.names, "gqa_fuser/quantized")
        return self._builders[scope]

    def rewrite(self) -> Model:
        encodings = [self.encoding_for(matrix, uses) for matrix, uses in self.matrices.items()]
        self._fill(encodings)
        for encoding in encodings:
            uses = self.matrices[encoding.matrix]
            for product in uses.products:
                self._write_product(encoding, product)
            for node in uses.lookups:
                encoding.lookup(self.builder(node.scope), node, node.required(1), node.output.name)
        additions = {scope: b.finish() for scope, b in self._builders.items()}
        model = splice(self.index, additions, [stub for encoding in encodings for stub in encoding.stubs])
        return self.uses(model, *(feature for encoding in encodings for feature in encoding.features))

    def _fill(self, encodings: list[Encoding]) -> None:
        """Quantize each matrix into its stubs.

        Only one is in memory at a time, and the results go to a temporary file.
        """
        spooled = Spooled(self._pieces(encodings, self.samples.calibration.squares))
        start = 0
        for stub in (stub for encoding in encodings for stub in encoding.stubs):
            size = raw_size(stub) or 0
            self.index.model.weights.attach(stub, spooled.part(start, size))
            start += size

    def _pieces(self, encodings: list[Encoding], squares: dict[str, Array]) -> Iterator[bytes]:
        for done, encoding in enumerate(encodings):
            self.settings.progress("Quantizing", done, len(encodings))
            matrix = encoding.matrix
            values = matrix.values(self.index.model.weights)
            if not np.isfinite([values.min(), values.max()]).all():
                raise InputError(f"The weight '{matrix.tensor.name}' is not finite. Leave it out with --exclude.")
            seen = [squares[name] for each in self.matrices[matrix].products if (name := each.input.name) in squares]
            parts = encoding.encode(values, np.sum(seen, axis=0) if seen else None)
            del values
            for stub, part in zip(encoding.stubs, parts, strict=True):
                yield part.astype(numpy_type(stub.data_type), copy=False).tobytes()

    def _write_product(self, encoding: Encoding, product: Product) -> None:
        node = product.node
        b = self.builder(node.scope)
        output = b.name("product") if product.bias else node.output.name
        encoding.product(b, node, product.input, output)
        if product.bias:
            b.node("Add", [output, product.bias], [node.output.name])

    def summary(self) -> tuple[str, ...]:
        count = sum(math.prod(matrix.shape) for matrix in self.matrices)
        tied = ", the tied embedding among them" if any(uses.lookups for uses in self.matrices.values()) else ""
        what = f"{count:,} weights{tied}, have {self.bits} bits" if tied else f"{count:,} weights have {self.bits} bits"
        why_not = self.samples.why_uncalibrated
        how = (
            f"not calibrated, since {why_not}" if why_not else f"calibrated on {self.samples.calibration.tokens} tokens"
        )
        return (f"{what}, in blocks of {self.block_size}. Their scales are {how}",)


class _Blocks(Encoding):
    def __init__(self, matrix: Matrix, owner: WeightsPass) -> None:
        super().__init__(matrix, owner.index.names)
        self._owner = owner
        self._attributes = {"bits": owner.bits, "block_size": owner.block_size}
        shape = packed_shape(*matrix.shape, owner.bits, owner.block_size)
        self._packed = self.store("quantized", TensorProto.UINT8, shape)
        self._scales = self.store("scales", matrix.dtype, shape[:2])

    def encode(self, values_nk: Array, squares_k: Array | None) -> Iterable[Array]:
        return quantize(values_nk, squares_k, self._owner.bits, self._owner.block_size)

    def product(self, b: Builder, node: Node, x: Argument, output: str) -> None:
        self.features.add(WEIGHT_FEATURES[self._owner.bits])
        rows, width = self.matrix.shape
        attributes = {"K": width, "N": rows, **self._attributes}
        if level := self._owner.accuracy_level(node, self.matrix.dtype in HALVES):
            attributes["accuracy_level"] = level
        b.node(MS + "MatMulNBits", [x, self._packed, self._scales], [output], f"{node.label}/quantized", **attributes)

    def lookup(self, b: Builder, node: Node, rows: Argument, output: str) -> None:
        self.features.add(Feature.QUANTIZED_TABLE)
        count = self.matrix.shape[0]
        if self._owner.kernel.target is CPU:  # there a Gather raises on an index past the table, and this does not
            rows = b.op("Gather", b.op("Range", 0, count, 1), rows)
        inputs: list[Argument] = [b.op("Reshape", self._packed, [count, -1]), rows, self._scales]
        b.node(MS + "GatherBlockQuantized", inputs, [output], f"{node.label}/quantized", **self._attributes)
