"""The one place where a graph's nodes change: splice new ones in, and drop those that they leave unused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from gqa_fuser.errors import GqaFuserError
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node, Scope, stable_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in


def splice(index: Index, additions: Mapping[Scope, Sequence[NodeProto]], weights: Sequence[TensorProto] = ()) -> Model:
    """A copy of the model with nodes added to its scopes, and weights to its main graph.

    A new node takes over any existing tensor that it outputs. An expansion replaces its node if a new one reads or
    takes over a tensor of it.
    """
    model = index.model.copy()
    wanted = {name for nodes in additions.values() for node in nodes for name in node.input}
    _Splice(additions, wanted).rebuild(index.main, model.proto.graph, weights)
    domains = {node.domain for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)) for node in graph.node}
    imported = {opset.domain: opset.version for opset in model.proto.opset_import}
    available = {opset.domain: opset.version for function in model.proto.functions for opset in function.opset_import}
    for domain in sorted(domains - {"", "ai.onnx", *imported}):
        model.proto.opset_import.append(helper.make_opsetid(domain, available.get(domain, 1)))
    return model


def displaced(name: str) -> str:
    """What a tensor's old value is called once a new node has taken it over."""
    return f"{name}/replaced"


def _reads(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in graphs_in([node]):
        inner = {name for each in graph.node for name in _reads(each)} | {value.name for value in graph.output}
        names |= inner - {name for each in graph.node for name in each.output}
    return names - {""}


class _Splice:
    def __init__(self, additions: Mapping[Scope, Sequence[NodeProto]], wanted: set[str]) -> None:
        self._additions = additions
        self._wanted = wanted

    def rebuild(self, scope: Scope, graph: GraphProto, weights: Sequence[TensorProto] = ()) -> None:
        added = self._additions.get(scope, ())
        taken = {name for node in added for name in node.output if name}
        protos = [*(self._edited(node, taken) for node in self._surviving(scope.nodes, taken)), *added]
        producer = {name: position for position, node in enumerate(protos) for name in node.output if name}

        reads: dict[int, set[str]] = {}
        needed = {value.name for value in graph.output}
        pending = list(needed)
        while pending:
            position = producer.get(pending.pop())
            if position is not None and position not in reads:
                reads[position] = _reads(protos[position])
                pending += reads[position] - needed
                needed |= reads[position]
        kept = sorted(reads)
        place = {position: rank for rank, position in enumerate(kept)}
        order = stable_order([{place[producer[name]] for name in reads[each] if name in producer} for each in kept])
        if len(order) < len(kept):
            raise GqaFuserError("The rewritten graph would have a cycle. This is a fault in gqa-fuser.")

        del graph.node[:]
        graph.node.extend(protos[kept[rank]] for rank in order)
        names = set[str]()  # onnxruntime refuses two nodes of one name. The old ones come first, and keep theirs
        for _, node in sorted(zip(order, graph.node, strict=True), key=lambda pair: pair[0]):
            if node.name:
                node.name = unique(node.name, names)
        unused = {name for name, t in scope.tensors.items() if t.consumers and not t.is_input and name not in needed}
        _keep(graph.initializer, [t for t in graph.initializer if t.name not in unused])
        graph.initializer.extend(weight for weight in weights if weight.name in needed)
        present = {name for position in kept for name in protos[position].output}
        present |= {value.name for value in (*graph.initializer, *graph.input)}
        _keep(graph.value_info, [value for value in graph.value_info if value.name in present])

    def _surviving(self, nodes: Sequence[Node], taken: set[str]) -> Iterator[Node]:
        for node in nodes:
            if node.expansion is not None and self._is_opened(node, taken):
                yield from self._surviving(node.expansion, taken)
            else:
                yield node

    def _is_opened(self, node: Node, taken: set[str]) -> bool:
        leaves = list(node.leaves())
        produced = {tensor.name for leaf in leaves for tensor in leaf.outputs if tensor}
        inner = produced - set(node.proto.output)
        edited = any(
            scope in self._additions for leaf in leaves for body in leaf.bodies.values() for scope in body.walk()
        )
        # An expansion's placeholders are always given new producers, so only its real outputs count.
        replaced = produced if node.is_call else produced - inner
        return edited or not replaced.isdisjoint(taken) or not (inner - taken).isdisjoint(self._wanted)

    def _edited(self, node: Node, taken: set[str]) -> NodeProto:
        if not node.bodies and taken.isdisjoint(node.proto.output):
            return node.proto
        proto = NodeProto()
        proto.CopyFrom(node.proto)
        proto.output[:] = [displaced(name) if name in taken else name for name in proto.output]
        for attribute in proto.attribute:
            body = node.bodies.get(attribute.name)
            if body and any(scope in self._additions for scope in body.walk()):
                self.rebuild(body, attribute.g)
        return proto


def _keep(field: Any, items: Sequence[Any]) -> None:
    """Leave only `items` in a repeated field, in linear time."""
    if len(items) < len(field):
        copies = [type(item).FromString(item.SerializeToString()) for item in items]
        del field[:]
        field.extend(copies)
