"""The length of a sequence past which its rotary turns every token by other angles, as LongRoPE and dynamic NTK do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.files.config import Config
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import AttentionBlock, Rotary
from gqa_fuser.lift.rotary import agree
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.runtime.session import CannotRun

_WATCHED = 2  # the first tokens of a prompt, whose angles are compared. The very first is not turned
_LONGEST_PROMPT = 2**17  # that the angles are computed for


@dataclass(frozen=True)
class AngleChange:
    length: int  # the most tokens that get the first set of angles
    # Longer sequences all get one other set, so the cached keys go stale there. Dynamic scaling goes on changing the
    # angles, and is meant to keep the old keys.
    is_switch: bool = True


def find_angle_change(facts: Facts, blocks: Sequence[AttentionBlock], config: Config) -> AngleChange | None:
    """Finds the change in the graph's own angles or, if those cannot be evaluated, in config.json."""
    rotaries = [(block, block.rotary) for block in blocks if block.rotary]
    configured = AngleChange(config.longrope_switch) if config.longrope_switch else None
    for block, rotary in rotaries:
        if rotary.goes_by_length and not isinstance(facts.signature.new, int):
            try:
                return _FrequencyProbe(facts, block, rotary).change(
                    min(rotary.rows or _LONGEST_PROMPT, _LONGEST_PROMPT)
                )
            except (CannotRun, TooLarge):
                return configured
    return None if rotaries else configured


class _FrequencyProbe:
    """Evaluates the angles of the first tokens, in prompts of any length."""

    def __init__(self, facts: Facts, block: AttentionBlock, rotary: Rotary) -> None:
        self._evaluator = Evaluator(facts)
        self._parts = (rotary.cos, rotary.sin)
        self._cut = self._evaluator.unaudited_cut(block.scope, [part.tensor for part in self._parts])

    def change(self, longest: int) -> AngleChange | None:
        first = self._in_prompt(_WATCHED)
        short = _WATCHED
        long = min(2 * short, longest)
        while agree(self._in_prompt(long), first):
            if long >= longest:
                return None
            short = long
            long = min(2 * long, longest)
        while long - short > 1:
            middle = (short + long) // 2
            if agree(self._in_prompt(middle), first):
                short = middle
            else:
                long = middle
        return AngleChange(short, agree(self._in_prompt(long), self._in_prompt(min(2 * long, longest))))

    def _in_prompt(self, length: int) -> Array:
        arrays = self._evaluator.run(self._cut, Step.plain(1, length, 0))
        pairs = zip(self._parts, arrays, strict=True)
        return np.stack([part.arrangement.tokens(array, 1)[0, :_WATCHED][:, part.columns] for part, array in pairs])
