"""A graph with its own weights on the CPU: what it gives for some inputs, with its cache carried from step to step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.main_output import find_main_output
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.tensor_info import FLOATS, HALVES
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.model_session import ModelSession, takes_one_token
from gqa_fuser.verification.reduced_model import for_the_cpu, rounding_copy
from gqa_fuser.verification.runner import VOCABULARY
from gqa_fuser.verification.staged_session import StagedSession, TensorKey, Values, Watch

_LATER_TOKENS = 16  # of a row, go one at a time, so that the cache is measured too
_LOADING_STEPS = 4  # the most, if each step loads the weights again and takes only one token


@dataclass(frozen=True)
class Batch:
    """Some rows of input for one graph. What it leaves out follows from the tokens, as masks and positions do."""

    tokens: Array | None = None  # ids as [rows, tokens], or embeddings. None if the graph takes neither
    given: Mapping[str, Array] = field(default_factory=dict)  # other inputs, by name
    start: int = 0  # how many of the tokens are in the caches that are given
    lengths: Sequence[int] = ()  # of each row up to its end token, if what follows that is to be ignored


def continues(facts: Facts) -> bool:
    """True if the graph can go on from the caches that it gives, one token at a time."""
    signature = facts.signature
    if signature.tokens is None or signature.front:
        return False
    carried = [state for state in signature.states if state.kind is not StateKind.CROSS]
    gives_them = bool(signature.caches or signature.static) and all(state.output for state in carried)
    is_open = not isinstance(signature.past, int) or bool(signature.static)
    return gives_them and is_open and (signature.new == 1 or not isinstance(signature.new, int))


def is_for_later_steps(facts: Facts) -> bool:
    """True if the graph takes one token a step, or takes the cross caches that only a prompt's graph makes."""
    signature = facts.signature
    has_no_prompt = signature.branch is None and (takes_one_token(facts) or bool(signature.of_kind(StateKind.CROSS)))
    return continues(facts) and (signature.new == 1 or has_no_prompt)


def gives_one_token(facts: Facts) -> bool:
    """True if the graph gives only the last token's logits."""
    return (facts[facts.signature.logits].shape or ())[1:2] == (1,)


def predicts_tokens(facts: Facts) -> bool:
    """True if the main output is a distribution for each token. That of an embedder or a reranker is not."""
    logits = facts[facts.signature.logits]
    if facts.signature.tokens is None or logits.dtype not in FLOATS or len(logits.shape or ()) != 3:
        return False
    presents = [state.output for state in facts.signature.states]
    main = find_main_output(facts.index, Flow(facts.index), presents)
    return main.head is not None and main.width != 1


def fitted(facts: Facts, rows: int, length: int) -> tuple[int, int]:
    """The nearest numbers of rows and of tokens that the graph takes."""
    signature = facts.signature
    record = facts.fusion
    capacities = [state.length for state in signature.static.values() if isinstance(state.length, int)]
    limits = (record.max_positions, record.angle_change) if record else ()  # a guard raises past these
    length = min([length, *capacities, *filter(None, limits)])
    if isinstance(signature.new, int) and not continues(facts):
        length = signature.new
    return signature.batch if isinstance(signature.batch, int) else rows, length


def vocabulary(facts: Facts) -> int:
    """The number of token ids that the graph can be given."""
    tokens = facts.signature.tokens
    return VOCABULARY if tokens is None or facts[tokens].dtype in FLOATS else ModelSession(facts).vocabulary


@dataclass
class Run:
    """A batch on its way through a graph."""

    batch: Batch
    inputs: dict[str, Array]  # those that are given, and the caches so far
    place: int  # how many tokens are in those caches
    outputs: Values = field(default_factory=dict)  # of the last step


