"""LongRoPE turns every token by other angles once the sequence passes a length, so the cached keys go stale there.

onnxruntime-genai computes them again for a few model types, each at a length of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gqa_fuser.graph.weights import Array
from gqa_fuser.layouts.genai.values import Warn
from gqa_fuser.layouts.package import Job
from gqa_fuser.ort.session import CannotRun
from gqa_fuser.ort.targets import DML
from gqa_fuser.passes.attention.block import AttentionBlock, Rotary
from gqa_fuser.passes.attention.lift.angles import agree
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step, TooLarge

GENERIC_TYPE = "decoder"

_RECOMPUTES_AFTER = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
_WATCHED = 2  # the first tokens of a prompt, whose angles are compared. The very first is not turned
_LONGEST_PROMPT = 2**17  # that the angles are computed for


def find_switch(job: Job, context: int) -> int | None:
    """The most tokens that get the first set of angles, if a sequence can have more and then gets one other set."""
    varying = [(block, block.rotary) for block in job.blocks if block.rotary and _varies(block.rotary)]
    if varying:
        try:
            return _Angles(job, *varying[0]).switch(min(context, _LONGEST_PROMPT))
        except (CannotRun, TooLarge):
            return _configured_switch(job, context)
    is_shown = any(block.rotary for block in job.blocks)
    return None if is_shown else _configured_switch(job, context)


def _varies(rotary: Rotary) -> bool:
    return rotary.positions is None or rotary.switch is not None


def _configured_switch(job: Job, context: int) -> int | None:
    switch = job.config.longrope_switch
    return switch if switch and switch < context else None


def fit_type(entries: dict[str, Any], switch: int | None, target: str, warn: Warn) -> None:
    """Give the config's model the type that recomputes at the switch. Only the generic type is replaced."""
    if switch is None:
        return
    stale = (
        f"The rotary angles change after {switch:,} tokens (LongRoPE), and a generation that passes that length goes "
        "on with keys that have the old angles"
    )
    fitting = [name for name, length in _RECOMPUTES_AFTER.items() if length == switch]
    own = entries.get("type")
    if not fitting or target == DML.name:
        warn(
            f"{stale}. onnxruntime-genai recomputes them only after 4,096 or 8,192 tokens, and not on dml. Stay within "
            f"{switch:,} tokens, or start a new generator there."
        )
    elif own == GENERIC_TYPE:
        entries["type"] = fitting[0]
    elif own not in fitting:
        warn(f"{stale}. onnxruntime-genai recomputes them for the type '{fitting[0]}', and this model has '{own}'.")


class _Angles:
    """Those of the first tokens, in prompts of any length."""

    def __init__(self, job: Job, block: AttentionBlock, rotary: Rotary) -> None:
        self._evaluator = Evaluator(job.facts)
        self._parts = (rotary.cos, rotary.sin)
        self._cut = self._evaluator.unaudited_cut(block.scope, [part.tensor for part in self._parts])

    def switch(self, longest: int) -> int | None:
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
        # Dynamic scaling goes on changing them, and is meant to keep the old keys.
        is_settled = agree(self._in_prompt(long), self._in_prompt(min(2 * long, longest)))
        return short if is_settled else None

    def _in_prompt(self, length: int) -> Array:
        arrays = self._evaluator.run(self._cut, Step.plain(1, length, 0))
        pairs = zip(self._parts, arrays, strict=True)
        return np.stack([part.arrangement.tokens(array, 1)[0, :_WATCHED][:, part.columns] for part, array in pairs])
