"""Lift one attention layer, from its anchor node to an `AttentionBlock`."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.size import product, quotient
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.refusal import VAGUE_CODES, Code, Refuse, attempt
from gqa_fuser.ir.block import HIDDEN, AttentionBlock, CacheSide, HeadNorm, Latent, Mask, Projection, Rotary, Selection
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.kv_cache import read_cache
from gqa_fuser.lift.mask import read_mask
from gqa_fuser.lift.mla import LatentCache, find_latent_parts, read_latent
from gqa_fuser.lift.operands import QueryAndKey, follows_positions, read_query_and_key, trace_plain
from gqa_fuser.lift.output import read_output
from gqa_fuser.lift.product import Product, Rows
from gqa_fuser.lift.projection import find_projection
from gqa_fuser.lift.qk_norm import read_norm
from gqa_fuser.lift.scores import Scores, follow_logits, read_score_function, read_scores
from gqa_fuser.lift.selection import LinearOutput
from gqa_fuser.lift.sinks import read_sinks
from gqa_fuser.probe.audited import LANDMARKS
from gqa_fuser.probe.step import TooLarge

_logger = logging.getLogger(__name__)

_NOT_ROWS = "the scores are not one row for each batch row, head and new token"


@dataclass(frozen=True)
class _Core:
    """A layer's Softmax and its two products: mixing(softmax(scoring(queries, keys)), values)."""

    softmax: Node
    scores: Scores
    scoring: Product
    mixing: Product


@dataclass(frozen=True)
class _Operands:
    """The query, key, value and caches that GroupQueryAttention will be given."""

    pair: QueryAndKey
    value: Selection
    kv_heads: int
    head_size: int
    key_scale: float
    dtype: int
    caches: tuple[CacheSide, CacheSide]
    store: tuple[object, ...] = ()
    other_readers: frozenset[Node] = frozenset()
    latent: Latent | None = None


@dataclass(frozen=True)
class _Upstream:
    """The projections and Q/K norms that compute the operands. Both are optional: a layer fuses without them."""

    projections: tuple[Projection, ...]
    norms: tuple[HeadNorm, HeadNorm] | None


def lift_layer(context: Context, softmax: Node, verbatim: bool = False) -> AttentionBlock:
    """Recognise context = softmax(scale * rope(query) . keys + mask) . values, or raise `Refuse`."""
    _logger.debug("reading the layer at '%s'", softmax.label)
    if context.signature.tokens:
        return _lift_layer(context, softmax, verbatim)
    with attempt(f"'{softmax.label}' as the layer of an encoder") as outcome:
        return _lift_layer(context, softmax, verbatim)
    assert outcome.refused
    refuse_encoder(context, softmax, outcome.refused)
    raise outcome.refused


def _lift_layer(context: Context, softmax: Node, verbatim: bool) -> AttentionBlock:
    scores = read_scores(context, softmax)
    if context.signature.entry and scores.biasing:
        raise Refuse(Code.NO_TOKENS, "no input holds the tokens that its mask or bias belongs to")
    scoring = Product.of_scores(context, scores.product)
    mixing = Product.of_context(context, scores.context_product, scores.weights)
    core = _Core(softmax, scores, scoring, mixing)
    heads = _count_heads(context, core)

    refusals: list[Refuse] = []
    for order, heads_first in (("bhst", True), ("bsht", False)):
        with attempt(f"'{softmax.label}' with {heads} heads and scores in the order {order}") as outcome:
            return _lift(context, core, Rows(heads, heads_first), verbatim)
        assert outcome.refused
        refusals.append(outcome.refused)
    raise _most_telling(refusals)


def _most_telling(refusals: list[Refuse]) -> Refuse:
    """Choose which refusal to report. A wrong guess at the axis order gives a vague one, so prefer any other."""
    for refuse in refusals:
        if refuse.code not in VAGUE_CODES:
            return refuse
    return refusals[0]


def _value_size(context: Context, core: _Core) -> int:
    size = core.mixing.size(context, core.mixing.kept)
    if not isinstance(size, int) or size < 1:
        raise Refuse(Code.LAYOUT, "the values have no fixed head size")
    return size


