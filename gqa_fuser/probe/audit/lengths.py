"""The proof that a count of tokens is made in the same way at every length."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.size import Expr
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import COMPARISONS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.audit.count import Count
from gqa_fuser.probe.audit.offsets import require_short_moves
from gqa_fuser.probe.audit.operators import HOLD_POSITIONS
from gqa_fuser.probe.audit.reach import far_tensors, value_operands
from gqa_fuser.probe.cut import Cut

_MAKE_COUNTS = frozenset({"ReduceSum", "CumSum", "Range", "ArgMax"})


def require_plain_count(cut: Cut) -> None:
    """Sums, selections and small whole numbers only, in types that hold any length."""
    far = far_tensors(cut)
    operands = [tensor for node in cut.nodes for tensor in value_operands(node)]
    if not far.isdisjoint([*cut.outputs, *operands]):
        raise Refuse(Code.NO_MATCH, "it holds a number or an operator whose effect probes do not reach")
    require_short_moves(cut)
    counts = {tensor for tensor in cut.fed if _holds_sizes(cut, tensor)}
    for node in cut.nodes:
        if _gives_count(cut, node, counts):
            counts.update(filter(None, node.outputs))
    for tensor in counts:
        if cut.facts[tensor].dtype not in HOLD_POSITIONS:
            raise Refuse(Code.NO_MATCH, f"the type of '{tensor.name}' cannot hold every length")


def _holds_sizes(cut: Cut, tensor: Tensor) -> bool:
    sizes = [value for value in cut.info(tensor).values or () if isinstance(value, Expr)]
    if not all(Count((), size).is_linear for size in sizes):
        raise Refuse(Code.NO_MATCH, f"'{tensor.name}' is more than a sum of sizes")
    return bool(sizes)


def _gives_count(cut: Cut, node: Node, counts: set[Tensor]) -> bool:
    if node.op in COMPARISONS or cut.facts[node.output].dtype == TensorProto.BOOL:
        return False
    return node.op in _MAKE_COUNTS or not counts.isdisjoint(value_operands(node))
