"""The form of every tensor that follows from one tensor and constants alone."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.cleanup.norms import algebra
from gqa_fuser.cleanup.norms.algebra import Factor, Form, X, unknown
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CASTS
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.graph.weights import Array, numpy_type

NORMS = {"RMSNormalization", "SimplifiedLayerNormalization"}
SUMS = {"ReduceMean", "ReduceSum", "ReduceSumSquare"}
CURVES = {"Sigmoid", "Tanh", "Erf"}
COPIES = CASTS | {"Identity"}
ARITHMETIC = COPIES | {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal"}
_READ = ARITHMETIC | NORMS | SUMS | CURVES
_MOST_NODES = 32
_NORM_EPSILON = 1e-5  # the default of the attribute
ROUNDING = 3e-7  # of a few float32 factors


def fits(values: Array, dtype: int) -> bool:
    """Whether that type holds them as well as float32 would."""
    with np.errstate(all="ignore"):
        rounded = values.astype(numpy_type(dtype)).astype(np.float64)
    return bool(np.isfinite(rounded).all() and np.allclose(rounded, values, rtol=ROUNDING, atol=0))


class Reader:
    """No tensor on the way is narrower than the source, and sums are taken in float32."""

    def __init__(self, facts: Facts, source: Tensor) -> None:
        self._facts = facts
        self._dims = facts[source].dims
        self._types = {facts[source].dtype, TensorProto.FLOAT}
        self._source = source
        self._forms: dict[Tensor, Form] = {source: algebra.of_atom(X)}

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
        """It may differ from channel to channel only."""
        info = self._facts[tensor]
        shape = info.shape
        if shape is None or len(shape) > len(self._dims) or self._facts.reads(tensor):
            raise unknown("another operand")
        if set(shape[:-1]) - {1} or shape[-1:] not in ((), (1,), self._dims[-1:]):
            raise unknown("a constant that differs from token to token")
        if tensor.constant is not None:
            return algebra.constant(self._facts.index.model.weights.array(tensor.constant).reshape(-1))
        if info.is_static:
            form = algebra.constant(np.array(info.items))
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
        if node.op in CURVES:
            return algebra.curve(node.op, first)  # type: ignore[arg-type]
        if node.op in SUMS:
            return self._sum(node, first)
        if node.op in NORMS:
            return self._norm(node, first)
        return self._arithmetic(node, first)

    def _arithmetic(self, node: Node, first: Form) -> Form:
        if node.op == "Neg":
            return algebra.multiply(first, algebra.constant(-1))
        if node.op in ("Sqrt", "Reciprocal"):
            return algebra.power(first, 0.5 if node.op == "Sqrt" else -1)
        second = self._operand(node.required(1))
        if node.op == "Pow":
            exponent = self._facts.scalar(node.required(1))
            if exponent is None:
                raise unknown("an exponent that is no number")
            return algebra.power(first, exponent)
        if node.op in ("Mul", "Div"):
            return algebra.multiply(first, second if node.op == "Mul" else algebra.power(second, -1))
        return algebra.add(first, algebra.multiply(second, algebra.constant(1 if node.op == "Add" else -1)))

    def _sum(self, node: Node, summed: Form) -> Form:
        facts = self._facts
        operand = node.required(0)
        given = node.input(1)
        axes = list((facts[given].values if given else node.get("axes")) or ())
        if axes not in ([-1], [len(self._dims) - 1]) or not node.get("keepdims", 1):
            raise unknown("a sum over other axes")
        if facts[operand].shape != self._dims or not self._is_squared_wide(node):
            raise unknown("a sum that may overflow")
        mean = algebra.mean(algebra.power(summed, 2) if node.op == "ReduceSumSquare" else summed)
        return algebra.multiply(mean, algebra.constant(1 if node.op == "ReduceMean" else self._dims[-1]))

    def _is_squared_wide(self, total: Node) -> bool:
        tensor = total.output if total.op == "ReduceSumSquare" else total.required(0)
        is_cast = tensor.producer is not None and tensor.producer.op in COPIES
        return self._facts[tensor].dtype == TensorProto.FLOAT and not is_cast

    def _norm(self, node: Node, x: Form) -> Form:
        epsilon = node.get("epsilon", _NORM_EPSILON)
        is_plain = set(x) == {algebra.power_of(X)} and (x[algebra.power_of(X)] == 1).all() and epsilon > 0
        is_by_token = node.get("axis", -1) in (-1, len(self._dims) - 1)
        if not is_plain or not is_by_token or node.get("stash_type", TensorProto.FLOAT) != TensorProto.FLOAT:
            raise unknown("a norm of another kind")
        normed = algebra.multiply(x, algebra.of_atom(Factor("padded_squares", (epsilon,)), -0.5))
        return algebra.multiply(normed, self._constant(node.required(1)))
