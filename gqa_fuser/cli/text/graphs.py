"""The graphs of a folder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gqa_fuser.cli.text.shared import printable, table
from gqa_fuser.report import Graph


def graph_table(graphs: Sequence[Graph], outcome: Callable[[Graph], str]) -> Iterator[str]:
    yield from (f"  {line}" for line in table((graph.name, outcome(graph)) for graph in graphs))


def sections(lines_by_graph: dict[str, list[str]]) -> Iterator[str]:
    """Each graph's lines under its name. Graphs that have the same lines share them."""
    names: dict[tuple[str, ...], list[str]] = {}
    for name, lines in lines_by_graph.items():
        if lines:
            names.setdefault(tuple(lines), []).append(name)
    for shared, alike in names.items():
        yield ""
        yield printable(", ".join(alike))
        yield from shared
