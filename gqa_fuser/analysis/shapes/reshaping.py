"""Shape rules for operators that rearrange, join, repeat or pad a tensor, read its shape, or make one from sizes."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.shapes.rules import Call, element_count, from_front, replace_axis, rule, without_axes
from gqa_fuser.analysis.size import Expr, Size, at_least, floordiv, maximum
from gqa_fuser.analysis.tensor_info import Shape, TensorInfo
from gqa_fuser.graph.assertion import is_check

_COPY = 0  # in the target of a Reshape: the input's size on this axis
_REST = -1  # in the target of a Reshape: whatever keeps the number of elements


@rule("Reshape")
def _reshape(call: Call) -> TensorInfo:
    if is_check(call.node):  # with a known shape, a guard would be folded away for the very inputs that it is to stop
        return TensorInfo(call[0].dtype, (None, None))
    source = call[0].shape
    target = list(call.vector(1))
    if not call.optimistic:
        for axis in _ambiguous_axes(call, target):
            target[axis] = None
    if not call.node.get("allowzero", 0):
        for axis, dim in enumerate(target):
            if dim == _COPY:
                target[axis] = source[axis] if source else None
    if _REST in target:
        axis = target.index(_REST)
        target[axis] = _rest(source, others=target[:axis] + target[axis + 1 :])
    return TensorInfo(call[0].dtype, tuple(target))


def _ambiguous_axes(call: Call, target: list[Any]) -> list[int]:
    """The axes whose target is an expression that may come to _COPY or _REST, and then not be the size."""
    source = call[0].shape
    doubtful = [axis for axis, dim in enumerate(target) if isinstance(dim, Expr) and not at_least(dim, 1)]
    if not doubtful:
        return []
    total = element_count(source)
    if len(doubtful) == 1 and total is not None and element_count(target) == total:
        return []  # the other sizes leave it no choice
    return [axis for axis in doubtful if not _means_itself(call, axis, target[axis])]


def _means_itself(call: Call, axis: int, dim: Expr) -> bool:
    source = call[0].shape
    if source is not None and source[axis : axis + 1] == (dim,):
        return True  # a size is not negative, and a copy would be the same
    can_copy = source is None or axis < len(source)
    zero_copies = can_copy and not call.node.get("allowzero", 0)
    return at_least(dim, 0) and not zero_copies


def _rest(source: Shape | None, others: list[Any]) -> Size | None:
    total = element_count(source)
    taken = element_count(others)
    if total is None or taken is None or taken == 0:
        return None
    return floordiv(total, taken)


@rule("Flatten")
def _flatten(call: Call) -> TensorInfo:
    dims = call[0].dims
    axis = call.node.get("axis", 1)
    return TensorInfo(call[0].dtype, (element_count(dims[:axis]), element_count(dims[axis:])))


@rule("Squeeze")
def _squeeze(call: Call) -> TensorInfo:
    dims = call[0].dims
    axes = call.parameter(1, "axes")
    if not axes:
        if not all(isinstance(dim, int) for dim in dims):
            raise LookupError("the rank depends on the sizes")
        axes = [axis for axis, dim in enumerate(dims) if dim == 1]
    return TensorInfo(call[0].dtype, without_axes(dims, axes))


@rule("Unsqueeze")
def _unsqueeze(call: Call) -> TensorInfo:
    """The axes are those of the result, so they are inserted from the front."""
    dims = list(call[0].dims)
    axes = call.parameter(1, "axes")
    rank = len(dims) + len(axes)
    for axis in sorted(from_front(axes, rank)):
        dims.insert(axis, 1)
    return TensorInfo(call[0].dtype, tuple(dims))


@rule("Transpose")
def _transpose(call: Call) -> TensorInfo:
    dims = call[0].dims
    order = call.node.get("perm", reversed(range(len(dims))))
    return TensorInfo(call[0].dtype, tuple(dims[axis] for axis in order))


@rule("Concat")
def _concat(call: Call) -> TensorInfo:
    """The sizes add up along the axis. On the others they agree, so any one that is known will do."""
    operands = call.operands
    axis = call.node.get("axis")
    shapes = [info.shape for info in operands if info.shape is not None]
    sizes_by_axis = list(zip(*_without_placeholders(shapes), strict=True))
    length = None
    if len(shapes) == len(operands) and None not in sizes_by_axis[axis]:
        length = sum(sizes_by_axis[axis])
    dims = tuple(map(_last_known, sizes_by_axis))
    dtype = max(info.dtype for info in operands)
    return TensorInfo(dtype, replace_axis(dims, axis, length))


def _without_placeholders(shapes: list[Shape]) -> list[Shape]:
    """Exporters write an empty cache as a tensor of shape [0], whatever the rank of what it is joined to."""
    real = [shape for shape in shapes if shape != (0,)]
    return real if real else shapes


def _last_known(sizes: Shape) -> Any:
    for size in reversed(sizes):
        if size is not None:
            return size
    return None


@rule("Split")
def _split(call: Call) -> list[TensorInfo]:
    dims = call[0].dims
    axis = call.node.get("axis", 0)
    sizes = call.parameter(1, "split")
    if not sizes:
        sizes = _even_parts(dims[axis], len(call.node.outputs))
    return [TensorInfo(call[0].dtype, replace_axis(dims, axis, size)) for size in sizes]


def _even_parts(whole: Size | None, count: int) -> list[Size | None]:
    """Each part has ceil(whole / count) elements, and the last has what is left."""
    if whole is None:
        return [None] * count
    part = floordiv(whole + count - 1, count)
    last = whole - part * (count - 1)
    return [*[part] * (count - 1), last]


@rule("Expand")
def _expand(call: Call) -> TensorInfo:
    return TensorInfo(call[0].dtype, call.broadcast(call[0].shape, call.vector(1)))


@rule("Tile")
def _tile(call: Call) -> TensorInfo:
    sizes_and_repeats = zip(call[0].dims, call.vector(1), strict=True)
    return TensorInfo(call[0].dtype, tuple(map(element_count, sizes_and_repeats)))


@rule("Pad")
def _pad(call: Call) -> TensorInfo:
    """`pads` lists the amount before each axis, and then the amount after each."""
    dims = list(call[0].dims)
    pads = call.parameter(1, "pads")
    axes = call.parameter(3, "axes", range(len(dims)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        parts = (dims[axis], before, after)
        dims[axis] = None if None in parts else sum(parts)
    return TensorInfo(call[0].dtype, tuple(dims))


@rule("Shape")
def _shape(call: Call) -> TensorInfo:
    if call[0].shape is None:
        return TensorInfo(TensorProto.INT64, (None,))
    dims = call[0].dims[call.node.get("start", 0) : call.node.get("end")]
    return TensorInfo(TensorProto.INT64, (len(dims),), dims)


@rule("Size")
def _size(call: Call) -> TensorInfo:
    return TensorInfo(TensorProto.INT64, (), (element_count(call[0].dims),))


@rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> TensorInfo:
    value = call.node.get("value")
    dtype = TensorProto.FLOAT if value is None else value.data_type
    return TensorInfo(dtype, call.vector(0))


@rule("Range")
def _range(call: Call) -> TensorInfo:
    """The length is max(ceil((limit - start) / step), 0)."""
    start = _whole_number(call[0])
    limit = _whole_number(call[1])
    step = _whole_number(call[2])
    if start is None or limit is None or not isinstance(step, int):
        return TensorInfo(call[0].dtype, (None,))
    span = limit - start if step > 0 else start - limit
    stride = abs(step)
    length = floordiv(maximum(span, 0) + stride - 1, stride)
    return TensorInfo(call[0].dtype, (length,))


def _whole_number(scalar: TensorInfo) -> Size | None:
    if not scalar.values:
        return None
    value: Size | float | None = scalar.values[0]
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value
