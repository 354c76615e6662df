"""Run a model with its own weights, some nodes at a time, so that it need not be in memory whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array, is_plain, is_stub, raw_size, tensors_in
from gqa_fuser.runtime.session import CannotRun, Session, literal_session, model_session

_INITIALIZERS_ALONE = 4  # the IR version from which they need not be inputs
_STAGE_BYTES = 2**26  # of weights. A larger weight is fed as an input, which saves protobuf's copies of it


class StagedSession(Session):
    """Runs a model as a chain of sessions, each with some of its weights.

    With `keeps`, each stage stays loaded for later runs. `watch` is called with each of the `watched` tensors.
    """

    def __init__(self, model: Model, keeps: bool, watched: Collection[str] = (), optimizes: bool = False) -> None:
        main = Index(model).main
        wanted = {*main.outputs, *(main.tensors[name] for name in watched)}
        self._stages = [_Stage(model, nodes, wanted, keeps, optimizes) for nodes in _in_stages(main.nodes)]
        self._last_reader = {tensor.name: stage for stage in self._stages for tensor in stage.inputs}
        self._watched = frozenset(watched)
        self.watch: Callable[[str, Array], None] | None = None

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Array]:
        values = dict(feeds)
        kept = set(outputs or ())
        for stage in self._stages:
            results = stage.run(values)
            for name in self._watched & results.keys() if self.watch else ():
                assert self.watch
                self.watch(name, results[name])
            values = {
                name: value
                for name, value in values.items()
                if self._last_reader.get(name) is not stage or name in kept
            }
            values |= {name: value for name, value in results.items() if name in self._last_reader or name in kept}
        return [values[name] for name in outputs or ()]


def _size(tensor: Tensor) -> int:
    return (raw_size(tensor.weight) or 0) if tensor.weight is not None else 0


def _in_stages(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Divide the nodes into stages by the size of their weights.

    A Constant node counts as a weight, so each stage has its own copy.
    """
    stage: list[Node] = []
    size = 0
    for node in nodes:
        if node.op == "Constant" and node.output.constant is not None and not node.output.is_output:
            continue
        own = sum(map(_size, node.reads))
        if size and size + own > _STAGE_BYTES:
            yield stage
            stage = []
            size = 0
        stage.append(node)
        size += own
    yield stage


class _Stage:
    def __init__(self, model: Model, nodes: list[Node], wanted: set[Tensor], keeps: bool, optimizes: bool) -> None:
        self._model = model
        self._open = model_session if optimizes else literal_session
        self._nodes = nodes
        self._keeps = keeps
        leaves = {leaf for node in nodes for leaf in node.leaves()}
        made = [tensor for node in nodes for tensor in node.outputs if tensor]
        read = dict.fromkeys(tensor for node in nodes for tensor in node.reads)
        outside = [tensor for tensor in read if tensor.producer not in leaves]
        self.inputs = [tensor for tensor in outside if tensor.weight is None]
        self._weights = {tensor.name: tensor.weight for tensor in outside if tensor.weight is not None}
        self._outputs = [each.name for each in made if each in wanted or not leaves.issuperset(each.consumers)]
        self._loaded: tuple[Session, dict[str, Array]] | None = None

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        if not self._outputs:
            return {}
        feeds = {tensor.name: values[tensor.name] for tensor in self.inputs}
        session, large = self._loaded or self._load(feeds)
        if self._keeps:
            self._loaded = (session, large)
        return dict(zip(self._outputs, session.run(feeds | large, self._outputs), strict=True))

    def _load(self, feeds: Mapping[str, Array]) -> tuple[Session, dict[str, Array]]:
        store = self._model.weights
        large = {name: store.array(weight) for name, weight in self._weights.items() if _is_fed(weight)}
        source = self._model.proto
        proto = ModelProto(ir_version=max(source.ir_version, _INITIALIZERS_ALONE), opset_import=source.opset_import)
        proto.functions.extend(source.functions)
        graph = proto.graph
        graph.node.extend(node.proto for node in self._nodes)
        graph.output.extend(map(helper.make_empty_tensor_value_info, self._outputs))
        for name, array in {**feeds, **large}.items():
            if not isinstance(array, np.ndarray):
                raise CannotRun(f"'{name}' is no tensor")
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
        for name in self._weights.keys() - large.keys():
            graph.initializer.append(self._weights[name])
            graph.initializer[-1].name = name
        for tensor in tensors_in(proto):
            store.fill(tensor)
        serialized = proto.SerializeToString()
        del proto, graph
        return self._open(serialized), large


def _is_fed(weight: TensorProto) -> bool:
    """True if a weight is so large that it is fed as an input.

    Packed weights stay constants, since only then does their kernel compute as it will for the user.
    """
    is_packed = weight.data_type == TensorProto.UINT8 or not is_plain(weight.data_type)
    return is_stub(weight) and not is_packed and (raw_size(weight) or 0) > _STAGE_BYTES
