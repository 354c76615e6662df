"""Recognise a layer's KV cache and its head grouping: keys = repeat_kv(concat(past, new)).

Every element of the past and the new tensors is given a number of its own. The numbers that arrive at the two products
and at the outputs show the layouts, and which KV head each query head reads.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.lift.cache_layout import Appended, Reading, StaticSide, read_side, require_rebuildable
from gqa_fuser.lift.cache_sources import Sources, find_sources, follow_pasts, outputs_from_news
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.product import Product, Rows
from gqa_fuser.lift.selection import as_indices
from gqa_fuser.probe.audited import CACHE
from gqa_fuser.probe.step import Step

_logger = logging.getLogger(__name__)

_MAX_HEADS_SHOWN = 32  # keeps a refusal to one line


@dataclass(frozen=True)
class KeysAndValues:
    key: Appended
    value: Appended
    kv_heads: int
    key_scale: float  # applied to the keys after they are stored
    dtype: int
    other_readers: frozenset[Node]


@dataclass(frozen=True)
class _CacheRun:
    """Where the element numbers arrive, at one step."""

    step: Step
    starts: dict[Tensor, int]
    keys_bhtd: Array
    values_bhtd: Array
    outputs: dict[Tensor, Array]

    def reading(self, read_bhtd: Array, group: int) -> Reading:
        """The observation of the keys or of the values, given that `group` query heads share each KV head."""
        return Reading(self.step, self.starts, read_bhtd[:, ::group], self.outputs)


def read_cache(context: Context, scoring: Product, mixing: Product, rows: Rows) -> KeysAndValues:
    """Recognise keys = key_scale * repeat_kv(concat(past, new)), and the same without a scale for the values."""
    keys = find_sources(context, scoring.right.tensor, scaled=True)
    values = find_sources(context, mixing.right.tensor, scaled=mixing.right.tensor is scoring.right.tensor)
    _require_appended(context, scoring, keys, values)
    dtype = context.facts[values.new].dtype

    probe = _CacheProbe(context, scoring, mixing, keys, values)
    probe.require_precision(dtype)
    key_scale = probe.key_scale()
    runs = [probe.run(step, rows, key_scale) for step in context.steps]
    kv_heads = _count_kv_heads(runs)
    group = rows.heads // kv_heads
    key = probe.read(keys, [run.reading(run.keys_bhtd, group) for run in runs])
    value = probe.read(values, [run.reading(run.values_bhtd, group) for run in runs])
    for present in probe.presents if keys.past else ():
        require_rebuildable(context, present, (key.cache, value.cache))
    _trace("keys", key, kv_heads)
    _trace("values", value, kv_heads)
    return KeysAndValues(key, value, kv_heads, key_scale, dtype, probe.other_readers)


def _require_appended(context: Context, scoring: Product, keys: Sources, values: Sources) -> None:
    has_past = context.past != 0
    keys_count = scoring.size(context, scoring.kept)
    all_tokens = keys.state.length if keys.state and keys.is_static else context.past + context.signature.new
    if not has_past and isinstance(keys_count, int) and not isinstance(context.signature.new, int):
        raise Refuse(Code.LAYOUT, f"the number of keys is fixed at {keys_count}, though that of the tokens is not")
    pasts_fit = all((side.past is not None) == has_past for side in (keys, values))
    kinds = {side.state.kind if side.state else None for side in (keys, values)}
    if keys_count != all_tokens or not pasts_fit or len(kinds) > 1:
        found = "the keys and values are not the cache with the new tokens appended to it"
        raise Refuse(Code.CACHE_UPDATE, found)


class _CacheProbe:
    """Runs the part of the graph from the past and new keys and values to the two products and the presents."""

    def __init__(self, context: Context, scoring: Product, mixing: Product, keys: Sources, values: Sources) -> None:
        self._context = context
        self._scoring = scoring
        self._mixing = mixing
        sides = (keys, values)
        pasts = [side.past for side in sides if side.past]
        news = [keys.new, values.new]
        self._static = {side: StaticSide(context, side) for side in sides if side.is_static}
        self.other_readers: frozenset[Node] = frozenset()
        if pasts:
            updates = [side.update for side in sides if side.update]
            reach = follow_pasts(context, pasts, (scoring.node, mixing.node), updates)
            inner = [side.inner_present for side in sides if side.inner_present]
            self.presents = list(dict.fromkeys(inner)) or reach.outputs
            self.other_readers = reach.other_products
        else:
            self.presents = outputs_from_news(context, news)
        self._free = list(dict.fromkeys([*pasts, *news]))
        indices = [side.write.indices for side in self._static.values() if side.write.indices]
        outputs = [scoring.right.tensor, mixing.right.tensor, *self.presents]
        self._probe = context.probe(CACHE, outputs, [*self._free, *indices])
        for side in self._static.values():
            side.require_slots_alike(self._probe.cut.nodes)

    def read(self, side: Sources, readings: Sequence[Reading]) -> Appended:
        if side in self._static:
            return self._static[side].read(readings)
        return read_side(self._context, side, readings)

    def require_precision(self, dtype: int) -> None:
        facts = self._context.facts
        for node in self._probe.cut.nodes:
            if facts[node.output].dtype in HALVES - {dtype}:
                raise Refuse(Code.PRECISION, f"'{node.label}' rounds keys or values to a narrower type")

    def key_scale(self) -> float:
        context = self._context
        step = context.steps[0]
        ones = {tensor: np.ones(step.shape(context.dims(tensor)), np.float32) for tensor in self._free}
        keys, *_ = self._probe.run(step, ones | self._indices(step))
        return float(keys.flat[0])

    def run(self, step: Step, rows: Rows, key_scale: float) -> _CacheRun:
        context = self._context
        static = {side.past: own for side, own in self._static.items()}
        given = self._indices(step)
        starts = {}
        count = 0
        for tensor in self._free:
            starts[tensor] = count
            given[tensor] = (
                static[tensor].numbered(step, count) if tensor in static else context.numbered(tensor, step, count)
            )
            count = int(given[tensor].max(initial=count - 1)) + 1
        keys, values, *presents = self._probe.run(step, given)
        numbered = StaticSide.numbered_slots(step) if static else slice(None)
        keys_bhtd = self._scoring.right_heads(context, step, rows, keys).swapaxes(2, 3)[:, :, numbered]
        values_bhtd = self._mixing.right_heads(context, step, rows, values)[:, :, numbered]
        outputs = dict(zip(self.presents, presents, strict=True))
        return _CacheRun(step, starts, as_indices(keys_bhtd, key_scale), as_indices(values_bhtd), outputs)

    def _indices(self, step: Step) -> dict[Tensor, Array]:
        return {side.write.indices: side.indices(step) for side in self._static.values() if side.write.indices}


def _count_kv_heads(runs: Sequence[_CacheRun]) -> int:
    """The number of KV heads. Refuses unless query head h reads KV head h // (heads / KV heads)."""
    keys = [run.keys_bhtd for run in runs]
    values = [run.values_bhtd for run in runs]
    kv_heads = len(np.unique(keys[0][0, :, 0, 0]))
    for read_bhtd in keys + values:
        if not _neighbours_share(read_bhtd, kv_heads):
            _, order = np.unique(read_bhtd[0, :, 0, 0], return_inverse=True)
            shown = order[:_MAX_HEADS_SHOWN].tolist()
            raise Refuse(Code.HEAD_MAPPING, f"the query heads read the KV heads in the order {shown}")
    return kv_heads


def _neighbours_share(read_bhtd: Array, kv_heads: int) -> bool:
    group, remainder = divmod(read_bhtd.shape[1], kv_heads)
    if remainder:
        return False
    return np.array_equal(read_bhtd, read_bhtd[:, ::group].repeat(group, axis=1))


def _trace(what: str, side: Appended, kv_heads: int) -> None:
    cache = side.cache
    _logger.debug(
        "cache: %s in %d heads, past %r + new %r -> present %r, %s layout",
        what,
        kv_heads,
        cache.past.tensor.name if cache.past else None,
        side.new.name,
        cache.present.name if cache.present else None,
        "standard" if cache.standard else "unusual",
    )
