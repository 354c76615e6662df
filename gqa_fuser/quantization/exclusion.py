"""`--exclude`: the nodes and weights that `--precision` leaves as they are."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Iterator, Sequence

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.build import NAMES_JOINED_BY
from gqa_fuser.graph.index import Index, Node, Tensor


def is_excluded(globs: Sequence[str], node: Node, weights: Iterable[Tensor] = ()) -> bool:
    """True if a glob matches the node, or one of the weights that it reads."""
    names = list(_names(node, weights)) if globs else []
    return any(fnmatch.filter(names, glob) for glob in globs)


def matching(globs: Sequence[str], index: Index) -> set[str]:
    """The globs that match a node or a constant of this graph."""
    nodes = index.nodes() if globs else []
    names = {name for node in nodes for name in _names(node, (each for each in node.reads if each.stored))}
    return {glob for glob in globs if fnmatch.filter(names, glob)}


def require_matched(globs: Sequence[str], matched: set[str]) -> None:
    """Raise UsageError for a glob that matched nothing. `matched` joins what `matching` gave for every graph."""
    for glob in globs:
        if glob not in matched:
            raise UsageError(f"--exclude '{glob}' matches no node or weight. It takes a glob, such as '*lm_head*'.")


def _names(node: Node, weights: Iterable[Tensor]) -> Iterator[str]:
    """The names that the export had. A packed projection goes by the names of its parts."""
    yield from node.label.split(NAMES_JOINED_BY)
    for weight in weights:
        yield from weight.name.removeprefix("gqa_fuser/").removesuffix("/packed").split(NAMES_JOINED_BY)
