"""`--padding compact`: move each row's unpadded tokens to its front for the layers, and back after them."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from gqa_fuser.analysis.signature import NEW
from gqa_fuser.analysis.size import symbols
from gqa_fuser.emit.guards import after_guards
from gqa_fuser.emit.reordering import stable_places
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.probe.step import Step
from gqa_fuser.transforms.regions import (
    TokenRegion,
    is_idle_start,
    operands_of,
    results_of,
    rows_mark,
)
from gqa_fuser.transforms.token_order import TokenOrder, TokenRegionPass


class CompactOrder(TokenOrder):
    """A stable permutation of each row's new tokens. The region has the layers, and as much else as saves moves."""

    suffix = "/compact"
    keeps_shapes = True

    def required(self) -> dict[Node, list[Tensor]]:
        fused = self.facts.fused
        layers = [node for node in self.scope.leaves() if fused.has(node, Trait.COMPACT)]
        return {node: operands_of(self.facts, node) for node in layers if not fused.has(node, Trait.PACKED)}

    def excluded(self, region: TokenRegion) -> Iterable[Node]:
        shows_the_tokens = NEW in symbols(self.facts.signature.new)
        return () if shows_the_tokens else region.reads

    def trimmed(self, region: TokenRegion) -> TokenRegion:
        """Drops what saves no move, such as the head, whose logits are far wider than its input."""
        least = TokenRegion(self.required())
        others = [node for node in region.reads if node not in least.reads]
        for node in reversed(others):
            inputs = set(region.reads[node])
            is_read = any(map(region.readers_within, results_of(node)))
            if not is_read and len(inputs) == 1 and rows_mark(self.facts, *inputs):
                region.drop([node])
        for node in others:
            if node in region.reads and is_idle_start(self.facts, region, node):
                region.drop([node])
        return region if region.moves < least.moves else least

    @functools.cached_property
    def places(self) -> tuple[str, str]:
        """The indices that compact the tokens, and those that put them back. They count through the rows end to end."""
        b, inputs = self.b, self.inputs
        within_row_bs = stable_places(b, after_guards(inputs, inputs.valid_bs, self.region.reads), inputs.counter_s)
        slots_bs = b.op("Add", inputs.row_starts_b1, inputs.counter_s)
        forth_bs = b.op("ScatterElements", slots_bs, within_row_bs, slots_bs, axis=1)
        return forth_bs, b.op("Add", within_row_bs, inputs.row_starts_b1)

    def enter(self, tensor: Tensor) -> str:
        return self._gather(tensor.name, tensor, self.places[0], unique(f"{tensor.name}/moved", self.facts.index.names))

    def leave(self, tensor: Tensor) -> None:
        self._gather(self.names[tensor], tensor, self.places[1], tensor.name)

    def _gather(self, source: str, like: Tensor, places_bs: str, result: str) -> str:
        b = self.b
        others = (self.facts[like].shape or (None,) * 3)[2:]
        rows = b.op("Flatten", source, axis=2) if len(others) == 1 else b.op("Reshape", source, [-1, *others])
        b.node("Gather", [rows, places_bs], [result])
        return self.move(result)


class CompactionPass(TokenRegionPass[CompactOrder]):
    name = "compaction"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return decoder.fusion.has(Trait.COMPACT)

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        orders = [CompactOrder(facts, scope, self.builder()) for scope in facts.index.main.walk()]
        self.orders = [order for order in orders if facts.signature.new != 1 and order.required()]

    def finished(self, model: Model, moves: int) -> Model:
        return model.annotated(moves=moves)

    def check(self, rewritten: Decoder) -> None:
        """Checks the indices alone. What runs between the moves is for the comparison of the whole model."""
        for order, scope, evaluator in self.evaluators(rewritten):
            cut = evaluator.unaudited_cut(scope, [scope.tensors[name] for name in order.places])
            for step in evaluator.padded_steps():
                if rewritten.fusion.is_counted and step.past and not step.valid[:, -1].all():
                    continue  # zeros at a row's end are spare room
                if not all(map(np.array_equal, evaluator.run(cut, step), _expected_places(step))):
                    raise VerificationError("The tokens are not compacted in order. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        moves = sum(order.region.moves for order in self.orders)
        text = f"Each row's unpadded tokens go to its front for the layers, and back, in {moves} moves"
        return (text,) if moves else ()


def _expected_places(step: Step) -> list[Array]:
    forth_bs = np.argsort(~step.valid, axis=1, kind="stable")
    starts_b1 = np.arange(step.batch)[:, None] * step.new
    return [forth_bs + starts_b1, np.argsort(forth_bs, axis=1) + starts_b1]
