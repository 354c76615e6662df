"""Taint rules for matrix products, convolutions and GroupQueryAttention.

Each product is read as an einsum. It may sum over tokens only if the other factor is 0 at the padding.
"""

from __future__ import annotations

import string
from dataclasses import replace

from gqa_fuser.analysis.shapes import einsum_labels
from gqa_fuser.analysis.tokenwise.elementwise import aligned
from gqa_fuser.analysis.tokenwise.marks import Mark, Place, Span, tokens_in, unsafe
from gqa_fuser.analysis.tokenwise.moves import PICKED
from gqa_fuser.analysis.tokenwise.rules import Affected, Visit, marked, require_off, rule

_SUMS_TOKENS = "sums over the tokens or the batch"

_OPERANDS = {0, 1, 2}  # the input positions of query, key and value
_PASTS = {3, 4}
_TIME = 2  # the token axis of a present


@rule("MatMul MatMulInteger", microsoft="DynamicQuantizeMatMul MatMulIntegerToFloat")
def _matmul(visit: Visit) -> Affected:
    visit.only(0, 1)
    left, left_kept = _matrix_labels(len(visit.dims(0)), "mk")
    right, right_kept = _matrix_labels(len(visit.dims(1)), "kn")
    leading = max(left[:-2], right[:-2], key=len)
    return marked(_contract(visit, [left, right], leading + left_kept + right_kept))


def _matrix_labels(rank: int, matrix: str) -> tuple[str, str]:
    """An operand's labels, and the one of its last two that the result has."""
    if rank == 1:
        return "k", ""
    return string.ascii_uppercase[: rank - 2][::-1] + matrix, matrix.replace("k", "")


@rule("Gemm", microsoft="FusedGemm")
def _gemm(visit: Visit) -> Affected:
    left = "km" if visit.node.get("transA", 0) else "mk"
    right = "nk" if visit.node.get("transB", 0) else "kn"
    return marked(_contract(visit, [left, right], "mn") | aligned(visit, 2))


@rule("Einsum")
def _einsum(visit: Visit) -> Affected:
    ranks = [len(visit.dims(position)) for position in range(len(visit.node.inputs))]
    operands, result = einsum_labels(visit.node.get("equation"), ranks)
    return marked(_contract(visit, operands, result))


@rule("QLinearMatMul", microsoft="MatMulNBits MatMulBnb4")
def _with_packed_weights(visit: Visit) -> Affected:
    visit.only(0)
    rank = len(visit.dims(0))
    require_off(visit.marks(0), [rank - 1])
    return marked(aligned(visit, 0))


@rule("Conv ConvInteger", microsoft="FusedConv")
def _convolution(visit: Visit) -> Affected:
    """A convolution mixes the channels, and each spatial axis that has a wider kernel, a stride or padding."""
    visit.only(0)
    kernel = visit.dims(1)[2:]
    pads = visit.node.get("pads", [0] * 2 * len(kernel))
    strides = visit.node.get("strides", [1] * len(kernel))
    spatial = [axis for axis, size in enumerate(kernel) if size != 1 or strides[axis] != 1]
    padded = [position % len(kernel) for position, pad in enumerate(pads) if pad]
    require_off(visit.marks(0), [1, *(axis + 2 for axis in spatial + padded)])
    return marked(visit.marks(0))


def _contract(visit: Visit, operands: list[str], result: str) -> set[Mark]:
    marks = set()
    for position, labels in enumerate(operands):
        for mark in visit.marks(position):
            if all(labels[axis] in result for axis in mark.axes):
                marks.add(_relabelled(mark, labels, result))
            elif len(operands) != 2 or not _is_cleared(visit, mark, labels, 1 - position, operands[1 - position]):
                raise unsafe(_SUMS_TOKENS)
    return marks


def _relabelled(mark: Mark, old: str, new: str) -> Mark:
    if any(old[axis] not in new for axis in mark.axes):
        raise unsafe(_SUMS_TOKENS)
    return mark.on_axes(lambda axis: new.index(old[axis]))


def _is_cleared(visit: Visit, mark: Mark, labels: str, other: int, other_labels: str) -> bool:
    """Whether the other factor is 0 wherever it meets the mark's padding."""
    factor = visit.node.required(other)
    dims = visit.dims(other)
    theirs = _relabelled(mark, labels, other_labels)
    if not visit.masking.weighs_no_padding(factor):
        return visit.masking.is_at_padding(visit.node, factor, False, theirs, dims)
    same_rows = all(replace(query, token=None) == replace(theirs, token=None) for query in visit.marks(other))
    return same_rows and mark.span is Span.LATEST and theirs.fills(len(dims) - 1, dims)


def gqa_rule(visit: Visit) -> list[Affected]:
    """In GroupQueryAttention, padded keys and values reach only the presents, and a padded query its own result."""
    if not visit.masking.hides_keys(visit.node):
        raise unsafe("is not known to treat each token alone")
    visit.only(*_OPERANDS, *_PASTS)
    signature = visit.facts.signature
    for position in _OPERANDS.intersection(visit.positions):
        dims = visit.dims(position)
        is_picked = position == 0 and visit.marks(0) == {PICKED}
        if not is_picked and visit.marks(position) != {tokens_in(dims, signature.batch, signature.new, dims[-1])}:
            raise unsafe("takes the tokens in another order")
    results = [marked(visit.marks(0))]
    rows = None if signature.batch == 1 else Place(0, 1, signature.batch)
    for present in visit.node.outputs[1:3]:
        # With no cache, a present serves only the tokens that see no key, and those are padding.
        is_kept = present is not None and (present.is_output or bool(signature.caches))
        slots = Place(_TIME, 1, visit.facts[present].dims[_TIME]) if present and is_kept else None
        results.append(marked([Mark(Span.LATEST, rows, slots)] if slots else []))
    if any(visit.node.outputs[3:]):  # the weights, as [batch, heads, new, keys]
        if visit.marks(0) == {PICKED}:
            raise unsafe("outputs the attention weights of every token")
        queries = [Mark(Span.LATEST, rows, Place(_TIME, 1, signature.new))]
        results.append(marked(queries if 0 in visit.positions else []))
    return results
