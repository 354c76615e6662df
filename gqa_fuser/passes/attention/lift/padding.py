"""Whether anything after a layer reads its padded tokens.

The operator gives padded tokens other values than the original did. That is harmless until a later node mixes them
into other tokens: attention that ignores the mask, a convolution along the sequence, a mean over it, a reshape that
scrambles it.
"""

from __future__ import annotations

from collections.abc import Mapping

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import NEW
from gqa_fuser.facts.size import Size, symbols
from gqa_fuser.facts.tensor_info import FLOATS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import PRODUCTS

_SEQUENTIAL = ("Conv", "Pool", "Scan", "Loop", "LSTM", "GRU", "RNN", "LinearAttention")


def readers_of_padding(facts: Facts, contexts: list[Tensor], hides: Mapping[Node, bool]) -> dict[Tensor, Node]:
    """For each of `contexts` whose padded tokens matter, a node that reads them.

    `hides` says of each attention anchor whether its mask hides padding.
    """
    readers: dict[Tensor, Node] = {}
    for node in reversed(facts.index.nodes()):
        later = next((readers[tensor] for tensor in node.outputs if tensor in readers), None)
        if later and node.op in ("Mul", "Where") and any(_is_mask(facts, tensor) for tensor in node.reads):
            later = None
        mixes = not hides[node] if node in hides else _mixes_tokens(facts, node)
        if reader := node if mixes else later:
            readers |= dict.fromkeys(facts.data_inputs(node), reader)
    return {tensor: readers[tensor] for tensor in contexts if tensor in readers}


def applies_mask(facts: Facts, anchor: Node) -> bool:
    """For a layer that could not be lifted: whether the model's mask goes into its scores."""
    nodes = {anchor}
    for _ in range(16):
        if any(_is_mask(facts, tensor) for node in nodes for tensor in node.reads):
            return True
        nodes = {t.producer for n in nodes if n.op not in PRODUCTS for t in facts.data_inputs(n) if t.producer}
    return False


def _is_mask(facts: Facts, tensor: Tensor) -> bool:
    return not facts.is_data(tensor) and facts.signature.mask in facts.reads(tensor)


def _mixes_tokens(facts: Facts, node: Node) -> bool:
    data = facts.data_inputs(node)
    if not data or not any(node.outputs) or facts[node.output].dtype not in FLOATS | {0}:
        return False
    before, after = (_token_axes(facts, tensor) for tensor in (data[0], node.output))
    if any(word in node.proto.op_type for word in _SEQUENTIAL):
        return True
    if len(before) > 1:  # attention scores
        return False
    if node.op.startswith("Reduce") or node.op in PRODUCTS:
        return bool(before) and not after and facts[node.output].is_sized
    if node.op == "Reshape":
        old, new = (_memory_order(facts, tensor) for tensor in (data[0], node.output))
        return bool(old and new and old != new)
    rank = len(facts[node.output].shape or ()) or 1
    if node.op == "Slice":
        return any(step != 1 and axis % rank in before for axis, _, _, step in facts.slices(node))
    if node.op in ("CumSum", "Softmax"):
        axis = facts.scalar(node.required(1)) if node.op == "CumSum" else node.get("axis", -1)
        return axis is not None and int(axis) % rank in before
    if node.op == "Pad":
        return any(facts[node.output].dims[axis] != facts[data[0]].dims[axis] for axis in set(before) & set(after))
    # Appending to a cache is not mixing. Shifting the sequence by joining something else to it is.
    shifts = node.op == "Concat" and node.get("axis", 0) % rank in after and rank == 3
    return shifts and not any(tensor in facts.signature.caches for tensor in node.reads)


def _memory_order(facts: Facts, tensor: Tensor) -> list[Size] | None:
    """The batch and token axes, between the products of the others. None if an axis may hold both kinds."""
    order: list[Size] = [1]
    for dim in facts[tensor].shape or [None]:
        if isinstance(dim, int):
            order[-1] *= dim
        elif dim is not None and dim in (facts.signature.batch, facts.signature.new):
            order += [dim, 1]
        else:
            return None
    return order


def _token_axes(facts: Facts, tensor: Tensor) -> list[int]:
    return [axis for axis, dim in enumerate(facts[tensor].shape or ()) if dim is not None and NEW in symbols(dim)]
