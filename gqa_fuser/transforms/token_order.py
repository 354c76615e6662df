"""The one finder and the one lowering of token regions.

A region's nodes see their tokens in another order than the rest of the graph: compacted, packed, or the last alone.
Each `TokenOrder` says which nodes may join such a region, and builds the moves across its edge.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

from onnx import NodeProto

from gqa_fuser.analysis.given_roles import input_roles
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW
from gqa_fuser.analysis.size import Atom
from gqa_fuser.decompositions.inlining import MASK_WIDTH
from gqa_fuser.emit.guards import ViolationCounts, after_guards
from gqa_fuser.emit.mask_conventions import SpareRoomInputs, StepInputs, inputs_for, trusts_mask
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.assertion import Assertions, guard_name
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.fusion import FusedLayer
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import FuseReport, Restriction
from gqa_fuser.transforms.regions import (
    TokenRegion,
    by_token,
    has_movable_edge,
    results_of,
)

_SIZED_BY_INPUT = ("Reshape", "Expand")


class TokenOrder(ABC):
    """One order of tokens, for one scope of a model."""

    suffix: ClassVar[str]  # of the tensors inside the region
    keeps_shapes: ClassVar[bool] = False  # True if the tokens only change places
    has_own_guard = False  # True if no fused layer checks the mask's width, and the settings allow a guard

    def __init__(self, facts: Facts, scope: Scope, builder: Builder) -> None:
        self.facts = facts
        self.scope = scope
        self.b = builder
        form = next(iter(facts.fusion.forms), None) if facts.fusion else None
        given = (builder, facts, scope, facts.past(scope), facts.signature.mask is not None)
        is_unfused_counting = facts.fusion is not None and facts.fusion.counts_mask
        self.inputs = SpareRoomInputs(*given) if is_unfused_counting else inputs_for(form, *given)
        self.inputs.trusts_mask = trusts_mask(facts)
        self.names: dict[Tensor, str] = {}  # what stands for each of the model's tensors inside the region
        self.moves: set[str] = set()  # the results of the nodes that read-back has to take out
        self.layers: dict[FusedLayer, FusedLayer] = {}  # the new annotations of the layers that were changed

    # Finding

    @functools.cached_property
    def region(self) -> TokenRegion:
        """The most nodes that can take this order."""
        required = self.required()
        region = by_token(self.facts, self.scope.leaves(), required | self.optional())
        region.drop([node for node in self.excluded(region) if node not in required])
        while unfit := [node for node in region.reads if node not in required and not self.can_cross(region, node)]:
            region.drop(unfit)
        return self.trimmed(region)

    def required(self) -> dict[Node, list[Tensor]]:
        """The nodes that must be in the region, each with its inputs that have the tokens."""
        return {}

    def optional(self) -> dict[Node, list[Tensor]]:
        """Further nodes that may be in it, although they do not treat each token alone."""
        return {}

    @abstractmethod
    def excluded(self, region: TokenRegion) -> Iterable[Node]:
        """The nodes of the region that would not be exact in this order."""

    def can_cross(self, region: TokenRegion, node: Node) -> bool:
        """True if each of the node's tensors that crosses the region's edge can be moved."""
        return has_movable_edge(self.facts, region, node)

    def trimmed(self, region: TokenRegion) -> TokenRegion:
        """The region without the nodes that gain nothing from being in it."""
        return region

    # Lowering

    def lower(self) -> list[NodeProto]:
        """The region's nodes in this order, with the moves around them. They are to be spliced into the scope."""
        region = self.region
        self.names = {tensor: self.b.keep(self.enter(tensor)) for tensor in region.entering}
        results = [tensor for node in region.reads for tensor in results_of(node)]
        leaving = set(region.leaving)
        self.names |= {tensor: self.inner_name(tensor, tensor in leaving) for tensor in results}
        copies = [copy for node in region.reads for copy in self.copied(node)]
        for tensor in results:
            if tensor in leaving:
                self.leave(tensor)
            elif not self.keeps_shapes:
                self.release(tensor)
        self.finish()
        return [*self.b.finish(), *copies]

    def inner_name(self, tensor: Tensor, is_leaving: bool) -> str:
        """A tensor keeps its name inside the region if it has the same shape there, and is not seen outside."""
        keeps_its_name = self.keeps_shapes and not is_leaving
        return tensor.name if keeps_its_name else unique(tensor.name + self.suffix, self.facts.index.names)

    def finish(self) -> None:  # noqa: B027
        """Adds any nodes that the order needs outside the region."""

    @abstractmethod
    def enter(self, tensor: Tensor) -> str:
        """Adds the nodes that give the tensor's tokens this order, and returns the name of their result."""

    @abstractmethod
    def leave(self, tensor: Tensor) -> None:
        """Adds the nodes that compute the model's tensor from the one that stands for it inside the region."""

    def sizes_for(self, node: Node) -> Argument:
        """The second input of a Reshape or an Expand. It has to be right with the moves and without them."""
        return node.required(1)

    def copied(self, node: Node) -> list[NodeProto]:
        """The node as it is inside the region."""
        copy = NodeProto()
        copy.CopyFrom(node.proto)
        inner = {each for each in node.reads if each in self.region.reads[node] or each.producer in self.region.reads}
        copy.input[:] = [
            self.names.get(each, name) if each in inner else name
            for each, name in zip(node.inputs, copy.input, strict=True)
        ]
        copy.output[:] = [self.names.get(each, each.name) if each else "" for each in node.outputs]
        if node.op in _SIZED_BY_INPUT and not self.keeps_shapes:
            copy.input[1] = self.b.keep(self.b.argument(self.sizes_for(node)))
            del copy.attribute[:]
        if entry := self.facts.fused.layers.get(node):
            self.layers[entry] = replace(entry, output=copy.output[0])
        return [copy]

    def release(self, tensor: Tensor) -> None:
        """Lets no node need the old tensor just for its shape or its type."""
        for node in tensor.consumers:
            info = self.facts[node.output]
            if node.scope is not self.scope or node.output in self.names or tensor in node.value_reads:
                continue
            if node.op == "CastLike":
                self.b.node("Cast", node.inputs[:1], [node.output.name], to=info.dtype)
            elif info.values and self.inputs.can_build(info.items):
                value = self.inputs.shape(info.items) if info.dims else self.inputs.scalar(info.items[0])
                self.b.node("Identity", [value], [node.output.name])

    def move(self, result: str) -> str:
        """Notes that a node with this result is one of the moves."""
        self.moves.add(result)
        return result

    def guarded(self, numbers: str) -> str:
        """The same int64 values, once a guard has checked that the mask's columns are the tokens."""
        if not self.has_own_guard:
            return after_guards(self.inputs, numbers, self.scope.leaves())
        measured = StepInputs(self.b, self.facts, self.scope, self.inputs.past, from_mask=False)
        if not measured.can_build([measured.total]):
            raise UsageError("The model does not show how many tokens its mask covers, so none can be left out.")
        faults = ViolationCounts(measured).unequal(measured.width, measured.size(measured.total))
        return Assertions(self.b).check(numbers, faults, guard_name(MASK_WIDTH.code, MASK_WIDTH.message))


