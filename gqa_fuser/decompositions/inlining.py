"""Decompositions that are written into a model. Their masks are finite, and what layers share is built once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np
from onnx import NodeProto, TensorProto

from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.decompositions import activations, attention, norms, operators
from gqa_fuser.decompositions.decomposition import Bias, Decomposition, Heads, RotaryOperands, Visible
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.report import Restriction

DECOMPOSITIONS: dict[str, Callable[[Decomposition], None]] = {
    "LayerNormalization": norms.decompose_layer_norm,
    "SimplifiedLayerNormalization": norms.decompose_rms_norm,
    MS + "Attention": attention.decompose_projecting_attention,
    MS + "BiasGelu": activations.decompose_gelu,
    MS + "FastGelu": activations.decompose_fast_gelu,
    MS + "FusedMatMul": operators.decompose_fused_matmul,
    MS + "Gelu": activations.decompose_gelu,
    MS + "MultiHeadAttention": attention.decompose_multi_head_attention,
    MS + "QuickGelu": activations.decompose_quick_gelu,
    MS + "RotaryEmbedding": operators.decompose_contrib_rotary,
    MS + "SkipLayerNormalization": norms.decompose_skip_layer_norm,
    MS + "SkipSimplifiedLayerNormalization": norms.decompose_skip_rms_norm,
}
MASK_WIDTH = Restriction("mask_width", "attention_mask must have one column for each past and each new token")
OPERATORS_SINCE = 23  # the opset of Attention, RotaryEmbedding and RMSNormalization
_FLOAT = TensorProto.FLOAT
_HIDDEN_YET_FINITE = -3e4  # hides a key, and a score can be added to it in float16


class InlinedDecomposition(Decomposition):
    """A decomposition that replaces its node. It shares the scope's builder, and takes sizes from the inputs."""

    is_inlined: ClassVar[bool] = True
    is_for_lifting: ClassVar[bool] = False

    def __init__(self, inputs: StepInputs, node: Node, used: Collection[Tensor]) -> None:
        super().__init__(inputs.facts, node, used, inputs.b)
        self._inputs = inputs
        self._distance_st: str | None = None
        # After an operator that nothing is known of, a weight still shows the type.
        self.dtype = self.dtype or next(filter(None, map(self._float_type, node.reads)), 0)
        if not self.dtype:
            raise self.refuse("inputs whose type cannot be derived")

    def _float_type(self, tensor: Tensor) -> int:
        dtype = self.facts[tensor].dtype
        return dtype if dtype in (_FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16) else 0

    def finish(self, *results: str) -> None:
        for output, result in zip(self.outputs, results, strict=False):
            if output:
                is_cast = output not in self.node.outputs and self.facts[output].dtype != self.dtype
                result = self.b.cast(result, self.facts[output].dtype) if is_cast else result
                self.b.node("Identity", [result], [output.name])

    def length(self, tensor: Argument, axis: int) -> str:
        shape = self.facts.seen_from(self.node.scope, tensor).shape if isinstance(tensor, Tensor) else None
        size = shape[axis] if shape else None
        if isinstance(size, int):
            return self.b.argument(size)
        if (
            size is None
            or self._is_a_window(tensor)
            or self.facts.signature.token_source is None
            or not self._inputs.can_build([size])
        ):
            return super().length(tensor, axis)
        return self._inputs.scalar(size)

    def _is_a_window(self, tensor: Argument) -> bool:
        """True for a window-sized cache. Its own length is read, so that a caller who still feeds one is noticed."""
        return any(state.input is tensor for state in self.facts.signature.of_kind(StateKind.WINDOWED))

    def distance(self, first: Argument, new: str, total: str) -> str:
        self._distance_st = super().distance(first, new, total)
        return self._distance_st

    def _context(self, given: Heads, biases: Sequence[Bias], sinks: str) -> str:
        """Attention with float32 scores, as inside the kernels. A product of queries and keys can overflow float16."""
        mask = self._mask(biases)
        return self._mixed(given, self._weights(given, self._adding([mask] if mask else []), sinks, _FLOAT), _FLOAT)

    def attend_through(self, given: Heads, masked: Callable[[str], str], sinks: str) -> str:
        """Attention with a mask that `masked` applies to float32 scores. A row of minus infinity gives zeros."""
        b = self.b
        weights = self._weights(given, masked, sinks, _FLOAT)
        return self._mixed(given, b.op("Where", b.op("IsNaN", weights), b.number(0, _FLOAT), weights), _FLOAT)

    def attention_operator(self, given: Heads, bias: str) -> str:
        """The standard Attention operator, in the layer's own type."""
        attributes = {"scale": self.node.get("scale") or given.size**-0.5}
        attributes |= {"softcap": self.node.get("softcap")} if self.node.get("softcap") else {}
        operands = (given.query, given.key, given.value, bias)
        self.anchor = self.b.op("Attention", *operands, label=self._anchor_label, **attributes)
        return self.anchor

    def _mask(self, biases: Sequence[Bias]) -> str | None:
        """All the biases as one float32 tensor, whose values are finite."""
        b = self.b
        if not biases:
            return None
        lowest = float(np.finfo(np.float32).min)
        added = [b.convert(bias, self.dtype, _FLOAT) for bias in biases if not isinstance(bias, Visible)]
        visible = [bias.name for bias in biases if isinstance(bias, Visible)]
        mask = self._joined("Add", added) if added else b.number(0, _FLOAT)
        if visible:
            mask = b.op("Where", self._joined("And", visible), mask, b.number(lowest, _FLOAT))
        return b.op("Max", mask, self._floor(lowest))

    def _joined(self, op: str, operands: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self.b.op, op), operands)

    def _floor(self, lowest: float) -> str:
        """The least value of the bias. A padded token that saw nothing would be NaN, and later layers would spread it.

        So each token keeps a finite score for its own key, also in a runtime that narrows the model to float16. Where
        nothing says which key that is, the floor leaves room for a score.
        """
        b = self.b
        if self._distance_st is None:
            return b.number(lowest / 2, _FLOAT)
        is_own_st = b.op("Equal", self._as_wide_as_the_mask(self._distance_st), 0)
        return b.op("Where", is_own_st, b.number(_HIDDEN_YET_FINITE, _FLOAT), b.number(lowest, _FLOAT))

    def _as_wide_as_the_mask(self, distance_st: str) -> str:
        """The same distances, through a node that raises unless the mask has a column for each key."""
        inputs = self._inputs
        mask = self.facts.signature.mask
        if mask is None or self.node.op != GQA or not self._has_the_masks_cache():
            return distance_st
        shape = self.b.concat([inputs.size(inputs.signature.new), inputs.axis(mask, 1)], axis=0)
        return self.b.op("Reshape", distance_st, shape, label=f"[{MASK_WIDTH.code}]: {MASK_WIDTH.message}")

    def _has_the_masks_cache(self) -> bool:
        signature = self.facts.signature
        lengths = {state.length for state in signature.read_by(self.node)}
        return lengths == {signature.past} if self._inputs.past != 0 else self.node.scope.owner is not None


