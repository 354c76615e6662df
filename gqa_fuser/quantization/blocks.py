"""Block-wise symmetric quantization in MatMulNBits' format: each block of a row is integers times one scale.

The scale is searched for. It may be negative, so that the largest weight can take the lowest integer, which has no
positive counterpart.
"""

from __future__ import annotations

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.quantization.error_feedback import Feedback

SMALLEST_BLOCK = 16  # of MatMulNBits
# The scales that are tried: each maps a block's largest weight this far beyond the lowest integer.
_STRETCHES = {4: (0.0, -1.5, -1.0, -0.6, -0.3, 0.3, 0.6, 0.9, 1.3, 1.8), 8: (0.0,)}
_PIECE = 2**17  # weights that are worked on at a time, so that they stay in the processor's cache
_FEEDBACK_PIECE = 2**24  # with error feedback, which takes a step in Python for each channel of a piece
# The range of a matrix's largest scale in which float16 loses nothing that matters of it or of the smaller ones.
_HALF_SCALES = (2.0**-16, 2.0**15)
_NO_SCALE = np.float32(2.0**100)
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


@dataclass(frozen=True)
class Inputs:
    """What calibration has seen of the inputs of a matrix."""

    importance_k: Array | None = None  # the cost of an error in each channel
    feedback: Feedback | None = None


def quantize(weights_nk: Array, inputs: Inputs, bits: int, block_size: int, scales_type: int) -> tuple[Array, Array]:
    """Quantize a matrix to packed bytes and float32 scales, which `scales_type` holds exactly.

    In place of float32, that is float16 if the scales are in its range.
    """
    rows, width = weights_nk.shape
    importance_bk = _in_blocks(_normalized(inputs.importance_k, width)[None], block_size)[0]

    def search(own: slice) -> Array:
        return _best_scales(_in_blocks(weights_nk[own], block_size), importance_bk, bits)

    def nearest(own: slice) -> Array:
        return _packed(_whole_numbers(_in_blocks(weights_nk[own], block_size), _reciprocal(scales_nb[own]), bits), bits)

    def with_feedback(own: slice) -> Array:
        assert inputs.feedback
        # A block of zeros keeps them, since any error is as nothing beside this scale.
        scales_bn = np.ascontiguousarray(np.where(_reciprocal(scales_nb[own]), scales_nb[own], _NO_SCALE).T)
        limit = zero_point(bits)
        numbers_nk = inputs.feedback.rounded(weights_nk[own], lambda k: scales_bn[k // block_size], -limit, limit - 1)
        return _packed(_in_blocks(numbers_nk, block_size), bits)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        scales_nb = _as_stored(np.concatenate(list(pool.map(search, _pieces(rows, width, _PIECE)))), scales_type)
        if inputs.feedback:  # whose products use all cores by themselves
            return np.concatenate([with_feedback(own) for own in _pieces(rows, width, _FEEDBACK_PIECE)]), scales_nb
        return np.concatenate(list(pool.map(nearest, _pieces(rows, width, _PIECE)))), scales_nb


def _pieces(rows: int, width: int, weights: int) -> list[slice]:
    count = max(weights // width, 1)
    return [slice(first, first + count) for first in range(0, rows, count)]


def _as_stored(scales: Array, dtype: int) -> Array:
    lowest, highest = _HALF_SCALES
    if dtype == TensorProto.FLOAT and lowest <= np.abs(scales).max() <= highest:
        dtype = TensorProto.FLOAT16
    return scales.astype(numpy_type(dtype)).astype(np.float32)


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
