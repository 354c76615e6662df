"""The type of the cache and of the GroupQueryAttention nodes, which go together.

Q, K and V pass through the node in its own type, and CUDA has no float32 kernel for it. If they are outside float16's
range, they are multiplied by powers of two, which rounds nothing. Attention is linear in V, and Q and K get inverse
factors, so the scores stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, MOVES
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.settings import CacheSharing, Settings
from gqa_fuser.quantization.exclusion import is_excluded
from gqa_fuser.quantization.half_advice import bfloat16_advice
from gqa_fuser.quantization.half_bounds import split_heads
from gqa_fuser.quantization.half_constants import power_of_two_below
from gqa_fuser.quantization.half_interface import sources_of
from gqa_fuser.quantization.half_ranges import LARGEST, MARGIN, Ranges, Room
from gqa_fuser.runtime.attention_ops import cache_slots
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.targets import Feature


@dataclass(frozen=True)
class Factors:
    """What a node's keys and values are multiplied by. Its queries and its result are divided by them."""

    key: float
    value: float

    def of_inputs(self, node: Node, facts: Facts) -> list[Array]:
        """One for each of the node's first inputs. Where Q, K and V are packed, it has a number for each channel."""
        gqa = Gqa.read(node)
        factors = np.array([1 / self.key, self.key, self.value], np.float32)
        if not gqa.is_packed:
            return [np.array(each) for each in factors]
        heads = np.array([gqa.num_heads, gqa.kv_num_heads, gqa.kv_num_heads])
        return [np.repeat(factors, heads * (facts[node.required(0)].dims[-1] // heads.sum()))]


@dataclass(frozen=True)
class AttentionPlan:
    why_wide: str | None = None  # the reason why the cache stays in float32, as a clause
    half_nodes: frozenset[Node] = frozenset()
    factors: Mapping[Node, Factors] = field(default_factory=dict)


def plan_attention(
    facts: Facts, layers: Sequence[Node], caches: frozenset[Tensor], ranges: Ranges | None, settings: Settings
) -> AttentionPlan:
    """`layers` are the float32 nodes. Without `ranges`, the half type has float32's. Raises UsageError."""
    has_float32 = settings.kernel.can(Feature.FLOAT32)
    why_wide = _why_wide(facts, layers, caches, ranges, settings)
    if why_wide and has_float32:
        return AttentionPlan(why_wide)
    misfits = [node for node in layers if ranges and any(_is_at_risk(room) for room in _rooms(node, ranges))]
    if not (ranges and misfits):
        return AttentionPlan(why_wide, frozenset(layers))
    # A rescaled cache means something only to this graph. So where float32 will do, any caller gets that.
    is_its_own = settings.cache_sharing is CacheSharing.ALONE and not why_wide
    may_rescale = not caches or (is_its_own and not (has_float32 and settings.caller.is_unknown))
    factors = _factors(facts, misfits, ranges) if may_rescale else None
    if factors is not None:
        return AttentionPlan(None, frozenset(layers), factors)
    why = _trouble(misfits[0], ranges)
    if has_float32:
        return AttentionPlan(why)
    was_not_run = not (settings.options.calibrate or _is_measured(misfits[0], ranges))
    remedy = ("Leave out --no-calibrate" if was_not_run else "Choose another --target") + bfloat16_advice(settings)
    raise UsageError(
        f"The model cannot be given float16: {why}. It cannot be rescaled in this graph, and attention has no "
        f"float32 kernel on {settings.kernel.target.name}. {remedy}."
    )


def _why_wide(
    facts: Facts, layers: Sequence[Node], caches: frozenset[Tensor], ranges: Ranges | None, settings: Settings
) -> str | None:
    """Why the cache should stay in float32, whatever Q, K and V are."""
    if caches and settings.cache_sharing is CacheSharing.KEEPS_TYPE:
        return "a graph that shares it has float32. Convert both together, by giving their folder"
    has_float32 = settings.kernel.can(Feature.FLOAT32)
    if has_float32 and layers and all(is_excluded(kept_wide(settings), node) for node in layers):
        return "--exclude names every layer"
    if ranges is None:
        return None
    for node in layers if has_float32 else ():  # the kernels that lack float32 compute the scores in it
        if (scores := _largest_score(node, ranges)) > LARGEST:
            return f"the scores of '{node.label}' may reach {scores:.2g}"
    for cache in (each for each in facts.index.main.outputs if each in caches):
        for source in sources_of(cache):
            is_fused = source.producer is not None and source.producer.op == GQA
            if not is_fused and source.producer and is_outside(source, ranges):
                return f"'{cache.name}' {describe(ranges.room(source))}"
    return None


def kept_wide(settings: Settings) -> Sequence[str]:
    """The globs of --exclude. Beside quantized weights they name what is not quantized, which is half like the rest."""
    return () if settings.weight_bits else settings.options.exclude


def is_outside(tensor: Tensor, ranges: Ranges) -> bool:
    """For an input or output, whose type other programs go by. Any sample counts, and a bound only without one."""
    room = ranges.room(tensor, with_masks=False)
    return room.is_outside or not (room.is_proven or ranges.is_measured(tensor))


def describe(room: Room) -> str:
    """What is wrong with a tensor's range, as a predicate."""
    if room.is_too_small:
        return f"is at most {room.found:.2g}"
    return f"reaches {room.found:.2g}" if room.is_too_large else "is not proven to fit"


def _operands(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs[:3] if tensor]


def _is_measured(node: Node, ranges: Ranges) -> bool:
    return all(map(ranges.is_measured, _operands(node)))


def _rooms(node: Node, ranges: Ranges) -> list[Room]:
    """Those of Q, K and V."""
    gqa = Gqa.read(node)
    is_proven = all(ranges.room(each).is_proven or ranges.is_measured(each) for each in _operands(node))
    rooms = []
    for sampled, reach in zip(
        split_heads(gqa, ranges.sampled_channels), split_heads(gqa, ranges.reach_of_channels), strict=True
    ):
        rooms.append(Room.of(float(sampled.max()), float(reach.max()), is_proven))
    return rooms


def _is_at_risk(room: Room) -> bool:
    return room.is_outside or not room.is_proven


def _trouble(node: Node, ranges: Ranges) -> str:
    rooms = dict(zip("QKV", _rooms(node, ranges), strict=True))
    letter = next(letter for letter, room in rooms.items() if _is_at_risk(room))
    return f"{letter} of '{node.label}' {describe(rooms[letter])}"


def _largest_score(node: Node, ranges: Ranges) -> float:
    gqa = Gqa.read(node)
    query_hd, key_gd, _ = split_heads(gqa, ranges.sampled_channels)
    return 0.0 if gqa.q_norm_weight else largest_score(query_hd, key_gd, gqa.scale)


def largest_score(query_hd: Array, key_gd: Array, scale: float) -> float:
    """A bound on the scaled products, from each channel's peak. It goes by lengths, which a rotary does not change."""
    query_h, key_g = np.linalg.norm(query_hd, axis=1), np.linalg.norm(key_gd, axis=1)
    products = query_h.reshape(math.gcd(len(query_h), len(key_g)), -1).max(axis=1) * key_g
    return float(products.max() * (scale or query_hd.shape[1] ** -0.5))


def _factors(facts: Facts, misfits: Sequence[Node], ranges: Ranges) -> dict[Node, Factors] | None:
    """None if some node cannot be rescaled. Nodes that write one cache, in two branches, get the same factors."""
    factors: dict[Node, Factors] = {}
    for node in misfits:
        group = _writers_of_its_cache(facts, node)
        if group is None or not all(_can_be_rescaled(facts, each, ranges) for each in group):
            return None
        query, key, value = (
            max(rooms, key=lambda room: room.needed)
            for rooms in zip(*(_rooms(each, ranges) for each in group), strict=True)
        )
        own = Factors(_balancing(query, key), _fitting(value))
        if max(query.needed / own.key, key.needed * own.key) > LARGEST:
            return None
        factors |= dict.fromkeys(group, own)
    return factors


def _balancing(query: Room, key: Room) -> float:
    """The factor that makes the keys about as large as the queries, which are divided by it."""
    needs_one = (query.is_outside or key.is_outside) and query.needed and key.needed
    return power_of_two_below(math.sqrt(2 * query.needed / key.needed)) if needs_one else 1.0


def _fitting(room: Room) -> float:
    return power_of_two_below(LARGEST / MARGIN / room.needed) if room.is_outside else 1.0


def _can_be_rescaled(facts: Facts, node: Node, ranges: Ranges) -> bool:
    gqa = Gqa.read(node)
    *_, width = (None, *(facts[node.required(0)].shape or ()))
    is_plain = not (gqa.has_quantized_cache or gqa.q_norm_weight or gqa.k_norm_weight)
    return is_plain and isinstance(width, int) and _is_measured(node, ranges)


def _writers_of_its_cache(facts: Facts, node: Node) -> set[Node] | None:
    """The nodes that write this one's cache. None if others read or write it, or the graph does not take it back."""
    own = [present for present in node.outputs[1:] if present]
    outputs = set(facts.index.main.outputs) & set(reachable(own, _copies))
    producers = {source.producer for output in outputs for source in sources_of(output)} | {node}
    group = {each for each in producers if each and each.op == GQA}
    pasts = [state.input for state in facts.signature.states if state.output in outputs]
    if group != producers or len(pasts) != len(outputs):
        return None
    presents = [present for each in group for present in each.outputs[1:] if present]
    holders = set(reachable([*pasts, *presents], _copies))
    for tensor in holders:
        for reader in tensor.consumers:
            is_its_past = reader in group and any(tensor is past for past, _ in cache_slots(reader))
            if tensor in reader.value_reads and not (reader.op in MOVES or reader.op == "If" or is_its_past):
                return None
    given = [past for each in group for past, _ in cache_slots(each) if facts.is_data(past)]
    return group if holders.issuperset(given) else None


def _copies(tensor: Tensor) -> Iterator[Tensor | None]:
    owner = tensor.scope.owner
    if owner and owner.op == "If":
        yield from (outer for outer, inner in zip(owner.outputs, tensor.scope.outputs, strict=True) if inner is tensor)
    for node in tensor.consumers:
        if node.op in MOVES and tensor in node.value_reads:
            yield from node.outputs
