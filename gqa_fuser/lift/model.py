"""Find every attention layer of a model, and lift each into a block or a refusal.

A layer is known by its anchor: its Softmax, or the node that does that job.
"""

from __future__ import annotations

import logging
from collections.abc import Container, Iterable
from dataclasses import replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, State, StateKind, length_symbol
from gqa_fuser.analysis.size import Size
from gqa_fuser.decompositions.decompose import Decomposed, require_editable
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.ops import CONVOLUTIONS, MATRIX_PRODUCTS, MS
from gqa_fuser.graph.refusal import VAGUE_CODES, Code, Refuse, attempt
from gqa_fuser.ir.block import AttentionBlock, CacheSide
from gqa_fuser.lift.cache_sources import trimmed_length
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.kv_sharing import find_unfusable_sharing, with_owners
from gqa_fuser.lift.layer import lift_layer
from gqa_fuser.lift.padding_leaks import find_padding_leaks
from gqa_fuser.options import Progress
from gqa_fuser.probe import evidence
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import Refusal

_logger = logging.getLogger(__name__)

_FILLED = length_symbol("filled_slots")  # stands for the past of a static cache, which no shape has

_MATRIX_OPS = MATRIX_PRODUCTS | CONVOLUTIONS
_SOFTMAXES = ("Softmax", MS + "BiasSoftmax", MS + "QLinearSoftmax")
_PARTS_OF_SOFTMAX = ("LogSoftmax", "Exp")


def lift_model(
    evaluator: Evaluator, decomposed: Decomposed, progress: Progress
) -> dict[Node, AttentionBlock | Refusal]:
    """Each attention layer's block or refusal, by anchor and in graph order. The model is not changed."""
    facts = evaluator.facts
    lifter = _Lifter(evaluator, decomposed)
    for node, refuse in decomposed.unreadable.items():
        lifter.refuse(node, refuse)
    anchors = find_anchors(facts, decomposed.used)
    for done, softmax in enumerate(anchors):
        progress("Reading layers", done, len(anchors))
        lifter.lift(softmax)
    lifter.refuse_unfusable_sharing()
    lifter.note_leaks()
    lifter.add_fallbacks()
    blocks = with_owners(_with_buffers(lifter.blocks))
    layers: dict[Node, AttentionBlock | Refusal] = {**blocks, **lifter.refusals}
    return {node: layers[node] for node in in_order(layers)}


class _Lifter:
    def __init__(self, evaluator: Evaluator, decomposed: Decomposed) -> None:
        self._evaluator = evaluator
        self._facts = evaluator.facts
        self._decomposed = decomposed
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
            self.refuse(softmax, _blame_cache(caches, refuse))
            return
        self.blocks[softmax] = block

    def _context(self, scope: Scope, caches: list[State]) -> Context:
        """The context for a layer that reads these caches. Layers whose caches have the same length share one."""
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
            self._contexts[scope, past] = Context(self._evaluator, self._decomposed, scope, past)
        return self._contexts[scope, past]

    def refuse(self, anchor: Node, refuse: Refuse) -> None:
        _logger.debug("the layer at '%s' is left [%s]: %s", anchor.label, refuse.code, refuse.found)
        self.refusals[anchor] = with_role_advice(self._facts, anchor, refuse)

    def refuse_unfusable_sharing(self) -> None:
        for anchor, found in find_unfusable_sharing(self.blocks).items():
            del self.blocks[anchor]
            self.refuse(anchor, Refuse(Code.SHARED_KV, found))

    def note_leaks(self) -> None:
        """Mark each layer whose padded tokens a later node may read. Fusion would change their values."""
        for anchor, found in find_padding_leaks(self._evaluator, self._anchors, self.blocks).items():
            self.blocks[anchor] = replace(self.blocks[anchor], leak=found)

    def add_fallbacks(self) -> None:
        """Lift each layer that may not be exact for every input a second time, with its mask kept verbatim.

        A layer that was fused before gets a fallback only if it is known what its export gave padded tokens.
        """
        for anchor, block in self.blocks.items():
            is_known = block.existing is None or block.existing.keeps_padded_tokens
            if (block.leak or block.mask.single_token or block.mask.opened_by) and is_known:
                with attempt(f"the layer at '{anchor.label}' with its mask as it is"):
                    fallback = lift_layer(self._anchors[anchor], anchor, verbatim=True)
                    leak = block.leak if fallback.rounds_blind_tokens else None
                    vouches = block.mask.padded and block.mask.bias is not None
                    self.blocks[anchor] = replace(block, fallback=replace(fallback, leak=leak, vouches=vouches))


