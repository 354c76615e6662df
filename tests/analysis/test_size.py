"""The size algebra agrees with sympy on random expressions, and proves nothing that a sample refutes."""

import itertools
import operator
import random
from typing import NamedTuple

import pytest
import sympy

from gqa_fuser.analysis.size import (
    at_least,
    clamps,
    floordiv,
    is_polynomial,
    lower_bound,
    maximum,
    minimum,
    quotient,
    substitute,
    symbol,
    symbols,
    terms,
    within,
)

LOWS = {"batch": 1, "new": 1, "past": 0}
BATCH, NEW, PAST = (symbol(name, low) for name, low in LOWS.items())
# Every symbol at its bound, just above it, and beyond any constant in a tree.
POINTS = [dict(zip(LOWS, values, strict=True)) for values in itertools.product((1, 2, 37), (1, 3, 50), (0, 1, 7, 91))]
SEEDS = range(4)
TREES = 40  # for each seed

# The references are left unevaluated, so that no simplification by sympy is trusted.
RING = [(operator.add, operator.add), (operator.sub, operator.sub), (operator.mul, operator.mul)]
ALL = [*RING, (minimum, sympy.Function("min")), (maximum, sympy.Function("max")), (floordiv, sympy.Function("div"))]
MEANINGS = {"min": min, "max": max, "div": operator.floordiv}


class Tree(NamedTuple):
    size: object
    reference: sympy.Expr

    def samples(self):
        """The reference's value at each of POINTS."""
        function = sympy.lambdify(list(map(sympy.Symbol, LOWS)), self.reference, [MEANINGS])
        return [function(**point) for point in POINTS]


def draw(rng, operations, depth=3):
    if depth == 0 or rng.random() < 0.1:
        return draw_leaf(rng)
    ours, theirs = rng.choice(operations)
    left = draw(rng, operations, depth - 1)
    right = draw(rng, operations, depth - 1)
    if ours is floordiv and 0 in right.samples():
        return left
    return Tree(ours(left.size, right.size), theirs(left.reference, right.reference))


def draw_leaf(rng):
    if rng.random() < 0.4:
        number = rng.randint(-4, 9)
        return Tree(number, sympy.Integer(number))
    name = rng.choice(list(LOWS))
    return Tree(symbol(name, LOWS[name]), sympy.Symbol(name))


def forest(seed, operations=ALL, depth=3):
    rng = random.Random(seed)
    return [draw(rng, operations, depth) for _ in range(TREES)]


def samples(size):
    return [substitute(size, point) for point in POINTS]


def to_sympy(polynomial):
    total = sympy.Integer(0)
    for monomial, coefficient in terms(polynomial).items():
        total += coefficient * sympy.prod(sympy.Symbol(atom.name) for atom in monomial)
    return total


@pytest.mark.parametrize("seed", SEEDS)
def test_an_expression_has_the_value_of_its_tree(seed):
    for tree in forest(seed):
        assert samples(tree.size) == tree.samples(), tree


@pytest.mark.parametrize("seed", SEEDS)
def test_a_polynomial_is_its_tree_expanded(seed):
    for tree in forest(seed, RING):
        expanded = sympy.expand(tree.reference)
        assert to_sympy(tree.size) == expanded
        assert is_polynomial(tree.size)
        assert symbols(tree.size) == {each.name for each in expanded.free_symbols}
        assert isinstance(tree.size, int) == expanded.is_Integer


@pytest.mark.parametrize("seed", SEEDS)
def test_equal_expressions_are_equal_however_they_were_built(seed):
    for (a, _), (b, _) in itertools.pairwise(forest(seed, depth=2)):
        assert len({(a + b) * (a - b), a * a - b * b}) == 1
        assert minimum(a, b) == minimum(b, a)
        assert maximum(a, b) == maximum(b, a)
        assert a + 1 != a


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quotient_is_found_exactly_when_there_is_one(seed):
    for a, b in itertools.pairwise(forest(seed, RING, depth=2)):
        if b.size == 0:
            continue
        assert quotient(a.size * b.size, b.size) == a.size
        ratio = sympy.cancel(a.reference / b.reference)
        found = quotient(a.size, b.size)
        if sympy.denom(sympy.together(ratio)) == 1:
            assert to_sympy(found) == sympy.expand(ratio)
        else:
            assert found is None


@pytest.mark.parametrize("seed", SEEDS)
def test_no_sample_is_below_a_lower_bound(seed):
    bounded = [tree for tree in forest(seed) if lower_bound(tree.size) is not None]
    assert len(bounded) > TREES / 4
    for tree in bounded:
        assert lower_bound(tree.size) <= min(tree.samples()), tree


@pytest.mark.parametrize("seed", SEEDS)
def test_no_sample_refutes_a_comparison(seed):
    sampled = [(tree.size, tree.samples()) for tree in forest(seed, depth=2)]
    proven = 0
    for (a, a_samples), (b, b_samples) in itertools.permutations(sampled, 2):
        if at_least(a, b):
            proven += 1
            assert all(map(operator.ge, a_samples, b_samples)), (a, b)
    assert proven > TREES


@pytest.mark.parametrize("seed", SEEDS)
def test_a_symbol_can_be_replaced_by_an_expression(seed):
    for tree in forest(seed):
        replaced = substitute(tree.size, {"past": NEW})
        assert "past" not in symbols(replaced)
        reference = tree.reference.subs(sympy.Symbol("past"), sympy.Symbol("new"))
        assert samples(replaced) == Tree(replaced, reference).samples(), tree


@pytest.mark.parametrize("seed", SEEDS)
def test_a_size_within_bounds_keeps_its_value_where_they_hold(seed):
    simplified = 0
    for tree, limit in zip(forest(seed), itertools.cycle([2, 4, 8, 10])):
        size = tree.size + minimum(PAST + NEW, 8) * minimum(NEW, 4)
        bounded = within(size, [(PAST + NEW, limit)])
        simplified += bounded != size
        for point in POINTS:
            if point["past"] + point["new"] <= limit:
                assert substitute(bounded, point) == substitute(size, point), (size, limit)
    assert simplified >= TREES / 2


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (minimum(PAST + NEW, NEW), NEW),
        (maximum(NEW, 1), NEW),
        (maximum(PAST, 1) == PAST, False),
        (floordiv(6 * NEW + 5, 3), 2 * NEW + 1),
        (floordiv(BATCH * (PAST + NEW), PAST + NEW), BATCH),
        (lower_bound(2 * BATCH * NEW + PAST - 5), -3),
        (lower_bound(NEW - PAST), None),
        (lower_bound(maximum(NEW - PAST, 2)), 2),
        (lower_bound(minimum(NEW - PAST, 2)), None),
        (lower_bound(floordiv(NEW, 2)), 0),
        (lower_bound(floordiv(PAST - 1, 2)), None),
        (lower_bound(maximum(PAST - 5, -2) * maximum(NEW - 5, -2)), None),
        (clamps(maximum(minimum(PAST + NEW, 64) - PAST, 0)), {(PAST + NEW, 64)}),
        (within(minimum(NEW, 64), [(PAST + NEW, 64)]), NEW),
        (within(minimum(PAST + NEW, 64), [(NEW, 64)]), minimum(PAST + NEW, 64)),
        (is_polynomial(floordiv(NEW, 2)), False),
        (is_polynomial(None), False),
    ],
    ids=str,
)
def test_what_shape_rules_rely_on(found, expected):
    assert found == expected


def test_an_expression_cannot_grow_without_limit():
    size = BATCH + NEW + PAST
    with pytest.raises(OverflowError):
        for _ in range(5):
            size = size * size
