"""A read-only index of a model: tensors and nodes as linked objects, in topological order.

A node may have a *decomposition*: simpler nodes that compute the same. Analysis sees only those, so a function
call, an assertion or a fused operator needs no recogniser of its own. The model keeps the node unless an edit reaches
inside it.

A repeated protobuf field is sliced before a loop over it, because that is faster than its own iterator.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from sys import intern
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, TensorProto, helper

from gqa_fuser.errors import InputError
from gqa_fuser.graph.functions import Functions
from gqa_fuser.graph.limits import check_depth, check_nodes
from gqa_fuser.graph.model import Model

_OVERRIDES_FROM_IR_VERSION = 4  # before it, every initializer had to be listed as an input, and was a constant
_GRAPH = AttributeProto.GRAPH
_TENSOR = AttributeProto.TENSOR
_NO_BODIES: Mapping[str, Scope] = {}


class Tensor:
    __slots__ = ("constant", "consumers", "default", "is_input", "is_output", "name", "producer", "scope")

    def __init__(self, name: str, scope: Scope) -> None:
        self.name = name
        self.scope = scope
        self.producer: Node | None = None
        self.constant: TensorProto | None = None
        self.default: TensorProto | None = None  # of an input that a caller need not feed. It is not a constant
        self.consumers: list[Node] = []
        self.is_input = False
        self.is_output = False

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def weight(self) -> TensorProto | None:
        """The stored data, even if it is only the default of an input. A caller can override that, so never fold it."""
        return self.default if self.constant is None else self.constant

    @property
    def stored(self) -> TensorProto | None:
        """The constant that this tensor is, or is a copy of.

        Exporters store equal weights once, and alias them by Identity.
        """
        tensor = self
        while tensor.producer and tensor.producer.op == "Identity":
            tensor = tensor.producer.required(0)
        return None if tensor.is_input else tensor.constant

    @property
    def is_virtual(self) -> bool:
        """True if the tensor exists only inside the decomposition of a fused operator."""
        return self.producer is not None and self not in self.producer.original.outputs


class Node:
    """A node, linked to its tensors. `op` is the operator type, after its domain unless that is the standard one."""

    __slots__ = (
        "_attribute_key",
        "bodies",
        "decomposition",
        "implicit_inputs",
        "inputs",
        "op",
        "order",
        "origin",
        "outputs",
        "proto",
        "reads",
        "scope",
    )

    def __init__(self, proto: NodeProto, scope: Scope, origin: Node | None) -> None:
        self.proto = proto
        self.scope = scope
        self.origin = origin  # the node in whose decomposition this one is
        self.op = intern(proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}")
        self.inputs: tuple[Tensor | None, ...] = ()
        self.outputs: tuple[Tensor | None, ...] = ()
        self.implicit_inputs: tuple[Tensor, ...] = ()  # outer tensors that its subgraphs read
        self.reads: list[Tensor] = []  # the inputs that are not omitted, and then the implicit ones
        self.bodies: Mapping[str, Scope] = _NO_BODIES
        self.decomposition: list[Node] | None = None
        self.order: tuple[int, ...] = ()
        self._attribute_key: tuple[bytes, ...] | None = None

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.label!r})"

    @property
    def label(self) -> str:
        """A name by which a person can find the node in their file."""
        if self.origin:
            return self.origin.label
        return str(self.proto.name or f"{self.proto.op_type} -> {next(filter(None, self.proto.output), '')}")

    @property
    def is_call(self) -> bool:
        return self.scope.index.functions.defines(self.proto)

    @property
    def original(self) -> Node:
        """The node as the model has it: itself, unless it is part of an operator's decomposition."""
        return self.origin if self.origin and not self.origin.is_call else self

    @property
    def output(self) -> Tensor:
        return (self.outputs and self.outputs[0]) or next(filter(None, self.outputs))

    @property
    def value_reads(self) -> list[Tensor]:
        """The inputs whose values matter, rather than only their shape or type."""
        if self.op in ("Shape", "Size"):
            return []
        return self.reads[:1] if self.op == "CastLike" else self.reads

    def input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def required(self, position: int) -> Tensor:
        tensor = self.input(position)
        if tensor is None:
            raise InputError(f"The {self.op} node '{self.label}' lacks input {position}. Export the model again.")
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        for attribute in self.proto.attribute[:]:
            if attribute.name == name:
                return helper.get_attribute_value(attribute)
        return default

    def attribute_key(self) -> tuple[bytes, ...]:
        """A value that is equal for nodes with equal attributes."""
        if self._attribute_key is None:
            self._attribute_key = tuple([attribute.SerializeToString() for attribute in self.proto.attribute[:]])
        return self._attribute_key

    def leaves(self) -> Iterator[Node]:
        if self.decomposition is None:
            yield self
        else:
            for node in self.decomposition:
                yield from node.leaves()


