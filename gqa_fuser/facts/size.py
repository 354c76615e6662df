"""Tensor dimensions as integer polynomials in a few symbols.

Shape analysis does tens of thousands of these operations on a large model, and must decide comparisons from the
symbols' lower bounds. That needs something much smaller and faster than sympy, which `dims` converts to at the end.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Union

_MAX_TEXT = 4096  # a longer expression comes from no real model


class Atom(NamedTuple):
    """A symbol, or `min`, `max` or `floordiv` of two sizes. `low` is a bound from below, if one is known."""

    name: str
    low: int | None
    function: str = ""
    arguments: tuple[Size, ...] = ()


Monomial = tuple[Atom, ...]
Size = Union[int, "Expr"]


class Expr:
    """A polynomial that is not constant."""

    __slots__ = ("_text", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        self._text = " + ".join("*".join([str(c), *(repr(a.name) for a in m)]) for m, c in self.terms.items())
        if len(self._text) > _MAX_TEXT:
            raise OverflowError("the expression is too long")

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __add__(self, other: Size) -> Size:
        total = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return _from_terms(total)

    def __mul__(self, other: Size) -> Size:
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.name))
                total[monomial] = total.get(monomial, 0) + a * b
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other


def symbol(name: str, low: int = 1) -> Expr:
    return Expr({(Atom(name, low),): 1})


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): operator.index(size)}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def is_polynomial(size: object) -> bool:
    """Whether a size is known, and has no threshold or rounding in it."""
    if isinstance(size, Expr):
        return not any(atom.function for monomial in size.terms for atom in monomial)
    return size is not None


def symbols(size: Size) -> set[str]:
    atoms = [atom for monomial in terms(size) for atom in monomial]
    return {a.name for a in atoms if not a.function}.union(*(symbols(x) for a in atoms for x in a.arguments))


def lower_bound(size: Size) -> int | None:
    total = 0
    for monomial, coefficient in terms(size).items():
        lows = [atom.low for atom in monomial if atom.low is not None and atom.low >= 0]
        if monomial and (coefficient < 0 or len(lows) < len(monomial)):
            return None
        total += coefficient * math.prod(lows)
    return total


def at_least(a: Size, b: Size) -> bool:
    """Whether a >= b for every value of the symbols."""
    low = lower_bound(a - b)
    return low is not None and low >= 0


def minimum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return b if at_least(a, b) else a
    lows = [low for low in map(lower_bound, (a, b)) if low is not None]
    return _apply("min", min(lows) if len(lows) == 2 else None, *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return a if at_least(a, b) else b
    lows = [low for low in map(lower_bound, (a, b)) if low is not None]
    return _apply("max", max(lows, default=None), *sorted((a, b), key=str))


def floordiv(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    constant = terms(a).get((), 0)
    if isinstance(b, int) and (whole := quotient(a - constant, b)) is not None:
        return whole + constant // b
    if (whole := quotient(a, b)) is not None:
        return whole
    return _apply("floordiv", 0 if at_least(a, 0) and at_least(b, 0) else None, a, b)


def quotient(a: Size, b: Size) -> Size | None:
    """a / b if that is a polynomial, by long division."""
    if b == 0:
        raise ZeroDivisionError
    (divisor, factor), *_ = terms(b).items()
    result: Size = 0
    while a != 0:
        (leading, coefficient), *_ = terms(a).items()
        rest = list(leading)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor:
            return None
        term = _from_terms({tuple(rest): coefficient // factor})
        result, a = result + term, a - term * b
    return result


def substitute(
    size: Size, values: Mapping[str, Size], functions: Mapping[str, Callable[..., Size]] | None = None
) -> Size:
    """The size with some or all of its symbols replaced."""
    if not isinstance(size, Expr):
        return size
    total: Size = 0
    for monomial, coefficient in size.terms.items():
        term: Size = coefficient
        for atom in monomial:
            if atom.function:
                term = term * (functions or FUNCTIONS)[atom.function](
                    *(substitute(each, values, functions) for each in atom.arguments)
                )
            else:
                term = term * (values[atom.name] if atom.name in values else Expr({(atom,): 1}))
        total = total + term
    return total


def clamps(size: Size) -> set[tuple[Size, int]]:
    """Each (x, n) for which the size contains min(x, n)."""
    found = set()
    for atom in (atom for monomial in terms(size) for atom in monomial):
        found |= set().union(*map(clamps, atom.arguments))
        if atom.function == "min":
            found |= {(x, n) for x, n in (atom.arguments, atom.arguments[::-1]) if isinstance(n, int)}
    return found


def within(size: Size, bounds: Iterable[tuple[Size, int]]) -> Size:
    """The size, given that x <= n for each (x, n) of `bounds`."""

    def smaller(a: Size, b: Size) -> Size:
        for low, high in ((a, b), (b, a)):
            if any(at_least(x, low) and at_least(high, n) for x, n in bounds):
                return low
        return minimum(a, b)

    return substitute(size, {}, FUNCTIONS | {"min": smaller})


FUNCTIONS: dict[str, Callable[..., Size]] = {"min": minimum, "max": maximum, "floordiv": floordiv}


def _apply(function: str, low: int | None, a: Size, b: Size) -> Expr:
    return Expr({(Atom(f"{function}({a}, {b})".replace("'", ""), low, function, (a, b)),): 1})


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [atom.name for atom in reversed(monomial)]


def _from_terms(found: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)
