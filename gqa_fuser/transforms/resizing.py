"""A region's nodes again, for another number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from onnx import helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW
from gqa_fuser.analysis.size import symbols
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.transforms.regions import Region

_SIZED_BY_INPUT = {"Reshape", "Expand"}


def has_open_sizes(facts: Facts) -> bool:
    """Only then do the shapes show where the tokens and the rows are."""
    signature = facts.signature
    return symbols(signature.new) == {NEW} and (signature.batch == 1 or symbols(signature.batch) == {BATCH})


def can_resize(facts: Facts, region: Region, node: Node) -> bool:
    """Whether nothing but its tokens' own inputs has a size that depends on the rows or the tokens."""
    if node.op == "Tile" or (node.op == "Squeeze" and node.input(1) is None and not node.get("axes")):
        return False
    if node.op == MS + "RotaryEmbedding":  # its tables are looked up
        return True
    shapes = [facts[tensor].shape for tensor in node.value_reads if tensor not in region.reads[node]]
    return all(shape is not None and all(isinstance(dim, int) for dim in shape) for shape in shapes)


class Copier:
    """`names` has what stands for each of the model's tensors. `shape_of` gives a Reshape or an Expand its sizes."""

    def __init__(self, inputs: StepInputs, names: Mapping[Tensor, str], shape_of: Callable[[Node], Argument]) -> None:
        self._inputs = inputs
        self._b = inputs.b
        self._shape_of = shape_of
        self.names = dict(names)

    def copy(self, node: Node, takes_over: bool = False) -> None:
        b = self._b
        arguments: list[Argument] = [self.names.get(tensor, tensor) if tensor else None for tensor in node.inputs]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.proto.attribute}
        if node.op in _SIZED_BY_INPUT:
            arguments[1] = self._shape_of(node)
            attributes = {}
        for tensor in filter(None, node.outputs):
            self.names[tensor] = tensor.name if takes_over else b.name(node.proto.op_type)
        outputs = [self.names[tensor] if tensor else "" for tensor in node.outputs]
        if node.op == "CastLike":
            b.node("Cast", arguments[:1], outputs, node.label, to=self._inputs.facts[node.output].dtype)
        else:
            b.node(node.op, arguments, outputs, node.label, **attributes)

    def release(self, tensor: Tensor) -> None:
        """Let no node need the old tensor just for its shape or its type."""
        inputs = self._inputs
        for node in tensor.consumers:
            info = inputs.facts[node.output]
            if node.scope is not inputs.scope or node.output in self.names or tensor in node.value_reads:
                continue
            if node.op == "CastLike":
                self._b.node("Cast", node.inputs[:1], [node.output.name], to=info.dtype)
            elif info.values and inputs.can_build(info.items):
                value = inputs.shape(info.items) if info.dims else inputs.scalar(info.items[0])
                self._b.node("Identity", [value], [node.output.name])
