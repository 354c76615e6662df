"""A matrix in MatMulNBits' blocks, and the nodes that read it: that operator, or standard ones that unpack it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.files.half_scales import fit_float16
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.settings import WEIGHT_FEATURES
from gqa_fuser.quantization.blocks import Inputs, byte_values, packed_shape, quantize, zero_point
from gqa_fuser.quantization.encoding import Encoding
from gqa_fuser.quantization.views import Matrix
from gqa_fuser.runtime.targets import Feature

_FLOAT = TensorProto.FLOAT


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    size: int  # the weights that share a scale
    multiplies: bool = False  # MatMulNBits reads it. Otherwise any product reads an unpacked copy
    gathers: bool = False  # GatherBlockQuantized reads it. Otherwise standard operators unpack the rows


class Blocks(Encoding):
    """`main` builds in the main graph, so that the branches of an If share what is computed at load."""

    def __init__(
        self,
        matrix: Matrix,
        form: BlockFormat,
        facts: Facts,
        main: Builder,
        level: Callable[[Node], int],
        inputs: Callable[[], Inputs] = Inputs,
    ) -> None:
        super().__init__(matrix, facts.index.names)
        self.form = form
        self._facts = facts
        self._accuracy_level = level
        self._inputs = inputs
        self._main = main
        self._rows, self._width = matrix.shape
        self._is_padded = bool(self._width % form.size)
        shape = packed_shape(self._rows, self._width, form.bits, form.size)
        self._packed = self.store("quantized", TensorProto.UINT8, shape)
        self._scales_type = matrix.dtype if form.multiplies or form.gathers else _FLOAT
        self._scales = self.store("scales", self._scales_type, shape[:2])

    @property
    def key(self) -> Hashable:
        return self.matrix, self.form

    def encode(self, values_nk: Array) -> Iterable[Array]:
        packed, scales = quantize(values_nk, self._inputs(), self.form.bits, self.form.size, self._scales_type)
        # MatMulNBits' scales keep the model's type until the file is written.
        if not (self.form.multiplies or self.form.gathers) and fit_float16(scales):
            self.stubs[1].data_type = TensorProto.FLOAT16
        return packed, scales

    def stored_bits(self, is_half: bool) -> int:
        """The size in the file, once the stubs have their data. `is_half` says that float32 is to become half."""
        packed, scales = self.stubs
        values = self._facts.index.model.weights.array(scales)
        is_narrow = values.itemsize == 2 or is_half or (self.form.multiplies and fit_float16(values))
        return 8 * math.prod(packed.dims) + values.size * (16 if is_narrow else 32)

    def product(self, b: Builder, node: Node, x: Argument, output: str) -> None:
        name = f"{node.label}/quantized"
        if not self.form.multiplies:
            weights_kn = self._main.op("Transpose", self._whole(self.matrix.shape), perm=[1, 0])
            b.node("MatMul", [x, self._main.keep(weights_kn)], [output], name)
            return
        self.features.add(WEIGHT_FEATURES[self.form.bits])
        attributes = {"K": self._width, "N": self._rows, "bits": self.form.bits, "block_size": self.form.size}
        if level := self._accuracy_level(node):
            attributes["accuracy_level"] = level
        b.node(MS + "MatMulNBits", [x, self._packed, self._scales], [output], name, **attributes)

    def lookup(self, b: Builder, node: Node, rows: Argument, output: str) -> None:
        name = f"{node.label}/quantized"
        if self.form.gathers:
            self.features.add(Feature.QUANTIZED_TABLE)
            table = self._main.keep(self._main.op("Reshape", self._packed, [self._rows, -1]))
            sizes = {"bits": self.form.bits, "block_size": self.form.size}
            b.node(MS + "GatherBlockQuantized", [table, rows, self._scales], [output], name, **sizes)
            return
        packed = b.op("Gather", self._packed, rows, label=name)
        values = self._unpacked(b, packed, b.op("Gather", self._scales_as_read(), rows))
        width = self.stubs[0].dims[1] * self.form.size
        ids = self._facts.seen_from(node.scope, node.required(1)).shape
        shape = b.concat([b.op("Shape", rows), b.argument([width])], 0) if ids is None else [0] * len(ids) + [width]
        if self._is_padded:
            b.node("Slice", [b.op("Reshape", values, shape), [0], [self._width], [-1]], [output])
        else:
            b.node("Reshape", [values, shape], [output])

    def restore(self, b: Builder, constant: Tensor) -> None:
        """Compute a constant in place of storing it."""
        assert constant.constant is not None
        b.node("Identity", [self._main.keep(self._whole(constant.constant.dims))], [constant.name])

    def _whole(self, shape: Iterable[int]) -> str:
        """All the values, in this shape. onnxruntime computes them once, when it loads the model."""
        assert not self._is_padded
        return self._main.op("Reshape", self._unpacked(self._main, self._packed, self._scales_as_read()), list(shape))

    def _scales_as_read(self) -> str:
        """Scales that were only narrowed for the file are widened at load, since many GPUs have no float16."""
        stored = self.stubs[1].data_type
        return self._main.keep(self._main.cast(self._scales, _FLOAT)) if stored != self._scales_type else self._scales

    def _unpacked(self, b: Builder, packed: str, scales: str) -> str:
        """Blocks of bytes times their scales, in the model's float type. Each block has one or two axes."""
        if self.form.bits == 8:
            numbers = b.op("Sub", b.cast(packed, _FLOAT), b.number(zero_point(8), _FLOAT))
            axes = [-1]
        else:
            numbers = b.op("Gather", byte_values(self.form.bits), b.cast(packed, TensorProto.INT32))
            axes = [-2, -1]
        factors = b.along("Unsqueeze", b.convert(scales, self._scales_type, _FLOAT), axes)
        return b.convert(b.op("Mul", numbers, factors), _FLOAT, self.matrix.dtype)
