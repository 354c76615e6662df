"""Find every attention layer of a model, and lift each into a block or a refusal."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

from gqa_fuser.expand.stage import Expanded, require_editable
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import Role, State, StateKind
from gqa_fuser.facts.size import Size
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.options import Progress
from gqa_fuser.passes.attention.block import AttentionBlock, CacheSide
from gqa_fuser.passes.attention.lift.anchors import find_anchors
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.passes.attention.lift.layer import lift_layer
from gqa_fuser.passes.attention.lift.padding import find_padding_leaks
from gqa_fuser.probe import evidence
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import Refusal

_logger = logging.getLogger(__name__)

_OTHER_CACHES = {
    StateKind.TRIMMED: "drops its oldest tokens",
    StateKind.STATIC: "is written in place",
    StateKind.WINDOWED: "is a buffer of one window",
}


def lift_model(evaluator: Evaluator, expanded: Expanded, progress: Progress) -> dict[Node, AttentionBlock | Refusal]:
    """Each attention layer by its anchor, in the graph's order. Changes neither the index nor the facts."""
    facts = evaluator.facts
    lifter = _Lifter(evaluator, expanded)
    for node, refuse in expanded.unreadable.items():
        lifter.refuse(node, refuse)
    anchors = find_anchors(facts, expanded.used)
    for done, softmax in enumerate(anchors):
        progress("Reading layers", done, len(anchors))
        lifter.lift(softmax)
    lifter.refuse_leaks()
    blocks = _with_buffers(lifter.blocks)
    layers: dict[Node, AttentionBlock | Refusal] = {**blocks, **lifter.refusals}
    return {node: layers[node] for node in in_order(layers)}


class _Lifter:
    def __init__(self, evaluator: Evaluator, expanded: Expanded) -> None:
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
            _require_growing(caches)
            block = lift_layer(context, softmax)
        except Refuse as refuse:
            if refuse.code is not Code.CROSS_ATTENTION:
                last_run = context.evaluator.last_run
                evidence.offer(f"The layer at '{softmax.label}' was left: {refuse.found}.", cut=last_run)
            self.refuse(softmax, refuse)
            return
        self.blocks[softmax] = block

    def _context(self, scope: Scope, caches: list[State]) -> Context:
        """Layers share one if their caches have one length."""
        appended = [state.input for state in caches if state.input in self._facts.signature.caches]
        past = self._facts.past(scope, appended[0] if appended else None)
        if (scope, past) not in self._contexts:
            self._contexts[scope, past] = Context(self._evaluator, self._expanded, scope, past)
        return self._contexts[scope, past]

    def refuse(self, anchor: Node, refuse: Refuse) -> None:
        _logger.debug("the layer at '%s' is left [%s]: %s", anchor.label, refuse.code, refuse.found)
        self.refusals[anchor] = _with_role_advice(self._facts, anchor, refuse)

    def refuse_leaks(self) -> None:
        """The layers whose padded tokens, which would get other values, a later node may read."""
        for anchor, found in find_padding_leaks(self._evaluator, self._anchors, self.blocks).items():
            del self.blocks[anchor]
            self.refuse(anchor, Refuse(Code.PADDING_LEAK, found))


def _require_growing(caches: list[State]) -> None:
    for state in caches:
        if state.kind in _OTHER_CACHES:
            raise Refuse(Code.CACHE_UPDATE, f"the cache '{state.input.name}' {_OTHER_CACHES[state.kind]}")


def _with_role_advice(facts: Facts, anchor: Node, refuse: Refuse) -> Refusal:
    """A layer may have been misread because an input that goes into it has no known role."""
    refusal = refuse.at(anchor.label)
    if refuse.code not in (Code.LAYOUT, Code.NOT_CAUSAL) or facts.signature.mask:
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
