"""Run each operator that held quantized weights beside the nodes that the result has in its place.

Both get the weights that their own model stores. Of a large matrix they get the same sample of rows, read from the
whole stream, so that memory does not grow with the model.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.decompositions import packing
from gqa_fuser.decompositions.blocks import Rows
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.index import Index, Node, Tensor, in_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import LOOKUPS, MS
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import Array, Weights, graphs_in, numpy_type
from gqa_fuser.options import Progress
from gqa_fuser.report import Scenario
from gqa_fuser.runtime.session import CannotRun, small_session
from gqa_fuser.unfusing.operators import INTEGER_PRODUCTS
from gqa_fuser.unfusing.weights import Dequantized
from gqa_fuser.verification.reduced_model import widened

WRONG_ON_THE_CPU = (
    "onnxruntime's CPU provider ignores the zero points of a MatMulNBits that has g_idx, so the input can be wrong "
    "there. The result applies them, as the operator's definition says."
)
_ZERO_POINTS, _GROUPS = 3, 4  # among the inputs of MatMulNBits
_NAME = "quantized weights"  # of the scenario
_SAMPLE = 2**18  # stored elements of one tensor
_FEWEST_ROWS = 16
_TOKENS = (2, 3)
_TOLERANCE = 1e-4  # relative to the largest value


def without_rounding(model: Model) -> Model:
    """The model without accuracy_level, which lets MatMulNBits round its input. It is the one given if it has none."""
    exact = model.copy()
    graphs = [exact.proto.graph, *graphs_in(exact.proto.graph.node)]
    cleared = [_clear_accuracy_level(node) for graph in graphs for node in graph.node]
    return exact if any(cleared) else model


def _clear_accuracy_level(node: NodeProto) -> bool:
    levels = [each for each in node.attribute if each.name == "accuracy_level" and each.i]
    for level in levels:
        level.i = 0
    return bool(levels)


def is_wrong_on_the_cpu(facts: Facts, node: Node) -> bool:
    """True for a MatMulNBits with g_idx and packed zero points. The CPU kernel takes 8 for each of those."""
    zeros = node.input(_ZERO_POINTS)
    has_packed_zeros = zeros is not None and facts[zeros].dtype == TensorProto.UINT8
    return node.op == MS + "MatMulNBits" and node.input(_GROUPS) is not None and has_packed_zeros


def check_weights(before: Facts, dequantized: Dequantized, progress: Progress) -> Scenario:
    """Raises VerificationError on any difference. The scenario is skipped if the CPU provider rejects some node."""
    scopes = {scope.path: scope for scope in Index(dequantized.model).main.walk()}
    errors = []
    unchecked = ""
    for done, (node, rows) in enumerate(dequantized.replaced.items()):
        progress("Checking the weights", done, len(dequantized.replaced))
        trial = _Trial(before, node, rows)
        try:
            expected = trial.of_the_kernel()
        except CannotRun as error:
            unchecked = unchecked or f"onnxruntime does not run '{node.label}': {error.found}"
            continue
        try:
            found = trial.of_the_result(scopes[node.scope.path].tensors[node.output.name])
        except CannotRun as error:
            raise _failure(node, error.found) from error
        errors.append(_relative_error(expected, found))
        if not errors[-1] <= _TOLERANCE:
            raise _failure(node, f"the error is {errors[-1]:.1e}")
    return Scenario(_NAME, "skipped", detail=unchecked) if unchecked else Scenario(_NAME, "ok", max(errors))


def describe(weights: Scenario) -> str:
    if weights.error is None:
        return f"some quantized weights were NOT compared: {weights.detail}"
    return f"each quantized operator agrees with its kernel to {weights.error:.1e}"


def _relative_error(expected: Array, found: Array) -> float:
    is_finite = np.isfinite(expected)
    if expected.shape != found.shape:
        return math.inf
    gaps = np.abs(found[is_finite] - expected[is_finite])
    return float(gaps.max(initial=0) / (np.abs(expected[is_finite]).max(initial=0) or 1))


def _failure(node: Node, found: str) -> VerificationError:
    return VerificationError(
        f"Verification failed for the {node.proto.op_type} node '{node.label}': {found}. "
        "Nothing was written. Report this as a fault in gqa-fuser."
    )


class _Trial:
    """One node's operands, cut down to a sample of its rows."""

    def __init__(self, facts: Facts, node: Node, rows: Rows) -> None:
        self._facts = facts
        self._node = node
        self._rows = rows
        self._random = np.random.default_rng(0)
        self._chosen = self._sample()
        self._varying = node.required(1 if node.op in LOOKUPS else 0)
        self._feeds = {self._varying.name: self._indices() if node.op in LOOKUPS else self._activations()}
        self._constants: list[TensorProto] = []
        for tensor in dict.fromkeys(each for each in node.reads if each is not self._varying):
            self._add_operand(tensor)

    def _sample(self) -> Array:
        """The first row, the last, and random ones between them."""
        count = self._rows.count
        operands = [tensor for tensor in self._node.reads if tensor.name in self._rows.axes]
        largest = max((math.prod(self._facts[tensor].dims) for tensor in operands), default=1)
        wanted = max(_SAMPLE * count // largest, _FEWEST_ROWS)
        if wanted >= count:
            return np.arange(count)
        return np.unique([0, count - 1, *self._random.choice(count, wanted)])

    def _activations(self) -> Array:
        width = self._node.get("K") or self._facts[self._node.required(1)].dims[0]
        return self._made_up(self._facts[self._varying].dtype or TensorProto.FLOAT, (*_TOKENS, width))

    def _indices(self) -> Array:
        """Every row of the table, by a negative index for each other one."""
        node = self._node
        info = self._facts[self._varying]
        count = self._sampled_shape(node.required(0).name, self._facts[node.required(0)].dims)[
            node.get("gather_axis", 0)
        ]
        indices = np.arange(count)[::-1] - np.arange(count) % 2 * count
        rank = 1 if info.shape is None else len(info.shape)
        shaped = indices.reshape([1] * (rank - 1) + [-1]) if rank else indices[0]
        return np.asarray(shaped, numpy_type(info.dtype or TensorProto.INT64))

    def _made_up(self, dtype: int, shape: Sequence[int]) -> Array:
        if dtype in FLOATS:
            return np.asarray(self._random.normal(size=shape), np.float32)
        highest = 2 if dtype == TensorProto.INT32 else 256  # int32 is the number of a block
        return np.asarray(self._random.integers(0, highest, shape)).astype(numpy_type(dtype))

    def _add_operand(self, tensor: Tensor) -> None:
        """A product of integers is fed its operands, since some CPUs quantize its input otherwise beside constants."""
        info = self._facts[tensor]
        stored = _behind_reshapes(tensor)
        if stored is None or self._node.op in INTEGER_PRODUCTS:
            self._feeds[tensor.name] = self._made_up(info.dtype, self._sampled_shape(tensor.name, info.dims))
        else:
            self._constants.append(self._sampled(tensor.name, stored, info.dims))

    def _sampled_shape(self, name: str, dims: Sequence[int]) -> list[int]:
        shape = list(dims)
        if name in self._rows.axes:
            axis = self._rows.axes[name]
            shape[axis] = shape[axis] * len(self._chosen) // self._rows.count
        return shape

    def _sampled(self, name: str, stored: TensorProto, dims: Sequence[int]) -> TensorProto:
        store = self._facts.index.model.weights
        axis = self._rows.axes.get(name)
        if axis is None:
            parts = list(packing.rows_of(store, stored, 1))
        elif axis:
            parts = [part[:, self._chosen] for part in packing.rows_of(store, stored, math.prod(dims[:-1]))]
        else:
            parts, first = [], 0
            for part in packing.rows_of(store, stored, self._rows.count):
                parts.append(part[self._chosen[(self._chosen >= first) & (self._chosen < first + len(part))] - first])
                first += len(part)
        data = b"".join(packing.as_bytes(stored.data_type, parts))
        return TensorProto(name=name, data_type=stored.data_type, dims=self._sampled_shape(name, dims), raw_data=data)

    def of_the_kernel(self) -> Array:
        node = copy.deepcopy(self._node.proto)
        _clear_accuracy_level(node)
        for attribute in (each for each in node.attribute if each.name == "N"):
            attribute.i = attribute.i * len(self._chosen) // self._rows.count
        constants = list(self._constants)
        if is_wrong_on_the_cpu(self._facts, self._node):
            constants.append(self._float_zero_points())
            node.input[_ZERO_POINTS] = constants[-1].name
        return self._run([node], constants)

    def _float_zero_points(self) -> TensorProto:
        """The same zero points in the operator's other form, which the kernel gets right."""
        node = self._node
        name = node.required(_ZERO_POINTS).name
        operands = self._feeds | {each.name: numpy_helper.to_array(each) for each in self._constants}
        zeros_ng = packing.unpack(operands[name].reshape(len(self._chosen), -1), node.get("bits", 4))
        blocks = math.ceil(node.get("K") / node.get("block_size"))
        return numpy_helper.from_array(zeros_ng[:, :blocks].astype(np.float32), f"{name}/float")

    def of_the_result(self, output: Tensor) -> Array:
        """`output` is the node's output in the new model."""
        operands = {tensor.name for tensor in self._node.reads}

        def sources(tensor: Tensor) -> Sequence[Tensor]:
            return tensor.producer.reads if tensor.producer and tensor.name not in operands else ()

        tensors = [each for each in reachable([output], sources) if each.name not in operands]
        nodes = in_order({tensor.producer for tensor in tensors if tensor.producer})
        stored = [tensor.constant for tensor in tensors if tensor.constant is not None and not tensor.producer]
        new = [self._sampled(each.name, each, each.dims) for each in stored]
        return self._run([node.proto for node in nodes], [*self._constants, *new])

    def _run(self, nodes: Sequence[NodeProto], constants: Sequence[TensorProto]) -> Array:
        whole = self._facts.index.model.proto
        inputs = [
            helper.make_tensor_value_info(name, numpy_helper.from_array(feed).data_type, feed.shape)
            for name, feed in self._feeds.items()
        ]
        output = helper.make_tensor_value_info(self._node.output.name, TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "trial", inputs, [output], constants)
        proto = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=max(whole.ir_version, 4))
        return small_session(widened(Model(proto, Weights())).proto.SerializeToString()).run(self._feeds)[0]


def _behind_reshapes(tensor: Tensor) -> TensorProto | None:
    """The stored data that a tensor has, in the same order."""
    while tensor.producer and tensor.producer.op in ("Identity", "Reshape"):
        tensor = tensor.producer.required(0)
    return tensor.weight
