"""For `bench`: one generation through a decoder and the graphs that work with it, with the time that each takes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.files.config import Config
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import cross_caches, handed_over
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.runner import VOCABULARY
from gqa_fuser.verification.samples.partners import Partners
from gqa_fuser.verification.samples.signals import Signals

Arrays = dict[str, Array]


class WholeGeneration:
    """Runs the graphs as a caller's loop does, with a growing cache. The tokens are arbitrary, as the time is the same.

    `beside` are the graphs among which the decoder's partners are found, and `open_session` loads one of them.
    """

    def __init__(
        self, decoder: ModelSession, beside: Sequence[Model], open_session: Callable[[ModelSession], None]
    ) -> None:
        self._config = Config.beside(decoder.facts.index.model.path)
        self._partners = Partners(decoder.facts, self._config)
        self._partners.neighbours = sorted(beside, key=lambda model: model.node_count)
        self._open_session = open_session
        self._sessions = {id(decoder.facts): decoder}
        self._signals: dict[int, Arrays] = {}
        self._milliseconds: dict[str, float] = {}

    @property
    def has_partners(self) -> bool:
        return self._partners.has_any

    @property
    def takes_prompt(self) -> bool:
        """False if the input is sound or an image alone, whose size the model decides."""
        encoder = self._partners.encoder
        return encoder is None or not self._takes_signals(encoder)

    def run(self, prompt: int, tokens: int) -> dict[str, float]:
        """Generate so many tokens, and give the milliseconds inside each graph. An encoder takes the prompt."""
        self._milliseconds = defaultdict(float)
        partners = self._partners
        if partners.tower:
            self._encode(partners.tower, prompt)
        given = self._encoded(prompt) if partners.encoder else {}
        first = 1 if partners.encoder else prompt
        if partners.later is None:  # without a cache, each step takes all the tokens again
            for length in range(first, first + tokens):
                self._step(partners.first, 0, length, given | self._empty_caches(partners.first, length))
            return self._milliseconds
        outputs = self._step(partners.first, 0, first, given | self._empty_caches(partners.first, first + tokens))
        given |= self._taken_over(partners.later, outputs, given)
        for past in range(first, first + tokens - 1):
            given |= _presents(partners.later, self._step(partners.later, past, 1, given))
        return self._milliseconds

    def _encoded(self, prompt: int) -> Arrays:
        """The encoder's states, and their mask under the name that each decoder has for it."""
        partners = self._partners
        assert partners.encoder
        given = handed_over(self._encode(partners.encoder, prompt), partners.first, partners.encoded)
        states = given[partners.encoded[0].name]
        for decoder in filter(None, (partners.first, partners.later)):
            if mask := decoder.signature.having(Role.ENCODER_MASK):
                given[mask.name] = np.ones((len(states), states.shape[-2]))
        return given

    def _encode(self, encoder: Facts, prompt: int) -> Arrays:
        if not self._takes_signals(encoder):
            return self._step(encoder, 0, prompt, {})
        if id(encoder) not in self._signals:
            self._signals[id(encoder)] = Signals(encoder, self._config, is_held_out=False).inputs(0, {})
        return self._timed(encoder, _inputs_among(encoder, self._signals[id(encoder)]))

    def _takes_signals(self, facts: Facts) -> bool:
        tokens = facts.signature.tokens
        return tokens is None or Signals(facts, self._config, is_held_out=False).is_audio(tokens)

    def _taken_over(self, later: Facts, outputs: Arrays, given: Arrays) -> Arrays:
        """The caches that the prompt's step has filled, as inputs of the graph for the later steps."""
        crossing = [cache for cache in cross_caches(later) if cache.name not in given]
        if later is not self._partners.first:
            carried = [state.input for state in later.signature.states if state.kind is not StateKind.CROSS]
            return handed_over(outputs, later, [*carried, *crossing])
        return _presents(later, outputs) | handed_over(outputs, later, crossing)

    def _empty_caches(self, facts: Facts, capacity: int) -> Arrays:
        return self._session(facts).runner.first_states(_rows(facts), 0, 0, capacity)

    def _step(self, facts: Facts, past: int, new: int, given: Arrays) -> Arrays:
        embedder = self._partners.embedder
        if embedder and facts is not embedder:
            self._step(embedder, 0, new, _no_features(embedder))  # `feeds` has embeddings that take as long
        tokens_bs = np.random.default_rng(past).integers(0, VOCABULARY, (_rows(facts), new))
        step = Step.plain(_rows(facts), new, past)
        return self._timed(facts, self._session(facts).feeds(step, tokens_bs, _inputs_among(facts, given)))

    def _timed(self, facts: Facts, feeds: Mapping[str, Array]) -> Arrays:
        model = self._session(facts)
        assert model.session and facts.index.model.path
        if model.needs_buffers:
            raise CannotRun(f"{facts.index.model.path.name} cannot grow its cache")
        names = list(dict.fromkeys(output.name for output in facts.index.main.outputs))
        start = time.perf_counter()
        outputs = model.session.run(feeds, names)
        self._milliseconds[facts.index.model.path.name] += 1000 * (time.perf_counter() - start)
        return dict(zip(names, outputs, strict=True))

    def _session(self, facts: Facts) -> ModelSession:
        if id(facts) not in self._sessions:
            session = ModelSession(facts, needs_tokens=False)
            self._open_session(session)
            self._sessions[id(facts)] = session
        return self._sessions[id(facts)]


def _rows(facts: Facts) -> int:
    return facts.signature.batch if isinstance(facts.signature.batch, int) else 1


def _presents(facts: Facts, outputs: Arrays) -> Arrays:
    """The caches for the next step. A merged decoder gives its cross caches in the first step alone."""
    carried = [state for state in facts.signature.states if state.kind is not StateKind.CROSS]
    return {state.input.name: outputs[state.output.name] for state in carried if state.output}


def _inputs_among(facts: Facts, arrays: Mapping[str, Array]) -> Arrays:
    """Those of the arrays that the graph takes, in its types."""
    taken = [tensor for tensor in facts.index.main.inputs if tensor.name in arrays]
    return {each.name: np.asarray(arrays[each.name], numpy_type(facts[each].dtype), order="C") for each in taken}


def _no_features(embedder: Facts) -> Arrays:
    """For an embedding graph that merges an image's features by itself."""
    floats = [tensor for tensor in embedder.index.main.inputs if embedder[tensor].dtype in FLOATS]
    return {each.name: np.zeros([dim if isinstance(dim, int) else 0 for dim in embedder[each].dims]) for each in floats}
