"""The proof that two channels of a tensor are equal, or opposite, for every input, as those of a RoPE pair must be.

It is value numbering for each element: see `labels.py`. A branch that treats two channels alike leaves their labels
equal, wherever it switches. A node without a rule here gives each of its elements a label of its own.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from gqa_fuser.analysis.node_inference import CANNOT_TELL
from gqa_fuser.analysis.shapes import python_slice
from gqa_fuser.analysis.size import Expr
from gqa_fuser.analysis.tensor_info import FLOATS, Shape
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.audit import labels as lab
from gqa_fuser.probe.audit.thresholds import CASTS, ON_FLAGS
from gqa_fuser.probe.cut import Cut
from gqa_fuser.probe.evaluate import Evaluator

_FUNCTIONS = frozenset({"Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Floor", "Ceil", "Round", "Mod", "Cos", "Sin"})
_ELEMENTWISE = ON_FLAGS | CASTS | _FUNCTIONS

# Rules that preserve the sign symmetry of labels. Each takes a salt for the operator, and then its operands.
_SYMMETRIC: dict[str, Callable[..., Array]] = {
    "Neg": lambda _, x: -x,
    "Mul": lambda _, x, y: x * y,
    "Div": lambda recipe, x, y: x * lab.odd(y * recipe),
    "Sin": lambda recipe, x: lab.odd(x * recipe),
    "Cos": lambda recipe, x: lab.even(x * recipe),
    "Cast": lambda recipe, x: lab.odd(x * recipe),
    "CastLike": lambda recipe, x: lab.odd(x * recipe),
    "Where": lambda recipe, test, x, y: lab.mixed(test) * x + lab.mixed(test + recipe) * y,
}


def channel_labels(evaluator: Evaluator, cut: Cut) -> dict[Tensor, Array]:
    """The labels of each of the cut's outputs. An output of unknown rank gets an empty array."""
    labeller = _Labeller(evaluator, cut)
    found = {}
    with np.errstate(all="ignore"):
        labeller.read(cut.nodes)
        for tensor in cut.outputs:
            try:
                found[tensor] = labeller.of(tensor)
            except CANNOT_TELL:
                found[tensor] = np.empty(0, np.uint64)
    return found


