"""Find the tensors of a layer's KV cache: the pasts, what is appended to them, and the outputs that they reach."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gqa_fuser.analysis.signature import State, StateKind
from gqa_fuser.analysis.size import Size
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import SCATTERS, scatter_updates
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.product import is_product_of_activations


@dataclass(frozen=True)
class Sources:
    """Where keys or values come from: concat(past, new), the past with `new` scattered into it, or `new` alone."""

    past: Tensor | None
    new: Tensor
    state: State | None = None
    update: Node | None = None  # the Concat or the scatter

    @property
    def is_inner(self) -> bool:
        """True if the past is not the model's input itself, but a part of it, as in a stacked or trimmed cache."""
        return self.state is not None and self.past is not self.state.input

    @property
    def is_static(self) -> bool:
        return self.state is not None and self.state.kind is StateKind.STATIC

    @property
    def inner_present(self) -> Tensor | None:
        is_trimmed = self.state is not None and self.state.kind is StateKind.TRIMMED
        return self.update.output if self.update and (self.is_inner or is_trimmed) else None

    @property
    def time_axis(self) -> int:
        assert self.state and self.state.time_axis is not None
        return int(self.update.get("axis")) if self.update and self.is_inner else self.state.time_axis


@dataclass(frozen=True)
class Reach:
    """The outputs that a layer's past tensors are copied to, and the products of other layers that read them."""

    outputs: list[Tensor]
    other_products: frozenset[Node]


def find_sources(context: Context, operand: Tensor, scaled: bool) -> Sources:
    """Trace a product's keys or values back through copies, and through constant factors if `scaled`."""

    def passable(node: Node) -> bool:
        if scaled and context.factor(node):
            return True
        return context.moves(node)

    joined = context.cut_points(operand, passable)[-1]
    return updated(context, joined) or Sources(None, joined)


def updated(context: Context, joined: Tensor) -> Sources | None:
    """If the tensor is a cache with the new tokens added, return its past and its new part."""
    node = joined.producer
    signature = context.signature
    if node and node.op == "Concat" and len(node.reads) == 2:
        state = signature.caches.get(_copied_from(context, node.required(0)))
        if state:
            is_inner = state.kind is StateKind.TRIMMED or _is_stacked(context, state)
            return Sources(node.required(0) if is_inner else state.input, node.required(1), state, node)
    if node and node.op in SCATTERS:
        state = signature.static.get(_copied_from(context, node.required(0)))
        if state:
            return Sources(state.input, scatter_updates(node), state, node)
    return None


def trimmed_length(context: Context, state: State) -> Size | None:
    """The length of the part of a trimmed cache that the new tokens are appended to."""
    for part in _appended_parts(context, state.input):
        shape = context.facts[part].shape or ()
        if len(shape) == len(context.facts[state.input].dims):
            length: Size | None = shape[context.signature.time_axis(state.input)]
            return length
    return None


def follow_pasts(context: Context, pasts: Sequence[Tensor], own: Collection[Node], passed: Collection[Node]) -> Reach:
    """Follow the past tensors to all their readers.

    Apart from the layer's `own` products and the `passed` nodes, only copies, constant factors and other attention
    products may read them.
    """
    reached = dict.fromkeys(pasts)
    pending = list(pasts)
    others = set()
    while pending:
        for node in context.users(pending.pop()):
            if node in own or not context.scope.is_within(node.scope):
                continue
            if is_product_of_activations(context, node):
                others.add(node)
                continue
            if node not in passed and not context.moves(node) and not context.factor(node):
                raise Refuse(Code.SHARED_KV, f"the cache '{pasts[0].name}' is also read by '{node.label}'")
            fresh = [tensor for tensor in filter(None, node.outputs) if tensor not in reached]
            reached |= dict.fromkeys(fresh)
            pending += fresh
    return Reach([tensor for tensor in reached if tensor.is_output], frozenset(others))


def _is_stacked(context: Context, state: State) -> bool:
    """Whether the input holds the caches of several layers. One layer's keys and values have the same readers."""

    def has_parts() -> bool:
        parts = _appended_parts(context, state.input)
        return len(parts) > 1 and all(context.facts[part].shape != context.facts[state.input].shape for part in parts)

    return len(state.readers) > 1 and context.once(("stacked", state.input), has_parts)


def _appended_parts(context: Context, past: Tensor) -> set[Tensor]:
    """The copies of the past, or of parts of it, that something is appended to."""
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
    """For a layer with no past, the outputs that are copies of its new keys or values, and so may be presents."""
    origins = context.once("origins", lambda: _origins_of_outputs(context))
    copies = [output for output, origin in origins.items() if origin in news]
    return [output for output in copies if output.scope is context.scope]


def _origins_of_outputs(context: Context) -> dict[Tensor, Tensor]:
    outputs = [tensor for tensor in context.scope.outputs if context.facts.is_data(tensor)]
    return {output: _copied_from(context, output) for output in outputs}


def _copied_from(context: Context, tensor: Tensor) -> Tensor:
    return context.cut_points(tensor, context.moves)[-1]
