"""What a target would do wrong with the GroupQueryAttention nodes that a model has."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.gqa import is_borrowing
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.lower.plan import DTYPES
from gqa_fuser.report import Hazard
from gqa_fuser.runtime.fused_nodes import gqa_nodes
from gqa_fuser.runtime.gqa import Gqa, has_old_window, most_inputs
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.targets import Feature


def find_hazards(facts: Facts, kernel: Kernel, captured: bool) -> dict[Node, list[Hazard]]:
    return {node: list(_hazards(facts, node, kernel, captured)) for node in gqa_nodes(facts.index)}


def _hazards(facts: Facts, node: Node, kernel: Kernel, captured: bool) -> Iterator[Hazard]:
    gqa = Gqa.read(node)
    under_capture = [Feature.CAPTURED_WINDOW] if captured and gqa.local_window_size > 0 else []
    for feature in (*_features(facts, node, gqa), *under_capture):
        if not kernel.accepts(feature):
            yield Hazard(node.label, feature.value, kernel.status(feature), kernel.why_not(feature))
    allowed = most_inputs(kernel.version)
    if len(node.inputs) > allowed:
        message = f"this release takes {allowed} inputs, empty ones included"
        yield Hazard(node.label, Feature.OPERATOR.value, "error", message)
    if _is_off_by_one(facts, node, gqa, kernel):
        message = "local_window_size is off by one: its meaning changed in 1.24"
        yield Hazard(node.label, Feature.WINDOW.value, "wrong", message)


def _is_off_by_one(facts: Facts, node: Node, gqa: Gqa[Tensor], kernel: Kernel) -> bool:
    if not facts.fused.keys_seen(node):
        return False
    if node in facts.fused.layers and gqa.attention_bias:  # our bias has the window too, so either meaning is right
        return False
    return facts.fused.has(node, Trait.OLD_WINDOW) != has_old_window(kernel.version)


def _features(facts: Facts, node: Node, gqa: Gqa[Tensor]) -> Iterator[Feature]:
    dtype = facts[node.output].dtype
    if dtype in DTYPES:
        yield DTYPES[dtype]
    is_padded = facts.signature.mask is not None and facts.signature.batch != 1
    borrows = is_borrowing(facts, gqa)
    yield from gqa.features(
        partial_rotary=_turns_part_of_each_head(facts, node, gqa), padded=is_padded, borrowed=borrows
    )
    if borrows and not any(node.outputs[1:]):
        yield Feature.BORROWED_NO_PRESENT
    if facts.fused.has(node, Trait.STATIC):
        yield Feature.STATIC_CACHE
    before = [tensor.producer.original for tensor in (gqa.query, gqa.key) if tensor and tensor.producer]
    rotaries = [each for each in before if each.op == MS + "RotaryEmbedding"]
    if rotaries:
        yield Feature.ROTARY_NODE
    if any(each.get("rotary_embedding_dim") for each in rotaries):
        yield Feature.ROTARY_NODE_PARTIAL


def _turns_part_of_each_head(facts: Facts, node: Node, gqa: Gqa[Tensor]) -> bool:
    width = _last_dim(facts, node.output)
    pairs = _last_dim(facts, gqa.cos_cache)
    return width is not None and pairs is not None and 2 * pairs * gqa.num_heads < width


def _last_dim(facts: Facts, tensor: Tensor | None) -> int | None:
    shape = facts[tensor].shape if tensor else None
    return shape[-1] if shape and isinstance(shape[-1], int) else None
