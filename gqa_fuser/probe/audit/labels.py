"""Labels: 64-bit hashes of how each element of a tensor is computed.

Elements with equal labels are equal for all inputs, and those with opposite labels are opposite. A short axis of fixed
length is *kept*, with a label for each index. Any other is *collapsed* to one label, and then labels compare only
elements at the same index along that axis.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Iterable

import numpy as np

from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.graph.weights import Array

_LONGEST_AXIS = 1024  # no head has more channels
_MOST_LABELS = 2**22  # in one tensor; this bounds the memory
_MIXERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # the constants of SplitMix64
_MIXER_SHIFT = 31


def is_kept(dim: object) -> bool:
    return isinstance(dim, int) and dim <= _LONGEST_AXIS


def label_shape(shape: Shape) -> tuple[int, ...]:
    dims = tuple(dim if is_kept(dim) else 1 for dim in shape)
    if math.prod(dims) > _MOST_LABELS:
        raise ValueError("too many labels")
    return dims


def mixed(labels: Array) -> Array:
    """Hash each label. The labels of x and of -x give unrelated results."""
    flat = np.ravel(labels)
    for mixer in _MIXERS:
        flat = (flat ^ (flat >> np.uint64(_MIXER_SHIFT))) * np.uint64(mixer) + np.uint64(1)
    return flat.reshape(np.shape(labels))


def odd(labels: Array) -> Array:
    """Hash each label with an odd function: f(-x) = -f(x)."""
    return np.asarray(mixed(labels) - mixed(-labels))


def even(labels: Array) -> Array:
    """Hash each label with an even function: f(-x) = f(x)."""
    return np.asarray(mixed(labels) + mixed(-labels))


def salt(key: Hashable) -> Array:
    """A factor that sets labels apart from those made with another key."""
    return mixed(np.array(hash(key), np.int64).astype(np.uint64)) | np.uint64(1)


def distinct(key: Hashable, dims: tuple[int, ...]) -> Array:
    """Fresh labels of this shape, of which no two are equal or opposite."""
    numbers = np.arange(math.prod(dims), dtype=np.uint64).reshape(dims)
    return mixed(numbers + salt(key)) | np.uint64(1)


def collapsed(labels: Array, axes: Iterable[int]) -> Array:
    for axis in axes:
        labels = (labels * _along(labels.ndim, axis, labels.shape[axis], "collapse")).sum(axis, keepdims=True)
    return labels


def spread(labels: Array, axis: int, length: int) -> Array:
    """Widen a collapsed axis to `length` labels that all differ."""
    return np.asarray(labels * _along(labels.ndim, axis, length, "spread"))


def _along(rank: int, axis: int, length: int, key: str) -> Array:
    dims = [1] * rank
    dims[axis] = length
    return distinct((key, axis % rank - rank), tuple(dims))


def broadcast(labels: Array, shape: Shape, wanted: Shape) -> Array:
    """The labels of a tensor of `shape`, when it is broadcast to `wanted`."""
    dims = label_shape(wanted)
    for axis in range(-len(shape), 0):
        if labels.shape[axis] > dims[axis]:
            labels = collapsed(labels, [axis])
        elif not is_kept(shape[axis]) and dims[axis] > 1:
            labels = spread(labels, axis, dims[axis])
    return np.broadcast_to(labels, dims)


def of_numbers(array: Array) -> Array:
    """The labels of a constant."""
    if all(map(is_kept, array.shape)):
        numbers = np.asarray(array, np.float64)
        return np.asarray(mixed(_bits(0.0 + numbers)) - mixed(_bits(0.0 - numbers)))
    kept = [axis for axis, dim in enumerate(array.shape) if is_kept(dim)]
    lines = np.moveaxis(array, kept, range(len(kept)))
    labels = [_of_line(lines[index]) for index in np.ndindex(lines.shape[: len(kept)])]
    return np.array(labels, np.uint64).reshape(label_shape(array.shape))


def _bits(numbers: Array) -> Array:
    return np.asarray(numbers).view(np.uint64)


def _of_line(line: Array) -> int:
    numbers = line.astype(np.result_type(line.dtype, np.float32))
    return (_digest(0.0 + numbers) - _digest(0.0 - numbers)) % 2**64


def _digest(numbers: Array) -> int:
    return int.from_bytes(hashlib.sha256(numbers.tobytes()).digest())
