"""The pass for `--precision int4` and `int8`: it stores each weight in blocks of integers, and rewrites its readers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array, Blob, Spooled, numpy_type, raw_size
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import NothingToConvert
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.block_encoding import Blocks
from gqa_fuser.quantization.block_formats import DEFAULT_BLOCK_SIZE, BlockFormats
from gqa_fuser.quantization.encoding import Encoding
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.quantization.matrices import Matrix, MatrixUses, ModelWeights, weight_count
from gqa_fuser.quantization.views import with_values
from gqa_fuser.report import FuseReport


class _Stored(dict[Hashable, list[tuple[int, Blob]]]):
    """The type and data of each encoding's stubs, by its key. A run that writes several precisions shares them."""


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
        self.block_size = options.block_size or DEFAULT_BLOCK_SIZE
        analysis = self.decoder.analysis
        self._weights = analysis.shared(ModelWeights, lambda: ModelWeights(analysis.facts, options.exclude))
        self._stored = analysis.shared(_Stored, _Stored)
        self.matrices = self._weights.matrices
        if not self.matrices:
            raise NothingToConvert(f"--precision {options.precision} finds no weights of a float type to quantize.")
        self._formats = BlockFormats(settings, self.bits, self.block_size, self.accuracy_level)
        self._encodings: dict[Matrix, Encoding] = {}
        self._builders: dict[Scope, Builder] = {}

    def encoding_for(self, matrix: Matrix, uses: MatrixUses) -> Encoding:
        level = partial(self.accuracy_level, is_half=matrix.dtype in HALVES)
        return Blocks(matrix, self._formats.of(matrix, uses), self.decoder.facts, self.builder(self.index.main), level)

    def describe(self) -> str:
        """The summary's words for how the matrices are stored."""
        return f"in blocks of {self.block_size}"

    def builder(self, scope: Scope) -> Builder:
        """The new nodes of this scope. `rewrite` splices them all in."""
        if scope not in self._builders:
            self._builders[scope] = Builder(self.index.model.opset, self.index.names, "gqa_fuser/quantized")
        return self._builders[scope]

    def rewrite(self) -> Model:
        encodings = self._encodings = {each: self.encoding_for(each, uses) for each, uses in self.matrices.items()}
        self._fill()
        for product, matrices in self._weights.products.items():
            product.write(self.builder(product.node.scope), [encodings[matrix].product for matrix in matrices])
        for matrix, uses in self.matrices.items():
            encoding = encodings[matrix]
            for node in uses.lookups:
                encoding.lookup(self.builder(node.scope), node, node.required(1), node.output.name)
            for constant in uses.constants:
                assert isinstance(encoding, Blocks)
                encoding.restore(self.builder(constant.scope), constant)
        for node in self._weights.measuring:
            self._write_without_its_weight(node)
        additions = {scope: b.finish() for scope, b in self._builders.items()}
        model = splice(self.index, additions, [stub for encoding in encodings.values() for stub in encoding.stubs])
        return self.uses(model, *(feature for encoding in encodings.values() for feature in encoding.features))

    def _write_without_its_weight(self, node: Node) -> None:
        """Replace a node that reads only a weight's shape or type, and would keep the float values in the file."""
        b = self.builder(node.scope)
        info = self.decoder.facts[node.output]
        if node.op == "CastLike":
            b.node("Cast", [node.required(0)], [node.output.name], to=info.dtype)
        else:
            b.node("Identity", [np.array(info.items, np.int64).reshape(info.dims)], [node.output.name])

    def _fill(self) -> None:
        """Quantize each matrix into its stubs.

        Only one constant is in memory at a time, and the results go to a temporary file.
        """
        new: list[Encoding] = []
        spooled = Spooled(self._pieces(new))
        start = 0
        for encoding in new:
            parts = self._stored[encoding.key] = []
            for stub in encoding.stubs:
                size = raw_size(stub) or 0
                parts.append((stub.data_type, spooled.part(start, size)))
                start += size
        for encoding in self._encodings.values():
            for stub, (dtype, blob) in zip(encoding.stubs, self._stored[encoding.key], strict=True):
                stub.data_type = dtype
                self.index.model.weights.attach(stub, blob)

    def _pieces(self, new: list[Encoding]) -> Iterator[bytes]:
        """The data of the encodings that are not stored yet. Each is added to `new` when its turn comes."""
        matrices = [matrix for matrix, encoding in self._encodings.items() if encoding.key not in self._stored]
        squares = {matrix: self._squares(self.matrices[matrix]) for matrix in matrices}
        for matrix, values in with_values(matrices, self.index.model.weights):
            self.settings.progress("Quantizing", len(new), len(matrices))
            encoding = self._encodings[matrix]
            new.append(encoding)
            parts = encoding.encode(values, squares[matrix])
            del values
            for stub, part in zip(encoding.stubs, parts, strict=True):
                yield part.astype(numpy_type(stub.data_type), copy=False).tobytes()

    def _squares(self, uses: MatrixUses) -> Array | None:
        """The sum of squares of each channel that the matrix multiplies, if calibration saw any."""
        channels = self.samples.calibration.channels
        inputs = [product.input for product in uses.products if not product.is_input_transposed]
        seen = [each.squares for each in map(channels.get, inputs) if each]
        return np.sum(seen, axis=0) if seen else None

    def summary(self) -> tuple[str, ...]:
        return (self._quantized(), *self._formats.remarks(), self._still_float())

    def _quantized(self) -> str:
        is_tied = any(uses.lookups and uses.products for uses in self.matrices.values())
        tied = ", the tied embedding among them," if is_tied else ""
        counts: Counter[int] = Counter()
        for matrix, encoding in self._encodings.items():
            counts[encoding.form.bits if isinstance(encoding, Blocks) else self.bits] += math.prod(matrix.shape)
        text = f"{counts[self.bits]:,} weights{tied} have {self.bits} bits, {self.describe()}"
        if wider := counts.total() - counts[self.bits]:
            text += f", and {wider:,} in filters and added tables have 8"
        if not any(uses.products for uses in self.matrices.values()):
            return text
        if why_not := self.samples.why_uncalibrated:
            return f"{text}. Their scales are not calibrated, since {why_not}"
        return f"{text}. Their scales are calibrated on {self.samples.calibration.basis}"

    def _still_float(self) -> str:
        share = sum(count for _, count in self._float_weights) / self._count
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self._float_weights)
        return f"{share:.1%} of the weights stay float{reasons and ': '}{reasons}"

    @property
    def _float_weights(self) -> tuple[tuple[str, int], ...]:
        counts: Counter[str] = Counter()
        for constant, reason in self._weights.left.items():
            counts[reason.value] += weight_count(constant)
        return tuple(counts.most_common())

    @property
    def _count(self) -> int:
        """All the weights, with equal matrices counted once."""
        return sum(map(weight_count, self._weights.left)) + sum(math.prod(matrix.shape) for matrix in self.matrices)

    def report(self, report: FuseReport) -> FuseReport:
        report = super().report(report)
        own = replace(report.passes[-1], weights=self._count, float_weights=self._float_weights)
        return replace(report, passes=(*report.passes[:-1], own))
