"""What a target would do wrong with the GroupQueryAttention nodes that a model has."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.ort.marks import OLD_WINDOW, STAMP, is_marked, window_of
from gqa_fuser.ort.releases import WINDOW_INCLUDES_SELF
from gqa_fuser.ort.targets import CPU
from gqa_fuser.passes.attention.lower.plan import DTYPES
from gqa_fuser.passes.attention.settings import Kernel
from gqa_fuser.report import Hazard

_INPUTS = {"position_ids": 9, "attention_bias": 10, "head_sink": 11, "qk_norm": 14, "query_seqlens": 16}
# The schema limits the number of inputs, and counts empty ones.
_INPUT_COUNTS = {(1, 22): 9, (1, 23): 11, (1, 25): 12, (1, 28): 14, (1, 32): 16}


def find_hazards(facts: Facts, kernel: Kernel) -> dict[Node, list[Hazard]]:
    nodes = [node for scope in facts.index.main.walk() for node in scope.originals() if node.op == GQA]
    return {node: found for node in nodes if (found := list(_hazards(facts, node, kernel)))}


def _hazards(facts: Facts, node: Node, kernel: Kernel) -> Iterator[Hazard]:
    for feature in _features(facts, node):
        if not kernel.can(feature) and (feature, kernel.target) != ("bfloat16", CPU):
            yield Hazard(node.label, feature, kernel.status(feature), kernel.why_not(feature))
    version = kernel.version
    allowed = next((count for release, count in _INPUT_COUNTS.items() if version and version < release), 17)
    if len(node.inputs) > allowed:
        yield Hazard(node.label, "operator", "error", f"this release takes {allowed} inputs, empty ones included")
    either = str(node.proto.doc_string).startswith(STAMP) and node.input(10) is not None
    old = bool(version and version < WINDOW_INCLUDES_SELF)
    if window_of(node.proto) and not either and is_marked(node.proto, OLD_WINDOW) != old:
        yield Hazard(node.label, "window", "wrong", "local_window_size is off by one: its meaning changed in 1.24")


def _features(facts: Facts, node: Node) -> Iterator[str]:
    dtype, size = facts[node.output].dtype, (facts[node.output].shape or [None])[-1]
    rotates, table = bool(node.get("do_rotary")), node.input(7)
    turned = table and (facts[table].shape or [None])[-1]
    partial = isinstance(size, int) and isinstance(turned, int) and 2 * turned * node.get("num_heads", 1) < size
    before = [t.producer for t in node.inputs[:2] if t and t.producer]
    rotaries = [each for each in (n.origin or n for n in before) if each.op == MS + "RotaryEmbedding"]
    used = {
        DTYPES.get(dtype, "operator"): True,
        "packed_qkv": node.input(1) is None,
        "do_rotary": rotates,
        "do_rotary_padded": rotates and facts.signature.batch != 1 and facts.signature.mask,
        "do_rotary_interleaved": rotates and node.get("rotary_interleaved"),
        "do_rotary_partial": rotates and partial,
        "rotary_node": rotaries,
        "rotary_node_partial": any(each.get("rotary_embedding_dim") for each in rotaries),
        "window": window_of(node.proto),
        "softcap": node.get("softcap"),
        "non_causal": node.get("causal") == 0,
        "no_past": node.input(3) is None,
    } | {feature: node.input(position) for feature, position in _INPUTS.items()}
    return (feature for feature, present in used.items() if present)
