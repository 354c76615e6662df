"""The input positions of each fused attention operator, for analyses that follow values through it."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.runtime.gqa import SLOTS


@dataclass(frozen=True)
class AttentionOp:
    """Positions among the node's inputs. The query is always the first, and the presents follow the first output."""

    keys: tuple[int, ...]  # keys and values; if empty, they come out of the first input too
    pasts: tuple[int, ...]
    time_axis: int = 2  # the token axis of the pasts
    positions: int | None = None
    filled: int | None = None  # the input that says how many of each row's keys are in use
    projects: bool = False  # whether it applies weights to its first input


ATTENTION = {
    "Attention": AttentionOp(keys=(1, 2), pasts=(4, 5), filled=6),
    MS + "Attention": AttentionOp(keys=(), pasts=(4,), time_axis=3, projects=True),
    MS + "QAttention": AttentionOp(keys=(), pasts=(8,), time_axis=3, projects=True),
    MS + "MultiHeadAttention": AttentionOp(keys=(1, 2), pasts=(6, 7)),
    MS + "DecoderMaskedMultiHeadAttention": AttentionOp(keys=(1, 2), pasts=(5, 6)),
    GQA: AttentionOp(
        keys=(SLOTS.index("key"), SLOTS.index("value")),
        pasts=(SLOTS.index("past_key"), SLOTS.index("past_value")),
        positions=SLOTS.index("position_ids"),
    ),
}


def is_attention_op(node: Node) -> bool:
    """True for any fused softmax attention operator, even one that is not in the table and so cannot be read."""
    return node.proto.op_type.endswith("Attention") and node.proto.op_type != "LinearAttention"


def cache_slots(node: Node) -> list[tuple[Tensor, Tensor | None]]:
    """Each past that a fused attention node is given, with its present. Empty for any other node."""
    if node.op not in ATTENTION:
        return []
    pairs = []
    for output, slot in enumerate(ATTENTION[node.op].pasts, start=1):
        past = node.input(slot)
        if past:
            pairs.append((past, node.outputs[output] if output < len(node.outputs) else None))
    return pairs
