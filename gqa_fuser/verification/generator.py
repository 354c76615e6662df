"""A graph with its own weights on the CPU: what it gives for some inputs, with its cache carried from step to step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from onnx import GraphProto, TensorProto, helper

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.main_output import find_main_output
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.analysis.tensor_info import FLOATS, HALVES, INTEGERS
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.session import CannotLoad, CannotRun
from gqa_fuser.verification.model_session import ModelSession, takes_one_token
from gqa_fuser.verification.reduced_model import for_the_cpu, rounding_copy
from gqa_fuser.verification.runner import VOCABULARY
from gqa_fuser.verification.staged_session import StagedSession, TensorKey, Tick, Values, Watch

_LATER_TOKENS = 16  # of a row, go one at a time, so that the cache is measured too
_STATES_RANK = 3  # [rows, tokens, channels]


@dataclass(frozen=True)
class Batch:
    """Some rows of input for one graph. What it leaves out follows from the tokens, as masks and positions do."""

    tokens: Array | None = None  # ids as [rows, tokens], or embeddings. None if the graph takes neither
    given: Mapping[str, Array] = field(default_factory=dict)  # other inputs, by name
    start: int = 0  # how many of the tokens are in the caches that are given
    counted: Sequence[range] = ()  # for each row, the tokens that a loss is to count, if not all

    def first_rows(self, most_tokens: int) -> Batch:
        """The batch with no more rows than have that many tokens, and at least one."""
        if self.tokens is None:
            return self
        rows = max(most_tokens // self.tokens.shape[1], 1)
        given = {
            name: array[:rows] if array.shape[:1] == self.tokens.shape[:1] else array
            for name, array in self.given.items()
        }
        return Batch(self.tokens[:rows], given, self.start, self.counted[:rows])


def takes_ids(facts: Facts) -> bool:
    tokens = facts.signature.tokens
    return tokens is not None and facts[tokens].dtype in INTEGERS and len(facts[tokens].dims) == 2


def cross_caches(facts: Facts) -> list[Tensor]:
    """The inputs that hold the keys and values of cross attention, for each head."""
    crossing = facts.signature.of_kind(StateKind.CROSS)
    return [state.input for state in crossing if len(facts[state.input].shape or ()) != _STATES_RANK]


def encoder_inputs(facts: Facts) -> list[Tensor]:
    """The inputs that hold an encoder's states. Behind a quantized projection, the signature takes them for a cache."""
    signature = facts.signature
    crossing = {state.input for state in signature.of_kind(StateKind.CROSS)}.difference(cross_caches(facts))
    return [tensor for tensor, role in signature.roles.items() if role is Role.ENCODER_STATES or tensor in crossing]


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
    has_no_prompt = signature.branch is None and (takes_one_token(facts) or bool(cross_caches(facts)))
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
    # Without a cache or an encoder, a head that is not as wide as the vocabulary gives labels or an embedding.
    is_other = takes_ids(facts) and not (facts.signature.states or encoder_inputs(facts))
    return main.head is not None and main.width != 1 and not (is_other and 0 < main.width < vocabulary(facts))


def is_fused_causally(facts: Facts) -> bool:
    """True if the graph has GroupQueryAttention, and none that looks ahead."""
    nodes = [node for node in facts.index.nodes() if node.op == GQA]
    return bool(nodes) and all(node.get("causal", 1) for node in nodes)


def most_tokens(facts: Facts) -> int:
    """The longest row that the graph's caches and its guards allow."""
    record = facts.fusion
    capacities = [state.length for state in facts.signature.static.values() if isinstance(state.length, int)]
    guarded = (record.max_positions, record.angle_change) if record else ()
    return min([MAX_POSITIONS, *capacities, *filter(None, guarded)])


def fitted(facts: Facts, length: int) -> int:
    """The nearest number of tokens that the graph takes."""
    new = facts.signature.new
    return new if isinstance(new, int) and not continues(facts) else min(length, most_tokens(facts))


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


