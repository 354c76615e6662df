"""The state that the recognisers of a layer share, and the graph walks that they all make."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.analysis.tensor_info import FLOATS, Shape
from gqa_fuser.decompositions.decompose import Decomposed
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import MOVES, RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.audited import GUARDED, Audit, Probe, fingerprint_of
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import MASK_SIZES, Sizes, Step

T = TypeVar("T")

# (batch, new, past). No two are equal, so that one axis cannot pass for another.
_LAYOUT_SIZES = ((2, 3, 5), (3, 7, 4))

_BROADCASTS = RESHAPES | {"Expand"}


class Context:
    """The facts, probes and memoised results for all layers that have one scope and one cache length."""

    def __init__(self, evaluator: Evaluator, decomposed: Decomposed, scope: Scope, past: Size) -> None:
        self.evaluator = evaluator.for_past(past)
        self.facts = evaluator.facts
        self.signature = self.facts.signature
        self.decomposed = decomposed
        self.scope = scope
        self.past = past
        self._memo: dict[Hashable, Any] = {}

    @functools.cached_property
    def steps(self) -> list[Step]:
        """The small decoding steps at which probes identify tensor layouts."""
        return [self.step(*sizes) for sizes in _LAYOUT_SIZES]

    def guarded_probe(self, outputs: Sequence[Tensor], free: Collection[Tensor] = ()) -> Probe[None]:
        """A probe with no audit, which may read any input. Use it only for nodes that stay in the fused model."""
        return Probe(self.evaluator.for_guarded(), GUARDED, self.scope, outputs, free)

    def step(self, batch: int, new: int, past: int) -> Step:
        return self.evaluator.step(batch, new, past)

    def padded_steps(self, sizes: Sizes = MASK_SIZES) -> Iterator[Step]:
        return self.evaluator.padded_steps(sizes)

    def probe(self, audit: Audit[T], outputs: Sequence[Tensor], free: Collection[Tensor] = ()) -> Probe[T]:
        return Probe(self.evaluator, audit, self.scope, outputs, free)

    def fingerprint(self, outputs: Sequence[Tensor], free: Collection[Tensor] = ()) -> int:
        return fingerprint_of(self.evaluator, self.scope, outputs, free)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of `compute`, or its refusal, from the first call with this key."""
        if key not in self._memo:
            try:
                self._memo[key] = compute()
            except Refuse as refuse:
                self._memo[key] = refuse
        if isinstance(self._memo[key], Refuse):
            raise self._memo[key]
        result: T = self._memo[key]
        return result

    def dims(self, tensor: Tensor) -> Shape:
        info = self.facts.seen_from(self.scope, tensor)
        if not info.is_sized:
            raise Refuse(Code.LAYOUT, f"the shape of '{tensor.name}' cannot be derived from the inputs")
        return info.dims

    def numbered(self, tensor: Tensor, step: Step, first: int = 0) -> Array:
        """An array of the tensor's shape in which each element is its own flat index."""
        shape = step.shape(self.dims(tensor))
        return np.arange(first, first + int(np.prod(shape))).reshape(shape)

    def users(self, tensor: Tensor) -> list[Node]:
        """The nodes that read the tensor's values and reach an output. Reading only its shape does not count."""
        return [node for node in dict.fromkeys(tensor.consumers) if self._uses(node, tensor)]

    def _uses(self, node: Node, tensor: Tensor) -> bool:
        if node.bodies and tensor not in node.inputs:
            return False
        return tensor in node.value_reads and not self.decomposed.used.isdisjoint(node.outputs)

    def cut_points(self, start: Tensor, passable: Callable[[Node], bool]) -> list[Tensor]:
        """`start`, then each earlier tensor from which alone it is computed through passable nodes."""
        frontier = {start}
        points = [start]
        while True:
            node = max((t.producer for t in frontier if t.producer), key=lambda node: node.order, default=None)
            if node is None or not passable(node):
                return points
            frontier = (frontier - set(node.outputs)) | set(self.facts.data_inputs(node))
            if len(frontier) == 1:
                points += frontier

    def moves(self, node: Node) -> bool:
        """Whether the node only copies data, to places that do not depend on any input's values."""
        facts = self.facts
        if node.op not in MOVES or facts[node.output].dtype not in FLOATS:
            return False
        if node.op == "Concat":
            return all(facts.is_data(t) or 0 in (facts[t].shape or ()) for t in node.reads)
        parameters = node.value_reads[1:]
        if node.op == "Gather":
            return all(t.constant is not None or facts[t].is_static for t in parameters)
        return all(facts[t].is_known for t in parameters)

    def factor(self, node: Node) -> float | None:
        """The constant by which the node multiplies its data, if that is all that it does."""
        if node.op not in ("Mul", "Div") or len(node.reads) != 2:
            return None
        first, second = (self.facts.scalar(tensor) for tensor in node.reads)
        if node.op == "Div":
            return 1 / second if second else None
        return first if second is None else second

    def keeps_precision(self, node: Node, dtype: int) -> bool:
        """True if the node's output is of this type, float32 or float64, so that it rounds no further."""
        return self.facts[node.output].dtype in (dtype, TensorProto.FLOAT, TensorProto.DOUBLE)


def fill_value(facts: Facts, tensor: Tensor) -> float | None:
    """The value of a constant that holds one number everywhere, however it is broadcast. Otherwise None."""
    while True:
        value = facts.scalar(tensor)
        node = tensor.producer
        if value is not None or node is None:
            return value
        if node.op == "ConstantOfShape":
            return facts.filling(node)
        if node.op not in _BROADCASTS:
            return None
        tensor = node.required(0)
