"""A whole model in a session, driven by the roles of its inputs."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.interface import cache_pairs
from gqa_fuser.facts.tensor_info import FLOATS
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import LOOKUPS
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ort import session
from gqa_fuser.probe.evaluate import CannotRun
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.generate import VOCABULARY, Player, States

_FAILURES: tuple[type[Exception], ...] = (*session.FAILURES, ValueError)


class Decoder:
    def __init__(self, model: Model) -> None:
        self.name = str(model.path or "the model")
        self.facts = facts = Facts(Index(model), optimistic=True)
        if facts.signature.tokens is None:
            raise InputError(f"No input of {self.name} holds a batch of tokens or embeddings. Give a decoder.")
        self.pairs = cache_pairs(facts)
        self._model = model
        self._session: Any = None
        tables = [node.required(0) for node in facts.index.nodes() if node.op in LOOKUPS and facts.is_data(node.output)]
        sizes = [(facts[table].shape or [None])[0] for table in tables if not facts.is_data(table)]
        self._vocabulary = next((size for size in sizes if isinstance(size, int) and size), VOCABULARY)
        types = {past: numpy_type(facts[past].dtype) for past in self.pairs}
        self.player = Player(facts, types, self.forward, facts.signature.new == 1)

    def open(self, provider: str, threads: int = 0) -> float:
        """Make the session, and return the seconds that it took."""
        start = time.perf_counter()
        try:
            source = self._model.path or self._model.whole().SerializeToString()
            self._session = session.model_session(source, provider, threads)
        except _FAILURES as error:
            raise CannotRun(session.reason(error)) from error
        return time.perf_counter() - start

    def close(self) -> None:
        self._session = None

    def feeds(self, step: Step, tokens: Array, cache: States) -> dict[str, Array]:
        signature, feeds = self.facts.signature, dict(cache)
        for tensor, info in signature.facts.items():
            if tensor.name in feeds:
                continue
            if info.dtype in FLOATS and tensor is not signature.mask:
                shape = step.shape(info.dims if info.shape is not None else ())
                rows = (VOCABULARY, *shape[2:]) if tensor is signature.tokens else shape[1:]
                values = np.random.default_rng(0).normal(0, 0.3, rows)
                value = values[tokens] if tensor is signature.tokens else np.broadcast_to(values, shape)
            elif tensor is signature.tokens:
                value = tokens % self._vocabulary
            else:
                value = step.feed(signature, tensor)
                value = np.ones_like(value) if "mask" in tensor.name and tensor is not signature.mask else value
            feeds[tensor.name] = np.asarray(value, numpy_type(info.dtype), order="C")
        return feeds

    def run(self, feeds: dict[str, Any], shared: bool) -> list[Array]:
        """The logits, and unless the cache is shared the presents."""
        logits, presents = self.facts.index.main.outputs[0].name, {b.name: a.name for a, b in self.pairs.items()}
        try:
            if shared:
                return session.run_in_place(self._session, feeds, presents, [logits])
            return list(self._session.run([logits, *presents], feeds))
        except _FAILURES as error:
            raise CannotRun(session.reason(error)) from error

    def forward(self, step: Step, tokens: Array, cache: States, shared: bool) -> tuple[Array, States]:
        logits, *presents = self.run(self.feeds(step, tokens, cache), shared)
        if logits.ndim < 2 or len(logits) != step.batch:
            raise CannotRun(f"the first output has the shape {list(logits.shape)}, which is not that of logits")
        cache = cache | {past.name: present for past, present in zip(self.pairs, presents, strict=False)}
        return logits.reshape(step.batch, -1, logits.shape[-1]), cache
