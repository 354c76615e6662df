"""Run a scenario on anything that takes a step and a cache: a whole model, or one layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.size import symbols
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import SPARE_SLOTS, Step
from gqa_fuser.verification.scenarios import ScenarioSpec, alone

States = dict[str, Array]  # by the name of the input
Outputs = dict[str, Array]
# From a step, its tokens, the states and whether these are shared buffers, to the outputs and the next states.
Forward = Callable[[Step, Array, States, bool], tuple[Outputs, States]]

VOCABULARY = 97  # token numbers are below this
_FIRST_TOKEN = 3  # those before it are often special
_LONGEST_COMPARED = 200  # tokens in a cache. A longer one is mostly the random values that it started with


@dataclass(frozen=True)
class Piece:
    """What one output says of one row of the batch in one step."""

    values_sc: Array  # for each unpadded token or, if the output has no token axis, one entry for the row
    by_token: bool
    ends_in_padding: bool  # either end does, so an output that is taken from there means nothing


@dataclass(frozen=True)
class RunOutputs:
    pieces: dict[str, dict[tuple[int, int], Piece]] = field(default_factory=dict)  # by output, then step and row
    # After the last step, if no padding or spare room is in them. None is one that holds only some of the tokens.
    states: dict[str, Array | None] = field(default_factory=dict)

    def add(self, outputs: Outputs, step: Step, number: int, rows: Sequence[int], whole: Step) -> None:
        """Record the outputs of `step`, which holds these `rows` of `whole`, the scenario's step of that `number`."""
        for name, array in outputs.items():
            for place, row in enumerate(rows):
                piece = _piece(array, step, place, ends_in_padding=not whole.valid[row, [0, -1]].all())
                if piece:
                    self.pieces.setdefault(name, {})[number, row] = piece

    @property
    def is_finite(self) -> bool:
        """True if no output has NaN or infinity. Minus infinity is allowed, since it is how a model bans a token."""
        pieces = [piece for output in self.pieces.values() for piece in output.values()]
        meant = [piece for piece in pieces if piece.by_token or not piece.ends_in_padding]
        return all((piece.values_sc.astype(np.float32) < np.inf).all() for piece in meant)


def _piece(array: Array, step: Step, row: int, ends_in_padding: bool) -> Piece | None:
    """One row's part of an output, or None if the output says nothing of that row's tokens."""
    valid = step.valid[row]
    if not valid.any() or not array.size:
        return None
    if array.shape[:2] == step.valid.shape:
        return Piece(array[row].reshape(step.new, -1)[valid], True, ends_in_padding)
    if array.shape[:1] == (step.batch,):
        return Piece(array[row].reshape(1, -1), False, ends_in_padding)
    if row == 0 and step.mask.all():
        return Piece(array.reshape(1, -1), False, ends_in_padding)
    return None


@dataclass(frozen=True)
class Runner:
    facts: Facts
    states: Mapping[Tensor, np.dtype[Any]]  # those that it carries from step to step
    forward: Forward
    one_by_one: bool = False
    windows: Mapping[Tensor, int] = field(default_factory=dict)  # the length of each state that is one window's buffer
    keeps_padding: bool = False  # whether what it gives for padded tokens counts too

    def steps(self, scenario: ScenarioSpec) -> list[Step]:
        return scenario.steps(self.one_by_one)

    def run_scenario(self, scenario: ScenarioSpec) -> RunOutputs:
        steps = self.steps(scenario)
        tokens_bt = _tokens(steps)
        batch = steps[0].batch
        length = scenario.length + SPARE_SLOTS if scenario.shared else scenario.cached
        states = self.first_states(batch, length, scenario.cached, scenario.length + SPARE_SLOTS)
        run = RunOutputs()
        for number, step in enumerate(steps):
            outputs, states = self.forward(step, tokens_bt[:, step.past : step.total], states, scenario.shared)
            counted = Step.plain(batch, step.new, step.past) if self.keeps_padding else step
            run.add(outputs, counted, number, range(batch), counted)
        if not scenario.is_padded and not scenario.shared and scenario.length <= _LONGEST_COMPARED:
            windowed = {tensor.name for tensor in self.windows}
            run.states.update({name: None if name in windowed else array for name, array in states.items()})
        return run

    def run_rows_alone(self, scenario: ScenarioSpec) -> RunOutputs:
        """Run each row of the scenario by itself, without its padding."""
        if not scenario.is_padded:
            return self.run_scenario(scenario)
        steps = self.steps(scenario)
        tokens_bt = _tokens(steps)
        first_states = self.first_states(
            steps[0].batch, scenario.cached, scenario.cached, scenario.length + SPARE_SLOTS
        )
        run = RunOutputs()
        for row in range(steps[0].batch):
            states = {name: array[row : row + 1] for name, array in first_states.items()}
            for number, step in alone(steps, row):
                whole = steps[number]
                tokens_s = tokens_bt[row, whole.past : whole.total][whole.valid[row]]
                outputs, states = self.forward(step, tokens_s[None], states, False)
                run.add(outputs, step, number, [row], whole)
        return run

    def first_states(self, batch: int, length: int, cached: int, capacity: int) -> States:
        """Caches of that length, or static ones of that capacity. They are random if any tokens are `cached`."""
        static = self.facts.signature.static
        names = {name for state in static.values() for name in symbols(state.length or 0)}
        step = replace(Step.plain(batch, 1, length), lengths=dict.fromkeys(names, capacity))
        generator = np.random.default_rng(2)
        states = {}
        for tensor, dtype in self.states.items():
            shape = self._shape(tensor, step)
            values = generator.standard_normal(shape, np.float32) if cached else np.zeros(shape, np.float32)
            if tensor in static:
                np.moveaxis(values, self.facts.signature.time_axis(tensor), 0)[cached:] = 0
            if tensor in self.windows:
                values = _last_window(values[:, :, :cached], self.windows[tensor])
            states[tensor.name] = values.astype(dtype, copy=False)
        return states

    def _shape(self, state: Tensor, step: Step) -> tuple[int, ...]:
        """The shape of a state at this step.

        A trimmed cache has the shape that the step before would have left it in.
        """
        cache = self.facts.signature.caches.get(state)
        if (
            cache
            and cache.output
            and cache.kind is StateKind.TRIMMED
            and step.past
            and self.facts[cache.output].is_sized
        ):
            return Step.plain(step.batch, 1, step.past - 1).shape(self.facts[cache.output].dims)
        return step.shape(self.facts[state].dims)


def windows_of(facts: Facts) -> dict[Tensor, int]:
    """The least length of each window-sized cache."""
    windows = {}
    for state in facts.signature.of_kind(StateKind.WINDOWED):
        nodes = [reader for reader in state.readers if reader.op == GQA]
        windows[state.input] = max((facts.fused.keys_seen(node) or 1 for node in nodes), default=1)
    return windows


def _last_window(cache_bgtd: Array, window: int) -> Array:
    """A cache as the buffer of one window holds it: the newest tokens, from slot 0 on."""
    kept_bgtd = cache_bgtd[:, :, -window:]
    return np.pad(kept_bgtd, [(0, 0), (0, 0), (0, window - kept_bgtd.shape[2]), (0, 0)])


def _tokens(steps: Sequence[Step]) -> Array:
    return np.random.default_rng(1).integers(_FIRST_TOKEN, VOCABULARY, steps[-1].mask.shape)
