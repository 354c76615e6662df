"""What the new nodes of one scope share: sizes, the mask in its several shapes, and positions. Each is built once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.signature import BATCH, NEW, PAST, State, StateKind, lengths_in
from gqa_fuser.analysis.size import Atom, Monomial, Size, symbol, symbols, terms
from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.callers import NeedsDynamicShapes
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.probe.step import Positions
from gqa_fuser.report import Form


class StepInputs:
    """Builds the sizes, masks and positions of one step, for a mask with a column for each past and each new token.

    Sizes are int64 tensors of shape [1]. `past` is the length of the cache that the new nodes are for.

    With `from_mask`, the length of the mask's cache is the mask's width less the new tokens, which stays true when past
    and present are one buffer.

    What follows from the mask is int64 throughout, with no cast to or from bool and no logic on bool. WebGPU leaves all
    of that to the CPU provider, and would otherwise read values back from the device at every step.
    """

    def __init__(self, builder: Builder, facts: Facts, scope: Scope, past: Size, from_mask: bool) -> None:
        self.b = builder
        self.facts = facts
        self.signature = facts.signature
        self.scope = scope
        self.past = past
        self.total = past + self.signature.new
        self.trusts_mask = False  # whether it is known to hold only 0 and 1
        self.avoids_cudnn = False  # CUDA's ReduceMax needs that library, which is optional
        self._from_mask = from_mask
        self._sizes: dict[Size, str] = {}
        self._holders: dict[str, State] = {}  # by a length's symbol, the first cache that has it
        for state in sorted(self.signature.caches.values(), key=lambda state: state.kind is StateKind.WINDOWED):
            for name in lengths_in(state.length or 0):
                self._holders.setdefault(name, state)
        for state in self.signature.static.values():
            self._holders |= dict.fromkeys(symbols(state.length or 0), state)

    # Sizes

    def axis(self, tensor: Tensor | None, axis: int) -> str:
        return self.b.op("Gather", self.b.op("Shape", tensor), [axis])

    def length_of(self, past: Tensor) -> str:
        """The number of slots that a cache input really has."""
        return self.axis(past, self.signature.time_axis(past))

    @property
    def width(self) -> str:
        """The width of the mask that has an entry for each past and each new token."""
        ruler = self.signature.ruler
        assert ruler
        return self.axis(ruler, len(self.signature.infos[ruler].dims) - 1)

    def can_build(self, sizes: Sequence[Size | None]) -> bool:
        return all(
            size is not None and symbols(size) <= {BATCH, NEW, *self._holders, *symbols(self.signature.front)}
            for size in sizes
        )

    def size(self, size: Size) -> str:
        if size not in self._sizes:
            self._sizes[size] = self._build(size)
        return self._sizes[size]

    def scalar(self, size: Size) -> str:
        return self.b.along("Squeeze", self.size(size), [0])

    def shape(self, sizes: Sequence[Size]) -> Argument:
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes):
            return fixed
        return self.b.op("Concat", *map(self.size, sizes), axis=0)

    def _build(self, size: Size) -> str:
        if isinstance(size, int):
            return self.b.argument([size])
        if self._from_mask and PAST in lengths_in(size) and size == self.signature.past + self.signature.new:
            return self.width
        return self._folded("Add", [self._term(monomial, factor) for monomial, factor in terms(size).items()])

    def _term(self, monomial: Monomial, coefficient: int) -> str:
        factors = [self._atom(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(self.size(coefficient))
        return self._folded("Mul", factors)

    def _folded(self, op: str, operands: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self.b.op, op), operands)

    def _atom(self, atom: Atom) -> str:
        if atom.function:
            return self._function(atom.function, *map(self.size, atom.arguments))
        if atom.name in (BATCH, NEW):
            return self.axis(self.signature.token_source, 0 if atom.name == BATCH else 1)
        if atom.name in symbols(self.signature.front):
            own = symbol(atom.name)
            tensor, info = next(each for each in self.signature.infos.items() if own in (each[1].shape or ()))
            return self.axis(tensor, info.dims.index(own))
        if atom.name == PAST and self._from_mask:
            return self.b.op("Sub", self.width, self.size(self.signature.new))
        return self.length_of(self._holders[atom.name].input)

    def _function(self, name: str, first: str, second: str) -> str:
        b = self.b
        if name == "floordiv":
            return b.op("Div", b.op("Sub", first, b.op("Mod", first, second)), second)
        return b.op("Where", b.op("Less" if name == "min" else "Greater", first, second), first, second)

    def largest(self, x: Argument, axis: int, dtype: int = TensorProto.FLOAT) -> str:
        """The maximum along the last axis, which stays. `axis` is its number."""
        b = self.b
        if not self.avoids_cudnn:
            return b.along("ReduceMax", x, [axis], keepdims=1)
        places = b.op("ArgMax", b.convert(x, dtype, TensorProto.FLOAT), axis=axis, keepdims=1)
        return b.op("GatherElements", x, places, axis=axis)

    # The mask

    def ones(self, condition: Argument) -> str:
        return self.b.op("Where", condition, 1, 0)

    def ones_unless(self, condition: Argument) -> str:
        return self.b.op("Where", condition, 0, 1)

    def row_sums(self, x_bt: str) -> str:
        return self.b.along("ReduceSum", x_bt, [1], keepdims=0)

    def newest(self, x_bt: str) -> str:
        """The columns of the new tokens."""
        return self.b.op("Slice", x_bt, self.size(self.past), [ENDLESS], [1])

    @functools.cached_property
    def unpadded_bt(self) -> str:
        return self.b.cast(self.signature.mask, TensorProto.BOOL)

    @functools.cached_property
    def ones_bt(self) -> str:
        mask = self.signature.mask
        assert mask
        if self.trusts_mask:
            return self.b.convert(mask, self.facts[mask].dtype, TensorProto.INT64)
        if self.facts[mask].dtype == TensorProto.INT64:
            return self.ones_unless(self.b.op("Equal", mask, 0))
        return self.ones(self.unpadded_bt)

    @property
    def valid_bs(self) -> str:
        """1 for each new token that is not padding."""
        return self.newest(self.ones_bt)

    @property
    def counts_b(self) -> str:
        return self.row_sums(self.ones_bt)

    @property
    def reach(self) -> str:
        """The number of the mask's columns that are in use."""
        return self.size(self.total)

    def last_b(self, lengths_b: str) -> str:
        """Each row's length less one, which is seqlens_k before its cast."""
        return self.b.op("Sub", lengths_b, 1)

    def as_int32(self, numbers: str) -> str:
        return self.b.cast(numbers, TensorProto.INT32)

    @property
    def counter_s(self) -> str:
        return self.b.op("Range", 0, self.scalar(self.signature.new), 1)

    @property
    def row_starts_b1(self) -> str:
        """Where each row begins, once the new tokens of all rows lie end to end."""
        rows_b = self.b.op("Range", 0, self.scalar(self.signature.batch), 1)
        return self.b.along("Unsqueeze", self.b.op("Mul", rows_b, self.size(self.signature.new)), [1])

    @property
    def last_token_b1(self) -> str:
        """The place of each row's last unpadded token, once the new tokens of all rows lie end to end."""
        b = self.b
        ones_bs = b.op("Slice", self.ones_bt, b.op("Neg", self.size(self.signature.new)), [ENDLESS], [1])
        later_bs = b.op("CumSum", ones_bs, 1, exclusive=1, reverse=1)
        return b.op("Add", self.row_starts_b1, self._count_positive_b1(later_bs))

    def _count_positive_b1(self, counts_bt: str) -> str:
        """Of sums from a row's end, this finds the last token. A ReduceMax would need cuDNN."""
        return self.b.along("ReduceSum", self.b.op("Sign", counts_bt), [1], keepdims=1)

    @property
    def remaining_bt(self) -> str:
        """The number of unpadded tokens from each column on."""
        return self.b.op("CumSum", self.ones_bt, 1, reverse=1)

    @functools.cached_property
    def seen_bt(self) -> str:
        """The number of unpadded tokens up to and including each."""
        return self.b.op("CumSum", self.ones_bt, 1)

    # Positions

    @functools.cached_property
    def slots_s(self) -> str:
        return self.b.op("Range", self.scalar(self.past), self.scalar(self.total), 1)

    @functools.cached_property
    def distance_st(self) -> str:
        """How far each key is behind each query."""
        slots_t = self.b.op("Range", 0, self.scalar(self.total), 1)
        return self.b.op("Sub", self.b.along("Unsqueeze", self.slots_s, [1]), slots_t)

    def positions_bs(self, kind: Positions, padded: bool) -> str:
        """The positions of the new tokens. With `padded`, those of padding are 0, whatever the model gave them."""
        if kind == "tokens":
            found = self.b.op("Sub", self.newest(self.seen_bt), 1)
        elif kind == "slots":
            found = self.slots_s
        else:
            found = self.b.cast(self.signature.positions, TensorProto.INT64)
        if padded or kind == "tokens":
            return self.b.op("Mul", found, self.valid_bs)
        return self.b.op("Expand", found, self.shape([self.signature.batch, self.signature.new]))


