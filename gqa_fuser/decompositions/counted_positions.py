"""The positions of a model that was written for a counted mask, whose zeros at the end of a row are spare room.

Where RoPE is applied outside the operator, such a model computes its positions for that kind of mask. They are
computed again here as the export had them.
"""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.decompositions.gqa_lengths import reaches_past_the_lengths
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.probe.step import Positions


def find_counted_positions(facts: Facts) -> list[Tensor]:
    """The tensors that are computed from a counted mask, and that select the rows of a RoPE table."""
    signature = facts.signature
    if not (facts.fusion and facts.fusion.is_counted and signature.mask):
        return []
    rows = [node.required(1) for node in facts.index.nodes() if _looks_up_angles(facts, node)]
    has_one_a_token = [tensor for tensor in rows if facts[tensor].shape == (signature.batch, signature.new)]
    from_the_mask = [tensor for tensor in dict.fromkeys(has_one_a_token) if signature.mask in facts.reads(tensor)]
    return [tensor for tensor in from_the_mask if not _follows_a_layer(tensor)]


def _sources(tensor: Tensor) -> list[Tensor]:
    return tensor.producer.value_reads if tensor.producer else []


def _follows_a_layer(indices: Tensor) -> bool:
    """Every activation after a layer depends on the mask, and so does the expert that a router chooses by it."""
    return any(each.producer and each.producer.original.op == GQA for each in reachable([indices], _sources))


def _looks_up_angles(facts: Facts, node: Node) -> bool:
    if node.op != "Gather":
        return node.op == MS + "RotaryEmbedding"
    table = node.required(0)
    return table.stored is not None and facts[table].dtype in FLOATS and len(table.stored.dims) == 2


def restore_positions(inputs: StepInputs, positions: Tensor) -> None:
    """Adds nodes that take over the tensor."""
    restored = inputs.positions_bs(_kind(inputs.facts, positions), padded=True)
    inputs.b.node("Identity", [restored], [positions.name])


def _kind(facts: Facts, positions: Tensor) -> Positions:
    """Whether the export numbered its positions by cache slot or by unpadded token.

    Only a count of tokens has a forward CumSum. With static shapes both are computed alike, so the annotations have
    to tell.
    """
    assert facts.fusion
    if facts.fusion.static_shapes:
        return "slots" if facts.fusion.has(Trait.POSITIONS_COUNT_PADDING) else "tokens"
    nodes = filter(None, (each.producer for each in reachable([positions], _sources)))
    has_sum = any(node.op == "CumSum" and not node.get("reverse") for node in nodes)
    return "tokens" if has_sum else "slots"


def why_only_counted(facts: Facts) -> str | None:
    """Why a model that was written for counted masks cannot be given any other. Call it before any decomposition."""
    mask = facts.signature.mask
    if not (facts.fusion and facts.fusion.is_counted and mask):
        return None
    if not reaches_past_the_lengths(mask, by_shape=False, ending_at=find_counted_positions(facts)):
        return None
    return (
        "it was written for onnxruntime-genai's masks, and nodes that gqa-fuser does not recognise read them. Use "
        "--layout genai again, or the original export"
    )
