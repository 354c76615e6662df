"""What is known of one node's outputs, given what is known of its inputs."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from gqa_fuser.analysis.shapes import RULES, Call
from gqa_fuser.analysis.size import Expr, Size
from gqa_fuser.analysis.tensor_info import TensorInfo, tracks_values
from gqa_fuser.analysis.value_propagation import values_of
from gqa_fuser.graph.limits import MAX_RANK

# A rule computes with whatever it is given, and fails in one of these ways where that is not known.
CANNOT_TELL = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError)
_ONNX_CANNOT_TELL = (
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    RuntimeError,
)
_DTYPES = frozenset(helper.get_all_tensor_dtypes())
_LARGEST_DIM = 2**63 - 1


def apply_rule(call: Call) -> list[TensorInfo]:
    """Infer a node's outputs. The list has an entry for each, or fewer if the later ones are unknown."""
    try:
        found = RULES.get(call.node.op, _ask_onnx)(call)
    except CANNOT_TELL:
        return []
    results = [found] if isinstance(found, TensorInfo) else found
    return [_with_values(call, _sane(info), position) for position, info in enumerate(results)]


def _with_values(call: Call, info: TensorInfo, position: int) -> TensorInfo:
    if info.values is not None or not tracks_values(info.dtype, info.shape):
        return info
    try:
        return info._replace(values=values_of(call, info, position))
    except CANNOT_TELL:
        return info


def _sane(info: TensorInfo) -> TensorInfo:
    """Drop anything that a malformed node has put in place of a type or a size."""
    dtype = info.dtype if isinstance(info.dtype, int) and info.dtype in _DTYPES else 0
    if info.shape is None or len(info.shape) > MAX_RANK:
        return TensorInfo(dtype)
    shape = tuple(dim if _is_size(dim) else None for dim in info.shape)
    return TensorInfo(dtype, shape, info.values)


def _is_size(dim: object) -> bool:
    return isinstance(dim, Expr) or (isinstance(dim, int) and 0 <= dim <= _LARGEST_DIM)


def _ask_onnx(call: Call) -> list[TensorInfo]:
    """Use onnx's own inference for an operator without a rule. It can only pass symbolic sizes through."""
    node = call.node.proto
    sizes: dict[str, Expr] = {}
    types = {}
    data = {}
    for name, info in zip(node.input, call.inputs, strict=True):
        if not info:
            continue
        sizes |= {repr(dim): dim for dim in info.shape or () if isinstance(dim, Expr)}
        types[name] = _as_type(info)
        if info.is_static:
            data[name] = helper.make_tensor(name, info.dtype, info.dims, info.items)
    try:
        schema = onnx.defs.get_schema(node.op_type, call.node.scope.index.model.opset, node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except _ONNX_CANNOT_TELL:
        return []
    return [_from_type(found[name].tensor_type, sizes) if name in found else TensorInfo() for name in node.output]


def _as_type(info: TensorInfo) -> onnx.TypeProto:
    if info.shape is None:
        return helper.make_tensor_type_proto(info.dtype, None)
    return helper.make_tensor_type_proto(
        info.dtype, [repr(dim) if isinstance(dim, Expr) else dim for dim in info.shape]
    )


def _from_type(found: Any, sizes: dict[str, Expr]) -> TensorInfo:
    if not found.HasField("shape"):
        return TensorInfo(found.elem_type)
    dims: list[Size | None] = []
    for dim in found.shape.dim:
        dims.append(dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param))
    return TensorInfo(found.elem_type, tuple(dims))
