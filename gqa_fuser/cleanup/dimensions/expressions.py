"""Parse, compare and print symbolic dimensions as sympy expressions. Nothing is ever evaluated as Python.

sum     = product (("+" | "-") product)*
product = signed (("*" | "/" | "//" | "%") signed)*
signed  = "-" signed | number | name ["**" digit] | function "(" sum ("," sum)* ")" | "(" sum ")"

Any other string is one opaque symbol.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from gqa_fuser.analysis.size import Atom, Size, terms

Expression = Any  # sympy has no usable types

# These limits are far above any real dimension. They bound the time that sympy takes, and the recursion.
MAX_LENGTH = 256
MAX_DEPTH = 12

_POWERS = tuple("123456789")  # `show` writes a power as a product, so it must be small
_CACHED_TEXTS = 4096  # a model repeats a few strings on thousands of tensors

_NAME = r"[^\W\d]\w*"
_NUMBER = r"[0-9]{1,18}(?!\w)"  # 18 digits fit in an int64
_OPERATOR = r"\*\*|//|[-+*/%(),]"
_TOKEN = re.compile(rf"\s*({_NUMBER}|{_NAME}|{_OPERATOR})")

_SAMPLES = (2, 3, 5, 7, 11, 13)  # primes, at which different products have different values
_ROUND_OFFSET = 17  # above every sample, so that names get distinct values when the samples are used again
_FAR_POINTS = 4  # only the largest constants are stepped over, which bounds the work
_RESTING = 2  # the other names' value while one is varied: the smallest that hides no factor


class _Min(sympy.Function):  # type: ignore[misc]
    """A min that stays unevaluated. sympy's own Min and Max try to order their arguments, which can take seconds."""

    pick: Callable[..., Any] = min

    @classmethod
    def eval(cls, *arguments: Expression) -> Expression:
        if all(argument.is_Rational for argument in arguments):
            return cls.pick(arguments)
        ordered = tuple(sorted(set(arguments), key=sympy.default_sort_key))
        if len(ordered) == 1:
            return ordered[0]
        if ordered == arguments:
            return None  # None tells sympy to leave the call as it is
        return cls(*ordered)


class _Max(_Min):
    pick = max


FUNCTIONS: dict[str, Callable[..., Expression]] = {
    "min": _Min,
    "max": _Max,
    "floor": lambda x: sympy.floor(x),
    "ceiling": lambda x: -sympy.floor(-x),
    "floordiv": lambda a, b: sympy.floor(_divided(a, b)),
    "mod": lambda a, b: a - b * sympy.floor(_divided(a, b)),
}


def name(text: str) -> Expression:
    return sympy.Symbol(text, integer=True)


def is_identifier(text: str) -> bool:
    return re.fullmatch(_NAME, text) is not None


@functools.lru_cache(maxsize=_CACHED_TEXTS)
def parse(text: str) -> Expression:
    try:
        return _Parser(text).whole()
    except (SyntaxError, TypeError):
        return name(text)


