"""How real prompts to a model begin and end, according to the files beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config, number, truth
from gqa_fuser.files.json_file import entry
from gqa_fuser.files.tokenizer import Tokenizer, has_tokenizer, named_tokens, token_id
from gqa_fuser.verification.samples.chat_template import chat_prompt, find_chat_template
from gqa_fuser.verification.samples.passages import CALIBRATION, HELD_OUT

T = TypeVar("T")

OPEN = -1  # in place of a token that the model is to sample
_MOST_SPECIALS = 63
_MOST_UNKNOWN = 0.5  # one token that makes up this share of a text stands for all that the tokenizer does not know
_PROBE = "a"  # any text that is a token by itself


class Prompts:
    """Makes token ids for a graph with this vocabulary.

    Nobody has asked for these files to be read, so one that cannot be used is passed over, with an entry in `problems`.
    """

    def __init__(self, config: Config, vocabulary: int, problems: list[str]) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._problems = problems

    @cached_property
    def has_text(self) -> bool:
        """True if there is a tokenizer that knows the passages, as one for proteins does not, and suits the graph."""
        ids = self._unless_broken(self._of_all_passages) if has_tokenizer(self._config) else None
        return bool(ids) and max(Counter(ids).values()) < len(ids or ()) * _MOST_UNKNOWN

    def _of_all_passages(self) -> list[int]:
        texts = [text for each in (CALIBRATION, HELD_OUT) for text in each.texts] + self.tasks
        pair = self.known(self.tokenizer.encode(_PROBE, _PROBE).ids)
        return pair + [token for text in texts for token in self.ids(text, marked=True)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Raises UsageError if there is none, and InputError if it cannot be read."""
        return Tokenizer(self._config)

    def ids(self, text: str, marked: bool = False) -> list[int]:
        """The text's tokens. With `marked`, they include those that the tokenizer adds, such as [CLS] and [SEP]."""
        return self.known(self.tokenizer.encode(text, marked=marked).ids)

    def known(self, ids: Sequence[int]) -> list[int]:
        if max(ids, default=0) >= self._vocabulary:
            raise InputError(f"The tokenizer gives token {max(ids)}, and the model takes {self._vocabulary} only.")
        return list(ids)

    @cached_property
    def added_start(self) -> list[int]:
        """The tokens that the tokenizer puts in front of any text."""
        if not self.has_text:
            return []
        bare, marked = self.ids(_PROBE), self.ids(_PROBE, marked=True)
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    @cached_property
    def start(self) -> list[int]:
        """The start token of a model without an encoder, if it has one."""
        return self.added_start or self._configured("bos_token_id")[:1] or self._named("bos_token")

    @cached_property
    def ends(self) -> list[int]:
        return self._configured("eos_token_id") or self._named("eos_token")

    @property
    def longest(self) -> int | None:
        """The most tokens that the files allow in a row. A table of learned positions ends there."""
        of_tokenizer = Config(entries=self._read("tokenizer_config.json")).count("model_max_length")
        return min(filter(None, (self._config.max_positions, of_tokenizer)), default=None)

    @cached_property
    def image_token(self) -> int | None:
        """The token that stands for an image's features in a prompt."""
        return next(iter(self._configured("image_token_id") or self._configured("image_token_index")), None)

    @cached_property
    def specials(self) -> list[int]:
        """Tokens that are no text. Activations are often largest at these."""
        added = self._read("tokenizer_config.json").get("added_tokens_decoder")
        listed = self._valid(list(added) if isinstance(added, dict) else [])
        configured = [token for key in ("bos_token_id", "pad_token_id") for token in self._configured(key)]
        of_tokenizer = self._valid(self.tokenizer.added) if self.has_text else []
        return list(dict.fromkeys([*self.ends, *configured, *listed, *of_tokenizer]))[:_MOST_SPECIALS]

    def decoder_start(self, is_english: bool) -> list[int]:
        """The tokens that `generate` gives the decoder of an encoder-decoder first, such as Whisper's forced prompt.

        A token that the model is to choose is OPEN, as the language is unless it is known to be English.
        """
        start = (self._configured("decoder_start_token_id") or self.start or [0])[0]
        forced = dict(enumerate(self._configured("forced_bos_token_id")[:1], 1)) | dict(self._forced())
        languages = self._value("lang_to_id")
        if languages and truth(self._value("is_multilingual")) is not False:
            english = self._valid([entry(languages, "<|en|>")])
            forced[1] = english[0] if is_english and english else OPEN
            forced |= dict(enumerate(self._valid([entry(self._value("task_to_id"), "transcribe")]), 2))
        tokens = [start, *(forced.get(place, OPEN) for place in range(1, len(forced) + 1))]
        return tokens + [token for token in self._configured("no_timestamps_token_id") if token not in tokens]

    def _forced(self) -> Iterator[tuple[int, int]]:
        pairs = self._value("forced_decoder_ids")
        for pair in pairs if isinstance(pairs, list) else ():
            if isinstance(pair, list) and len(pair) == 2 and (place := number(pair[0])):
                yield int(place), next(iter(self._valid(pair[1:])), OPEN)

    @cached_property
    def tasks(self) -> list[str]:
        """The words that tell a model such as T5 what to do with a text."""
        tasks = self._config.entries.get("task_specific_params")
        prefixes = [entry(task, "prefix") for task in tasks.values()] if isinstance(tasks, dict) else []
        return [prefix for prefix in prefixes if isinstance(prefix, str)]

    def chat(self, question: str, with_image: bool = False) -> list[int] | None:
        """The prompt that asks the model this question. None without a chat template."""
        template = self._template
        if template is None:
            return None
        return self._unless_broken(
            lambda: self.ids(chat_prompt(template, question, named_tokens(self._config), with_image))
        )

    @cached_property
    def _template(self) -> str | None:
        return self._unless_broken(lambda: find_chat_template(self._config)) if self.has_text else None

    def _configured(self, key: str) -> list[int]:
        """The ids under this key, in the first file that has any which the graph knows."""
        lists = (value if isinstance(value, list) else [value] for value in self._values(key))
        return next(filter(None, map(self._valid, lists)), [])

    def _value(self, key: str) -> object:
        return next((value for value in self._values(key) if value is not None), None)

    def _values(self, key: str) -> Iterator[object]:
        entries = self._config.entries
        yield self._read("generation_config.json").get(key)
        yield entries.get(key)
        yield entry(entries, "decoder", key)
        yield entry(self._read("genai_config.json"), "model", key)

    def _named(self, name: str) -> list[int]:
        token = (self._unless_broken(lambda: named_tokens(self._config)) or {}).get(name)
        return self._valid([self._unless_broken(lambda: token_id(self._config, token))]) if token else []

    def _valid(self, values: Sequence[object]) -> list[int]:
        numbers = (each for each in map(number, values) if each is not None)
        return [int(each) for each in numbers if each.is_integer() and 0 <= each < self._vocabulary]

    def _read(self, name: str) -> dict[str, Any]:
        return self._unless_broken(lambda: self._config.read(name)) or {}

    def _unless_broken(self, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except InputError as error:
            self._problems.append(str(error))
            return None
