"""Rows of tokens for one graph: the user's, openings for the model to finish, whole passages, or random ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np

from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.weights import Array
from gqa_fuser.verification.generator import continues, fitted, predicts_tokens, takes_ids, vocabulary
from gqa_fuser.verification.samples.drafts import IMAGE, Draft, Drafts, Request
from gqa_fuser.verification.samples.given import rows_of
from gqa_fuser.verification.samples.partners import Partners
from gqa_fuser.verification.samples.passages import CALIBRATION, HELD_OUT, Passage, Passages
from gqa_fuser.verification.samples.prompts import OPEN, Prompts

_ROWS = 4
_LENGTH = 64  # of a row of sampled text
_LONGEST_PROMPT = 128  # of a longer one, such as a template with pages of instructions, the middle is left out
_OPENING = 3  # tokens of a passage, from which the model goes on
_REPLY = 20  # the fewest tokens that are sampled after a chat's prompt
_MOST_GIVEN_TOKENS = {False: 1024, True: 8192}  # by whether the request is long
_ROWS_TOGETHER = 16  # of the user's text
_LONG_ROWS = 64  # of sampled text
_LOADING_ROWS, _LOADING_LENGTH = 32, 16  # of sampled text, if each step has to load the weights again


class Texts:
    """Drafts rows of at most `longest` tokens."""

    def __init__(self, partners: Partners, config: Config, problems: list[str], longest: int) -> None:
        self._facts = partners.facts
        self._config = config
        self.of_ids = partners.embedder or partners.facts  # the graph that takes the token ids
        self.are_ids = takes_ids(self.of_ids)
        self.prompts = Prompts(config, vocabulary(self.of_ids), problems)
        self._longest = min(longest, self.prompts.longest or longest)

    def fitted(self, length: int) -> int:
        """The nearest number of tokens that the graph takes."""
        return fitted(self._facts, min(length, self._longest))

    def _row(self, ids: Sequence[int]) -> Array:
        return np.resize(np.array(ids, np.int64), (1, self.fitted(len(ids))))

    def given_rows(self, request: Request) -> list[Draft]:
        """A draft for each row of the user's tokens, without its padding."""
        signature = self._facts.signature
        assert signature.tokens and self.of_ids.signature.tokens
        own_name, ids_name = signature.tokens.name, self.of_ids.signature.tokens.name
        given = request.given_to(self._facts)
        if own_name not in given:
            given |= request.given_to(self.of_ids)
        if not given:
            return []
        tokens = given.get(own_name, given.get(ids_name))
        if tokens is None:
            raise InputError(f"{request.path} has '{next(iter(given))}', but not '{ids_name}', which that goes with.")
        mask = given.pop(signature.mask.name, None) if signature.mask else None
        drafts, left = [], _MOST_GIVEN_TOKENS[request.is_long]
        for row in range(len(tokens)):
            places = np.flatnonzero(mask[row]) if mask is not None else np.arange(tokens.shape[1])
            places = np.resize(places, self.fitted(min(len(places), left)))
            own = rows_of(given, slice(row, row + 1))
            own |= {name: array[:, places] for name, array in own.items() if array.shape[1:2] == tokens.shape[1:2]}
            ids = own.pop(ids_name) if self.are_ids and ids_name in own else np.zeros((1, len(places)))
            drafts.append(Draft(ids.astype(np.int64), own))
            if (left := left - len(places)) <= 0:
                break
        return drafts

    def given_text(self, request: Request) -> Drafts:
        """Each line is a prompt. To calibrate a decoder, the lines are joined and cut into rows of one length."""
        lines = list(self._tokenized(request.lines, _MOST_GIVEN_TOKENS[request.is_long]))
        if not lines:
            raise InputError(f"{request.path} has no text that the tokenizer knows.")
        tokens = [token for line in lines for token in line]
        if not request.is_held_out and len(tokens) < _LENGTH:
            raise InputError(f"Calibration needs {_LENGTH} tokens or more, and the text has {len(tokens)}.")
        if request.is_held_out or not continues(self._facts):
            return Drafts([Draft(self._row(line)) for line in lines], "given", said=request.lines)
        length = self.fitted(_LENGTH)
        ids = np.resize(tokens, (len(tokens) // length, length))
        start = self.prompts.added_start[:length]
        ids[:, : len(start)] = start
        return Drafts(
            [Draft(ids[first : first + _ROWS_TOGETHER]) for first in range(0, len(ids), _ROWS_TOGETHER)], "given"
        )

    def _tokenized(self, lines: Sequence[str], left: int) -> Iterator[list[int]]:
        for line in lines:
            if ids := self.prompts.ids(line, marked=True)[:left]:
                yield ids
            if not (left := left - len(ids)):
                return

    def openings(self, request: Request, keeps: bool) -> Draft:
        """Rows that begin as prompts do, and that the model is to finish: chats, and plain text."""
        prompts = self.prompts
        random = np.random.default_rng(2 if request.is_long else request.is_held_out)
        rows, wanted = (
            (_LONG_ROWS if request.is_long else _ROWS, _LENGTH) if keeps else (_LOADING_ROWS, _LOADING_LENGTH)
        )
        if prompts.has_text:
            openings = self._openings_of(request.passages)
            longest = max(len(opening) for each in (CALIBRATION, HELD_OUT) for opening in self._openings_of(each))
            length = self.fitted(max(_LENGTH, longest + _REPLY))
        else:
            length = self.fitted(wanted)
            openings = [[*prompts.start, token] for token in random.integers(0, vocabulary(self.of_ids), rows)]
        ids = np.full((rows * max(wanted // length, 1), length), OPEN)  # as many tokens with a short context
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

    def about_an_image(self) -> Array:
        """A question with an IMAGE token in it, which the model is to answer."""
        prompts = self.prompts
        prompt = _shortened(prompts.chat("What is in this picture?", with_image=True) or prompts.start or [0])
        marked = [IMAGE if token == prompts.image_token else token for token in prompt]
        return np.array([*marked, *[IMAGE] * (IMAGE not in marked), *[OPEN] * _REPLY])

    def passages(self, request: Request) -> Drafts:
        facts, written = self._facts, request.passages.written
        if predicts_tokens(facts) and (facts.signature.states or facts.fused.layers):
            drafts = list(map(self._for_a_decoder, written))
        else:
            drafts = list(map(self._for_an_encoder, written, cycle(self.prompts.tasks or [""])))
        return Drafts(drafts, "built-in", said=[passage.text for passage in written])

    def _for_a_decoder(self, passage: Passage) -> Draft:
        chat = self.prompts.chat(passage.question) if passage.question else None
        return Draft(self._row((_shortened(chat) if chat else self.prompts.start) + self.prompts.ids(passage.text)))

    def _for_an_encoder(self, passage: Passage, task: str) -> Draft:
        """A question and its answer are a pair, as a reranker takes them. It may be told which token is whose."""
        texts = (passage.question, passage.text) if passage.question and not task else (task + passage.text, None)
        encoding = self.prompts.tokenizer.encode(*texts)
        unknown = [tensor for tensor, role in self._facts.signature.roles.items() if role is Role.UNKNOWN]
        types = [tensor.name for tensor in unknown if self._facts[tensor].dtype in INTEGERS]
        takes_types = len(types) == 1 and max(encoding.types, default=0) < (self._config.count("type_vocab_size") or 0)
        given = {types[0]: self._row(encoding.types)} if takes_types else {}
        return Draft(self._row(self.prompts.known(encoding.ids)), given)

    def random(self, request: Request, rows: int | None = None, start: Sequence[int] | None = None) -> Array:
        """Rows of random tokens after the start token. For embeddings, `Generator` has a table of noise."""
        length = self.fitted(_LENGTH)
        shape = (rows or _ROWS * max(_LENGTH // length, 1), length)
        ids = np.random.default_rng(request.is_held_out).integers(0, vocabulary(self.of_ids), shape)
        if self.are_ids:
            start = (self.prompts.start if start is None else start)[:length]
            ids[:, : len(start)] = start
        return ids


def _shortened(prompt: list[int]) -> list[int]:
    half = _LONGEST_PROMPT // 2
    return prompt[:half] + prompt[max(half, len(prompt) - half) :]
