"""What a layer adds to its scores, found by sending scores of zero through it.

A bias that is proven to be just causality, padding and a window is rebuilt. Any other that is causal is kept, for the
operator's attention_bias input.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.passes.attention.block import Bias, Mask
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.product import Rows
from gqa_fuser.passes.attention.lift.runnable import at_runnable_steps
from gqa_fuser.passes.attention.lift.scores import Scores
from gqa_fuser.passes.attention.lift.visibility import SeenBias, is_edge_of_window
from gqa_fuser.probe.audit import SMALL, landmarks, mask_distances
from gqa_fuser.probe.step import Step

_logger = logging.getLogger(__name__)

_BEYOND_WINDOW = 9  # past tokens outside a window, so that its edge lies well inside the step
_CHUNK = 3  # new tokens in a step near a window's edge: a few, since the bias has new * total elements
_MAX_PROMPT = 1024  # the bias of a prompt grows with the square of its length
_AROUND_LANDMARK = 3  # tokens on each side of a position at which a kept bias might change
_MAX_LANDMARKS = 8  # bounds the work. The farthest are probed, since the ordinary steps cover the nearest
_MAX_REVALUED_STEPS = 8  # bounds the work. The first steps have a prompt and one token, with every kind of padding
_MASK_VALUES = 3  # unpadded tokens get 1, 2 and 3 in turn, to show whether more than "not 0" matters


def read_mask(context: Context, scores: Scores, rows: Rows) -> Mask:
    """biased = unbiased + (0 where a key is visible, else hidden); or + any other bias that hides later keys."""
    probe = _MaskProbe(context, scores, rows)
    mask = context.once(("mask", context.evaluator.fingerprint(probe.cut), rows), probe.classify)
    _logger.debug(
        "mask: '%s' is causal, hides padding: %s, window: %s, kept as a bias: %s",
        scores.biased.name,
        mask.padded,
        mask.window,
        mask.bias is not None,
    )
    return mask


class _MaskProbe:
    def __init__(self, context: Context, scores: Scores, rows: Rows) -> None:
        self._context = context
        self._scores = scores
        self._rows = rows
        self._dims = context.dims(scores.unbiased)
        self.cut = context.evaluator.cut(context.scope, [scores.biased], [scores.unbiased])

    def classify(self) -> Mask:
        seen = self._observe(self._context.padded_steps())
        if not seen:
            raise Refuse(Code.LAYOUT, "the mask cannot be computed at any of the sizes that were tried")
        mask = Mask(padded=self._reads_mask_input())
        if not all(bias.is_causal(mask.padded) for bias in seen):
            seen = _of_single_tokens(seen)
            if not seen or not self._may_be_for_one_token():
                raise Refuse(Code.NOT_CAUSAL, "a token can attend to later tokens, or to none")
            _logger.debug("mask: not causal, so the branch is taken to be for one new token")
            mask = replace(mask, single_token=True)
        with attempt(f"'{self._scores.biased.name}' as no more than causality, padding and a window") as plain:
            return self._as_plain(mask, seen)
        return self._as_bias(mask, seen, plain.reason)

    def _reads_mask_input(self) -> bool:
        context = self._context
        inputs = [tensor for tensor in self.cut.fed if tensor.is_input]
        return any(context.signature.mask in context.facts.reads(tensor) for tensor in inputs)

    def _may_be_for_one_token(self) -> bool:
        """The cached branch of a merged decoder may have been traced for one token, with no causal mask at all."""
        return self._context.scope.owner is not None and self._context.past != 0

    def _observe(self, steps: Iterable[Step]) -> list[SeenBias]:
        """At each step that the model can run."""
        return at_runnable_steps("the mask", steps, self._run)

    def _run(self, step: Step) -> SeenBias:
        zeros = np.zeros(step.shape(self._dims), np.float32)
        (bias,) = self._context.evaluator.run(self.cut, step, {self._scores.unbiased: zeros})
        if bias.size != zeros.size:
            raise Refuse(Code.LAYOUT, "it changes the number of scores")
        return SeenBias(step, self._rows.split(bias.reshape(-1, step.total), step))

    def _as_plain(self, mask: Mask, seen: list[SeenBias]) -> Mask:
        """The mask with its window, if that describes the bias at every size."""
        distances = mask_distances(self._context.evaluator, self.cut)
        farthest = max(distances, default=SMALL)
        if farthest + _BEYOND_WINDOW > MAX_POSITIONS:
            raise Refuse(Code.LAYOUT, "its window is too long to probe")
        if distances:
            seen = seen + self._observe_around(farthest, mask)
        longest_unpadded = max(seen, key=lambda bias: (bias.step.mask.all(), bias.step.total))
        window = longest_unpadded.last_token_window()
        if not all(is_edge_of_window(distance, window) for distance in distances):
            raise Refuse(Code.LAYOUT, f"it changes at a distance of {farthest}, but not as a window does")
        mask = _matching(replace(mask, window=window), seen)
        binary = mask.padded and not self._takes_any_value(mask, seen)
        return replace(mask, binary=binary)

    def _observe_around(self, distance: int, mask: Mask) -> list[SeenBias]:
        """One token, a chunk and a prompt beyond the distance, and a chunk that ends at it."""
        beyond = distance + _BEYOND_WINDOW
        sizes = (
            (2, 1, beyond),
            (2, _CHUNK, beyond),
            (1, min(beyond, _MAX_PROMPT), 0),
            (1, _CHUNK, distance - _CHUNK),
        )
        seen = self._observe(self._context.padded_steps(sizes))
        return _of_single_tokens(seen) if mask.single_token else seen

    def _takes_any_value(self, mask: Mask, seen: list[SeenBias]) -> bool:
        """Whether every value of the mask input other than 0 means the same as 1."""
        steps = []
        for bias in seen[:_MAX_REVALUED_STEPS]:
            values_t = np.arange(bias.step.total) % _MASK_VALUES + 1
            steps.append(Step(bias.step.mask * values_t, bias.step.positions))
        return all(bias.matches(mask) for bias in self._observe(steps))

    def _as_bias(self, mask: Mask, seen: list[SeenBias], reason: str) -> Mask:
        """The mask with the graph's own bias, which must be causal far out too, and hide padding if it reads it."""
        if not self._rows.heads_first:
            raise Refuse(Code.SCORE_FUNCTION, f"the mask is unusual ({reason}), and so is the order of the scores")
        for bias in self._observe(self._steps_at_landmarks(mask)):
            if not bias.is_causal(mask.padded):
                position = bias.step.past + _AROUND_LANDMARK
                raise Refuse(Code.NOT_CAUSAL, f"near position {position} a token can attend to later tokens")
        if mask.padded and not all(bias.hides_padding() for bias in seen):
            found = "the layer reads the mask, but tokens can still attend to padding"
            raise Refuse(Code.PADDING_LEAK, found, sees_padding=True)
        return replace(mask, bias=Bias(self._scores.unbiased, self._scores.biasing, reason))

    def _steps_at_landmarks(self, mask: Mask) -> list[Step]:
        reachable = sorted(landmark for landmark in landmarks(self.cut) if landmark < MAX_POSITIONS)
        new = 1 if mask.single_token else 2 * _AROUND_LANDMARK
        return [self._context.step(1, new, landmark - _AROUND_LANDMARK) for landmark in reachable[-_MAX_LANDMARKS:]]


def _of_single_tokens(seen: list[SeenBias]) -> list[SeenBias]:
    return [bias for bias in seen if bias.step.new == 1]


def _matching(mask: Mask, seen: list[SeenBias]) -> Mask:
    """The mask, with a window that counts padding or else one that skips it, that gives all that was seen."""
    candidates = [mask]
    if mask.window and mask.padded:
        candidates.append(replace(mask, window_skips_padding=True))
    for candidate in candidates:
        if all(bias.matches(candidate) for bias in seen):
            return candidate
    raise Refuse(Code.LAYOUT, "it is more than a causal mask with padding and a window")
