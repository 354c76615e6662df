"""What a few nodes compute of one tensor x, in a normal form: a sum of products of powers.

Only identities that hold for every real x are used, so equal forms are equal functions, however they are spelled.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array

_HIGHEST_POWER = 4
_MOST_TERMS = 16


@dataclass(frozen=True)
class Factor:
    """`squares` is the mean of x * x over the last axis, and `padded_squares` is that plus a positive epsilon.

    The parameters are that epsilon, or the coefficients of 1, x, x * x and so on in a curve's argument.
    """

    kind: Literal["x", "squares", "padded_squares", "Sigmoid", "Tanh", "Erf"]
    parameters: tuple[float, ...] = ()


Powers = frozenset[tuple[Factor, float]]
Form = dict[Powers, Array]  # each coefficient is one number, or one for each channel

X = Factor("x")
_SQUARES = Factor("squares")
_ONE: Powers = frozenset()


def power_of(atom: Factor, exponent: float = 1) -> Powers:
    return frozenset({(atom, exponent)})


def of_atom(atom: Factor, exponent: float = 1) -> Form:
    return {power_of(atom, exponent): np.ones(())}


def constant(values: Array | float) -> Form:
    return {_ONE: np.asarray(values, np.float64)}


def unknown(what: str) -> Refuse:
    return Refuse(Code.NO_MATCH, f"it has {what}")


def add(first: Form, second: Form) -> Form:
    total = {powers: first.get(powers, 0) + second.get(powers, 0) for powers in {**first, **second}}
    if len(total) > _MOST_TERMS:
        raise unknown("too many terms")
    return {powers: np.asarray(coefficient) for powers, coefficient in total.items()}


def multiply(first: Form, second: Form) -> Form:
    terms = [{_product(left, right): a * b} for left, a in first.items() for right, b in second.items()]
    return functools.reduce(add, terms)


def _product(first: Powers, second: Powers) -> Powers:
    exponents: Counter[Factor] = Counter()
    for atom, exponent in (*first, *second):
        exponents[atom] += exponent  # type: ignore[assignment]
    return frozenset((atom, exponent) for atom, exponent in exponents.items() if exponent)


def power(base: Form, exponent: float) -> Form:
    """A root or a reciprocal is taken only of what is positive."""
    if exponent in range(1, _HIGHEST_POWER + 1):
        return functools.reduce(multiply, [base] * int(exponent))
    if set(base) == {_ONE, power_of(_SQUARES)} and all(each > 0 for each in map(_number, base.values())):
        scale = _number(base[power_of(_SQUARES)])
        base = multiply(constant(scale), of_atom(Factor("padded_squares", (_number(base[_ONE]) / scale,))))
    if len(base) != 1:
        raise unknown("a power of a sum")
    ((powers, coefficient),) = base.items()
    if not (coefficient > 0).all() or any(atom.kind != "padded_squares" for atom, _ in powers):
        raise unknown("a power of what may be 0 or negative")
    return {frozenset((atom, own * exponent) for atom, own in powers): coefficient**exponent}


def mean(form: Form) -> Form:
    """Over the last axis."""
    if set(form) != {power_of(X, 2)}:
        raise unknown("a sum of something other than squares")
    return multiply(constant(_number(form[power_of(X, 2)])), of_atom(_SQUARES))


def curve(kind: Literal["Sigmoid", "Tanh", "Erf"], argument: Form) -> Form:
    degrees = [_ONE, *(power_of(X, degree) for degree in range(1, _HIGHEST_POWER + 1))]
    if not set(argument) <= set(degrees):
        raise unknown("a curve of something other than a polynomial")
    return of_atom(Factor(kind, tuple(_number(argument.get(powers, np.zeros(()))) for powers in degrees)))


def _number(coefficient: Array) -> float:
    if coefficient.size != 1:
        raise unknown("a factor for each channel inside")
    return float(coefficient.item())
