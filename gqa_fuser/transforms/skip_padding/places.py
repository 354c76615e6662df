"""The indices with which one GatherND drops the padding of [batch, tokens, ...], or puts it back."""

from __future__ import annotations

import functools

from gqa_fuser.analysis.signature import BATCH, NEW
from gqa_fuser.analysis.size import Atom
from gqa_fuser.emit.guards import after_guards
from gqa_fuser.emit.mask_conventions import StepInputs


class Places:
    """The kept tokens are [1, n, ...]. A row with no token keeps its first slot, so that n is never 0.

    Padding that is put back is a copy of a token of its own row. With `compact`, the padded side has each row's
    unpadded tokens at its front.
    """

    def __init__(self, inputs: StepInputs) -> None:
        self._inputs = inputs
        self._b = inputs.b

    @functools.cached_property
    def _kept_bs(self) -> str:
        b = self._b
        inputs = self._inputs
        shape = inputs.shape([inputs.signature.batch, inputs.signature.new])
        valid_bs = b.op("Expand", after_guards(inputs, inputs.valid_bs, inputs.scope.leaves()), shape)
        is_empty_b1 = inputs.ones(b.op("Equal", b.along("ReduceSum", valid_bs, [1], keepdims=1), 0))
        return b.op("Add", valid_bs, b.op("Mul", is_empty_b1, inputs.ones(b.op("Equal", inputs.counter_s, 0))))

    @property
    def counts_b(self) -> str:
        return self._inputs.row_sums(self._kept_bs)

    def dropping_1n2(self, compact: bool) -> str:
        b = self._b
        kept_bs = self._kept_bs
        if compact:
            kept_bs = self._inputs.ones(b.op("Less", self._inputs.counter_s, b.along("Unsqueeze", self.counts_b, [1])))
        return b.along("Unsqueeze", b.op("Transpose", b.op("NonZero", kept_bs), perm=[1, 0]), [0])

    def restoring_bs2(self, compact: bool) -> str:
        b = self._b
        if compact:
            last_b1 = b.along("Unsqueeze", b.op("Sub", self.counts_b, 1), [1])
            counter_s = self._inputs.counter_s
            within_bs = b.op("Where", b.op("Less", counter_s, last_b1), counter_s, last_b1)
        else:
            seen_bs = b.op("CumSum", self._kept_bs, 1)
            within_bs = b.op("Where", b.op("Equal", seen_bs, 0), 0, b.op("Sub", seen_bs, 1))
        starts_b = b.op("Sub", b.op("CumSum", self.counts_b, 0), self.counts_b)
        places_bs = b.op("Add", b.along("Unsqueeze", starts_b, [1]), within_bs)
        return b.op("Mul", b.along("Unsqueeze", places_bs, [2]), [0, 1])

    @functools.cached_property
    def sizes(self) -> StepInputs:
        """Those of the kept tokens. They are read off a moved tensor, so they stay right if the moves are taken out."""
        return _KeptSizes(self._inputs, self._b.op("GatherND", self._kept_bs, self.dropping_1n2(compact=False)))


class _KeptSizes(StepInputs):
    def __init__(self, inputs: StepInputs, ruler_1n: str) -> None:
        super().__init__(inputs.b, inputs.facts, inputs.scope, inputs.past, from_mask=True)
        self._ruler_1n = ruler_1n

    def _atom(self, atom: Atom) -> str:
        if atom.name not in (BATCH, NEW):
            return super()._atom(atom)
        return self.b.op("Gather", self.b.op("Shape", self._ruler_1n), [0 if atom.name == BATCH else 1])
