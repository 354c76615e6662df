"""Chooses each matrix's bits, block size and kernels, within what every device that may run the model gets right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Node
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.block_encoding import BlockFormat
from gqa_fuser.quantization.blocks import SMALLEST_BLOCK
from gqa_fuser.quantization.matrices import Matrix, MatrixUses
from gqa_fuser.runtime.targets import CPU, Feature

DEFAULT_BLOCK_SIZE = 32
_DELICATE_BITS = 8


class BlockFormats:
    def __init__(self, settings: Settings, bits: int, size: int, accuracy_level: Callable[[Node, bool], int]) -> None:
        self._kernel = settings.kernel
        self._bits = bits
        self._size = size
        self._accuracy_level = accuracy_level
        self._becomes_half = settings.half_type is not None
        self._sizes = [each for each in self._kernel.block_sizes(bits) if each <= size]
        self._resized: Counter[int | None] = Counter()  # the matrices that have another block size, or no kernel

    def of(self, matrix: Matrix, uses: MatrixUses) -> BlockFormat:
        width = matrix.shape[1]
        if uses.products:
            size = self._kernels_size(matrix, uses)
            if size:
                return BlockFormat(self._bits, size, multiplies=True, gathers=self._gathers(width, size))
        elif uses.lookups and self._gathers(width, self._size):
            return BlockFormat(self._bits, self._size, gathers=True)
        bits = _DELICATE_BITS if uses.is_delicate or width % 2 else self._bits
        return BlockFormat(bits, _whole_blocks(width, self._size, bits))

    def _kernels_size(self, matrix: Matrix, uses: MatrixUses) -> int | None:
        """The largest block size up to the wanted one that MatMulNBits gets right. None if there is no such size."""
        is_half = self._becomes_half or matrix.dtype in HALVES
        levels = {self._accuracy_level(product.node, is_half) for product in uses.products}
        width = matrix.shape[1]

        def is_right(size: int) -> bool:
            return not width % size or all(self._kernel.pads_blocks(self._bits, size, level) for level in levels)

        size = max(filter(is_right, self._sizes), default=None)
        if size != self._size:
            self._resized[size] += 1
        return size

    def _gathers(self, width: int, size: int) -> bool:
        """True if GatherBlockQuantized is to read an embedding.

        It is not where the CPU provider may run the model. There a Gather raises on a token past the table, where that
        operator gives zeros, and transformers.js's build for wasm lacks it.
        """
        kernel = self._kernel
        is_for_the_cpu = any(each.target is CPU for each in (kernel, *kernel.devices))
        return not is_for_the_cpu and not width % size and kernel.can(Feature.QUANTIZED_TABLE)

    def remarks(self) -> Iterator[str]:
        """A sentence for the matrices that did not get the wanted block size."""
        kernel = f"MatMulNBits on {self._kernel.target.name}"
        if self._kernel.devices:
            kernel += ", or on another device that the folder's consumer may choose,"
        if self._size in self._sizes:
            reason = f"{kernel} misreads a row that does not fill its last block"
        else:
            reason = f"{kernel} takes no blocks of {self._size} in {self._bits} bits"
        for size, count in self._resized.items():
            subject = "1 matrix is" if count == 1 else f"{count} matrices are"
            yield f"{subject} {f'in blocks of {size}' if size else 'unpacked at load'}, since {reason}"


def _whole_blocks(width: int, wanted: int, bits: int) -> int:
    """The block size nearest to the wanted one that fills whole bytes, and leaves nothing over of a row."""
    sizes = [size for size in range(SMALLEST_BLOCK, width + 1) if not width % size and not size * bits % 8]
    return min(sizes, key=lambda size: max(size / wanted, wanted / size))
