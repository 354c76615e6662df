"""The values of small tensors: shape arithmetic over symbolic sizes, and scalar constants.

An element is a number, an expression in the sizes, or None where it is unknown.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from gqa_fuser.analysis.shapes import Call, python_slice, slice_ranges
from gqa_fuser.analysis.size import Expr, Size, at_least, floordiv, maximum, minimum, product
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS, TensorInfo
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.weights import Array, numpy_type

# Types that hold the size of any real axis exactly. float32 does so up to 2**24.
_HOLD_SIZES = INTEGERS | {TensorProto.FLOAT}
# Operators that give the same result on whole floats as on integers.
_RING = frozenset({"Add", "Sub", "Mul"})


def values_of(call: Call, result: TensorInfo, position: int) -> tuple[Any, ...]:
    """The flattened values of one output, whose type and shape are `result`. Raises if they are not known."""
    op = call.node.op
    if op in RESHAPES:
        found = call[0].array()
    elif op in _ELEMENTWISE:
        found = _elementwise(call)
    elif op == "Split":
        found = _split(call)[position]
    else:
        found = _WHOLE[op](call, result)
    elements = np.asarray(found, object).reshape(result.dims)
    return tuple(_convert(value, result.dtype) for value in elements.flat)


def _convert(value: Any, dtype: int) -> Any:
    """The value as a tensor of this type holds it. Raises OverflowError for an integer that does not fit."""
    if value is None:
        return None
    if isinstance(value, Expr):
        return _convert_size(value, dtype)
    if dtype == TensorProto.BOOL:
        return bool(value)
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            return float(np.array(float(value)).astype(numpy_type(dtype)))
    return np.array(int(value), numpy_type(dtype)).item()


def _convert_size(size: Expr, dtype: int) -> Expr | bool | None:
    if dtype in _HOLD_SIZES:
        return size
    if dtype == TensorProto.BOOL and at_least(size, 1):
        return True
    return None


def _elementwise(call: Call) -> Any:
    arrays = [info.array() for info in call.operands]
    divides_floats = call.node.op == "Div" and call[0].dtype in FLOATS
    function = _divide_floats if divides_floats else functools.partial(_apply, call.node.op)
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _apply(op: str, *operands: Any) -> Any:
    """Compute one element of an elementwise operator's result."""
    if op == "Where":  # the branch that is not taken may be unknown
        return _where(*operands)
    if any(map(_is_unknown, operands)):
        return None
    has_sizes = any(isinstance(operand, Expr) for operand in operands)
    has_floats = any(isinstance(operand, float) for operand in operands)
    if has_sizes and has_floats:
        return _apply_to_float_sizes(op, operands)
    return _ELEMENTWISE[op](*operands)


