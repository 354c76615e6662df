"""The pass for `--precision int4` and `int8`: it stores each weight in blocks of integers, and rewrites its readers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array, Blob, Spooled, numpy_type
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import NothingToConvert
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.block_encoding import BlockFormat, Blocks
from gqa_fuser.quantization.block_formats import DEFAULT_BLOCK_SIZE, BlockFormats
from gqa_fuser.quantization.blocks import Inputs
from gqa_fuser.quantization.encoding import Encoding
from gqa_fuser.quantization.error_feedback import Feedback
from gqa_fuser.quantization.lossy import LossyRewrite
from gqa_fuser.quantization.matrices import Matrix, MatrixUses, ModelWeights, weight_count
from gqa_fuser.quantization.samples import Calibration
from gqa_fuser.quantization.views import with_values
from gqa_fuser.report import FuseReport

_FEEDBACK_BITS = 4


class _Stored(dict[Hashable, list[tuple[int, Blob]]]):
    """The type and data of each encoding's stubs, by its key. A run that writes several precisions shares them."""

    def __init__(self) -> None:
        self._file = Spooled()

    def kept(self, stub: TensorProto, values: Array) -> Blob:
        return self._file.append(values.astype(numpy_type(stub.data_type), copy=False).tobytes())


class WeightsPass(LossyRewrite):
    """Finds the weights, stores each once and reports on them. A subclass may choose other encodings."""

    name = "weights"
    wider = " in filters and added tables"  # the summary's words for the weights that have more bits than the rest

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.weight_bits is not None and settings.options.bits is None

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        options = settings.options
        self.index = self.decoder.facts.index
        self.bits = settings.weight_bits or 8
        self.block_size = options.block_size or DEFAULT_BLOCK_SIZE
        analysis = self.decoder.analysis
        self.weights = analysis.shared(ModelWeights, lambda: ModelWeights(analysis.facts, options.exclude))
        self._stored = analysis.shared(_Stored, _Stored)
        self.matrices = self.weights.matrices
        if not self.matrices:
            raise NothingToConvert(f"--precision {options.precision} finds no weights of a float type to quantize.")
        self.formats = BlockFormats(settings, self.bits, self.block_size, self.accuracy_level)
        self._encodings: dict[Matrix, Encoding] = {}
        self._feedback: tuple[tuple[Tensor, ...], Feedback | None] = (), None  # the last one, with its inputs
        self._builders: dict[Scope, Builder] = {}

    def encoding_for(self, matrix: Matrix, uses: MatrixUses) -> Encoding:
        return self.blocks(matrix, self.formats.of(matrix, uses))

    def encodings(self) -> dict[Matrix, Encoding]:
        """The encoding of each matrix, with its data."""
        encodings = {matrix: self.encoding_for(matrix, uses) for matrix, uses in self.matrices.items()}
        self.fill(list(encodings.values()))
        return encodings

    def blocks(self, matrix: Matrix, form: BlockFormat) -> Blocks:
        level = partial(self.accuracy_level, is_half=matrix.dtype in HALVES)
        inputs = partial(self._inputs, matrix, form.bits)
        return Blocks(matrix, form, self.decoder.facts, self.builder(self.index.main), level, inputs)

    def describe(self) -> str:
        """The summary's words for how the matrices are stored."""
        return f"in blocks of {self.block_size}"

    def builder(self, scope: Scope) -> Builder:
        """The new nodes of this scope. `rewrite` splices them all in."""
        if scope not in self._builders:
            self._builders[scope] = Builder(self.index.model.opset, self.index.names, "gqa_fuser/quantized")
        return self._builders[scope]

    def rewrite(self) -> Model:
        encodings = self._encodings = self.encodings()
        for product, matrices in self.weights.products.items():
            product.write(self.builder(product.node.scope), [encodings[matrix].product for matrix in matrices])
        for matrix, uses in self.matrices.items():
            encoding = encodings[matrix]
            for node in uses.lookups:
                encoding.lookup(self.builder(node.scope), node, node.required(1), node.output.name)
            for constant in uses.constants:
                assert isinstance(encoding, Blocks)
                encoding.restore(self.builder(constant.scope), constant)
        for node in self.weights.measuring:
            self._write_without_its_weight(node)
        additions = {scope: b.finish() for scope, b in self._builders.items()}
        model = splice(self.index, additions, [stub for encoding in encodings.values() for stub in encoding.stubs])
        model = replace(model, has_half_scales=True)
        return self.uses(model, *(feature for encoding in encodings.values() for feature in encoding.features))

    def _write_without_its_weight(self, node: Node) -> None:
        """Replace a node that reads only a weight's shape or type, and would keep the float values in the file."""
        b = self.builder(node.scope)
        info = self.decoder.facts[node.output]
        if node.op == "CastLike":
            b.node("Cast", [node.required(0)], [node.output.name], to=info.dtype)
        else:
            b.node("Identity", [np.array(info.items, np.int64).reshape(info.dims)], [node.output.name])

    def fill(self, encodings: Sequence[Encoding]) -> None:
        """Give the encodings' stubs their data.

        Only one constant is in memory at a time, and the results go to a temporary file.
        """
        new: dict[Matrix, list[Encoding]] = {}
        for encoding in (each for each in encodings if each.key not in self._stored):
            new.setdefault(encoding.matrix, []).append(encoding)
        if new:
            _ = self.calibration  # before a weight is in memory
        for done, (matrix, values) in enumerate(with_values(new, self.index.model.weights)):
            self.settings.progress("Quantizing", done, len(new))
            for encoding in new[matrix]:
                parts = zip(encoding.stubs, encoding.encode(values), strict=True)
                self._stored[encoding.key] = [(stub.data_type, self._stored.kept(stub, part)) for stub, part in parts]
            del values
        self._feedback = (), None
        for encoding in encodings:
            for stub, (dtype, blob) in zip(encoding.stubs, self._stored[encoding.key], strict=True):
                stub.data_type = dtype
                self.index.model.weights.attach(stub, blob)

    @property
    def calibration(self) -> Calibration:
        """Error feedback needs the long one. In 8 bits, there is too little error for that to pay."""
        return self.samples.long_calibration if self.bits == _FEEDBACK_BITS else self.samples.calibration

    def _inputs(self, matrix: Matrix, bits: int) -> Inputs:
        products = self.matrices[matrix].products
        tensors = tuple(dict.fromkeys(product.input for product in products if not product.is_input_transposed))
        if bits != _FEEDBACK_BITS:
            seen = [each.squares for each in map(self.calibration.channels.get, tensors) if each]
            return Inputs(np.sum(seen, axis=0) if seen else None)
        if tensors != self._feedback[0]:  # matrices that read the same input come together
            self._feedback = (), None
            rows = self.calibration.rows_of(tensors)
            self._feedback = tensors, None if rows is None else Feedback.of(rows)
        feedback = self._feedback[1]
        return Inputs(feedback.importance_k, feedback) if feedback else Inputs()

    def summary(self) -> tuple[str, ...]:
        return (self._quantized(), *self.formats.remarks(), self._still_float())

    def _quantized(self) -> str:
        is_tied = any(uses.lookups and uses.products for uses in self.matrices.values())
        tied = ", the tied embedding among them," if is_tied else ""
        counts: Counter[int] = Counter()
        for matrix, encoding in self._encodings.items():
            counts[encoding.form.bits if isinstance(encoding, Blocks) else self.bits] += math.prod(matrix.shape)
        text = f"{counts[self.bits]:,} weights{tied} have {self.bits} bits, {self.describe()}"
        if wider := counts.total() - counts[self.bits]:
            text += f", and {wider:,}{self.wider} have 8"
        if not any(uses.products for uses in self.matrices.values()):
            return text
        if why_not := self.calibration.why_not:
            return f"{text}. They are not calibrated, since {why_not}"
        return f"{text}. They are calibrated on {self.calibration.basis}"

    def _still_float(self) -> str:
        share = sum(count for _, count in self._float_weights) / self._count
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self._float_weights)
        return f"{share:.1%} of the weights stay float{reasons and ': '}{reasons}"

    @property
    def _float_weights(self) -> tuple[tuple[str, int], ...]:
        counts: Counter[str] = Counter()
        for constant, reason in self.weights.left.items():
            counts[reason.value] += weight_count(constant)
        return tuple(counts.most_common())

    @property
    def _count(self) -> int:
        """All the weights, with equal matrices counted once."""
        return sum(map(weight_count, self.weights.left)) + sum(math.prod(matrix.shape) for matrix in self.matrices)

    def report(self, report: FuseReport) -> FuseReport:
        report = super().report(report)
        own = replace(report.passes[-1], weights=self._count, float_weights=self._float_weights)
        return replace(report, passes=(*report.passes[:-1], own))
