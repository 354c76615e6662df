"""Run a model with its own weights, some nodes at a time, so that it need not be in memory whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from gqa_fuser.graph.index import Index, Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import LARGE, Array, is_plain, is_stub, raw_size, tensors_in
from gqa_fuser.runtime.session import CannotRun, Session, literal_session, model_session, small_session

TensorKey = tuple[str, ...]
Values = dict[str, Any]  # by name: arrays, and lists of arrays for sequences
Watch = Callable[[TensorKey, Array], None]
Tick = Callable[[int, int], None]  # is given the stages that are done, and their number
_Dims = tuple[int | None, ...]

_INITIALIZERS_ALONE = 4  # the IR version from which they need not be inputs
_STAGE_BYTES = 2**26  # of weights. A larger weight is fed as an input, which saves protobuf's copies of it
_FED_BYTES = 2**20  # in a stage that is not kept, a smaller one is too, since prepacking it would not pay
_ONE_THREAD_BYTES = 2**22  # of weights. For so small a model, more threads cost more than they save
_STAGE_WATCHES = 32  # a stage's watched tensors are all in memory at once
_LONGEST_SHAPE = 8  # a vector of integers up to this length may be a shape


def key_of(tensor: Tensor) -> TensorKey:
    """Identifies a tensor in any edited copy of its model. A name would not: two branches may use the same one."""
    return (*tensor.scope.path, tensor.name)


class StagedSession(Session):
    """Runs a model as a chain of sessions, each with some of its weights.

    With `keeps`, each stage stays loaded for later runs. `watch` is called with each of the `watched` tensors. With
    `reuses`, a run that gives a stage the same inputs as the run before it gets the same arrays, without any work.
    """

    def __init__(
        self,
        model: Model,
        keeps: bool,
        watched: Collection[TensorKey] = (),
        watch: Watch | None = None,
        optimizes: bool = False,
        reuses: bool = False,
    ) -> None:
        self._chain = _Chain(Index(model).main, _Plan(model, keeps, frozenset(watched), watch, optimizes, reuses))

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Array]:
        (results,) = self.run_all([feeds], outputs)
        return [results[name] for name in (results if outputs is None else outputs)]

    def run_all(
        self, feeds: Sequence[Mapping[str, Any]], outputs: Collection[str] | None = None, progress: Tick | None = None
    ) -> Iterator[Values]:
        """These outputs for each of several feeds. All go through one stage before the next stage is loaded.

        The last stage runs only as its results are taken, so that the logits of all need not be in memory at once.
        """
        return self._chain.run(feeds, outputs, progress)


@dataclass(frozen=True)
class _Plan:
    model: Model
    keeps: bool
    watched: frozenset[TensorKey]
    watch: Watch | None
    optimizes: bool
    reuses: bool

    def watched_in(self, tensors: Collection[Tensor | None]) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor and key_of(tensor) in self.watched] if self.watched else []

    def show(self, tensors: Sequence[Tensor], values: Values) -> None:
        for tensor in tensors:
            if self.watch and isinstance(values.get(tensor.name), np.ndarray):
                self.watch(key_of(tensor), values[tensor.name])

    def session(self, stage: bytes) -> Session:
        if self.optimizes:
            return model_session(stage)
        return literal_session(stage) if self.model.weight_bytes > _ONE_THREAD_BYTES else small_session(stage)

    def opens(self, node: Node) -> bool:
        """True if the node is an If whose branches need stages of their own, to be watched or to save memory."""
        if node.op != "If":
            return False
        scopes = [scope for body in node.bodies.values() for scope in body.walk()]
        tensors = [tensor for scope in scopes for tensor in scope.tensors.values()]
        is_large = sum(map(_size, [*tensors, *node.implicit_inputs])) > _STAGE_BYTES
        return (is_large and not self.keeps) or bool(self.watched_in(tensors))


class _Chain:
    """The stages of the main graph, or of one branch."""

    def __init__(self, scope: Scope, plan: _Plan) -> None:
        self._scope = scope
        self._plan = plan
        self._stages = list(_stages_of(scope, plan))
        self._last_readers = {tensor.name: stage for stage in self._stages for tensor in stage.inputs}
        self._watched_inputs = plan.watched_in(scope.inputs)

    def run(
        self, feeds: Sequence[Mapping[str, Any]], outputs: Collection[str] | None, progress: Tick | None = None
    ) -> Iterator[Values]:
        wanted = [tensor for tensor in self._scope.outputs if outputs is None or tensor.name in outputs]
        store = self._plan.model.weights
        stored = {tensor.name: store.array(tensor.weight) for tensor in wanted if tensor.weight is not None}
        names = {tensor.name for tensor in wanted}
        runs = [dict(each) for each in feeds]
        for values in runs:
            self._plan.show(self._watched_inputs, values)
        for done, stage in enumerate(self._stages):
            if progress:
                progress(done, len(self._stages))
            read = {tensor.name for tensor in stage.inputs}
            freed = [name for name in read - names if self._last_readers[name] is stage]
            for values in stage.run(runs, names | self._last_readers.keys()):
                for name in freed:
                    del values[name]
                if stage is self._stages[-1]:
                    yield {tensor.name: (stored if tensor.name in stored else values)[tensor.name] for tensor in wanted}
                    values.clear()


def _size(tensor: Tensor) -> int:
    return (raw_size(tensor.weight) or 0) if tensor.weight is not None else 0


def _reads_only_weights(node: Node) -> bool:
    return all(tensor.weight is not None for tensor in node.reads)


def _stages_of(scope: Scope, plan: _Plan) -> Iterator[_Stage | _Branches]:
    """Divide the nodes into stages, by the size of their weights and the number of their watched tensors.

    A Constant node counts as a weight, so each stage has its own copy.
    """
    declared = {value.name: value for value in scope.proto.value_info}
    nodes: list[Node] = []
    size = watches = 0
    is_opened = False
    for node in scope.leaves():
        if node.op == "Constant" and node.output.constant is not None:
            continue
        own = sum(map(_size, node.reads))
        is_opened = plan.opens(node)
        # Small nodes stay with a large product, as those after a head do. What reads only weights is not run each time.
        is_full = size and size + own > _STAGE_BYTES and (own >= LARGE or _reads_only_weights(nodes[-1]))
        if nodes and (is_opened or watches >= _STAGE_WATCHES or is_full):
            yield _Stage(nodes, declared, plan)
            nodes = []
            size = watches = 0
        if is_opened:
            yield _Branches(node, plan)
            continue
        nodes.append(node)
        size += own
        watches += len(plan.watched_in(node.outputs))
    if not is_opened:
        yield _Stage(nodes, declared, plan)


class _Branches:
    """An If node, whose branches run in stages."""

    def __init__(self, node: Node, plan: _Plan) -> None:
        self._node = node
        self._plan = plan
        self._chains = {name: _Chain(body, plan) for name, body in node.bodies.items()}
        self.inputs = [tensor for tensor in dict.fromkeys(node.reads) if tensor.weight is None]

    def run(self, runs: Sequence[Values], wanted: Collection[str]) -> Iterator[Values]:
        """Add those of the node's outputs that are wanted to the values of each run, and then give these."""
        watched = self._plan.watched_in(self._node.outputs)
        branches = [self._branch(values) for values in runs]
        results, names = {}, {}
        for name, chain in self._chains.items():
            pairs = zip(self._node.outputs, self._node.bodies[name].outputs, strict=True)
            names[name] = {
                outer.name: inner.name for outer, inner in pairs if outer and (outer.name in wanted or outer in watched)
            }
            taking = [values for values, branch in zip(runs, branches, strict=True) if branch == name]
            results[name] = chain.run(taking, names[name].values())
        for values, branch in zip(runs, branches, strict=True):
            found = next(results[branch])
            values.update({outer: found[inner] for outer, inner in names[branch].items()})
            self._plan.show(watched, values)
            yield values

    def _branch(self, values: Values) -> str:
        condition = self._node.required(0)
        stored = condition.weight
        is_true = values[condition.name] if stored is None else self._plan.model.weights.array(stored)
        return "then_branch" if is_true.all() else "else_branch"


