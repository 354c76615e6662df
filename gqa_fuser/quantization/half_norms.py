"""Where a norm that is spelled out in standard nodes goes back to half precision.

Its sums are in float32, and its weight is applied after a Cast. onnxruntime makes one node of all that. On CUDA the
node absorbs that Cast, and the one in front if nothing else reads it. If it absorbs only one, its input and its weight
differ in type, and bfloat16 has no such kernel. So without a Cast of its own in front, a norm gets none at its end.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.traversal import reachable

_OWN_READERS = 2  # a norm reads its input for the sum, and again to divide it or to centre it
_ALIASES = ("Cast", "Identity")


def wide_tail(
    division: Node, x: Tensor, halves: Container[Node], wanted_by: Callable[[Node, Tensor], bool | None]
) -> list[Node]:
    """The nodes that apply a norm's weight and shift, if they have to stay wide. `division` normalizes `x`."""
    if x.producer and x.producer.op == "Sub" and x.producer not in halves:
        x = x.producer.required(0)

    def aliases(tensor: Tensor) -> Iterator[Tensor]:
        if (node := tensor.producer) and node in halves and node.op in _ALIASES:
            yield node.required(0)
        yield from (node.output for node in tensor.consumers if node in halves and node.op in _ALIASES)

    own = [tensor for tensor in reachable([x], aliases) if tensor.producer and tensor.producer in halves]
    wide_readers = {node for tensor in own for node in tensor.consumers if wanted_by(node, tensor) is False}
    return [] if own and len(wide_readers) <= _OWN_READERS else list(_tail(division.output))


def _tail(normed: Tensor) -> Iterator[Node]:
    for op in ("Cast", "Mul", "Add"):
        if len(normed.consumers) != 1:
            return
        (node,) = normed.consumers
        if node.op == op and (op == "Cast" or any(each.stored is not None for each in node.reads)):
            yield node
            normed = node.output
