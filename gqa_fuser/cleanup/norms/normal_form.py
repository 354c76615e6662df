"""Symbolic evaluation of what a few nodes compute from one tensor x, as a sum of products of powers.

Only identities that hold for every real x are used, so equal normal forms are equal functions, however the graph spells
them.
"""

from __future__ import annotations

import functools
import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CASTS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array, numpy_type

_HIGHEST_POWER = 4
_MOST_TERMS = 16

NORMS = {"RMSNormalization", "SimplifiedLayerNormalization"}
SUMS = {"ReduceMean", "ReduceSum", "ReduceSumSquare"}
SIGMOIDS = {"Sigmoid", "Tanh", "Erf"}
COPIES = CASTS | {"Identity"}
ARITHMETIC = COPIES | {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal"}
_READ = ARITHMETIC | NORMS | SUMS | SIGMOIDS
_MOST_NODES = 32
_NORM_EPSILON = 1e-5  # the default of the attribute
ROUNDING = 3e-7  # the relative rounding error of a product of a few float32 factors


@dataclass(frozen=True)
class Factor:
    """One atom of a normal form: x, the mean of x * x over the last axis, that plus a positive epsilon, or a sigmoidal.

    `parameters` holds that epsilon, or the coefficients of 1, x, x * x and so on in the argument of the Sigmoid, Tanh
    or Erf.
    """

    kind: Literal["x", "squares", "squares_plus_epsilon", "Sigmoid", "Tanh", "Erf"]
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


@functools.lru_cache(maxsize=256)
def _product(first: Powers, second: Powers) -> Powers:
    exponents: Counter[Factor] = Counter()
    for atom, exponent in (*first, *second):
        exponents[atom] += exponent  # type: ignore[assignment]
    return frozenset((atom, exponent) for atom, exponent in exponents.items() if exponent)


def power(base: Form, exponent: float) -> Form:
    """Raise a form to a power. A root or a reciprocal is taken only of what is proven positive."""
    if exponent in range(1, _HIGHEST_POWER + 1):
        return functools.reduce(multiply, [base] * int(exponent))
    if set(base) == {_ONE, power_of(_SQUARES)} and all(each > 0 for each in map(_number, base.values())):
        scale = _number(base[power_of(_SQUARES)])
        base = multiply(constant(scale), of_atom(Factor("squares_plus_epsilon", (_number(base[_ONE]) / scale,))))
    if len(base) != 1:
        raise unknown("a power of a sum")
    ((powers, coefficient),) = base.items()
    if not (coefficient > 0).all() or any(atom.kind != "squares_plus_epsilon" for atom, _ in powers):
        raise unknown("a power of what may be 0 or negative")
    return {frozenset((atom, own * exponent) for atom, own in powers): coefficient**exponent}


def mean(form: Form) -> Form:
    """The mean of a form over the last axis. Only a multiple of x * x is supported."""
    if set(form) != {power_of(X, 2)}:
        raise unknown("a sum of something other than squares")
    return multiply(constant(_number(form[power_of(X, 2)])), of_atom(_SQUARES))


def sigmoidal(kind: Literal["Sigmoid", "Tanh", "Erf"], argument: Form) -> Form:
    degrees = [_ONE, *(power_of(X, degree) for degree in range(1, _HIGHEST_POWER + 1))]
    if not set(argument) <= set(degrees):
        raise unknown("a Sigmoid, Tanh or Erf of something other than a polynomial")
    return of_atom(Factor(kind, tuple(_number(argument.get(powers, np.zeros(()))) for powers in degrees)))


def _number(coefficient: Array) -> float:
    if coefficient.size != 1:
        raise unknown("a factor for each channel inside")
    return float(coefficient.item())


def fits(values: Array, dtype: int) -> bool:
    """True if this type holds the values as precisely as float32 would."""
    with np.errstate(all="ignore"):
        rounded = values.astype(numpy_type(dtype)).astype(np.float64)
        return bool(np.isfinite(rounded).all() and (np.abs(rounded - values) <= ROUNDING * np.abs(values)).all())


class FormReader:
    """Computes the normal form of each tensor that follows from one source tensor and constants alone.

    No tensor on the way may be narrower than the source, and sums must be taken in float32.
    """

    def __init__(self, facts: Facts, source: Tensor) -> None:
        self._facts = facts
        self._dims = facts[source].dims
        self._types = {facts[source].dtype, TensorProto.FLOAT}
        self._source = source
        self._forms: dict[Tensor, Form] = {source: of_atom(X)}

    def forms(self) -> Iterator[tuple[Tensor, Form]]:
        pending = sorted({node.order: node for node in self._source.consumers}.items())
        seen = {node for _, node in pending}
        while pending and len(self._forms) < _MOST_NODES:
            _, node = heapq.heappop(pending)
            if node.op not in _READ or node.scope is not self._source.scope or any(node.outputs[1:]):
                continue
            try:
                with np.errstate(all="ignore"):
                    self._forms[node.output] = self._form_of(node)
            except Refuse:
                continue
            yield node.output, self._forms[node.output]
            for reader in set(node.output.consumers) - seen:
                seen.add(reader)
                heapq.heappush(pending, (reader.order, reader))

    def _operand(self, tensor: Tensor) -> Form:
        return self._forms[tensor] if tensor in self._forms else self._constant(tensor)

    def _constant(self, tensor: Tensor) -> Form:
        """The form of a constant operand. It may differ from channel to channel, but not from token to token."""
        info = self._facts[tensor]
        shape = info.shape
        if shape is None or len(shape) > len(self._dims) or self._facts.reads(tensor):
            raise unknown("another operand")
        if set(shape[:-1]) - {1} or shape[-1:] not in ((), (1,), self._dims[-1:]):
            raise unknown("a constant that differs from token to token")
        if tensor.constant is not None:
            return constant(self._facts.index.model.weights.array(tensor.constant).reshape(-1))
        if info.is_static:
            form = constant(np.array(info.items))
        elif tensor.producer and tensor.producer.op in ARITHMETIC:
            form = self._form_of(tensor.producer)
        else:
            raise unknown("an operand that is no constant")
        if not all(fits(values, info.dtype) for values in form.values()):
            raise unknown("a constant that is rounded on the way")
        return form

    def _form_of(self, node: Node) -> Form:
        dtype = self._facts[node.output].dtype
        if dtype not in self._types:
            raise unknown("another type")
        first = self._operand(node.required(0))
        if node.op in COPIES:
            return first
        if node.op in SIGMOIDS:
            return sigmoidal(node.op, first)  # type: ignore[arg-type]
        if node.op in SUMS:
            return self._sum(node, first)
        if node.op in NORMS:
            return self._norm(node, first)
        return self._arithmetic(node, first)

    def _arithmetic(self, node: Node, first: Form) -> Form:
        if node.op == "Neg":
            return multiply(first, constant(-1))
        if node.op in ("Sqrt", "Reciprocal"):
            return power(first, 0.5 if node.op == "Sqrt" else -1)
        second = self._operand(node.required(1))
        if node.op == "Pow":
            exponent = self._facts.scalar(node.required(1))
            if exponent is None:
                raise unknown("an exponent that is no number")
            return power(first, exponent)
        if node.op in ("Mul", "Div"):
            return multiply(first, second if node.op == "Mul" else power(second, -1))
        return add(first, multiply(second, constant(1 if node.op == "Add" else -1)))

    def _sum(self, node: Node, summed: Form) -> Form:
        facts = self._facts
        operand = node.required(0)
        given = node.input(1)
        axes = list((facts[given].values if given else node.get("axes")) or ())
        if axes not in ([-1], [len(self._dims) - 1]) or not node.get("keepdims", 1):
            raise unknown("a sum over other axes")
        if facts[operand].shape != self._dims or not self._is_squared_wide(node):
            raise unknown("a sum that may overflow")
        average = mean(power(summed, 2) if node.op == "ReduceSumSquare" else summed)
        return multiply(average, constant(1 if node.op == "ReduceMean" else self._dims[-1]))

    def _is_squared_wide(self, total: Node) -> bool:
        tensor = total.output if total.op == "ReduceSumSquare" else total.required(0)
        is_cast = tensor.producer is not None and tensor.producer.op in COPIES
        return self._facts[tensor].dtype == TensorProto.FLOAT and not is_cast

    def _norm(self, node: Node, x: Form) -> Form:
        epsilon = node.get("epsilon", _NORM_EPSILON)
        is_plain = set(x) == {power_of(X)} and (x[power_of(X)] == 1).all() and epsilon > 0
        is_by_token = node.get("axis", -1) in (-1, len(self._dims) - 1)
        if not is_plain or not is_by_token or node.get("stash_type", TensorProto.FLOAT) != TensorProto.FLOAT:
            raise unknown("a norm of another kind")
        normed = multiply(x, of_atom(Factor("squares_plus_epsilon", (epsilon,)), -0.5))
        return multiply(normed, self._constant(node.required(1)))
