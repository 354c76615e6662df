"""Deciding whether two dimensions are the same."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import sympy

from gqa_fuser.analysis.size import Atom, Size, terms
from gqa_fuser.cleanup.dimensions.parse import FUNCTIONS, Expression, name

_SAMPLES = (2, 3, 5, 7, 11, 13)  # primes, at which different products have different values
_ROUND_OFFSET = 17  # above every sample, so that names get distinct values when the samples are used again
_FAR_POINTS = 4  # only the largest constants are stepped over, which bounds the work
_RESTING = 2  # the other names' value while one is varied: the smallest that hides no factor


def to_sympy(size: Size) -> Expression:
    products = []
    for monomial, coefficient in terms(size).items():
        factors = [_atom_to_sympy(atom) for atom in monomial]
        products.append(sympy.Mul(coefficient, *factors))
    return sympy.Add(*products)


def _atom_to_sympy(atom: Atom) -> Expression:
    if not atom.function:
        return name(atom.name)
    arguments = [to_sympy(argument) for argument in atom.arguments]
    return FUNCTIONS[atom.function](*arguments)


def compare(declared: Expression, actual: Expression) -> bool | dict[str, int] | None:
    """True if they are equal, sizes at which they differ if there are any, or None if neither could be shown."""
    if declared == actual:
        return True
    names = sorted(declared.free_symbols | actual.free_symbols, key=str)
    constants = declared.atoms(sympy.Integer) | actual.atoms(sympy.Integer)
    for values in _points(len(names), constants):
        point = dict(zip(names, map(sympy.Integer, values), strict=True))
        try:
            differs = declared.xreplace(point) != actual.xreplace(point)
        except (TypeError, ValueError):  # a division by zero inside a function
            differs = True
        if differs:
            return {str(each): value for each, value in zip(names, values, strict=True)}
    if sympy.expand(declared - actual) == 0:
        return True
    return None


def _points(count: int, constants: set[Expression]) -> Iterator[list[int]]:
    """Values for `count` names: small distinct ones, then each name in turn at 1 and well past the constants."""
    for shift in range(len(_SAMPLES)):
        yield [_sample(position, shift) for position in range(count)]
    far = sorted({2 * abs(int(constant)) + 1 for constant in constants})
    for value, position in itertools.product([1, *far[-_FAR_POINTS:]], range(count)):
        point = [_RESTING] * count
        point[position] = value
        yield point


def _sample(position: int, shift: int) -> int:
    rounds = position // len(_SAMPLES)
    return _SAMPLES[(position + shift) % len(_SAMPLES)] + rounds * _ROUND_OFFSET
