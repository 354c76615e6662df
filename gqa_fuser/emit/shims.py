"""Add and remove shims: nodes that wrap a finished model's tensors for its caller's sake.

The model's record lists each shim by its two ends, so a later run can read the model as if they were not there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.mask_conventions import StepInputs, trusts_mask
from gqa_fuser.graph.assertion import Assertions, guard_name
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import merged, rewired
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.fusion import Fusion, Shim
from gqa_fuser.graph.index import Index, Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.report import Restriction
from gqa_fuser.runtime.gqa import Gqa


class Shims:
    """Collects the shims of one edit, and applies them together."""

    def __init__(self, facts: Facts, prefix: str) -> None:
        self.facts = facts
        self._prefix = prefix
        self._inputs: dict[Scope, StepInputs] = {}
        self._renames: dict[Node, dict[str, str]] = {}
        self._shims: list[Shim] = []

    def inputs(self, scope: Scope) -> StepInputs:
        if scope not in self._inputs:
            facts = self.facts
            b = Builder(facts.index.model.opset, facts.index.names, f"gqa_fuser/{self._prefix}_{len(self._inputs)}")
            self._inputs[scope] = StepInputs(b, facts, scope, facts.past(scope), facts.signature.mask is not None)
            self._inputs[scope].trusts_mask = trusts_mask(facts)
        return self._inputs[scope]

    def before(self, readers: Iterable[Node], tensor: Tensor, scope: Scope) -> str:
        """Make these nodes read a new name in place of the tensor, and return it.

        The caller adds the node that outputs it.
        """
        result = unique(f"{tensor.name}/{self._prefix}", self.facts.index.names)
        for node in readers:
            self._renames.setdefault(node, {})[tensor.name] = result
        self._shims.append(Shim(scope.branch, tensor.name, result, keeps_result=False))
        return result

    def after(self, tensor: Tensor, readers: Iterable[Node] = ()) -> str:
        """Make the tensor's producer and `readers` use a new name, and return it.

        The caller adds a node for the old name.
        """
        assert tensor.producer
        source = unique(f"{tensor.name}/{self._prefix}", self.facts.index.names)
        for node in (tensor.producer, *readers):
            self._renames.setdefault(node, {})[tensor.name] = source
        self._shims.append(Shim(tensor.scope.branch, source, tensor.name, keeps_result=True))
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

    def finish(self, own: Fusion) -> Model:
        """The model with the shims added, and with `own` as its annotations, extended by them."""
        if not self._shims:
            return self.facts.index.model
        additions = {scope: inputs.b.finish() for scope, inputs in self._inputs.items()}
        model = rewired(self.facts.index, additions, self._renames)
        return replace(model, fusion=replace(own, shims=(*own.shims, *self._shims)))


def without_shims(facts: Facts, keeps: Collection[Tensor] = (), found: Sequence[Shim] = ()) -> Model:
    """The model with its shims removed, except for those that start at one of `keeps`.

    `found` has the cache shims as recognised from their nodes. They are used if another tool has renamed the tensors.
    Any other shim that cannot be found stays in the model, and one that makes a present stays in its record too.
    """
    own = facts.fusion
    model = facts.index.model
    sources = {tensor.name for tensor in keeps}
    if own is None or all(shim.source in sources for shim in own.shims):
        return model
    index = Index(model)
    wanted = [shim for shim in own.shims if shim.source not in sources]
    lost = [shim for shim in wanted if shim.keeps_result and not any(_ends(index, shim))]
    if lost and sum(shim.keeps_result for shim in found) == sum(shim.keeps_result for shim in wanted):
        wanted, lost = list(dict.fromkeys([*found, *wanted])), []
    copies = []
    names: dict[Tensor, Tensor] = {}
    for shim in wanted:
        for source, result in _ends(index, shim):
            assert result.producer
            copies.append(result.producer)
            names |= {source: result} if shim.keeps_result else {result: source}
    stripped = merged(index, copies, names)
    kept = [shim for shim in own.shims if shim.source in sources]
    return stripped.annotated(shims=(*kept, *lost))


def _ends(index: Index, shim: Shim) -> Iterator[tuple[Tensor, Tensor]]:
    """The shim's source and result tensors, if the model still has them."""
    for scope in index.main.walk():
        source, result = scope.lookup(shim.source), scope.tensors.get(shim.result)
        if scope.branch == shim.branch and source and result and result.producer:
            yield source, result
