"""Which output holds the logits."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.declarations import Declaration, declaration
from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import CASTS, MATRIX_PRODUCTS, SCATTERS

# What may lie between a head's product and the logits: a bias, a scale, a softcap, dequantization or banned tokens.
_AFTER_HEAD = CASTS | SCATTERS | {"Identity", "Reshape", "Add", "Sub", "Mul", "Div", "Tanh", "Where", "Clip"}
_WEIGHT_WRAPPERS = CASTS | {"Identity", "Transpose", "DequantizeLinear"}
_UNPACKING = _WEIGHT_WRAPPERS | {"Reshape", "Mul", "Sub", "Gather"}  # from blocks of bytes to their values


@dataclass(frozen=True)
class MainOutput:
    tensor: Tensor
    head: Node | None  # the product with weights that it comes from
    width: int  # of its last axis, or 0 if that is not known


def find_main_output(index: Index, flow: Flow, presents: Collection[Tensor | None]) -> MainOutput:
    """The output that is most like logits. Of several that are equally so, it is the first."""
    declared = dict(zip(index.main.outputs, map(declaration, index.main.proto.output), strict=True))
    outputs = [tensor for tensor in declared if tensor not in presents] or list(declared)
    vocabularies = _vocabularies(flow)

    def evidence(output: MainOutput) -> tuple[bool, bool, int]:
        is_scores = declared[output.tensor].dtype not in INTEGERS
        return is_scores and output.width in vocabularies, output.head is not None, output.width if output.head else 0

    return max((_described(tensor, declared[tensor], flow) for tensor in outputs), key=evidence)


def weight_behind(tensor: Tensor) -> TensorProto | None:
    """The stored form of a weight. If that is blocks of bytes, its first axis still counts the rows."""
    while tensor.producer and tensor.producer.op in _WEIGHT_WRAPPERS:
        tensor = tensor.producer.required(0)
    return _bytes_behind(tensor) if tensor.weight is None else tensor.weight


def _bytes_behind(tensor: Tensor) -> TensorProto | None:
    while (node := tensor.producer) and node.op in _UNPACKING:
        tensor = node.required(1 if node.op == "Gather" else 0)  # a Gather looks each byte up in a table
    stored = tensor.weight
    return stored if stored is not None and stored.data_type == TensorProto.UINT8 and len(stored.dims) == 3 else None


def _vocabularies(flow: Flow) -> set[int]:
    """The heights of the tables that inputs select rows from.

    A square table is left out, since its height is also the width of a hidden state.
    """
    tables = [weight_behind(table) for tables in flow.tables.values() for table in tables]
    shapes = [table.dims for table in tables if table is not None and len(table.dims) >= 2]
    return {dims[0] for dims in shapes if dims[0] != dims[1]}


def _described(output: Tensor, declared: Declaration, flow: Flow) -> MainOutput:
    head = _head_of(output, flow)
    last = declared.dims[-1] if declared.dims else None
    if isinstance(last, int):
        return MainOutput(output, head, last)
    return MainOutput(output, head, _columns(head) if head else 0)


def _columns(product: Node) -> int:
    """How many channels a product with weights gives."""
    if product.get("N"):
        return int(product.get("N"))
    operand = product.required(1)
    weight = weight_behind(operand)
    if weight is None or len(weight.dims) != 2:
        return 0
    is_turned = bool(product.get("transB"))
    while operand.producer and operand.producer.op in _WEIGHT_WRAPPERS:
        is_turned ^= operand.producer.op == "Transpose"
        operand = operand.producer.required(0)
    return int(weight.dims[0 if is_turned else 1])


def _head_of(tensor: Tensor, flow: Flow) -> Node | None:
    while node := tensor.producer:
        if node.op in MATRIX_PRODUCTS:
            return None if flow[tensor].product else node
        if node.op == "If":
            position = node.outputs.index(tensor)
            earlier = next(iter(node.bodies.values())).outputs[position : position + 1]
        else:
            earlier = _activations(node, flow)
        if len(earlier) != 1:
            return None
        tensor = earlier[0]
    return None


def _activations(node: Node, flow: Flow) -> list[Tensor]:
    if node.op == "GatherND":  # such as the one that puts packed tokens back in their rows
        return [tensor for tensor in node.reads[:1] if flow[tensor].depends]
    if node.op not in _AFTER_HEAD:
        return []
    values = node.reads[1:] if node.op == "Where" else node.value_reads
    reads = [tensor for tensor in values if flow[tensor].depends]
    # A dynamically quantized product is multiplied by the scale of its input or of each token: an activation too.
    return [tensor for tensor in reads if not _is_dynamic_scale(tensor)]


def _is_dynamic_scale(tensor: Tensor) -> bool:
    node = tensor.producer
    if node and node.op == "ReduceMax":
        magnitudes = node.required(0).producer
        return magnitudes is not None and magnitudes.op == "Abs"
    if node is None or node.op != "Mul":
        return False
    return any(each.producer and each.producer.op == "DynamicQuantizeLinear" for each in node.reads)
