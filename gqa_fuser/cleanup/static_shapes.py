"""Nodes that take sizes from Shape, spelled with constants."""

from __future__ import annotations

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.callers import NeedsDynamicShapes
from gqa_fuser.emit.reordering import constant_shape
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.runtime.gqa import Gqa

# They do the same to [batch, tokens, channels] as to [batch * tokens, channels].
_ANY_RANK = {
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu"),
    *("MatMul", "com.microsoft.MatMulNBits", "LayerNormalization", "ReduceMean"),
}


class FixedSizes:
    """A node that cannot be spelled so is left as it is."""

    def __init__(self, facts: Facts, builder: Builder) -> None:
        self._facts = facts
        self._b = builder
        self._measured: set[Tensor] = set()  # the tensors that Shape or Size goes into, and no input's values
        self._unflattened: dict[Tensor, str] = {}

    def rewrite(self) -> None:
        for node in self._facts.index.main.leaves():
            if node.op not in ("Shape", "Size") and self._measured.isdisjoint(node.reads) and node.op != "CastLike":
                continue
            if node.op in ("Shape", "Size") or not any(map(self._facts.reads, node.value_reads)):
                self._measure(node)
                continue
            with attempt(f"'{node.label}' with constant sizes"):
                self._b.node("Identity", [self._respelled(node)], [node.output.name])

    def _measure(self, node: Node) -> None:
        for tensor in filter(None, node.outputs):
            info = self._facts[tensor]
            if info.is_static:
                self._b.node(
                    "Identity", [np.array(info.items, numpy_type(info.dtype)).reshape(info.dims)], [tensor.name]
                )
            else:
                self._measured.add(tensor)

    def _respelled(self, node: Node) -> Argument:
        facts = self._facts
        source = node.required(0)
        before = facts[source].shape
        after = facts[node.output].shape
        if source in self._measured or before is None or after is None or None in (*before, *after):
            raise Refuse(Code.NO_MATCH, "its shapes are not known")
        if node.op == "CastLike":
            return self._b.cast(source, facts[node.output].dtype)
        is_forward = node.op == "Slice" and all(step == 1 for *_, step in facts.slices(node) or [(0, 0, 0, 0)])
        if before == after and (is_forward or node.op in ("Expand", "Reshape")):
            return source
        if node.op != "Reshape":
            raise Refuse(Code.NO_MATCH, f"{node.op} needs its sizes")
        rows = (facts.signature.batch, facts.signature.new)
        if constant_shape(before, after) is None and after[:2] == rows:
            return self._reshaped(self._by_row(source), (*rows, *before[1:]), after)
        return self._reshaped(source, before, after)

    def _reshaped(self, source: Argument, before: Shape, after: Shape) -> str:
        sizes = constant_shape(before, after)
        if sizes is None:
            raise Refuse(Code.NO_MATCH, "more than one of its sizes is open")
        return self._b.op("Reshape", source, sizes)

    def _by_row(self, tensor: Tensor) -> str:
        """A tensor of [batch * tokens, channels], computed again as [batch, tokens, channels]."""
        if tensor not in self._unflattened:
            self._unflattened[tensor] = self._unflatten(tensor)
        return self._unflattened[tensor]

    def _unflatten(self, tensor: Tensor) -> str:
        facts = self._facts
        rows = (facts.signature.batch, facts.signature.new)
        node = tensor.producer
        dims = facts[tensor].shape or ()
        if node is None or len(dims) != 2 or dims[0] != rows[0] * rows[1]:
            raise Refuse(Code.NO_MATCH, f"'{tensor.name}' does not have a row for each token")
        first = facts[node.required(0)].shape or ()
        if node.op in ("Reshape", "Flatten") and first[:2] == rows:
            return self._reshaped(node.required(0), first, (*rows, dims[1]))
        if node.op == "Reshape":
            return self._by_row(node.required(0))
        operands = [
            self._by_row(each) if facts.is_data(each) else self._alike_for_all(node, each) for each in node.reads
        ]
        if node.op == "Gemm":
            return self._product(node, *operands)
        counts_from_the_end = all(axis < 0 for axis in (node.get("axis", -1), *self._axes(node)))
        if node.op not in _ANY_RANK or not counts_from_the_end or len(node.outputs) > 1 or None in node.inputs:
            raise Refuse(Code.NO_MATCH, f"{node.op} depends on the rank")
        return self._b.copy(node, operands)

    def _axes(self, node: Node) -> list[int]:
        if node.op != "ReduceMean":
            return []
        given = node.input(1)
        return list((self._facts[given].values if given else node.get("axes")) or [0])

    def _alike_for_all(self, node: Node, tensor: Tensor) -> str:
        shape = self._facts[tensor].shape
        is_weight = node.op in ("Gemm", "MatMul", "com.microsoft.MatMulNBits") and tensor is not node.input(0)
        if shape is None or not all(isinstance(dim, int) for dim in shape) or (len(shape) > 1 and not is_weight):
            raise Refuse(Code.NO_MATCH, f"'{tensor.name}' may differ from token to token")
        return tensor.name

    def _product(self, node: Node, x_bsc: str, weight: str, bias: str = "") -> str:
        if node.get("transA", 0) or node.get("alpha", 1.0) != 1 or node.get("beta", 1.0) != 1:
            raise Refuse(Code.NO_MATCH, "Gemm scales or transposes its input")
        b = self._b
        result = b.op("MatMul", x_bsc, b.op("Transpose", weight) if node.get("transB", 0) else weight)
        return b.op("Add", result, bias) if bias else result


