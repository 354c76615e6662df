"""The one place where a graph's nodes change: splice new ones in, and drop those that they leave unused."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from gqa_fuser.errors import GqaFuserError
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node, Scope, Tensor, constant_value, stable_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in, is_stub

_INITIALIZERS_ALONE = 4  # the IR version from which they need not be inputs
# Quantizers take an initializer among these first inputs for a weight, even if it is a guard's table or a frequency.
_WEIGHTS = {"Gather": 1, "MatMul": 2, "Gemm": 2}


def splice(index: Index, additions: Mapping[Scope, Sequence[NodeProto]], weights: Sequence[TensorProto] = ()) -> Model:
    """A copy of the model with nodes added to its scopes, and weights to its main graph.

    A new node takes over any existing tensor that it outputs, an initializer too. A decomposition replaces its node if
    a new one reads or takes over a tensor of it.
    """
    model = index.model.copy()
    added = [node for nodes in additions.values() for node in nodes]
    wanted = {name for node in added for name in node.input}
    _Splice(additions, wanted).rebuild(index.main, model.proto.graph, weights)
    _import_new_domains(model.proto)
    return model.copy()  # protobuf frees the nodes that were dropped only with the whole message


def rewired(
    index: Index, additions: Mapping[Scope, Sequence[NodeProto]], renames: Mapping[Node, Mapping[str, str]]
) -> Model:
    """Splice nodes in as `splice` does, and rename some inputs and outputs of each node in `renames`."""
    model = index.model.copy()
    _Splice(additions, set(), renames).rebuild(index.main, model.proto.graph, ())
    return model


def merged(index: Index, copies: Collection[Node], names: Mapping[Tensor, Tensor]) -> Model:
    """A copy of the model without `copies`, which are nodes that count as Identity.

    For each of them, `names` maps its output to its input, or the reverse, to say which name survives.
    """
    model = index.model.copy()
    _merge(index.main, model.proto.graph, set(copies), names, {})
    unspliced = Index(model)
    return splice(unspliced, {scope: [] for scope in unspliced.main.walk()})


def _merge(
    scope: Scope, graph: GraphProto, copies: set[Node], names: Mapping[Tensor, Tensor], outer: Mapping[str, str]
) -> None:
    """Drop and rename in one scope and those inside it.

    Each has its own names, since the branches of an If may use the same ones.
    """
    own = {**outer, **{old.name: new.name for old, new in names.items() if old.scope is scope}}
    gone = {node.output.name for node in copies if node.scope is scope}
    _keep(graph.node, [node for node in graph.node if gone.isdisjoint(node.output)])
    for node in graph.node:
        for attribute in (each for each in node.attribute if each.HasField("g")):
            owner = scope.tensors[next(filter(None, node.output))].producer
            assert owner
            _merge(owner.bodies[attribute.name], attribute.g, copies, names, own)
        _rename(node, own)


def with_initializers(model: Model) -> Model:
    """A copy whose Constant nodes are initializers, with equal small ones stored once, and with none unused."""
    index = Index(model)
    if model.proto.ir_version < _INITIALIZERS_ALONE:
        return model
    repeats = {tensor: first for scope in index.main.walk() for tensor, first in _repeated_constants(scope)}
    shadowed = index.shadowed()
    repeats = {tensor: first for tensor, first in repeats.items() if shadowed.isdisjoint((tensor.name, first.name))}
    model = merged(index, [tensor.producer for tensor in repeats if tensor.producer], repeats)
    graphs = [model.proto.graph, *graphs_in(model.proto.graph.node)]
    like_weights = {
        name for graph in graphs for node in graph.node for name in node.input[: _WEIGHTS.get(node.op_type, 0)]
    }
    for graph in reversed(graphs):
        outputs = {value.name for value in graph.output}
        staying = outputs | like_weights
        constants = [node for node in graph.node if _holds_a_tensor(node) and node.output[0] not in staying]
        for node in constants:
            graph.initializer.append(constant_value(node.attribute[0]))
            graph.initializer[-1].name = node.output[0]
        moved = _outputs_of(constants)
        _keep(graph.node, [node for node in graph.node if moved.isdisjoint(node.output)])
        needed = outputs.union((value.name for value in graph.input), *map(_names_read_by, graph.node))
        needed |= {entry.value for each in graph.quantization_annotation for entry in each.quant_parameter_tensor_names}
        _keep(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in needed])
        _drop_stale_value_info(graph, _outputs_of(graph.node))
    return model


def _holds_a_tensor(node: NodeProto) -> bool:
    is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.attribute) == 1
    return is_constant and constant_value(node.attribute[0]) is not None


def _repeated_constants(scope: Scope) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the output of each small Constant node that repeats an earlier one with that earlier output."""
    first: dict[bytes, Tensor] = {}
    for node in scope.nodes:
        stored = node.output.constant if node.op == "Constant" else None
        if stored is not None and not is_stub(stored) and not node.output.is_output:
            nameless = copy.deepcopy(stored)
            nameless.ClearField("name")
            original = first.setdefault(nameless.SerializeToString(), node.output)
            if original is not node.output:
                yield node.output, original


