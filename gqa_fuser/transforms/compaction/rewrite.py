"""The pass. It runs whenever a model has layers that are written for compacted tokens."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gqa_fuser.analysis.recorded_signature import input_roles
from gqa_fuser.emit.mask_conventions import inputs_for
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import rewired
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.transforms.compaction.moves import SUFFIX, Moves
from gqa_fuser.transforms.compaction.region import find_region
from gqa_fuser.transforms.regions import Region
from gqa_fuser.transforms.skips import is_served


class CompactionPass(Rewrite):
    name = "compaction"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return decoder.fusion.has(Trait.COMPACT)

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        layers: dict[Scope, list[Node]] = {}
        for node in facts.index.nodes():
            if facts.fused.has(node, Trait.COMPACT) and facts.signature.new != 1 and not is_served(node):
                layers.setdefault(node.scope, []).append(node)
        self._regions = {scope: find_region(facts, scope, own) for scope, own in layers.items()}
        self._form = next((layer.form for layer in facts.fused.layers.values() if layer.form), None)
        self._moves = sum(region.moves for region in self._regions.values())
        self._places: dict[tuple[str, ...], tuple[str, str]] = {}  # forth and back, by the scope's path

    def rewrite(self) -> Model:
        facts = self.decoder.facts
        index = facts.index
        additions = {}
        renames: dict[Node, Mapping[str, str]] = {}
        for number, (scope, region) in enumerate(self._regions.items()):
            b = Builder(index.model.opset, index.names, f"gqa_fuser/compaction_{number}")
            moves = Moves(inputs_for(self._form, b, facts, scope, facts.past(scope), from_mask=True), region.reads)
            names = self._moved(region, moves)
            renames |= {node: _own(node, region, names) for node in region.reads}
            self._places[scope.path] = (moves.forth_bs, moves.back_bs)
            additions[scope] = b.finish()
        model = rewired(index, additions, renames)
        own = facts.fusion
        assert own
        # The mask now selects among the tokens, which could be taken for another role.
        model = model.annotated(moves=self._moves, inputs=own.inputs or input_roles(facts.signature))
        outputs = {node.output.name: names for node, names in renames.items() if node.op == GQA}
        return model.renamed({name: names[name] for name, names in outputs.items() if name in names})

    def _moved(self, region: Region, moves: Moves) -> dict[str, str]:
        """Adds the moves, and gives each tensor's name inside the region. Outside it, every name keeps its meaning."""
        taken = self.decoder.facts.index.names
        names = {}
        for tensor in region.entering:
            names[tensor.name] = unique(f"{tensor.name}/moved", taken)
            moves.move(tensor.name, tensor, moves.forth_bs, names[tensor.name])
        for tensor in region.leaving:
            names[tensor.name] = unique(tensor.name + SUFFIX, taken)
            moves.move(names[tensor.name], tensor, moves.back_bs, tensor.name)
        return names

    def check(self, rewritten: Decoder) -> None:
        """The places alone. What runs between the moves is for the comparison of the whole model."""
        evaluator = Evaluator(rewritten.facts)
        for scope in rewritten.facts.index.main.walk():
            if scope.path not in self._places:
                continue
            own = evaluator.for_past(rewritten.facts.past(scope))
            cut = own.unaudited_cut(scope, [scope.tensors[name] for name in self._places[scope.path]])
            for step in own.padded_steps():
                if self._form and self._form.counted and step.past and not step.valid[:, -1].all():
                    continue  # zeros at a row's end are spare room
                if not all(map(np.array_equal, own.run(cut, step), _expected_places(step))):
                    raise VerificationError("The tokens are not compacted in order. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        if not self._moves:
            return ()
        return (f"Each row's unpadded tokens go to its front for the layers, and back, in {self._moves} moves",)


def _own(node: Node, region: Region, names: Mapping[str, str]) -> dict[str, str]:
    tensors = [*region.reads[node], *filter(None, node.outputs)]
    return {tensor.name: names[tensor.name] for tensor in tensors if tensor.name in names}


def _expected_places(step: Step) -> list[Array]:
    forth_bs = np.argsort(~step.valid, axis=1, kind="stable")
    starts_b1 = np.arange(step.batch)[:, None] * step.new
    return [forth_bs + starts_b1, np.argsort(forth_bs, axis=1) + starts_b1]
