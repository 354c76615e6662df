"""The pass for `--precision int4` and `int8`: MatMulNBits, and GatherBlockQuantized for a tied embedding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array, Spooled, numpy_type, raw_size
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import WEIGHT_FEATURES, Settings
from gqa_fuser.quantization.blocks import packed_shape, quantize
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.quantization.matrices import Matrix, find_matrices
from gqa_fuser.runtime.targets import CPU, Feature

_DEFAULT_BLOCK_SIZE = 32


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
        """One matrix is in memory at a time. All results go to one temporary file."""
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