def _rename(node: NodeProto, names: Mapping[str, str]) -> None:
    for field in (node.input, node.output):
        old = field[:]
        if not names.keys().isdisjoint(old):
            field[:] = [_final(name, names) for name in old]


def _final(name: str, names: Mapping[str, str]) -> str:
    while name in names:
        name = names[name]
    return name


def without_outputs(model: Model, names: Collection[str]) -> Model:
    """A copy without these outputs, and without the nodes and inputs that only they needed."""
    model = model.copy()
    _keep(model.proto.graph.output, [value for value in model.proto.graph.output if value.name not in names])
    before = Index(model)
    model = splice(before, {})
    after = Index(model).main
    unread = {tensor.name for tensor in after.inputs if not tensor.consumers and not tensor.is_output}
    gone = {tensor.name for tensor in before.main.inputs if tensor.consumers and tensor.name in unread}
    _keep(model.proto.graph.input, [value for value in model.proto.graph.input if value.name not in gone])
    return model


def pruned(model: Model, outputs: Collection[str] | None = None) -> Model:
    """A copy with only these outputs, by default all, and only the nodes, weights and inputs that they need."""
    model = model.copy()
    graph = model.proto.graph
    _keep(graph.output, [value for value in graph.output if outputs is None or value.name in outputs])
    live = _LiveNodes([copy.deepcopy(node) for node in graph.node], {value.name for value in graph.output})
    live.write_to(graph)
    for field in (graph.input, graph.initializer):
        _keep(field, [value for value in field if value.name in live.needed])
    _drop_stale_value_info(graph, live.produced())
    return model


def displaced(scope: Scope, name: str) -> str:
    """What a tensor's old value is called once a new node has taken it over. An earlier edit may have left one too."""
    name += "/replaced"
    while scope.lookup(name):
        name += "_again"
    return name


class _Splice:
    def __init__(
        self,
        additions: Mapping[Scope, Sequence[NodeProto]],
        wanted: set[str],
        renames: Mapping[Node, Mapping[str, str]] | None = None,
    ) -> None:
        self._renames = renames or {}
        self._additions = additions
        self._wanted = wanted  # the tensors that new nodes read

    def rebuild(self, scope: Scope, graph: GraphProto, weights: Sequence[TensorProto] = ()) -> None:
        """Edit `graph`, which is a copy of the scope's."""
        added = self._additions.get(scope, ())
        taken = _outputs_of(added) - {""}
        old = [self._edited(node, taken) for node in self._surviving(scope.nodes, taken)]
        live = _LiveNodes([*old, *added], {value.name for value in graph.output})
        live.write_to(graph)
        _drop_unused_initializers(graph, scope, live.needed - taken)
        graph.initializer.extend(weight for weight in weights if weight.name in live.needed)
        _drop_stale_value_info(graph, live.produced())

    def _surviving(self, nodes: Sequence[Node], taken: set[str]) -> Iterator[Node]:
        for node in nodes:
            if node.decomposition is not None and self._is_opened(node, taken):
                yield from self._surviving(node.decomposition, taken)
            else:
                yield node

    def _is_opened(self, node: Node, taken: set[str]) -> bool:
        """Whether the edit reaches inside a node's decomposition, which must then replace it."""
        leaves = list(node.leaves())
        bodies = [body for leaf in leaves for body in leaf.bodies.values()]
        if any(map(self._has_additions, bodies)):
            return True
        produced = {tensor.name for leaf in leaves for tensor in leaf.outputs if tensor}
        inner = produced - set(node.proto.output)
        # A decomposition's placeholders are always given new producers, so only its real outputs count.
        replaceable = produced if node.is_call else produced - inner
        is_taken_over = not replaceable.isdisjoint(taken)
        is_read_inside = not (inner - taken).isdisjoint(self._wanted)
        return is_taken_over or is_read_inside

    def _has_additions(self, body: Scope) -> bool:
        return any(scope in self._additions for scope in body.walk())

    def _edited(self, node: Node, taken: set[str]) -> NodeProto:
        if not node.bodies and taken.isdisjoint(node.proto.output[:]) and not self._renames.get(node):
            return node.proto
        proto = NodeProto()
        proto.CopyFrom(node.proto)
        _rename(proto, self._renames.get(node, {}))
        proto.output[:] = [displaced(node.scope, name) if name in taken else name for name in proto.output]
        for attribute in proto.attribute:
            body = node.bodies.get(attribute.name)
            if body and self._has_additions(body):
                self.rebuild(body, attribute.g)
        return proto


