"""Recognise multi-head latent attention (MLA), whose cache holds one short row for each token.

Keys and values are projected from all the rows at every step. That projection is linear, so running it on the unit
vectors gives its matrices.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MATRIX_PRODUCTS, MS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import Arrangement, CacheSide, Latent, Selection
from gqa_fuser.lift.cache_sources import Sources, follow_pasts, updated
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.product import Product, Rows
from gqa_fuser.lift.scores import common_factor
from gqa_fuser.probe.audited import LINEAR_BY_TOKEN
from gqa_fuser.probe.step import Step

_MOST_PARTS = 2  # the compressed keys and values, and the rotated part of the key
_TOLERANCE = 1e-4  # relative to the largest key or value: float32's rounding of a sum of some hundred products
_LAST_EXACT_ACCURACY = 1  # above this accuracy_level, MatMulNBits rounds its input, and so is not linear


@dataclass(frozen=True)
class LatentCache:
    latent: Latent
    news: tuple[Selection, Selection]  # the two are the same if the row has one part
    caches: tuple[CacheSide, CacheSide]
    width: int
    key_scale: float
    dtype: int


def find_latent_parts(context: Context, scoring: Product, mixing: Product) -> dict[Tensor, Sources]:
    """The caches from which keys and values are projected, keyed by their presents. Empty if the layer is not MLA."""
    parts = {}
    nodes = set()
    pending = [scoring.right.tensor, mixing.right.tensor]
    while pending:
        tensor = pending.pop()
        sources = updated(context, tensor)
        node = tensor.producer
        if sources:
            parts[tensor] = sources
        elif node is None or not _is_linear(context, node):
            return {}
        elif node not in nodes:
            nodes.add(node)
            pending += context.facts.data_inputs(node)
    return parts if any(node.op in MATRIX_PRODUCTS for node in nodes) else {}


def _is_linear(context: Context, node: Node) -> bool:
    """True if the node is linear or affine in its data. A later run on zeros rules out a bias."""
    facts = context.facts
    if context.moves(node) or context.factor(node):
        return True
    if node.op == "ScatterND":
        return node.get("reduction", b"none") == b"none" and _writes_channels(context, node)
    rounds = node.get("accuracy_level", 0) > _LAST_EXACT_ACCURACY
    is_weighted = node.op in ("MatMul", "Gemm", MS + "MatMulNBits") and facts.data_inputs(node) == [node.input(0)]
    return is_weighted and not rounds and all(isinstance(dim, int) for dim in context.dims(node.required(1)))


def _writes_channels(context: Context, scatter: Node) -> bool:
    """True if the scatter writes at constant indices along fixed axes, which is how slice assignment is exported."""
    indices = context.dims(scatter.required(1))
    if context.facts.reads(scatter.required(1)) or not all(isinstance(dim, int) for dim in indices):
        return False
    return all(isinstance(dim, int) for dim in context.dims(scatter.output)[: indices[-1]])


def read_latent(
    context: Context, scoring: Product, mixing: Product, rows: Rows, parts: dict[Tensor, Sources], was_fused: bool
) -> LatentCache:
    """Recognise keys = key_scale * row @ K[head] and values = row @ V[head], where row = concat(parts).

    `was_fused` is True for a restored layer. The other readers of its cache were checked when it was first fused.
    """
    if len(parts) > _MOST_PARTS or isinstance(context.past, int):
        raise _refuse("its cache has more than two parts, or a fixed length")
    sides = {present: _side(context, present, sources) for present, sources in parts.items()}
    probe = _LatentProbe(context, scoring, mixing, rows, list(parts))
    dtype = context.facts[mixing.right.tensor].dtype
    if not all(context.keeps_precision(node, dtype) for node in probe.data_nodes):
        raise Refuse(Code.PRECISION, "keys or values are rounded to a narrower type")
    pasts = [sources.past for sources in parts.values() if sources.past]
    if not was_fused and follow_pasts(context, pasts, (scoring.node, mixing.node), probe.data_nodes).other_products:
        raise Refuse(Code.SHARED_KV, "another layer reads its latent cache")
    probe.put_values_first()
    keys_hcd, values_hcd = probe.matrices()
    for step in context.steps:
        probe.confirm(step, keys_hcd, values_hcd)
    value_rows = int(np.flatnonzero(values_hcd.any(axis=(0, 2))).max(initial=0)) + 1
    latent = Latent(keys_hcd.shape[-1], value_rows, probe.matrices)
    first = probe.presents[0]
    last = probe.presents[-1]
    news = (_whole(context, parts[first].new), _whole(context, parts[last].new))
    return LatentCache(latent, news, (sides[first], sides[last]), probe.width, probe.key_scale, dtype)


def _refuse(found: str) -> Refuse:
    return Refuse(Code.LATENT_ATTENTION, f"keys and values are projected from the cache, and {found}")


def _whole(context: Context, tensor: Tensor) -> Selection:
    width = context.dims(tensor)[-1]
    return Selection(tensor, Arrangement(1, 1, width), tuple(range(width)))


def _side(context: Context, present: Tensor, sources: Sources) -> CacheSide:
    assert sources.state and sources.update
    batch = context.signature.batch
    total = context.past + context.signature.new
    dims = context.dims(present)
    has_rows = dims[:-1] in ((batch, total), (batch, 1, total)) and isinstance(dims[-1], int)
    if sources.state.kind is not StateKind.GROWING or not has_rows:
        raise _refuse(f"'{sources.state.input.name}' is not a growing cache of one row for each token")
    past = _whole(context, sources.update.required(0))
    return CacheSide(past, present, standard=len(dims) == 4, state=sources.state, time_axis=len(dims) - 2)


class _LatentProbe:
    def __init__(self, context: Context, scoring: Product, mixing: Product, rows: Rows, presents: list[Tensor]) -> None:
        self._context = context
        self._scoring = scoring
        self._mixing = mixing
        self._rows = rows
        self._probe = context.probe(LINEAR_BY_TOKEN, [scoring.right.tensor, mixing.right.tensor], presents)
        self.presents = presents
        self.width = sum(context.dims(present)[-1] for present in presents)
        self.data_nodes = [node for node in self._probe.cut.nodes if context.facts.is_data(node.output)]
        points = context.cut_points(
            scoring.right.tensor, lambda node: context.moves(node) or bool(context.factor(node))
        )
        self.key_scale = common_factor(context, [point.producer for point in points[:-1] if point.producer])

    def put_values_first(self) -> None:
        """Order the row's parts so that the values depend on its leading channels, and the output can be sliced."""
        needed = self._context.guarded_probe([self._mixing.right.tensor], self.presents).cut.fed
        self.presents.sort(key=lambda present: present not in needed)

    def matrices(self) -> tuple[Array, Array]:
        """The key and the value matrices, each as [heads, row width, head size]."""
        step = self._context.step(1, 1, self.width)
        keys_bhtd, values_bhtd = self._run(step, np.eye(step.total, self.width, dtype=np.float32))
        self._probe.cut.loaded.clear()
        return keys_bhtd[0, :, : self.width], values_bhtd[0, :, : self.width]

    def confirm(self, step: Step, keys_hcd: Array, values_hcd: Array) -> None:
        """Check the matrices on random rows, which shows any mixing of tokens, and on zeros, which shows any bias."""
        rows_btc = np.random.default_rng(0).standard_normal((step.batch, step.total, self.width), np.float32)
        if any(each.any() for each in self._run(step, 0 * rows_btc)):
            raise _refuse("with a bias")
        for found, matrix in zip(self._run(step, rows_btc), (keys_hcd, values_hcd), strict=True):
            expected = rows_btc[:, None] @ matrix
            if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE * np.abs(expected).max()):
                raise _refuse("not by one matrix for each head")
        self._probe.cut.loaded.clear()

    def _run(self, step: Step, rows: Array) -> tuple[Array, Array]:
        context = self._context
        rows_btc = np.broadcast_to(rows, (step.batch, step.total, self.width))
        shapes = [step.shape(context.dims(present)) for present in self.presents]
        parts = np.split(rows_btc, np.cumsum([shape[-1] for shape in shapes])[:-1], axis=-1)
        given = {
            present: part.reshape(shape) for present, part, shape in zip(self.presents, parts, shapes, strict=True)
        }
        keys, values = self._probe.run(step, given)
        keys_bhdt = self._scoring.right_heads(context, step, self._rows, keys / self.key_scale)
        return keys_bhdt.swapaxes(2, 3), self._mixing.right_heads(context, step, self._rows, values)
