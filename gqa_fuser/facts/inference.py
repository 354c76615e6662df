"""One pass over a model that finds the type, symbolic shape and dependencies of every tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx
from onnx import TensorProto, helper

from gqa_fuser.facts.shapes import RULES, Call, slice_ranges
from gqa_fuser.facts.signature import PAST, Signature, find_roles
from gqa_fuser.facts.size import Expr, Size, substitute, symbols, within
from gqa_fuser.facts.tensor_info import FLOATS, TensorInfo, tracks_values
from gqa_fuser.facts.values import values_of
from gqa_fuser.graph.index import Index, Node, Scope, Tensor
from gqa_fuser.graph.limits import MAX_RANK
from gqa_fuser.graph.ops import ATTENTION
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ort.marks import NO_PAST, is_marked

_UNKNOWN = TensorInfo()
_CANNOT_TELL = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError)
SIZE_OP = "gqa_fuser.Sizes"  # in an expansion, a tensor whose values were given to `Facts.assume`


class Facts:
    """`optimistic` settles a broadcast between a known and an unknown size in favour of the known one."""

    def __init__(self, index: Index, *, optimistic: bool) -> None:
        self.index = index
        self.signature: Signature = find_roles(index)
        self._optimistic = optimistic
        self._memo: dict[object, list[TensorInfo]] = {}
        self._bits = {tensor: 1 << position for position, tensor in enumerate(index.main.inputs)}
        self._assumed: dict[str, TensorInfo] = {}
        self._without_past: set[Scope] = set()
        self._facts: dict[Tensor, TensorInfo] = {}
        self._reads: dict[Tensor, int] = dict(self._bits)
        self._bounds: set[tuple[Size, int]] = set()
        self._known_bounds: frozenset[tuple[Size, int]] = frozenset()
        for _ in range(2):  # the first pass may correct the declared shape of a cache, or find a bound on the length
            before = dict(self.signature.facts)
            self._facts, self._memo = dict(before), {}
            self._infer_scope(index.main)
            if self.signature.facts == before and not self._bounds:
                break
            self._known_bounds = frozenset(self._bounds)
        signature = self.signature
        data = [
            t
            for t, info in signature.facts.items()
            if t is signature.tokens or (info.dtype in FLOATS and t is not signature.mask)
        ]
        self._data = sum(self._bits[tensor] for tensor in data)

    def __getitem__(self, tensor: Tensor) -> TensorInfo:
        return self._facts.get(tensor, _UNKNOWN)

    def seen_from(self, scope: Scope, tensor: Tensor) -> TensorInfo:
        """As indexing, but knowing that a branch that ignores the cache is run without one."""
        outer = tensor.scope is not scope and scope in self._without_past
        return self[tensor].given({PAST: 0}) if outer else self[tensor]

    def past(self, scope: Scope) -> Size:
        return 0 if scope in self._without_past else self.signature.past

    def is_data(self, tensor: Tensor) -> bool:
        """Whether it depends on the tokens or the cache. Other tensors follow from sizes, mask and positions."""
        return bool(self._reads.get(tensor, 0) & self._data)

    def data_inputs(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in node.value_reads if self.is_data(tensor)]

    def reads(self, tensor: Tensor) -> set[Tensor]:
        """The model inputs on whose values it depends."""
        bits = self._reads.get(tensor, 0)
        return {source for source, bit in self._bits.items() if bits & bit}

    def scalar(self, tensor: Tensor) -> float | None:
        """The value of a constant with one element."""
        info = self[tensor]
        return float(info.items[0]) if info.is_static and len(info.items) == 1 else None

    def slices(self, node: Node) -> list[tuple[int, Any, Any, Any]]:
        """Axis, start, end and step of each axis that a Slice cuts. Empty if they are not known."""
        try:
            return slice_ranges(Call(node, [self[tensor] if tensor else None for tensor in node.inputs], False, set()))
        except _CANNOT_TELL:
            return []

    def filling(self, node: Node) -> float:
        """The value that a ConstantOfShape node repeats."""
        value = node.get("value")
        return 0.0 if value is None else float(self.index.model.weights.array(value).astype(float).flat[0])

    def assume(self, name: str, info: TensorInfo) -> None:
        self._assumed[name] = info

    def infer(self, nodes: Iterable[Node]) -> None:
        facts, reads = self._facts, self._reads
        for node in nodes:
            results = self._results(node)
            bits = 0
            for tensor in node.reads[:1] if node.op == "Guard" else node.value_reads:
                bits |= reads.get(tensor, 0)
            for position, output in enumerate(node.outputs):
                if output:
                    facts[output] = results[position] if position < len(results) else _UNKNOWN
                    reads[output] = bits
            if node.op == "Concat" or node.op in ATTENTION:
                self._correct_pasts(node)

    def _infer_scope(self, scope: Scope) -> None:
        for tensor in scope.tensors.values():
            if tensor.constant is not None and tensor.producer is None:
                self._facts[tensor] = self._of_constant(tensor.constant)
        self.infer(scope.leaves())

    def _of_constant(self, proto: TensorProto) -> TensorInfo:
        dtype, shape = proto.data_type, tuple(proto.dims)
        if not tracks_values(dtype, shape):
            return TensorInfo(dtype, shape)
        key = (dtype, shape, proto.raw_data)
        if not key[2] or key not in self._memo:
            values = self.index.model.weights.array(proto).astype(float if dtype in FLOATS else numpy_type(dtype))
            self._memo[key] = [TensorInfo(dtype, shape, tuple(values.ravel().tolist()))]
        return self._memo[key][0]

    def _results(self, node: Node) -> list[TensorInfo]:
        if node.op == "Constant":
            constant = node.output.constant if any(node.outputs) else None
            return [] if constant is None else [self._of_constant(constant)]
        if node.op == SIZE_OP:
            return [self._assumed[node.output.name]]
        if node.bodies:
            return self._of_bodies(node)
        inputs = tuple([self.seen_from(node.scope, tensor) if tensor else None for tensor in node.inputs])
        key = (node.op, node.attribute_key(), inputs, len(node.outputs))
        if key not in self._memo:
            self._memo[key] = self._apply(Call(node, inputs, self._optimistic, self._bounds))
        return self._memo[key]

    def _apply(self, call: Call) -> list[TensorInfo]:
        try:
            found = RULES[call.node.op](call) if call.node.op in RULES else self._ask_onnx(call)
        except _CANNOT_TELL:
            return []
        results = [_sane(info) for info in ([found] if isinstance(found, TensorInfo) else found)]
        for position, info in enumerate(results):
            if info.values is None and tracks_values(info.dtype, info.shape):
                try:
                    results[position] = info._replace(values=values_of(call, info, position))
                except _CANNOT_TELL:
                    continue
        return (
            [info.mapped(lambda size: within(size, self._known_bounds)) for info in results]
            if self._known_bounds
            else results
        )

    def _ask_onnx(self, call: Call) -> list[TensorInfo]:
        """For an operator without a rule. onnx can only pass symbolic sizes through."""
        node, sizes = call.node.proto, dict[str, Size]()
        types, data = {}, {}
        for name, info in zip(node.input, call.inputs, strict=True):
            if info:
                sizes |= {repr(dim): dim for dim in info.shape or () if isinstance(dim, Expr)}
                dims = info.shape and [repr(dim) if isinstance(dim, Expr) else dim for dim in info.shape]
                types[name] = helper.make_tensor_type_proto(info.dtype, dims)
                if info.is_static:
                    data[name] = helper.make_tensor(name, info.dtype, info.dims, info.items)
        try:
            schema = onnx.defs.get_schema(node.op_type, self.index.model.opset, node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
            return []

        def read(result: Any) -> TensorInfo:
            dims = tuple(d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param) for d in result.shape.dim)
            return TensorInfo(result.elem_type, dims if result.HasField("shape") else None)

        return [read(found[name].tensor_type) if name in found else _UNKNOWN for name in node.output]

    def _of_bodies(self, node: Node) -> list[TensorInfo]:
        pasts = self.signature.pasts
        cached = [body for body in node.bodies.values() if any(tensor in pasts for tensor in body.captures)]
        cached = [body for body in cached if not any(is_marked(each.proto, NO_PAST) for each in body.nodes)]
        merged = bool(cached) and node.input(0) is self.signature.branch
        for body in node.bodies.values():
            if node.scope in self._without_past or (merged and body not in cached):
                self._without_past.add(body)
            self._infer_scope(body)
        if node.op != "If" or set(node.bodies) != {"then_branch", "else_branch"}:
            return []
        branches = [node.bodies["then_branch"], node.bodies["else_branch"]]
        if (taken := self.scalar(node.required(0))) is not None:
            return [self[tensor] for tensor in branches[not taken].outputs]
        branches.sort(key=lambda body: body not in cached)
        pairs = zip(*([self[tensor] for tensor in body.outputs] for body in branches), strict=False)
        return [_either(first, second, {PAST: 0} if merged else {}) for first, second in pairs]

    def _correct_pasts(self, node: Node) -> None:
        """A cache has the heads and head size of what is appended to it, whatever was declared."""
        slots, _ = ATTENTION.get(node.op, ((0,), 0))
        for position, slot in enumerate(slots):
            past, outputs = node.input(slot), node.outputs[position + 1 :] if node.op in ATTENTION else node.outputs
            while past and past.producer and past.producer.op in ("Cast", "Identity"):
                past = past.producer.input(0)
            if past is None or past not in self.signature.pasts or not outputs or not outputs[0]:
                continue
            own, joined = self.signature.facts[past], self[outputs[0]].shape
            if joined and len(joined) == len(own.dims):
                dims = [
                    new
                    if axis != self.signature.pasts[past] and new is not None and symbols(new) <= symbols(old)
                    else old
                    for axis, (old, new) in enumerate(zip(own.dims, joined, strict=True))
                ]
                self.signature.facts[past] = own._replace(shape=tuple(dims))


def _sane(info: TensorInfo) -> TensorInfo:
    """Without anything that a malformed node has put in place of a type or a size."""
    dtype = info.dtype if isinstance(info.dtype, int) and info.dtype in helper.get_all_tensor_dtypes() else 0
    if info.shape is None or len(info.shape) > MAX_RANK:
        return TensorInfo(dtype)
    valid = [isinstance(dim, Expr) or (isinstance(dim, int) and 0 <= dim < 2**63) for dim in info.shape]
    return TensorInfo(dtype, tuple(dim if ok else None for dim, ok in zip(info.shape, valid, strict=True)), info.values)


def _either(first: TensorInfo, second: TensorInfo, in_second: dict[str, Size]) -> TensorInfo:
    """What holds whichever branch runs."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorInfo(first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    shape = tuple(a if a is not None and substitute(a, in_second) == b else None for a, b in pairs)
    return first if first == second else TensorInfo(first.dtype, shape)
