"""Made-up values for inputs that are no text: synthetic speech, drawn images and, for want of either, noise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

import numpy as np

from gqa_fuser.analysis.declarations import Declaration, Dim, declarations
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config, number, truth
from gqa_fuser.files.json_file import entry
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import checked_shape
from gqa_fuser.verification.samples import audio
from gqa_fuser.verification.samples.passages import CALIBRATION, HELD_OUT

SPEECH = "synthetic speech"
IMAGES = "drawn images"
NOISE = "noise"

_SPEEDS = (1.0, 0.92)  # of a row's voice, and with that its pitch
_RATE = 16000
_SIDE = 224  # of an image, if no file gives it
_GRID = 16  # patches along each side of an image that comes cut up
_OPEN_SIZE = 32  # of an axis of noise
_SHAPES = 24  # in a drawn image


class Signals:
    """Makes up one graph's inputs, a row at a time. `made_up` collects what kinds they are."""

    def __init__(self, facts: Facts, config: Config, is_held_out: bool) -> None:
        self._declared = declarations(facts.index)
        self._is_held_out = is_held_out
        self._random = np.random.default_rng(is_held_out)
        processor: dict[str, Any] = {}
        with suppress(InputError):  # the values are then a little less like real ones
            processor = config.read("preprocessor_config.json") or {}
        entries = config.entries
        self._files = [
            processor,
            *(entries.get(part) for part in ("encoder", "vision_config", "audio_config")),
            entries,
        ]
        self.made_up: dict[str, None] = {}

    def is_audio(self, tensor: Tensor) -> bool:
        declared = self._declared[tensor]
        is_wave = declared.rank == 2 and self._count("sampling_rate") is not None
        return declared.dtype in FLOATS and (is_wave or self._mel_axis(declared) is not None)

    def is_image(self, tensor: Tensor) -> bool:
        declared = self._declared[tensor]
        is_planar = len(declared.dims) in (4, 5) and (
            declared.dims[-3] in (1, 3) or not isinstance(declared.dims[-3], int)
        )
        return declared.dtype in FLOATS and is_planar

    def said(self, row: int) -> str:
        """The words of that row's speech."""
        spoken = (HELD_OUT if self._is_held_out else CALIBRATION).spoken
        return " ".join(spoken[place] for place in _turns(len(spoken), row))

    def inputs(self, row: int, given: Mapping[str, Array]) -> dict[str, Array]:
        """A value for each input, with those that are given. Integers are taken for masks of the floats."""
        values = dict(given)
        for tensor, declared in self._declared.items():
            if tensor.name not in values and declared.dtype in FLOATS:
                values[tensor.name] = self.floats(tensor, row)
        sizes = {
            dim: size
            for tensor, declared in self._declared.items()
            for dim, size in zip(declared.dims, np.shape(values.get(tensor.name, 0)), strict=False)
        }
        largest = max((array.shape for array in values.values()), key=math.prod, default=())
        rest = {tensor.name: declared for tensor, declared in self._declared.items() if tensor.name not in values}
        if not values:
            self.made_up[NOISE] = None
        return values | {name: self._integers(declared, sizes, largest) for name, declared in rest.items()}

    def floats(self, tensor: Tensor, row: int) -> Array:
        declared = self._declared[tensor]
        if self.is_audio(tensor):
            kind, values = SPEECH, self._speech(declared, row)
        elif self.is_image(tensor):
            kind, values = IMAGES, self._images(declared)
        else:
            likely = (_GRID**2, _OPEN_SIZE) if self._has_grid else (1, *[_OPEN_SIZE] * len(declared.dims))
            kind, values = NOISE, self._random.standard_normal(_shape(declared.dims, likely))
        self.made_up[kind] = None
        return values.astype(np.float32)

    @property
    def _has_grid(self) -> bool:
        """True for a tower that takes a list of patches, and the frames, rows and columns that they come from."""
        return any(map(_is_grid, self._declared.values()))

    def _integers(self, declared: Declaration, sizes: Mapping[Dim, int], of_floats: tuple[int, ...]) -> Array:
        if _is_grid(declared):
            return np.array([[1, _GRID, _GRID]])
        rank = len(declared.dims)
        if len(of_floats) >= 4 and rank == len(of_floats) - 1:  # an entry for each pixel
            of_floats = (*of_floats[:-3], *of_floats[-2:])
        elif len(of_floats) == 3 and rank == 2:  # or for each frame
            of_floats = (of_floats[0], max(of_floats[1:]))
        likely = [
            sizes.get(dim, size) if dim else size
            for dim, size in zip(declared.dims, (*of_floats, *[1] * rank), strict=False)
        ]
        return np.ones(_shape(declared.dims, likely), np.int64)

    def _mel_axis(self, declared: Declaration) -> int | None:
        """1 for [rows, bands, frames], and 2 for [rows, frames, bands]."""
        bands = self._count("num_mel_bins") or self._count("feature_size")
        if declared.rank != 3 or bands is None or bands == 1:
            return None
        return next((axis for axis in (1, 2) if declared.dims[axis] == bands), None if _is_fixed(declared) else 1)

    def _speech(self, declared: Declaration, row: int) -> Array:
        rate = min(self._count("sampling_rate") or _RATE, 3 * _RATE)
        with resources.files(__package__).joinpath("speech.npz").open("rb") as file, np.load(file) as stored:
            clips = [stored[name] for name in stored if name.startswith("held_out") == self._is_held_out]
        codes = np.concatenate([clips[place] for place in _turns(len(clips), row)])
        wave = audio.resampled(audio.decoded(codes), rate / audio.STORED_RATE / _SPEEDS[row % len(_SPEEDS)])
        axis = self._mel_axis(declared)
        if axis is None:
            shape = _shape(declared.dims, (1, len(wave)))
            is_normalized = truth(entry(self._files[0], "do_normalize"))
            return np.broadcast_to(audio.fitted(wave / wave.std() if is_normalized else wave, shape[1]), shape)
        bands = self._count("num_mel_bins") or self._count("feature_size") or 1
        frames = self._count("nb_max_frames") or len(wave) * audio.FRAMES_A_SECOND // rate
        shape = _shape(declared.dims, (1, bands, frames) if axis == 1 else (1, frames, bands))
        mel_ft = audio.log_mel(wave, rate, bands, frames=shape[3 - axis])
        if axis == 1:  # Whisper's scale. Models that take the frames first normalize each clip instead
            return np.broadcast_to((mel_ft + 4) / 4, shape)
        return np.broadcast_to(((mel_ft - mel_ft.mean()) / mel_ft.std()).T, shape)

    def _images(self, declared: Declaration) -> Array:
        likely = (*[1] * (len(declared.dims) - 3), self._count("num_channels") or 3, *self._image_size())
        shape = _shape(declared.dims, likely)
        drawn = [_drawing(self._random, *shape[-3:]) for _ in range(math.prod(shape[:-3]))]
        mean, deviation = (self._by_channel(key, shape[-3]) for key in ("image_mean", "image_std"))
        return np.asarray((np.reshape(drawn, shape) - mean) / deviation)

    def _image_size(self) -> tuple[int, int]:
        """Height and width. The model's own size comes first, since a processor's may be that of a sheet of tiles."""
        for size in (*self._entries("image_size"), *self._entries("crop_size"), *self._entries("size")):
            if isinstance(size, dict):
                size = [size.get(side) or size.get("shortest_edge") for side in ("height", "width")]
            sides = [_positive(side) for side in (size if isinstance(size, list) else [size, size])]
            if len(sides) == 2 and sides[0] and sides[1]:
                return sides[0], sides[1]
        return _SIDE, _SIDE

    def _by_channel(self, key: str, channels: int) -> Array | float:
        """The processor's mean or deviation. The default maps pixels to the range from -1 to 1."""
        listed = entry(self._files[0], key)
        values = [number(each) or 0.0 for each in listed] if isinstance(listed, list) else []
        return np.reshape(values, (-1, 1, 1)) if len(values) == channels and all(values) else 0.5

    def _count(self, key: str) -> int | None:
        return next(filter(None, map(_positive, self._entries(key))), None)

    def _entries(self, key: str) -> Iterator[object]:
        return (entry(file, key) for file in self._files)


