"""Give a model that gqa-fuser wrote the export's formula back, wherever an operator's decomposition would not be it.

A plain layer is lifted from its decomposition, and the model keeps its node. A layer with adapters is replaced by
standard nodes in a copy of the model, and so are positions that were made for a counted mask. That copy is then
lifted as any export is.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.counted_positions import find_counted_positions, restore_positions
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.export_formula import ExportFormulas, has_adapters
from gqa_fuser.decompositions.gqa_lengths import LengthsReader
from gqa_fuser.decompositions.inlining import InlinedDecomposition, without_aliases
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, in_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Refuse, attempt
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.runtime.fused_nodes import gqa_nodes
from gqa_fuser.runtime.gqa import Gqa, Lengths


@dataclass(frozen=True)
class Restored:
    """The model with the export's formulas. It is the model itself if there is nothing to restore, or a refusal."""

    model: Model
    layers: Mapping[str, ExistingGqa] = field(default_factory=dict)  # by the output of each one's new anchor node
    refused: Refuse | None = None


def restore(evaluator: Evaluator, plain_too: bool) -> Restored:
    """`plain_too` restores the plain layers as well, so that one which is not fused again has standard nodes."""
    facts = evaluator.facts
    nodes = in_order(node for node in facts.fused.layers if plain_too or has_adapters(facts, node))
    if not nodes and not find_counted_positions(facts):
        return Restored(facts.index.model)
    with attempt("to restore the export's formulas") as outcome:
        return _restore(facts, nodes, ExportFormulas(LengthsReader(evaluator)))
    return Restored(facts.index.model, refused=outcome.refused)


def has_standard_caches(facts: Facts, windows_may_grow: bool) -> bool:
    """True if gqa-fuser wrote every operator, with caches that standard nodes can take over as they are."""
    if len(facts.fused.layers) < len(gqa_nodes(facts.index)) or (facts.fusion and facts.fusion.has(Trait.COUNTS_MASK)):
        return False
    operators = [Gqa.read(node) for node in facts.fused.layers]
    return not any((gqa.sliding_window_cache and not windows_may_grow) or gqa.has_quantized_cache for gqa in operators)


def _restore(facts: Facts, nodes: list[Node], formulas: ExportFormulas) -> Restored:
    index = facts.index
    inputs = {
        scope: StepInputs(Builder(index.model.opset, index.names, "restored"), facts, scope, facts.past(scope), False)
        for scope in index.main.walk()
    }
    used = index.used()
    layers = {}
    for node in nodes:
        decomposition = _Restoring(inputs[node.scope], node, used)
        found = formulas.decompose(decomposition)
        layers[decomposition.anchor] = replace(found, lengths=Lengths.SLOTS)  # the new nodes keep every slot
    for positions in find_counted_positions(facts):
        restore_positions(inputs[positions.scope], positions)
    model = splice(index, {scope: without_aliases(each.b) for scope, each in inputs.items() if each.b.taken_over})
    assert facts.fusion
    gone = [facts.fused.layers[node] for node in nodes]
    staying = tuple(layer for layer in facts.fusion.layers if layer not in gone)
    return Restored(replace(model, fusion=replace(facts.fusion, layers=staying)), layers)


class _Restoring(InlinedDecomposition):
    """The layers that are fused again bring their own guard of the mask's width."""

    is_for_lifting = True

    def _as_wide_as_the_mask(self, distance_st: str) -> str:
        return distance_st