def _count_heads(context: Context, core: _Core) -> int:
    """The number of query heads. The scores must be [batch * heads * new, keys], however the first axis is split."""
    scores = core.scores
    shapes = [context.dims(tensor) for tensor in (scores.product.output, scores.biased, scores.weights)]
    matrices = {(product(shape[:-1]), shape[-1]) for shape in shapes}
    tokens = context.signature.batch * context.signature.new
    if len(matrices) > 1 or tokens == 0:
        raise Refuse(Code.LAYOUT, _NOT_ROWS)
    rows, keys = matrices.pop()
    heads = quotient(rows, tokens)
    head_size = core.scoring.size(context, core.scoring.summed)
    if not isinstance(heads, int) or not isinstance(head_size, int) or min(heads, head_size) < 1:
        raise Refuse(Code.LAYOUT, _NOT_ROWS)
    if core.mixing.size(context, core.mixing.summed) != keys:
        raise Refuse(Code.LAYOUT, "there are not as many values as keys")
    return heads


def _query(context: Context, core: _Core, rows: Rows, dtype: int) -> LinearOutput:
    indices_bhsd = [core.scoring.left_rows(context, step, rows) for step in context.steps]
    return LinearOutput(core.scoring.left.tensor, indices_bhsd, dtype)


def _read_operands(context: Context, core: _Core, rows: Rows) -> _Operands:
    parts = find_latent_parts(context, core.scoring, core.mixing) if context.past != 0 else {}
    if parts:
        was_fused = core.softmax.original in context.decomposed.grouped
        found = read_latent(context, core.scoring, core.mixing, rows, parts, was_fused)
        return _latent_operands(context, core, rows, found)
    stored = read_cache(context, core.scoring, core.mixing, rows)
    dtype = stored.dtype
    _require_precision(context, core.scores, dtype)
    query = _query(context, core, rows, dtype)
    head_size = query.indices_bhsd[0].shape[-1]
    if _value_size(context, core) > head_size:
        raise Refuse(Code.LATENT_ATTENTION, f"keys have head size {head_size} and values {_value_size(context, core)}")
    pair = read_query_and_key(context, query, LinearOutput(stored.key.new, stored.key.indices_bgsd, dtype))
    value = trace_plain(
        context, LinearOutput(stored.value.new, stored.value.indices_bgsd, dtype), scaled=False
    ).selection
    caches = (stored.key.cache, stored.value.cache)
    places = [side.indices_bgsd[0].tobytes() for side in (stored.key, stored.value)]  # a tensor may hold several
    store = (stored.key.new, stored.value.new, *places, *(side.past.tensor for side in caches if side.past))
    return _Operands(
        pair, value, stored.kv_heads, head_size, stored.key_scale, dtype, caches, store, stored.other_readers
    )


def _latent_operands(context: Context, core: _Core, rows: Rows, found: LatentCache) -> _Operands:
    """The operands of an MLA layer. Its RoPE covers only part of the query and the row, so it stays in the graph."""
    _require_precision(context, core.scores, found.dtype)
    query = trace_plain(context, _query(context, core, rows, found.dtype), scaled=True)
    first, last = found.news
    pair = QueryAndKey(query.selection, first, query.scale, rotary=None)
    return _Operands(pair, last, 1, found.width, found.key_scale, found.dtype, found.caches, latent=found.latent)


def _lift(context: Context, core: _Core, rows: Rows, verbatim: bool) -> AttentionBlock:
    scores = core.scores
    operands = _read_operands(context, core, rows)
    pair = operands.pair
    value = operands.value
    dtype = operands.dtype
    head_size = operands.head_size
    scale = scores.scale * pair.query_scale * operands.key_scale
    _logger.debug(
        "operands: query '%s', key '%s', value '%s', head size %d, scale %g in all",
        pair.query.tensor.name,
        pair.key.tensor.name,
        value.tensor.name,
        head_size,
        scale,
    )

    mask = read_mask(context, scores, rows, dtype, operands.caches[0].state, verbatim)
    output = read_output(context, core.mixing, rows, mask, dtype)
    if not 0 < np.float32(scale) < np.inf:
        raise Refuse(Code.SCORE_FUNCTION, f"the scores are scaled by {scale}")
    if scores.shown and not rows.heads_first:
        raise Refuse(Code.WEIGHTS_USED, f"the weights '{scores.shown[0].name}' are an output, with tokens before heads")
    sinks = read_sinks(context, scores.sinks, rows) if scores.sinks else None
    upstream = _Upstream((), None) if operands.latent else _read_upstream(context, pair, value, head_size)
    keys = (pair.key.tensor, value.tensor) if operands.latent else (pair.key.tensor,)
    existing = context.decomposed.grouped.get(core.softmax.original)
    return AttentionBlock(
        scope=context.scope,
        label=core.softmax.label,
        dtype=dtype,
        heads=rows.heads,
        kv_heads=operands.kv_heads,
        head_size=head_size,
        value_size=_value_size(context, core),
        query=pair.query,
        key=pair.key,
        value=value,
        projections=upstream.projections,
        norms=upstream.norms,
        rotary=_for_padding_too(context, pair.rotary) if mask.verbatim and pair.rotary else pair.rotary,
        rotary_left=pair.rotary is None and any(follows_positions(context, key) for key in keys),
        scale=scale,
        softcap=scores.softcap,
        sinks=sinks,
        mask=_as_before_fusion(mask, existing) if existing else mask,
        caches=operands.caches,
        context=output.tensor,
        heads_first=output.heads_first,
        past=context.past,
        existing=existing,
        keys=core.scoring.size(context, core.scoring.kept),
        latent=operands.latent,
        store=operands.store,
        products=frozenset({core.scoring.node, core.mixing.node}),
        other_readers=operands.other_readers,
        weights=scores.shown,
    )


