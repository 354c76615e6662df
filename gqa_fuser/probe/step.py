"""One forward pass of a decoder, as far as anything but the tokens and the cache is concerned."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.limits import MAX_ELEMENTS
from gqa_fuser.probe.fact import Shape
from gqa_fuser.probe.roles import BATCH, NEW, PAST, Roles
from gqa_fuser.probe.size import Size, product, substitute, symbols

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

    def feed(self, roles: Roles, tensor: Tensor) -> Array:
        """The value of a model input. Tokens, caches and unknown inputs are zeros."""
        fact = roles.facts[tensor]
        dtype = numpy_type(fact.dtype or 1)
        if tensor is roles.mask:
            return self.mask.astype(dtype)
        shape = self.shape(fact.shape or ())
        if tensor is roles.positions:
            # Planes of positions, as for the rows and columns of an image, must not pass for each other.
            rows = self.positions[: shape[-2]] + np.arange(np.prod(shape[:-2], dtype=int)).reshape(*shape[:-2], 1, 1)
            return np.ascontiguousarray(np.broadcast_to(rows, shape), dtype)
        if tensor is roles.branch:
            return np.full(shape, self.past > 0)
        if fact.shape == (roles.new,) and dtype.kind == "i":  # the cache slots of the new tokens
            return np.arange(self.past, self.total, dtype=dtype)
        return np.zeros(shape, dtype)


class TooLarge(InputError):
    """A probe would need a tensor over the limit."""
