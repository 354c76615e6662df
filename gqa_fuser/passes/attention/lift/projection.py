"""The linear layer behind a query, key or value, so that three can be packed into one or one taken apart."""

from __future__ import annotations

from typing import Literal

from gqa_fuser.facts.size import product
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS, PRODUCTS
from gqa_fuser.graph.weights import is_plain
from gqa_fuser.passes.attention.block import Parameter, Projection
from gqa_fuser.passes.attention.lift.context import Context

_NBITS = MS + "MatMulNBits"
_LINEAR = PRODUCTS | {"Gemm", "MatMulInteger", _NBITS}
_Found = tuple[Tensor, list[Node], list[tuple[Tensor | None, Literal[0, -1]]]]


def find_projection(context: Context, source: Tensor) -> Projection | None:
    """The projection that is `source`, or from which alone a norm or a clip computes it."""
    budget = iter(range(64))
    points = context.cut_points(source, lambda node: node.op not in _LINEAR and next(budget, None) is not None)
    return next(filter(None, (_projection(context, point) for point in points)), None)


def _projection(context: Context, output: Tensor) -> Projection | None:
    facts, node = context.facts, output.producer
    width = (facts[output].shape or [None])[-1]
    if node is None or node.scope is not context.scope or not isinstance(width, int):
        return None
    bias: list[Node] = []
    if node.op == "Add" and len(data := facts.data_inputs(node)) == 1 and data[0].producer:
        bias, node = [node], data[0].producer
    found = _quantized(context, node) if node.op == "Mul" else _weighted(context, node)
    if found is None:
        return None
    source, nodes, weights = found
    nodes += bias
    weights += [(tensor, -1) for add in bias for tensor in add.reads if not facts.is_data(tensor)]
    parameters = tuple(Parameter(tensor, axis) for tensor, axis in weights if tensor)
    if not all(_has_columns(context, parameter, width) for parameter in parameters):
        return None
    own = {p.tensor: f"parameter {i}" for i, p in enumerate(parameters)} | {n.output: i for i, n in enumerate(nodes)}
    recipe = tuple(
        (
            each.op,
            tuple(a.SerializeToString() for a in each.proto.attribute if a.name != "N"),
            tuple(tensor and own.get(tensor, tensor) for tensor in each.inputs),
        )
        for each in nodes
    )
    types = tuple((facts[p.tensor].dtype, p.axis) for p in parameters)
    return Projection(source, output, width, tuple(nodes), parameters, (*recipe, types))


def _weighted(context: Context, node: Node) -> _Found | None:
    facts, source, weight = context.facts, node.input(0), node.input(1)
    if node.op not in _LINEAR or not source or not weight or facts.data_inputs(node) != [source]:
        return None
    if node.op == _NBITS and node.input(4) is None and not node.get("weight_prepacked"):
        return source, [node], [(weight, 0), (node.input(2), 0), (node.input(3), 0), (node.input(5), -1)]
    if node.op == "Gemm" and not node.get("transA"):
        return source, [node], [(weight, 0 if node.get("transB") else -1), (node.input(2), -1)]
    if node.op != "MatMul" or len(facts[weight].shape or ()) != 2:
        return None
    if (turn := weight.producer) and turn.op == "Transpose" and turn.get("perm", [1, 0]) == [1, 0]:
        return source, [turn, node], [(turn.input(0), 0)]
    return source, [node], [(weight, -1)]


def _quantized(context: Context, scaling: Node) -> _Found | None:
    """Cast(MatMulInteger(quantize(x), weight)) * (scale of x * scale of weight)"""
    producers = {tensor.producer.op: tensor.producer for tensor in scaling.reads if tensor.producer}
    cast, scales = producers.get("Cast"), producers.get("Mul")
    matmul = cast and cast.required(0).producer
    quantize = matmul and matmul.required(0).producer
    if not (cast and scales and matmul and quantize) or (matmul.op, quantize.op) != (
        "MatMulInteger",
        "DynamicQuantizeLinear",
    ):
        return None
    constants = [tensor for tensor in scales.reads if tensor.producer is not quantize]
    if len(constants) != 1:
        return None
    weights = [matmul.input(1), matmul.input(3), constants[0]]
    return quantize.required(0), [matmul, cast, scales, scaling], [(tensor, -1) for tensor in weights]


def _has_columns(context: Context, parameter: Parameter, width: int) -> bool:
    tensor, info = parameter.tensor, context.facts[parameter.tensor]
    if tensor.stored is None or not is_plain(info.dtype):
        return False
    size = product(info.dims)
    if parameter.axis == 0:
        return info.dims[:1] == (width,) or (len(info.dims) == 1 and isinstance(size, int) and size % width == 0)
    return size == 1 or info.dims[-1] == width