def _for_padding_too(context: Context, rotary: Rotary) -> Rotary:
    """Rule out a RoPE table unless it is also exact for padded tokens, which a verbatim mask requires.

    The table is proven for unpadded tokens. That extends to padded ones only if the angles read nothing but the
    position input.
    """
    inputs = context.facts.reads(rotary.cos.tensor) | context.facts.reads(rotary.sin.tensor)
    if inputs == {context.signature.positions} or rotary.positions is None:
        return rotary
    return replace(rotary, positions=None, varies="they are not taken from the positions alone", binary=False)


def _require_precision(context: Context, scores: Scores, dtype: int) -> None:
    if dtype not in HALVES | {TensorProto.FLOAT}:
        raise Refuse(Code.PRECISION, f"attention is computed in {TensorProto.DataType.Name(dtype).lower()}")
    for node in scores.nodes:
        if node.op != "IsNaN" and not context.keeps_precision(node, dtype):
            raise Refuse(Code.PRECISION, f"'{node.label}' rounds the scores to a narrower type")


def _read_upstream(context: Context, pair: QueryAndKey, value: Selection, head_size: int) -> _Upstream:
    operands = {"query": pair.query, "key": pair.key, "value": value}
    projections = {}
    for role, operand in operands.items():
        with attempt(f"a projection behind the {role} '{operand.tensor.name}'"):
            projections[role] = find_projection(context, operand.tensor)

    norms = None
    if "query" in projections and "key" in projections:
        with attempt("a norm of the query and of the key"):
            query_norm = read_norm(context, pair.query, projections["query"], head_size)
            key_norm = read_norm(context, pair.key, projections["key"], head_size)
            norms = (query_norm, key_norm)
    if len(projections) < len(operands):
        return _Upstream((), norms)
    _logger.debug("projections: %s", [projection.output.name for projection in projections.values()])
    return _Upstream(tuple(projections.values()), norms)


def _as_before_fusion(mask: Mask, existing: ExistingGqa) -> Mask:
    """Restore to the mask the limits of the original graph, which the guards of an existing node record."""
    return replace(
        mask,
        single_token=mask.single_token or existing.was_guarded("one_token"),
        binary=mask.binary or existing.binary or existing.was_guarded("binary_mask"),
    )


def refuse_encoder(context: Context, softmax: Node, refused: Refuse) -> None:
    """For a refused layer of a model without a token input, raise `not_causal` if a token sees later ones."""
    sees_later = False
    with attempt(f"the bias of '{softmax.label}', in a model without tokens"):
        sees_later = _first_query_sees_second_key(context, softmax)
    if sees_later:
        raise Refuse(Code.NOT_CAUSAL, f"no mask hides later tokens from earlier ones, and {refused.found}")


def _first_query_sees_second_key(context: Context, softmax: Node) -> bool:
    logits = follow_logits(context, softmax)
    function = read_score_function(context, logits)
    if 1 in (context.facts[logits.biased].shape or ())[-2:] and context.signature.states:
        return False  # one new token, which may see all that came before it
    if not function.biasing:
        return True
    probe = context.probe(LANDMARKS, [logits.biased], [function.unbiased])
    step = context.step(1, 2, 0)
    try:
        zeros = np.zeros(step.shape(context.dims(function.unbiased)), np.float32)
        (bias,) = probe.run(step, {function.unbiased: zeros})
    except TooLarge as error:
        raise Refuse(Code.NO_MATCH, "it is too large to compute") from error
    return bias.ndim > 1 and not context.signature.states and bool((bias[..., :1, 1:2] > HIDDEN).any())
