"""Symmetric quantization to int8 with a scale for each output, such that no integer kernel saturates.

On x86 without VNNI, onnxruntime multiplies unsigned activations by signed weights with vpmaddubsw. That instruction
adds the products of inputs 2i and 2i + 1 in 16 bits, and clamps the sum without any error. An activation is at most
255, so the sum fits if neither weight, nor the sum of the two, is beyond 128.
"""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.weights import Array

LARGEST = 127  # the magnitude of the largest integer, in a weight and in an activation
ZERO_POINT = 128  # of the activations, which are unsigned since only that kernel is fast on x86
MOST_INPUTS = (2**31 - 1) // (2 * ZERO_POINT * LARGEST)  # with more, a sum might not fit the kernel's 32 bits

_PIECE = 2**17  # weights that are worked on at a time, so that they stay in the processor's cache


def quantize_rows(weights_nk: Array, factors_k: Array) -> tuple[Array, Array]:
    """The integers, and each row's scale, of a matrix whose columns are first multiplied by these factors."""
    rows, width = weights_nk.shape
    integers_nk = np.empty((rows, width), np.int8)
    scales_n = np.empty(rows, np.float32)
    count = max(_PIECE // width, 1)
    for first in range(0, rows, count):
        own = slice(first, first + count)
        values_nk = weights_nk[own] * factors_k.astype(np.float64)
        steps_n = _extent(values_nk) / LARGEST
        integers_nk[own] = np.rint(values_nk / np.where(steps_n, steps_n, 1)[:, None])
        scales_n[own] = steps_n
    return integers_nk, scales_n


def _extent(values_nk: Array) -> Array:
    """Each row's largest magnitude, of a weight or of a pair's sum. Rounding can then raise a sum from 127 to 128.

    With an odd width the kernel pairs the last weight with a zero.
    """
    sums_np = values_nk[:, :-1:2] + values_nk[:, 1::2]
    return np.asarray(np.maximum(np.abs(values_nk).max(axis=1), np.abs(sums_np).max(axis=1, initial=0)))