def _blame_cache(caches: list[State], refuse: Refuse) -> Refuse:
    """Turn a vague refusal into `cache_update` if the layer has a static or trimmed cache, the likeliest cause."""
    odd = [state for state in caches if state.kind in (StateKind.STATIC, StateKind.TRIMMED)]
    if refuse.code not in VAGUE_CODES or not odd:
        return refuse
    return Refuse(Code.CACHE_UPDATE, f"the {odd[0].kind} cache '{odd[0].input.name}' is not read whole: {refuse.found}")


def with_role_advice(facts: Facts, anchor: Node, refuse: Refuse) -> Refusal:
    """The refusal for the report. It suggests --role if the layer reads an input that may be an unrecognised mask."""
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
    """A key for matching presents across branches: the If node, and the present's position among its outputs."""
    return (block.scope.owner, block.scope.outputs.index(side.present)) if side.present else None


def find_anchors(facts: Facts, used: Container[Tensor]) -> list[Node]:
    """The nodes that normalise a product of two activations. The Softmax of a router or a classifier is not one."""
    scores: set[Tensor] = set()  # tensors computed from such a product, with no other product or anchor since
    anchors = []
    for node in facts.index.nodes():
        if node.op in _MATRIX_OPS:
            gives_scores = _multiplies_activations(facts, node)
        else:
            gives_scores = not scores.isdisjoint(node.value_reads)
        if not gives_scores:
            continue
        if node.output in used and _normalises(facts, node):
            anchors.append(node)
        else:
            scores.update(filter(None, node.outputs))
    return anchors


def _multiplies_activations(facts: Facts, node: Node) -> bool:
    return len(node.reads) > 1 and all(facts.is_data(tensor) for tensor in node.reads[:2])


def _normalises(facts: Facts, node: Node) -> bool:
    if node.op not in _PARTS_OF_SOFTMAX:
        return node.op in _SOFTMAXES
    later = _until_products(node)
    if any(each.op in _SOFTMAXES for each in later):
        return False
    weighs = any(each.op in _MATRIX_OPS and _multiplies_activations(facts, each) for each in later)
    return weighs and (node.op == "LogSoftmax" or _is_divided_by_sum(node, later))


def _is_divided_by_sum(exp: Node, later: set[Node]) -> bool:
    """True for exp(x) / sum(exp(x)) and exp(x - logsumexp(x)). The decay of a recurrence is neither."""
    if any(node.op == "ReduceSum" for node in later):
        return True
    difference = exp.required(0).producer
    if difference is None or difference.op != "Sub":
        return False
    total = difference.required(1).producer
    return total is not None and total.op in ("ReduceLogSumExp", "ReduceLogSum", "Log")


def _until_products(start: Node) -> set[Node]:
    """The nodes that the output of `start` reaches, up to and including the first matrix product on each path."""
    reached: set[Node] = set()
    pending = [start]
    while pending:
        for tensor in filter(None, pending.pop().outputs):
            fresh = {node for node in tensor.consumers if tensor in node.value_reads} - reached
            reached |= fresh
            pending += [node for node in fresh if node.op not in _MATRIX_OPS]
    return reached
