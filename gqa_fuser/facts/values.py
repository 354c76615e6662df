"""The values of small tensors: shape arithmetic over symbolic sizes, and scalar constants."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from gqa_fuser.facts.shapes import Call, slice_ranges
from gqa_fuser.facts.size import Expr, at_least, floordiv, maximum, minimum, product
from gqa_fuser.facts.tensor_info import FLOATS, TensorInfo
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.weights import Array, numpy_type


def values_of(call: Call, result: TensorInfo, position: int) -> tuple[Any, ...]:
    """The flattened values of one output, whose type and shape are `result`. Raises if they are not known."""
    op = call.node.op
    if op in RESHAPES:
        found = call[0].array()
    elif op in _SCALAR:
        arrays = [info.array() for info in call.inputs if info]
        found = np.frompyfunc(functools.partial(_apply, op), len(arrays), 1)(*arrays)
    elif op == "Split":
        sizes = call.parameter(1, "split")
        found = np.split(call[0].array(), np.cumsum(sizes)[:-1] if sizes else len(call.node.outputs),
                         call.node.get("axis", 0))[position]  # fmt: skip
    else:
        found = _WHOLE[op](call, result)
    return tuple(_convert(value, result.dtype) for value in np.asarray(found, object).reshape(result.dims).flat)


def _convert(value: Any, dtype: int) -> Any:
    if value is None:
        return None
    if isinstance(value, Expr):
        if dtype == TensorProto.BOOL:
            return True if at_least(value, 1) else None
        return value if dtype in (TensorProto.INT64, TensorProto.INT32, TensorProto.FLOAT) else None
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            return float(np.array(float(value)).astype(numpy_type(dtype)))
    return bool(value) if dtype == TensorProto.BOOL else np.array(int(value), numpy_type(dtype)).item()


def _apply(op: str, *operands: Any) -> Any:
    if op == "Where":
        return None if operands[0] is None else operands[1 if operands[0] else 2]
    if any(operand is None for operand in operands):
        return None
    symbolic, exact = any(isinstance(v, Expr) for v in operands), not any(isinstance(v, float) for v in operands)
    if symbolic and not exact:
        if op not in ("Add", "Sub", "Mul") or not all(isinstance(v, Expr) or v.is_integer() for v in operands):
            return None
        operands = tuple(v if isinstance(v, Expr) else int(v) for v in operands)
    return _SCALAR[op](*operands)


def _less(a: Any, b: Any) -> bool | None:
    if isinstance(a, float):
        return bool(a < b)
    return True if at_least(b, a + 1) else False if at_least(a, b) else None


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _equal(a: Any, b: Any) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return a / b
    if isinstance(a, int) and isinstance(b, int):  # towards zero
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return floordiv(a, b) if at_least(a, 0) and at_least(b, 0) else None


def _extreme(numbers: Callable[..., Any], sizes: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(numbers if isinstance(values[0], float) else sizes, values)


_SCALAR: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": lambda a, b: a - floordiv(a, b) * b if at_least(a, 0) and at_least(b, 1) else None,
    "Neg": operator.neg,
    "Abs": lambda a: a if isinstance(a, Expr) and at_least(a, 0) else abs(a),
    "Min": _extreme(min, minimum),
    "Max": _extreme(max, maximum),
    "Pow": math.pow,
    "Sqrt": math.sqrt,
    "Reciprocal": lambda a: 1 / a,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _negated(_less(b, a)),
    "GreaterOrEqual": lambda a, b: _negated(_less(a, b)),
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
    "Where": lambda condition, a, b: a if condition else b,
}


def _slice(call: Call, _: TensorInfo) -> Array:
    index = [slice(None)] * len(call[0].dims)
    for axis, *bounds in slice_ranges(call):
        index[axis] = slice(*map(operator.index, bounds))
    return call[0].array()[tuple(index)]


def _concat(call: Call, _: TensorInfo) -> Array:
    parts = [info.array() if info.values is not None else np.full(info.dims, None) for info in call.inputs if info]
    return np.concatenate(parts, call.node.get("axis"))


def _filled(call: Call, result: TensorInfo) -> Array:
    value = call.node.get("value")
    return np.full(result.dims, 0.0 if value is None else numpy_helper.to_array(value).item(), object)


def _reduce(function: Callable[[Any], Any]) -> Callable[[Call, TensorInfo], Any]:
    return lambda call, result: function(call[0].items) if product(result.dims) == 1 else None


_WHOLE: dict[str, Callable[[Call, TensorInfo], Any]] = {
    "Slice": _slice,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Gather": lambda call, _: np.take(call[0].array(), call[1].array().astype(np.int64), call.node.get("axis", 0)),
    "Transpose": lambda call, _: call[0].array().transpose(call.node.get("perm")),
    "Expand": lambda call, result: np.broadcast_to(call[0].array(), result.dims),
    "Tile": lambda call, _: np.tile(call[0].array(), call[1].items),
    "Range": lambda call, result: [call[0].items[0] + i * call[2].items[0] for i in range(result.dims[0])],
    "NonZero": lambda call, _: np.array(np.nonzero(call[0].array())),
    "ReduceProd": _reduce(product),
    "ReduceSum": _reduce(sum),
    "ReduceMax": _reduce(lambda values: _SCALAR["Max"](*values)),
    "ReduceMin": _reduce(lambda values: _SCALAR["Min"](*values)),
}
