"""Run a graph together with its partners, so that it gets what they would give it in real use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import (
    Batch,
    Generator,
    Run,
    cross_caches,
    encoder_inputs,
    handed_over,
    is_for_later_steps,
    vocabulary,
)
from gqa_fuser.verification.samples.drafts import IMAGE, Draft
from gqa_fuser.verification.samples.partners import Partners
from gqa_fuser.verification.samples.prompts import OPEN
from gqa_fuser.verification.staged_session import Values

_LATER_STEPS = 48  # the most that a graph for one token takes after a prompt's graph
_LOADING_STEPS = 4  # and the most if each step loads its weights again
_COOL = 0.5  # the temperature of a translation or a transcript, which in real use is not sampled freely
_ENOUGH_ENDED = 0.75  # the share of rows at whose end the others are cut off


class Ensemble:
    """One graph with its partners. With `keeps`, each may stay in memory whole."""

    def __init__(self, partners: Partners, keeps: bool) -> None:
        self._partners = partners
        self._facts = partners.facts
        self._keeps = keeps
        self._generators: dict[int, Generator] = {}

    def generator(self, facts: Facts) -> Generator:
        if id(facts) not in self._generators:
            self._generators[id(facts)] = Generator(self._partners.as_run(facts), self._keeps)
        return self._generators[id(facts)]

    def free_partners(self) -> None:
        self._generators = {key: each for key, each in self._generators.items() if each.facts is self._facts}

    def batches(self, drafts: Sequence[Draft]) -> list[Batch]:
        """The graph's own input for these drafts. A graph for later steps gets the caches of the prompt's graph."""
        facts, first = self._facts, self._partners.first
        drafts = [part for draft in drafts for part in draft.in_rows_of(facts.signature.batch)]
        steps = _LATER_STEPS if self._keeps else _LOADING_STEPS
        if first is facts:
            are_cut = is_for_later_steps(facts) and not self._keeps
            return [self._batch(facts, draft.up_to(steps) if are_cut else draft) for draft in drafts]
        starts = [max(draft.ids.shape[1] - steps, 1) if draft.ids is not None else 0 for draft in drafts]
        prompts = [self._batch(first, draft.up_to(start)) for draft, start in zip(drafts, starts, strict=True)]
        outputs = self._outputs(first, prompts)
        return [self._going_on(facts, *each) for each in zip(drafts, starts, outputs, strict=True)]

    def outputs(self, drafts: Sequence[Draft]) -> list[Values]:
        """The outputs of a graph that takes these drafts in one step each."""
        return self._outputs(self._facts, self.batches(drafts))

    def _outputs(self, facts: Facts, batches: Sequence[Batch]) -> list[Values]:
        generator = self.generator(facts)
        return list(dict(generator.steps([generator.start(batch) for batch in batches], later=0)).values())

    def _batch(self, facts: Facts, draft: Draft) -> Batch:
        given = dict(draft.given)
        signature = facts.signature
        if draft.encoder_mask is not None:
            masks = [tensor for tensor, role in signature.roles.items() if role is Role.ENCODER_MASK]
            given |= {mask.name: draft.encoder_mask for mask in masks}
            given |= handed_over(given, facts, [tensor for tensor in encoder_inputs(facts) if tensor.name not in given])
        if draft.ids is None or signature.tokens is None:
            return Batch(given=given)
        tokens = np.maximum(draft.ids, 0)
        if signature.tokens.name in given:
            tokens = given.pop(signature.tokens.name)[:, : tokens.shape[1]]
        elif self._partners.embedder:
            tokens, others = self._embedded(self._partners.embedder, facts, draft)
            given = others | given
        return Batch(tokens, given, counted=draft.counted)

    def _embedded(self, embedder: Facts, facts: Facts, draft: Draft) -> tuple[Array, dict[str, Array]]:
        """The embeddings, and whatever else the embedding graph gives that the decoder has an input for."""
        assert draft.ids is not None and facts.signature.tokens
        # An embedding graph that merges an image's features by itself is given none.
        floats = {
            tensor.name: embedder[tensor].dims
            for tensor in embedder.index.main.inputs
            if embedder[tensor].dtype in FLOATS
        }
        empty = {name: np.zeros([dim if isinstance(dim, int) else 0 for dim in dims]) for name, dims in floats.items()}
        (outputs,) = self._outputs(embedder, [Batch(np.maximum(draft.ids, 0), empty)])
        (embeddings,) = handed_over(outputs, facts, [facts.signature.tokens]).values()
        if draft.features is not None:
            places = draft.ids == IMAGE
            embeddings[places] = draft.features[:, : places[0].sum()].reshape(-1, embeddings.shape[-1])
        return embeddings, {name: value for name, value in outputs.items() if value is not embeddings}

    def _going_on(self, later: Facts, draft: Draft, start: int, outputs: Values) -> Batch:
        """The input of a graph that goes on from these outputs, which an earlier one gave for `start` tokens."""
        batch = self._batch(later, draft)
        caches = [state.input for state in later.signature.states if state.input not in encoder_inputs(later)]
        with attempt("to hand all the caches over"):
            return replace(batch, given={**batch.given, **handed_over(outputs, later, caches)}, start=start)
        # Its own cache has another layout, so it has to fill that itself.
        return replace(batch, given={**batch.given, **handed_over(outputs, later, cross_caches(later))})

    def sampled(self, draft: Draft, ends: Sequence[int], seed: int, progress: Callable[[int, int], None]) -> Draft:
        """The draft with a sampled token in each OPEN place. An answer to an encoder stops at any of `ends`."""
        assert draft.ids is not None
        random = np.random.default_rng(seed)
        is_answer = draft.encoder_mask is not None
        known = vocabulary(self._partners.embedder or self._facts)
        rows, length = draft.ids.shape
        ids = draft.ids.copy()
        parts: list[Run | None] = []
        lengths = np.full(rows, length)
        for place in range(int((ids == OPEN).any(axis=0).argmax()), length):
            progress(place, length)
            logits_bv = self._next_logits(parts, replace(draft, ids=ids), place)[:rows, :known]
            drawn_b = (logits_bv / (_COOL if is_answer else 1) + random.gumbel(size=logits_bv.shape)).argmax(axis=1)
            is_open_b = ids[:, place] == OPEN
            ids[is_open_b, place] = drawn_b[is_open_b]
            if is_answer:
                lengths[is_open_b & np.isin(drawn_b, ends) & (lengths == length)] = place
                if np.mean(lengths < length) >= _ENOUGH_ENDED:
                    ids = ids[:, : place + 1]
                    break
        return replace(draft, ids=ids, counted=[range(each) for each in lengths] if is_answer else draft.counted)

    def _next_logits(self, runs: list[Run | None], draft: Draft, place: int) -> Array:
        """The logits of the token at this place. `runs` carries the caches of each part from one call to the next."""
        first, later = self._partners.first, self._partners.later
        logits = []
        for number, part in enumerate(draft.in_rows_of(self._facts.signature.batch)):
            if number == len(runs):
                runs.append(None)
            earlier = runs[number]
            facts = later if earlier and later else first
            generator = self.generator(facts)
            run = earlier or generator.start(self._batch(first, part))
            run.batch = self._batch(facts, part.up_to(place))
            *_, (_, outputs) = generator.steps([run], later=0)
            logits.append(_last(outputs[facts.signature.logits.name]))
            if later is facts:
                runs[number] = run
            elif later:  # without one, each step takes all the tokens again
                runs[number] = self.generator(later).start(self._going_on(later, part, place, outputs))
        return np.concatenate(logits)


def _last(logits: Array) -> Array:
    logits_bv: Array = logits.reshape(len(logits), -1, logits.shape[-1])[:, -1]
    if np.isnan(logits_bv).any():
        raise CannotRun("the exact model gives NaN")
    return logits_bv
