"""The way from past and new keys and values to the two products: keys = repeat(concat(past, new))."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.facts.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import Arrangement, CacheSide, Selection
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.product import Product, Rows
from gqa_fuser.passes.attention.lift.selection import as_indices, select, tokens_of
from gqa_fuser.probe.audit import require_uniform


@dataclass(frozen=True)
class Appended:
    """One side of the cache. `indices` has, per step, the flat index in `new` of each [batch, KV head, token, size]."""

    new: Tensor
    indices: list[Array]
    cache: CacheSide


@dataclass(frozen=True)
class KeysAndValues:
    key: Appended
    value: Appended
    kv_heads: int
    key_scale: float
    dtype: int


def read_cache(context: Context, scores: Product, mixing: Product, rows: Rows) -> KeysAndValues:
    facts, operands = context.facts, (scores.right, mixing.right)
    sources = [_sources(context, operand, scaled=operand is scores.right) for operand in operands]
    pasts, news = [past for past, _ in sources], [new for _, new in sources]
    length = scores.size(context, scores.kept)
    if length != context.past + context.signature.new or any((past is None) != (context.past == 0) for past in pasts):
        found = "the keys and values are not the cache with the new tokens appended to it"
        raise Refuse(Code.CACHE_UPDATE, found, sees_padding=True)
    known = [past for past in pasts if past]
    presents = _presents(context, known, (scores.node, mixing.node)) if known else _copies_of(context, news)

    free = list(dict.fromkeys([*known, *news]))
    cut = context.evaluator.cut(context.scope, [*operands, *presents], free)
    require_uniform(cut)
    if any(facts.is_data(tensor) and tensor not in free for tensor in cut.fed):
        raise Refuse(Code.CACHE_UPDATE, "an output mixes this cache with other data")
    dtype = facts[news[1]].dtype
    if narrow := [node for node in cut.nodes if facts[node.output].dtype in HALVES - {dtype}]:
        raise Refuse(Code.PRECISION, f"'{narrow[0].label}' rounds keys or values to a narrower type")
    ones = {tensor: np.ones_like(context.numbered(tensor, context.steps[0])) for tensor in free}
    scale = float(context.evaluator.run(cut, context.steps[0], ones)[0].flat[0])

    starts: list[dict[Tensor, int]] = []
    read_bhtd: list[list[Array]] = [[], []]
    outputs: list[list[Array]] = []
    for step in context.steps:
        given: dict[Tensor, Array] = {}
        for tensor in free:
            given[tensor] = context.numbered(tensor, step, first=sum(array.size for array in given.values()))
        key, value, *rest = context.evaluator.run(cut, step, given)
        starts.append({tensor: int(array.flat[0]) for tensor, array in given.items()})
        read_bhtd[0].append(scores.right_heads(context, step, rows, as_indices(key, scale)).swapaxes(2, 3))
        read_bhtd[1].append(mixing.right_heads(context, step, rows, as_indices(value)))
        outputs.append(rest)
    kv_heads = _kv_heads([*read_bhtd[0], *read_bhtd[1]])

    sides = []
    for past, new, read in zip(pasts, news, read_bhtd, strict=True):
        all_bgtd = [array[:, :: rows.heads // kv_heads] for array in read]
        stored = _Stored(context, all_bgtd, starts)
        selection = stored.past(past) if past else None
        candidates = zip(presents, zip(*outputs, strict=True), strict=True)
        matches = [present for present, arrays in candidates if stored.is_in(arrays, selection)]
        standard = selection is None or stored.is_standard(selection)
        sides.append(Appended(new, stored.new(new), CacheSide(selection, next(iter(matches), None), standard)))
    if known:
        _require_complete(context, [side.cache for side in sides], presents)
    return KeysAndValues(sides[0], sides[1], kv_heads, scale, dtype)


def _sources(context: Context, operand: Tensor, scaled: bool) -> tuple[Tensor | None, Tensor]:
    """The past input, and the tensor that is appended to it."""

    def passable(node: Node) -> bool:
        return context.moves(node) or (scaled and bool(context.factor(node)))

    joined = context.cut_points(operand, passable)[-1]
    node = joined.producer
    if node and node.op == "Concat" and len(node.reads) == 2:
        past = context.cut_points(node.required(0), context.moves)[-1]
        if past in context.signature.pasts:
            return past, node.required(1)
    return None, joined


def _presents(context: Context, pasts: list[Tensor], products: Sequence[Node]) -> list[Tensor]:
    """The outputs that the pasts are copied to. Raises if anything else reads the cache."""
    reached, pending = dict.fromkeys(pasts), list(pasts)
    while pending:
        for node in context.users(pending.pop()):
            if node in products or context.scope.path[: len(node.scope.path)] != node.scope.path:
                continue
            if not (context.moves(node) or context.factor(node)):
                raise Refuse(Code.SHARED_KV, f"the cache '{pasts[0].name}' is also read by '{node.label}'")
            fresh = [tensor for tensor in node.outputs if tensor and tensor not in reached]
            reached |= dict.fromkeys(fresh)
            pending += fresh
    return [tensor for tensor in reached if tensor.is_output]


def _copies_of(context: Context, news: list[Tensor]) -> list[Tensor]:
    """Without a past: the outputs that may hold the keys or values."""
    outputs = [tensor for tensor in dict.fromkeys(context.scope.outputs) if context.facts.is_data(tensor)]
    origins = context.once("origins", lambda: {t: context.cut_points(t, context.moves)[-1] for t in outputs})
    return [tensor for tensor, origin in origins.items() if origin in news and tensor.scope is context.scope]


def _kv_heads(arrays_bhtd: list[Array]) -> int:
    heads = arrays_bhtd[0].shape[1]
    count = len(np.unique(arrays_bhtd[0][0, :, 0, 0]))
    for array in arrays_bhtd:
        if heads % count or not np.array_equal(array, array[:, :: heads // count].repeat(heads // count, axis=1)):
            order = np.unique(array[0, :, 0, 0], return_inverse=True)[1].tolist()
            raise Refuse(Code.HEAD_MAPPING, f"the query heads read the KV heads in the order {order[:32]}")
    return count


@dataclass(frozen=True)
class _Stored:
    """What attention reads of one side of the cache, as numbers that identify the elements of the free tensors."""

    context: Context
    all_bgtd: list[Array]
    starts: list[dict[Tensor, int]]

    def new(self, tensor: Tensor) -> list[Array]:
        return self._part(tensor, is_past=False)

    def past(self, tensor: Tensor) -> Selection:
        return select(self.context, tensor, [tokens_of(each) for each in self._part(tensor, is_past=True)])

    def _part(self, tensor: Tensor, is_past: bool) -> list[Array]:
        parts = []
        for step, array, starts in zip(self.context.steps, self.all_bgtd, self.starts, strict=True):
            part = (array[:, :, : step.past] if is_past else array[:, :, step.past :]) - starts[tensor]
            if part.min() < 0 or part.max() >= np.prod(step.shape(self.context.dims(tensor))):
                raise Refuse(Code.LAYOUT, "the new tokens do not follow the past ones")
            parts.append(part)
        return parts

    def is_standard(self, past: Selection) -> bool:
        _, heads, _, size = self.all_bgtd[0].shape
        dims = self.context.dims(past.tensor)
        in_order = past.arrangement in (
            Arrangement(1, heads, size),
            Arrangement(1, 1, heads * size) if heads == 1 else None,
        )
        return in_order and past.is_whole and dims == (self.context.signature.batch, heads, self.context.past, size)

    def is_in(self, arrays: Sequence[Array], past: Selection | None) -> bool:
        """Whether an output holds it all, laid out like the past."""
        for array, wanted in zip(arrays, self.all_bgtd, strict=True):
            if past is None:
                if not np.array_equal(array, wanted):
                    return False
            elif array.size != wanted.shape[0] * wanted.shape[2] * past.arrangement.width or not np.array_equal(
                past.arrangement.tokens(array, len(wanted))[:, :, past.columns], tokens_of(wanted)
            ):
                return False
        return True


def _require_complete(context: Context, caches: list[CacheSide], presents: list[Tensor]) -> None:
    """Each output that is made from the cache must be rebuilt in full from the operator's presents."""
    for present in presents:
        parts = [cache.past for cache in caches if cache.present is present and cache.past]
        columns = sorted(column for part in parts for column in part.columns)
        if not parts or columns != list(range(parts[0].arrangement.width)) or len({part.tensor for part in parts}) > 1:
            raise Refuse(Code.CACHE_UPDATE, f"the output '{present.name}' is not the cache as attention reads it")
        past = parts[0].tensor
        dims = list(context.dims(past))
        dims[context.signature.pasts[past]] += context.signature.new
        if tuple(dims) != context.dims(present):
            raise Refuse(Code.CACHE_UPDATE, f"the output '{present.name}' has another shape than its past")
