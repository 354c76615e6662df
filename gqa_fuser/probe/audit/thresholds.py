"""The numbers in a cut that the ordinary probes do not reach."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.size import Expr, atoms, constant_term
from gqa_fuser.probe.cut import Cut

SMALL = 3  # the ordinary probes lie on both sides of any threshold up to here


def landmarks(cut: Cut) -> set[int]:
    """Every number in the cut at which its behaviour could change."""
    found = set()
    for tensor in (*cut.fixed, *cut.fed):
        found |= far_numbers(cut.info(tensor).values or ())
    return found


def far_numbers(values: Iterable[Any]) -> set[int]:
    """The magnitudes of the whole numbers in `values` that are above SMALL, and that a length can reach."""
    magnitudes = map(abs, _whole_numbers(values))
    return {magnitude for magnitude in magnitudes if SMALL < magnitude < ENDLESS}


def _whole_numbers(values: Iterable[Any]) -> Iterator[int]:
    """An expression gives its constant term, and the numbers inside each min, max and floordiv."""
    for value in values:
        if isinstance(value, Expr):
            yield constant_term(value)
            for atom in atoms(value):
                yield from _whole_numbers(atom.arguments)
        elif value is not None and float(value).is_integer():
            yield int(value)