_INT32 = TensorProto.INT32
_INTEGER_EXTREMES_SINCE = 12  # the opset from which Min and Max take integers


def inputs_for(form: Form | None, b: Builder, facts: Facts, scope: Scope, past: Size, from_mask: bool) -> StepInputs:
    if form and form.static_shapes:
        return FixedWidthInputs(b, facts, scope, past, from_mask)
    return (SpareRoomInputs if form and form.counted else StepInputs)(b, facts, scope, past, from_mask)


def trusts_mask(facts: Facts) -> bool:
    """True if the model's layers take a counted mask to hold only 0 and 1, so that later nodes may do so too."""
    fusion = facts.fusion
    if fusion is None or not fusion.is_counted:
        return False
    return any(each.code == "binary_mask" and not each.enforced for each in fusion.restrictions)


class SpareRoomInputs(StepInputs):
    """The step's inputs for a counted mask, in which zeros at the end of a row are spare room and not tokens."""

    @functools.cached_property
    def ends_b1(self) -> str:
        """For each row of the mask, the number of columns up to its last token."""
        return self._beside_new("max", self._count_positive_b1(self.remaining_bt))

    def _beside_new(self, function: Literal["min", "max"], counts: str) -> str:
        """The smaller or the larger of each count and the number of new tokens."""
        new = self.size(self.signature.new)
        if self.b.opset < _INTEGER_EXTREMES_SINCE:
            return self._function(function, counts, new)
        return self.b.op(function.capitalize(), counts, new)

    @property
    def _slots_bs(self) -> str:
        return self.b.op("Add", self.b.op("Sub", self.ends_b1, self.size(self.signature.new)), self.counter_s)

    def newest(self, x_bt: str) -> str:
        return self.b.op("GatherElements", x_bt, self._slots_bs, axis=1)

    @property
    def reach(self) -> str:
        b = self.b
        used = b.op("ReduceSum", b.op("Sign", b.along("ReduceSum", self.remaining_bt, [0], keepdims=0)), keepdims=0)
        return self._beside_new("max", used)

    @property
    def last_token_b1(self) -> str:
        """After a past, a row's last token is the last of its new ones."""
        b = self.b
        used_b1 = self._beside_new("min", self._count_positive_b1(self.remaining_bt))
        return b.op("Add", b.op("Sub", self.row_starts_b1, 1), used_b1)

    def positions_bs(self, kind: Positions, padded: bool) -> str:
        """The positions of the new tokens. Given ones stay as they are, so that they do not depend on the mask."""
        if kind == "input":
            return super().positions_bs(kind, padded=False)
        return self._slots_bs if kind == "slots" else super().positions_bs(kind, padded)


