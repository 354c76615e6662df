"""Which float32 constants half precision can hold, and how a weight is stored small for a node that stays wide."""

from __future__ import annotations

import functools
import math
from enum import Enum, auto

import ml_dtypes
import numpy as np
from onnx import TensorProto

from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array, Weights, is_stub, numpy_type
from gqa_fuser.quantization.half_ranges import MASK_VALUE


class Fit(Enum):
    FITS = auto()
    MASK = auto()  # it has values beyond the range, which may stand for infinity
    OUTSIDE = auto()  # it is a weight with a value that is too large, or with all its values too small


class Constants:
    """Each large constant is read once, a piece at a time."""

    def __init__(self, store: Weights, dtype: int) -> None:
        self._store = store
        limits = ml_dtypes.finfo(numpy_type(dtype))
        self.largest = float(limits.max)
        self._smallest = float(limits.smallest_normal)
        self.fit = functools.cache(self._fit)

    def _fit(self, tensor: Tensor) -> Fit:
        stored = tensor.weight
        if stored is None or stored.data_type != TensorProto.FLOAT:
            return Fit.FITS
        lowest, highest = self._extremes(stored)
        peak = max(-lowest, highest)
        if peak > self.largest:
            is_mask = highest <= 0 or (highest <= self.largest and lowest <= MASK_VALUE)
            return Fit.MASK if is_mask or not is_stub(stored) else Fit.OUTSIDE
        return Fit.OUTSIDE if 0 < peak < self._smallest else Fit.FITS

    def _extremes(self, stored: TensorProto) -> tuple[float, float]:
        lowest = highest = 0.0
        pieces = (
            (np.frombuffer(each, np.float32) for each in self._store.blob(stored).pieces()) if is_stub(stored) else ()
        )
        for values in pieces or [self._store.array(stored)]:
            lowest, highest = min(lowest, float(values.min(initial=0))), max(highest, float(values.max(initial=0)))
        return lowest, highest

    def storage_factor(self, tensor: Tensor) -> float | None:
        """A power of two by which a matrix can be stored in half precision. None if there is none, or it is small.

        A node stays wide because some of its channels are very large, and their weights are then often very small. So
        each row and each column has to keep its precision.
        """
        stored = tensor.constant
        if stored is None or not is_stub(stored) or len(stored.dims) < 2 or self.fit(tensor) is Fit.MASK:
            return None
        values = self._store.array(stored).reshape(-1, stored.dims[-1])
        peaks = np.concatenate([np.maximum(values.max(axis), -values.min(axis)) for axis in (0, 1)])
        highest, lowest = float(peaks.max()), float(peaks.min(initial=np.inf, where=peaks > 0))
        if highest <= self.largest and lowest >= self._smallest:
            return 1.0
        if not highest / lowest < self.largest / self._smallest / 2:
            return None
        factor = power_of_two_below(self.largest / highest)
        return factor if max(factor, 1 / factor) < np.finfo(np.float32).max else None

    def narrowed(self, values: Array, factor: float) -> Array:
        """The values times the factor. A mask's are clipped to the range, and any other constant's are within it."""
        values = values if factor == 1 else values * np.float32(factor)
        is_within = -self.largest <= values.min(initial=0) and values.max(initial=0) <= self.largest
        return values if is_within else np.asarray(values.clip(-self.largest, self.largest))


def power_of_two_below(number: float) -> float:
    """The largest that is not above the number. Multiplying by it rounds nothing."""
    return float(2.0 ** math.floor(math.log2(number)))
