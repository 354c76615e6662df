"""Tables, labelled fields and text that is safe to print, which all reports share."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

from gqa_fuser.report import Graph

_LABEL_WIDTH = 14  # the longest label, and a space
_HANGING_INDENT = _LABEL_WIDTH + 4  # a wrapped line starts two columns to the right of its first
_DEFAULT_WIDTH = 110  # when the output is not a terminal
_MIN_WIDTH = 60  # narrower leaves too little beside the label
_MAX_WIDTH = 120  # wider is hard to read
_MAX_CAUSE = 120  # onnxruntime's messages can run to many lines, and this one goes in a table


def printable(text: object) -> str:
    """The text with its control characters escaped, so that a name in a model cannot steer the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def field(label: str, texts: Iterable[str]) -> Iterator[str]:
    """Wrap each text to the terminal, with the label beside the first. Without texts there are no lines."""
    columns = shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns
    width = min(max(columns, _MIN_WIDTH), _MAX_WIDTH)
    for number, text in enumerate(texts):
        shown_label = label if number == 0 else ""
        yield from textwrap.wrap(
            printable(text),
            width,
            initial_indent="  " + shown_label.ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _HANGING_INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )


def cause(error: str) -> str:
    """The part of a runtime error that says why: a guard's message, or else the end of onnxruntime's."""
    _, _, after_guard = error.partition("gqa-fuser guard ")
    guard_message, _, _ = after_guard.partition("' Status")
    if guard_message:
        return guard_message
    _, _, status_message = error.rpartition("Status Message: ")
    return status_message[:_MAX_CAUSE]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_and_others(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def written_line(path: str | None) -> str:
    return f"Wrote {printable(path)}" if path else "Nothing was written."


def graph_table(graphs: Sequence[Graph], outcome: Callable[[Graph], str]) -> Iterator[str]:
    """A row for each graph of a folder, with its name and what became of it."""
    yield from (f"  {line}" for line in table((graph.name, outcome(graph)) for graph in graphs))


def sections(lines_by_graph: dict[str, list[str]]) -> Iterator[str]:
    """Put each graph's lines under its name. Graphs that have the same lines share them."""
    names: dict[tuple[str, ...], list[str]] = {}
    for name, lines in lines_by_graph.items():
        if lines:
            names.setdefault(tuple(lines), []).append(name)
    for shared, alike in names.items():
        yield ""
        yield printable(", ".join(alike))
        yield from shared