def _is_unknown(value: Any) -> bool:
    """True for None, and for NaN too, since the rules below take numbers to be ordered."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _apply_to_float_sizes(op: str, operands: tuple[Any, ...]) -> Any:
    """Combine sizes with floats.

    Expressions are integer polynomials, so the result is None unless the floats are whole.
    """
    if op not in _RING:
        return None
    sizes: list[Size] = []
    for operand in operands:
        if isinstance(operand, Expr):
            sizes.append(operand)
        elif float(operand).is_integer():
            sizes.append(int(operand))
        else:
            return None
    return _ELEMENTWISE[op](*sizes)


def _where(condition: bool | None, if_true: Any, if_false: Any) -> Any:
    if condition is None:
        return None
    return if_true if condition else if_false


def _less(a: Any, b: Any) -> bool | None:
    """Whether a < b, or None if the answer depends on the sizes."""
    if isinstance(a, float):
        return bool(a < b)
    if at_least(b, a + 1):
        return True
    if at_least(a, b):
        return False
    return None


def _less_or_equal(a: Any, b: Any) -> bool | None:
    greater = _less(b, a)
    return None if greater is None else not greater


def _equal(a: Any, b: Any) -> bool | None:
    if a == b:
        return True
    if _less(a, b) or _less(b, a):
        return False
    return None


def _divide_floats(a: Any, b: Any) -> float | None:
    """Divide two numbers. A ratio of sizes gives None, because it need not be whole."""
    if isinstance(a, float) and isinstance(b, float):
        return a / b
    return None


def _divide_integers(a: Any, b: Any) -> Any:
    """Divide and round towards zero, which is floor division only if neither operand is negative."""
    if isinstance(a, int) and isinstance(b, int):
        magnitude = abs(a) // abs(b)
        return magnitude if (a < 0) == (b < 0) else -magnitude
    if at_least(a, 0) and at_least(b, 0):
        return floordiv(a, b)
    return None


def _modulo(a: Any, b: Any) -> Any:
    """The remainder, or None if an operand may be negative, where the two settings of `fmod` differ."""
    if at_least(a, 0) and at_least(b, 1):
        return a - floordiv(a, b) * b
    return None


def _absolute(a: Any) -> Any:
    if isinstance(a, Expr) and at_least(a, 0):
        return a
    return abs(a)


def _smallest(*values: Any) -> Any:
    if isinstance(values[0], float):
        return min(values)
    return functools.reduce(minimum, values)


def _largest(*values: Any) -> Any:
    if isinstance(values[0], float):
        return max(values)
    return functools.reduce(maximum, values)


# Those that have no meaning for an expression raise TypeError on one.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide_integers,
    "Mod": _modulo,
    "Neg": operator.neg,
    "Abs": _absolute,
    "Min": _smallest,
    "Max": _largest,
    "Pow": math.pow,
    "Sqrt": math.sqrt,
    "Reciprocal": lambda a: 1 / a,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": _less_or_equal,
    "GreaterOrEqual": lambda a, b: _less_or_equal(b, a),
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
    "Where": _where,
}


def _split(call: Call) -> list[Array]:
    axis = call.node.get("axis", 0)
    sizes = call.parameter(1, "split")
    if not sizes:
        return np.split(call[0].array(), len(call.node.outputs), axis)
    ends = np.cumsum(sizes)
    return np.split(call[0].array(), ends[:-1], axis)


def _slice(call: Call, _: TensorInfo) -> Array:
    dims = call[0].dims
    index = [slice(None)] * len(dims)
    for axis, *bounds in slice_ranges(call):
        # An unknown bound must raise. `slice` would take None for an open end.
        start, end, step = map(operator.index, bounds)
        index[axis] = python_slice(dims[axis], start, end, step)
    return call[0].array()[tuple(index)]


def _concat(call: Call, _: TensorInfo) -> Array:
    """Concatenate the values. A part with unknown values leaves the others known."""
    parts = []
    for info in call.operands:
        if info.values is None:
            parts.append(np.full(info.dims, None))
        else:
            parts.append(info.array())
    return np.concatenate(parts, call.node.get("axis"))


def _constant_of_shape(call: Call, result: TensorInfo) -> Array:
    value = call.node.get("value")
    filling = 0.0 if value is None else numpy_helper.to_array(value).item()
    return np.full(result.dims, filling, object)


def _gather(call: Call, _: TensorInfo) -> Any:
    indices = call[1].array().astype(np.int64)
    return np.take(call[0].array(), indices, call.node.get("axis", 0))


def _range(call: Call, result: TensorInfo) -> list[Any]:
    start = call[0].items[0]
    step = call[2].items[0]
    return [start + index * step for index in range(result.dims[0])]


def _reduction(function: Callable[[Any], Any]) -> Callable[[Call, TensorInfo], Any]:
    """Make the rule of a reduction. It handles only a result of one element, into which the whole input goes."""

    def reduce(call: Call, result: TensorInfo) -> Any:
        if product(result.dims) != 1:
            raise LookupError("only some axes are reduced")
        return function(call[0].items)

    return reduce


_WHOLE: dict[str, Callable[[Call, TensorInfo], Any]] = {
    "Slice": _slice,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "Range": _range,
    "Transpose": lambda call, _: call[0].array().transpose(call.node.get("perm")),
    "Expand": lambda call, result: np.broadcast_to(call[0].array(), result.dims),
    "Tile": lambda call, _: np.tile(call[0].array(), call[1].items),
    "NonZero": lambda call, _: np.array(np.nonzero(call[0].array())),
    "ReduceProd": _reduction(product),
    "ReduceSum": _reduction(sum),
    "ReduceMax": _reduction(lambda values: _largest(*values)),
    "ReduceMin": _reduction(lambda values: _smallest(*values)),
}