class Generator:
    """Runs a graph on batches, and carries its cache from step to step.

    Without `keeps`, every step loads the weights again. With `as_written`, the model keeps its types and is optimized,
    as it is for a user. `watch` is called with each of the `watched` tensors.
    """

    def __init__(
        self,
        facts: Facts,
        keeps: bool,
        watched: Collection[TensorKey] = (),
        watch: Watch | None = None,
        as_written: bool = False,
    ) -> None:
        self.facts = facts
        self.keeps = keeps
        self._as_written = as_written
        model = for_the_cpu(facts) if as_written else rounding_copy(facts)
        self._session = StagedSession(model, keeps, watched, watch, as_written)
        self._model = ModelSession(facts, widened=not as_written) if facts.signature.tokens else None
        self._inputs = {tensor.name: tensor for tensor in facts.index.main.inputs}

    def start(self, batch: Batch) -> Run:
        given = {name: self._typed(name, array) for name, array in batch.given.items() if name in self._inputs}
        if self._model is None or batch.tokens is None:
            return Run(batch, given, 0)
        rows, length = batch.tokens.shape[:2]
        fixed = self.facts.signature.past
        cached = fixed if isinstance(fixed, int) else 0
        states = self._model.runner.first_states(rows, cached, cached, cached + length)
        return Run(batch, states | given, batch.start)

    def advance(self, runs: Sequence[Run], ends: Sequence[int]) -> None:
        """Run one step of each run, which takes its tokens up to that end."""
        feeds = [self._feeds(run, end) for run, end in zip(runs, ends, strict=True)]
        for run, end, outputs in zip(runs, ends, self._session.run_all(feeds), strict=True):
            states = [state for state in self.facts.signature.states if state.kind is not StateKind.CROSS]
            run.inputs |= {state.input.name: outputs[state.output.name] for state in states if state.output}
            if self.facts.signature.branch and not run.place:
                crossing = self.facts.signature.of_kind(StateKind.CROSS)
                own = {state.output.name for state in states if state.output} | {self.facts.signature.logits.name}
                others = {name: array for name, array in outputs.items() if name not in own}
                run.inputs |= handed_over(others, self.facts, [state.input for state in crossing])
            run.place, run.outputs = end, outputs

    def steps(self, runs: Sequence[Run], later: int | None = None) -> Iterator[tuple[int, Values]]:
        """Take each run to its end, and give its number and its outputs after each step.

        The last `later` tokens of a row go one at a time, if the graph allows. By default that depends on `keeps`.
        """
        plans = [self._ends(run.batch, later) for run in runs]
        for step in range(max(map(len, plans), default=0)):
            numbers = [number for number, plan in enumerate(plans) if step < len(plan)]
            self.advance([runs[number] for number in numbers], [plans[number][step] for number in numbers])
            yield from ((number, runs[number].outputs) for number in numbers)

    def _ends(self, batch: Batch, later: int | None) -> list[int]:
        """The number of tokens that have been taken after each step."""
        if batch.tokens is None:
            return [0]
        length = batch.tokens.shape[1]
        if not continues(self.facts):
            return [length]
        if is_for_later_steps(self.facts) or (gives_one_token(self.facts) and self.keeps):
            last = length if self.keeps else min(length, batch.start + _LOADING_STEPS)
            return list(range(batch.start + 1, last + 1))
        if later is None:
            later = _LATER_TOKENS if self.keeps else 1
        return list(range(length - min(later, (length - batch.start) // 2), length + 1))

    def _feeds(self, run: Run, end: int) -> dict[str, Array]:
        tokens, own = run.batch.tokens, self.facts.signature.tokens
        if self._model is None or tokens is None or own is None:
            return run.inputs
        fixed = self.facts.signature.past
        step = Step.plain(len(tokens), end - run.place, fixed if isinstance(fixed, int) else run.place)
        new = tokens[:, run.place : end]
        if new.dtype.kind in "iu":
            return self._model.feeds(step, new, run.inputs)
        return self._model.feeds(step, new, run.inputs | {own.name: self._typed(own.name, new)})

    def _typed(self, name: str, array: Array) -> Array:
        dtype = self.facts[self._inputs[name]].dtype or TensorProto.FLOAT
        is_widened = dtype in HALVES and not self._as_written
        return np.asarray(array, numpy_type(TensorProto.FLOAT if is_widened else dtype), order="C")


def fits(facts: Facts, tensor: Tensor, shape: Sequence[int]) -> bool:
    """True if the shape has the tensor's rank and its fixed sizes."""
    dims = facts[tensor].shape
    if dims is None:
        return True
    return len(dims) == len(shape) and all(a == b for a, b in zip(dims, shape, strict=True) if isinstance(a, int))


def handed_over(outputs: Values, facts: Facts, inputs: Sequence[Tensor]) -> dict[str, Array]:
    """A value for each of these inputs, out of the outputs of an earlier step. Raises CannotRun if one has none.

    No graph says which output a caller passes to which input. Of those that fit, it is the one whose name ends most
    like the input's, and otherwise the first.
    """
    left = {name: array for name, array in outputs.items() if isinstance(array, np.ndarray)}
    found = {}
    for tensor in inputs:
        names = [name for name, array in left.items() if fits(facts, tensor, array.shape)]
        if not names:
            raise CannotRun(f"no output of the step before has the shape of '{tensor.name}'")
        found[tensor.name] = left.pop(max(names, key=lambda name: _common_ending(name, tensor.name)))
    return found


def _common_ending(first: str, second: str) -> int:
    shorter = min(len(first), len(second))
    return next((count for count in range(shorter) if first[-1 - count] != second[-1 - count]), shorter)


can_generate = continues  # until pipeline.py has dropped its measure_graph
