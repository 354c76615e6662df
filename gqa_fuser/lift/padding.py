"""Whether anything after a layer reads its padded tokens.

The operator gives padded tokens other values than the original did, so a layer is fused only if those are proven to
reach no other token. facts/tokenwise follows them.
"""

from __future__ import annotations

from collections.abc import Mapping

from gqa_fuser.analysis.tokenwise import Mark, find_leaks, tokens_in
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.gate import read_gate
from gqa_fuser.lift.padding_probes import ProbedMasking
from gqa_fuser.probe.evaluate import Evaluator


def find_padding_leaks(
    evaluator: Evaluator, contexts: Mapping[Node, Context], blocks: Mapping[Node, AttentionBlock]
) -> dict[Node, str]:
    """For each block whose padded tokens may matter, why. `contexts` has every anchor, lifted or not."""
    padded = {anchor: block for anchor, block in blocks.items() if block.mask.padded}
    rounded = {anchor: block for anchor, block in blocks.items() if block.rounds_blind_tokens}
    # That no token attends to a blind one is a restriction of such layers, so their masks count as hiding them.
    hiding = {*padded, *(anchor for anchor, block in blocks.items() if block.mask.verbatim)}
    return _leaks(evaluator, contexts, padded, set(padded)) | _leaks(evaluator, contexts, rounded, hiding)


def _leaks(
    evaluator: Evaluator, contexts: Mapping[Node, Context], padded: Mapping[Node, AttentionBlock], hiding: set[Node]
) -> dict[Node, str]:
    if not padded:
        return {}
    gates = []
    for anchor, context in contexts.items():
        with attempt(f"the way of the scores through '{anchor.label}'"):
            gates.append(read_gate(context, anchor, proven=anchor in hiding))
    sources = {}
    found = {}
    for anchor, block in padded.items():
        with attempt(f"the token axis of '{block.context.name}'") as outcome:
            sources[block.context] = _tokens_of(contexts[anchor], block)
        if outcome.refused:
            found[anchor] = f"padded tokens cannot be followed from '{block.context.name}': it {outcome.reason}"
    used = next(iter(contexts.values())).expanded.used
    leaks = find_leaks(evaluator.facts, ProbedMasking(evaluator, gates), sources, used)
    for anchor, block in padded.items():
        # A branch without a cache also changes the padded keys and values that it writes for the other branch.
        written = evaluator.facts.signature.caches if block.scope.owner and not block.has_past else ()
        reasons = [leaks[tensor] for tensor in (block.context, *written) if tensor in leaks]
        if reasons:
            found[anchor] = reasons[0]
    return found


def _tokens_of(context: Context, block: AttentionBlock) -> Mark:
    inner = block.value_size if block.heads_first else block.heads * block.value_size
    return tokens_in(context.dims(block.context), context.signature.batch, context.signature.new, inner)
