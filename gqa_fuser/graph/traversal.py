"""Breadth-first search over tensors, nodes or anything else."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], successors: Callable[[T], Iterable[T | None]]) -> Iterator[T]:
    """Yield the starts and all that they lead to, each once and the nearest first. None among successors is skipped."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for successor in successors(item):
            if successor is not None and successor not in seen:
                seen.add(successor)
                queue.append(successor)
