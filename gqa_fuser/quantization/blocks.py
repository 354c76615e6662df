"""Block-wise symmetric quantization in MatMulNBits' format: each block of a row is integers times one scale.

The scale is searched for. It may be negative, so that the largest weight can take the lowest integer, which has no
positive counterpart.
"""

from __future__ import annotations

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gqa_fuser.graph.weights import Array

SMALLEST_BLOCK = 16  # of MatMulNBits
# The scales that are tried: each maps a block's largest weight this far beyond the lowest integer.
_STRETCHES = {4: (0.0, -1.5, -1.0, -0.6, -0.3, 0.3, 0.6, 0.9, 1.3, 1.8), 8: (0.0,)}
_PIECE = 2**17  # weights that are worked on at a time, so that they stay in the processor's cache
_LEAST_IMPORTANCE = 1e-3  # relative to the median channel. It is not 0, since calibration sees few tokens


def packed_shape(rows: int, width: int, bits: int, block_size: int) -> tuple[int, int, int]:
    return rows, math.ceil(width / block_size), block_size * bits // 8


def zero_point(bits: int) -> int:
    """What is added to each integer to store it. This is the operators' default."""
    return 1 << (bits - 1)


def byte_values(bits: int) -> Array:
    """For each value of a byte, the integers that it stands for."""
    stored = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (2**bits - 1)
    return np.asarray(stored - zero_point(bits), np.float32)


def quantize(weights_nk: Array, importance_k: Array | None, bits: int, block_size: int) -> tuple[Array, Array]:
    """Quantize a matrix to packed bytes and scales. `importance_k` is the cost of an error in each input channel."""
    rows, width = weights_nk.shape
    shape = packed_shape(rows, width, bits, block_size)
    packed = np.empty(shape, np.uint8)
    scales = np.empty(shape[:2], np.float32)
    importance_bk = _in_blocks(_normalized(importance_k, width)[None], block_size)[0]
    count = max(_PIECE // width, 1)

    def fill(first: int) -> None:
        own = slice(first, first + count)
        blocks_nbk = _in_blocks(weights_nk[own], block_size)
        scales[own] = _best_scales(blocks_nbk, importance_bk, bits)
        packed[own] = _packed(_whole_numbers(blocks_nbk, _reciprocal(scales[own]), bits), bits)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(0, rows, count)))
    return packed, scales


def _normalized(importance_k: Array | None, width: int) -> Array:
    if importance_k is None or not np.isfinite(importance_k).all() or not np.median(importance_k):
        return np.ones(width)
    return np.asarray(np.maximum(importance_k / np.median(importance_k), _LEAST_IMPORTANCE))


def _in_blocks(values_nk: Array, block_size: int) -> Array:
    rows, width = values_nk.shape
    padded = np.zeros((rows, width + -width % block_size), np.float32)
    padded[:, :width] = values_nk
    return padded.reshape(rows, -1, block_size)


def _reciprocal(values: Array) -> Array:
    is_usable = np.abs(values) > np.finfo(np.float32).tiny * 2**8
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=is_usable))


def _whole_numbers(blocks_nbk: Array, factors_nb: Array, bits: int) -> Array:
    numbers_nbk = blocks_nbk * factors_nb[..., None]
    np.rint(numbers_nbk, out=numbers_nbk)
    return np.asarray(np.clip(numbers_nbk, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=numbers_nbk))


def _best_scales(blocks_nbk: Array, importance_bk: Array, bits: int) -> Array:
    """The scale of each block. Least squares give a scale for each candidate rounding, and the least error wins."""
    largest_nb = np.take_along_axis(blocks_nbk, np.abs(blocks_nbk).argmax(axis=2)[..., None], axis=2)[..., 0]
    weighted_nbk = blocks_nbk * importance_bk
    best_nb = np.zeros_like(largest_nb)
    most_explained_nb = np.zeros_like(largest_nb)
    for stretch in _STRETCHES[bits]:
        numbers_nbk = _whole_numbers(blocks_nbk, -(2 ** (bits - 1) + stretch) * _reciprocal(largest_nb), bits)
        overlap_nb = np.einsum("nbk,nbk->nb", weighted_nbk, numbers_nbk)
        norm_nb = np.einsum("nbk,bk->nb", np.square(numbers_nbk, out=numbers_nbk), importance_bk)
        scales_nb = overlap_nb * _reciprocal(norm_nb)
        explained_nb = overlap_nb * scales_nb
        best_nb = np.where(explained_nb > most_explained_nb, scales_nb, best_nb)
        most_explained_nb = np.maximum(explained_nb, most_explained_nb)
    return best_nb


def _packed(numbers_nbk: Array, bits: int) -> Array:
    """Pack the integers into bytes, offset by the default zero point. With 4 bits, the first is the low nibble."""
    stored_nbk = (numbers_nbk + zero_point(bits)).astype(np.uint8)
    return stored_nbk if bits == 8 else np.asarray(stored_nbk[..., ::2] | (stored_nbk[..., 1::2] << 4))
