"""Choose what a graph is to be given: the user's samples, or else the likeliest that the files beside it allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.report import LossText
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import continues, fitted, handed_over, predicts_tokens, takes_ids, vocabulary
from gqa_fuser.verification.samples.ensemble import IMAGE, Draft, Ensemble
from gqa_fuser.verification.samples.given import Arrays, arrays_for, row_count, rows_of
from gqa_fuser.verification.samples.partners import Partners
from gqa_fuser.verification.samples.passages import CALIBRATION, HELD_OUT, Passage, Passages
from gqa_fuser.verification.samples.prompts import OPEN, Prompts
from gqa_fuser.verification.samples.signals import NOISE, SPEECH, Signals
from gqa_fuser.verification.staged_session import Values

RANDOM_TOKENS = "random tokens"

_ROWS = 4
_LENGTH = 64  # of a row of sampled text
_LONGEST_PROMPT = 128  # of a longer one, such as a template with pages of instructions, the middle is left out
_OPENING = 3  # tokens of a passage, from which the model goes on
_ANSWER = 40  # tokens that are sampled after an encoder's input or an image
_SHORTEST_ANSWER = 20  # after a chat's prompt
_SIGNAL_ROWS = 2  # of speech or images, which cost far more than text
_POOLED_ROWS = 32  # for a model that may give one result for a row
_MOST_FEATURES = 256  # of an image
_MOST_GIVEN_TOKENS = 1024


def is_noise(made_up: Sequence[str]) -> bool:
    """True if some of these inputs are drawn at random, and so are unlike any real ones."""
    return NOISE in made_up or RANDOM_TOKENS in made_up


@dataclass(frozen=True)
class Request:
    """Asks for the samples of calibration or of the loss, with what the user has given for them."""

    is_held_out: bool
    path: Path | None = None
    lines: Sequence[str] = ()
    arrays: Arrays = field(default_factory=dict)

    @property
    def passages(self) -> Passages:
        return HELD_OUT if self.is_held_out else CALIBRATION


@dataclass(frozen=True)
class Drafts:
    drafts: Sequence[Draft]
    text: LossText
    made_up: tuple[str, ...] = ()
    said: Sequence[str] = ()  # the words of each draft, if they are known


class Drafter:
    """Drafts one graph's samples. If it `may_sample`, it leaves OPEN tokens for a model that can fill them."""

    def __init__(self, partners: Partners, config: Config, problems: list[str], may_sample: bool, longest: int) -> None:
        self._partners = partners
        self._facts = partners.facts
        self._config = config
        self._problems = problems
        self._may_sample = may_sample
        self._longest = longest  # the most tokens in a row
        self.has_used_given = False

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self._config, vocabulary(self._of_ids), self._problems)

    @property
    def _of_ids(self) -> Facts:
        """The graph that takes the token ids."""
        return self._partners.embedder or self._facts

    @property
    def takes_text(self) -> bool:
        return takes_ids(self._of_ids)

    @cached_property
    def _predicts(self) -> bool:
        return predicts_tokens(self._facts)

    @property
    def _samples(self) -> bool:
        """True if the model is to sample. Without a cache, only a short answer is cheap enough for that."""
        if not self._may_sample or not self.takes_text or not self._predicts or self._unknown_floats:
            return False
        is_open = not isinstance(self._facts.signature.new, int) and not self._facts.signature.front
        return self._partners.later is not None or (is_open and bool(self._partners.encoded))

    @property
    def _unknown_floats(self) -> list[Tensor]:
        facts, embedder = self._facts, self._partners.embedder
        embedded = {tensor.name for tensor in embedder.index.main.outputs} if embedder else ()
        unknown = [tensor for tensor, role in facts.signature.roles.items() if role is Role.UNKNOWN]
        floats = [
            tensor for tensor in unknown if facts[tensor].dtype in FLOATS and tensor is not facts.signature.tokens
        ]
        return [tensor for tensor in floats if tensor.name not in embedded]

    def draft(self, request: Request) -> Drafts:
        """Raises CannotRun if a partner fails."""
        signals = Signals(self._facts, self._config, request.is_held_out)
        tokens = self._facts.signature.tokens
        if tokens is None or (signals.is_audio(tokens) and not self._facts.signature.states):
            return self._signals(request, signals)
        drafts = self._answers(request) if self._partners.encoded else self._texts(request)
        return self._with_unknown_floats(drafts, signals)

    def _given(self, facts: Facts, request: Request) -> dict[str, Array]:
        arrays = arrays_for(facts, request.arrays, request.path)
        self.has_used_given |= bool(arrays)
        return arrays

    def _signals(self, request: Request, signals: Signals) -> Drafts:
        """For a graph without tokens, such as an audio encoder or a vision tower."""
        given = self._given(self._facts, request)
        if given:
            whole = Draft(given=given)
            is_open = not isinstance(self._facts.signature.batch, int) and row_count(given)
            parts = (
                [whole.rows(np.array([row])) for row in range(whole.row_count)]
                if is_open
                else whole.in_rows_for(self._facts)
            )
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

    def _texts(self, request: Request) -> Drafts:
        """For a graph that takes tokens, and nothing from an encoder."""
        if drafts := self._given_rows(request):
            return Drafts(drafts, "given")
        if not self.takes_text:
            return self._random(request)
        if request.lines:
            self.has_used_given = True
            return self._given_text(request)
        if self._samples:
            return self._with_image(Drafts([self._openings(request)], "sampled"), request)
        if not self.prompts.has_text:
            return self._random(request)
        passages = request.passages.written
        tasks = cycle(self.prompts.tasks or [""])
        drafts = [self._passage(passage, next(tasks)) for passage in passages]
        return Drafts(drafts, "built-in", said=[passage.text for passage in passages])

    def _given_rows(self, request: Request) -> list[Draft]:
        """A draft for each row of the user's tokens, without its padding."""
        facts, of_ids = self._facts, self._of_ids
        given = self._given(facts, request)
        assert facts.signature.tokens and of_ids.signature.tokens
        names = [facts.signature.tokens.name, of_ids.signature.tokens.name]
        if names[0] not in given:
            given |= self._given(of_ids, request)
        tokens = next((given[name] for name in names if name in given), None)
        if tokens is None and given:
            raise InputError(f"{request.path} has '{next(iter(given))}', but not '{names[1]}', which that goes with.")
        if tokens is None:
            return []
        mask = given.pop(facts.signature.mask.name, None) if facts.signature.mask else None
        drafts, left = [], _MOST_GIVEN_TOKENS
        for row in range(len(tokens)):
            places = np.flatnonzero(mask[row]) if mask is not None else np.arange(tokens.shape[1])
            places = np.resize(places, self._fitted(min(len(places), left)))
            own = {name: array[row : row + 1] for name, array in given.items()}
            own |= {name: array[:, places] for name, array in own.items() if array.shape[1:2] == tokens.shape[1:2]}
            ids = own.pop(names[1]) if takes_ids(of_ids) and names[1] in own else np.zeros((1, len(places)), np.int64)
            drafts.append(Draft(ids, own))
            if (left := left - len(places)) <= 0:
                break
        return drafts

    def _given_text(self, request: Request) -> Drafts:
        """Each line is a prompt. To calibrate a decoder, the lines are joined and cut into rows of one length."""
        lines = list(self._tokenized(request.lines))
        if not lines:
            raise InputError(f"{request.path} has no text that the tokenizer knows.")
        tokens = [token for line in lines for token in line]
        if not request.is_held_out and len(tokens) < _LENGTH:
            raise InputError(f"Calibration needs {_LENGTH} tokens or more, and the text has {len(tokens)}.")
        if request.is_held_out or not continues(self._facts):
            return Drafts(list(map(self._row, lines)), "given", said=request.lines)
        length = self._fitted(_LENGTH)
        ids = np.resize(tokens, (len(tokens) // length, length))
        start = self.prompts.added_start[:length]
        ids[:, : len(start)] = start
        return Drafts([Draft(ids)], "given")

    def _tokenized(self, lines: Sequence[str]) -> Iterator[list[int]]:
        left = _MOST_GIVEN_TOKENS
        for line in lines:
            if ids := self.prompts.ids(line, marked=True)[:left]:
                yield ids
            if not (left := left - len(ids)):
                return

    def _openings(self, request: Request) -> Draft:
        """Rows that begin as prompts do, and that the model is to finish: chats, and plain text."""
        prompts = self.prompts
        random = np.random.default_rng(request.is_held_out)
        if prompts.has_text:
            openings = self._openings_of(request.passages)
            longest = max(len(opening) for each in (CALIBRATION, HELD_OUT) for opening in self._openings_of(each))
            length = self._fitted(max(_LENGTH, longest + _SHORTEST_ANSWER))
        else:
            length = self._fitted(_LENGTH)
            openings = [[*prompts.start, token] for token in random.integers(0, vocabulary(self._of_ids), _ROWS)]
        ids = np.full((_ROWS * max(_LENGTH // length, 1), length), OPEN)  # as many tokens with a short context
        for row, opening in zip(ids, cycle(openings)):
            row[: len(opening)] = opening[:length]
        return Draft(ids)

    def _openings_of(self, passages: Passages) -> list[list[int]]:
        prompts = self.prompts
        chats = [prompts.chat(passage.question) for passage in passages.written if passage.question]
        openings = [_shortened(chat) for chat in chats if chat][: _ROWS // 2]
        # A start token that the tokenizer does not add is in some real prompts, and not in others.
        starts = cycle([prompts.start, prompts.added_start])
        plain = [passage.text for passage in passages.written if not passage.question]
        openings += [start + prompts.ids(text)[:_OPENING] for start, text in zip(starts, plain, strict=False)]
        return [opening or [0] for opening in openings[:_ROWS]]

    def _with_image(self, drafts: Drafts, request: Request) -> Drafts:
        """Add a row in which a vision-language decoder is asked about an image, if its tower is there and runs."""
        tower = self._partners.tower
        if tower is None:
            return drafts
        assert self._facts.signature.tokens
        try:
            source, outputs = self._run_partner(tower, request, most=1)
        except CannotRun as error:
            self._problems.append(f"The vision tower beside the model fails: {error}.")
            return drafts
        width = self._facts[self._facts.signature.tokens].dims[-1]
        features = next((each for each in outputs[0].values() if np.shape(each)[-1:] == (width,)), None)
        if features is None or NOISE in source.made_up:
            return drafts
        features = features.reshape(1, -1, features.shape[-1])[:, :_MOST_FEATURES]
        prompts = self.prompts
        prompt = _shortened(prompts.chat("What is in this picture?", with_image=True) or prompts.start or [0])
        place = prompt.index(prompts.image_token) if prompts.image_token in prompt else len(prompt)
        ids = [*prompt[:place], *[IMAGE] * features.shape[1], *prompt[place + 1 :], *[OPEN] * _SHORTEST_ANSWER]
        if self._fitted(len(ids)) < len(ids):
            return drafts
        draft = Draft(np.array([ids]), features=features, counted=[range(place + features.shape[1], len(ids))])
        return replace(drafts, drafts=[*drafts.drafts, draft], made_up=source.made_up)

    def _passage(self, passage: Passage, task: str) -> Draft:
        prompts, signature = self.prompts, self._facts.signature
        is_decoder = self._predicts and bool(signature.states or self._facts.fused.layers)
        if is_decoder:
            chat = prompts.chat(passage.question) if passage.question else None
            return self._row((_shortened(chat) if chat else prompts.start) + prompts.ids(passage.text))
        # A reranker takes a question and a passage as a pair, and may be told which token belongs to which.
        texts = (passage.question, passage.text) if passage.question and not task else (task + passage.text, None)
        encoding = prompts.tokenizer.encode(*texts)
        draft = self._row(prompts.known(encoding.ids))
        unknown = [tensor for tensor, role in signature.roles.items() if role is Role.UNKNOWN]
        types = [tensor for tensor in unknown if self._facts[tensor].dtype in INTEGERS]
        if len(types) != 1 or (self._config.count("type_vocab_size") or 0) <= max(encoding.types, default=0):
            return draft
        return replace(draft, given={types[0].name: self._row(encoding.types).ids})  # type: ignore[dict-item]

    def _random(self, request: Request, rows: int | None = None, start: Sequence[int] | None = None) -> Drafts:
        random = np.random.default_rng(request.is_held_out)
        length = self._fitted(_LENGTH)
        if rows is None:
            rows = _POOLED_ROWS if self._may_sample and not self._predicts else _ROWS * max(_LENGTH // length, 1)
        ids = random.integers(0, vocabulary(self._of_ids), (rows, length))
        if self.takes_text:
            start = (self.prompts.start if start is None else start)[:length]
            ids[:, : len(start)] = start
        is_embedded = self._facts.signature.having(Role.EMBEDDINGS) and not self.takes_text
        return Drafts([Draft(ids)], "random", (NOISE if is_embedded else RANDOM_TOKENS,))

    def _answers(self, request: Request) -> Drafts:
        """For the decoder of an encoder-decoder."""
        encoder = self._partners.encoder
        for_encoder = {tensor.name for tensor in encoder.index.main.inputs} if encoder else ()
        arrays = {name: array for name, array in request.arrays.items() if name not in for_encoder}
        given = self._given(self._partners.first, replace(request, arrays=arrays))
        context = self._context(request, given)
        if context is None:  # `Generator` has noise for the states
            alone = Drafter(self._partners, self._config, self._problems, False, self._longest)._texts(request)
            self.has_used_given |= bool(request.lines)
            return replace(alone, made_up=tuple(dict.fromkeys((*alone.made_up, NOISE))))
        (draft,) = context.drafts
        ids, text = self._answer_ids(request, given, draft.row_count, context.said)
        return Drafts([replace(draft, ids=ids)], text, context.made_up + (RANDOM_TOKENS,) * (text == "random"))

    def _answer_ids(self, request: Request, given: Arrays, rows: int, said: Sequence[str]) -> tuple[Array, LossText]:
        tokens, prompts = self._facts.signature.tokens, self.prompts
        if tokens and tokens.name in given and takes_ids(self._facts):
            ids = given[tokens.name]
            return ids[np.arange(rows) % len(ids), : self._fitted(ids.shape[1])], "given"
        start = prompts.decoder_start(is_english=not request.arrays or not self._samples)
        if self._samples:
            return np.tile([*start, *[OPEN] * _ANSWER][: self._fitted(len(start) + _ANSWER)], (rows, 1)), "sampled"
        start = [token for token in start if token != OPEN]
        if self.takes_text and prompts.has_text:  # it is told to repeat what it has heard or read
            texts = cycle(said or [passage.text for passage in request.passages.written])
            answers = [start + prompts.ids(next(texts)) for _ in range(rows)]
            length = self._fitted(min(map(len, answers)))
            return np.array([np.resize(answer, length) for answer in answers]), "built-in"
        (draft,) = self._random(request, rows, start).drafts
        assert draft.ids is not None
        return draft.ids, "random"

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
            draft = draft.rows(np.arange(min(draft.row_count, 2 * _ROWS)))
        return replace(
            source, drafts=[draft], said=np.repeat(source.said[: len(rows)], rows[: len(source.said)]).tolist()
        )

    def _run_partner(self, partner: Facts, request: Request, most: int | None) -> tuple[Drafts, list[Values]]:
        """An encoder's or a tower's own samples, and its outputs for the first `most` of them."""
        partners = self._partners.of(partner)
        drafter = Drafter(partners, self._config, self._problems, self._may_sample, self._longest)
        source = drafter.draft(request)
        self.has_used_given |= drafter.has_used_given
        return source, Ensemble(partners, keeps=False).outputs(source.drafts[:most])

    def _row(self, ids: Sequence[int]) -> Draft:
        return Draft(np.resize(np.array(ids, np.int64), (1, self._fitted(len(ids)))))

    def _fitted(self, length: int) -> int:
        """The nearest number of tokens that the graph takes."""
        return fitted(self._facts, min(length, self._longest))


def _shortened(prompt: list[int]) -> list[int]:
    half = _LONGEST_PROMPT // 2
    return prompt[:half] + prompt[max(half, len(prompt) - half) :]


def _padded(states: Array, length: int) -> Array:
    """The states with that many tokens, on their last axis but one."""
    missing = max(length - states.shape[-2], 0)
    return np.pad(states[..., :length, :], [*[(0, 0)] * (states.ndim - 2), (0, missing), (0, 0)])