class Scope:
    """The main graph, or one subgraph."""

    def __init__(self, proto: onnx.GraphProto, index: Index, owner: Node | None) -> None:
        self.proto = proto
        self.index = index
        self.owner = owner
        self.depth: int = owner.scope.depth + 1 if owner else 0
        check_depth(self.depth)
        self.tensors: dict[str, Tensor] = {}
        self._leaves: list[Node] | None = None
        self._bodies: list[Scope] = []  # those of the leaves
        self.implicit_inputs: dict[Tensor, None] = {}
        for initializer in proto.initializer:
            self._define(initializer.name).constant = initializer
        for sparse in proto.sparse_initializer:
            self._define(sparse.values.name)
        declared = [self._define(value.name) for value in proto.input]
        for tensor in declared:
            tensor.is_input = True
            if index.model.proto.ir_version >= _OVERRIDES_FROM_IR_VERSION:
                tensor.default = tensor.constant
                tensor.constant = None
        self.inputs = [tensor for tensor in declared if tensor.weight is None]  # those that have to be fed
        self.nodes = self._link(proto.node, None)
        self.outputs = [self._find(value.name, "an output of the graph") for value in proto.output]
        for tensor in self.outputs:
            tensor.is_output = True

    def leaves(self) -> Iterator[Node]:
        """The nodes in topological order, with decompositions in place of what they expand."""
        return iter(self._listed())

    def _listed(self) -> list[Node]:
        """The leaves. They and their subgraphs are listed once, and again after a node has been expanded."""
        if self._leaves is None:
            self._leaves = [
                leaf for node in self.nodes for leaf in (node.leaves() if node.decomposition is not None else (node,))
            ]
            self._bodies = [body for leaf in self._leaves if leaf.bodies for body in leaf.bodies.values()]
        return self._leaves

    def originals(self) -> list[Node]:
        """The nodes in topological order, with function calls inlined, and fused operators as the model has them."""
        return list(dict.fromkeys([leaf.original if leaf.origin else leaf for leaf in self.leaves()]))

    def walk(self) -> Iterator[Scope]:
        """This scope and all those inside it."""
        yield self
        self._listed()
        for body in self._bodies:
            yield from body.walk()

    @property
    def path(self) -> tuple[str, ...]:
        """A key that identifies the scope, in an edited copy of the model too."""
        if self.owner is None:
            return ()
        return (*self.owner.scope.path, self.owner.output.name, self.branch[-1])

    @property
    def branch(self) -> tuple[str, ...]:
        """The names of the attributes that lead to this scope, such as then_branch."""
        if self.owner is None:
            return ()
        attribute = next(name for name, body in self.owner.bodies.items() if body is self)
        return (*self.owner.scope.branch, attribute)

    def is_within(self, other: Scope) -> bool:
        return self is other or (self.owner is not None and self.owner.scope.is_within(other))

    def lookup(self, name: str) -> Tensor | None:
        if name in self.tensors or self.owner is None:
            return self.tensors.get(name)
        return self.owner.scope.lookup(name)

    def expand(self, node: Node, protos: Sequence[NodeProto]) -> list[Node]:
        """Give a node its decomposition. `protos` must produce the node's outputs."""
        for tensor in node.reads:
            tensor.consumers.remove(node)
        for tensor in filter(None, node.outputs):
            tensor.producer = None
        node.decomposition = self._link(protos, node)
        _number(node.decomposition, node.order)
        self._leaves = None
        return node.decomposition

    def _define(self, name: str) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            tensor = self.tensors[name] = Tensor(name, self)
            self.index.names.add(name)
        return tensor

    def _find(self, name: str, user: str | Node) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None and self.owner:
            tensor = self.owner.scope._find(name, user)
            self.implicit_inputs[tensor] = None
        if tensor is None:
            who = user if isinstance(user, str) else f"an input of the node '{user.label}'"
            raise InputError(f"The tensor '{name}' is {who}, but nothing produces it. Export the model again.")
        return tensor

    def _link(self, protos: Sequence[NodeProto], origin: Node | None) -> list[Node]:
        self.index.count(len(protos))
        nodes = [Node(proto, self, origin) for proto in protos]
        for node in nodes:
            node.outputs = tuple([self._define(name) if name else None for name in node.proto.output[:]])
            for tensor in filter(None, node.outputs):
                if tensor.producer or tensor.is_input or tensor.constant is not None:
                    raise InputError(f"The tensor '{tensor.name}' is defined twice. Export the model again.")
                tensor.producer = node
        for node in nodes:
            self._connect(node)
        nodes = _sorted(nodes)
        for node in nodes if self.index.model.proto.functions else ():
            body = self.index.functions.inline(node.proto, self.index.names)
            if body is not None:
                self.expand(node, body)
        return nodes

    def _connect(self, node: Node) -> None:
        node.inputs = tuple([self._find(name, node) if name else None for name in node.proto.input[:]])
        for attribute in node.proto.attribute[:]:
            if attribute.type == _GRAPH:
                node.bodies = {**node.bodies, attribute.name: Scope(attribute.g, self.index, node)}
            elif node.op == "Constant" and node.outputs:
                node.output.constant = constant_value(attribute)
        if node.bodies:
            node.implicit_inputs = tuple(
                {tensor: None for body in node.bodies.values() for tensor in body.implicit_inputs}
            )
        node.reads += filter(None, node.inputs + node.implicit_inputs)
        for tensor in node.reads:
            tensor.consumers.append(node)


