"""The way from the context product to the tensor that the operator's output can replace."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.passes.attention.block import Mask
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.product import Product, Rows
from gqa_fuser.probe.audit import mask_distances, require_uniform


def read_output(context: Context, mixing: Product, rows: Rows, mask: Mask, dtype: int) -> tuple[Tensor, bool]:
    """The last tensor that is only a rearrangement of the context, and whether its order is bhsd rather than bshd."""
    start = mixing.node.output
    chain = [start]
    while not chain[-1].is_output and len(users := context.users(chain[-1])) == 1:
        node = users[0]
        rearranges = (
            node.op in RESHAPES | {"Transpose"} and context.moves(node) and context.keeps_precision(node, dtype)
        )
        if node.scope is not context.scope or not (rearranges or _clears_padding(context, node, mask)):
            break
        chain.append(node.output)

    cut = context.evaluator.cut(context.scope, chain, [start])
    require_uniform(cut)
    orders = {(tensor, heads_first) for tensor in chain for heads_first in (False, True)}
    for step in context.steps:
        index_bhsd = mixing.result_rows(context, step, rows)
        wanted = {True: index_bhsd.ravel(), False: index_bhsd.swapaxes(1, 2).ravel()}
        found = dict(zip(chain, context.evaluator.run(cut, step, {start: context.numbered(start, step)}), strict=True))
        orders = {(t, first) for t, first in orders if np.array_equal(found[t].ravel(), wanted[first])}
    if not orders:
        raise Refuse(Code.LAYOUT, "the context is not laid out by batch, token and head")

    def merit(option: tuple[Tensor, bool]) -> tuple[bool, bool, bool, int]:
        tensor, heads_first = option
        return not tensor.is_virtual, not heads_first, len(context.dims(tensor)) == 3, chain.index(tensor)

    return max(orders, key=merit)


def _clears_padding(context: Context, node: Node, mask: Mask) -> bool:
    """Whether the node is Where(row sees nothing, constant, context), which changes only padded tokens."""
    facts = context.facts
    if node.op != "Where" or mask.bias or facts.data_inputs(node) != [node.input(2)]:
        return False
    condition = node.required(0)
    cut = context.evaluator.cut(context.scope, [condition])

    def check() -> bool:
        dims, signature = context.dims(condition), context.signature
        if len(dims) != 4 or dims[1:] not in ((signature.new, 1, 1), (1, signature.new, 1)):
            return False
        try:
            if any(mask.window is None or abs(d - mask.window) > 2 for d in mask_distances(context.evaluator, cut)):
                return False
            for step in context.padded_steps():
                cleared = context.evaluator.run(cut, step)[0].reshape(-1, step.new)
                if (cleared & (step.valid if mask.padded else True)).any():
                    return False
        except Refuse:
            return False
        return True

    return context.once(("clears", context.evaluator.fingerprint(cut), mask), check)
