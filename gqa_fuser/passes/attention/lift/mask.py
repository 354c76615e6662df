"""What a layer adds to its scores.

A key is visible if it is not later than the query, not padding, and within the window. A bias that is proven to be
just that is rebuilt. Any other that is causal is kept, for the operator's attention_bias input.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import HIDDEN, Bias, Mask
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.product import Rows
from gqa_fuser.passes.attention.lift.scores import Scores
from gqa_fuser.probe.audit import SMALL, landmarks, mask_distances
from gqa_fuser.probe.evaluate import CannotLoad, CannotRun
from gqa_fuser.probe.step import Step, TooLarge


def read_mask(context: Context, scores: Scores, rows: Rows) -> Mask:
    probe = _MaskProbe(context, scores, rows)
    found = context.once(("mask", context.evaluator.fingerprint(probe.cut), rows), probe.classify)
    if isinstance(found, Refuse):
        raise found
    return found


def visible(mask: Mask, step: Step) -> Array:
    """[batch, new, total]"""
    slots = np.broadcast_to(np.arange(step.total), step.mask.shape)
    counts = (step.mask != 0).cumsum(axis=1) if mask.window_skips_padding else slots
    result = slots[:, None, :] <= slots[:, step.past :, None]
    if mask.padded:
        result = result & (step.mask != 0)[:, None, :]
    if mask.window:
        result = result & (counts[:, step.past :, None] - counts[:, None, :] < mask.window)
    return np.asarray(result)


class _MaskProbe:
    def __init__(self, context: Context, scores: Scores, rows: Rows) -> None:
        self._context, self._scores, self._rows = context, scores, rows
        self.cut = context.evaluator.cut(context.scope, [scores.biased], [scores.unbiased])

    def classify(self) -> Mask | Refuse:
        context = self._context
        seen = self._observe(context.padded_steps())
        if not seen:
            return Refuse(Code.LAYOUT, "the mask cannot be computed at any of the sizes that were tried")
        padded = context.signature.mask in set().union(*(context.facts.reads(t) for t in self.cut.fed if t.is_input))
        single = False
        if not all(_is_causal(step, bias, padded) for step, bias in seen):
            # The cached branch of a merged decoder may have been traced for one token, with no causal mask at all.
            single = context.scope.owner is not None and context.past != 0
            seen = [(step, bias) for step, bias in seen if step.new == 1]
            if not (single and seen):
                return Refuse(Code.NOT_CAUSAL, "a token can attend to later tokens, or to none")
        try:
            return self._plain(Mask(padded, single_token=single), seen)
        except Refuse as error:
            return self._kept(Mask(padded, single_token=single), seen, str(error))

    def _observe(self, steps: Iterator[Step] | list[Step]) -> list[tuple[Step, Array]]:
        """Each step that the model can run, with its bias as [batch, heads, new, total]."""
        context, seen = self._context, []
        for step in steps:
            try:
                zeros = np.zeros(step.shape(context.dims(self._scores.unbiased)), np.float32)
                (bias,) = context.evaluator.run(self.cut, step, {self._scores.unbiased: zeros})
            except CannotLoad:
                raise
            except (CannotRun, TooLarge):
                continue
            if bias.size == zeros.size:
                seen.append((step, self._rows.split(bias.reshape(-1, step.total), step)))
        return seen

    def _plain(self, mask: Mask, seen: list[tuple[Step, Array]]) -> Mask:
        context = self._context
        distances = mask_distances(context.evaluator, self.cut)
        far = max(distances, default=SMALL) + 9
        if far > MAX_POSITIONS:
            raise Refuse(Code.LAYOUT, "its window is too long to probe")
        if distances:
            sizes = ((2, 1, far), (2, 3, far), (1, min(far, 1024), 0), (1, 3, far - 12))
            further = self._observe(context.padded_steps(sizes))
            seen = seen + [(step, bias) for step, bias in further if step.new == 1 or not mask.single_token]
        step, bias = max(seen, key=lambda each: (each[0].mask.all(), each[0].total))
        count = int((bias[0, 0, -1] > HIDDEN).sum())
        window = count if 0 < count < step.total else None
        if any(window is None or abs(distance - window) > 2 for distance in distances):
            raise Refuse(Code.LAYOUT, f"it changes at a distance of {max(distances)}, but not as a window does")
        for skips in (False, True) if window and mask.padded else (False,):
            candidate = replace(mask, window=window, window_skips_padding=skips)
            if all(_matches(candidate, step, bias) for step, bias in seen):
                return replace(candidate, binary=mask.padded and not self._takes_any_value(candidate, seen))
        raise Refuse(Code.LAYOUT, "it is more than a causal mask with padding and a window")

    def _takes_any_value(self, mask: Mask, seen: list[tuple[Step, Array]]) -> bool:
        steps = [Step(step.mask * (np.arange(step.total) % 3 + 1), step.positions) for step, _ in seen[:8]]
        return all(_matches(mask, step, bias) for step, bias in self._observe(steps))

    def _kept(self, mask: Mask, seen: list[tuple[Step, Array]], reason: str) -> Mask | Refuse:
        context = self._context
        if not self._rows.heads_first:
            return Refuse(Code.SCORE_FUNCTION, f"the mask is unusual ({reason}), and so is the order of the scores")
        far = sorted(landmark for landmark in landmarks(self.cut) if landmark < MAX_POSITIONS)[-8:]
        steps = [context.step(1, 1 if mask.single_token else 6, landmark - 3) for landmark in far]
        for step, bias in self._observe(steps):
            if not _is_causal(step, bias, mask.padded):
                return Refuse(Code.NOT_CAUSAL, f"near position {step.past + 3} a token can attend to later tokens")
        if mask.padded and not all(_hides_padding(step, bias) for step, bias in seen):
            found = "the layer reads the mask, but tokens can still attend to padding"
            return Refuse(Code.PADDING_LEAK, found, sees_padding=True)
        return replace(mask, bias=Bias(self._scores.unbiased, self._scores.biasing, reason))


def _query_rows(step: Step, padded: bool) -> Array:
    return step.valid if padded else np.ones_like(step.valid)


def _is_causal(step: Step, bias_bhst: Array, padded: bool) -> bool:
    earlier = visible(Mask(padded=False), step)[:, None]
    best = np.where(earlier, bias_bhst, -np.inf).max(axis=-1)
    later = np.where(earlier, -np.inf, bias_bhst).max(axis=-1)
    with np.errstate(invalid="ignore", over="ignore"):
        fine = (best > 3 * HIDDEN) & (later <= best + 0.9 * HIDDEN)
    return bool(fine.transpose(0, 2, 1)[_query_rows(step, padded)].all())


def _hides_padding(step: Step, bias_bhst: Array) -> bool:
    padding = step.valid[:, None, :, None] & (step.mask == 0)[:, None, None]
    return bool((bias_bhst[np.broadcast_to(padding, bias_bhst.shape)] <= HIDDEN).all())


def _matches(mask: Mask, step: Step, bias_bhst: Array) -> bool:
    right = np.where(visible(mask, step)[:, None], bias_bhst == 0, bias_bhst <= HIDDEN)
    return bool(right.transpose(0, 2, 1, 3)[_query_rows(step, mask.padded)].all())