class _Labeller:
    def __init__(self, evaluator: Evaluator, cut: Cut) -> None:
        self._evaluator = evaluator
        self._cut = cut
        self._labels: dict[Tensor, Array] = {}
        self._rules: dict[str, Callable[[Node], list[Array]]] = {
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), self._reshape),
            **dict.fromkeys(("MatMul", "Einsum"), self._product),
            "Concat": self._concat,
            "Expand": lambda node: [self._broadcast(node.required(0), node.output)],
            "Gather": self._gather,
            "GatherND": self._gather_nd,
            "If": self._branches,
            "Slice": self._slice,
            "Split": self._split,
            "Tile": self._tile,
            "Transpose": self._transpose,
        }

    def read(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            try:
                results = self._rules[node.op](node)
                for output, labels in zip(node.outputs, results, strict=True):
                    if output and np.shape(labels) == lab.label_shape(self._dims(output)):
                        self._labels[output] = np.asarray(labels)
            except CANNOT_TELL:
                continue

    def of(self, tensor: Tensor) -> Array:
        if tensor not in self._labels:
            self._labels[tensor] = self._of_leaf(tensor)
        return self._labels[tensor]

    def _of_leaf(self, tensor: Tensor) -> Array:
        info = self._cut.info(tensor)
        dims = lab.label_shape(info.dims)
        if tensor.constant is not None:
            return lab.of_numbers(self._evaluator.constant(tensor))
        if not info.is_known:
            return lab.distinct(tensor, dims)
        each = [
            lab.salt(repr(item)) if isinstance(item, Expr) else lab.of_numbers(np.array(item)) for item in info.items
        ]
        return np.array(each, np.uint64).reshape(dims)

    def _dims(self, tensor: Tensor) -> Shape:
        return self._cut.info(tensor).dims

    def _broadcast(self, tensor: Tensor, output: Tensor) -> Array:
        return lab.broadcast(self.of(tensor), self._dims(tensor), self._dims(output))

    def _elementwise(self, node: Node) -> list[Array]:
        operands = [self._broadcast(tensor, node.output) for tensor in node.value_reads]
        dtype = self._cut.facts[node.output].dtype
        if node.op in CASTS and dtype == self._cut.facts[node.required(0)].dtype:
            return operands
        recipe = lab.salt((node.op, node.attribute_key(), dtype, tuple(map(bool, node.inputs))))
        if node.op in _SYMMETRIC and dtype in FLOATS:
            return [_SYMMETRIC[node.op](recipe, *operands)]
        return [functools.reduce(lambda so_far, labels: lab.mixed(so_far + labels), operands, recipe)]

    def _reshape(self, node: Node) -> list[Array]:
        labels = self.of(node.required(0))
        before = self._dims(node.required(0))
        after = self._dims(node.output)
        is_sure = node.op not in ("Reshape", "Flatten") or None not in before
        if is_sure and _runs(before) == _runs(after):
            return [labels.reshape(lab.label_shape(after))]
        # Only the last axes, which both shapes cut into blocks of one size, keep their labels.
        first, last = _common_tail(before, after)
        block = lab.collapsed(labels, range(first)).reshape(after[last:])
        return [np.multiply.outer(lab.distinct(node, lab.label_shape(after[:last])), block)]

    def _transpose(self, node: Node) -> list[Array]:
        return [self.of(node.required(0)).transpose(node.get("perm")) * lab.salt(node.attribute_key())]

    def _product(self, node: Node) -> list[Array]:
        if not all(self._cut.info(tensor).is_sized for tensor in node.reads):
            raise LookupError("an axis of unknown length may hold channels")
        operands = [self.of(tensor) for tensor in node.reads]
        if node.op == "MatMul":
            return [np.matmul(*operands) * lab.salt(node.op)]
        return [np.einsum(node.get("equation").decode(), *operands) * lab.salt(node.attribute_key())]

    def _concat(self, node: Node) -> list[Array]:
        axis = node.get("axis")
        self._require_kept(node, axis)
        return [np.concatenate([self.of(tensor) for tensor in node.reads], axis)]

    def _split(self, node: Node) -> list[Array]:
        axis = node.get("axis", 0)
        self._require_kept(node, axis)
        ends = np.cumsum([self._dims(output)[axis] for output in filter(None, node.outputs)])
        return np.split(self.of(node.required(0)), ends[:-1], axis)

    def _tile(self, node: Node) -> list[Array]:
        labels = self.of(node.required(0))
        pairs = zip(self._dims(node.required(0)), self._dims(node.output), strict=True)
        for axis, (before, after) in enumerate(pairs):
            if lab.is_kept(after):
                labels = np.concatenate([labels] * (after // before), axis)
            else:
                labels = lab.collapsed(labels, [axis])
        return [labels]

    def _require_kept(self, node: Node, axis: int) -> None:
        if not all(lab.is_kept(self._dims(tensor)[axis]) for tensor in (node.required(0), node.output)):
            raise LookupError("the axis is collapsed")

    def _slice(self, node: Node) -> list[Array]:
        labels = self.of(node.required(0))
        slices = self._cut.facts.slices(node)
        if not slices:
            raise LookupError("the axes are not known")
        for axis, *bounds in slices:
            length = self._dims(node.required(0))[axis]
            if lab.is_kept(length) and all(isinstance(bound, int) for bound in bounds):
                labels = labels.take(range(length)[python_slice(length, *bounds)], axis)
            else:
                labels = lab.collapsed(labels, [axis]) * lab.salt(tuple(node.inputs[1:]))
                labels = lab.spread(labels, axis, lab.label_shape(self._dims(node.output))[axis])
        return [labels]

    def _gather(self, node: Node) -> list[Array]:
        table = self.of(node.required(0))
        indices = node.required(1)
        axis = node.get("axis", 0) % table.ndim
        numbers = self._numbers(indices)
        if numbers is not None and lab.is_kept(self._dims(node.required(0))[axis]):
            return [table.take(numbers, axis)]
        rows = lab.mixed(self.of(indices))
        columns = lab.collapsed(table, [axis]).take(np.zeros(rows.shape, np.int64), axis)
        return [columns * rows.reshape(*rows.shape, *[1] * (table.ndim - axis - 1))]

    def _gather_nd(self, node: Node) -> list[Array]:
        numbers = self._numbers(node.required(1))
        if numbers is None or node.get("batch_dims"):
            raise LookupError("the indices are not known")
        if not all(map(lab.is_kept, self._dims(node.required(0))[: numbers.shape[-1]])):
            raise LookupError("an axis is collapsed")
        return [self.of(node.required(0))[tuple(np.moveaxis(numbers, -1, 0))]]

    def _numbers(self, indices: Tensor) -> Array | None:
        info = self._cut.info(indices)
        if info.is_static:
            return info.array().astype(np.int64)
        return None if indices.constant is None else self._evaluator.constant(indices)

    def _branches(self, node: Node) -> list[Array]:
        for body in node.bodies.values():
            self.read(body.leaves())
        results = []
        for position, output in enumerate(node.outputs):
            assert output
            each = [self._broadcast(body.outputs[position], output) * lab.salt(body) for body in node.bodies.values()]
            results.append(functools.reduce(np.add, each))
        return results


def _runs(shape: Shape) -> list[object]:
    """The collapsed axes, and the number of elements in the kept axes between them."""
    runs: list[object] = []
    for is_kept, group in itertools.groupby((dim for dim in shape if dim != 1), lab.is_kept):
        dims = list(group)
        runs += [math.prod(dims)] if is_kept else dims
    return runs


def _common_tail(before: Shape, after: Shape) -> tuple[int, int]:
    """For each shape, the first axis of the longest tail that has only kept axes and equally many elements in both."""
    first = _tails(before)
    second = _tails(after)
    size = max(first.keys() & second.keys())
    return first[size], second[size]


def _tails(shape: Shape) -> dict[int, int]:
    axes = [axis for axis in range(len(shape) + 1) if all(map(lab.is_kept, shape[axis:]))]
    return {math.prod(shape[axis:]): axis for axis in axes}