class MovedSizes(StepInputs):
    """The rows and tokens of a moved tensor, read off its shape. They stay right if the moves are taken out."""

    def __init__(self, inputs: StepInputs, moved: str, batch_axis: int = 0) -> None:
        super().__init__(inputs.b, inputs.facts, inputs.scope, inputs.past, from_mask=True)
        self._moved = moved
        self._axes = {BATCH: batch_axis, NEW: batch_axis + 1}

    def _atom(self, atom: Atom) -> str:
        if atom.name not in self._axes:
            return super()._atom(atom)
        return self.b.op("Gather", self.b.op("Shape", self._moved), [self._axes[atom.name]])


Order = TypeVar("Order", bound=TokenOrder)


class TokenRegionPass(Rewrite, Generic[Order]):
    """Lowers the regions of `orders`, which a subclass fills with one for each scope."""

    orders: list[Order]

    def builder(self) -> Builder:
        index = self.decoder.facts.index
        return Builder(index.model.opset, index.names, f"gqa_fuser/{self.name}")

    def rewrite(self) -> Model:
        facts = self.decoder.facts
        if not self.orders:
            return self.decoder.model
        for order in self.orders:
            order.has_own_guard = any(each.enforced for each in self._restrictions)
        model = splice(facts.index, {order.scope: order.lower() for order in self.orders})
        fusion = self.decoder.fusion
        changed = {old: new for order in self.orders for old, new in order.layers.items()}
        model = model.annotated(layers=tuple(changed.get(layer, layer) for layer in fusion.layers))
        model = model.annotated(restrictions=tuple(dict.fromkeys((*fusion.restrictions, *self._restrictions))))
        # The mask now selects among the tokens, which could be taken for another role.
        model = model.annotated(inputs=fusion.inputs or input_roles(facts.signature))
        graphs = (model.proto.graph, *graphs_in(model.proto.graph.node))
        results = {node.output[0] for graph in graphs for node in graph.node}
        return self.finished(model, sum(len(order.moves & results) for order in self.orders))

    @abstractmethod
    def finished(self, model: Model, moves: int) -> Model:
        """The model with the number of its moves noted, so that read-back can tell whether it has found them all."""

    @property
    def _restrictions(self) -> list[Restriction]:
        """A region reads the mask's last columns as the new tokens. Fused layers have that restriction already."""
        is_new = self.orders and not self.decoder.fusion.layers and self.decoder.facts.signature.mask is not None
        return [replace(MASK_WIDTH, enforced=self.settings.guard)] if is_new else []

    def report(self, report: FuseReport) -> FuseReport:
        restrictions = tuple(dict.fromkeys((*report.restrictions, *self._restrictions)))
        return replace(super().report(report), restrictions=restrictions)

    def evaluators(self, rewritten: Decoder) -> Iterator[tuple[Order, Scope, Evaluator]]:
        """Each order with its scope in the new model, and an evaluator for the steps of that scope."""
        facts = rewritten.facts
        scopes = {scope.path: scope for scope in facts.index.main.walk()}
        for order in self.orders:
            scope = scopes[order.scope.path]
            yield order, scope, rewritten.evaluator.for_past(facts.past(scope))
