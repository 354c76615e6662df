"""A scale for each channel of a cache, from the keys and values that calibration left in it."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import AttentionBlock

_HEADROOM = 1.25  # for values that are larger than any of the few that were seen
_CLIPS = np.linspace(0.4, _HEADROOM, 18)  # of the largest value. With 4 bits, resolution is worth some clipping
_LEAST_SCALE = 1e-8


def key_scales(keys_bgtd: Array, bits: int, block: AttentionBlock) -> Array:
    """A later position turns a pair of channels further, so each counts as large as the pair's length can be."""
    if block.rotary is None and not block.rotary_left:
        return value_scales(keys_bgtd, bits)
    size = keys_bgtd.shape[-1]
    if block.rotary is None:  # the rotary is not proven, so any two channels may be a pair
        largest_g1 = np.abs(keys_bgtd).max(axis=(0, 2, 3))[:, None]
        return _scales(np.repeat(largest_g1 * np.sqrt(2), size, axis=1), bits)
    dims = block.rotary.dims
    turning = np.arange(dims)
    partners = turning ^ 1 if block.rotary.interleaved else (turning + dims // 2) % dims
    reach_bgtd = np.abs(keys_bgtd)
    reach_bgtd[..., :dims] = np.hypot(keys_bgtd[..., :dims], keys_bgtd[..., partners])
    return value_scales(reach_bgtd, bits)


def value_scales(values_bgtd: Array, bits: int) -> Array:
    largest_gd = np.abs(values_bgtd).max(axis=(0, 2))
    if bits == 8:
        return _scales(largest_gd * _HEADROOM, bits)
    candidates_cgd = np.stack([_scales(largest_gd * clip, bits) for clip in _CLIPS])
    errors_cgd = np.stack([_error(values_bgtd, scales_gd, bits) for scales_gd in candidates_cgd])
    return np.asarray(np.take_along_axis(candidates_cgd, errors_cgd.argmin(axis=0)[None], axis=0)[0])


def whole_numbers(values_bgtd: Array, scales_gd: Array, bits: int) -> Array:
    """As the kernel rounds them."""
    return np.asarray(np.rint(values_bgtd / scales_gd[:, None]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def _scales(limits_gd: Array, bits: int) -> Array:
    return np.asarray(np.maximum(limits_gd / (2 ** (bits - 1) - 1), _LEAST_SCALE), np.float32)


def _error(values_bgtd: Array, scales_gd: Array, bits: int) -> Array:
    restored_bgtd = whole_numbers(values_bgtd, scales_gd, bits) * scales_gd[:, None]
    return np.asarray(np.square(restored_bgtd - values_bgtd).sum(axis=(0, 2)))
