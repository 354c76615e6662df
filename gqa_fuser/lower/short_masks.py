"""Which masks the original takes that are no wider than its cache is long.

GroupQueryAttention takes such a cache for a shared buffer. That is safe only if the original rejects the call, or means
the same by it. Many exports broadcast a mask of one column over the past, and prefix tuning extends any mask with ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.fusion import SHORT_MASKS, Trait
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.lower.layer_cut import Activations, LayerCut, frontier_of
from gqa_fuser.probe.audit import landmarks
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.runtime.session import CannotRun

_AS_WRITTEN = Mode(faithful=True, widened=True, measures_lengths=True)
_SIZES = ((1, 1), (2, 1), (4, 1), (1, 3))  # of the batch and the new tokens
_LENGTHS = (1, 2, 3, 4, 8)  # of the cache. Every narrower mask is tried with each
_MOST_ELEMENTS = 2**21  # of the repeated keys, in a step near one of the graph's constants
_LARGEST_BATCH = 256  # that is tried beside such a constant
_SAME = 1e-4  # relative


def short_masks(evaluator: Evaluator, blocks: Iterable[AttentionBlock]) -> Trait | None:
    """The trait for the short masks that the original takes, if any.

    A call has to pass the first layer, so only that one is run. An unfused model has the answer in its record.
    """
    if evaluator.facts.fusion and evaluator.facts.fusion.short_masks:
        return evaluator.facts.fusion.short_masks
    firsts = {block.scope: block for block in reversed(list(blocks)) if block.has_past and block.mask.has_width}
    found = {_taken_by(evaluator, block) for block in firsts.values()}
    return next((kind for kind in SHORT_MASKS if kind in found), None)


def _taken_by(evaluator: Evaluator, block: AttentionBlock) -> Trait | None:
    if block.existing and block.existing.record:
        return next((kind for kind in SHORT_MASKS if kind in block.existing.record.traits), None)
    if block.counts_mask or isinstance(block.past, int):
        return None
    layer = _Layer(evaluator, block)
    if layer.run(evaluator.step(1, 1, 2), 2) is None:  # then its errors show nothing
        return Trait.EXTENDS_MASK
    widths = {step.total for step, length in layer.trials() if layer.means_no_buffer(step, length)}
    if not widths:
        return None
    return Trait.BROADCASTS_MASK if widths == {1} else Trait.EXTENDS_MASK


class _Layer:
    """Runs one layer by the model's own nodes, from its queries, keys and values to its context."""

    def __init__(self, evaluator: Evaluator, block: AttentionBlock) -> None:
        self._evaluator = evaluator
        self._block = block
        self._facts: Facts = evaluator.facts
        frontier = frontier_of(self._facts, replace(block, projections=()))
        self._cut = LayerCut(evaluator, block.scope, block, frontier, _AS_WRITTEN, Activations())

    def trials(self) -> Iterator[tuple[Step, int]]:
        """Steps, each with a cache's length that is at least its mask's width."""
        for batch, new in _SIZES:
            for length in _LENGTHS:
                steps = [self._evaluator.step(batch, new, past) for past in range(length)]
                yield from ((step, length) for step in steps if step.total <= length)
        longest = min(MAX_POSITIONS, _MOST_ELEMENTS // (self._block.heads * self._block.head_size))
        for constant in sorted(int(each) for each in landmarks(self._cut.cut) if each < longest):
            # A prefix of that length, or a branch that is taken only past it.
            yield self._evaluator.step(1, 1, 1), constant + 1
            yield self._evaluator.step(1, 1, constant), constant + 1
            if constant < _LARGEST_BATCH:
                yield self._evaluator.step(constant + 1, 1, 1), 3

    def means_no_buffer(self, step: Step, length: int) -> bool:
        """True if the layer runs the step, and reads more of the cache than the mask has columns for."""
        found = self.run(step, length)
        if found is None or self._block.existing is None:  # only the operator can keep a cache's length
            return found is not None
        expected = self.run(step, length, kept=step.past)
        return expected is None or not np.abs(found - expected).max() <= _SAME * np.abs(expected).max()

    def run(self, step: Step, length: int, kept: int | None = None) -> Array | None:
        """The context on a random cache of that length, or on its first slots. None if the layer raises."""
        runner = self._cut.runner
        tokens_bs = np.arange(step.valid.size).reshape(step.valid.shape) % 7
        try:
            states = runner.first_states(step.batch, length, length, length)
            for side in self._block.caches if kept is not None else ():
                name = side.past.tensor.name if side.past else ""
                states[name] = states[name].take(range(kept or 0), side.time_axis)
            return runner.forward(step, tokens_bs, states, False)[0]["context"]
        except (CannotRun, TooLarge):
            return None
