"""Decompose each fused operator, and splice the standard nodes into a copy of the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gqa_fuser.analysis.given_roles import input_roles
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.counted_positions import find_counted_positions, restore_positions, why_only_counted
from gqa_fuser.decompositions.decompose import require_editable
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.export_formula import ExportFormulas, has_adapters
from gqa_fuser.decompositions.gqa import decompose_gqa
from gqa_fuser.decompositions.gqa_lengths import LengthsReader
from gqa_fuser.decompositions.inlining import (
    MASK_WIDTH,
    OPERATORS_SINCE,
    InlinedDecomposition,
    InlinedWithOperators,
    without_aliases,
)
from gqa_fuser.decompositions.stacked_rotary import require_one_rotary_table
from gqa_fuser.emit.mask_conventions import SpareRoomInputs, StepInputs
from gqa_fuser.files.config import Config
from gqa_fuser.graph.assertion import passed_through
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.fusion import SHORT_MASKS, Fusion
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.standard_ops import declare_opsets, is_standard
from gqa_fuser.options import Progress
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.runtime.attention_ops import is_attention_op
from gqa_fuser.unfusing.layers import InlinedGqa, InlinedGqaWithOperators, Layers
from gqa_fuser.unfusing.operators import OPERATORS
from gqa_fuser.unfusing.opset import raise_node, require_raisable
from gqa_fuser.unfusing.weights import holds_weights


@dataclass(frozen=True)
class Rewritten:
    model: Model  # the one given, if no node was replaced and the opset stays
    replaced: tuple[Node, ...]
    grouped: tuple[ExistingGqa, ...]  # those of them that were GroupQueryAttention
    left: dict[Node, str]  # with the reason


def rewrite(
    facts: Facts,
    config: Config,
    opset: int,
    progress: Progress,
    keeps_guards: bool = False,
    staying: Mapping[Node, str] | None = None,
) -> Rewritten:
    """Replaces the fused operators. GroupQueryAttention goes from all layers or none, since they share one caller.

    Those that hold quantized weights are left to the next step.
    `staying` has the reasons for which such nodes were left in another reading of the same model.
    """
    model = facts.index.model
    require_raisable(model, opset)
    nodes = [node for node in facts.index.nodes() if not is_standard(node.proto, model.opset)]
    nodes = [node for node in nodes if not holds_weights(facts, node)]
    found = why_only_counted(facts)
    reasons = {node.label: reason for node, reason in (staying or {}).items()}
    left = {node: why for node in nodes if node.op == GQA and (why := found or reasons.get(node.label))}
    rewriter = _Rewriter(facts, config, opset, keeps_guards)
    left |= rewriter.spell_all([node for node in nodes if node not in left], progress)
    if rewriter.grouped and any(node.op == GQA for node in left):
        left |= {each.node: "another GroupQueryAttention node has to stay" for each in rewriter.grouped}
        rewriter = _Rewriter(facts, config, opset, keeps_guards)
        rewriter.spell_all([node for node in nodes if node not in left], progress)
    replaced = tuple(node for node in nodes if node not in left)
    result = rewriter.finish() if replaced or opset != model.opset else model
    return Rewritten(result, replaced, tuple(rewriter.grouped), left)


def with_only(facts: Facts, nodes: Sequence[Node]) -> Model:
    """The model with just these nodes decomposed, none of which is GroupQueryAttention."""
    rewriter = _Rewriter(facts, Config(), facts.index.model.opset, keeps_guards=True)
    rewriter.spell_all(nodes, lambda stage, done, total: None)
    return rewriter.finish()


def _require_growing_cache(e: Decomposition) -> None:
    """Refuses another tool's node whose past and present have one fixed size. Standard nodes give a longer present."""
    graph = e.facts.index.model.proto.graph
    declared = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.output)}
    for past, present in e.facts.signature.presents.items():
        slots = [dim.dim_value for tensor in (past, present) for dim in declared[tensor.name][2:3]]
        if past in e.node.inputs and len(slots) == 2 and slots[0] == slots[1] > 0:
            raise e.refuse(f"a cache that is fixed at {slots[0]} slots")


