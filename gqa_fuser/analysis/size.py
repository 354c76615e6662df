"""Tensor dimensions as integer polynomials in a few symbols.

Shape analysis does tens of thousands of these operations on a large model, and must decide comparisons from the
symbols' lower bounds. That needs something much smaller and faster than sympy, which `dims` converts to at the end.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar, Union

_MAX_TEXT = 4096  # a longer expression comes from no real model
_MOST_MEMOISED = 1024  # results of one operation. A model repeats a few dozen in every layer

T = TypeVar("T")


class Atom(NamedTuple):
    """A symbol, or `min`, `max` or `floordiv` of two sizes. `low` is a bound from below, if one is known."""

    name: str
    low: int | None
    function: str = ""
    arguments: tuple[Size, ...] = ()


Monomial = tuple[Atom, ...]
Size = Union[int, "Expr"]


def _memoised(operation: Callable[[Size, Size], T]) -> Callable[[Size, Size], T]:
    """Keep the results of an operation on two sizes. `functools.cache` would confuse symbols with different bounds."""
    results: dict[object, T] = {}

    @functools.wraps(operation)
    def memoised(a: Size, b: Size) -> T:
        key = (a.key if isinstance(a, Expr) else (type(a), a), b.key if isinstance(b, Expr) else (type(b), b))
        try:
            return results[key]
        except KeyError:
            if len(results) >= _MOST_MEMOISED:
                results.clear()
        result = results[key] = operation(a, b)
        return result

    return memoised


class Expr:
    """A polynomial in atoms that is not constant.

    Its terms are sorted, the leading one first. Equal polynomials thus have equal text, by which they are compared.
    `key` also tells apart those whose symbols have the same names and other lower bounds.
    """

    __slots__ = ("_text", "key", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=_rank, reverse=True))
        self._text = " + ".join(map(_term_text, self.terms, self.terms.values()))
        if len(self._text) > _MAX_TEXT:
            raise OverflowError("the expression is too long")
        self.key: str = self._text + "".join([_bounds_text(atom) for monomial in self.terms for atom in monomial])

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other


@_memoised
def _add(first: Size, second: Size) -> Size:
    total = dict(terms(first))
    for monomial, coefficient in terms(second).items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return _from_terms(total)


@_memoised
def _multiply(first: Size, second: Size) -> Size:
    total: dict[Monomial, int] = {}
    for left, a in terms(first).items():
        for right, b in terms(second).items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.name))
            total[monomial] = total.get(monomial, 0) + a * b
    return _from_terms(total)


def symbol(name: str, low: int = 1) -> Expr:
    """An unknown integer that is at least `low`."""
    return Expr({(Atom(name, low),): 1})


def terms(size: Size) -> Mapping[Monomial, int]:
    """The coefficient of each monomial. That of the empty one is the constant. Raises TypeError for a float or None."""
    if isinstance(size, Expr):
        return size.terms
    return {(): operator.index(size)}


def constant_term(size: Size) -> int:
    return terms(size).get((), 0)


def atoms(size: Size) -> Iterator[Atom]:
    """The atoms of each term, without those inside their arguments."""
    for monomial in terms(size):
        yield from monomial


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def is_polynomial(size: object) -> bool:
    """Whether a size is known, and has no threshold or rounding in it."""
    if isinstance(size, Expr):
        return not any(atom.function for atom in atoms(size))
    return size is not None


def symbols(size: Size) -> set[str]:
    names = set()
    for atom in atoms(size):
        if not atom.function:
            names.add(atom.name)
        for argument in atom.arguments:
            names |= symbols(argument)
    return names


def lower_bound(size: Size) -> int | None:
    """A number that the size is never below, if one can be told.

    A positive multiple of a product of atoms that are not negative grows with each of them. A sum of such terms and a
    constant is thus least when every atom is at its bound. Any other term may fall without limit.
    """
    total = 0
    for monomial, coefficient in terms(size).items():
        if monomial and coefficient < 0:
            return None
        least = coefficient
        for atom in monomial:
            if atom.low is None or atom.low < 0:
                return None
            least *= atom.low
        total += least
    return total


def at_least(a: Size, b: Size) -> bool:
    """Whether a >= b is proven for every value of the symbols. False does not prove the opposite."""
    low = lower_bound(a - b)
    return low is not None and low >= 0


def minimum(a: Size, b: Size) -> Size:
    """min(a, b), which has a lower bound only if both have one."""
    if at_least(a, b):
        return b
    if at_least(b, a):
        return a
    lows = _known_lower_bounds(a, b)
    low = min(lows) if len(lows) == 2 else None
    return _function_of("min", low, *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    """max(a, b), for which the lower bound of either holds."""
    a = _as_minimum(a)
    b = _as_minimum(b)
    if at_least(a, b):
        return a
    if at_least(b, a):
        return b
    low = max(_known_lower_bounds(a, b), default=None)
    return _function_of("max", low, *sorted((a, b), key=str))


def _as_minimum(size: Size) -> Size:
    """Rewrite x - max(0, x - n) as min(x, n). The length of x[-n:] comes out in the first form."""
    for monomial, coefficient in terms(size).items():
        if coefficient == -1 and len(monomial) == 1 and monomial[0].function == "max" and 0 in monomial[0].arguments:
            whole = size + Expr({monomial: 1})
            limit = whole - sum(monomial[0].arguments)
            if isinstance(limit, int):
                return minimum(whole, limit)
    return size


def floordiv(a: Size, b: Size) -> Size:
    """floor(a / b), wherever b is not 0. For numbers b and c, floor((q * b + c) / b) is q + floor(c / b)."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if isinstance(b, int):
        constant = constant_term(a)
        whole = quotient(a - constant, b)
        if whole is not None:
            return whole + constant // b
    else:
        whole = quotient(a, b)
        if whole is not None:
            return whole
    never_negative = at_least(a, 0) and at_least(b, 0)
    low = 0 if never_negative else None
    return _function_of("floordiv", low, a, b)


