"""Upper bounds on the activations of a model, which follow from its weights and hold for every input.

A norm makes them possible: whatever goes in, each row comes out inside an ellipsoid that its weight describes. From
there each channel's magnitude is followed through the graph. An operator with no rule here has no bound.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import CASTS, GQA, MOVES, MS, ROTARY, SCATTERS, SKIP_RMS_NORM
from gqa_fuser.graph.weights import Array
from gqa_fuser.runtime.gqa import Gqa

_WEIGHTS_AT_A_TIME = 2**20  # so that their magnitudes are no second copy of a matrix
_ROTATION = 2.0  # |x cos + y sin| over the larger of |x| and |y|, with room for tables that scale too
_SAME_ROWS = CASTS | {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"}  # if the width is kept
_SHRINKING = {"Neg", "Abs", "Relu", "Gelu", "HardSwish", "Mish", MS + "Gelu", MS + "FastGelu", MS + "QuickGelu"}
_WITHIN_ONE = {"Sigmoid", "HardSigmoid", "Tanh", "Erf", "Cos", "Sin", "Sign"}
_WITHIN_ONE_MORE = {"Floor", "Ceil", "Round", "Softplus", "Sqrt"}  # than the magnitude of their input
_CHOOSING = MOVES | {"Where", "Max", "Min", "Clip", "Pad", "Trilu", "TopK", "GatherElements", "GatherND", "Compress"}
_AVERAGING = {"ReduceMean", "ReduceMax", "ReduceMin", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}


@dataclass(frozen=True)
class Bound:
    """What holds for each row of a tensor, along its last axis."""

    peaks: Array  # no value's magnitude is larger: one number, or one for each channel
    # If there is a gain, each row is gain * u + r, where u is at most 1 long and r is within the offset.
    gain: Array | None = None
    offset: Array | float = 0.0
    sums_to_one: bool = False  # at most, as the weights of attention do

    @property
    def peak(self) -> float:
        return float(self.peaks.max(initial=0))


def _at_most(peaks: Array | float) -> Bound:
    """Infinity times zero is NaN, which is no bound."""
    return Bound(np.where(np.isnan(peaks), np.inf, np.asarray(peaks, np.float64)))


class Bounds:
    """Index it by a tensor for its `Bound`. Each weight is read once, and only one is in memory at a time."""

    _unknown = _at_most(np.inf)
    _add: np.ufunc = np.add  # joins the magnitudes of a sum's terms

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._store = facts.index.model.weights
        signature = facts.signature
        # A cache holds what earlier steps have added, which the bounds of this step cover.
        self._bounds = dict.fromkeys([*signature.caches, *signature.static], _at_most(0))
        self._bounds |= {tensor: _at_most(1) for tensor, role in signature.roles.items() if role is Role.MASK}
        with np.errstate(all="ignore"):
            self._follow(facts.index.main.originals())

    def __getitem__(self, tensor: Tensor | None) -> Bound:
        if tensor is None:
            return _at_most(0)
        if tensor not in self._bounds:
            self._bounds[tensor] = self._of_constant(tensor) if tensor.constant is not None else self._unknown
        return self._bounds[tensor]

    def _follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "If":
                for body in node.bodies.values():
                    self._follow(body.originals())
            if node.op != "Constant":
                pairs = zip(node.outputs, self._results(node), strict=False)
                self._bounds |= {tensor: bound for tensor, bound in pairs if tensor}

    def _of_constant(self, tensor: Tensor) -> Bound:
        assert tensor.constant is not None
        if tensor.constant.data_type not in FLOATS:
            return self._unknown
        values = self._store.array(tensor.constant)
        axes = tuple(range(values.ndim - 1))
        return _at_most(np.maximum(values.max(axes, initial=0), -values.min(axes, initial=0)))

    def _results(self, node: Node) -> list[Bound]:
        if node.op == "If":
            branches = [body.outputs for body in node.bodies.values()]
            return [_at_most(max(self[each].peak for each in results)) for results in zip(*branches, strict=True)]
        if node.op == GQA:
            return self._grouped_attention(node)
        if node.op in (SKIP_RMS_NORM, MS + "SkipLayerNormalization"):
            return self._skip_norm(node)
        if self._facts[node.output].dtype not in FLOATS:
            return []
        if node.op in ("Split", "Slice") and (parts := self._channels_of_parts(node)):
            return parts
        if node.op in _CHOOSING or (node.op in SCATTERS and node.get("reduction", b"none") == b"none"):
            return [self._chosen(node)] * (len(node.outputs) if node.op == "Split" else 1)
        return [self._result(node)]

    def _result(self, node: Node) -> Bound:
        op = node.op
        rules: dict[str, Callable[[Node], Bound]] = {
            **dict.fromkeys(("Add", "Sub", MS + "BiasGelu"), self._sum),
            **dict.fromkeys(("MatMul", "Gemm"), self._product),
            "Mul": self._elementwise_product,
            "Div": self._quotient,
            "Conv": self._convolution,
            MS + "MatMulNBits": self._quantized_product,
        }
        if op in rules:
            return rules[op](node)
        if op in _NORMS and self._is_last_axis(node.get("axis", -1), node.output):
            return self._normed(node.output, node.input(1), node.input(2))
        if op == "Softmax":
            return replace(_at_most(1), sums_to_one=self._is_last_axis(node.get("axis", -1), node.output))
        if op == "ConstantOfShape":
            return _at_most(abs(self._facts.filling(node)))
        return _at_most(1) if op in _WITHIN_ONE else self._function(node)

    def _function(self, node: Node) -> Bound:
        """For an operator whose results are limited by the magnitudes of its first input."""
        op, x = node.op, node.input(0)
        if op in _SHRINKING:
            return _at_most(self[x].peaks + self[node.input(1)].peaks)  # FastGelu may have a bias
        if op in _WITHIN_ONE_MORE:
            return _at_most(self[x].peaks + 1)
        if op == "Pow" and (exponent := self._facts.scalar(node.required(1)) or 0) >= 1:
            return _at_most(self[x].peaks ** exponent)
        if op == "ReduceSum" and (count := self._terms_of(node)):
            return _at_most(self._sum_of(count, self[x].peak))
        if op in _AVERAGING:
            return _at_most(self[x].peak)
        return _at_most(_ROTATION * self[x].peak) if op in ROTARY else self._unknown

    def _terms_of(self, reduction: Node) -> int | None:
        """How many values go into each result, if that is a fixed number."""
        before, after = (self._facts[tensor].shape for tensor in (reduction.required(0), reduction.output))
        if before is None or after is None or None in before:
            return None
        reduced = list((Counter(before) - Counter(after)).elements())
        return math.prod(reduced) if all(isinstance(size, int) for size in reduced) else None

    def _width(self, tensor: Tensor) -> int | None:
        *_, last = (None, *(self._facts[tensor].shape or ()))
        return last if isinstance(last, int) else None

    def _is_last_axis(self, axis: int, tensor: Tensor) -> bool:
        return axis == -1 or axis == len(self._facts[tensor].shape or ()) - 1

    def _chosen(self, node: Node) -> Bound:
        """For an operator whose results are some of the values that it is given."""
        source = node.required(0)
        if node.op in CASTS and self._facts[source].dtype not in FLOATS:
            return _at_most(1) if self._facts[source].dtype == TensorProto.BOOL else self[source]
        picks_rows = node.op == "Gather" and not self._is_last_axis(node.get("axis", 0), source)
        keeps_width = self._width(source) is not None and self._width(source) == self._width(node.output)
        if node.op in (*CASTS, "Identity") or picks_rows or (node.op in _SAME_ROWS and keeps_width):
            return self[source]
        floats = [self[tensor] for tensor in node.reads if self._facts[tensor].dtype in FLOATS]
        limits = [self[limit].peak for limit in node.inputs[1:] if limit] if node.op == "Clip" else []
        peak = max(limits) if len(limits) == 2 else max((each.peak for each in floats), default=self._unknown.peak)
        weights = [each for each in floats if each.peak]
        sums_to_one = node.op in ("Where", "Slice") and len(weights) == 1 and weights[0].sums_to_one
        return replace(_at_most(peak), sums_to_one=sums_to_one)

    def _channels_of_parts(self, node: Node) -> list[Bound] | None:
        """For a node that cuts the last axis, as after a packed projection. Each part keeps its own channels' peaks."""
        source = node.required(0)
        peaks = self[source].peaks
        if peaks.size == 1:
            return None
        if node.op == "Split":
            widths = [(tensor and self._width(tensor)) or 0 for tensor in node.outputs]
            is_known = all(widths) and self._is_last_axis(node.get("axis", 0), source)
            return list(map(_at_most, np.split(peaks, np.cumsum(widths)[:-1]))) if is_known else None
        cuts = [cut for axis, *cut in self._facts.slices(node) if self._is_last_axis(axis, source)]
        is_known = len(cuts) == 1 and all(isinstance(each, int) for each in cuts[0])
        return [_at_most(peaks[slice(*cuts[0])])] if is_known else None

    def _sum(self, node: Node) -> Bound:
        first, second = sorted((self[node.input(0)], self[node.input(1)]), key=lambda each: each.gain is None)
        total = _at_most(self._add(first.peaks, second.peaks))
        keeps_gain = first.gain is not None and node.op != MS + "BiasGelu"
        return replace(total, gain=first.gain, offset=first.offset + second.peaks) if keeps_gain else total

    def _elementwise_product(self, node: Node) -> Bound:
        for x, factor in (node.inputs, node.inputs[::-1]):
            if x and factor and self._power_of_rms(factor) == (_uncast(x), -1):
                return self._normed(node.output)
        first, second = sorted((self[node.input(0)], self[node.input(1)]), key=lambda each: each.gain is None)
        return _scaled(first, second.peaks)

    def _quotient(self, node: Node) -> Bound:
        x, divisor = node.required(0), node.required(1)
        if self._power_of_rms(divisor) == (_uncast(x), 1):
            return self._normed(node.output)
        number = self._facts.scalar(divisor)
        return _scaled(self[x], np.array(1 / abs(number))) if number else self._unknown

    def _power_of_rms(self, tensor: Tensor) -> tuple[Tensor, float] | None:
        """(x, p) if the tensor is (mean(x * x) + epsilon) ** (p / 2), with the mean along the last axis."""
        facts = self._facts
        power = 2.0
        node = _uncast(tensor).producer
        while node and node.op != "ReduceMean":
            numbers = [facts.scalar(each) for each in node.reads]
            if node.op == "Sqrt":
                power /= 2
            elif node.op == "Reciprocal" or (node.op == "Div" and numbers[0] == 1):
                power = -power
            elif node.op == "Pow" and numbers[1] is not None:
                power *= numbers[1]
            elif not (node.op == "Add" and _is_mean(node.reads) and any(each and each > 0 for each in numbers)):
                return None
            rest = [each for each, number in zip(node.reads, numbers, strict=True) if number is None]
            node = _uncast(rest[0]).producer if rest else None
        x = self._squared_in(node) if node else None
        return (x, power) if x else None

    def _squared_in(self, mean: Node) -> Tensor | None:
        """x, if the node is the mean of x * x along the last axis."""
        axes = mean.get("axes") or (mean.input(1) and self._facts[mean.required(1)].values) or ()
        square = _uncast(mean.required(0)).producer
        if square is None or len(axes) != 1 or not mean.get("keepdims", 1):
            return None
        is_power = square.op == "Pow" and self._facts.scalar(square.required(1)) == 2
        is_square = is_power or (square.op == "Mul" and len({_uncast(each) for each in square.reads}) == 1)
        return _uncast(square.required(0)) if is_square and self._is_last_axis(axes[0], mean.output) else None

    def _normed(self, result: Tensor, weight: Tensor | None = None, shift: Tensor | None = None) -> Bound:
        """A row whose root mean square is at most 1 is at most sqrt(width) long."""
        width = self._width(result) or (self[weight].peaks.size if weight else None)
        if width is None:
            return self._unknown
        gain = math.sqrt(width) * (self[weight].peaks if weight else np.ones(()))
        return replace(_at_most(gain + self[shift].peaks), gain=gain, offset=self[shift].peaks)

    def _skip_norm(self, node: Node) -> list[Bound]:
        shift, bias = (None, node.input(3)) if node.op == SKIP_RMS_NORM else (node.input(3), node.input(4))
        total = _at_most(self._add(self[node.input(0)].peaks, self[node.input(1)].peaks) + self[bias].peaks)
        return [self._normed(node.output, node.input(2), shift), self._unknown, self._unknown, total]

    def _product(self, node: Node) -> Bound:
        x, other = self[node.input(0)], node.required(1)
        if node.get("transA", 0):
            return self._unknown
        weight_io = self._matrix(other, is_transposed=bool(node.get("transB", 0)))
        if weight_io is not None:
            peaks = self._through(x, weight_io)
        elif x.sums_to_one:
            peaks = np.array(self[other].peak)
        else:
            peaks = np.array(self._sum_of(self._width(node.required(0)), x.peak * self[other].peak))
        return _at_most(abs(node.get("alpha", 1)) * peaks + abs(node.get("beta", 1)) * self[node.input(2)].peaks)

    def _sum_of(self, count: int | None, term: float) -> float:
        """The magnitude of a sum of that many terms."""
        return term * (count or np.inf)

    def _matrix(self, tensor: Tensor, is_transposed: bool) -> Array | None:
        """The constant matrix that a tensor is, through any transposes."""
        while tensor.producer and tensor.producer.op in ("Identity", "Transpose"):
            is_transposed ^= tensor.producer.op == "Transpose" and tensor.producer.get("perm", [1, 0]) == [1, 0]
            tensor = tensor.producer.required(0)
        if tensor.constant is None or len(tensor.constant.dims) != 2:
            return None
        values = self._store.array(tensor.constant)
        return values.T if is_transposed else values

    def _quantized_product(self, node: Node) -> Bound:
        """Each weight is at most its block's scale times the range of the integers."""
        scales = node.required(2).stored
        if scales is None or node.input(4):
            return self._unknown
        blocks_io = self._store.array(scales).reshape(node.get("N"), -1).T * np.float32(2 ** node.get("bits", 4))
        x = self[node.input(0)]
        size = node.get("block_size")
        whole = _at_most(x.peak)  # the same for each channel, and so for each block
        if x.gain is not None and not np.any(x.offset):
            whole = replace(whole, gain=np.array(x.gain.max()))
        peaks = self._through(whole, blocks_io) * (self._sum_of(size, 1) if whole.gain is None else math.sqrt(size))
        return _at_most(peaks + self[node.input(5)].peaks)

    def _convolution(self, node: Node) -> Bound:
        kernel = node.required(1).stored
        if kernel is None:
            return self._unknown
        weight_io = self._store.array(kernel).reshape(kernel.dims[0], -1).T
        return _at_most(self._through(_at_most(self[node.input(0)].peak), weight_io).max() + self[node.input(2)].peak)

    def _through(self, x: Bound, weight_io: Array) -> Array:
        """A bound on each channel of x @ weight: by Cauchy-Schwarz for what a norm has given, and else by the sum."""
        inputs, outputs = weight_io.shape
        linear = np.broadcast_to(x.peaks if x.gain is None else x.offset, inputs).astype(np.float32)
        squared = np.broadcast_to(0 if x.gain is None else np.square(x.gain), inputs).astype(np.float32)
        sums, squares = np.zeros(outputs), np.zeros(outputs)
        step = math.ceil(_WEIGHTS_AT_A_TIME / max(outputs, 1))
        for start in range(0, inputs, step):
            rows = slice(start, start + step)
            magnitudes = np.abs(weight_io[rows], dtype=np.float32)
            sums = self._add(sums, self._add.reduce(linear[rows, None] * magnitudes)) if linear.any() else sums
            squares += squared[rows] @ np.square(magnitudes, out=magnitudes)
        return np.asarray(sums + np.sqrt(squares))

    def _grouped_attention(self, node: Node) -> list[Bound]:
        """The result is a mean of values, and the presents hold the keys and the values."""
        gqa = Gqa.read(node)
        _, key, value = split_heads(gqa, lambda tensor: self[tensor].peaks)
        keys = float(key.max(initial=0))
        if gqa.k_norm_weight:
            keys = self._normed(gqa.k_norm_weight, gqa.k_norm_weight).peak
        values = _at_most(max(value.max(initial=0), self[gqa.past_value].peak))
        return [values, _at_most(max(keys * (_ROTATION if gqa.do_rotary else 1), self[gqa.past_key].peak)), values]