class FixedWidthInputs(StepInputs):
    """The step's inputs for a mask of fixed width. No size is read, and WebGPU keeps their int32 on the device."""

    @functools.cached_property
    def counts_b(self) -> str:
        return self.row_sums(self.b.cast(self.signature.mask, _INT32))

    @property
    def reach(self) -> str:
        """Only WebGPU reads it. The other providers take the mask's width, which they have on the host."""
        return self.b.along("ReduceMax", self.counts_b, [0], keepdims=1)

    def last_b(self, lengths_b: str) -> str:
        return self.b.op("Sub", lengths_b, self._number(1))

    def as_int32(self, numbers: str) -> str:
        return numbers

    @property
    def last_token_b1(self) -> str:
        b = self.b
        ends_b1 = b.op("CumSum", self._new_b1, 0)
        return b.op("Sub", b.op("Sub", ends_b1, self._excess(self._new_b1, self._counts_b1)), self._number(1))

    def positions_bs(self, kind: Positions, padded: bool) -> str:
        b = self.b
        given = self.signature.positions
        if kind == "input" and given and self.facts[given].dims == (self.signature.batch, self.signature.new):
            return b.convert(given, self.facts[given].dtype, TensorProto.INT64)
        if kind == "input":
            raise NeedsDynamicShapes("the positions do not have a row for each sequence")
        counter_bs = b.op("Sub", b.op("CumSum", self._ones_bs, 1), self._ones_bs)
        return b.cast(b.op("Add", self._excess(self._counts_b1, self._new_b1), counter_bs), TensorProto.INT64)

    def _number(self, value: int) -> str:
        return self.b.number(value, _INT32)

    def _excess(self, first: str, second: str) -> str:
        more = self.b.op("Sub", first, second)
        return self.b.op("Where", self.b.op("Less", first, second), self._number(0), more)

    @property
    def _counts_b1(self) -> str:
        return self.b.along("Unsqueeze", self.counts_b, [1])

    @property
    def _new_b1(self) -> str:
        return self.b.along("ReduceSum", self._ones_bs, [1], keepdims=1)

    @functools.cached_property
    def _ones_bs(self) -> str:
        """A 1 for each new token."""
        signature = self.signature
        for tensor in filter(None, (signature.positions, signature.tokens)):
            if self.facts[tensor].dtype in INTEGERS and self.facts[tensor].dims == (signature.batch, signature.new):
                numbers_bs = self.b.cast(tensor, _INT32)
                return self.b.op("Add", self.b.op("Mul", numbers_bs, self._number(0)), self._number(1))
        raise NeedsDynamicShapes(
            "the new tokens have to be counted, and the model takes neither their ids nor positions"
        )
