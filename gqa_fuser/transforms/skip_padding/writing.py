"""The nodes of one scope's region, for the kept tokens, with the moves around them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.emit.reordering import constant_shape
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.transforms.regions import Region, operands_of, results_of
from gqa_fuser.transforms.resizing import Copier
from gqa_fuser.transforms.skip_padding.places import Places


class Writer:
    """A layer for compacted tokens that the region surrounds gets them so, with no further move."""

    def __init__(self, inputs: StepInputs, region: Region) -> None:
        self._inputs = inputs
        self._facts = inputs.facts
        self._b = inputs.b
        self._region = region
        self._places = Places(inputs)
        self._served = [node for node in inputs.scope.leaves() if self._can_serve(node)]

    def _can_serve(self, layer: Node) -> bool:
        region = self._region
        if not self._facts.fused.has(layer, Trait.COMPACT) or layer.output.is_output:
            return False
        is_fed = all(tensor.producer in region.reads for tensor in operands_of(self._facts, layer))
        return is_fed and not any(region.readers_outside(layer.output))

    def write(self) -> None:
        b = self._b
        region = self._region
        contexts = {layer.output for layer in self._served}
        names = {each: b.op("GatherND", each, self._places.dropping_1n2(each in contexts)) for each in region.entering}
        copier = Copier(self._inputs, names, self._shape_of)
        for node in region.reads:
            copier.copy(node)
        for tensor in (tensor for node in region.reads for tensor in results_of(node)):
            if tensor.is_output or set(region.readers_outside(tensor)).difference(self._served):
                b.node("GatherND", [copier.names[tensor], self._places.restoring_bs2(compact=False)], [tensor.name])
            else:
                copier.release(tensor)
        for layer in self._served:
            self._serve(layer, copier.names)

    def places(self, compact: bool) -> tuple[str, str]:
        return self._places.dropping_1n2(compact), self._places.restoring_bs2(compact)

    def _shape_of(self, node: Node) -> Argument:
        """It has to be right with the moves and without them."""
        dims = self._facts[node.output].dims
        constant = constant_shape(self._facts[node.required(0)].dims, dims) if node.op == "Reshape" else None
        return constant or self._places.sizes.shape(dims)

    def _serve(self, layer: Node, kept: Mapping[Tensor, str]) -> None:
        """Nothing reads its padded tokens now, so the kernel is told of each row's length wherever it can be."""
        b = self._b
        inputs = self._inputs
        operands = operands_of(self._facts, layer)
        names = list(layer.proto.input)
        for position, tensor in enumerate(layer.inputs[:3]):
            if tensor in operands:
                names[position] = b.op("GatherND", kept[tensor], self._places.restoring_bs2(compact=True))
        gqa = Gqa.read(layer).with_inputs(names)
        new = inputs.size(inputs.signature.new)
        padding_b = b.op("Sub", new, self._places.counts_b)
        if gqa.query_seqlens:
            gqa = replace(gqa, query_seqlens=b.op("Sub", gqa.query_seqlens, inputs.as_int32(padding_b)))
        else:  # after a past, the kernel takes the new tokens to be each row's last
            padding_b = b.op("Where", b.op("Greater", inputs.width, new), 0, padding_b)
        gqa = replace(gqa, seqlens_k=b.op("Sub", gqa.seqlens_k, inputs.as_int32(padding_b)))
        gqa.write(b, layer.proto.output, layer.proto.name)
