"""The standard nodes that stand for one fused operator, and the pieces that several operators are made of."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.tensor_info import Shape
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse

_FLAGS = ("causal", "do_rotary", "interleaved", "is_causal", "rotary_interleaved", "transA", "transB", "unidirectional")


@dataclass(frozen=True)
class Heads:
    """Queries, keys and values, each as [batch, heads, tokens, size]."""

    query: str
    key: str
    value: str
    heads: int
    kv_heads: int
    size: int


class Expansion:
    def __init__(self, facts: Facts, node: Node, used: Collection[Tensor]) -> None:
        self.facts = facts
        self.node = node
        self.dtype = facts[node.output].dtype
        self.b = Builder(facts.index.model.opset, facts.index.names, f"gqa_fuser/{node.output.name}")
        self._used = used
        for name in _FLAGS:
            if node.get(name, 0) not in (0, 1):  # one kernel tests for 1, and the next for anything but 0
                raise self.refuse(f"{name}={node.get(name)}")

    def finish(self, *results: str) -> None:
        """Make the nodes stand for the operator, with these for its outputs."""
        for output, result in zip(self.node.outputs, results, strict=False):
            if output:
                self.b.node("Identity", [result], [output.name])
        self.facts.infer(self.node.scope.expand(self.node, self.b.finish()))

    # What the node is

    def refuse(self, what: str) -> Refuse:
        return Refuse(Code.OPERATOR_FORM, f"{self.node.proto.op_type} with {what}")

    def understands(self, inputs: int, attributes: Collection[str], defaults: Mapping[str, object]) -> None:
        """Raise if the node has more inputs, or another attribute that is not at its default."""
        for position, tensor in enumerate(self.node.inputs):
            if tensor and position >= inputs:
                raise self.refuse(f"input {position}")
        for name in (attribute.name for attribute in self.node.proto.attribute):
            if name not in attributes and (name not in defaults or self.node.get(name) != defaults[name]):
                raise self.refuse(f"the attribute {name}")

    def gives_only(self, outputs: int) -> None:
        if any(tensor in self._used for tensor in self.node.outputs[outputs:]):
            raise Refuse(Code.WEIGHTS_USED, f"{self.node.proto.op_type} also outputs its scores")

    def dims(self, tensor: Tensor) -> Shape:
        info = self.facts.seen_from(self.node.scope, tensor)
        if not info.is_sized:
            raise Refuse(Code.LAYOUT, f"the shape of '{tensor.name}' cannot be derived from the inputs")
        return info.dims

    def fixed(self, tensor: Tensor, axis: int) -> int:
        shape = self.facts[tensor].shape
        dim = shape[axis] if shape else None
        if not isinstance(dim, int) or not dim:
            raise Refuse(Code.LAYOUT, f"axis {axis} of '{tensor.name}' has no fixed size")
        return dim

    # Layout

    def length(self, tensor: Argument, axis: int) -> str:
        """The size of an axis, as a scalar."""
        return self.b.op("Gather", self.b.op("Shape", tensor), axis)

    def split_heads(self, x_bsc: Argument, count: int) -> str:
        return self.b.op("Transpose", self.b.op("Reshape", x_bsc, [0, 0, count, -1]), perm=[0, 2, 1, 3])

    def merge_heads(self, x_bhsd: str) -> str:
        return self.b.op("Reshape", self.b.op("Transpose", x_bhsd, perm=[0, 2, 1, 3]), [0, 0, -1])

    def append(self, past: Argument, new: str) -> str:
        return new if past is None else self.b.op("Concat", past, new, axis=2)

    # Masks

    def hide(self, visible: Argument, value: float = -np.inf) -> str:
        return self.b.op("Where", visible, self.b.number(0, self.dtype), self.b.number(value, self.dtype))

    def distance(self, first: Argument, new: str, total: str) -> str:
        """[new, total]: how far each key is behind each query, of which the first is in the slot `first`."""
        queries = self.b.op("Range", first, self.b.op("Add", first, new), 1)
        keys = self.b.op("Range", 0, total, 1)
        return self.b.op("Sub", self.b.along("Unsqueeze", queries, [1]), keys)

    def causal(self, distance: str) -> str:
        return self.hide(self.b.op("Greater", distance, -1))

    def window(self, distance: str, keys: int) -> str:
        return self.hide(self.b.op("Less", distance, keys))

    def key_padding(self, mask: Tensor, value: float, hides_negatives: bool = False) -> str:
        rank = len(self.dims(mask))
        if rank not in (2, 3):
            raise self.refuse(f"a mask of rank {rank}")
        wide = self.b.along("Unsqueeze", mask, [1, 2] if rank == 2 else [1])
        if hides_negatives:
            wide = self.b.op("Greater", wide, self.b.number(0, self.facts[mask].dtype))
        return self.hide(self.b.cast(wide, TensorProto.BOOL), value)

    # Attention

    def attend(self, given: Heads, biases: Sequence[Argument], sinks: str = "") -> str:
        """softmax(cap(scale * q.k) + biases).v with the node's scale and softcap, as [batch, heads, new, size]."""
        b = self.b
        if given.kv_heads < 1 or given.heads % given.kv_heads:
            raise self.refuse(f"{given.heads} heads over {given.kv_heads} KV heads")
        key = self._for_each_head(given.key, given)
        value = self._for_each_head(given.value, given)
        product = b.op("MatMul", given.query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
        scores = b.cast(self._scaled(b.cast(product, TensorProto.FLOAT), given.size), self.dtype)
        for bias in biases:
            scores = b.op("Add", scores, bias)
        if not sinks:
            return b.op("MatMul", b.op("Softmax", scores, axis=3), value)
        weights = b.op("Softmax", b.op("Concat", scores, sinks, axis=3), axis=3)
        return b.op("MatMul", b.slice(weights, 0, -1), value)

    def _for_each_head(self, x_bgtd: str, given: Heads) -> str:
        if given.heads == given.kv_heads:
            return x_bgtd
        groups = np.arange(given.heads) // (given.heads // given.kv_heads)
        return self.b.op("Gather", x_bgtd, groups, axis=1)

    def _scaled(self, scores: str, size: int) -> str:
        b = self.b
        scores = b.op("Mul", scores, b.number(self.node.get("scale") or size**-0.5, TensorProto.FLOAT))
        if not self.node.get("softcap"):
            return scores
        cap = b.number(self.node.get("softcap"), TensorProto.FLOAT)
        return b.op("Mul", b.op("Tanh", b.op("Div", scores, cap)), cap)
