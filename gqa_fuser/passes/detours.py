"""Nodes that go around a finished model's tensors for its caller's sake, and taking them out again.

The model's record lists each by its two ends. So a later run can read the model as if they were not there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from onnx import TensorProto

from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.assertion import Assertions, guard_name
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import merged, rewired
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.ort import record
from gqa_fuser.ort.gqa import Gqa
from gqa_fuser.ort.record import Detour, Record
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.report import Restriction


class Detours:
    """Collects those of one edit."""

    def __init__(self, facts: Facts, prefix: str) -> None:
        self.facts = facts
        self._prefix = prefix
        self._inputs: dict[Scope, Inputs] = {}
        self._renames: dict[Node, dict[str, str]] = {}
        self._detours: list[Detour] = []

    def inputs(self, scope: Scope) -> Inputs:
        if scope not in self._inputs:
            facts = self.facts
            b = Builder(facts.index.model.opset, facts.index.names, f"gqa_fuser/{self._prefix}_{len(self._inputs)}")
            self._inputs[scope] = Inputs(b, facts, scope, facts.past(scope), facts.signature.mask is not None)
        return self._inputs[scope]

    def before(self, readers: Iterable[Node], tensor: Tensor, scope: Scope) -> str:
        """The name that those nodes now read in place of the tensor. A new node in that scope has to output it."""
        result = unique(f"{tensor.name}/{self._prefix}", self.facts.index.names)
        for node in readers:
            self._renames.setdefault(node, {})[tensor.name] = result
        self._detours.append(Detour(scope.branch, tensor.name, result, keeps_result=False))
        return result

    def after(self, tensor: Tensor, readers: Iterable[Node] = ()) -> str:
        """The name that the tensor's producer now writes, and `readers` read. A new node has to output the old one."""
        assert tensor.producer
        source = unique(f"{tensor.name}/{self._prefix}", self.facts.index.names)
        for node in (tensor.producer, *readers):
            self._renames.setdefault(node, {})[tensor.name] = source
        self._detours.append(Detour(tensor.scope.branch, source, tensor.name, keeps_result=True))
        return source

    def guard(self, layers: Iterable[Node], counts: Iterable[tuple[Restriction, str]]) -> None:
        """Make GroupQueryAttention nodes of one scope raise if any of these counts of faults is positive."""
        layers = list(layers)
        scope = layers[0].scope
        b = self.inputs(scope).b
        lengths = Gqa.read(layers[0]).seqlens_k
        assert lengths
        assertions = Assertions(b)
        checked = b.cast(lengths, TensorProto.INT64)
        for restriction, count in counts:
            checked = assertions.check(checked, count, guard_name(restriction.code, restriction.message))
        b.node("Cast", [checked], [self.before(layers, lengths, scope)], to=TensorProto.INT32)

    def finish(self, own: Record) -> Model:
        """The new model, with that record."""
        if not self._detours:
            return self.facts.index.model
        additions = {scope: inputs.b.finish() for scope, inputs in self._inputs.items()}
        model = rewired(self.facts.index, additions, self._renames)
        record.write(model.proto, replace(own, detours=(*own.detours, *self._detours)))
        return model


def without_detours(facts: Facts, keeps: Collection[Tensor] = (), found: Sequence[Detour] = ()) -> Model:
    """But for those that start at one of `keeps`.

    `found` are those that go around the caches, by what their nodes are. They count if another tool has renamed the
    tensors. Any other that cannot be found stays in the model, and one that makes a present stays in its record too.
    """
    own = facts.recorded.record
    model = facts.index.model
    sources = {tensor.name for tensor in keeps}
    if own is None or all(detour.source in sources for detour in own.detours):
        return model
    index = Index(model)
    wanted = [detour for detour in own.detours if detour.source not in sources]
    lost = [detour for detour in wanted if detour.keeps_result and not any(_ends(index, detour))]
    if lost and sum(detour.keeps_result for detour in found) == sum(detour.keeps_result for detour in wanted):
        wanted, lost = list(dict.fromkeys([*found, *wanted])), []
    copies = []
    names: dict[Tensor, Tensor] = {}
    for detour in wanted:
        for source, result in _ends(index, detour):
            assert result.producer
            copies.append(result.producer)
            names |= {source: result} if detour.keeps_result else {result: source}
    stripped = merged(index, copies, names)
    kept = [detour for detour in own.detours if detour.source in sources]
    record.write(stripped.proto, replace(own, detours=(*kept, *lost)))
    return stripped


def _ends(index: Index, detour: Detour) -> Iterator[tuple[Tensor, Tensor]]:
    """Its source and its result, if the model has them."""
    for scope in index.main.walk():
        source, result = scope.lookup(detour.source), scope.tensors.get(detour.result)
        if scope.branch == detour.branch and source and result and result.producer:
            yield source, result
