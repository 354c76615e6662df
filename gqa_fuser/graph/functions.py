"""Calls to a model's local functions, as the nodes that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx
from onnx import NodeProto, helper, inliner

from gqa_fuser.errors import InputError
from gqa_fuser.graph.limits import MAX_DEPTH
from gqa_fuser.graph.weights import graphs_in

_Key = tuple[str, str, str]  # a function's domain, name and overload


class _Calls(NamedTuple):
    """What some nodes stand for once every call is inlined."""

    functions: set[_Key]
    nodes: int
    depth: int  # of calls inside one another


def unique(stem: str, taken: set[str]) -> str:
    """Make a name from `stem` that is not in `taken`, and add it there."""
    name = stem
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


def rename(node: NodeProto, new_name: Callable[[str], str]) -> None:
    """Rename every tensor that a node and its subgraphs mention."""
    graphs = list(graphs_in([node]))
    inner_nodes = [inner for graph in graphs for inner in graph.node]
    for each in (node, *inner_nodes):
        each.input[:] = [new_name(name) if name else "" for name in each.input]
        each.output[:] = [new_name(name) if name else "" for name in each.output]
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name = new_name(value.name)


def _called_by(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _rename_apart(body: Sequence[NodeProto], call: NodeProto, taken: set[str]) -> None:
    """Give the nodes of an inlined call, and the tensors that only they see, names that are not `taken`."""
    names: dict[str, str] = {name: name for name in (*call.input, *call.output) if name}
    prefix = call.name or call.op_type

    def new_name(name: str) -> str:
        if name not in names:
            names[name] = unique(f"{prefix}/{name}", taken)
        return names[name]

    for node in body:
        rename(node, new_name)
        node.name = unique(f"{call.name}/{node.name}", taken) if node.name else ""


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._defined = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._needs: dict[_Key, _Calls] = {}

    def defines(self, node: NodeProto) -> bool:
        return bool(self._defined) and _called_by(node) in self._defined

    def inline(self, call: NodeProto, taken: set[str]) -> list[NodeProto] | None:
        """The body of the function that `call` calls, with fresh names inside; None for any other node."""
        if not self.defines(call):
            return None
        alone = self._model_of(call)
        try:
            body = list(inliner.inline_local_functions(alone).graph.node)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise InputError(f"The function {call.op_type} is malformed ({error}). Export the model again.") from error
        if any(map(self.defines, body)):
            return None  # its operator set differs from the model's
        _rename_apart(body, call, taken)
        return body

    def used_by(self, nodes: Sequence[NodeProto]) -> list[onnx.FunctionProto]:
        return [self._defined[key] for key in sorted(self._calls(nodes, 0).functions)]

    def count(self, nodes: Sequence[NodeProto]) -> int:
        """The number of nodes that these stand for, with their subgraphs and with every call inlined."""
        return self._calls(nodes, 0).nodes

    def _model_of(self, call: NodeProto) -> onnx.ModelProto:
        """A model of that node alone, with the functions that it needs."""
        functions = self.used_by([call])
        inputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(call.input) if name]
        outputs = [onnx.ValueInfoProto(name=name) for name in call.output if name]
        return helper.make_model(
            helper.make_graph([call], "call", inputs, outputs),
            ir_version=self._model.ir_version,
            opset_imports=self._model.opset_import,
            functions=functions,
        )

    def _closure(self, key: _Key, depth: int) -> _Calls:
        """The functions, nodes and depth that one call stands for, when it is made inside `depth` other calls."""
        if key not in self._needs and depth < MAX_DEPTH:
            body = self._calls(self._defined[key].node, depth + 1)
            self._needs[key] = _Calls(body.functions | {key}, max(body.nodes, 1), body.depth + 1)
        if key not in self._needs or depth + self._needs[key].depth > MAX_DEPTH:
            raise InputError(f"Function calls are recursive, or nested past the limit of {MAX_DEPTH}. Inline them.")
        return self._needs[key]

    def _calls(self, nodes: Sequence[NodeProto], depth: int) -> _Calls:
        used: set[_Key] = set()
        size = 0
        deepest = 0
        inner_nodes = [inner for graph in graphs_in(nodes) for inner in graph.node]
        for node in (*nodes, *inner_nodes):
            if not self.defines(node):
                size += 1
                continue
            call = self._closure(_called_by(node), depth)
            used |= call.functions
            size += call.nodes
            deepest = max(deepest, call.depth)
        return _Calls(used, size, deepest)
