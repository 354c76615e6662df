"""Make new nodes, as an onnx-graphsurgeon graph.

Only graphs that are wholly ours pass through onnx-graphsurgeon. A round trip of the user's graph would drop its
metadata and doc strings, merge function overloads and copy outer weights into every branch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.weights import Array, numpy_type

# A tensor's name, a tensor of the model, an omitted input, or a constant (int64, unless it is an array).
Argument = str | Tensor | None | int | Sequence[int] | Array

NAMES_JOINED_BY = " + "  # in the names of a packed projection
OLDEST_OPSET = 11
_AXES_INPUT_SINCE = {
    "Squeeze": 13,
    "Unsqueeze": 13,
    "ReduceSum": 13,
    "ReduceMax": 18,
    "ReduceMin": 18,
    "ReduceMean": 18,
}
_SPLIT_INPUT_SINCE = 13
# `Graph.layer` walks its whole graph on every call, so nodes are added to pieces of this size, and joined at the end.
_NODES_IN_A_PIECE = 8


class Builder:
    """A fragment for one scope of a model. Asking twice for the same operation gives the same tensor.

    The fragment reads the model's tensors by name, as a subgraph does. It takes over any that one of its nodes outputs,
    and these are its results.
    """

    def __init__(self, opset: int, taken: set[str], prefix: str) -> None:
        self.opset = opset
        self._taken = taken
        self._prefix = prefix
        self._pieces: list[gs.Graph] = []
        self._variables: dict[str, gs.Variable] = {}
        self._own: set[str] = set()
        self._made: dict[object, str] = {}

    def name_under(self, prefix: str) -> None:
        """Start the names of later nodes and tensors with this."""
        self._prefix = prefix

    def name(self, stem: str) -> str:
        """A name for a new tensor."""
        name = unique(f"{self._prefix}/{stem}", self._taken)
        self._own.add(name)
        return name

    def keep(self, name: str) -> str:
        """Makes a new tensor one of the results, for nodes outside the fragment that read it."""
        self._own.discard(name)
        return name

    @property
    def taken_over(self) -> list[str]:
        """The model's tensors that the fragment computes anew."""
        return [name for name, variable in self._variables.items() if variable.inputs and name not in self._own]

    @property
    def borrowed(self) -> list[str]:
        """The model's tensors that the fragment reads."""
        return [name for name, variable in self._variables.items() if variable.outputs and name not in self._own]

    def finish(self) -> list[NodeProto]:
        """The nodes that the results need, in an order in which they can run."""
        nodes = [node for piece in self._pieces for node in piece.nodes]
        results = [self._variables[name] for name in self.taken_over]
        graph = gs.Graph(nodes, outputs=results, opset=self.opset)
        graph.cleanup()
        graph.toposort()
        return list(gs.export_onnx(graph, do_type_check=False).graph.node)

    def op(self, op: str, *inputs: Argument, label: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return that output's name. An error in the node quotes its `label`."""
        names = [self.argument(each) for each in inputs]
        key = (op, *names, repr(attributes))
        if key not in self._made:
            output = self.name(op.rpartition(".")[2])
            self.node(op, names, [output], label, **attributes)
            self._made[key] = output
        return self._made[key]

    def node(
        self, op: str, inputs: Sequence[Argument], outputs: Sequence[str], name: str = "", **attributes: Any
    ) -> None:
        """Add a node with the given outputs."""
        domain, _, op_type = op.rpartition(".")
        names = [self.argument(each) for each in inputs]
        while names and not names[-1]:
            names.pop()
        if not self._pieces or len(self._pieces[-1].nodes) == _NODES_IN_A_PIECE:
            self._pieces.append(gs.Graph(opset=self.opset))
        self._pieces[-1].layer(
            op=op_type,
            domain=domain or None,
            name=unique(name or f"{self._prefix}/node_{op_type}", self._taken),
            attrs=attributes,
            inputs=[self._variable(each) for each in names],
            outputs=[self._variable(each) for each in outputs],
        )

    def _variable(self, name: str) -> gs.Variable:
        if not name:
            return gs.Variable.empty()
        if name not in self._variables:
            self._variables[name] = gs.Variable(name)
        return self._variables[name]

    def argument(self, argument: Argument) -> str:
        if isinstance(argument, Tensor):
            return argument.name
        if argument is None or isinstance(argument, str):
            return argument or ""
        array = argument if isinstance(argument, np.ndarray) else np.array(argument, np.int64)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.name("constant")
            self.node("Constant", [], [self._made[key]], value=numpy_helper.from_array(array))
        return self._made[key]

    def number(self, value: float, dtype: int) -> str:
        return self.argument(np.array(value, numpy_type(dtype)))

    def cast(self, data: Argument, dtype: int) -> str:
        return self.op("Cast", data, to=dtype)

    def convert(self, data: Argument, source: int, dtype: int) -> str:
        """Cast a tensor from `source` to `dtype`, unless these are the same."""
        return self.argument(data) if source == dtype else self.cast(data, dtype)

    def along(self, op: str, data: Argument, axes: Sequence[int], **attributes: Any) -> str:
        """An operator whose axes are an attribute or an input, depending on the operator set."""
        if self.opset >= _AXES_INPUT_SINCE[op]:
            return self.op(op, data, axes, **attributes)
        return self.op(op, data, axes=list(axes), **attributes)

    def slice(self, data: Argument, start: int, end: int, axis: int = -1, step: int = 1) -> str:
        return self.op("Slice", data, [start], [end], [axis], None if step == 1 else [step])

    def concat(self, parts: Sequence[str], axis: int) -> str:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def split(self, data: Argument, sizes: Sequence[int], outputs: Sequence[str] = ()) -> list[str]:
        """Split along the last axis."""
        names = list(outputs) or [self.name("Split") for _ in sizes]
        if self.opset >= _SPLIT_INPUT_SINCE:
            self.node("Split", [data, sizes], names, axis=-1)
        else:
            self.node("Split", [data], names, axis=-1, split=list(sizes))
        return names

    def copy(self, node: Node, inputs: Sequence[Argument], output: str = "", name: str = "", **changes: Any) -> str:
        """Add a node like the given one, which has one output. `changes` replace attributes that it has."""
        attributes = {
            each.name: changes.get(each.name, helper.get_attribute_value(each)) for each in node.proto.attribute
        }
        output = output or self.name(node.proto.op_type)
        self.node(node.op, inputs, [output], name, **attributes)
        return output

    def choose(self, condition: Argument, first: Sequence[str], second: Sequence[str], dtype: int) -> list[str]:
        """An If that gives the `first` tensors or the `second`. They are the model's, and not the fragment's own."""
        branches = {}
        for attribute, names in (("then_branch", first), ("else_branch", second)):
            copies = [helper.make_node("Identity", [name], [self.name("chosen")]) for name in names]
            outputs = [helper.make_tensor_value_info(copy.output[0], dtype, None) for copy in copies]
            branches[attribute] = helper.make_graph(copies, attribute, [], outputs)
        results = [self.name("If") for _ in first]
        self.node("If", [condition], results, **branches)
        return results

    def rotate(self, x: str, cos: str, sin: str, dims: int, head_size: int, interleaved: bool) -> str:
        """Rotary in standard operators, on the first `dims` of the last of four axes."""
        if interleaved:
            first = self.slice(x, 0, dims, step=2)
            second = self.slice(x, 1, dims, step=2)
        else:
            first = self.slice(x, 0, dims // 2)
            second = self.slice(x, dims // 2, dims)
        parts = [
            self.op("Sub", self.op("Mul", first, cos), self.op("Mul", second, sin)),
            self.op("Add", self.op("Mul", second, cos), self.op("Mul", first, sin)),
        ]
        if interleaved:
            pairs = self.concat([self.along("Unsqueeze", part, [4]) for part in parts], axis=4)
            parts = [self.op("Reshape", pairs, [0, 0, 0, dims])]
        if dims < head_size:
            parts.append(self.slice(x, dims, head_size))
        return self.concat(parts, axis=3)

    def rms_norm(self, x: str, weight: Argument, epsilon: float, dtype: int) -> str:
        """x / sqrt(mean(x * x) + epsilon) * weight over the last axis, with the sum in float32."""
        wide = self.convert(x, dtype, TensorProto.FLOAT)
        normed = self.op("Div", wide, self.root_mean_square(wide, [-1], epsilon))
        return self.op("Mul", self.convert(normed, TensorProto.FLOAT, dtype), weight)

    def root_mean_square(self, x: str, axes: Sequence[int], epsilon: float) -> str:
        """sqrt(mean(x * x) + epsilon) of a float32 tensor."""
        mean = self.along("ReduceMean", self.op("Mul", x, x), axes)
        return self.op("Sqrt", self.op("Add", mean, self.number(epsilon, TensorProto.FLOAT)))
