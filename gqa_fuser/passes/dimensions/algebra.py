"""Deciding whether two dimensions are the same."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import sympy

from gqa_fuser.facts.size import Size, terms
from gqa_fuser.passes.dimensions.parse import FUNCTIONS, Expression, name

_SAMPLES = (2, 3, 5, 7, 11, 13)


def to_sympy(size: Size) -> Expression:
    return sympy.Add(
        *(
            sympy.Mul(
                coefficient,
                *(FUNCTIONS[a.function](*map(to_sympy, a.arguments)) if a.function else name(a.name) for a in monomial),
            )
            for monomial, coefficient in terms(size).items()
        )
    )


def compare(declared: Expression, actual: Expression) -> bool | dict[str, int] | None:
    """True if they are equal, sizes at which they differ if there are any, or None if neither could be shown."""
    if declared == actual:
        return True
    names = sorted(declared.free_symbols | actual.free_symbols, key=str)
    for values in _points(len(names), declared.atoms(sympy.Integer) | actual.atoms(sympy.Integer)):
        point = dict(zip(names, map(sympy.Integer, values), strict=True))
        try:
            differs = declared.xreplace(point) != actual.xreplace(point)
        except (TypeError, ValueError):  # a division by zero inside a function
            differs = True
        if differs:
            return {str(each): value for each, value in zip(names, values, strict=True)}
    return True if sympy.expand(declared - actual) == 0 else None


def _points(count: int, constants: set[Expression]) -> Iterator[list[int]]:
    for shift in range(len(_SAMPLES)):
        yield [_SAMPLES[(i + shift) % len(_SAMPLES)] + i // len(_SAMPLES) * 17 for i in range(count)]
    far = sorted({2 * abs(int(constant)) + 1 for constant in constants})[-4:]
    for value, position in itertools.product([1, *far], range(count)):
        yield [value if i == position else 2 for i in range(count)]