def _positive(value: object) -> int | None:
    return Config(entries={"": value}).count("")


def _turns(count: int, row: int) -> list[int]:
    """The order in which a row says the sentences."""
    return [(row + place) % count for place in range(count)]


def _is_grid(declared: Declaration) -> bool:
    return declared.dtype not in FLOATS and declared.rank == 2 and declared.dims[1] == 3


def _is_fixed(declared: Declaration) -> bool:
    return any(isinstance(dim, int) for dim in declared.dims[1:])


def _shape(dims: tuple[Dim, ...], likely: Sequence[int]) -> tuple[int, ...]:
    """The declared sizes, with the likely ones where those are open."""
    sizes = (*likely, *[1] * len(dims))
    return checked_shape(tuple(dim if isinstance(dim, int) else size for dim, size in zip(dims, sizes, strict=False)))


def _drawing(random: np.random.Generator, channels: int, height: int, width: int) -> Array:
    """An image from 0 to 1 with a photograph's statistics: shaded ellipses that hide each other, and a fine texture."""
    y, x = np.linspace(0, 1, height)[:, None], np.linspace(0, 1, width)

    def shade() -> Array:
        colour = random.uniform(0.1, 0.9) + random.normal(0, 0.12, (channels, 1, 1))
        return np.asarray(colour + random.normal(0, 0.2) * (y - 0.5) + random.normal(0, 0.2) * (x - 0.5))

    image = shade()
    for radius in np.geomspace(0.4, 0.02, _SHAPES):
        (top, left), stretch = random.uniform(size=2), random.uniform(0.5, 2)
        image = np.where(np.hypot((y - top) * stretch, (x - left) / stretch) < radius, shade(), image)
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(random.standard_normal((height, width))) / np.maximum(frequencies, 1 / height)
    texture = np.fft.irfft2(spectrum, (height, width))
    return np.asarray(np.clip(image + 0.05 * texture / (texture.std() or 1), 0, 1))
