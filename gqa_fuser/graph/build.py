"""Make new nodes.

Only new nodes pass through onnx-graphsurgeon. A round trip of the user's graph would drop its metadata and doc
strings, merge function overloads and copy outer weights into every branch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array, numpy_type

# A tensor's name, a tensor of the model, an omitted input, or a constant (int64, unless it is an array).
Argument = str | Tensor | None | int | Sequence[int] | Array

OLDEST_OPSET = 11
_AXES_INPUT_SINCE = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceMin": 18}


class Builder:
    """Collects nodes for one scope. Asking twice for the same operation gives the same tensor."""

    def __init__(self, opset: int, taken: set[str], prefix: str) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self._taken = taken
        self._prefix = prefix
        self._made: dict[object, str] = {}

    def name(self, stem: str) -> str:
        return unique(f"{self._prefix}/{stem}", self._taken)

    def op(self, op: str, *inputs: Argument, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        names = [self.operand(each) for each in inputs]
        key = (op, *names, repr(attributes))
        if key not in self._made:
            self._made[key] = self.name(op.rpartition(".")[2])
            self.node(op, names, [self._made[key]], **attributes)
        return self._made[key]

    def node(
        self, op: str, inputs: Sequence[Argument], outputs: Sequence[str], name: str = "", **attributes: Any
    ) -> NodeProto:
        """Add a node with the given outputs."""
        domain, _, op_type = op.rpartition(".")
        names = [self.operand(each) for each in inputs]
        while names and not names[-1]:
            names.pop()
        node = gs.Node(
            op_type,
            unique(name, self._taken) if name else self.name(f"node_{len(self.nodes)}_{op_type}"),
            attributes,
            [gs.Variable(each) for each in names],
            [gs.Variable(each) for each in outputs],
            domain or None,
        )
        self.nodes.append(OnnxExporter.export_node(node))
        return self.nodes[-1]

    def operand(self, operand: Argument) -> str:
        if isinstance(operand, Tensor):
            return operand.name
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.name("constant")
            self.node("Constant", [], [self._made[key]], value=numpy_helper.from_array(array))
        return self._made[key]

    def number(self, value: float, dtype: int) -> str:
        return self.operand(np.array(value, numpy_type(dtype)))

    def along(self, op: str, data: Argument, axes: Sequence[int], **attributes: Any) -> str:
        """An operator whose axes are an attribute or an input, depending on the operator set."""
        if self.opset >= _AXES_INPUT_SINCE[op]:
            return self.op(op, data, axes, **attributes)
        return self.op(op, data, axes=list(axes), **attributes)

    def slice(self, data: Argument, start: int, end: int, axis: int = -1, step: int = 1) -> str:
        return self.op("Slice", data, [start], [end], [axis], None if step == 1 else [step])

    def split(self, data: Argument, sizes: Sequence[int], outputs: Sequence[str] = ()) -> list[str]:
        """Split along the last axis."""
        names = list(outputs) or [self.name("Split") for _ in sizes]
        if self.opset >= 13:
            self.node("Split", [data, sizes], names, axis=-1)
        else:
            self.node("Split", [data], names, axis=-1, split=list(sizes))
        return names

    def copy(self, node: NodeProto, inputs: Sequence[str], output: str = "") -> NodeProto:
        """Add a node like the given one, which has one output."""
        made = self.node(node.op_type, inputs, [output or self.name(node.op_type)])
        made.domain = node.domain
        made.attribute.extend(node.attribute)
        return made

    def rotate(self, x: str, cos: str, sin: str, dims: int, head_size: int, interleaved: bool) -> str:
        """Rotary in standard operators, on the first `dims` of the last of four axes."""
        half = dims // 2
        bounds = [(0, dims, 2), (1, dims, 2)] if interleaved else [(0, half, 1), (half, dims, 1)]
        first, second = (self.slice(x, start, end, step=step) for start, end, step in bounds)
        parts = [
            self.op("Sub", self.op("Mul", first, cos), self.op("Mul", second, sin)),
            self.op("Add", self.op("Mul", second, cos), self.op("Mul", first, sin)),
        ]
        if interleaved:
            pairs = self.op("Concat", *(self.along("Unsqueeze", part, [4]) for part in parts), axis=4)
            parts = [self.op("Reshape", pairs, [0, 0, 0, dims])]
        if dims < head_size:
            parts.append(self.slice(x, dims, head_size))
        return self.op("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]
