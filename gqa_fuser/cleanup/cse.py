"""The pass for nodes that compute nothing: copies, casts to the same type, repeated sizes, and constants."""

from __future__ import annotations

import gc
from collections.abc import Hashable

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.cleanup.norms.normal_form import COPIES
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.edit import merged, with_initializers
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import is_stub
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, Rewrite
from gqa_fuser.ir.settings import Settings

# What passes count the mask with.
_COUNTING = {
    *("Shape", "Gather", "Squeeze", "Unsqueeze", "Slice", "Equal", "Less", "Where", "Add", "Sub", "Mul", "Sign"),
    *("Range", "CumSum", "ReduceSum", "ReduceMax"),
}


class CsePass(Rewrite):
    name = "tidy"
    effect = Effect.NONE

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.lean

    def rewrite(self) -> Model:
        gc.collect(1)  # the analyses of the passes before are full of cycles, and this one makes several more
        facts = self.decoder.facts
        sources: dict[Node, Tensor] = {}
        shadowed = facts.index.shadowed()
        for scope in facts.index.main.walk():
            sources |= _Sources(facts, shadowed).of(scope)
        model = merged(facts.index, sources, {node.output: source for node, source in sources.items()})
        model = with_initializers(model)
        return self.decoder.model if model.proto == self.decoder.model.proto else model

    def check(self, rewritten: Decoder) -> None:
        """No value is computed in another way. The comparison of the whole model covers the rest."""
        if rewritten.model.interface != self.decoder.model.interface:
            raise VerificationError("Removing copies changed the interface. This is a fault in gqa-fuser.")


class _Sources:
    """For each node of a scope that can go, the earlier tensor that has its value."""

    def __init__(self, facts: Facts, shadowed: set[str]) -> None:
        self._facts = facts
        self._shadowed = shadowed
        self._first: dict[Hashable, Tensor] = {}
        self._found: dict[Node, Tensor] = {}

    def of(self, scope: Scope) -> dict[Node, Tensor]:
        for node in scope.nodes:
            source = self._source(node)
            if source and not node.output.is_output and self._shadowed.isdisjoint((node.output.name, source.name)):
                self._found[node] = source
        return self._found

    def _source(self, node: Node) -> Tensor | None:
        facts = self._facts
        if node.op in COPIES:
            is_a_copy = node.op == "Identity" or facts[node.output].dtype == facts[node.required(0)].dtype != 0
            return node.required(0) if is_a_copy else None
        if node.op not in _COUNTING or facts[node.output].dtype not in (TensorProto.INT64, TensorProto.BOOL):
            return None
        producer = node.required(0).producer
        if node.op == "Gather" and (producer is None or producer.op != "Shape"):  # a guard's lookup, or a move
            return None
        key = (node.op, node.attribute_key(), *map(self._value, node.inputs))
        first = self._first.setdefault(key, node.output)
        return None if first is node.output else first

    def _value(self, tensor: Tensor | None) -> Hashable:
        while tensor and tensor.producer in self._found:
            tensor = self._found[tensor.producer]
        stored = tensor.stored if tensor else None
        if stored is None or is_stub(stored) or stored.data_type == TensorProto.STRING:
            return tensor
        return stored.data_type, tuple(stored.dims), self._facts.index.model.weights.array(stored).tobytes()
