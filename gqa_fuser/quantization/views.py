"""Matrices as views of a stored constant: transposed, reshaped, cast or cut out of it by nodes that read no input."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.weights import Array, Weights

WEIGHT_TYPES = HALVES | {TensorProto.FLOAT}

_Step = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight, or a part of one. A product's matrix has the shape [outputs, inputs]."""

    tensor: Tensor  # the constant that it is taken from
    shape: tuple[int, ...]
    dtype: int  # the float type that its readers compute in
    steps: tuple[_Step, ...] = ()

    @staticmethod
    def of(tensor: Tensor) -> Matrix:
        assert tensor.constant is not None
        return Matrix(tensor, tuple(tensor.constant.dims), tensor.constant.data_type)

    def then(self, step: _Step) -> Matrix:
        """The view after one more step. Its shape is found on an array that takes no memory."""
        shape = step(np.broadcast_to(np.False_, self.shape)).shape
        return replace(self, shape=shape, steps=(*self.steps, step))

    def transposed(self) -> Matrix:
        return self.then(np.transpose)

    def reshaped(self, *shape: int) -> Matrix:
        return self.then(lambda values: values.reshape(shape))

    def part(self, *index: Any) -> Matrix:
        return self.then(lambda values: values[index])

    def values(self, store: Weights) -> Array:
        return next(with_values([self], store))[1]


def with_values(matrices: Iterable[Matrix], store: Weights) -> Iterator[tuple[Matrix, Array]]:
    """Each matrix with its values. A constant is read once for all its views, which therefore come together."""
    views: dict[Tensor, list[Matrix]] = {}
    for matrix in matrices:
        views.setdefault(matrix.tensor, []).append(matrix)
    for tensor, own in views.items():
        assert tensor.constant is not None
        whole = store.array(tensor.constant)
        for matrix in own:
            yield matrix, _after(matrix.steps, whole)
        del whole


def _after(steps: Iterable[_Step], values: Array) -> Array:
    for step in steps:
        values = step(values)
    return values


def view_of(facts: Facts, tensor: Tensor) -> Matrix | None:
    """The tensor as a view of a float constant. None if it is no such view, or if a caller can override it."""
    path: list[tuple[Node, Tensor]] = []
    while tensor.constant is None and tensor.producer and tensor.producer.input(0):
        path.append((tensor.producer, tensor))
        if tensor.producer.op not in _VIEWS:
            return None
        tensor = tensor.producer.required(0)
    if tensor.stored is None or tensor.stored.data_type not in WEIGHT_TYPES:
        return None
    view = Matrix.of(tensor)
    for node, output in reversed(path):
        info = facts[output]
        if info.dtype not in WEIGHT_TYPES or not all(isinstance(size, int) for size in info.shape or [None]):
            return None
        after = _VIEWS[node.op](facts, node, output, view)
        if after is None or after.shape != info.shape:
            return None
        view = replace(after, dtype=info.dtype)
    return view


def _reshaped(facts: Facts, node: Node, output: Tensor, view: Matrix) -> Matrix:
    return view.reshaped(*facts[output].dims)


def _transposed(facts: Facts, node: Node, output: Tensor, view: Matrix) -> Matrix:
    order = node.get("perm")
    return view.then(lambda values: values.transpose(order))


def _gathered(facts: Facts, node: Node, output: Tensor, view: Matrix) -> Matrix | None:
    indices = facts[node.required(1)]
    axis = node.get("axis", 0) % len(view.shape)
    if not indices.is_static or not all(-view.shape[axis] <= each < view.shape[axis] for each in indices.items):
        return None
    return view.part(*[slice(None)] * axis, indices.array().astype(np.int64))


def _sliced(facts: Facts, node: Node, output: Tensor, view: Matrix) -> Matrix | None:
    ranges = facts.slices(node)
    if not ranges or not all(isinstance(number, int) for each in ranges for number in each):
        return None
    if any(step < 1 for *_, step in ranges):
        return None
    cuts = {axis % len(view.shape): slice(start, end, step) for axis, start, end, step in ranges}
    return view.part(*(cuts.get(axis, slice(None)) for axis in range(len(view.shape))))


def _split(facts: Facts, node: Node, output: Tensor, view: Matrix) -> Matrix | None:
    axis = node.get("axis", 0) % len(view.shape)
    before = itertools.takewhile(lambda each: each is not output, node.outputs)
    shapes = [facts[each].shape if each else None for each in before]
    sizes = [shape[axis] for shape in shapes if shape and isinstance(shape[axis], int)]
    if len(sizes) < len(shapes):
        return None
    return view.part(*[slice(None)] * axis, slice(sum(sizes), sum(sizes) + facts[output].dims[axis]))


_VIEWS: dict[str, Callable[[Facts, Node, Tensor, Matrix], Matrix | None]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    "Transpose": _transposed,
    "Gather": _gathered,
    "Slice": _sliced,
    "Split": _split,
}
