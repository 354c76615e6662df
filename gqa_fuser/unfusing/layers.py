"""A GroupQueryAttention node as it is written out: with its guards, and with the input's reading of the mask."""

from __future__ import annotations

from collections.abc import Collection

from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.inlining import InlinedDecomposition, InlinedWithOperators
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.runtime.gqa import Gqa, Lengths
from gqa_fuser.unfusing.counting import Counting
from gqa_fuser.unfusing.differences import Guards


class Layers:
    """What the layers of one scope share."""

    def __init__(self, inputs: StepInputs, keeps_guards: bool) -> None:
        self.inputs = inputs
        self.guards = Guards(inputs, keeps_guards)
        self.counting: Counting | None = None


class InlinedGqa(InlinedDecomposition):
    def __init__(self, layers: Layers, node: Node, used: Collection[Tensor]) -> None:
        super().__init__(layers.inputs, node, used)
        self._layers = layers
        self._layer: ExistingGqa | None = None
        self._counting: Counting | None = None

    def stand_for(self, layer: ExistingGqa) -> None:
        self._layer = layer
        if layer.counts_mask and layer.lengths is Lengths.TOKENS:
            layers = self._layers
            self._counting = layers.counting = layers.counting or Counting(layers.inputs, layer)

    def slots_of(self, mask: Tensor) -> Argument:
        return self._counting.mask if self._counting else mask

    def borrowed(self, present: Tensor | None) -> str:
        appended = self._counting.appended.get(present) if self._counting and present else None
        return appended or super().borrowed(present)

    def distance(self, first: Argument, new: str, total: str) -> str:
        assert self._layer
        return super().distance(self._layers.guards.passed(self.b.argument(first), self._layer), new, total)

    def finish(self, *results: str) -> None:
        assert self._layer
        context = self._layers.guards.after(results[0], self._layer, has_passed=self._distance_st is not None)
        results = (context, *results[1:])
        if self._counting is None:
            super().finish(*results)
            return
        super().finish(results[0])
        for present, appended in zip(self.node.outputs[1:], results[1:], strict=False):
            if present and present in self._used:
                self._counting.write_present(appended, present, Gqa.read(self.node).kv_num_heads)


class InlinedGqaWithOperators(InlinedGqa, InlinedWithOperators):
    pass
