"""A step: the sizes, the mask and the positions of one forward pass. It says nothing of the tokens or the cache."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

import ml_dtypes
import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW, PAST, Role, Signature, StateKind, lengths_in
from gqa_fuser.analysis.size import Size, substitute, symbol, symbols
from gqa_fuser.analysis.tensor_info import FLOATS, Shape
from gqa_fuser.errors import InputError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.limits import MAX_ELEMENTS
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.runtime.session import CannotLoad

# Where a token's position comes from: the model's input, its slot in the cache, or the unpadded tokens before it.
Positions = Literal["input", "slots", "tokens"]

Sizes = Sequence[tuple[int, int, int]]  # each is batch, new and past
MASK_SIZES: Sizes = ((4, 13, 0), (4, 1, 12), (4, 5, 9), (1, 1, 0), (2, 2, 1))

_SHORTEST_PADDED = 3
_SHARE_UNPADDED = 0.6
_MASK_VALUES = (2, 3, 1, -1, 256)  # the last is 0 in a byte
_OTHER = 4  # the value of any other symbol, such as the length of an encoder's output
SPARE_SLOTS = 3  # in a static cache or a shared buffer, so that it is never just full
_FRONT = 2  # rows of an input that goes in front of the tokens


@dataclass(frozen=True)
class Step:
    mask: Array  # [batch, past + new]
    positions: Array  # [batch, new]
    lengths: Mapping[str, int] = field(default_factory=dict, kw_only=True)  # of symbols that these two do not give
    fed_mask: Array | None = field(default=None, kw_only=True)  # if the caller has another way to write `mask`
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False, compare=False)  # by `Expr.key`

    @staticmethod
    def of(mask: Array, new: int) -> Step:
        """The step with this mask, whose positions count the unpadded tokens, as those of generation loops do."""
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

    @property
    def has_other_prompt_positions(self) -> bool:
        """True if the step is a first prompt in which some position does not count on from the batch's very first."""
        counted_s = self.positions[0, 0] + np.arange(self.new)
        return self.past == 0 and bool((self.positions != counted_s)[self.valid].any())

    def revalued(self) -> Step:
        """The same step with other numbers than 1 in its mask, to show whether more than "not 0" matters."""
        values_t = np.resize(_MASK_VALUES, self.total)
        return Step(self.mask * values_t, self.positions, lengths=self.lengths)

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
            yield replace(Step.of(kinds[rows], self.new), lengths=self.lengths)

    def sized(self, signature: Signature, states: Mapping[str, Array]) -> Self:
        """The same step, with the lengths of the static and trimmed caches among `states`, and likely ones for other
        open axes.
        """
        likely: dict[str, int] = {}
        for tensor in signature.unsized:
            for size, number in zip(signature.infos[tensor].dims, self.mask.shape, strict=True):
                likely |= _own_symbol(size, number)
        given = self._front_lengths(signature)

        for state in signature.of_kind(StateKind.STATIC, StateKind.TRIMMED):
            if state.input.name in states:
                length = states[state.input.name].shape[signature.time_axis(state.input)]
                given |= dict.fromkeys(symbols(state.length or 0), int(length))
            elif state.kind is StateKind.STATIC:
                likely |= _own_symbol(state.length, self.total + SPARE_SLOTS)
        return replace(self, lengths={**likely, **self.lengths, **given}) if likely or given else self

    def _front_lengths(self, signature: Signature) -> dict[str, int]:
        """Divide the new tokens between the input's own and the embeddings that go in front of them.

        A step of one token has none in front, if the model allows that.
        """
        if not signature.front:
            return {}
        names = symbols(signature.front)
        lengths = dict.fromkeys(names, min(_FRONT, (self.new - 1) // max(len(names), 1)))
        front = substitute(signature.front, lengths)
        assert isinstance(front, int)
        return lengths | {NEW: max(self.new - front, 0)}

    def size(self, size: Size) -> int:
        """Evaluate a symbolic size at this step. Every cache is as long as the past, unless `lengths` has it."""
        if isinstance(size, int):
            return size
        if size.key not in self._sizes:
            self._sizes[size.key] = self._evaluated(size)
        return self._sizes[size.key]

    def _evaluated(self, size: Size) -> int:
        values: dict[str, Size] = dict.fromkeys(symbols(size), _OTHER)
        values |= dict.fromkeys(lengths_in(size), self.past)
        values |= {BATCH: self.batch, NEW: self.new, PAST: self.past, **self.lengths}
        number = substitute(size, values)
        assert isinstance(number, int)
        return number

    def shape(self, shape: Shape) -> tuple[int, ...]:
        """Evaluate a symbolic shape at this step. Raises TooLarge if such a tensor would be over the limit."""
        return checked_shape(tuple([_OTHER if dim is None else self.size(dim) for dim in shape]))

    def feed(self, facts: Facts, tensor: Tensor) -> Array:
        """The value of a model input. Tokens, states and unknown inputs are zeros."""
        role = facts.signature.roles[tensor]
        dtype = numpy_type(facts[tensor].dtype or TensorProto.FLOAT)
        if role is Role.MASK:
            mask = self.mask if self.fed_mask is None else self.fed_mask
            return self._in_slots(facts, tensor, mask).astype(dtype)
        if role is Role.SLOTS:
            return np.arange(self.past, self.total, dtype=dtype)
        shape = self.shape(facts[tensor].shape or ())
        if role in (Role.OFFSET, Role.FILLED):
            return np.full(shape, self.past if role is Role.OFFSET else self.total, dtype)
        if role is Role.SCORE_MASK and tensor in facts.signature.scored:
            return as_score_mask(facts, tensor, self._causal(facts, tensor, shape))
        if role is Role.POSITIONS:
            return self._planes(shape).astype(dtype, order="C")
        if role is Role.BRANCH:
            return np.full(shape, self.past > 0)
        if role is Role.ENCODER_MASK:
            return np.ones(shape, dtype)
        return np.zeros(shape, dtype)

    def _in_slots(self, facts: Facts, mask: Tensor, by_token: Array) -> Array:
        """Fit a mask to the input's width. With a static cache, that adds zeros for the slots that are not in use."""
        signature = facts.signature
        spare = self.shape(facts[mask].dims)[-1] - self.total if signature.static or signature.front else 0
        if spare < 0 and signature.front:  # the graph extends it
            return by_token[..., -spare:]
        return np.pad(by_token, [*[(0, 0)] * (by_token.ndim - 1), (0, spare)]) if spare > 0 else by_token

    def _causal(self, facts: Facts, mask: Tensor, shape: tuple[int, ...]) -> Array:
        """Which keys each query sees, in the mask's shape."""
        earlier_st = np.arange(self.total) <= np.arange(self.past, self.total)[:, None]
        visible_bst = self._in_slots(facts, mask, earlier_st & (self.mask[:, None] != 0))
        rows = visible_bst[np.arange(shape[0]) * self.batch // shape[0]][:, -shape[-2] :, -shape[-1] :]
        rows = np.resize(rows, (shape[0], *shape[-2:]))  # for sizes that are guessed
        return np.broadcast_to(rows[:, None] if len(shape) == 4 else rows, shape)

    def _planes(self, shape: tuple[int, ...]) -> Array:
        """The positions in an input's shape.

        Several planes, as for the rows and columns of an image, each get an offset, so that none can pass for another.
        """
        *planes, rows, tokens = shape
        offsets = np.arange(math.prod(planes)).reshape(*planes, 1, 1)
        return np.broadcast_to(self.positions[:rows, -tokens:] + offsets, shape)


def as_score_mask(facts: Facts, mask: Tensor, visible: Array) -> Array:
    dtype = numpy_type(facts[mask].dtype)
    if facts[mask].dtype not in FLOATS:
        return visible.astype(dtype)
    return np.where(visible, 0, float(ml_dtypes.finfo(dtype).min)).astype(dtype)


def _own_symbol(size: Size | None, number: int) -> dict[str, int]:
    """Map a size's name to the number, if the size is a lone symbol other than the batch and the new tokens."""
    names = symbols(size or 0) - {BATCH, NEW}
    return {name: number for name in names if size == symbol(name)}


def checked_shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(dims) > MAX_ELEMENTS:
        raise TooLarge(
            f"Checking this model needs a tensor of shape {list(dims)}, over the limit of {MAX_ELEMENTS:,} "
            "elements. Export it with dynamic batch and sequence axes."
        )
    return dims


class TooLarge(InputError):
    """A probe would need a tensor over the limit."""


_logger = logging.getLogger(__name__)

T = TypeVar("T")


def at_runnable_steps(what: str, steps: Iterable[Step], run: Callable[[Step], T]) -> list[T]:
    """The result at each step that can be run. `what` names it in the trace.

    This is an `attempt` for each step, except that only the steps that fail are traced: there are dozens of others.
    """
    results = []
    for step in steps:
        try:
            results.append(run(step))
        except CannotLoad:
            raise  # no other step would fare better
        except (Refuse, TooLarge) as reason:
            _logger.debug(
                "tried %s at batch %d, %d new, %d past: no, %s", what, step.batch, step.new, step.past, reason
            )
    return results
