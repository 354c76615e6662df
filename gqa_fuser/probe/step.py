"""One forward pass of a decoder, as far as anything but the tokens and the cache is concerned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.facts.signature import BATCH, NEW, PAST, Signature
from gqa_fuser.facts.size import Size, product, substitute, symbols
from gqa_fuser.facts.tensor_info import Shape
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.limits import MAX_ELEMENTS
from gqa_fuser.graph.weights import Array, numpy_type

Sizes = Sequence[tuple[int, int, int]]  # each is batch, new and past
MASK_SIZES: Sizes = ((4, 13, 0), (4, 1, 12), (4, 5, 9), (1, 1, 0), (2, 2, 1))

_SHORTEST_PADDED = 3
_SHARE_UNPADDED = 0.6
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
        if not isinstance(size, int):
            size = substitute(size, {BATCH: self.batch, NEW: self.new, PAST: self.past})
        if not isinstance(size, int):
            size = substitute(size, dict.fromkeys(symbols(size), _OTHER))
        assert isinstance(size, int)
        return size

    def shape(self, shape: Shape) -> tuple[int, ...]:
        """Raises if such a tensor would be over the limit."""
        dims = tuple(self.size(_OTHER if dim is None else dim) for dim in shape)
        if self.size(product(dims)) > MAX_ELEMENTS:
            raise TooLarge(
                f"Checking this model needs a tensor of shape {list(dims)}, over the limit of {MAX_ELEMENTS:,} "
                "elements. Export it with dynamic batch and sequence axes."
            )
        return dims

    def feed(self, signature: Signature, tensor: Tensor) -> Array:
        """The value of a model input. Tokens, caches and unknown inputs are zeros."""
        info = signature.facts[tensor]
        dtype = numpy_type(info.dtype or 1)
        if tensor is signature.mask:
            return self.mask.astype(dtype)
        shape = self.shape(info.shape or ())
        if tensor is signature.positions:
            # Planes of positions, as for the rows and columns of an image, must not pass for each other.
            rows = self.positions[: shape[-2]] + np.arange(np.prod(shape[:-2], dtype=int)).reshape(*shape[:-2], 1, 1)
            return np.ascontiguousarray(np.broadcast_to(rows, shape), dtype)
        if tensor is signature.branch:
            return np.full(shape, self.past > 0)
        if info.shape == (signature.new,) and dtype.kind == "i":  # the cache slots of the new tokens
            return np.arange(self.past, self.total, dtype=dtype)
        return np.zeros(shape, dtype)


class TooLarge(InputError):
    """A probe would need a tensor over the limit."""
