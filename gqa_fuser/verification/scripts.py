"""The generations on which two models, or two layers, are compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gqa_fuser.facts.size import Size
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import Step

_LIMITS = ("max_positions",)


@dataclass(frozen=True)
class Script:
    name: str
    prompt: tuple[str, ...]  # each row's mask
    chunks: tuple[int, ...]  # the sizes of the later steps
    may_raise: tuple[str, ...] = ()  # the restrictions that it can run into
    positions: Literal["counted", "shifted", "restarted"] = "counted"
    shift: int = 9
    cached: int = 0  # tokens that are in a cache of random values from the start
    shared: bool = False  # past and present are one buffer

    @property
    def is_padded(self) -> bool:
        return any("0" in row for row in self.prompt)

    @property
    def has_gaps(self) -> bool:
        """Whether any row has padding between two tokens."""
        return any("01" in (row + "1" * sum(self.chunks)).lstrip("0") for row in self.prompt)

    @property
    def length(self) -> int:
        return self.cached + len(self.prompt[0]) + sum(self.chunks)

    def fitted(self, batch: Size, new: Size, past: Size) -> Script:
        """With the sizes that the model fixes, if it fixes any."""
        script = self
        if isinstance(batch, int):
            rows = sorted(self.prompt)  # the most padded first
            script = replace(script, prompt=tuple(rows[i % len(rows)] for i in range(batch)))
        if isinstance(new, int) and new > 1:
            prompt = tuple("".join(row[i * len(row) // new] for i in range(new)) for row in script.prompt)
            script = replace(script, prompt=prompt, chunks=(new,), may_raise=(*script.may_raise, "batch_chunk"))
        if new == 1 and script.is_padded:  # the padding then comes a token at a time
            script = replace(script, may_raise=(*script.may_raise, "right_padding"))
        if isinstance(past, int):
            script = replace(script, cached=past, chunks=())
        return script

    def steps(self, one_by_one: bool = False) -> list[Step]:
        prompt = np.array([[int(bit) for bit in row] for row in self.prompt], np.int64)
        mask = np.pad(prompt, [(0, 0), (self.cached, sum(self.chunks))], constant_values=1)
        positions = Step.of(mask, mask.shape[1]).positions
        if self.positions != "counted":
            positions = positions + self.shift if self.positions == "shifted" else positions % 5
        sizes = [1] * (self.length - self.cached) if one_by_one else [prompt.shape[1], *self.chunks]
        ends = self.cached + np.cumsum(sizes)
        return [Step(mask[:, :end], positions[:, end - size : end]) for size, end in zip(sizes, ends, strict=True)]


_RIGHT = ("11111111111", "11111100000", "10000000000")
SCRIPTS = (
    Script("prompt and decode", ("1" * 11,), (1, 1), _LIMITS),
    Script("one-token prompt", ("1",), (1,), _LIMITS),
    Script("several tokens after a past", ("1" * 7,), (5, 1), ("one_token", *_LIMITS)),
    Script("several tokens after a past, in a batch", ("1" * 6,) * 2, (4,), ("batch_chunk", "one_token", *_LIMITS)),
    Script("right-padded prompts", _RIGHT, (), _LIMITS),
    Script("right-padded batch", _RIGHT, (1, 1), ("positions", "window_gap", *_LIMITS)),
    Script("left-padded batch", tuple(row[::-1] for row in _RIGHT), (1, 1), ("right_padding", *_LIMITS)),
    Script("gaps in the prompt", ("1" * 11, "11100001111"), (1,), ("right_padding", *_LIMITS)),
    Script("shifted positions", ("1" * 6,), (1,), ("positions", *_LIMITS), positions="shifted"),
    Script("restarted positions", ("1" * 8,), (1,), ("positions", *_LIMITS), positions="restarted"),
    Script("shared buffer", ("1" * 9,) * 2, (1, 1), _LIMITS, shared=True),
)


def far_script(cached: int) -> Script:
    return Script(f"decode after {cached} tokens", ("1",), (1,), _LIMITS, cached=cached)


def alone(steps: Sequence[Step], row: int) -> Iterator[tuple[int, Step]]:
    """One row without its padding: each step in which it has tokens, and that step's number."""
    for number, step in enumerate(steps):
        if (valid := step.valid[row]).any():
            mask: Array = np.ones((1, int(step.mask[row].sum())), np.int64)
            yield number, Step(mask, step.positions[row][valid][None])