class Index:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.names: set[str] = set()
        self.functions = Functions(model.proto)
        self._nodes = 0
        self.main = Scope(model.proto.graph, self, None)
        _number(self.main.nodes, ())

    def count(self, nodes: int) -> None:
        self._nodes += nodes
        check_nodes(self._nodes)

    def used(self, also: Iterable[Tensor] = (), replaced: Container[Tensor] = ()) -> set[Tensor]:
        """The tensors whose values reach an output or one of `also`, other than through a `replaced` one."""
        used = {*also, *(tensor for scope in self.main.walk() for tensor in scope.outputs)}
        for node in reversed(self.nodes()):
            if not used.isdisjoint(node.outputs) and any(t in used and t not in replaced for t in node.outputs):
                used.update(filter(None, node.inputs) if node.bodies else node.value_reads)
        return used

    def shadowed(self) -> set[str]:
        """The names that a subgraph defines anew. Inside it, they no longer lead to the outer tensors."""
        inner = [(scope, scope.owner.scope) for scope in self.main.walk() if scope.owner]
        return {name for scope, outer in inner for name in scope.tensors if outer.lookup(name)}

    def nodes(self) -> list[Node]:
        """The leaves of every scope. A node with subgraphs comes before their nodes."""
        scopes = list(self.main.walk())
        if len(scopes) == 1:
            return list(self.main.leaves())
        return in_order(node for scope in scopes for node in scope.leaves())


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("order"))


def _number(nodes: list[Node], prefix: tuple[int, ...]) -> None:
    for position, node in enumerate(nodes):
        node.order = (*prefix, position)
        if node.decomposition:
            _number(node.decomposition, node.order)
        for branch, body in enumerate(node.bodies.values()) if node.bodies else ():
            _number(body.nodes, (*node.order, branch))


def stable_order(needs: Sequence[set[int]]) -> list[int]:
    """Positions in an order in which each comes after those that it needs. Any on a cycle are left out."""
    if all(need < position for position, each in enumerate(needs) for need in each):
        return list(range(len(needs)))
    waiting = [len(each) for each in needs]
    users: list[list[int]] = [[] for _ in needs]
    for position, each in enumerate(needs):
        for need in each:
            users[need].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(position)
        for user in users[position]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    return order


def _sorted(nodes: list[Node]) -> list[Node]:
    place = {node: position for position, node in enumerate(nodes)}
    if all(place.get(t.producer, -1) < position for node, position in place.items() for t in node.reads if t.producer):
        return nodes
    order = stable_order([{place[t.producer] for t in node.reads if t.producer in place} for node in nodes])
    if len(order) < len(nodes):
        stuck = nodes[min(set(range(len(nodes))) - set(order))]
        raise InputError(f"The graph has a cycle, at or before the node '{stuck.label}'. Export the model again.")
    return [nodes[position] for position in order]


def constant_value(attribute: AttributeProto) -> TensorProto | None:
    if attribute.type == _TENSOR:
        return attribute.t
    dtype = {"value_int": TensorProto.INT64, "value_float": TensorProto.FLOAT}.get(attribute.name.removesuffix("s"))
    if dtype is None:
        return None
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return helper.make_tensor("", dtype, [len(value)], value)
    return helper.make_tensor("", dtype, [], [value])
