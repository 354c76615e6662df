"""A summary is a few remarks, fitted into ten lines of 80 columns and two more for each further graph."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gqa_fuser.report import Scenario
from gqa_fuser.text.formatting import printable

_COLUMNS = 80
_LINES = 10
_LINES_FOR_A_FURTHER_GRAPH = 2


@dataclass(frozen=True)
class Remark:
    """One thing to tell the user. A remark that they can do without has only a `fuller` text."""

    needed: str = ""  # is never left out or cut
    fuller: str = ""  # takes its place if there is room
    terser: str = ""  # takes its place if the summary would not fit otherwise


def fitted(head: Sequence[str], remarks: Sequence[Remark], tail: Sequence[str], graphs: int) -> list[str]:
    """The remarks between the lines of `head` and `tail`. They pass the limit only if what is needed cannot fit."""
    most = _LINES + _LINES_FOR_A_FURTHER_GRAPH * max(graphs - 1, 0)
    room = most - len(head) - len(tail)
    texts = _fullest(remarks, room)
    tersest = [remark.terser or remark.needed for remark in remarks]
    fitting = (lines for own in (texts, tersest) for lines in _ever_denser(own) if len(lines) <= room)
    return [*head, *next(fitting, _paragraphs(texts)), *tail]


def _fullest(remarks: Sequence[Remark], room: int) -> list[str]:
    """Spare lines go first to further remarks and then to fuller wordings, each in their order."""
    texts = [remark.needed for remark in remarks]
    for place, remark in sorted(enumerate(remarks), key=lambda entry: bool(entry[1].needed)):
        trial = [*texts[:place], remark.fuller, *texts[place + 1 :]]
        if remark.fuller and len(_paragraphs(trial)) <= room:
            texts = trial
    return texts


def _ever_denser(texts: Sequence[str]) -> Iterator[list[str]]:
    """The texts as a paragraph each, and then with more and more of the first ones run together."""
    for count in range(1, len(texts) + 1):
        yield _paragraphs([" ".join(filter(None, texts[:count])), *texts[count:]])


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in wrapped(text)]


def wrapped(text: str, indent: int = 0) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _COLUMNS,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def graph_rows(outcomes: Iterable[tuple[str, str]]) -> list[str]:
    """A row for each graph of a folder, from its name and what became of it."""
    return [line for name, outcome in outcomes for line in wrapped(f"{name}: {outcome}", indent=2)]


def naming_graphs(texts: Iterable[tuple[str, str]], graphs: int) -> list[str]:
    """Each distinct text once, from pairs of a graph and a text. It names its graphs unless all `graphs` have it."""
    names: dict[str, list[str]] = {}
    for name, text in texts:
        names.setdefault(text, []).append(name)
    return [text if len(own) == graphs else f"in {', '.join(own)}, {text}" for text, own in names.items()]


def largest_error(scenarios: Iterable[Scenario]) -> float | None:
    """None if the whole model was compared in no scenario."""
    return max((each.error for each in scenarios if each.error is not None), default=None)


def verified(what: str, error: float, ran: str = "") -> Remark:
    """`ran` says where the finished model was run, if it was."""
    fuller = f"Verified: on the CPU, {what} has a relative error of at most {error:.1e}."
    if ran:
        return Remark(f"Verified to {error:.1e}, and {ran}.", terser=f"Verified to {error:.1e}.")
    return Remark(f"Verified to {error:.1e}.", fuller)