class Generator:
    """Runs a graph on batches, and carries its cache from step to step.

    Without `keeps`, every step loads the weights again. With `as_written`, the model keeps its types and is optimized,
    as it is for a user. `watch` is called with each of the `watched` tensors. `switches` are constants that each
    run has to give instead.
    """

    def __init__(
        self,
        facts: Facts,
        keeps: bool,
        watched: Collection[TensorKey] = (),
        watch: Watch | None = None,
        as_written: bool = False,
        switches: Collection[str] = (),
    ) -> None:
        self.facts = facts
        self.keeps = keeps
        self._as_written = as_written
        model = for_the_cpu(facts) if as_written else rounding_copy(facts)
        _make_inputs_of(switches, model.proto.graph)
        self._open = partial(
            StagedSession, model, watched=watched, watch=watch, optimizes=as_written, reuses=bool(switches)
        )
        self._session = self._open(keeps)
        self._one_by_one = is_for_later_steps(facts)
        self._model = ModelSession(facts, widened=not as_written) if facts.signature.tokens else None
        self._inputs = {tensor.name: tensor for tensor in facts.index.main.inputs}

    def start(self, batch: Batch) -> Run:
        """If the graph cannot take the caches that are given, as a quantized one cannot, it fills its own."""
        given = {name: array for name, array in batch.given.items() if name in self._inputs}
        if self._model is None or batch.tokens is None:
            return Run(batch, self._typed(given), 0)
        rows, length = batch.tokens.shape[:2]
        fixed = self.facts.signature.past
        cached = fixed if isinstance(fixed, int) else 0
        empty = self._model.runner.first_states(rows, cached, cached, cached + length)
        if batch.start and all(name in given and self._can_go_on(name, given[name], batch.start) for name in empty):
            return Run(batch, self._typed(given), batch.start)
        return Run(batch, self._typed(given) | empty, 0)

    def _can_go_on(self, name: str, state: Array, cached: int) -> bool:
        signature, tensor = self.facts.signature, self._inputs[name]
        if not fits(self.facts, tensor, state.shape) or self.facts[tensor].dtype not in FLOATS:
            return False
        return tensor not in signature.caches or state.shape[signature.time_axis(tensor)] == cached

    def steps(
        self,
        runs: Sequence[Run],
        later: int | None = None,
        outputs: Collection[str] | None = None,
        progress: Tick | None = None,
    ) -> Iterator[tuple[int, Values]]:
        """Take each run to its end, and give its number and its outputs after each step.

        The last `later` tokens of a row go one at a time, if the graph allows. By default that depends on `keeps`.
        If `outputs` are named, the last step gives no others, and so the runs cannot go on after it.
        """
        try:
            yield from self._steps(runs, later, outputs, progress)
        except CannotLoad:
            raise
        except CannotRun:
            if self._one_by_one or not continues(self.facts):
                raise
            # A trace may have fixed the most tokens of a step, as that of a chunked scan does, and no shape shows it.
            self._one_by_one = True
            self._session = self._session if self.keeps else self._open(True)
            yield from self._steps(runs, later, outputs, progress)

    def _steps(
        self, runs: Sequence[Run], later: int | None, wanted: Collection[str] | None, progress: Tick | None
    ) -> Iterator[tuple[int, Values]]:
        plans = [self._ends(run, later) for run in runs]
        count = max(map(len, plans), default=0)
        for step in range(count):
            ends = {number: plan[step] for number, plan in enumerate(plans) if step < len(plan)}
            feeds = [self._feeds(runs[number], end) for number, end in ends.items()]
            names = wanted if step == count - 1 else None
            results = self._session.run_all(feeds, names, progress if step == 0 else None)
            for (number, end), outputs in zip(ends.items(), results, strict=True):
                if names is None:
                    runs[number].inputs |= self._next_states(outputs, is_first=not runs[number].place)
                runs[number].place = 0 if self._takes_prefixes else end
                yield number, outputs

    def _next_states(self, outputs: Values, is_first: bool) -> dict[str, Array]:
        signature = self.facts.signature
        states = [state for state in signature.states if state.kind is not StateKind.CROSS]
        presents = {state.input.name: state.output.name for state in states if state.output}
        following = {past: outputs[present] for past, present in presents.items()}
        if not signature.branch or not is_first:
            return following
        # A merged decoder gives its cross caches in the first step alone.
        others = {name: array for name, array in outputs.items() if name not in presents.values()}
        return following | handed_over(others, self.facts, cross_caches(self.facts))

    def _ends(self, run: Run, later: int | None) -> list[int]:
        """The number of tokens that have been taken after each step."""
        if run.batch.tokens is None:
            return [0]
        length = run.batch.tokens.shape[1]
        if not continues(self.facts):
            shows_more = later is None and self.keeps and self._takes_prefixes
            return list(range(max(length - _LATER_TOKENS, 0) + 1, length + 1)) if shows_more else [length]
        if self._one_by_one or (gives_one_token(self.facts) and self.keeps and later != 0):
            return list(range(run.place + 1, length + 1))
        if later is None:
            later = _LATER_TOKENS if self.keeps else 1
        return list(range(length - min(later, (length - run.place) // 2), length + 1))

    @cached_property
    def _takes_prefixes(self) -> bool:
        """True for a decoder with no past that gives its last token's logits. Earlier ones take a run each."""
        facts = self.facts
        is_open = not isinstance(facts.signature.new, int) and not facts.signature.states
        return is_open and gives_one_token(facts) and is_fused_causally(facts) and predicts_tokens(facts)

    def _feeds(self, run: Run, end: int) -> dict[str, Array]:
        signature = self.facts.signature
        tokens, own = run.batch.tokens, signature.tokens
        if self._model is None or tokens is None or own is None:
            return run.inputs
        past = signature.past if isinstance(signature.past, int) else run.place
        step = Step.plain(len(tokens), end - run.place, past)
        new = tokens[:, run.place : end]
        inputs = dict(run.inputs)
        for name, whole in run.batch.given.items():  # such as token types
            length = (self.facts[self._inputs[name]].shape or ())[1:2] if name in inputs else ()
            if (
                length in ((signature.new,), (signature.total,))
                and signature.roles[self._inputs[name]] is not Role.STATE
            ):
                inputs |= self._typed({name: whole[:, run.place if length == (signature.new,) else 0 : end]})
        if new.ndim == len(self.facts[own].dims) and not signature.front:
            inputs |= self._typed({own.name: new})
        return self._model.feeds(step, new, inputs)

    def _typed(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays in the types that the session takes."""
        typed = {}
        for name, array in arrays.items():
            dtype = self.facts[self._inputs[name]].dtype or TensorProto.FLOAT
            is_widened = dtype in HALVES and not self._as_written
            typed[name] = np.asarray(array, numpy_type(TensorProto.FLOAT if is_widened else dtype), order="C")
        return typed


def _make_inputs_of(constants: Collection[str], graph: GraphProto) -> None:
    for place in reversed([place for place, each in enumerate(graph.initializer) if each.name in constants]):
        constant = graph.initializer.pop(place)
        graph.input.append(helper.make_tensor_value_info(constant.name, constant.data_type, constant.dims))


def fits(facts: Facts, tensor: Tensor, shape: Sequence[int]) -> bool:
    """True if the shape has the tensor's rank and its fixed sizes, with any number of rows."""
    dims = facts[tensor].shape
    if dims is None:
        return True
    sizes = list(zip(dims, shape, strict=False))[1:]
    return len(dims) == len(shape) and all(fixed == size for fixed, size in sizes if isinstance(fixed, int))


def handed_over(outputs: Mapping[str, object], facts: Facts, inputs: Sequence[Tensor]) -> dict[str, Array]:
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
