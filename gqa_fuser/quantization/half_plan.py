"""Which nodes of a float32 model compute in half precision, and why the others do not."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import COMPARISONS, GQA, MOVES, MS
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.quantization.exclusion import is_excluded
from gqa_fuser.quantization.half_attention import AttentionPlan, largest_score
from gqa_fuser.quantization.half_constants import Constants, Fit
from gqa_fuser.quantization.half_kernels import HalfKernels
from gqa_fuser.quantization.half_norms import wide_tail
from gqa_fuser.quantization.half_ranges import Ranges, Room
from gqa_fuser.runtime.gqa import Gqa

_COPIES = MOVES | {"Where"}  # for these, rounding the input equals rounding the output
_SUMS = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "CumSum"}
_SUMS_SQUARES = {"LpNormalization", "MeanVarianceNormalization"}  # in the type of their input
_KEEPS_HUGE = _COPIES | {"If", "Add", "Sub", "Mul", "Max", "Min", "Clip", "Neg", "Sum", "Trilu", "ScatterND"}
_ON_COUNTS = _KEEPS_HUGE | COMPARISONS | {"Div", "Mod", "Floor", "Ceil", "Round"}
_ANY_TYPE = {"Shape", "Size"}
_QUANTIZED = {MS + "MatMulNBits", MS + "GatherBlockQuantized", "DequantizeLinear"}  # kernels want constant scales
_HEADS = {"Attention": ("q_num_heads", "kv_num_heads"), MS + "MultiHeadAttention": ("num_heads", "num_heads")}


class Cause(Enum):
    """Why a node on the activations stays in float32."""

    RANGE = auto()  # a value that it reads, gives or computes on the way is near the end of float16's range
    WEIGHT = auto()  # it reads a weight that is outside that range
    UNPROVEN = auto()
    KERNEL = auto()
    UNTYPED = auto()  # it reads or gives a tensor whose type is not known
    EXCLUDED = auto()
    LOOP = auto()
    BY_DESIGN = auto()  # a sum, a count, a mask, or the attention of a float32 cache


@dataclass(frozen=True)
class Reason:
    cause: Cause
    magnitude: float = 0.0  # of the value that decided it, if one did


@dataclass(frozen=True)
class Limits:
    """What may keep a node from half precision."""

    kernels: HalfKernels
    constants: Constants
    ranges: Ranges | None  # None if the half type has float32's range
    exclude: Sequence[str]
    squares_in_half: bool  # some release that the model names adds up a fused norm's squares in its own type


class HalfPlan:
    """Nodes on activations become half, unless `wide` has a reason against it.

    What follows from no token, such as RoPE's angles and the masks, stays in float32 up to the last nodes that only
    copy it. `interface` has the inputs and outputs that become halves.
    """

    def __init__(self, facts: Facts, limits: Limits, interface: Collection[Tensor], attention: AttentionPlan) -> None:
        self._facts = facts
        self._limits = limits
        self._interface = interface
        self.attention = attention
        self.nodes: set[Node] = set()  # those that compute in half precision
        self.wide: dict[Node, Reason] = {}
        self.half_results: set[Tensor] = set()  # of If nodes, whose outputs each have a type of their own
        self._huge: set[Tensor] = set()  # tensors that may hold a mask's lowest value
        self._unfit: set[Tensor] = set()  # copies of weights that the type cannot hold
        self._sums: set[Tensor] = set()  # results of reductions, and what is computed from them alone
        self._counts: set[Tensor] = set()  # integers as floats, and what is computed from them alone
        self._has_data = any(map(facts.is_data, facts.index.main.inputs))
        nodes = facts.index.nodes()
        self._rooms = self._find_rooms(nodes)
        for node in nodes:
            self._follow(node)
        self._keep_norms_in_one_type()
        for node in sorted(nodes, key=_after_its_readers):
            self._narrow_if_wanted(node)

    def is_float(self, tensor: Tensor | None) -> bool:
        return tensor is not None and self._facts[tensor].dtype == TensorProto.FLOAT

    def is_huge(self, tensor: Tensor) -> bool:
        if self._facts.signature.roles.get(tensor) is Role.SCORE_MASK or tensor in self._huge:
            return True
        return self._limits.constants.fit(tensor) is Fit.MASK

    def wanted_by(self, node: Node, tensor: Tensor) -> bool | None:
        """Whether the node reads it as a half. None if it takes either type."""
        if node.op in _ANY_TYPE or node.op == "Cast":
            return None
        if node.op == GQA:
            gqa = Gqa.read(node)
            is_rescaled = node in self.attention.factors and tensor in node.inputs[:3]
            if is_rescaled or tensor in (gqa.k_scale, gqa.v_scale):
                return False
        return node in self.nodes

    def is_half_output(self, scope: Scope, place: int) -> bool:
        """True if this output of the model, or of a subgraph, becomes half."""
        if scope.owner is None:
            return scope.outputs[place] in self._interface
        return scope.owner.op == "If" and scope.owner.outputs[place] in self.half_results

    def is_read_as_half(self, tensor: Tensor) -> bool:
        """True if some reader wants the tensor in half precision, and none needs it in float32."""
        wishes = [
            node in self.nodes if node.op == "Cast" else self.wanted_by(node, tensor) for node in _readers(tensor)
        ]
        wishes += self._wishes_of_outputs(tensor)
        return False not in wishes and True in wishes

    def may_be_rounded(self, weight: Tensor) -> bool:
        """True if each node that computes with the weight would have become half, but for a range or a kernel."""

        def copies(tensor: Tensor) -> Iterable[Tensor | None]:
            return (result for node in _readers(tensor) if self._only_copies(node) for result in node.outputs)

        for tensor in reachable([weight], copies):
            users = [node for node in _readers(tensor) if not self._only_copies(node) and node.op not in _ANY_TYPE]
            if False in self._wishes_of_outputs(tensor) or not all(map(self._takes_rounded_weights, users)):
                return False
        return bool(weight.consumers)

    def _takes_rounded_weights(self, node: Node) -> bool:
        reason = self.wide.get(node)
        return node in self.nodes or bool(reason and reason.cause is not Cause.EXCLUDED and node.op not in _QUANTIZED)

    def _wishes_of_outputs(self, tensor: Tensor) -> list[bool]:
        outputs = tensor.scope.outputs if tensor.is_output else ()
        return [self.is_half_output(tensor.scope, place) for place, output in enumerate(outputs) if output is tensor]

    def _is_data(self, tensor: Tensor) -> bool:
        """In a graph that takes neither tokens nor floats, such as bytes of an image, every input counts."""
        return self._facts.is_data(tensor) if self._has_data else bool(self._facts.reads(tensor))

    def _only_copies(self, node: Node) -> bool:
        return node.op in _COPIES and not any(map(self._is_data, node.value_reads))

    def _find_rooms(self, nodes: Sequence[Node]) -> dict[Tensor, Room]:
        """The tensors that float16 has no room for. One that an earlier lossy pass added goes by what it leads to."""
        ranges = self._limits.ranges
        rooms: dict[Tensor, Room] = {}
        results = [tensor for node in reversed(nodes) for tensor in node.outputs if tensor and tensor.constant is None]
        for tensor in filter(self.is_float, [*results, *self._facts.index.main.inputs]) if ranges else ():
            assert ranges
            later = (result for node in _readers(tensor) for result in node.outputs if self._is_data(tensor))
            own = [ranges.room(tensor)] if ranges.knows(tensor) else [rooms[each] for each in later if each in rooms]
            for room in own:
                if room.is_outside or not room.is_proven:
                    rooms[tensor] = room
        return rooms

    def _follow(self, node: Node) -> None:
        results = {tensor for tensor in node.outputs if tensor}
        data = [tensor for tensor in node.value_reads if self._is_data(tensor)]
        is_huge = any(map(self.is_huge, node.value_reads)) or self._fills_with_huge(node)
        if is_huge and (node.op in _KEEPS_HUGE or not data):
            self._huge |= results
        if not data and node.op in _COPIES and any(map(self._is_unfit, node.reads)):
            self._unfit |= results
        if node.op in _SUMS or (data and self._sums.issuperset(data)):
            self._sums |= results
        is_converted = node.op == "Cast" and self._facts[node.required(0)].dtype in INTEGERS
        if data and (is_converted or self._is_count(node, data)):
            self._counts |= results
        if not data or node.op == "If" or not any(map(self.is_float, (*node.inputs, *results))):
            return
        reason = self._why_wide(node, data, is_huge)
        if reason:
            self.wide[node] = reason
        else:
            self.nodes.add(node)

    def _why_wide(self, node: Node, data: Sequence[Tensor], is_huge: bool) -> Reason | None:
        kernels = self._limits.kernels
        if node.op == GQA:
            return None if node in self.attention.half_nodes else Reason(Cause.BY_DESIGN)
        if self._is_excluded(node):
            return Reason(Cause.EXCLUDED)
        if _is_in_a_loop(node):
            return Reason(Cause.LOOP)
        is_summed = node.op in ("Pow", "Mul") and any(reader.op in _SUMS for reader in node.output.consumers)
        is_sum = (is_summed and len(set(data)) == 1) or node.op in _SUMS | _SUMS_SQUARES
        is_count = self._is_count(node, data) or not any(map(self.is_float, node.reads))
        if is_huge or is_sum or is_count or not self._sums.isdisjoint(data):
            return Reason(Cause.BY_DESIGN)
        if not all(self._facts[tensor].dtype for tensor in (*node.inputs, *node.outputs) if tensor):
            return Reason(Cause.UNTYPED)
        if not (kernels.has_half_form(node) and kernels.has_half_kernel(node)):
            return Reason(Cause.KERNEL)
        if any(map(self._is_unfit, node.value_reads)):
            return Reason(Cause.WEIGHT)
        return self._why_out_of_range(node, data)

    def _keep_norms_in_one_type(self) -> None:
        for node in [node for node in self.wide if node.op in ("Div", "Mul")]:
            others = [tensor for tensor in node.reads if tensor not in self._sums]
            is_norm = len(others) == 1 < len(node.reads) and self._is_data(others[0])
            for later in wide_tail(node, others[0], self.nodes, self.wanted_by) if is_norm else ():
                self.nodes.discard(later)
                self.wide.setdefault(later, Reason(Cause.BY_DESIGN))

    def _is_count(self, node: Node, data: Sequence[Tensor]) -> bool:
        """Half precision does not hold every integer above 2,048, or above 256 in bfloat16."""
        return node.op in _ON_COUNTS and self._counts.issuperset(data)

    def _why_out_of_range(self, node: Node, data: Sequence[Tensor]) -> Reason | None:
        if node.op == "Gather" and node.required(0).stored is not None:
            return None  # it gives rows of a table that fits
        rooms = [self._rooms[each] for each in (*node.value_reads, *node.outputs) if each in self._rooms]
        outside = [room.found for room in rooms if room.is_outside]
        if outside:
            return Reason(Cause.RANGE, max(outside))
        if self._limits.ranges:
            inner = _largest_inside(node, [each for each in data if self.is_float(each)], self._limits)
            if inner.is_too_large:
                return Reason(Cause.RANGE, inner.found)
            rooms += [] if inner.is_proven else [inner]
        return Reason(Cause.UNPROVEN) if rooms else None

    def _is_unfit(self, tensor: Tensor) -> bool:
        return tensor in self._unfit or self._limits.constants.fit(tensor) is Fit.OUTSIDE

    def _is_excluded(self, node: Node) -> bool:
        def originals(tensor: Tensor) -> list[Tensor]:
            return tensor.producer.reads[:1] if tensor.producer and self._only_copies(tensor.producer) else []

        globs = self._limits.exclude
        weights = (tensor for tensor in reachable(node.value_reads, originals) if tensor.stored is not None)
        return bool(globs) and is_excluded(globs, node, weights)

    def _fills_with_huge(self, node: Node) -> bool:
        return node.op == "ConstantOfShape" and abs(self._facts.filling(node)) > self._limits.constants.largest

    def _narrow_if_wanted(self, node: Node) -> None:
        """A node that only passes values on takes the type in which they are read."""
        kernels = self._limits.kernels
        if (node.op != "If" and not self._only_copies(node)) or _is_in_a_loop(node) or self._is_excluded(node):
            return
        results = [tensor for tensor in node.outputs if tensor and self.is_float(tensor)]
        wanted = [tensor for tensor in results if self.is_read_as_half(tensor)]
        if not (wanted and kernels.has_half_form(node) and kernels.has_half_kernel(node)):
            return
        if node.op == "If":
            self.half_results.update(wanted)
        elif wanted == results:
            self.nodes.add(node)


def _largest_inside(node: Node, operands: Sequence[Tensor], limits: Limits) -> Room:
    """The room that a fused operator needs for what it computes on the way, in the type of its operands.

    A norm with a residual has their sum, which may be no output. Older CUDA kernels keep its mean square in that type
    too, and onnxruntime makes such a norm of an Add and a plain one.
    """
    ranges = limits.ranges
    assert ranges
    if node.op.endswith("Normalization"):
        rooms = [ranges.root_mean_square(tensor) for tensor in operands if limits.squares_in_half]
        peaks = [ranges.room(tensor) for tensor in operands]
        needed = max(sum(room.needed for room in rooms) ** 2, sum(room.needed for room in peaks))
        found = max(sum(room.found for room in rooms) ** 2, sum(room.found for room in peaks))
        return Room(found, needed, all(room.is_proven for room in (*rooms, *peaks)))
    if node.op in _HEADS and node.input(1):
        parts = [ranges.sampled_channels(tensor) for tensor in node.inputs[:2]]
        heads = [node.get(name, 1) for name in _HEADS[node.op]]
        query_hd, key_gd = (
            part.reshape(np.gcd(count, part.size), -1) for part, count in zip(parts, heads, strict=True)
        )
        scores = largest_score(query_hd, key_gd, node.get("scale", 0.0))
        return Room(scores, scores)
    return Room(0, 0)


def _readers(tensor: Tensor) -> list[Node]:
    """The nodes that have it as an input. An If whose branch reads it does not."""
    return [node for node in tensor.consumers if tensor in node.inputs]


def _is_in_a_loop(node: Node | None) -> bool:
    """True for a Loop or a Scan, and for the nodes of its body, whose values no sample shows."""
    return node is not None and ((bool(node.bodies) and node.op != "If") or _is_in_a_loop(node.scope.owner))


def _after_its_readers(node: Node) -> tuple[int, ...]:
    """A sort key that puts later nodes first, and an If before the nodes in its branches."""
    return tuple(-place for place in node.order)
