"""What the layers of one scope share: sizes, the mask in its several shapes, and positions. Each is built once."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnx import TensorProto

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.facts.signature import BATCH, NEW, PAST
from gqa_fuser.facts.size import Atom, Size, symbols, terms
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.passes.attention.block import Positions


class Inputs:
    """Sizes are int64 tensors of shape [1].

    With `cache` the past length is that input's. Without, it is the mask's width less the new tokens, which stays
    true when past and present are one buffer.
    """

    def __init__(self, builder: Builder, facts: Facts, scope: Scope, cache: Tensor | None) -> None:
        self.b, self.facts, self.signature, self.scope = builder, facts, facts.signature, scope
        self.past_size = facts.past(scope)
        self._cache = cache
        self._sizes: dict[Size, str] = {}

    def axis(self, tensor: Tensor | None, axis: int) -> str:
        return self.b.op("Gather", self.b.op("Shape", tensor), [axis])

    def can_build(self, sizes: Sequence[Size | None]) -> bool:
        return all(size is not None and symbols(size) <= {BATCH, NEW, PAST} for size in sizes)

    def size(self, size: Size) -> str:
        if size not in self._sizes:
            self._sizes[size] = self._build(size)
        return self._sizes[size]

    def scalar(self, size: Size) -> str:
        return self.b.along("Squeeze", self.size(size), [0])

    def shape(self, sizes: Sequence[Size]) -> Argument:
        fixed = [size for size in sizes if isinstance(size, int)]
        return fixed if len(fixed) == len(sizes) else self.b.op("Concat", *map(self.size, sizes), axis=0)

    def _build(self, size: Size) -> str:
        if isinstance(size, int):
            return self.b.operand([size])
        if size == self.total and self.past_size != 0 and self._cache is None:
            return self.axis(self.signature.mask, 1)
        parts = []
        for monomial, coefficient in terms(size).items():
            factors = [*map(self._atom, monomial), *([self.size(coefficient)] * (coefficient != 1 or not monomial))]
            parts.append(functools.reduce(functools.partial(self.b.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.b.op, "Add"), parts)

    def _atom(self, atom: Atom) -> str:
        b = self.b
        if atom.function:
            first, second = map(self.size, atom.arguments)
            if atom.function == "floordiv":
                return b.op("Div", b.op("Sub", first, b.op("Mod", first, second)), second)
            return b.op("Where", b.op("Less" if atom.function == "min" else "Greater", first, second), first, second)
        if atom.name != PAST:
            return self.axis(self.signature.tokens, 0 if atom.name == BATCH else 1)
        if self._cache:
            return self.axis(self._cache, self.signature.pasts[self._cache])
        return b.op("Sub", self.axis(self.signature.mask, 1), self.size(self.signature.new))

    @property
    def total(self) -> Size:
        return self.past_size + self.signature.new

    def ones(self, condition: Argument) -> str:
        return self.b.op("Cast", condition, to=TensorProto.INT64)

    def row_sums(self, x_bt: str) -> str:
        return self.b.along("ReduceSum", x_bt, [1], keepdims=0)

    def newest(self, x_bt: str) -> str:
        """The columns of the new tokens."""
        return self.b.op("Slice", x_bt, self.size(self.past_size), [ENDLESS], [1])

    @functools.cached_property
    def unpadded_bt(self) -> str:
        return self.b.op("Cast", self.signature.mask, to=TensorProto.BOOL)

    @functools.cached_property
    def ones_bt(self) -> str:
        return self.ones(self.unpadded_bt)

    @functools.cached_property
    def seen_bt(self) -> str:
        """The number of unpadded tokens up to and including each."""
        return self.b.op("CumSum", self.ones_bt, 1)

    @functools.cached_property
    def slots_s(self) -> str:
        return self.b.op("Range", self.scalar(self.past_size), self.scalar(self.total), 1)

    @functools.cached_property
    def distance_st(self) -> str:
        """How far each key is behind each query."""
        return self.b.op(
            "Sub", self.b.along("Unsqueeze", self.slots_s, [1]), self.b.op("Range", 0, self.scalar(self.total), 1)
        )

    def positions_bs(self, kind: Positions, padded: bool) -> str:
        """With 0 for padding, whose positions are anything and matter to nothing."""
        b, signature = self.b, self.signature
        if kind == "tokens":
            found = b.op("Sub", self.newest(self.seen_bt), 1)
        else:
            found = self.slots_s if kind == "slots" else self.ones(signature.positions)
        if padded or kind == "tokens":
            return b.op("Mul", found, self.newest(self.ones_bt))
        return b.op("Expand", found, self.shape([signature.batch, signature.new]))
