"""The generations on which two models, or two layers, are compared, and whether a rewrite has to get each right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gqa_fuser.analysis.size import Size, constant_term
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import SPARE_SLOTS, Step
from gqa_fuser.verification.odd_feeds import Oddity, OddStep

_RESTART = 5  # restarted positions count up to this, again and again


@dataclass(frozen=True)
class ScenarioSpec:
    name: str
    prompt: tuple[str, ...]  # each row's mask
    chunks: tuple[int, ...]  # the sizes of the later steps
    positions: Literal["counted", "shifted", "restarted"] = "counted"
    shift: int = 9
    cached: int = 0  # tokens that are in a cache of random values from the start
    shared: bool = False  # past and present are one buffer
    oddity: Oddity | None = None
    # "ragged" rows are ones and then zeros at every step, and "fixed" ones are as wide as the buffer.
    masks: Literal["growing", "ragged", "fixed"] = "growing"
    rows_are_requests: bool = False  # each is to give what it would alone

    @property
    def is_padded(self) -> bool:
        return any("0" in row for row in self.prompt) or self.oddity is Oddity.GIVEN_CACHE

    @property
    def is_right_padded(self) -> bool:
        """True if all padding is on the right, or there is none."""
        return all(row.startswith("1") and "01" not in row for row in self.prompt)

    @property
    def has_gaps(self) -> bool:
        """Whether any row has padding between two tokens."""
        earlier = "1" if self.cached else ""
        later = "1" if self.chunks else ""
        return any("01" in (earlier + row + later).lstrip("0") for row in self.prompt)

    @property
    def length(self) -> int:
        return self.cached + len(self.prompt[0]) + sum(self.chunks)

    def as_reference(self) -> ScenarioSpec:
        """The same tokens in a form that any original takes: with a growing cache and a growing mask."""
        return replace(self, shared=False, masks="growing")

    def unpadded(self) -> ScenarioSpec:
        return replace(self, prompt=tuple(row.replace("0", "1") for row in self.prompt))

    def one_step(self, cached: int) -> ScenarioSpec:
        """The scenario's prompt alone, after that many cached tokens."""
        return replace(self, cached=cached, chunks=())

    def fitted(self, batch: Size, new: Size, past: Size, front: Size = 0) -> ScenarioSpec:
        """The nearest scenario that has the sizes that the model fixes, if it fixes any."""
        scenario = self
        if isinstance(batch, int):
            rows = sorted(self.prompt)  # the most padded first
            scenario = replace(scenario, prompt=tuple(rows[row % len(rows)] for row in range(batch)))
        if fixed := constant_term(front):  # every step starts with those rows
            prompt = tuple("1" * fixed + row for row in scenario.prompt)
            scenario = replace(scenario, prompt=prompt, chunks=tuple(fixed + size for size in scenario.chunks))
        if isinstance(new, int) and (new > 1 or isinstance(past, int)):
            scenario = replace(scenario, prompt=tuple(_stretched(row, new) for row in scenario.prompt), chunks=(new,))
        if isinstance(past, int):
            scenario = scenario.one_step(past)
        return scenario

    def steps(self, one_by_one: bool = False) -> list[Step]:
        prompt = np.array([[int(bit) for bit in row] for row in self.prompt], np.int64)
        mask = np.pad(prompt, [(0, 0), (self.cached, sum(self.chunks))], constant_values=1)
        if self.oddity is Oddity.GIVEN_CACHE:
            mask[:, : self.cached][:, 1:2] = 0
        positions = Step.of(mask, self.length).positions
        if self.positions == "shifted":
            positions = positions + self.shift
        if self.positions == "restarted":
            positions = positions % _RESTART
        sizes = [1] * (self.length - self.cached) if one_by_one else [prompt.shape[1], *self.chunks]
        ends = self.cached + np.cumsum(sizes)
        steps = [Step(mask[:, :end], positions[:, end - size : end]) for size, end in zip(sizes, ends, strict=True)]
        if self.masks != "growing":
            return [replace(step, fed_mask=self._fed(step.mask)) for step in steps]
        if self.oddity is None:
            return steps
        return [OddStep(step.mask, step.positions, self.oddity) for step in steps[:1]]

    def _fed(self, mask: Array) -> Array:
        if self.masks == "ragged":
            return np.sort(mask)[:, ::-1]
        return np.pad(mask, [(0, 0), (0, self.length + SPARE_SLOTS - mask.shape[1])])