class Reach(Bounds):
    """How large each tensor gets if a single channel of each product's input is at its bound.

    A bound has all channels there at once, which no input does. One channel is what a token can do: the few neurons
    that give a model its largest activations fire for the start token or a delimiter, and for no other text. This
    finds them whether or not a sample does. It is an estimate, and is 0 where nothing is known.
    """

    _unknown = _at_most(0)
    _add = np.maximum

    def _sum_of(self, count: int | None, term: float) -> float:
        return term


def split_heads(gqa: Gqa[Tensor], peaks_of: Callable[[Tensor | None], Array]) -> list[Array]:
    """The peaks of a node's Q, K and V, each as [heads, head size], or as [1, 1] if one number covers it."""
    counts = (gqa.num_heads, gqa.kv_num_heads, gqa.kv_num_heads)
    parts = [peaks_of(tensor) for tensor in (gqa.query, gqa.key, gqa.value)]
    if gqa.is_packed:
        size = parts[0].size // sum(counts)
        parts = np.split(parts[0], np.cumsum(counts[:2]) * size) if size else [parts[0]] * len(counts)
    return [part.reshape(heads if part.size > 1 else 1, -1) for part, heads in zip(parts, counts, strict=True)]


def _uncast(tensor: Tensor) -> Tensor:
    while tensor.producer and tensor.producer.op in (*CASTS, "Identity"):
        tensor = tensor.producer.required(0)
    return tensor


def _is_mean(operands: Sequence[Tensor]) -> bool:
    return any((node := _uncast(each).producer) and node.op == "ReduceMean" for each in operands)


def _scaled(x: Bound, factors: Array) -> Bound:
    product = _at_most(x.peaks * factors)
    return product if x.gain is None else replace(product, gain=x.gain * factors, offset=x.offset * factors)