class _LiveNodes:
    """The nodes that a graph's outputs depend on, out of a list. A node is known by its position in that list."""

    def __init__(self, nodes: Sequence[NodeProto], outputs: set[str]) -> None:
        self._nodes = nodes
        self._producer = {name: position for position, node in enumerate(nodes) for name in node.output[:] if name}
        self._reads: dict[int, set[str]] = {}  # has the live nodes only
        self.needed = set(outputs)
        pending = list(outputs)
        while pending:
            position = self._producer.get(pending.pop())
            if position is None or position in self._reads:
                continue
            reads = _names_read_by(nodes[position])
            self._reads[position] = reads
            pending += reads - self.needed
            self.needed |= reads

    def produced(self) -> set[str]:
        return _outputs_of(self._nodes[position] for position in self._reads)

    def write_to(self, graph: GraphProto) -> None:
        """Replace the graph's nodes by the live ones, in topological order."""
        order = self._topological_order()
        del graph.node[:]
        graph.node.extend(self._nodes[position] for position in order)

        # onnxruntime refuses two nodes of one name. The old ones come first, and keep theirs.
        written = dict(zip(order, graph.node, strict=True))
        names: set[str] = set()
        for position in sorted(written):
            node = written[position]
            if node.name:
                node.name = unique(node.name, names)

    def _topological_order(self) -> list[int]:
        live = sorted(self._reads)
        rank_of = {position: rank for rank, position in enumerate(live)}
        producer = self._producer
        needs = []
        for position in live:
            needs.append({rank_of[producer[name]] for name in self._reads[position] if name in producer})
        ranks = stable_order(needs)
        if len(ranks) < len(live):
            raise GqaFuserError("The rewritten graph would have a cycle. This is a fault in gqa-fuser.")
        return [live[rank] for rank in ranks]


def _names_read_by(node: NodeProto) -> set[str]:
    """The names of a node's inputs, and of the outer tensors that its subgraphs read."""
    names = set(node.input[:])
    for graph in graphs_in([node]) if node.attribute else ():
        inner = {value.name for value in graph.output}
        for each in graph.node:
            inner |= _names_read_by(each)
        names |= inner - _outputs_of(graph.node)
    return names - {""}


def _outputs_of(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output[:]}


def _drop_unused_initializers(graph: GraphProto, scope: Scope, needed: set[str]) -> None:
    """Drop the initializers that the edit has left unused.

    One that nothing read before stays, and so does an input's default.
    """
    were_read = {name for name, tensor in scope.tensors.items() if tensor.consumers and not tensor.is_input}
    unused = were_read - needed
    _keep(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in unused])


def _drop_stale_value_info(graph: GraphProto, produced: set[str]) -> None:
    present = produced | {value.name for value in (*graph.initializer, *graph.input)}
    _keep(graph.value_info, [value for value in graph.value_info if value.name in present])


def _import_new_domains(model: ModelProto) -> None:
    """Import each domain that a node uses, at the version that the model's functions have for it, if any."""
    graphs = [model.graph, *graphs_in(model.graph.node)]
    used = {node.domain for graph in graphs for node in graph.node}
    imported = {opset.domain for opset in model.opset_import}
    versions = {opset.domain: opset.version for function in model.functions for opset in function.opset_import}
    for domain in sorted(used - imported - {"", "ai.onnx"}):
        model.opset_import.append(helper.make_opsetid(domain, versions.get(domain, 1)))


def _keep(field: Any, items: Sequence[Any]) -> None:
    """Leave only `items` in a repeated field, in linear time."""
    if len(items) < len(field):
        copies = [type(item).FromString(item.SerializeToString()) for item in items]
        del field[:]
        field.extend(copies)
