"""Who sees a tensor's values, which has to be known before they are scaled and the scale is made up for later."""

from __future__ import annotations

from gqa_fuser.graph.index import Node, Tensor


def value_readers(tensor: Tensor) -> set[Node] | None:
    """The nodes that read the values. None if a caller sees them too, or a node reads them twice.

    An If is no reader, since it only passes them on to the nodes of its branches.
    """
    nodes = {node.original for node in tensor.consumers if tensor in node.inputs and tensor in node.value_reads}
    return None if tensor.is_output or any(node.inputs.count(tensor) != 1 for node in nodes) else nodes
