"""A model with its own weights on the CPU: its logits for given tokens, and text that it samples itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.main_output import find_main_output
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.model_session import LOGITS, ModelSession
from gqa_fuser.verification.reduced_model import for_the_cpu, rounding_copy
from gqa_fuser.verification.runner import VOCABULARY, States
from gqa_fuser.verification.staged_session import StagedSession

LENGTH = 64  # of a row of sampled text
_LATER_TOKENS = 16  # of a row, go one at a time, so that the cache is measured too
_FED_BY_OTHERS = {Role.EMBEDDINGS, Role.ENCODER_STATES, Role.UNKNOWN}


def can_generate(facts: Facts) -> bool:
    """True if the model can generate from token ids alone, one token at a time."""
    signature = facts.signature
    tokens = signature.tokens
    if tokens is None or facts[tokens].dtype not in INTEGERS or len(facts[tokens].dims) != 2 or signature.front:
        return False
    read = {role for tensor, role in signature.roles.items() if tensor in facts.reads(signature.logits)}
    continues = bool(signature.caches or signature.static) and all(state.output for state in signature.states)
    is_open = not isinstance(signature.past, int) or bool(signature.static)
    takes_one = signature.new == 1 or not isinstance(signature.new, int)
    return continues and is_open and takes_one and read.isdisjoint(_FED_BY_OTHERS) and _gives_logits(facts)


def predicts_tokens(facts: Facts) -> bool:
    """True if the main output is a distribution for each token. That of an embedder or a reranker is not."""
    presents = [state.output for state in facts.signature.states]
    main = find_main_output(facts.index, Flow(facts.index), presents)
    return _gives_logits(facts) and main.head is not None and main.width != 1


def _gives_logits(facts: Facts) -> bool:
    logits = facts[facts.signature.logits]
    return logits.dtype in FLOATS and len(logits.shape or ()) == 3


class Generator:
    """Runs a model on tokens, and carries its cache from step to step.

    Without `keeps`, every step loads the weights again. With `as_written`, the model keeps its types and is optimized,
    as it is for a user.
    """

    def __init__(self, facts: Facts, keeps: bool, watched: Collection[str] = (), as_written: bool = False) -> None:
        self.facts = facts
        self.keeps = keeps
        self.session = StagedSession(
            for_the_cpu(facts) if as_written else rounding_copy(facts), keeps, watched, as_written
        )
        self._model = ModelSession(facts, widened=not as_written)
        self._model.session = self.session
        self.states: States = {}  # after the last step

    @property
    def vocabulary(self) -> int:
        """The number of token ids that the model can be given."""
        tokens = self.facts.signature.tokens
        return VOCABULARY if tokens and self.facts[tokens].dtype in FLOATS else self._model.vocabulary

    def fitted(self, rows: int, length: int) -> tuple[int, int]:
        """The nearest numbers of rows and of tokens that the model takes."""
        signature = self.facts.signature
        record = self.facts.fusion
        capacities = [state.length for state in signature.static.values() if isinstance(state.length, int)]
        length = min(length, *capacities, (record and record.max_positions) or length)
        if isinstance(signature.new, int) and not can_generate(self.facts):
            length = signature.new
        return signature.batch if isinstance(signature.batch, int) else rows, length

    def steps(self, tokens_bt: Array, random: np.random.Generator | None = None) -> Iterator[Array]:
        """The logits after each token. With `random`, all but the first tokens are sampled, and written in place."""
        batch, length = tokens_bt.shape
        self.states = self._model.runner.first_states(batch, 0, 0, length)
        for place in range(length):
            logits_bv = self._forward(tokens_bt[:, place : place + 1], place)[:, -1]
            if random and place + 1 < length:
                usable_bv = logits_bv[:, : self.vocabulary]
                tokens_bt[:, place + 1] = (usable_bv + random.gumbel(size=usable_bv.shape)).argmax(axis=1)
            yield logits_bv

    def logits(self, tokens_bt: Array) -> Array:
        """The logits of these tokens, as [batch, tokens, vocabulary].

        A model that trims its logits gives only the last tokens'.
        """
        signature = self.facts.signature
        record = self.facts.fusion
        takes_one = signature.new == 1 or any(
            each.code == "one_token" for each in (record.restrictions if record else ())
        )
        gives_one = (self.facts[signature.logits].shape or ())[1:2] == (1,)
        if can_generate(self.facts) and (takes_one or (gives_one and self.keeps)):
            return np.stack(list(self.steps(tokens_bt)), axis=1)
        past = signature.past if isinstance(signature.past, int) else 0
        self.states = self._model.runner.first_states(len(tokens_bt), past, past, past + tokens_bt.shape[1])
        length = tokens_bt.shape[1]
        later = min(_LATER_TOKENS if self.keeps else 1, length // 2) if can_generate(self.facts) and not past else 0
        logits = [self._forward(tokens_bt[:, : length - later], past)]
        logits += [self._forward(tokens_bt[:, place : place + 1], place) for place in range(length - later, length)]
        return np.concatenate(logits, axis=1)

    def _forward(self, tokens_bs: Array, past: int) -> Array:
        step = Step.plain(len(tokens_bs), tokens_bs.shape[1], past)
        outputs, self.states = self._model.runner.forward(step, tokens_bs, self.states, False)
        logits = outputs[LOGITS]
        return logits.reshape(step.batch, -1, logits.shape[-1])
