"""Find every attention layer of a model, and lift each into a block or a refusal."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, State, StateKind, length_symbol
from gqa_fuser.analysis.size import Size
from gqa_fuser.decompositions.decompose import Decomposed, require_editable
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.refusal import VAGUE_CODES, Code, Refuse, attempt
from gqa_fuser.ir.block import AttentionBlock, CacheSide
from gqa_fuser.lift.anchors import find_anchors
from gqa_fuser.lift.cache_routes import trimmed_length
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.layer import lift_layer
from gqa_fuser.lift.padding import find_padding_leaks
from gqa_fuser.lift.sharing import find_strangers, with_owners
from gqa_fuser.options import Progress
from gqa_fuser.probe import evidence
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import Refusal

_logger = logging.getLogger(__name__)

_FILLED = length_symbol("filled_slots")  # stands for the past of a static cache, which no shape has


def lift_model(evaluator: Evaluator, expanded: Decomposed, progress: Progress) -> dict[Node, AttentionBlock | Refusal]:
    """Each attention layer by its anchor, in the graph's order. Changes neither the index nor the facts."""
    facts = evaluator.facts
    lifter = _Lifter(evaluator, expanded)
    for node, refuse in expanded.unreadable.items():
        lifter.refuse(node, refuse)
    anchors = find_anchors(facts, expanded.used)
    for done, softmax in enumerate(anchors):
        progress("Reading layers", done, len(anchors))
        lifter.lift(softmax)
    lifter.refuse_strangers()
    lifter.note_leaks()
    lifter.add_fallbacks()
    blocks = with_owners(_with_buffers(lifter.blocks))
    layers: dict[Node, AttentionBlock | Refusal] = {**blocks, **lifter.refusals}
    return {node: layers[node] for node in in_order(layers)}


class _Lifter:
    def __init__(self, evaluator: Evaluator, expanded: Decomposed) -> None:
        self._evaluator = evaluator
        self._facts = evaluator.facts
        self._expanded = expanded
        self._contexts: dict[tuple[Scope, Size], Context] = {}
        self._anchors: dict[Node, Context] = {}
        self.blocks: dict[Node, AttentionBlock] = {}
        self.refusals: dict[Node, Refusal] = {}

    def lift(self, softmax: Node) -> None:
        caches = [state for state in self._facts.signature.read_by(softmax) if state.kind is not StateKind.CROSS]
        context = self._context(softmax.scope, caches)
        context.evaluator.last_run = None
        self._anchors[softmax] = context
        try:
            require_editable(softmax.scope)

            block = lift_layer(context, softmax)
        except Refuse as refuse:
            if refuse.code is not Code.CROSS_ATTENTION:
                last_run = context.evaluator.last_run
                evidence.offer(f"The layer at '{softmax.label}' was left: {refuse.found}.", cut=last_run)
            self.refuse(softmax, _of_the_cache(caches, refuse))
            return
        self.blocks[softmax] = block

    def _context(self, scope: Scope, caches: list[State]) -> Context:
        """Layers share one if their caches have one length."""
        appended = [state for state in caches if state.input in self._facts.signature.caches]
        if not appended:
            is_static = any(state.kind is StateKind.STATIC for state in caches)
            return self._context_for(scope, _FILLED if is_static else self._facts.past(scope))
        context = self._context_for(scope, self._facts.past(scope, appended[0].input))
        if appended[0].kind is StateKind.TRIMMED and context.past != 0:
            return self._context_for(scope, trimmed_length(context, appended[0]) or context.past)
        return context

    def _context_for(self, scope: Scope, past: Size) -> Context:
        if (scope, past) not in self._contexts:
            self._contexts[scope, past] = Context(self._evaluator, self._expanded, scope, past)
        return self._contexts[scope, past]

    def refuse(self, anchor: Node, refuse: Refuse) -> None:
        _logger.debug("the layer at '%s' is left [%s]: %s", anchor.label, refuse.code, refuse.found)
        self.refusals[anchor] = with_role_advice(self._facts, anchor, refuse)

    def refuse_strangers(self) -> None:
        for anchor, found in find_strangers(self.blocks).items():
            del self.blocks[anchor]
            self.refuse(anchor, Refuse(Code.SHARED_KV, found))

    def note_leaks(self) -> None:
        """The layers whose padded tokens, which would get other values, a later node may read."""
        for anchor, found in find_padding_leaks(self._evaluator, self._anchors, self.blocks).items():
            self.blocks[anchor] = replace(self.blocks[anchor], leak=found)

    def add_fallbacks(self) -> None:
        """An existing node has none: what it gives for padding is not specified."""
        for anchor, block in self.blocks.items():
            if (block.leak or block.mask.single_token or block.mask.opened_by) and not block.existing:
                with attempt(f"the layer at '{anchor.label}' with its mask as it is"):
                    fallback = lift_layer(self._anchors[anchor], anchor, verbatim=True)
                    leak = block.leak if fallback.rounds_blind_tokens else None
                    vouches = block.mask.padded and block.mask.bias is not None
                    self.blocks[anchor] = replace(block, fallback=replace(fallback, leak=leak, vouches=vouches))


def _of_the_cache(caches: list[State], refuse: Refuse) -> Refuse:
    """Where a cache does not just grow, it is the likeliest cause of shapes that make no sense."""
    odd = [state for state in caches if state.kind in (StateKind.STATIC, StateKind.TRIMMED)]
    if refuse.code not in VAGUE_CODES or not odd:
        return refuse
    return Refuse(Code.CACHE_UPDATE, f"the {odd[0].kind} cache '{odd[0].input.name}' is not read whole: {refuse.found}")


def with_role_advice(facts: Facts, anchor: Node, refuse: Refuse) -> Refusal:
    """A layer may have been misread because an input that goes into it has no known role."""
    refusal = refuse.at(anchor.label)
    if refuse.code not in (*VAGUE_CODES, Code.NOT_CAUSAL) or facts.signature.mask:
        return refusal
    inputs = set().union(*map(facts.reads, anchor.reads))
    unknown = [tensor for tensor, role in facts.signature.roles.items() if role is Role.UNKNOWN and tensor in inputs]
    names = [f"'{tensor.name}'" for tensor in unknown if len(facts[tensor].shape or ()) == 2]
    if not names:
        return refusal
    advice = f"If {' or '.join(names)} is the padding mask, say so with --role INPUT=mask. Otherwise: {refusal.advice}"
    return replace(refusal, advice=advice)


def _with_buffers(blocks: dict[Node, AttentionBlock]) -> dict[Node, AttentionBlock]:
    """In a merged decoder, give the branch without a cache the inputs in which the other branch keeps it."""
    in_branches = {anchor: block for anchor, block in blocks.items() if block.scope.owner and block.mask.padded}
    pasts = _pasts_by_place(in_branches.values())
    completed = dict(blocks)
    for anchor, block in in_branches.items():
        key, value = (replace(side, buffer=pasts.get(_place(block, side))) for side in block.caches)
        if not block.has_past and key.buffer and value.buffer:
            completed[anchor] = replace(block, caches=(key, value))
    return completed


def _pasts_by_place(blocks: Iterable[AttentionBlock]) -> dict[object, Tensor]:
    pasts = {}
    for block in blocks:
        for side in block.caches:
            if side.past and side.present and side.standard:
                pasts[_place(block, side)] = side.past.tensor
    return pasts


def _place(block: AttentionBlock, side: CacheSide) -> object:
    """Which output of which If the present is."""
    return (block.scope.owner, block.scope.outputs.index(side.present)) if side.present else None
