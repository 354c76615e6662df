"""One pass over a model that finds the type, symbolic shape and dependencies of every tensor."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from onnx import TensorProto, ValueInfoProto

from gqa_fuser.analysis.declarations import declaration
from gqa_fuser.analysis.node_inference import CANNOT_TELL, apply_rule
from gqa_fuser.analysis.shapes import Call, slice_ranges
from gqa_fuser.analysis.signature import PAST, Role, Signature
from gqa_fuser.analysis.size import Size, substitute, symbols, within
from gqa_fuser.analysis.tensor_info import FLOATS, TensorInfo, tracks_values
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Index, Node, Scope, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.runtime.attention_ops import ATTENTION, cache_slots
from gqa_fuser.runtime.fused_nodes import FusedNodes

_UNKNOWN = TensorInfo()
_PASSES = 2  # the first may correct the declared shape of a cache, or find a bound on the length


class Facts:
    """The type, shape and dependencies of every tensor in a model. Index it by a tensor to get its `TensorInfo`.

    `optimistic` settles a broadcast between a known and an unknown size in favour of the known one, and takes a
    symbolic size to be positive there and in a Reshape. Probes can then confirm what it found. It may be wrong on empty
    tensors, so code that writes a size into a model does without it.
    """

    def __init__(self, index: Index, signature: Signature, *, optimistic: bool) -> None:
        self.index = index
        self.signature = signature
        self.fusion = index.model.fusion
        self.fused = FusedNodes(index)
        self._optimistic = optimistic
        self._bits = {tensor: 1 << position for position, tensor in enumerate(index.main.inputs)}
        self._data = sum(bit for tensor, bit in self._bits.items() if self._holds_data(tensor))
        self._reads: dict[Tensor, int] = dict(self._bits)
        self._inputs = dict(signature.infos)
        self._without_past: set[Scope] = set()
        self._bounds: set[tuple[Size, int]] = set()
        self._known_bounds: frozenset[tuple[Size, int]] = frozenset()
        for _ in range(_PASSES):
            before = dict(self._inputs)
            self._infos: dict[Tensor, TensorInfo] = dict(before)
            self._memo: dict[object, list[TensorInfo]] = {}
            self._infer_scope(index.main)
            if self._inputs == before and not self._bounds:
                break
            self._known_bounds = frozenset(self._bounds)

    def _holds_data(self, tensor: Tensor) -> bool:
        signature = self.signature
        if tensor is signature.tokens or tensor in signature.caches:
            return True
        is_mask = signature.roles[tensor] is Role.SCORE_MASK and tensor in signature.scored
        is_float = signature.infos[tensor].dtype in FLOATS
        return is_float and not is_mask and tensor not in (signature.mask, signature.positions)

    @cached_property
    def quantizes_activations(self) -> bool:
        """True if the model rounds some activations with a scale that it takes from the whole tensor at run time."""
        return any(node.proto.op_type.startswith("DynamicQuantize") for node in self.index.nodes())

    def __getitem__(self, tensor: Tensor) -> TensorInfo:
        return self._infos.get(tensor, _UNKNOWN)

    def seen_from(self, scope: Scope, tensor: Tensor) -> TensorInfo:
        """What is known of a tensor inside a scope. In a branch that ignores the cache, the past's length is 0."""
        if tensor.scope is not scope and scope in self._without_past:
            return self[tensor].given({PAST: 0})
        return self[tensor]

    def past(self, scope: Scope, cache: Tensor | None = None) -> Size:
        """The length of a cache in that scope. By default it is the cache that the mask belongs to."""
        if scope in self._without_past:
            return 0
        length = self.signature.caches[cache].length if cache else None
        return self.signature.past if length is None else length

    def is_data(self, tensor: Tensor) -> bool:
        """True if the tensor depends on the tokens or the cache.

        Any other follows from sizes, the mask and the positions.
        """
        return bool(self._reads.get(tensor, 0) & self._data)

    def data_inputs(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in node.value_reads if self.is_data(tensor)]

    def reads(self, tensor: Tensor) -> set[Tensor]:
        """The model inputs on whose values the tensor depends."""
        bits = self._reads.get(tensor, 0)
        return {source for source, bit in self._bits.items() if bits & bit} if bits else set()

    def scalar(self, tensor: Tensor) -> float | None:
        """The value of a constant with one element."""
        info = self[tensor]
        return float(info.items[0]) if info.is_static and len(info.items) == 1 else None

    def slices(self, node: Node) -> list[tuple[int, Any, Any, Any]]:
        """Axis, start, end and step of each axis that a Slice cuts. Empty if they are not known."""
        inputs = [self[tensor] if tensor else None for tensor in node.inputs]
        try:
            return slice_ranges(Call(node, inputs, False, set()))
        except CANNOT_TELL:
            return []

    def filling(self, node: Node) -> float:
        """The value that a ConstantOfShape node repeats."""
        value = node.get("value")
        if value is None:
            return 0.0
        return float(self.index.model.weights.array(value).astype(float).flat[0])

    def infer(self, nodes: Iterable[Node]) -> None:
        """Add the facts of these nodes' outputs."""
        entry = self.signature.entry
        for node in nodes:
            results = self._results(node)
            bits = 0
            for tensor in node.value_reads:
                bits |= self._reads.get(tensor, 0)
            for position, output in enumerate(node.outputs):
                if output:
                    self._infos[output] = results[position] if position < len(results) else _UNKNOWN
                    self._reads[output] = bits
            if entry and entry in node.outputs:
                sizes = (self.signature.batch, self.signature.new)
                self._infos[entry] = TensorInfo(self[entry].dtype, (*sizes, (self[entry].shape or (None,))[-1]))
            if node.op == "Concat" and node.input(0):
                self._correct_cache(node.required(0), node.output)
            elif node.op in ATTENTION:
                for past, present in cache_slots(node):
                    self._correct_cache(past, present)

    def _infer_scope(self, scope: Scope) -> None:
        for tensor in scope.tensors.values():
            if tensor.constant is not None and tensor.producer is None:
                self._infos[tensor] = self._of_constant(tensor.constant)
        for value in scope.proto.input:
            tensor = scope.tensors[value.name]
            if tensor.default is not None:
                self._infos[tensor] = _of_overridable(value)
        self.infer(scope.leaves())

    def _of_constant(self, proto: TensorProto) -> TensorInfo:
        dtype = proto.data_type
        shape = tuple(proto.dims)
        if not tracks_values(dtype, shape):
            return TensorInfo(dtype, shape)
        key = (dtype, shape, proto.raw_data)
        if not proto.raw_data or key not in self._memo:
            values = self.index.model.weights.array(proto).astype(float if dtype in FLOATS else numpy_type(dtype))
            self._memo[key] = [TensorInfo(dtype, shape, tuple(values.ravel().tolist()))]
        return self._memo[key][0]

    def _results(self, node: Node) -> list[TensorInfo]:
        if node.op == "Constant":
            constant = node.output.constant if any(node.outputs) else None
            return [] if constant is None else [self._of_constant(constant)]
        if node.bodies:
            return self._of_bodies(node)
        inputs = tuple([self.seen_from(node.scope, tensor) if tensor else None for tensor in node.inputs])
        if node.op == GQA and self.fused.has(node, Trait.STATIC):
            context = apply_rule(Call(node, inputs, self._optimistic, self._bounds))[:1] or [_UNKNOWN]
            return [*context, *(self[past] for past, _ in cache_slots(node))]
        key = (node.op, node.attribute_key(), inputs, len(node.outputs))
        if key not in self._memo:
            results = apply_rule(Call(node, inputs, self._optimistic, self._bounds))
            self._memo[key] = [self._bounded(info) for info in results]
        return self._memo[key]

    def _bounded(self, info: TensorInfo) -> TensorInfo:
        if not self._known_bounds:
            return info
        return info.mapped(lambda size: within(size, self._known_bounds))

    def _of_bodies(self, node: Node) -> list[TensorInfo]:
        cached = [body for body in node.bodies.values() if self._extends_a_cache(body)]
        merged = bool(cached) and node.input(0) is self.signature.branch
        for body in node.bodies.values():
            if node.scope in self._without_past or (merged and body not in cached):
                self._without_past.add(body)
            self._infer_scope(body)
        if node.op != "If" or set(node.bodies) != {"then_branch", "else_branch"}:
            return []
        return self._of_branches(node, cached, merged)

    def _of_branches(self, node: Node, cached: list[Scope], merged: bool) -> list[TensorInfo]:
        branches = [node.bodies["then_branch"], node.bodies["else_branch"]]
        condition = self.scalar(node.required(0))
        if condition is not None:
            taken = branches[0 if condition else 1]
            return [self[tensor] for tensor in taken.outputs]
        first, second = sorted(branches, key=lambda branch: branch not in cached)
        pairs = zip(first.outputs, second.outputs, strict=False)
        return [_either(self[a], self[b], {PAST: 0} if merged else {}) for a, b in pairs]

    def _extends_a_cache(self, body: Scope) -> bool:
        if any(self.fused.has(node, Trait.NO_PAST) for node in body.nodes):
            return False
        return any(tensor in self.signature.caches for tensor in body.implicit_inputs)

    def _correct_cache(self, past: Tensor, present: Tensor | None) -> None:
        """Give a cache input the heads and head size of what is appended to it, whatever was declared."""
        while past.producer and past.producer.op in ("Cast", "Identity"):
            past = past.producer.required(0)
        if past not in self.signature.caches or present is None:
            return
        dims = list(self._inputs[past].dims)
        joined = self[present].shape
        if joined is None or len(joined) != len(dims):
            return
        if joined[self.signature.time_axis(past)] == dims[self.signature.time_axis(past)]:
            return  # it is joined with something along another axis
        for axis, size in enumerate(joined):
            if axis != self.signature.time_axis(past) and size is not None and symbols(size) <= symbols(dims[axis]):
                dims[axis] = size
        self._inputs[past] = self._inputs[past]._replace(shape=tuple(dims))


def _of_overridable(value: ValueInfoProto) -> TensorInfo:
    """What is known of an input that has a default: its declared type and fixed axes.

    A named axis may have any length, 0 included, so it is unknown.
    """
    declared = declaration(value)
    if declared.shape is None:
        return TensorInfo(declared.dtype)
    return TensorInfo(declared.dtype, tuple(dim if isinstance(dim, int) else None for dim in declared.shape))


def _either(first: TensorInfo, second: TensorInfo, in_second: dict[str, Size]) -> TensorInfo:
    """What is known of an If's output whichever branch runs.

    `in_second` has the sizes that the second branch implies.
    """
    if first == second:
        return first
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorInfo(first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    shape = tuple(a if a is not None and substitute(a, in_second) == b else None for a, b in pairs)
    return TensorInfo(first.dtype, shape)
