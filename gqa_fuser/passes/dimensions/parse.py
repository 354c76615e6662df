"""Dimension strings to sympy expressions, and back. Nothing is ever evaluated as Python.

sum     = product (("+" | "-") product)*
product = signed (("*" | "/" | "//" | "%") signed)*
signed  = "-" signed | number | name ["**" digit] | function "(" sum ("," sum)* ")" | "(" sum ")"

Any other string is one opaque symbol.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import sympy

Expression = Any  # sympy has no usable types

MAX_LENGTH = 256
MAX_DEPTH = 12

_NAME = r"[^\W\d]\w*"
_TOKEN = re.compile(rf"\s*([0-9]{{1,18}}(?!\w)|{_NAME}|\*\*|//|[-+*/%(),])")


class _Min(sympy.Function):  # type: ignore[misc]
    """sympy's own Min and Max try to order their arguments, which can take seconds."""

    pick: Callable[..., Any] = min

    @classmethod
    def eval(cls, *arguments: Expression) -> Expression:
        if all(argument.is_Rational for argument in arguments):
            return cls.pick(arguments)
        ordered = tuple(sorted(set(arguments), key=sympy.default_sort_key))
        return ordered[0] if len(ordered) == 1 else None if ordered == arguments else cls(*ordered)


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


@functools.lru_cache(maxsize=4096)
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
        return str(self._tokens.pop()) if self._tokens and self._tokens[-1] in options else None

    def _sum(self, depth: int) -> Expression:
        result = self._product(depth)
        while sign := self._take("+", "-"):
            result += self._product(depth) * (1 if sign == "+" else -1)
        return result

    def _product(self, depth: int) -> Expression:
        result = self._signed(depth)
        while operator := self._take("*", "/", "//", "%"):
            depth += operator in ("//", "%")  # each wraps all that came before it
            other = self._signed(depth)
            if operator in ("//", "%"):
                result = FUNCTIONS["floordiv" if operator == "//" else "mod"](result, other)
            else:
                result = result * other if operator == "*" else _divided(result, other)
        return result

    def _signed(self, depth: int) -> Expression:
        if depth > MAX_DEPTH or not self._tokens:
            raise SyntaxError("too deep, or cut short")
        token = self._tokens.pop()
        if token == "-":
            return -self._signed(depth + 1)
        if token.isascii() and token.isdigit():
            return sympy.Integer(int(token))
        if token == "(" or (token.lower() in FUNCTIONS and self._take("(")):
            arguments = [self._sum(depth + 1)]
            while token != "(" and self._take(","):
                arguments.append(self._sum(depth + 1))
            if not self._take(")"):
                raise SyntaxError("unclosed bracket")
            return arguments[0] if token == "(" else FUNCTIONS[token.lower()](*arguments)
        if not is_identifier(token):
            raise SyntaxError("an operator in place of a value")
        if self._take("**"):
            return name(token) ** int(self._take(*"123456789") or self._fail())
        return name(token)

    def _fail(self) -> str:
        raise SyntaxError("only small powers")


def show(expression: Expression) -> str:
    """With spaces around operators and the terms in a fixed order: names alphabetically, then the constant."""
    parts = []
    for term in sympy.Add.make_args(expression):
        coefficient, rest = term.as_coeff_Mul()
        top, bottom = (sorted(_factors(side)) for side in sympy.fraction(rest))
        top = [str(abs(coefficient.p))] * (abs(coefficient.p) != 1 or not top) + top
        bottom += [str(coefficient.q)] * (coefficient.q != 1)
        text = " / ".join([" * ".join(top), *bottom])
        parts.append((bool(coefficient < 0), rest == 1, "".join(_factors(rest)), text))
    joined = " ".join(f"{'-' if negative else '+'} {text}" for negative, _, _, text in sorted(parts))
    return joined.removeprefix("+ ") if joined.startswith("+") else f"0 {joined}"


def _factors(product: Expression) -> list[str]:
    found = []
    for factor in sympy.Mul.make_args(product):
        base, power = factor.as_base_exp()
        if base.is_Symbol:
            text = base.name
        elif isinstance(base, sympy.floor):
            top, bottom = sympy.fraction(sympy.together(base.args[0]))
            text = f"({_operand(top)} // {_operand(bottom)})"
        elif isinstance(base, _Min):
            text = f"{base.pick.__name__}({', '.join(map(show, base.args))})"
        else:
            text = _operand(base)
        found += [text] * int(abs(power)) if factor != 1 else []
    return found


def _operand(expression: Expression) -> str:
    plain = expression.is_Symbol or (expression.is_Integer and expression >= 0)
    return show(expression) if plain and expression.is_Symbol else str(expression) if plain else f"({show(expression)})"
