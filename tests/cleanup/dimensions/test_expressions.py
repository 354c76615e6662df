"""Dimension strings are parsed by a small grammar, and printed so that they parse back."""

import random

import pytest
import sympy

from gqa_fuser.cleanup.dimensions.expressions import MAX_DEPTH, MAX_LENGTH, name, parse, show

PIECES = [*"abNS019+-*/%(), .'_é²", "**", "//", "min(", "floor(", "lambda", "9" * 30, "\n", "\0"]


@pytest.mark.parametrize(
    "text", ["N", "S", "E", "I", "gamma", "lambda", "batch size", "a.b", "1 / 0", "a +", "2a", "min"]
)
def test_anything_else_is_one_name(text):
    assert parse(text) == name(text)


def test_nothing_is_evaluated(tmp_path):
    text = f"open('{tmp_path}/made', 'w')"
    assert parse(text) == name(text) and not list(tmp_path.iterdir())


def test_length_and_depth_are_bounded():
    assert parse("(" * MAX_DEPTH + "a" + ")" * MAX_DEPTH) == name("a")
    for text in ("(" * (MAX_DEPTH + 1) + "a" + ")" * (MAX_DEPTH + 1), "a+" * MAX_LENGTH + "a", "-" * 200 + "a"):
        assert parse(text) == name(text)


@pytest.mark.parametrize(
    ("text", "printed"),
    [("S+1", "S + 1"), ("1+b+a", "a + b + 1"), ("x*2", "2 * x"), ("b-a", "b - a"), ("(a+1)//2", "((a + 1) // 2)")],
)
def test_printing_has_spaces_and_one_order(text, printed):
    assert show(parse(text)) == printed


def test_no_string_breaks_the_parser():
    chance, expressions = random.Random(0), 0
    for _ in range(4000):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 7)))
        parsed = parse(text)
        assert isinstance(parsed, sympy.Expr) and isinstance(show(parsed), str), text
        expressions += parsed != name(text)
    assert expressions > 100


def drawn(chance, depth, point):
    """An expression's text, and its value at `point`."""
    if depth == 0 or chance.random() < 0.2:
        leaf = chance.choice([*point, 1, 2, 7])
        return str(leaf), point.get(leaf, leaf)
    (left, a), (right, b), k = drawn(chance, depth - 1, point), drawn(chance, depth - 1, point), chance.randint(2, 5)
    return chance.choice(
        [
            (f"({left}+{right})", a + b),
            (f"({left} - {right})", a - b),
            (f"({left}*{right})", a * b),
            (f"({left} // {k})", a // k),
            (f"({left} % {k})", a % k),
            (f"Min({left}, {right})", min(a, b)),
            (f"max({left},{right})", max(a, b)),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_print_then_parse_keeps_the_value(seed):
    chance = random.Random(seed)
    for _ in range(25):
        point = {each: chance.randint(0, 40) for each in ("N", "S", "lambda")}
        text, value = drawn(chance, 3, point)
        printed = show(parse(text))
        for spelling in (text, printed) if len(printed) <= MAX_LENGTH else (text,):
            assert parse(spelling).xreplace({name(k): sympy.Integer(v) for k, v in point.items()}) == value, spelling