@_memoised
def quotient(a: Size, b: Size) -> Size | None:
    """a / b if that is a polynomial, by long division. Each step cancels the leading term of what is left."""
    if b == 0:
        raise ZeroDivisionError
    divisor, factor = _leading_term(b)
    result: Size = 0
    remainder = a
    while remainder != 0:
        leading, coefficient = _leading_term(remainder)
        monomial = _monomial_quotient(leading, divisor)
        if monomial is None or coefficient % factor:
            return None
        term = _from_terms({monomial: coefficient // factor})
        result = result + term
        remainder = remainder - term * b
    return result


FUNCTIONS: dict[str, Callable[..., Size]] = {"min": minimum, "max": maximum, "floordiv": floordiv}


def substitute(
    size: Size, values: Mapping[str, Size], functions: Mapping[str, Callable[..., Size]] | None = None
) -> Size:
    """The size with some or all of its symbols replaced. `functions` is used in place of FUNCTIONS."""
    if not isinstance(size, Expr):
        return size
    if not functions:
        functions = FUNCTIONS
    total: Size = 0
    for monomial, coefficient in size.terms.items():
        term: Size = coefficient
        for atom in monomial:
            term = term * _substitute_atom(atom, values, functions)
        total = total + term
    return total


def _substitute_atom(atom: Atom, values: Mapping[str, Size], functions: Mapping[str, Callable[..., Size]]) -> Size:
    if atom.function:
        arguments = [substitute(argument, values, functions) for argument in atom.arguments]
        return functions[atom.function](*arguments)
    if atom.name in values:
        return values[atom.name]
    return Expr({(atom,): 1})


def clamps(size: Size) -> set[tuple[Size, int]]:
    """Each (x, n) for which the size contains min(x, n)."""
    found: set[tuple[Size, int]] = set()
    for atom in atoms(size):
        for argument in atom.arguments:
            found |= clamps(argument)
        if atom.function != "min":
            continue
        first, second = atom.arguments
        if isinstance(first, int):
            found.add((second, first))
        if isinstance(second, int):
            found.add((first, second))
    return found


def within(size: Size, bounds: Iterable[tuple[Size, int]]) -> Size:
    """The size, given that x <= n for each (x, n) of `bounds`. Then min(a, b) is a wherever a <= x <= n <= b."""

    def is_below(a: Size, b: Size) -> bool:
        return any(at_least(x, a) and at_least(b, n) for x, n in bounds)

    def smaller(a: Size, b: Size) -> Size:
        if is_below(a, b):
            return a
        if is_below(b, a):
            return b
        return minimum(a, b)

    return substitute(size, {}, FUNCTIONS | {"min": smaller})


def _known_lower_bounds(*sizes: Size) -> list[int]:
    return [low for low in map(lower_bound, sizes) if low is not None]


def _function_of(function: str, low: int | None, a: Size, b: Size) -> Expr:
    """A new atom. Its name goes without quotes, whose escapes would double at each level of nesting."""
    name = f"{function}({a}, {b})".replace("'", "")
    atom = Atom(name, low, function, (a, b))
    return Expr({(atom,): 1})


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return next(iter(terms(size).items()))


def _monomial_quotient(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    """The sort key of a term: its degree, and then its names.

    Multiplication keeps this order, which is why long division ends.
    """
    monomial, _ = term
    return len(monomial), [atom.name for atom in reversed(monomial)]


def _term_text(monomial: Monomial, coefficient: int) -> str:
    text = str(coefficient)
    for atom in monomial:
        text += f"*{atom.name!r}"
    return text


def _bounds_text(atom: Atom) -> str:
    """The lower bounds of an atom and of those inside it."""
    inner = "".join([_bounds_text(each) for argument in atom.arguments for each in atoms(argument)])
    return f" {atom.low}{inner}"


def _from_terms(found: Mapping[Monomial, int]) -> Size:
    """An expression, or a number if only the constant term is left."""
    kept = {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
    if any(kept):
        return Expr(kept)
    return kept.get((), 0)
