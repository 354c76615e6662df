"""The standard nodes that stand for one fused operator, and the pieces that several operators are made of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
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


@dataclass(frozen=True)
class RotaryOperands:
    """The operands of RoPE on heads of `size` channels. Without positions, the tables have a row for each token."""

    cos: Tensor
    sin: Tensor
    positions_bs: Argument
    dims: int  # the channels that turn
    size: int
    interleaved: bool


@dataclass(frozen=True)
class Visible:
    """A boolean tensor that broadcasts to the scores. Where it is false, the query does not see the key."""

    name: str


Bias = Argument | Visible  # any other is added to the scores


class Decomposition:
    """Builds the standard nodes of one operator, for analysis only. A subclass makes those that go into a model."""

    is_inlined: ClassVar[bool] = False  # the nodes go into a model
    is_for_lifting: ClassVar[bool] = True  # and not for `unfuse`

    def __init__(self, facts: Facts, node: Node, used: Collection[Tensor], builder: Builder | None = None) -> None:
        self.facts = facts
        self.node = node
        self.dtype = facts[node.output].dtype
        self.b = builder or Builder(facts.index.model.opset, facts.index.names, f"gqa_fuser/{node.output.name}")
        self.outputs = node.outputs  # the tensors that the new nodes compute
        self.anchor = ""  # the output of the Softmax, or of the operator that holds it
        self._last_weights: tuple[str, int] | None = None  # with their type
        self._used = used
        for name in _FLAGS:
            if node.get(name, 0) not in (0, 1):  # one kernel tests for 1, and the next for anything but 0
                raise self.refuse(f"{name}={node.get(name)}")

    def finish(self, *results: str) -> None:
        """Make the new nodes the operator's decomposition. `results` are its outputs, in order."""
        for output, result in zip(self.node.outputs, results, strict=False):
            if output:
                self.b.node("Identity", [result], [output.name])
        self.facts.infer(self.node.scope.expand(self.node, self.b.finish()))

    # What a subclass has to know of GroupQueryAttention

    def stand_for(self, layer: ExistingGqa) -> None:
        """A hook that is called before a GroupQueryAttention node is decomposed."""

    def slots_of(self, mask: Tensor) -> Argument:
        """The mask that has a 1 for each slot of the cache which holds a token."""
        return mask

    def borrowed(self, present: Tensor | None) -> str:
        """Another layer's keys or values, with the new tokens at their end."""
        return self.b.argument(present)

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
        return self.heads_first(self.b.op("Reshape", x_bsc, [0, 0, count, -1]))

    def heads_first(self, x_bshd: str) -> str:
        return self.b.op("Transpose", x_bshd, perm=[0, 2, 1, 3])

    def merge_heads(self, x_bhsd: str) -> str:
        return self.b.op("Reshape", self.b.op("Transpose", x_bhsd, perm=[0, 2, 1, 3]), [0, 0, -1])

    def append(self, past: Argument, new: str) -> str:
        return new if past is None else self.b.op("Concat", past, new, axis=2)

    # Norm and rotary

    def rms_norm(self, x: str, weight: Tensor, epsilon: float) -> str:
        return self.b.rms_norm(x, weight, epsilon, self.dtype)

    def turn(self, x: Tensor, angles: RotaryOperands) -> str:
        """Applies RoPE to [batch, tokens, channels] or to [batch, heads, tokens, size]."""
        if len(self.dims(x)) != 3:
            return self._rotate(x.name, angles, heads_axis=1)
        x_bshd = self.b.op("Reshape", x, [0, 0, -1, angles.size])
        return self.b.op("Reshape", self._rotate(x_bshd, angles, heads_axis=2), [0, 0, -1])

    def turn_to_heads_first(self, x_bshd: str, angles: RotaryOperands) -> str:
        return self.heads_first(self._rotate(x_bshd, angles, heads_axis=2))

    def _rotate(self, x: str, angles: RotaryOperands, heads_axis: int) -> str:
        b = self.b

        def rows(table: Tensor) -> str:
            chosen = b.op("Gather", table, angles.positions_bs) if angles.positions_bs else table
            return b.along("Unsqueeze", chosen, [heads_axis])

        return b.rotate(x, rows(angles.cos), rows(angles.sin), angles.dims, angles.size, angles.interleaved)

    # Masks

    def hide(self, visible: Argument, value: float = -np.inf) -> str:
        return self.b.op("Where", visible, self.b.number(0, self.dtype), self.b.number(value, self.dtype))

    def distance(self, first: Argument, new: str, total: str) -> str:
        """How far each key is behind each query, as [new, total]. The first query is in the slot `first`."""
        queries = self.b.op("Range", first, self.b.op("Add", first, new), 1)
        keys = self.b.op("Range", 0, total, 1)
        return self.b.op("Sub", self.b.along("Unsqueeze", queries, [1]), keys)

    def causal(self, distance: str) -> Visible:
        return Visible(self.b.op("Greater", distance, -1))

    def window(self, distance: str, keys: int) -> Visible:
        return Visible(self.b.op("Less", distance, keys))

    def key_padding(self, mask: Tensor, hides_negatives: bool = False) -> Visible:
        rank = len(self.dims(mask))
        if rank not in (2, 3):
            raise self.refuse(f"a mask of rank {rank}")
        wide = self.b.along("Unsqueeze", self.slots_of(mask), [1, 2] if rank == 2 else [1])
        if hides_negatives:
            wide = self.b.op("Greater", wide, self.b.number(0, self.facts[mask].dtype))
        return Visible(self.b.cast(wide, TensorProto.BOOL))

    # Attention

    def attend(self, given: Heads, biases: Sequence[Bias], sinks: str = "") -> str:
        """softmax(cap(scale * q.k) + biases).v with the node's scale and softcap, as [batch, heads, new, size]."""
        if given.kv_heads < 1 or given.heads % given.kv_heads:
            raise self.refuse(f"{given.heads} heads over {given.kv_heads} KV heads")
        return self._context(given, biases, sinks)

    def _context(self, given: Heads, biases: Sequence[Bias], sinks: str) -> str:
        added = [self.hide(bias.name) if isinstance(bias, Visible) else bias for bias in biases]
        return self._mixed(given, self._weights(given, self._adding(added), sinks, self.dtype), self.dtype)

    def _adding(self, biases: Sequence[Argument]) -> Callable[[str], str]:
        def masked(scores: str) -> str:
            for bias in biases:
                scores = self.b.op("Add", scores, bias)
            return scores

        return masked

    def _weights(self, given: Heads, masked: Callable[[str], str], sinks: str, score_type: int) -> str:
        """The Softmax of the scores, in `score_type`. The function `masked` takes and gives scores of that type."""
        b = self.b
        query = b.convert(given.query, self.dtype, score_type)
        key = self._for_each_head(b.convert(given.key, self.dtype, score_type), given)
        product = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
        scaled = self._scaled(b.convert(product, score_type, TensorProto.FLOAT), given.size)
        scores = masked(b.convert(scaled, TensorProto.FLOAT, score_type))
        if sinks:
            scores = b.op("Concat", scores, b.convert(sinks, self.dtype, score_type), axis=3)
        self.anchor = b.op("Softmax", scores, axis=3, label=self._anchor_label)
        self._last_weights = b.slice(self.anchor, 0, -1) if sinks else self.anchor, score_type
        return self._last_weights[0]

    def weights(self) -> str:
        """The attention weights that `attend` has computed, in the node's type."""
        if self._last_weights is None:
            raise Refuse(Code.WEIGHTS_USED, f"{self.node.proto.op_type} also outputs its weights")
        return self.b.convert(*self._last_weights, self.dtype)

    @property
    def _anchor_label(self) -> str:
        """Reports name a layer by its anchor, so a restored one takes the name of the operator."""
        return str(self.node.proto.name) if self.is_inlined and self.is_for_lifting else ""

    def _mixed(self, given: Heads, weights: str, score_type: int) -> str:
        values = self._for_each_head(given.value, given)
        return self.b.op("MatMul", self.b.convert(weights, score_type, self.dtype), values)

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
