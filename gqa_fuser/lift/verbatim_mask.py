"""Describe a mask that is kept exactly as the graph computes it, for padded tokens too.

Nothing has to be proven of what it holds. The operator adds it, and where the kernel would not read a key, a guard
checks that the mask hides it. Probes only choose between the forms.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from gqa_fuser.analysis.signature import Role
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ir.block import HIDDEN, Mask, Verbatim, blind_below
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.product import Rows
from gqa_fuser.lift.scores import REPLACING, Scores, replacement
from gqa_fuser.lift.visibility import LATER_KEY_GAP, SEES_NOTHING, SeenBias
from gqa_fuser.probe.step import Step, as_score_mask, at_runnable_steps

_SIZES = ((2, 7, 0), (2, 1, 6), (2, 3, 2), (2, 2, 1), (1, 2, 0))  # (batch, new, past), short enough for a trimmed cache
_RUN = 3  # equal entries in a row, as an image's tokens have
_Pattern = Callable[[Array], Array]  # from the places on an input's last axis to its values there
_PATTERNS: tuple[_Pattern, ...] = (np.ones_like, lambda places: places // _RUN % 2, lambda places: places // _RUN + 1)


@dataclass(frozen=True)
class _Seen:
    """The bias that a probe saw at one step. Its axis k is the keys that the layer reads."""

    step: Step
    bias_bhsk: Array
    first: int  # the index of the first new token among the keys

    @property
    def sees_later(self) -> bool:
        later_sk = np.arange(self.bias_bhsk.shape[-1]) > self.first + np.arange(self.step.new)[:, None]
        best_bhs = self.bias_bhsk.max(axis=-1)
        best_later_bhs = np.where(later_sk, self.bias_bhsk, -np.inf).max(axis=-1)
        with np.errstate(invalid="ignore", over="ignore"):
            return bool(((best_bhs > SEES_NOTHING) & (best_later_bhs - best_bhs > LATER_KEY_GAP)).any())

    def is_plain(self, window: int | None) -> bool:
        distance_sk = self.first + np.arange(self.step.new)[:, None] - np.arange(self.bias_bhsk.shape[-1])
        visible_sk = (distance_sk >= 0) & (distance_sk < (window or np.inf))
        return bool(np.where(visible_sk, self.bias_bhsk == 0, self.bias_bhsk <= HIDDEN).all())

    @property
    def hides_zeros(self) -> bool:
        """True if a 0 in the padding mask hides that token.

        Only the new tokens are tested, because they are the same keys in every kind of cache.
        """
        is_whole = self.bias_bhsk.shape[-1] == self.step.total
        if is_whole and SeenBias(self.step, self.bias_bhsk).groups_zeros():
            return False
        own_bhss = self.bias_bhsk[..., self.first : self.first + self.step.new]
        is_pair_b1ss = (self.step.valid[:, :, None] & ~self.step.valid[:, None, :])[:, None]
        return bool((own_bhss <= HIDDEN)[np.broadcast_to(is_pair_b1ss, own_bhss.shape)].all())


class VerbatimProbe:
    """Runs the nodes that apply a layer's mask, on scores of zero."""

    def __init__(self, context: Context, scores: Scores, rows: Rows, is_static: bool) -> None:
        self._context = context
        self._scores = scores
        self._rows = rows
        self._is_static = is_static
        self._probe = context.guarded_probe([scores.biased], [scores.unbiased])
        self._inputs = [tensor for tensor in self._probe.cut.fed if tensor in context.signature.roles]

    @property
    def score_mask(self) -> Tensor | None:
        return next(iter(self._having(Role.SCORE_MASK)), None)

    def _having(self, role: Role) -> list[Tensor]:
        return [tensor for tensor in self._inputs if self._context.signature.roles[tensor] is role]

    def opened_by(self) -> Tensor | None:
        """An input, such as token types, that can let a token see later ones. None if no tried pattern does."""
        for tensor in (*self._having(Role.SCORE_MASK), *self._having(Role.UNKNOWN)):
            for pattern in _PATTERNS:
                if any(seen.sees_later for seen in self._observe({tensor: pattern})):
                    return tensor
        return None

    def read(self, dtype: int, window: int | None = None) -> Verbatim:
        """Describe the mask. `window` is the sliding window that the layer's cache suggests."""
        seen = self._observe({})
        if not seen:
            raise Refuse(Code.PROBE_FAILED, "the mask cannot be computed at any of the sizes that were tried")
        signature = self._context.signature
        unpadded = [each for each in seen if each.step.mask.all()]
        has_main_cache = self._context.past == self._context.facts.past(self._context.scope)
        # The standard Attention operator gives a blind token zeros, but only at the type's lowest value.
        clears = self._scores.product.original.op == "Attention"
        return Verbatim(
            causal=not any(each.sees_later for each in seen) and self.opened_by() is None,
            from_input=self.score_mask.name if self.score_mask else None,
            has_width=not set(signature.rulers).isdisjoint(self._inputs) and has_main_cache,
            hides_zeros=signature.mask not in self._inputs or all(each.hides_zeros for each in seen),
            blind=float(ml_dtypes.finfo(numpy_type(dtype)).min) if clears else blind_below(dtype),
            averages=not clears and self._scores.sinks is None,
            floors=self._floors(dtype),
            plain=Mask(padded=False, window=window) if all(each.is_plain(window) for each in unpadded) else None,
        )

    def _floors(self, dtype: int) -> bool:
        """True if the mask replaces scores by a constant above the type's lowest value, such as -1e9.

        A blind token then has no scores left, whereas adding a bias of that size could leave some.
        """
        steps = [node for node in self._scores.biasing if node.op not in RESHAPES]
        values = [replacement(self._context, node) for node in steps if node.op in REPLACING]
        if all(value is not None and value <= blind_below(dtype) for value in values):
            return False
        if len(steps) > 1 or steps[0].op != "Where":
            raise Refuse(Code.SCORE_FUNCTION, "scores are replaced by a constant, and then changed further")
        return True

    def _observe(self, patterns: dict[Tensor, _Pattern]) -> list[_Seen]:
        def run(step: Step) -> _Seen:
            step = step.sized(self._context.signature, {})
            given = {tensor: self._filled(tensor, step, pattern) for tensor, pattern in patterns.items()}
            zeros = np.zeros(step.shape(self._context.dims(self._scores.unbiased)), np.float32)
            (biased,) = self._probe.run(step, {self._scores.unbiased: zeros, **given})
            if biased.size != zeros.size:
                raise Refuse(Code.LAYOUT, "the mask changes the number of scores")
            keys = zeros.shape[-1]
            bias_bhsk = self._rows.split(biased.reshape(-1, keys), step)
            return _Seen(step, bias_bhsk, step.past if self._is_static else keys - step.new)

        return at_runnable_steps("the mask", self._context.padded_steps(_SIZES), run)

    def _filled(self, tensor: Tensor, step: Step, pattern: _Pattern) -> Array:
        facts = self._context.facts
        shape = step.shape(facts[tensor].shape or ())
        along_last = pattern(np.arange(shape[-1]) if shape else np.zeros((), int))
        values = np.broadcast_to(along_last, shape)
        is_mask = self._context.signature.roles[tensor] is Role.SCORE_MASK
        return as_score_mask(facts, tensor, values != 0) if is_mask else values