def _divided(a: Expression, b: Expression) -> Expression:
    if b == 0:
        raise SyntaxError("division by zero")
    return a / b


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text) if len(text) <= MAX_LENGTH else []
        if "".join(self._tokens) != "".join(text.split()):
            raise SyntaxError("not made of tokens")
        self._tokens.reverse()

    def whole(self) -> Expression:
        result = self._sum(0)
        if self._tokens:
            raise SyntaxError("text after the end")
        return result

    def _take(self, *options: str) -> str | None:
        """Consume the next token if it is one of these."""
        if self._tokens and self._tokens[-1] in options:
            return str(self._tokens.pop())
        return None

    def _close_bracket(self) -> None:
        if not self._take(")"):
            raise SyntaxError("unclosed bracket")

    def _sum(self, depth: int) -> Expression:
        result = self._product(depth)
        while operator := self._take("+", "-"):
            sign = 1 if operator == "+" else -1
            result += self._product(depth) * sign
        return result

    def _product(self, depth: int) -> Expression:
        result = self._signed(depth)
        while operator := self._take("*", "/", "//", "%"):
            if operator == "*":
                result *= self._signed(depth)
            elif operator == "/":
                result = _divided(result, self._signed(depth))
            else:
                depth += 1  # the function wraps all that came before it
                function = FUNCTIONS["floordiv" if operator == "//" else "mod"]
                result = function(result, self._signed(depth))
        return result

    def _signed(self, depth: int) -> Expression:
        if depth > MAX_DEPTH or not self._tokens:
            raise SyntaxError("too deep, or cut short")
        token = self._tokens.pop()
        if token == "-":
            return -self._signed(depth + 1)
        if token.isascii() and token.isdigit():
            return sympy.Integer(int(token))
        if token == "(":
            inner = self._sum(depth + 1)
            self._close_bracket()
            return inner
        if token.lower() in FUNCTIONS and self._take("("):
            return FUNCTIONS[token.lower()](*self._arguments(depth + 1))
        if not is_identifier(token):
            raise SyntaxError("an operator in place of a value")
        return self._raised(name(token))

    def _arguments(self, depth: int) -> list[Expression]:
        arguments = [self._sum(depth)]
        while self._take(","):
            arguments.append(self._sum(depth))
        self._close_bracket()
        return arguments

    def _raised(self, base: Expression) -> Expression:
        """Parse an optional `** digit` after `base`."""
        if not self._take("**"):
            return base
        power = self._take(*_POWERS)
        if power is None:
            raise SyntaxError("only small powers")
        return base ** int(power)


@dataclass(frozen=True, order=True)
class _Term:
    """One term of a sum. The fields are in the order by which terms are sorted."""

    is_negative: bool
    is_constant: bool
    names: str
    text: str  # without its sign


def show(expression: Expression) -> str:
    """Print a dimension, with spaces around operators and terms in a fixed order: names first, then the constant."""
    first, *others = sorted(_term(term) for term in sympy.Add.make_args(expression))
    text = f"0 - {first.text}" if first.is_negative else first.text
    for term in others:
        operator = "-" if term.is_negative else "+"
        text += f" {operator} {term.text}"
    return text


def _term(term: Expression) -> _Term:
    coefficient, rest = term.as_coeff_Mul()
    numerator, denominator = sympy.fraction(rest)
    top = sorted(_factors(numerator))
    bottom = sorted(_factors(denominator))
    if abs(coefficient.p) != 1 or not top:
        top.insert(0, str(abs(coefficient.p)))
    if coefficient.q != 1:
        bottom.append(str(coefficient.q))
    return _Term(
        is_negative=bool(coefficient < 0),
        is_constant=rest == 1,
        names="".join(_factors(rest)),
        text=" / ".join([" * ".join(top), *bottom]),
    )


def _factors(product: Expression) -> list[str]:
    """The text of each factor, as often as its power says."""
    found = []
    for factor in sympy.Mul.make_args(product):
        if factor != 1:
            base, power = factor.as_base_exp()
            found += [_factor(base)] * int(abs(power))
    return found


def _factor(base: Expression) -> str:
    if base.is_Symbol:
        return str(base.name)
    if isinstance(base, sympy.floor):
        top, bottom = sympy.fraction(sympy.together(base.args[0]))
        return f"({_operand(top)} // {_operand(bottom)})"
    if isinstance(base, _Min):
        arguments = ", ".join(map(show, base.args))
        return f"{base.pick.__name__}({arguments})"
    return _operand(base)


def _operand(expression: Expression) -> str:
    """Print an operand, in brackets unless it is a name or a number without a sign."""
    if expression.is_Symbol:
        return show(expression)
    if expression.is_Integer and expression >= 0:
        return str(expression)
    return f"({show(expression)})"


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
    """Compare two dimensions: True if they are equal, sizes at which they differ, or None if neither can be shown."""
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
    """Test values for `count` names: small distinct ones, then each name in turn at 1 and well past the constants."""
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