class _Stage:
    def __init__(self, nodes: list[Node], declared: Mapping[str, ValueInfoProto], plan: _Plan) -> None:
        self._nodes = nodes
        self._plan = plan
        own = set(nodes)
        made = [tensor for node in nodes for tensor in node.outputs if tensor]
        read = dict.fromkeys(tensor for node in nodes for tensor in node.reads)
        outside = [tensor for tensor in read if tensor.producer not in own]
        self.inputs = [tensor for tensor in outside if tensor.weight is None]
        self._weights = {tensor.name: tensor.weight for tensor in outside if tensor.weight is not None}
        least = _STAGE_BYTES if plan.keeps or plan.optimizes else _FED_BYTES
        self._fed = [tensor.name for tensor in outside if _is_fed(tensor, least)]
        self._declared = [declared[tensor.name] for tensor in made if tensor.name in declared]
        self._passed_on = [tensor.name for tensor in made if tensor.is_output or not own.issuperset(tensor.consumers)]
        self._watched = plan.watched_in(made)
        self._outputs = list(dict.fromkeys([*self._passed_on, *(tensor.name for tensor in self._watched)]))
        self._of_weights = set(self._weights)  # and what follows from them alone, such as a tied head's transpose
        for node in nodes:
            if all(tensor.name in self._of_weights for tensor in node.reads):
                self._of_weights.update(node.proto.output)
        self._shapes: dict[str, _Dims | None] = {}  # what the loaded session declares of its inputs
        self._loaded: tuple[Session, dict[str, Array]] | None = None

    def run(self, runs: Sequence[Values], wanted: Collection[str]) -> Iterator[Values]:
        """Add the tensors that are wanted to the values of each run, and then give these."""
        passed_on = [name for name in self._passed_on if name in wanted]
        outputs = list(dict.fromkeys([*passed_on, *(tensor.name for tensor in self._watched)]))
        before: Values | None = None
        results: Values = {}
        shared: Values = {}  # one copy for all runs
        for values in runs:
            feeds = {tensor.name: values[tensor.name] for tensor in self.inputs}
            if outputs and not (before is not None and all(_is_same(feeds[name], before[name]) for name in feeds)):
                results.clear()
                results = self._results(feeds, outputs)
            self._plan.show(self._watched, results)
            shared = shared or {name: results[name] for name in passed_on if name in self._of_weights}
            values.update({name: results[name] for name in passed_on} | shared)
            before = feeds if self._plan.reuses or not feeds else None
            if values is runs[-1] and not self._plan.keeps:
                self._loaded = None
            yield values

    def _results(self, feeds: Values, outputs: Sequence[str]) -> Values:
        if self._plan.keeps and not feeds:
            return {name: self._kept_results[name] for name in outputs}
        if self._widens_shapes(feeds) or self._loaded is None:
            self._loaded = None  # frees the weights before they are loaded again
            self._loaded = self._load(feeds)
        session, large = self._loaded
        return dict(zip(outputs, session.run(feeds | large, outputs), strict=True))

    @cached_property
    def _kept_results(self) -> Values:
        """Those of a stage that has no inputs."""
        session, large = self._load({})
        return dict(zip(self._outputs, session.run(large, self._outputs), strict=True))

    def _widens_shapes(self, feeds: Values) -> bool:
        """Make the declared shapes cover these feeds too. True if that changes any.

        Each input's rank is declared, and the length of one that may be a shape, since an operator's shape inference
        can go wrong without them: up to 1.30, GroupQueryAttention takes a value of unknown rank for packed Q, K and V.
        """
        before = dict(self._shapes)
        for name, value in feeds.items():
            dims = _known_dims(value)
            self._shapes[name] = _in_common(self._shapes.get(name, dims), dims)
        return self._shapes != before

    def _load(self, feeds: Values) -> tuple[Session, dict[str, Array]]:
        store = self._plan.model.weights
        large = {name: store.array(self._weights[name]) for name in self._fed}
        proto = _empty_like(self._plan.model.proto)
        graph = proto.graph
        graph.node.extend(node.proto for node in self._nodes)
        graph.input.extend(_declaration(name, value, self._shapes[name]) for name, value in feeds.items())
        graph.input.extend(_declaration(name, array, array.shape) for name, array in large.items())
        graph.output.extend(map(helper.make_empty_tensor_value_info, self._outputs))
        graph.value_info.extend(map(_rank_alone, self._declared))
        for name in self._weights.keys() - large.keys():
            graph.initializer.append(self._weights[name])
            graph.initializer[-1].name = name
        for tensor in tensors_in(proto):
            store.fill(tensor)
        serialized = proto.SerializeToString()
        del proto, graph
        return self._plan.session(serialized), large


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, np.ndarray) and np.array_equal(first, second))