class InlinedWithOperators(InlinedDecomposition):
    """An inlined decomposition for an opset that has Attention, RotaryEmbedding and RMSNormalization."""

    def rms_norm(self, x: str, weight: Tensor, epsilon: float) -> str:
        return self.b.op("RMSNormalization", x, weight, axis=-1, epsilon=epsilon)

    def turn(self, x: Tensor, angles: RotaryOperands) -> str:
        if len(self.dims(x)) != 3:
            return self._rotary(x, angles, tokens_axis=2)
        return self._rotary(x, angles, tokens_axis=1, num_heads=self.fixed(x, -1) // angles.size)

    def turn_to_heads_first(self, x_bshd: str, angles: RotaryOperands) -> str:
        return self._rotary(self.heads_first(x_bshd), angles, tokens_axis=1)

    def _rotary(self, x: Argument, angles: RotaryOperands, tokens_axis: int, **attributes: Any) -> str:
        """Adds a RotaryEmbedding node, with expanded positions. `tokens_axis` is an axis of the node's first input."""
        b = self.b
        if angles.interleaved:
            attributes["interleaved"] = 1
        if angles.dims < angles.size:
            attributes["rotary_embedding_dim"] = angles.dims
        positions_bs = angles.positions_bs
        if isinstance(positions_bs, Tensor):
            positions_bs = b.convert(positions_bs, self.facts[positions_bs].dtype, TensorProto.INT64)
        first = self.node.required(0)
        shape = self._shape([self.length(first, 0), self.length(first, tokens_axis)])
        return b.op("RotaryEmbedding", x, angles.cos, angles.sin, b.op("Expand", positions_bs, shape), **attributes)

    def _shape(self, sizes: Sequence[Argument]) -> str:
        return self.b.concat([self.b.along("Unsqueeze", size, [0]) for size in sizes], axis=0)

    def _context(self, given: Heads, biases: Sequence[Bias], sinks: str) -> str:
        """Uses the Attention operator, except with sinks, a softcap or the weights as an output.

        It lacks the first, and runtimes differ on the others.

        It is given float32, since softmax_precision does not keep the product of queries and keys from overflowing.
        """
        b = self.b
        if sinks or self.node.get("softcap") or self.node.get("qk_output"):
            return super()._context(given, biases, sinks)
        mask = self._mask(biases)
        if mask and self._distance_st is None:  # onnxruntime does not broadcast a mask over the queries
            mask = b.op("Expand", mask, self._shape([self.length(self.node.required(0), 1), 1]))
        operands = [b.convert(each, self.dtype, _FLOAT) for each in (given.query, given.key, given.value)]
        scale = self.node.get("scale") or given.size**-0.5
        return b.convert(b.op("Attention", *operands, mask, scale=scale), _FLOAT, self.dtype)


def without_aliases(builder: Builder) -> list[NodeProto]:
    """The builder's nodes, without each Identity that only gives a new tensor its final name."""
    nodes = builder.finish()
    results = set(builder.taken_over)
    own = {name for node in nodes for name in node.output} - results
    names: dict[str, str] = {}
    kept = []
    for node in nodes:
        is_alias = node.op_type == "Identity" and node.input[0] in own and node.input[0] not in names
        if is_alias:
            names[node.input[0]] = node.output[0]
        else:
            kept.append(node)
    for node in kept:
        rename(node, lambda name: names.get(name, name))
    return kept
