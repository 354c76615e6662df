"""A verbatim mask: the bias, and the blind tokens, for which each kernel and release gives something else."""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto

from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.ir.block import HIDDEN, AttentionBlock, Verbatim
from gqa_fuser.lower.extent import Extent
from gqa_fuser.lower.nodes.bias import in_layers_type, lowest_of, own_bias

_FLOAT = TensorProto.FLOAT


class VerbatimBias:
    """Builds the bias of a layer with a verbatim mask. The builder makes what layers have in common once."""

    def __init__(self, inputs: StepInputs, block: AttentionBlock, verbatim: Verbatim, extent: Extent) -> None:
        self._inputs = inputs
        self._b = inputs.b
        self._block = block
        self._verbatim = verbatim
        self._extent = extent

    @functools.cached_property
    def own_bhsk(self) -> str:
        """The export's own bias in float32, for all its keys. The axes of the batch and the heads may be 1."""
        b = self._b
        bias = self._block.mask.bias
        assert bias
        own = own_bias(self._inputs, self._block, bias)
        if self._verbatim.floors:
            lowest = b.number(lowest_of(self._block.dtype), _FLOAT)
            own = b.op("Where", b.op("Less", own, b.number(HIDDEN, _FLOAT)), lowest, own)
        new = self._inputs.size(self._inputs.signature.new)
        return b.op("Expand", own, b.op("Concat", [1, 1], new, self._extent.keys, axis=0))

    @functools.cached_property
    def best_bhs1(self) -> str:
        return self._inputs.largest(self.own_bhsk, 3)

    @functools.cached_property
    def sees_some_bhs1(self) -> str:
        return self._b.op("Greater", self.best_bhs1, self._b.number(self._verbatim.blind, _FLOAT))

    def for_the_operator(self) -> str:
        b = self._b
        block = self._block
        bias = self.own_bhsk
        if block.is_static:
            bias = b.op("Slice", bias, [0], self._extent.total, [3])
        if block.mask.bias and block.mask.bias.wide and block.dtype != _FLOAT:
            # The keys that matter then have a bias near 0, where half precision is at its finest.
            bias = b.op("Sub", bias, b.op("Where", self.sees_some_bhs1, self.best_bhs1, b.number(0, _FLOAT)))
        return in_layers_type(b, bias, block.dtype)

    def with_blind_tokens(self, context_bsc: str, values_bgtd: str) -> str:
        """The operator's output, with what the original gives for the tokens that see no key."""
        b = self._b
        block = self._block
        context_bshd = b.op("Reshape", context_bsc, [0, 0, block.heads, block.head_size])
        blind_bshd = self._means_bshd(values_bgtd) if self._verbatim.averages else b.number(0, block.dtype)
        sees_some_bsh1 = b.op("Transpose", self.sees_some_bhs1, perm=[0, 2, 1, 3])
        return b.op("Reshape", b.op("Where", sees_some_bsh1, context_bshd, blind_bshd), [0, 0, -1])

    def _means_bshd(self, values_bgtd: str) -> str:
        """The mean of the values with each token's best bias. With no blind token, one key stands in for all."""
        b = self._b
        block = self._block
        blind = b.op("Sign", b.op("ReduceSum", self._inputs.ones(b.op("Not", self.sees_some_bhs1)), keepdims=0))
        count = b.op("Add", b.op("Mul", b.op("Sub", self._extent.keys, 1), blind), 1)
        bias_bhsk = b.op("Slice", self.own_bhsk, [0], count, [3])
        is_finite_bhs1 = b.op("Greater", self.best_bhs1, b.number(-np.inf, _FLOAT))
        is_best_bhsk = b.op("And", b.op("Equal", bias_bhsk, self.best_bhs1), is_finite_bhs1)
        ones_bhsk = b.cast(is_best_bhsk, _FLOAT)
        sums_bhs1 = b.op("Max", b.along("ReduceSum", ones_bhsk, [3], keepdims=1), b.number(1, _FLOAT))
        weights_bhsk = b.convert(b.op("Div", ones_bhsk, sums_bhs1), _FLOAT, block.dtype)
        values = b.op("Slice", values_bgtd, [0], count, [2])
        if block.kv_heads not in (1, block.heads):
            values = b.op("Gather", values, np.arange(block.heads) // (block.heads // block.kv_heads), axis=1)
        return b.op("Transpose", b.op("MatMul", weights_bhsk, values), perm=[0, 2, 1, 3])