_SIZED_BY_VALUES = {"NonZero", "Unique", "Compress", "NonMaxSuppression"}
# The first of the inputs that give a result its shape.
_SIZES_FROM = {
    "Range": 0,
    "ConstantOfShape": 0,
    "Slice": 1,
    "Reshape": 1,
    "Expand": 1,
    "Tile": 1,
    "TopK": 1,
    "Split": 1,
}


class StaticShapesPass(Rewrite):
    name = "graph_capture"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.static_shapes

    def rewrite(self) -> Model:
        facts = self.decoder.facts
        index = facts.index
        b = Builder(index.model.opset, index.names, "gqa_fuser/capture")
        FixedSizes(facts, b).rewrite()
        model = splice(index, {index.main: b.finish()})
        _require_replayable(Index(model))
        return model

    def check(self, rewritten: Decoder) -> None:
        """No value is computed in another way. The comparison of the whole model covers the rest."""
        before, after = (_output_shapes(each.facts) for each in (self.decoder, rewritten))
        if any(None not in old and old != new for old, new in zip(before, after, strict=True)):
            raise VerificationError("With constant sizes, an output has another shape. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        return ("The graph can be captured: it has no control flow, and computes no sizes at run time",)


def _output_shapes(facts: Facts) -> list[Shape]:
    return [facts[tensor].shape or (None,) for tensor in facts.index.main.outputs]


def _require_replayable(index: Index) -> None:
    fed = set(index.main.inputs)  # and all that their values go into
    for node in index.nodes():
        if not fed.isdisjoint(node.value_reads):
            fed.update(filter(None, node.outputs))
        sizes = node.inputs[_SIZES_FROM.get(node.op, len(node.inputs)) :]
        if node.bodies:
            raise NeedsDynamicShapes(f"the {node.op} node '{node.label}' is control flow")
        if node.op in _SIZED_BY_VALUES or not fed.isdisjoint(sizes):
            raise NeedsDynamicShapes(f"the {node.op} node '{node.label}' takes a size from the values")
    for node in index.nodes():
        user = _user_of(node.output) if node.op in ("Shape", "Size") else None
        if user:
            raise NeedsDynamicShapes(f"the {user.op} node '{user.label}' needs a size that is computed at run time")


def _user_of(size: Tensor) -> Node | None:
    """The first node that applies it to something else, other than as the operator's total, which is a host input."""
    for node in size.consumers:
        if node.op == GQA and Gqa.read(node).total_sequence_length is size:
            continue
        is_picked = node.op in ("Gather", "Slice", "Squeeze", "Unsqueeze", "Cast") and node.input(0) is size
        goes_on = (is_picked or node.op == "Concat") and not node.output.is_output
        user = _user_of(node.output) if goes_on else node
        if user:
            return user
    return None
