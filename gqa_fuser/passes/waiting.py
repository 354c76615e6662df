"""Making nodes wait for the guards, so that a mask of the wrong shape gets its guard's message."""

from __future__ import annotations

from collections.abc import Iterable

from gqa_fuser.graph.assertion import assertions_before
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import GQA
from gqa_fuser.ort.gqa import Gqa
from gqa_fuser.passes.inputs import Inputs


def after_guards(inputs: Inputs, numbers: str, nodes: Iterable[Node]) -> str:
    """The same int64 values, once the lengths of the first layer among the nodes have passed their guards."""
    b = inputs.b
    lengths = next((Gqa.read(node).seqlens_k for node in nodes if node.op == GQA), None)
    guards = assertions_before(lengths) if lengths else []
    if not guards:
        return numbers
    return b.op("Add", numbers, b.op("Mul", b.op("ReduceSum", guards[-1].output, keepdims=0), 0))
