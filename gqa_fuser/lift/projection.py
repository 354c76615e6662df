"""Recognise the linear layer behind a query, key or value, so that QKV can be packed or taken apart."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Literal

from gqa_fuser.analysis.size import product
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS, PRODUCTS
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import is_plain
from gqa_fuser.ir.block import Parameter, Projection
from gqa_fuser.lift.context import Context

_NBITS = MS + "MatMulNBits"
_LINEAR = PRODUCTS | {"Gemm", "MatMulInteger", _NBITS}

# How far back from an operand to look for its projection. A decomposed norm and RoPE take fewer nodes.
_MAX_NODES_TO_PROJECTION = 64


@dataclass(frozen=True)
class _Weighting:
    """The nodes that compute input @ weight, in order, without a bias that is added afterwards."""

    input: Tensor
    nodes: list[Node]
    parameters: list[Parameter]


@dataclass(frozen=True)
class _Candidate:
    """A product, and the Add that follows it if there is one."""

    weighting: Node
    bias: Node | None
    output: Tensor


def find_projection(context: Context, source: Tensor) -> Projection:
    """The projection whose output is `source`, or from which alone a norm or a clip computes `source`."""
    candidates = _candidates(context, source)
    if not candidates:
        raise Refuse(Code.NO_MATCH, "it is not computed from one linear layer alone")
    for candidate in candidates[:-1]:
        with attempt(f"'{candidate.output.name}' as the end of a projection"):
            return _read_projection(context, candidate)
    return _read_projection(context, candidates[-1])


def _candidates(context: Context, source: Tensor) -> list[_Candidate]:
    """The products that may be the projection behind `source`, nearest first."""
    passed = itertools.count()

    def passable(node: Node) -> bool:
        return node.op not in _LINEAR and next(passed) < _MAX_NODES_TO_PROJECTION

    candidates = []
    for point in context.cut_points(source, passable):
        node = point.producer
        if node is None or node.scope is not context.scope:
            continue
        data = context.facts.data_inputs(node)
        if node.op == "Add" and len(data) == 1 and data[0].producer:
            candidates.append(_Candidate(data[0].producer, node, point))
        else:
            candidates.append(_Candidate(node, None, point))
    return [candidate for candidate in candidates if _ends_product(candidate.weighting)]


def _ends_product(node: Node) -> bool:
    """Whether the node is a product, or scales a product of integers."""
    if node.op != "Mul":
        return node.op in _LINEAR
    cast = _producer_among(node.reads, "Cast")
    return cast is not None and _producer_among(cast.reads, "MatMulInteger") is not None


def _producer_among(tensors: list[Tensor], op: str) -> Node | None:
    """The last producer of these tensors that has this operator."""
    for tensor in reversed(tensors):
        if tensor.producer and tensor.producer.op == op:
            return tensor.producer
    return None


def _read_projection(context: Context, candidate: _Candidate) -> Projection:
    width = _width(context, candidate.output)
    if candidate.weighting.op == "Mul":
        weighting = _quantized(candidate.weighting)
    else:
        weighting = _weighted(context, candidate.weighting)
    nodes = list(weighting.nodes)
    parameters = list(weighting.parameters)
    if candidate.bias:
        nodes.append(candidate.bias)
        parameters += [Parameter(tensor, -1) for tensor in candidate.bias.reads if not context.facts.is_data(tensor)]
    for parameter in parameters:
        _require_columns(context, parameter, width)
    recipe = _recipe(context, nodes, parameters)
    return Projection(weighting.input, candidate.output, width, tuple(nodes), tuple(parameters), recipe)


def _width(context: Context, output: Tensor) -> int:
    shape = context.facts[output].shape
    if not shape or not isinstance(shape[-1], int):
        raise Refuse(Code.NO_MATCH, f"'{output.name}' has no fixed number of channels")
    return shape[-1]


def _weighted(context: Context, node: Node) -> _Weighting:
    """Read input @ weight from a MatMul, a Gemm or a MatMulNBits."""
    source = node.input(0)
    weight = node.input(1)
    if source is None or weight is None or context.facts.data_inputs(node) != [source]:
        raise Refuse(Code.NO_MATCH, f"'{node.label}' is not a product of an activation with a weight")
    if node.op == _NBITS:
        return _Weighting(source, [node], _nbits_parameters(node))
    if node.op == "Gemm":
        return _Weighting(source, [node], _gemm_parameters(node))
    if node.op != "MatMul":
        raise Refuse(Code.NO_MATCH, f"the weight of {node.op} ('{node.label}') cannot be split by channel")
    return _matmul(context, node, source, weight)


def _nbits_parameters(node: Node) -> list[Parameter]:
    if node.input(4) is not None or node.get("weight_prepacked"):
        raise Refuse(Code.NO_MATCH, f"the weight of '{node.label}' is reordered or prepacked")
    scales = node.input(2)
    zero_points = node.input(3)
    bias = node.input(5)
    return _parameters(0, node.input(1), scales, zero_points) + _parameters(-1, bias)


def _gemm_parameters(node: Node) -> list[Parameter]:
    if node.get("transA"):
        raise Refuse(Code.NO_MATCH, f"'{node.label}' transposes its input")
    axis: Literal[0, -1] = 0 if node.get("transB") else -1
    bias = node.input(2)
    return _parameters(axis, node.input(1)) + _parameters(-1, bias)


def _matmul(context: Context, node: Node, source: Tensor, weight: Tensor) -> _Weighting:
    """Read a MatMul as input @ weight, or as input @ transpose(weight)."""
    if len(context.facts[weight].shape or ()) != 2:
        raise Refuse(Code.NO_MATCH, f"the weight '{weight.name}' is not a matrix")
    transpose = _producer_among([weight], "Transpose")
    if transpose and transpose.get("perm", [1, 0]) == [1, 0]:
        return _Weighting(source, [transpose, node], _parameters(0, transpose.input(0)))
    return _Weighting(source, [node], _parameters(-1, weight))


def _quantized(scaling: Node) -> _Weighting:
    """Recognise dynamic quantization: Cast(MatMulInteger(quantize(x), weight)) * (scale of x * scale of weight)."""
    scales = _required_producer(scaling, scaling.reads, "Mul")
    cast = _required_producer(scaling, scaling.reads, "Cast")
    matmul = _required_producer(cast, [cast.required(0)], "MatMulInteger")
    quantize = _required_producer(matmul, [matmul.required(0)], "DynamicQuantizeLinear")
    weight_scales = [tensor for tensor in scales.reads if tensor.producer is not quantize]
    if len(weight_scales) != 1:
        raise Refuse(Code.NO_MATCH, f"'{scales.label}' is not the scale of the input times that of the weight")
    weight = matmul.input(1)
    zero_point = matmul.input(3)
    parameters = _parameters(-1, weight, zero_point, weight_scales[0])
    return _Weighting(quantize.required(0), [matmul, cast, scales, scaling], parameters)


def _required_producer(reader: Node, tensors: list[Tensor], op: str) -> Node:
    producer = _producer_among(tensors, op)
    if producer is None:
        raise Refuse(Code.NO_MATCH, f"'{reader.label}' does not follow a {op}")
    return producer


def _parameters(axis: Literal[0, -1], *tensors: Tensor | None) -> list[Parameter]:
    """These tensors as parameters along one axis, leaving out optional inputs that are absent."""
    return [Parameter(tensor, axis) for tensor in tensors if tensor]


def _require_columns(context: Context, parameter: Parameter, width: int) -> None:
    """Refuse unless the parameter is stored with one slice per output channel, or as one value for all."""
    tensor = parameter.tensor
    info = context.facts[tensor]
    if tensor.stored is None or not is_plain(info.dtype):
        raise Refuse(Code.NO_MATCH, f"'{tensor.name}' is not a stored constant of a plain type")
    size = product(info.dims)
    if parameter.axis == 0:
        flattened = len(info.dims) == 1 and isinstance(size, int) and size % width == 0
        fits = flattened or info.dims[:1] == (width,)
    else:
        fits = size == 1 or info.dims[-1] == width
    if not fits:
        raise Refuse(Code.NO_MATCH, f"'{tensor.name}' does not have a slice for each of {width} channels")


def _recipe(context: Context, nodes: list[Node], parameters: list[Parameter]) -> tuple[object, ...]:
    """A key that is equal for projections that differ only in their width and the values of their parameters."""
    roles: dict[Tensor | None, object] = {}
    for number, parameter in enumerate(parameters):
        roles[parameter.tensor] = f"parameter {number}"
    for number, node in enumerate(nodes):
        roles[node.output] = number
    steps = []
    for node in nodes:
        attributes = tuple(each.SerializeToString() for each in node.proto.attribute if each.name != "N")
        inputs = tuple(roles.get(tensor, tensor) for tensor in node.inputs)
        steps.append((node.op, attributes, inputs))
    types = tuple((context.facts[parameter.tensor].dtype, parameter.axis) for parameter in parameters)
    return (*steps, types)
