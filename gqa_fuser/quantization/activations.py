"""The pass for `--precision w8a8`: 8-bit weights, and activations with a scale for each token."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.deferred_scales import deferred_scales
from gqa_fuser.quantization.encoding import Encoding
from gqa_fuser.quantization.integers import LARGEST, MOST_INPUTS, ZERO_POINT, quantize_rows
from gqa_fuser.quantization.matrices import Matrix, MatrixUses
from gqa_fuser.quantization.smoothing import Smoothing
from gqa_fuser.quantization.weights import WeightsPass

_FLOAT = TensorProto.FLOAT


class ActivationsPass(WeightsPass):
    """Writes each product on integers. A matrix that is only looked up is stored in blocks, as with int8."""

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.has_integer_products

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        if any(matrix.dtype == TensorProto.BFLOAT16 for matrix in self.matrices):
            raise UsageError(
                f"--precision {settings.options.precision} computes on the CPU, which runs no bfloat16 model. "
                "Export the model in float32."
            )
        self._multiplied = {
            matrix: uses.products
            for matrix, uses in self.matrices.items()
            if uses.products and matrix.shape[1] <= MOST_INPUTS
        }
        products = dict.fromkeys(each for listed in self._multiplied.values() for each in listed)
        self.scaled_for = deferred_scales(products)
        self.unscaled = {node for earlier in self.scaled_for.values() for node in earlier}
        self.token_scales: dict[Node, str] = {}  # of the products that have been written

    @cached_property
    def smoothing(self) -> Smoothing:
        return Smoothing(self.decoder.facts, self._multiplied, self.samples.calibration.channels)

    def encoding_for(self, matrix: Matrix, uses: MatrixUses) -> Encoding:
        if matrix not in self._multiplied:
            return super().encoding_for(matrix, uses)
        return _Integers(matrix, self, is_tied=bool(uses.lookups))

    def describe(self) -> str:
        if not self._multiplied:
            return super().describe()
        return "and activations are rounded to 8 bits token by token"

    def rewrite(self) -> Model:
        self.smoothing.fold(self.builder)
        return super().rewrite()


class _Integers(Encoding):
    """int8 with a scale for each output, as MatMulIntegerToFloat takes it.

    That operator wants [inputs, outputs]. A tied embedding is stored as [outputs, inputs], so that a token's row is
    contiguous, and onnxruntime transposes it for the head when it loads the model.
    """

    def __init__(self, matrix: Matrix, owner: ActivationsPass, is_tied: bool) -> None:
        super().__init__(matrix, owner.index.names)
        self._owner = owner
        self._is_tied = is_tied
        self._factors_k = owner.smoothing.of_matrix.get(matrix, np.ones(matrix.shape[1], np.float32))
        self._integers = self.store("quantized", TensorProto.INT8, matrix.shape if is_tied else matrix.shape[::-1])
        self._scales = self.store("scales", _FLOAT, matrix.shape[:1])

    def encode(self, values_nk: Array) -> Iterable[Array]:
        integers_nk, scales_n = quantize_rows(values_nk, self._factors_k)
        # The stored scales also turn an activation's integers into fractions of its token's largest value.
        return integers_nk if self._is_tied else integers_nk.T, scales_n / LARGEST

    def product(self, b: Builder, node: Node, x: Argument, output: str) -> None:
        owner, smoothing = self._owner, self._owner.smoothing
        x = b.convert(x, self.matrix.dtype, _FLOAT)
        if node in smoothing.unfolded:
            x = b.op("Mul", x, 1 / self._factors_k)
        integers, largest = _quantized_tokens(b, x)
        for earlier in owner.scaled_for.get(node, ()):
            largest = b.op("Mul", largest, owner.token_scales[earlier])
        owner.token_scales[node] = largest
        scales = self._scales
        if node in smoothing.of_result:
            scales = b.op("Div", scales, smoothing.of_result[node])
        inputs = [integers, self._inputs_first(), b.number(1, _FLOAT), scales, b.number(ZERO_POINT, TensorProto.UINT8)]
        product = output if node in owner.unscaled else b.name("unscaled")
        b.node(MS + "MatMulIntegerToFloat", inputs, [product], f"{node.label}/quantized")
        if node not in owner.unscaled:
            self._write_result(b, product, largest, output)

    def lookup(self, b: Builder, node: Node, rows: Argument, output: str) -> None:
        integers = b.op("Gather", self._integers, rows, label=f"{node.label}/quantized")
        scales = b.along("Unsqueeze", b.op("Gather", self._scales, rows), [-1])
        self._write_result(b, b.op("Mul", b.cast(integers, _FLOAT), scales), LARGEST / self._factors_k, output)

    def _inputs_first(self) -> str:
        if not self._is_tied:
            return self._integers
        main = self._owner.builder(self._owner.index.main)  # so that the branches of an If share one copy
        return main.keep(main.op("Transpose", self._integers, perm=[1, 0]))

    def _write_result(self, b: Builder, values: str, scales: Argument, output: str) -> None:
        """Write `output` as values times scales, in the model's own float type."""
        if self.matrix.dtype == _FLOAT:
            b.node("Mul", [values, scales], [output])
        else:
            b.node("Cast", [b.op("Mul", values, scales)], [output], to=self.matrix.dtype)


def _quantized_tokens(b: Builder, x: str) -> tuple[str, str]:
    """Round each token to 8 bits, by its own largest magnitude. Returns the integers and that magnitude.

    The builder makes these nodes once for all the products that read `x`. A token of zeros divides 0 by 0, and
    whatever integers that gives are multiplied by its magnitude of 0 afterwards.
    """
    largest = b.along("ReduceMax", b.op("Abs", x), [-1])
    step = b.number(1 / LARGEST, _FLOAT)
    return b.op("QuantizeLinear", b.op("Div", x, largest), step, b.number(ZERO_POINT, TensorProto.UINT8)), largest
