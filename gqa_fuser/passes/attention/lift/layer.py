"""One anchor to one `AttentionBlock`."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.expand.grouped import read_lengths
from gqa_fuser.facts.size import product, quotient
from gqa_fuser.facts.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import AttentionBlock, Rotary
from gqa_fuser.passes.attention.lift.cache import KeysAndValues, read_cache
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.mask import read_mask
from gqa_fuser.passes.attention.lift.norm import read_norm
from gqa_fuser.passes.attention.lift.operand import Traced, trace_plain, trace_rotated
from gqa_fuser.passes.attention.lift.output import read_output
from gqa_fuser.passes.attention.lift.product import Product, Rows
from gqa_fuser.passes.attention.lift.projection import find_projection
from gqa_fuser.passes.attention.lift.rotary import read_rotary, turn_id
from gqa_fuser.passes.attention.lift.scores import Scores, read_scores, read_sinks


def lift_layer(context: Context, softmax: Node) -> AttentionBlock:
    """Raises Refuse."""
    try:
        scores = read_scores(context, softmax)
        first = Product.of_scores(context, scores.product)
        second = Product.of_context(context, scores.context_product, scores.weights)
    except Refuse as error:
        raise Refuse(Code.LAYOUT, str(error)) from error
    heads = _heads(context, scores, first, second)
    problems = []
    for heads_first in (True, False):
        try:
            return _lift(context, softmax, scores, first, second, Rows(heads, heads_first))
        except Refuse as error:
            problems.append(error)
    raise next((problem for problem in problems if problem.code != "layout"), problems[0])


def _heads(context: Context, scores: Scores, first: Product, second: Product) -> int:
    signature = context.signature
    if signature.tokens is None:
        raise Refuse(Code.LAYOUT, "no input holds a batch of tokens or embeddings")
    if signature.tokens not in context.facts.reads(first.right):
        raise Refuse(Code.CROSS_ATTENTION, "the keys come from another input than the tokens")
    size, value_size = first.size(context, first.summed), second.size(context, second.kept)
    if size != value_size:
        raise Refuse(Code.LATENT_ATTENTION, f"keys have head size {size} and values {value_size}")
    shapes = [context.dims(tensor) for tensor in (scores.product.output, scores.biased, scores.weights)]
    rows = {(product(shape[:-1]), shape[-1]) for shape in shapes}
    heads = (
        quotient(product(shapes[0][:-1]), signature.batch * signature.new)
        if signature.batch * signature.new != 0
        else None
    )
    if len(rows) > 1 or not isinstance(heads, int) or not isinstance(size, int) or heads < 1 or size < 1:
        raise Refuse(Code.LAYOUT, "the scores are not one row for each batch row, head and new token")
    if second.size(context, second.summed) != shapes[0][-1]:
        raise Refuse(Code.LAYOUT, "there are not as many values as keys")
    return heads


def _lift(
    context: Context, softmax: Node, scores: Scores, first: Product, second: Product, rows: Rows
) -> AttentionBlock:
    stored = read_cache(context, first, second, rows)
    dtype = stored.dtype
    if dtype not in HALVES | {TensorProto.FLOAT}:
        raise Refuse(Code.PRECISION, f"attention is computed in {TensorProto.DataType.Name(dtype).lower()}")
    for node in scores.nodes:
        if node.op != "IsNaN" and not context.keeps_precision(node, dtype):
            raise Refuse(Code.PRECISION, f"'{node.label}' rounds the scores to a narrower type")
    query_indices = [first.left_rows(context, step, rows) for step in context.steps]
    query, key, rotary = _query_and_key(context, first.left, query_indices, stored)
    value = trace_plain(context, stored.value.new, stored.value.indices, dtype, scaled=False)
    mask = read_mask(context, scores, rows)
    output, heads_first = read_output(context, second, rows, mask, dtype)

    scale = scores.scale * query.scale * stored.key_scale
    if not 0 < np.float32(scale) < np.inf:
        raise Refuse(Code.SCORE_FUNCTION, f"the scores are scaled by {scale}")
    existing = softmax.origin if softmax.origin and softmax.origin.op == GQA else None
    lengths = existing and read_lengths(context, existing)
    if lengths and "one_token" in lengths.guards:
        mask = replace(mask, single_token=True)
    if lengths and "binary_mask" in lengths.guards:
        mask = replace(mask, binary=True)
    projections = [find_projection(context, operand.selection.tensor) for operand in (query, key, value)]
    size = query_indices[0].shape[-1]
    query_norm = projections[0] and read_norm(context, query.selection, projections[0], size)
    key_norm = query_norm and projections[1] and read_norm(context, key.selection, projections[1], size)
    return AttentionBlock(
        scope=context.scope,
        label=softmax.label,
        dtype=dtype,
        heads=rows.heads,
        kv_heads=stored.kv_heads,
        head_size=size,
        query=query.selection,
        key=key.selection,
        value=value.selection,
        projections=tuple(filter(None, projections)) if all(projections) else (),
        norms=(query_norm, key_norm) if query_norm and key_norm else None,
        rotary=rotary,
        rotary_left=rotary is None and _follows_positions(context, key.selection.tensor),
        scale=scale,
        softcap=scores.softcap,
        sinks=read_sinks(context, scores.sinks, rows) if scores.sinks else None,
        mask=mask,
        caches=(stored.key.cache, stored.value.cache),
        context=output,
        heads_first=heads_first,
        existing=existing,
        compacts=bool(lengths and lengths.compacts),
    )


def _query_and_key(
    context: Context, target: Tensor, indices: list[Array], stored: KeysAndValues
) -> tuple[Traced, Traced, Rotary | None]:
    """From before their rotary, if both have the same and it is proven. Otherwise from after it."""
    key, dtype = stored.key, stored.dtype
    for turned_key in itertools.islice(trace_rotated(context, key.new, key.indices, dtype), 8):
        rotary = turned_key.turn and read_rotary(context, turned_key.turn)
        if rotary and np.isclose(turned_key.scale, 1, rtol=1e-7, atol=0):
            for query in trace_rotated(context, target, indices, dtype):
                if query.turn and turn_id(context, query.turn) == rotary.identity:
                    return query, turned_key, rotary
    query = trace_plain(context, target, indices, dtype, scaled=True)
    return query, trace_plain(context, key.new, key.indices, dtype, scaled=False), None


def _follows_positions(context: Context, key: Tensor) -> bool:
    """Whether the last few nodes before the keys multiply them by something that differs from token to token."""
    facts, tensors = context.facts, {key}
    for _ in range(8):
        nodes = {t.producer for t in tensors if t.producer and t.producer.op not in ("MatMul", "Gemm")}
        factors = [t for node in nodes if node.op == "Mul" for t in node.reads if not facts.is_data(t)]
        if any(context.signature.new in (facts[t].shape or ()) and len(facts[t].dims) > 2 for t in factors):
            return True
        tensors = {tensor for node in nodes for tensor in facts.data_inputs(node)}
    return False