def _stretched(row: str, length: int) -> str:
    return "".join(row[place * len(row) // length] for place in range(length))


_RIGHT = ("11111111111", "11111100000", "10000000000")
_LEFT = tuple(row[::-1] for row in _RIGHT)
PLAIN = ScenarioSpec("prompt and decode", ("11111111111",), (1, 1))
RIGHT_PADDED = ScenarioSpec("right-padded batch", _RIGHT, (1, 1))
SCENARIOS = (
    PLAIN,
    ScenarioSpec("one-token prompt", ("1",), (1,)),
    ScenarioSpec("several tokens after a past", ("1111111",), (5, 1)),
    ScenarioSpec("several tokens after a past, in a batch", ("111111", "111111"), (4,)),
    ScenarioSpec("right-padded prompts", _RIGHT, ()),
    RIGHT_PADDED,
    ScenarioSpec("left-padded batch", _LEFT, (1, 1)),
    ScenarioSpec("gaps in the prompt", ("11111111111", "11100001111"), (1,)),
    ScenarioSpec("padding after a past", ("01011",), (1,), cached=4),
    ScenarioSpec("shifted positions", ("111111",), (1,), positions="shifted"),
    ScenarioSpec("restarted positions", ("11111111",), (1,), positions="restarted"),
    ScenarioSpec("shared buffer", ("111111111", "111111111"), (1, 1), shared=True),
)
SPARE_ROOM_SCENARIOS = (
    ScenarioSpec("requests of different lengths", _RIGHT, (1, 1), shared=True, masks="ragged", rows_are_requests=True),
    ScenarioSpec("mask of fixed width", ("1111111",), (3, 1, 1), shared=True, masks="fixed"),
)
LONG = ScenarioSpec("long generation", ("1" * 24,), (24, 24, 24, 24, 24, 1, 1))
# Each is one step after a past. Only a whole model has the inputs for them.
_ODD_PROMPTS = {Oddity.ONE_COLUMN: ("1",), Oddity.ONE_ROW: ("1", "1", "1")}
ODD_SCENARIOS = tuple(
    ScenarioSpec(oddity.value, _ODD_PROMPTS.get(oddity, ("111",)), (), cached=5, oddity=oddity) for oddity in Oddity
)


def far_scenario(cached: int) -> ScenarioSpec:
    return ScenarioSpec(f"decode after {cached} tokens", ("1",), (1,), cached=cached)


def alone(steps: Sequence[Step], row: int) -> Iterator[tuple[int, Step]]:
    """One row without its padding: each step in which it has tokens, and that step's number."""
    for number, step in enumerate(steps):
        valid = step.valid[row]
        if valid.any():
            mask: Array = np.ones((1, int(step.mask[row].sum())), np.int64)
            yield number, Step(mask, step.positions[row][valid][None])


@dataclass(frozen=True)
class Risk:
    """One of a model's restrictions, with a test of whether a step breaks it."""

    message: str
    enforced: bool  # whether the model raises, rather than going wrong
    is_tripped_by: Callable[[Step], bool]


@dataclass(frozen=True)
class Expectation:
    may_raise: bool
    unguarded: str | None  # if it runs into such a restriction, that one's message. The result then means nothing
    is_unsafe: bool  # nothing is sure to stop the step, on which an older kernel may reach outside its buffers


def expectation(risks: Sequence[Risk], steps: Sequence[Step]) -> Expectation:
    tripped = [risk for risk in risks if any(map(risk.is_tripped_by, steps))]
    unguarded = next((risk.message for risk in tripped if not risk.enforced), None)
    is_unsafe = bool(tripped) and not any(risk.enforced for risk in tripped)
    return Expectation(may_raise=bool(tripped), unguarded=unguarded, is_unsafe=is_unsafe)