class _Rewriter:
    def __init__(self, facts: Facts, config: Config, opset: int, keeps_guards: bool) -> None:
        index = facts.index
        self._facts = facts
        self._config = config
        self._opset = opset
        self._keeps_guards = keeps_guards
        self._reader = LengthsReader(Evaluator(facts))
        self._formulas = ExportFormulas(self._reader)
        self.grouped: list[ExistingGqa] = []
        self._inputs: dict[Scope, StepInputs] = {}
        for scope in index.main.walk():
            builder = Builder(opset, index.names, "unfused")
            self._inputs[scope] = StepInputs(builder, facts, scope, facts.past(scope), from_mask=False)
        self._layers = {scope: Layers(inputs, keeps_guards) for scope, inputs in self._inputs.items()}
        outputs = [tensor for node in index.nodes() for tensor in node.outputs if tensor]
        self._read = {tensor for tensor in outputs if tensor.consumers or tensor.is_output}

    def spell_all(self, nodes: Sequence[Node], progress: Progress) -> dict[Node, str]:
        """Decomposes the nodes, and returns those that cannot be decomposed, each with the reason."""
        left = {}
        for done, node in enumerate(nodes):
            progress("Rewriting", done, len(nodes))
            with attempt(f"to unfuse {node.proto.op_type} '{node.label}'") as outcome:
                self._spell(node)
            if outcome.refused:
                left[node] = outcome.reason
        return left

    def _spell(self, node: Node) -> None:
        if node.op != GQA and node.op not in OPERATORS:
            raise Refuse(Code.OPERATOR_FORM, f"gqa-fuser has no decomposition of {node.proto.op_type}")
        # Sizes and masks are only known outside loops, and only attention needs them.
        require_editable(node.scope if is_attention_op(node) else self._facts.index.main)
        inputs = self._inputs[node.scope]
        inputs.b.name_under(node.proto.name or node.output.name)
        has_operators = self._opset >= OPERATORS_SINCE
        if node.op != GQA:
            OPERATORS[node.op](
                (InlinedWithOperators if has_operators else InlinedDecomposition)(inputs, node, self._read)
            )
            return
        kind = InlinedGqaWithOperators if has_operators else InlinedGqa
        decomposition = kind(self._layers[node.scope], node, self._read)
        require_one_rotary_table(self._config, self._facts)
        if has_adapters(self._facts, node):
            self.grouped.append(self._formulas.decompose(decomposition))
            return
        _require_growing_cache(decomposition)
        self.grouped.append(decompose_gqa(decomposition, self._reader))

    def finish(self) -> Model:
        """The new model. Without GroupQueryAttention it has no layers in its record, and fewer guards."""
        index = self._facts.index
        drops_guards = bool(self.grouped and self._facts.fusion) and not self._keeps_guards
        positions = find_counted_positions(self._facts) if self.grouped else []
        for tensor in positions:
            self._restore(tensor)
        for node in index.nodes():
            b = self._inputs[node.scope].b
            b.name_under("unfused")
            raise_node(b, self._facts, node)
            if drops_guards and node.origin and passed_through(node.origin) and node.output not in positions:
                b.copy(node, node.inputs, node.output.name)  # the Identity that a guard was opened into
        builders = {scope: inputs.b for scope, inputs in self._inputs.items() if inputs.b.taken_over}
        model = splice(index, {scope: without_aliases(b) for scope, b in builders.items()})
        declare_opsets(model.proto, self._opset)
        if self.grouped:
            model = replace(model, fusion=self._record())
        shims = tuple(each for layers in self._layers.values() if layers.counting for each in layers.counting.shims)
        if shims:  # so that `fuse` can read the model, and give it that reading of the mask again
            inputs = input_roles(self._facts.signature)
            return replace(model, fusion=Fusion(inputs=inputs, shims=shims, counts_mask=True))
        return model

    def _restore(self, positions: Tensor) -> None:
        """Rebuilds counted positions. If the original only counted its mask, they still allow for spare room."""
        inputs = self._inputs[positions.scope]
        inputs.b.name_under("unfused")
        kind = SpareRoomInputs if any(each.counts_mask for each in self.grouped) else StepInputs
        restore_positions(kind(inputs.b, self._facts, inputs.scope, inputs.past, from_mask=False), positions)

    def _record(self) -> Fusion | None:
        """A record of the short masks that the export took, so that a later `fuse` does not take those for a buffer."""
        earlier = self._facts.fusion or Fusion()
        kind = next((trait for trait in SHORT_MASKS if earlier.has(trait)), None)
        return Fusion(restrictions=(MASK_WIDTH,), short_masks=kind) if kind else None
