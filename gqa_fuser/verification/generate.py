"""Play a script on anything that takes a step and a cache, and measure how far two results are apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.scripts import Script, alone

States = dict[str, Array]  # by the name of the past input
VOCABULARY = 97  # token numbers are below this


@dataclass(frozen=True)
class Player:
    """`forward(step, tokens, cache, shared)` gives [batch, new, channels], and the next cache."""

    facts: Facts
    pasts: Mapping[Tensor, np.dtype[np.generic]]
    forward: Callable[[Step, Array, States, bool], tuple[Array, States]]
    one_by_one: bool = False

    def play(self, script: Script, rows_alone: bool = False) -> tuple[list[Array], States]:
        """Each step's output, and the last cache. `rows_alone` runs each row by itself, without its padding."""
        steps = script.steps(self.one_by_one)
        everything = np.random.default_rng(1).integers(3, VOCABULARY, steps[-1].mask.shape)
        tokens = [everything[:, step.past : step.total] for step in steps]
        if not (rows_alone and script.is_padded):
            cache = self.cache(steps[0].batch, script.length + 3 if script.shared else script.cached, script.cached > 0)
            outputs = []
            for step, new in zip(steps, tokens, strict=True):
                output, cache = self.forward(step, new, cache, script.shared)
                outputs.append(output)
            return outputs, cache
        padded: dict[int, Array] = {}
        for row in range(steps[0].batch):
            cache = self.cache(1, 0, random=False)
            for number, step in alone(steps, row):
                valid = steps[number].valid
                output, cache = self.forward(step, tokens[number][row][valid[row]][None], cache, False)
                padded.setdefault(number, np.zeros((*valid.shape, output.shape[-1]), output.dtype))
                padded[number][row, valid[row]] = output[0]
        return [padded.get(number, np.zeros((*step.valid.shape, 1))) for number, step in enumerate(steps)], {}

    def cache(self, batch: int, length: int, random: bool) -> States:
        step, generator = Step.plain(batch, 1, length), np.random.default_rng(2)
        shapes = {past: step.shape(self.facts[past].dims) for past in self.pasts}
        return {
            past.name: (generator.standard_normal(shape, np.float32) if random else np.zeros(shape)).astype(
                self.pasts[past]
            )
            for past, shape in shapes.items()
        }


def token_errors(steps: list[Step], expected: list[Array], found: list[Array]) -> Array:
    """For each unpadded token, its largest difference relative to the largest expected value. NaN counts as inf."""
    wanted, got = [], []
    for step, want, have in zip(steps, expected, found, strict=True):
        if not step.valid.any():
            continue
        if step.new > 1 and 1 in (want.shape[1], have.shape[1]):  # logits of the last token only
            rows = np.flatnonzero(step.valid.any(axis=1))
            last = step.valid.cumsum(axis=1).argmax(axis=1)[rows]
            want, have = (each[rows, last if each.shape[1] > 1 else 0] for each in (want, have))
        elif want.shape == have.shape:
            want, have = want[step.valid], have[step.valid]
        if want.shape != have.shape:
            return np.array([np.inf])
        wanted.append(want)
        got.append(have)
    return differences(np.concatenate(wanted), np.concatenate(got))


def differences(expected: Array, found: Array) -> Array:
    if expected.shape != found.shape:
        return np.array([np.inf])
    expected, found = expected.astype(np.float32), found.astype(np.float32)
    with np.errstate(all="ignore"):
        errors = np.abs(found - expected).max(axis=-1) / max(float(np.abs(expected).max()), 1e-30)
    return np.asarray(np.where(np.isfinite(errors), errors, np.inf))


def is_finite(steps: list[Step], outputs: list[Array]) -> bool:
    """Whether the unpadded tokens' values are."""
    parts = (
        out[step.valid] if out.shape[:2] == step.valid.shape else out for step, out in zip(steps, outputs, strict=True)
    )
    return all(np.isfinite(part.astype(np.float32)).all() for part in parts)
