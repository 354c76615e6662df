"""What the reports have in common: tables, labelled fields, and text that is safe to print."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

_LABEL_WIDTH = 14  # the longest label, and a space
_HANGING_INDENT = _LABEL_WIDTH + 4  # a wrapped line starts two columns to the right of its first
_DEFAULT_WIDTH = 110  # when the output is not a terminal
_MIN_WIDTH = 60  # narrower leaves too little beside the label
_MAX_WIDTH = 120  # wider is hard to read
_MAX_CAUSE = 120  # onnxruntime's messages can run to many lines, and this one goes in a table


def printable(text: object) -> str:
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
    """Each text wrapped to the terminal, with the label beside the first. Nothing if there are no texts."""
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
    """A guard's message, or the end of onnxruntime's."""
    _, _, after_guard = error.partition("gqa-fuser guard ")
    guard_message, _, _ = after_guard.partition("' Status")
    if guard_message:
        return guard_message
    _, _, status_message = error.rpartition("Status Message: ")
    return status_message[:_MAX_CAUSE]
