"""Error feedback, as in GPTQ: each input channel is rounded so as to make up for the errors of those before it.

A product's inputs vary together, so an error in one weight can be offset in others. With X the calibration inputs and
E the errors of a matrix, the error of the product is |X E'|^2. With X'X = U'U and U upper triangular, that is the sum
over the channels j of |U[j] E'|^2, in which channel j meets only later ones. So the channels are rounded from the last
to the first, and the most important come last.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.weights import Array

# Each channel's square is raised by this share, and by one more for each time that the channels outnumber the rows.
# That keeps the feedback from fitting correlations that only the samples have.
_LEAST_DAMPING = 0.1
_LEAST_SQUARE = 1e-3  # relative to the median channel. It is not 0, since calibration sees few tokens
_PANEL = 256  # channels that are factored at a time
_GROUP = 64  # channels that take the errors of all earlier groups in one product


@dataclass(frozen=True)
class Feedback:
    order_k: Array  # the channels, by rising importance
    shares_kk: Array  # in that order, above the diagonal: how much of a later channel's error each channel makes up for
    importance_k: Array  # in the matrix's order: the cost of what is left of an error in each channel

    @staticmethod
    def of(inputs_tk: Array) -> Feedback | None:
        """From rows of a product's input, which this overwrites. None if they show nothing."""
        rows, width = inputs_tk.shape
        squares_k = np.einsum("tk,tk->k", inputs_tk, inputs_tk, dtype=np.float64)
        if not np.median(squares_k):
            return None
        squares_k = np.maximum(squares_k, _LEAST_SQUARE * np.median(squares_k))
        order_k = np.argsort(squares_k, kind="stable")
        roots_k = np.sqrt(squares_k[order_k]).astype(np.float32)
        for row_k in inputs_tk:  # so that float32 holds the factor of any inputs
            row_k[:] = row_k[order_k] / roots_k
        factor_kk = _cholesky(inputs_tk, 1 + _LEAST_DAMPING + width / rows)
        factor_kk *= roots_k
        diagonal_k = factor_kk.diagonal().copy()
        factor_kk /= diagonal_k[:, None]
        importance_k = np.empty(width)
        importance_k[order_k] = np.square(diagonal_k, dtype=np.float64)
        return Feedback(order_k, factor_kk, importance_k)

    def rounded(self, weights_nk: Array, scales_of: Callable[[int], Array], lowest: int, highest: int) -> Array:
        """The integers for these weights. `scales_of` gives one channel's scale in each row, which is never 0."""
        errors_kn = np.ascontiguousarray(weights_nk.T[self.order_k], np.float32)  # a weight, until it is rounded
        numbers_kn = np.empty(errors_kn.shape, np.int8)
        for end in range(len(errors_kn), 0, -_GROUP):
            first = max(end - _GROUP, 0)
            wanted_gn = errors_kn[first:end] + self.shares_kk[first:end, end:] @ errors_kn[end:]
            for place in reversed(range(first, end)):
                channel = self.order_k[place]
                scales_n = scales_of(channel)
                wanted_n = wanted_gn[place - first]
                wanted_n += self.shares_kk[place, place + 1 : end] @ errors_kn[place + 1 : end]
                wanted_n /= scales_n
                numbers_kn[channel] = np.rint(wanted_n, out=wanted_n).clip(lowest, highest, out=wanted_n)
                errors_kn[place] -= wanted_n * scales_n
        return numbers_kn.T


def _cholesky(inputs_tk: Array, diagonal: float) -> Array:
    """The upper factor of X'X with this diagonal. numpy's own would take six times the memory."""
    width = inputs_tk.shape[1]
    factor_kk = np.zeros((width, width), np.float32)
    for first in range(0, width, _PANEL):
        own = slice(first, first + _PANEL)
        panel = inputs_tk[:, own].T @ inputs_tk[:, first:]
        np.fill_diagonal(panel, diagonal)
        panel -= factor_kk[:first, own].T @ factor_kk[:first, first:]
        factor_kk[own, first:] = np.linalg.inv(np.linalg.cholesky(panel[:, : len(panel)])) @ panel
    return factor_kk
