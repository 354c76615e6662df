"""One forward pass of a decoder, as far as anything but the tokens and the cache is concerned."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import TensorProto

from gqa_fuser.errors import InputError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import BATCH, NEW, PAST, Role, lengths_in
from gqa_fuser.facts.size import Size, substitute, symbols
from gqa_fuser.facts.tensor_info import Shape
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.limits import MAX_ELEMENTS
from gqa_fuser.graph.weights import Array, numpy_type

# Where a token's position comes from: the model's input, its slot in the cache, or the unpadded tokens before it.
Positions = Literal["input", "slots", "tokens"]

Sizes = Sequence[tuple[int, int, int]]  # each is batch, new and past
MASK_SIZES: Sizes = ((4, 13, 0), (4, 1, 12), (4, 5, 9), (1, 1, 0), (2, 2, 1))

_SHORTEST_PADDED = 3
_SHARE_UNPADDED = 0.6
_MASK_VALUES = (2, 3, 1, -1)
_OTHER = 4  # the value of any other symbol, such as the length of an encoder's output


@dataclass(frozen=True)
class Step:
    mask: Array  # [batch, past + new]
    positions: Array  # [batch, new]

    @staticmethod
    def of(mask: Array, new: int) -> Step:
        """With positions as generation loops make them: counting the unpadded tokens."""
        return Step(mask, np.maximum((mask != 0).cumsum(axis=1) - 1, 0)[:, -new:])

    @staticmethod
    def plain(batch: int, new: int, past: int) -> Step:
        return Step.of(np.ones((batch, past + new), np.int64), new)

    @property
    def batch(self) -> int:
        return int(self.mask.shape[0])

    @property
    def new(self) -> int:
        return int(self.positions.shape[1])

    @property
    def total(self) -> int:
        return int(self.mask.shape[1])

    @property
    def past(self) -> int:
        return self.total - self.new

    @property
    def valid(self) -> Array:
        """[batch, new]: which new tokens are not padding."""
        return np.asarray(self.mask[:, self.past :] != 0)

    @property
    def gaps(self) -> Array:
        """[batch]: how many times padding is followed by a token."""
        unpadded = self.mask != 0
        return np.asarray((unpadded[:, 1:] & ~unpadded[:, :-1]).sum(axis=1))

    def revalued(self) -> Step:
        """With other numbers than 1 for the unpadded tokens, to show whether more than "not 0" matters."""
        values_t = np.resize(_MASK_VALUES, self.total)
        return Step(self.mask * values_t, self.positions)

    def paddings(self) -> Iterator[Step]:
        """Steps of the same sizes whose rows are padded on the left, on the right, in the middle and at random."""
        total = self.total
        if total < _SHORTEST_PADDED:
            return
        kinds = np.ones((4, total), np.int64)
        left, right, middle, scattered = kinds
        left[: total // 3] = 0
        right[total - total // 4 - 1 :] = 0
        middle[total // 2 : total // 2 + 2] = 0
        scattered[:-1] = np.random.default_rng(total).random(total - 1) < _SHARE_UNPADDED
        for first in range(0, len(kinds), self.batch):
            rows = np.arange(first, first + self.batch) % len(kinds)
            yield Step.of(kinds[rows], self.new)

    def size(self, size: Size) -> int:
        """Every cache is as long as the past."""
        if isinstance(size, int):
            return size
        values: dict[str, Size] = dict.fromkeys(symbols(size), _OTHER)
        values |= dict.fromkeys(lengths_in(size), self.past)
        values |= {BATCH: self.batch, NEW: self.new, PAST: self.past}
        number = substitute(size, values)
        assert isinstance(number, int)
        return number

    def shape(self, shape: Shape) -> tuple[int, ...]:
        """Raises if such a tensor would be over the limit."""
        return checked_shape(tuple(_OTHER if dim is None else self.size(dim) for dim in shape))

    def feed(self, facts: Facts, tensor: Tensor) -> Array:
        """The value of a model input. Tokens, states and unknown inputs are zeros."""
        role = facts.signature.roles[tensor]
        dtype = numpy_type(facts[tensor].dtype or TensorProto.FLOAT)
        if role is Role.MASK:
            return self.mask.astype(dtype)
        if role is Role.SLOTS:
            return np.arange(self.past, self.total, dtype=dtype)
        shape = self.shape(facts[tensor].shape or ())
        if role is Role.POSITIONS:
            return self._planes(shape).astype(dtype, order="C")
        if role is Role.BRANCH:
            return np.full(shape, self.past > 0)
        if role is Role.ENCODER_MASK:
            return np.ones(shape, dtype)
        return np.zeros(shape, dtype)

    def _planes(self, shape: tuple[int, ...]) -> Array:
        """Planes of positions, as for the rows and columns of an image, must not pass for each other."""
        *planes, rows, _ = shape
        offsets = np.arange(math.prod(planes)).reshape(*planes, 1, 1)
        return np.broadcast_to(self.positions[:rows] + offsets, shape)


def checked_shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(dims) > MAX_ELEMENTS:
        raise TooLarge(
            f"Checking this model needs a tensor of shape {list(dims)}, over the limit of {MAX_ELEMENTS:,} "
            "elements. Export it with dynamic batch and sequence axes."
        )
    return dims


class TooLarge(InputError):
    """A probe would need a tensor over the limit."""
