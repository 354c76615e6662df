"""Choose what a graph is to be given: the user's samples, or else the likeliest that the files beside it allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.files.config import Config
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.report import LossText
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import handed_over, predicts_tokens, takes_ids
from gqa_fuser.verification.samples.drafts import IMAGE, RANDOM_TOKENS, Draft, Drafts, Request
from gqa_fuser.verification.samples.ensemble import Ensemble
from gqa_fuser.verification.samples.given import Arrays, rows_of
from gqa_fuser.verification.samples.partners import Partners
from gqa_fuser.verification.samples.prompts import OPEN
from gqa_fuser.verification.samples.signals import NOISE, SPEECH, Signals
from gqa_fuser.verification.samples.texts import Texts
from gqa_fuser.verification.staged_session import Values

_ANSWER = 40  # tokens that are sampled after an encoder's input
_ANSWER_ROWS = 8  # if the encoder reads random tokens
_SIGNAL_ROWS = 2  # of speech or images, which cost far more than text
_POOLED_ROWS = 32  # of random tokens, for a model that may give one result for a row
_MOST_FEATURES = 256  # of a made-up image


class Drafter:
    """Drafts one graph's samples. If it `may_sample`, it leaves OPEN tokens for a model that can fill them.

    A model that is not kept in memory samples only where there is no text to give it, and then in few steps.
    """

    def __init__(
        self, partners: Partners, config: Config, problems: list[str], longest: int, keeps: bool, may_sample: bool
    ) -> None:
        self._partners = partners
        self._facts = partners.facts
        self._config = config
        self._problems = problems
        self._keeps = keeps
        self._may_sample = may_sample
        self._longest = longest
        self._predicts = predicts_tokens(self._facts)
        self.texts = Texts(partners, config, problems, longest)
        self.has_read_lines = False

    @property
    def _samples(self) -> bool:
        """True if the model is to sample. Without a cache, only a short answer is cheap enough for that."""
        if not self._may_sample or not self.texts.are_ids or not self._predicts or self._unknown_floats:
            return False
        if not self._keeps:
            return self._partners.later is not None and not (self.texts.prompts.has_text or self._partners.encoded)
        is_open = not isinstance(self._facts.signature.new, int) and not self._facts.signature.front
        return self._partners.later is not None or (is_open and bool(self._partners.encoded))

    @property
    def _unknown_floats(self) -> list[Tensor]:
        """The float inputs whose purpose is not known, and that no embedding graph gives."""
        facts, embedder = self._facts, self._partners.embedder
        known = {tensor.name for tensor in embedder.index.main.outputs} if embedder else set()
        unknown = [tensor for tensor, role in facts.signature.roles.items() if role is Role.UNKNOWN]
        floats = [tensor for tensor in unknown if facts[tensor].dtype in FLOATS]
        return [tensor for tensor in floats if tensor is not facts.signature.tokens and tensor.name not in known]

    def draft(self, request: Request) -> Drafts:
        """Raises CannotRun if a partner fails."""
        signals = Signals(self._facts, self._config, request.is_held_out)
        tokens = self._facts.signature.tokens
        if tokens is None or (signals.is_audio(tokens) and not self._facts.signature.states):
            return self._without_tokens(request, signals)
        drafts = self._answers(request) if self._partners.encoded else self._alone(request, self._samples)
        return self._with_unknown_floats(drafts, signals)

    def _without_tokens(self, request: Request, signals: Signals) -> Drafts:
        """For a graph such as an audio encoder or a vision tower. It takes a row at a time, if it can."""
        if given := request.given_to(self._facts):
            batch = self._facts.signature.batch
            parts = Draft(given=given).in_rows_of(batch if isinstance(batch, int) else 1)
            drafts = [Draft(given=signals.inputs(row, part.given)) for row, part in enumerate(parts)]
            return Drafts(drafts, "given", tuple(signals.made_up))
        drafts = [Draft(given=signals.inputs(row, {})) for row in range(_SIGNAL_ROWS)]
        said = [" " + signals.said(row) for row in range(_SIGNAL_ROWS)] if SPEECH in signals.made_up else []
        return Drafts(drafts, "random" if NOISE in signals.made_up else "built-in", tuple(signals.made_up), said)

    def _with_unknown_floats(self, drafts: Drafts, signals: Signals) -> Drafts:
        """Give a graph that takes tokens its images or audio too. For any other float input, `Generator` has noise."""
        missing = [tensor for tensor in self._unknown_floats if tensor.name not in drafts.drafts[0].given]
        known = [tensor for tensor in missing if signals.is_image(tensor) or signals.is_audio(tensor)]
        completed = []
        for number, draft in enumerate(drafts.drafts):
            rows = {tensor.name: signals.floats(tensor, number) for tensor in known}
            completed.append(replace(draft, given={**draft.given, **rows_of(rows, np.zeros(draft.row_count, int))}))
        made_up = (*drafts.made_up, *signals.made_up, *[NOISE] * (len(known) < len(missing)))
        return replace(drafts, drafts=completed, made_up=tuple(dict.fromkeys(made_up)))

    def _alone(self, request: Request, samples: bool) -> Drafts:
        """For a graph that takes tokens, and nothing from an encoder."""
        texts = self.texts
        if rows := texts.given_rows(request):
            return self._with_images(Drafts(rows, "given"), request)
        if texts.are_ids and request.lines:
            self.has_read_lines = True
            return texts.given_text(request)
        if samples and not (request.is_long and texts.prompts.has_text):
            return self._with_images(Drafts([texts.openings(request, self._keeps)], "sampled"), request)
        if texts.are_ids and texts.prompts.has_text:
            return texts.passages(request)
        ids = texts.random(request, _POOLED_ROWS if self._keeps and not self._predicts else None)
        is_embedded = self._facts.signature.having(Role.EMBEDDINGS) and not texts.are_ids
        return Drafts([Draft(ids)], "random", (NOISE if is_embedded else RANDOM_TOKENS,))

    def _with_images(self, drafts: Drafts, request: Request) -> Drafts:
        """Put a tower's features in place of the user's image tokens, or else add a row that asks about an image."""
        token = self.texts.prompts.image_token
        has_images = any(draft.ids is not None and token in draft.ids for draft in drafts.drafts)
        found = self._features(request) if drafts.text == "sampled" or has_images else None
        if found is None:
            return drafts
        features, made_up = found
        if drafts.text == "given":
            marked = [
                replace(draft, ids=np.where(draft.ids == token, IMAGE, draft.ids))
                for draft in drafts.drafts
                if draft.ids is not None
            ]
            return Drafts([draft.showing(features) for draft in marked], "given", made_up)
        ids = self.texts.about_an_image()
        ids = np.repeat(ids, np.where(ids == IMAGE, min(len(features), _MOST_FEATURES), 1))
        if self.texts.fitted(len(ids)) < len(ids):
            return drafts
        return Drafts([*drafts.drafts, Draft(ids[None]).showing(features)], "sampled", made_up)

    def _features(self, request: Request) -> tuple[Array, tuple[str, ...]] | None:
        """The features of one image as [features, channels], and what was made up for them. None without a tower."""
        tower, tokens = self._partners.tower, self._facts.signature.tokens
        if tower is None or tokens is None:
            return None
        try:
            source, (outputs,) = self._run_partner(tower, request, most=1)
        except CannotRun as error:
            self._problems.append(f"The vision tower beside the model fails: {error}.")
            return None
        width = self._facts[tokens].dims[-1]
        features = next((each for each in outputs.values() if np.shape(each)[-1:] == (width,)), None)
        if features is None or NOISE in source.made_up:
            return None
        return features.reshape(-1, features.shape[-1]), source.made_up

    def _answers(self, request: Request) -> Drafts:
        """For the decoder of an encoder-decoder."""
        encoder = self._partners.encoder
        for_encoder = {tensor.name for tensor in encoder.index.main.inputs} if encoder else ()
        arrays = {name: array for name, array in request.arrays.items() if name not in for_encoder}
        given = replace(request, arrays=arrays).given_to(self._partners.first)
        context = self._context(request, given)
        if context is None:  # `Generator` has noise for the states
            alone = self._alone(request, samples=False)
            return replace(alone, made_up=tuple(dict.fromkeys((*alone.made_up, NOISE))))
        (draft,) = context.drafts
        ids, text = self._answer_ids(request, given, draft.row_count, context.said)
        return Drafts([replace(draft, ids=ids)], text, context.made_up + (RANDOM_TOKENS,) * (text == "random"))

    def _answer_ids(self, request: Request, given: Arrays, rows: int, said: Sequence[str]) -> tuple[Array, LossText]:
        tokens, prompts = self._facts.signature.tokens, self.texts.prompts
        if tokens and tokens.name in given and takes_ids(self._facts):
            ids = given[tokens.name]
            return ids[np.arange(rows) % len(ids), : self.texts.fitted(ids.shape[1])], "given"
        start = prompts.decoder_start(is_english=not request.arrays or not self._samples)
        if self._samples:
            return np.tile([*start, *[OPEN] * _ANSWER][: self.texts.fitted(len(start) + _ANSWER)], (rows, 1)), "sampled"
        start = [token for token in start if token != OPEN]
        if self.texts.are_ids and prompts.has_text:  # it is told to repeat what it has heard or read
            texts = cycle(said or [passage.text for passage in request.passages.written])
            answers = [start + prompts.ids(next(texts)) for _ in range(rows)]
            length = self.texts.fitted(min(map(len, answers)))
            return np.array([np.resize(answer, length) for answer in answers]), "built-in"
        return self.texts.random(request, rows, start), "random"

    def _context(self, request: Request, given: Arrays) -> Drafts | None:
        """One draft that has the encoder's states, padded to one length. None if there are none to be had."""
        partners = self._partners
        first, encoded = partners.first, partners.encoded
        if all(tensor.name in given for tensor in encoded):
            states = {tensor.name: given[tensor.name] for tensor in encoded}
            mask = first.signature.having(Role.ENCODER_MASK)
            shape = states[encoded[0].name].shape[:2]
            return Drafts([Draft(None, states, given.get(mask.name if mask else "", np.ones(shape)))], "given")
        if partners.encoder is None:
            return None
        source, outputs = self._run_partner(partners.encoder, request, most=None)
        pieces = [handed_over(each, first, encoded) for each in outputs]
        lengths = [piece[encoded[0].name].shape[-2] for piece in pieces]
        length = max(lengths) if first.signature.having(Role.ENCODER_MASK) else min(lengths)
        states = {name: np.concatenate([_padded(piece[name], length) for piece in pieces]) for name in pieces[0]}
        rows = [len(piece[encoded[0].name]) for piece in pieces]
        encoder_mask = np.arange(length) < np.repeat(lengths, rows)[:, None]
        draft = Draft(None, states, encoder_mask)
        if source.text == "random":  # of which there are many more rows than a decoder needs
            draft = draft.rows(np.arange(min(draft.row_count, _ANSWER_ROWS)))
        return replace(source, drafts=[draft])

    def _run_partner(self, partner: Facts, request: Request, most: int | None) -> tuple[Drafts, list[Values]]:
        """An encoder's or a tower's own samples, and its outputs for the first `most` of them."""
        partners = self._partners.of(partner)
        drafter = Drafter(partners, self._config, self._problems, self._longest, self._keeps, self._may_sample)
        source = drafter.draft(request)
        self.has_read_lines |= drafter.has_read_lines
        return source, Ensemble(partners, keeps=False).outputs(source.drafts[:most])


def _padded(states: Array, length: int) -> Array:
    """The states with that many tokens, on their last axis but one."""
    missing = max(length - states.shape[-2], 0)
    return np.pad(states[..., :length, :], [*[(0, 0)] * (states.ndim - 2), (0, missing), (0, 0)])