def _empty_like(source: ModelProto) -> ModelProto:
    """A model without nodes that has the source's functions, and the domains of their nodes too."""
    opsets = {opset.domain: opset for holder in (*source.functions, source) for opset in holder.opset_import}
    ir_version = max(source.ir_version, _INITIALIZERS_ALONE)
    return ModelProto(ir_version=ir_version, opset_import=opsets.values(), functions=source.functions)


def _known_dims(value: Any) -> _Dims | None:
    if not isinstance(value, np.ndarray):
        return None
    may_be_shape = value.dtype == np.int64 and value.ndim == 1 and value.size <= _LONGEST_SHAPE
    return value.shape if may_be_shape else (None,) * value.ndim


def _in_common(first: _Dims | None, second: _Dims | None) -> _Dims | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return first if first == second else (None,) * len(first)


def _declaration(name: str, value: Any, dims: _Dims | None) -> ValueInfoProto:
    if isinstance(value, np.ndarray):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), dims)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    raise CannotRun(f"'{name}' is no tensor")


def _rank_alone(value: ValueInfoProto) -> ValueInfoProto:
    """The declaration without its sizes, whose names mean nothing apart from the model's inputs."""
    copy = ValueInfoProto(name=value.name, type=value.type)
    for dim in copy.type.tensor_type.shape.dim:
        dim.Clear()
    return copy


def _is_fed(tensor: Tensor, least_bytes: int) -> bool:
    """True if a weight is so large that it is fed as an input.

    Packed weights stay constants, since only then does their kernel compute as it will for the user. So do their
    scales, here or in a branch: without them at load, MatMulNBits gives zeros.
    """
    weight = tensor.weight
    if weight is None or not is_stub(weight) or _size(tensor) <= least_bytes:
        return False
    is_packed = weight.data_type in (TensorProto.UINT8, TensorProto.INT8) or not is_plain(weight.data_type)
    return not is_packed and not any(node.op == MS + "MatMulNBits" or node.bodies for node in tensor.consumers)
