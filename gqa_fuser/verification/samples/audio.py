"""From the stored speech to what a model takes: a wave at its rate, or a log-mel spectrogram."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.weights import Array

STORED_RATE = 11000
STORED_LEVELS = 31  # on each side of zero, spaced by the mu-law
MU = 255
FRAMES_A_SECOND = 100

_WINDOWS_A_SECOND = 40
_LOUDNESS = 0.5
_DECADES = 8  # of power below the loudest, at which a spectrogram is cut off
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and has 27 mels for each further factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _MELS_A_NEPER = 1000, 15, 27 / np.log(6.4)


def decoded(codes: Array) -> Array:
    return np.asarray(_LOUDNESS * np.sign(codes) * np.expm1(np.abs(codes) / STORED_LEVELS * np.log1p(MU)) / MU)


def resampled(wave: Array, factor: float) -> Array:
    """The wave with so many times as many samples."""
    return np.asarray(np.fft.irfft(np.fft.rfft(wave), max(round(len(wave) * factor), 2)) * factor)


def fitted(wave: Array, length: int) -> Array:
    """The wave, cut or followed by silence."""
    return np.pad(wave[:length], (0, max(length - len(wave), 0)))


def log_mel(wave: Array, rate: int, bands: int, frames: int) -> Array:
    """The decimal logarithm of the power in each band, as [bands, frames]. Silence fills the frames after the wave."""
    hop, width = max(rate // FRAMES_A_SECOND, 1), max(rate // _WINDOWS_A_SECOND, 2)
    padded = np.pad(fitted(wave, frames * hop), width // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, width)[::hop][:frames]
    power = np.square(np.abs(np.fft.rfft(windows * np.hanning(width + 1)[:-1])))
    logarithms = np.log10(np.maximum(_mel_filters(rate, width, bands) @ power.T, 1e-10))
    return np.asarray(np.maximum(logarithms, logarithms.max() - _DECADES))


def _mel_filters(rate: int, width: int, bands: int) -> Array:
    """Triangles of equal area, as [bands, frequencies]."""
    mels = np.linspace(0, _KNEE_MELS + np.log(rate / 2 / _KNEE_HERTZ) * _MELS_A_NEPER, bands + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_A_NEPER))
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.fft.rfftfreq(width, 1 / rate)
    triangles = np.maximum(np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)), 0)
    return np.asarray(triangles * 2 / (high - low))
