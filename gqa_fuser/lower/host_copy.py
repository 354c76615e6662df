"""Bring all that the host needs from the device in one copy a step, for providers that compute integers on the device.

A guard sets a shape from its count, and an If reads its condition, both on the host. Each copy makes the host wait for
the device. So the values become the sizes of one empty tensor, whose shape is then on the host. onnxruntime leaves a
node there if all its inputs are, so the rest of each guard launches no kernel.

The nodes are shims. They are added last, and taken out before the model is read.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TensorProto

from gqa_fuser.analysis.derive import derive_rewritten
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.shims import Shims, without_shims
from gqa_fuser.graph.assertion import counting_node, is_check
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.ir.settings import Settings

_PREFIX = "host"  # in the names of the new tensors
_SCALAR_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Equal", "Less", "Greater", "Where"})

Read = tuple[Tensor, Node]  # a tensor of one element that is not negative, with the node that needs it on the host


class HostCopyPass(Pass):
    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.kernel.has_integers_on_device and settings.guard

    def run(self) -> Decoder:
        return self.decoder.rewritten_as(with_one_host_copy(self.decoder.facts))


def with_one_host_copy(facts: Facts) -> Model:
    """The model with one copy in each scope for its guards and conditions. It replaces a copy that the model has."""
    own = facts.fusion
    if own is None:
        return facts.index.model
    others = [shim.source for shim in own.shims if f"/{_PREFIX}" not in shim.result.removeprefix(shim.source)]
    if len(others) < len(own.shims):
        tensors = (scope.lookup(name) for scope in facts.index.main.walk() for name in others)
        facts = derive_rewritten(without_shims(facts, keeps=list(filter(None, tensors))), facts)
    shims = Shims(facts, _PREFIX)
    on_device = _computed_from(facts.index.main, facts.index.main.inputs, through_shapes=False)
    for scope in facts.index.main.walk():
        _copy_together(shims, scope, _reads_on_host(scope, on_device))
    assert facts.fusion
    return shims.finish(facts.fusion)


def _computed_from(main: Scope, sources: Iterable[Tensor], through_shapes: bool) -> set[Tensor]:
    """The sources, and all that depends on their values or, with `through_shapes`, on them at all."""
    found = set(sources)
    for node in (node for scope in main.walk() for node in scope.nodes):
        is_followed = through_shapes or node.op not in ("Shape", "Size")
        if is_followed and (node.bodies or not found.isdisjoint(node.reads)):
            found.update(filter(None, node.outputs))
    return found


def _reads_on_host(scope: Scope, on_device: set[Tensor]) -> list[Read]:
    """What the scope's guards and If nodes need from the device, and can have before any of them runs."""
    guards = dict.fromkeys(counting_node(node) for node in scope.nodes if is_check(node))
    reads: list[Read] = []
    for node in guards:
        sums = _sums_behind(node.required(0), node, on_device)
        reads += [(node.required(0), node)] if sums is None else sums
    if not reads:
        return []
    reads += [(node.required(0), node) for node in scope.nodes if node.op == "If" and node.required(0) in on_device]
    waiting = _computed_from(scope, [node.output for _, node in reads], through_shapes=True)
    return [(tensor, node) for tensor, node in reads if tensor not in waiting]


def _sums_behind(count: Tensor, reader: Node, on_device: set[Tensor]) -> list[Read] | None:
    """The sums on the device from which the host can compute a count. None if it takes anything else from there."""
    node = count.producer
    if count not in on_device:
        return []
    if node and node.op == "ReduceSum":
        return [(count, reader)]
    if node is None or node.op not in _SCALAR_ARITHMETIC or set(count.consumers) != {reader}:
        return None
    parts = [_sums_behind(tensor, node, on_device) for tensor in node.reads]
    return None if None in parts else [read for part in parts for read in part or ()]


def _copy_together(shims: Shims, scope: Scope, reads: list[Read]) -> None:
    readers: dict[Tensor, list[Node]] = {}
    for tensor, node in reads:
        readers.setdefault(tensor, []).append(node)
    if not readers:
        return
    b = shims.inputs(scope).b
    conditions = {tensor for tensor, node in reads if node.op == "If"}
    numbers = [b.cast(tensor, TensorProto.INT64) if tensor in conditions else tensor for tensor in readers]
    sizes = b.op("Concat", [0], *(b.op("Reshape", number, [1]) for number in numbers), axis=0)
    on_host = b.op("Shape", b.op("ConstantOfShape", sizes))
    for axis, (tensor, nodes) in enumerate(readers.items(), start=1):
        result = shims.before(nodes, tensor, scope)
        if tensor in conditions:
            b.node("Greater", [b.op("Gather", on_host, axis), 0], [result])
        else:
            b.node("Gather", [on_host, axis], [result])
