"""The nodes before the head that only the last token needs: the rest of the last layer, and any that borrow a cache."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tokenwise import Mark, Place, Span
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.transforms.last_token.find import Head
from gqa_fuser.transforms.regions import Region, by_token, is_embedding, rows_mark
from gqa_fuser.transforms.resizing import can_resize, has_open_sizes


def find_upstream(facts: Facts, head: Head) -> Region:
    """With the head's own nodes."""
    activations = [head.hidden, *(node.output for node in head.nodes)]
    own = {node: [tensor for tensor in node.reads if tensor in activations] for node in head.nodes}
    if not has_open_sizes(facts) or Region(own).leaving != [head.results[0]]:
        return Region(own)
    kv_readers = {node: [node.required(0)] for node in head.scope.leaves() if _is_a_borrower(facts, node)}
    region = by_token(facts, head.scope.leaves(), Region(own | kv_readers))
    given = {*own, *kv_readers}
    region.drop(node for node in region.reads if node not in given and not _is_exact_for_one(facts, region, node))
    while unfit := [node for node in region.reads if node not in own and not _can_select_before(facts, region, node)]:
        for node in unfit:
            _drop_with_ancestors(region, node)
    return region


def _is_a_borrower(facts: Facts, node: Node) -> bool:
    """A causal layer that attends to another's presents, and so needs no token but the one that it is asked for."""
    entry = facts.fused.layers.get(node) if node.op == GQA else None
    form = entry.form if entry else None
    if form is None or not form.borrowed or form.verbatim or form.static_shapes or not rows_mark(facts, node.output):
        return False
    signature = facts.signature
    bias = Gqa.read(node).attention_bias
    rows = signature.batch if signature.mask else 1
    return bias is None or (facts[bias].shape or ())[:3] == (rows, 1, signature.new)


def _is_exact_for_one(facts: Facts, region: Region, node: Node) -> bool:
    """A dynamic quantizer's scale comes from all tokens."""
    return can_resize(facts, region, node) and not is_embedding(facts, node) and "DynamicQuantize" not in node.op


def _can_select_before(facts: Facts, region: Region, node: Node) -> bool:
    entering = region.entering_at(node)
    return not region.leaving_at(node) and all(rows_axis(facts, region, each) is not None for each in entering)


def _drop_with_ancestors(region: Region, node: Node) -> None:
    """All their tokens are needed now."""
    pending: list[Node | None] = [node]
    while pending:
        each = pending.pop()
        if each and each in region.reads:
            pending += [tensor.producer for tensor in region.reads.pop(each)]


def rows_axis(facts: Facts, region: Region, tensor: Tensor) -> int | None:
    """If the tensor is [..., batch, new, ...] with its other axes of fixed sizes, the axis of the batch."""
    if rows_mark(facts, tensor):
        return 0
    signature = facts.signature
    dims = facts[tensor].shape or ()
    for axis in range(1, len(dims) - 1):
        rows = None if signature.batch == 1 else Place(axis, 1, signature.batch)
        has_them = region.marks.get(tensor) == Mark(Span.LATEST, rows, Place(axis + 1, 1, signature.new))
        are_fixed = all(isinstance(dim, int) for dim in (*dims[:axis], *dims[axis + 2 :]))
        if has_them and are_fixed and dims[axis : axis + 2] == (signature.batch, signature.new):
            return axis
    return None
