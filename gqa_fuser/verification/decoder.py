"""A whole model in a session, driven by its signature."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import Role, StateKind
from gqa_fuser.facts.tensor_info import FLOATS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, LOOKUPS
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ort.session import Session, model_session
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.player import VOCABULARY, Outputs, Player, States
from gqa_fuser.verification.scripts import Script

LOGITS = ""  # the key of the main output, whatever each model calls it
_SPREAD = 0.3  # of random embeddings and encoder states
_SHORT_PAST = 5  # for a model whose cache the caller has to extend


class Decoder:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.signature = facts.signature
        self.name = str(facts.index.model.path or "the model")
        if self.signature.tokens is None:
            raise InputError(f"No input of {self.name} holds a batch of tokens or embeddings. Give a decoder.")
        carried = [state for state in self.signature.states if state.kind is not StateKind.CROSS]
        self._pasts = {state.output.name: state.input.name for state in carried if state.output}
        self._continues = all(state.output for state in carried)
        state_outputs = {state.output for state in self.signature.states}
        self._outputs = [tensor.name for tensor in facts.index.main.outputs if tensor not in state_outputs]
        self._vocabulary = _vocabulary(facts)
        self._session: Session | None = None
        types = {state.input: numpy_type(state.dtype) for state in carried}
        self.player = Player(facts, types, self._forward, one_by_one=self.signature.new == 1)

    @property
    def grouped_nodes(self) -> list[Node]:
        return [node for node in self.facts.index.nodes() if node.op == GQA]

    def fitted(self, script: Script) -> Script:
        """The nearest script that the model can play."""
        signature = self.signature
        script = script.fitted(signature.batch, signature.new, signature.past)
        return script if self._continues else script.one_step(script.cached or _SHORT_PAST)

    def open(self, provider: str, threads: int = 0) -> float:
        """Make the session, and return the seconds that it took."""
        start = time.perf_counter()
        model = self.facts.index.model
        self._session = model_session(model.path or model.whole().SerializeToString(), provider, threads)
        return time.perf_counter() - start

    def close(self) -> None:
        self._session = None

    def feeds(self, step: Step, tokens_bs: Array, states: States) -> dict[str, Array]:
        feeds = dict(states)
        for tensor in self.signature.roles:
            if tensor.name not in feeds:
                dtype = numpy_type(self.facts[tensor].dtype)
                feeds[tensor.name] = np.asarray(self._value(tensor, step, tokens_bs), dtype, order="C")
        return feeds

    def _value(self, tensor: Tensor, step: Step, tokens_bs: Array) -> Array:
        info = self.facts[tensor]
        role = self.signature.roles[tensor]
        if tensor is self.signature.tokens:
            return self._tokens(step.shape(info.dims), tokens_bs, is_embedded=info.dtype in FLOATS)
        if info.dtype in FLOATS and role not in (Role.MASK, Role.ENCODER_MASK, Role.SCORE_MASK, Role.POSITIONS):
            shape = step.shape(info.shape or ())
            return np.broadcast_to(np.random.default_rng(0).normal(0, _SPREAD, shape[1:]), shape)
        return step.feed(self.facts, tensor)

    def _tokens(self, shape: tuple[int, ...], tokens_bs: Array, is_embedded: bool) -> Array:
        channels = shape[2:]
        if is_embedded:
            table: Array = np.random.default_rng(0).normal(0, _SPREAD, (VOCABULARY, *channels))
            return table[tokens_bs]
        codebooks = np.arange(np.prod(channels, dtype=int)).reshape(channels)
        return np.asarray(np.add.outer(tokens_bs, codebooks) % self._vocabulary)

    def run(self, feeds: Mapping[str, Any], shared: bool) -> dict[str, Array]:
        """Every output, apart from the presents if they are in the buffers of their pasts."""
        assert self._session
        if shared:
            return dict(zip(self._outputs, self._session.run_in_place(feeds, self._outputs, self._pasts), strict=True))
        names = [*self._outputs, *self._pasts]
        return dict(zip(names, self._session.run(feeds, names), strict=True))

    def _forward(self, step: Step, tokens_bs: Array, states: States, shared: bool) -> tuple[Outputs, States]:
        results = self.run(self.feeds(step, tokens_bs, states), shared)
        following = {past: results[present] for present, past in self._pasts.items() if present in results}
        outputs = {LOGITS if name == self.signature.logits.name else name: results[name] for name in self._outputs}
        return outputs, states | following


def _vocabulary(facts: Facts) -> int:
    """The rows of the table that the tokens select from."""
    for node in facts.index.nodes():
        if node.op in LOOKUPS and facts.is_data(node.output) and not facts.is_data(node.required(0)):
            shape = facts[node.required(0)].shape
            if shape and isinstance(shape[0], int) and shape[0]:
                return shape[0]
    return VOCABULARY
