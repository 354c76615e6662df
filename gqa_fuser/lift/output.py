"""Find the tensor after the product of weights and values that the operator's output can replace."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.ir.block import Mask
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.product import Product, Rows
from gqa_fuser.lift.visibility import is_edge_of_window
from gqa_fuser.probe.audited import MASK, UNIFORM_BUT_FOR_PADDING

_logger = logging.getLogger(__name__)

_REARRANGEMENTS = RESHAPES | {"Transpose"}


@dataclass(frozen=True)
class Output:
    tensor: Tensor
    heads_first: bool  # its memory order is bhsd rather than bshd


def read_output(context: Context, mixing: Product, rows: Rows, mask: Mask, dtype: int) -> Output:
    """Recognise output = rearrange(weights @ values), in the memory order bshd or bhsd."""
    chain = _follow_context(context, mixing.result.tensor, mask, dtype)
    candidates = _in_known_order(context, chain, mixing, rows)
    if not candidates:
        raise Refuse(Code.LAYOUT, "the context is not laid out by batch, token and head")

    def merit(output: Output) -> tuple[bool, bool, bool, int]:
        """Prefer a tensor of the model itself that is [batch, tokens, channels], as late as possible."""
        is_flat = len(context.dims(output.tensor)) == 3
        return not output.tensor.is_virtual, not output.heads_first, is_flat, chain.index(output.tensor)

    best = max(candidates, key=merit)
    _logger.debug("output: '%s', in the order %s", best.tensor.name, "bhsd" if best.heads_first else "bshd")
    return best


def _follow_context(context: Context, start: Tensor, mask: Mask, dtype: int) -> list[Tensor]:
    """`start`, then each later tensor that has its values, for as long as nothing else reads them."""
    chain = [start]
    while not chain[-1].is_output:
        users = context.users(chain[-1])
        if len(users) != 1 or users[0].scope is not context.scope:
            break
        node = users[0]
        if not _rearranges(context, node, dtype) and not _clears_padding(context, node, mask):
            break
        chain.append(node.output)
    return chain


def _rearranges(context: Context, node: Node, dtype: int) -> bool:
    return node.op in _REARRANGEMENTS and context.moves(node) and context.keeps_precision(node, dtype)


def _in_known_order(context: Context, chain: list[Tensor], mixing: Product, rows: Rows) -> list[Output]:
    """The tensors of the chain in which element numbers arrive as bshd or as bhsd, at every step."""
    start = chain[0]
    probe = context.probe(UNIFORM_BUT_FOR_PADDING, chain, [start])
    candidates = [Output(tensor, heads_first) for tensor in chain for heads_first in (False, True)]
    for step in context.steps:
        index_bhsd = mixing.result_rows(context, step, rows)
        wanted = {True: index_bhsd.ravel(), False: index_bhsd.swapaxes(1, 2).ravel()}
        results = probe.run(step, {start: context.numbered(start, step)})
        found = {tensor: result.ravel() for tensor, result in zip(chain, results, strict=True)}
        candidates = [each for each in candidates if np.array_equal(found[each.tensor], wanted[each.heads_first])]
    return candidates


def _clears_padding(context: Context, node: Node, mask: Mask) -> bool:
    """Whether the node is Where(row sees nothing, constant, context), which changes only padded tokens."""
    if node.op != "Where" or mask.bias or mask.verbatim or context.facts.data_inputs(node) != [node.input(2)]:
        return False
    condition = node.required(0)
    dims = context.dims(condition)
    key = ("clears", context.fingerprint([condition]), mask)
    with attempt(f"'{node.label}' as clearing only padded tokens") as outcome:
        context.once(key, lambda: _require_only_padding(context, condition, dims, mask))
    return outcome.refused is None


def _require_only_padding(context: Context, condition: Tensor, dims: Shape, mask: Mask) -> None:
    """Refuse unless the condition has one flag per token, which is never set for an unpadded token."""
    new = context.signature.new
    if dims[1:] not in ((new, 1, 1), (1, new, 1)):
        raise Refuse(Code.NO_MATCH, "its condition is not one flag per token")
    probe = context.probe(MASK, [condition])
    for distance in probe.proof:
        if not is_edge_of_window(distance, mask.window):
            raise Refuse(Code.NO_MATCH, f"its condition changes at a distance of {distance}, where the mask does not")
    for step in context.padded_steps():
        (flags,) = probe.run(step)
        cleared_bs = flags.reshape(-1, step.new)
        if mask.padded:
            cleared_bs = cleared_bs & step.valid
        if cleared_bs.any():
            raise Refuse(Code.NO_MATCH, "it clears tokens that are not padding")
