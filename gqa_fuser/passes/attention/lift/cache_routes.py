"""Which tensors make up a layer's cache: the past inputs, what is appended to them, and the outputs that they reach."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.passes.attention.lift.context import Context


@dataclass(frozen=True)
class Sources:
    """Keys or values are concat(past, new), or `new` alone."""

    past: Tensor | None
    new: Tensor


def find_sources(context: Context, operand: Tensor, scaled: bool) -> Sources:
    """What an operand of a product is copied from; if `scaled`, perhaps times a constant."""

    def passable(node: Node) -> bool:
        if scaled and context.factor(node):
            return True
        return context.moves(node)

    joined = context.cut_points(operand, passable)[-1]
    node = joined.producer
    if node and node.op == "Concat" and len(node.reads) == 2:
        past = _copied_from(context, node.required(0))
        if past in context.signature.caches:
            return Sources(past, node.required(1))
    return Sources(None, joined)


def outputs_from_pasts(context: Context, pasts: Sequence[Tensor], products: Sequence[Node]) -> list[Tensor]:
    """The outputs that the pasts are copied to. Only the layer's two products may read them for anything else."""
    _require_unstacked(context, pasts)
    reached = dict.fromkeys(pasts)
    pending = list(pasts)
    while pending:
        for node in context.users(pending.pop()):
            if node in products or not context.scope.is_within(node.scope):
                continue
            if not context.moves(node) and not context.factor(node):
                raise Refuse(Code.SHARED_KV, f"the cache '{pasts[0].name}' is also read by '{node.label}'")
            fresh = [tensor for tensor in filter(None, node.outputs) if tensor not in reached]
            reached |= dict.fromkeys(fresh)
            pending += fresh
    return [tensor for tensor in reached if tensor.is_output]


def _require_unstacked(context: Context, pasts: Sequence[Tensor]) -> None:
    """An input may hold a layer's keys and its values. With more parts that are appended to, it is several layers'."""
    for past in dict.fromkeys(pasts):
        parts = _appended_parts(context, past)
        if len(parts) > pasts.count(past) and all(
            context.facts[part].shape != context.facts[past].shape for part in parts
        ):
            found = f"the input '{past.name}' stacks the caches of several layers, and each needs an input of its own"
            raise Refuse(Code.CACHE_UPDATE, found)


def _appended_parts(context: Context, past: Tensor) -> set[Tensor]:
    """The copies of it, or of parts of it, that something is appended to."""
    parts = set()
    copies = [past]
    for tensor in copies:
        for node in context.users(tensor):
            if node.op == "Concat" and node.input(0) is tensor:
                parts.add(tensor)
            elif node.op != "Concat" and context.moves(node):
                copies += filter(None, node.outputs)
    return parts


def outputs_from_news(context: Context, news: Sequence[Tensor]) -> list[Tensor]:
    """Without a past: the outputs that may hold the keys or values."""
    origins = context.once("origins", lambda: _origins_of_outputs(context))
    copies = [output for output, origin in origins.items() if origin in news]
    return [output for output in copies if output.scope is context.scope]


def _origins_of_outputs(context: Context) -> dict[Tensor, Tensor]:
    outputs = [tensor for tensor in context.scope.outputs if context.facts.is_data(tensor)]
    return {output: _copied_from(context, output) for output in outputs}


def _copied_from(context: Context, tensor: Tensor) -> Tensor:
    return context.cut_points(tensor, context.moves)[-1]
