"""Samples before they are fitted to one graph's inputs, and what is asked of those who draft them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.graph.weights import Array
from gqa_fuser.report import LossText
from gqa_fuser.verification.samples.given import Arrays, Rows, arrays_for, chosen_rows, row_count, rows_of
from gqa_fuser.verification.samples.passages import CALIBRATION, HELD_OUT, Passages, reading
from gqa_fuser.verification.samples.signals import NOISE

IMAGE = -2  # in place of a token whose embedding is one of an image's features
RANDOM_TOKENS = "random tokens"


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
    rows: Rows = "all"  # of those arrays
    is_long: bool = False  # it asks for as many tokens as error feedback can use

    @property
    def passages(self) -> Passages:
        return HELD_OUT if self.is_held_out else reading() if self.is_long else CALIBRATION

    def given_to(self, facts: Facts) -> dict[str, Array]:
        """The arrays that are inputs of this graph. Raises InputError for one that the graph cannot take."""
        return chosen_rows(arrays_for(facts, self.arrays, self.path), self.rows)


@dataclass(frozen=True)
class Draft:
    """Some rows of input, in a form that suits each graph of a model. Every array has the rows on its first axis."""

    ids: Array | None = None  # [rows, tokens], where some may be OPEN or IMAGE
    given: Arrays = field(default_factory=dict)  # by the name of the input
    encoder_mask: Array | None = None  # [rows, the encoder's tokens], if the model has an encoder
    features: Array | None = None  # [rows, IMAGE tokens, channels]
    counted: Sequence[range] = ()  # see `Batch`

    @property
    def row_count(self) -> int:
        return len(self.ids) if self.ids is not None else row_count(self.given) or 1

    def rows(self, rows: Array) -> Draft:
        ids, mask, features = (
            None if each is None else each[rows] for each in (self.ids, self.encoder_mask, self.features)
        )
        counted = [self.counted[row] for row in rows] if self.counted else ()
        return Draft(ids, rows_of(self.given, rows), mask, features, counted)

    def up_to(self, length: int) -> Draft:
        return replace(self, ids=None if self.ids is None else self.ids[:, :length])

    def showing(self, features: Array) -> Draft:
        """The one row with these features at its IMAGE tokens. A loss counts only what comes after them."""
        assert self.ids is not None
        places = np.flatnonzero(self.ids == IMAGE)
        if not places.size:
            return self
        shown = np.resize(features, (1, len(places), features.shape[-1]))
        return replace(self, features=shown, counted=[range(places[-1], self.ids.shape[1])])

    def in_rows_of(self, size: Size) -> Iterator[Draft]:
        """The draft in parts of so many rows, if that is a number. The last repeats some if need be."""
        count = self.row_count
        if not isinstance(size, int) or size == count or (self.ids is None and row_count(self.given) is None):
            yield self
            return
        for first in range(0, count, size):
            yield self.rows(np.arange(first, first + size) % count)


@dataclass(frozen=True)
class Drafts:
    drafts: Sequence[Draft]
    text: LossText
    made_up: tuple[str, ...] = ()
    said: Sequence[str] = ()  # the words of each draft, if they are known
