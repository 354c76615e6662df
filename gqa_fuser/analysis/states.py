"""The inputs that are carried from step to step, and the outputs that continue them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.declarations import Declaration, Dim, declaration
from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.signature import State, StateKind
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import GQA, MOVES, SCATTERS
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.runtime.attention_ops import ATTENTION, cache_slots
from gqa_fuser.runtime.gqa import Gqa

_LOWEST_CACHE_RANK = 3
_USUAL_TIME_AXES = (-2, -3, -1)


@dataclass(frozen=True)
class _Update:
    """The node that adds the new tokens to a state."""

    node: Node
    axis: int | None  # along which, if it is given the input as it is


def find_caches(index: Index, flow: Flow, declared: Mapping[Tensor, Declaration]) -> Iterator[State]:
    """The states that tokens are added to. Whether a growing one is really trimmed takes shapes to tell."""
    outputs = set(index.main.outputs)
    batches = {own.dims[0] for own in declared.values() if own.rank == 2 and own.dims[0]}
    for tensor, own in declared.items():
        if len(own.dims) < _LOWEST_CACHE_RANK or own.dtype in INTEGERS | {TensorProto.BOOL}:
            continue
        update = _update_of(tensor)
        if update is None:
            continue
        readers = flow.readers(tensor)
        output = copied_to(tensor, outputs)
        if not readers and not output:  # such as embeddings that go in front of the tokens
            continue
        kind = _kind(update.node)
        axis = _time_axis(own, update.axis, () if kind is StateKind.STATIC else _open_axes(own, batches))
        if kind is StateKind.GROWING and not readers and output and is_sliced(output):
            kind = StateKind.RECURRENT  # the last few tokens, as a convolution keeps them
        yield State(tensor, output, kind, own.dtype, axis, readers, declared_length=own.dims[axis])


def cross_state(tensor: Tensor, index: Index, flow: Flow, own: Declaration) -> State | None:
    """The state that this input is, if attention reads it as it is."""
    readers = flow.readers(tensor)
    if not readers or len(own.dims) < _LOWEST_CACHE_RANK or own.dtype not in FLOATS:
        return None
    axis = _time_axis(own, None, _open_axes(own, ()))
    output = copied_to(tensor, set(index.main.outputs))
    return State(tensor, output, StateKind.CROSS, own.dtype, axis, readers, declared_length=own.dims[axis])


def recurrent_state(tensor: Tensor, index: Index, flow: Flow, own: Declaration, taken: set[Tensor]) -> State | None:
    """The state that this input is, if it leads to an output like itself that is not `taken`. The nearest one is it."""
    if own.dtype not in FLOATS or len(own.dims) < 2:
        return None
    alike = []
    for value, output in zip(index.main.proto.output, index.main.outputs, strict=True):
        if output not in taken and flow.has(flow[output].depends, tensor) and _is_like(declaration(value), own):
            alike.append(output)
    if not alike:
        return None
    nearest = min(alike, key=lambda output: flow[output].depends.bit_count())
    return State(tensor, nearest, StateKind.RECURRENT, own.dtype, None, ())


def _is_like(output: Declaration, state: Declaration) -> bool:
    if (output.dtype, output.rank) != (state.dtype, state.rank):
        return False
    fixed = [(a, b) for a, b in zip(output.dims, state.dims, strict=True) if isinstance(a, int) and isinstance(b, int)]
    return bool(fixed) and all(a == b for a, b in fixed)


def _update_of(state: Tensor) -> _Update | None:
    for tensor in reachable([state], _moved):
        for node in tensor.consumers:
            if _updates(node, tensor):
                return _Update(node, _update_axis(node) if tensor is state else None)
    return None


def _moved(tensor: Tensor) -> list[Tensor | None]:
    movers = [node for node in tensor.consumers if node.op in MOVES and node.input(0) is tensor]
    return [output for node in movers for output in node.outputs]


def _updates(node: Node, tensor: Tensor) -> bool:
    if node.op == "Concat":
        return node.input(0) is tensor and len(set(node.inputs)) > 1
    if node.op in SCATTERS:
        return node.input(0) is tensor
    return any(past is tensor for past, _ in cache_slots(node))


def _update_axis(node: Node) -> int | None:
    if node.op in ATTENTION:
        return ATTENTION[node.op].time_axis
    axis = node.get("axis")
    return axis if isinstance(axis, int) else None


def _kind(update: Node) -> StateKind:
    if update.op in SCATTERS:
        return StateKind.STATIC
    if update.op == GQA and Gqa.read(update).sliding_window_cache:
        return StateKind.WINDOWED
    return StateKind.GROWING


def kind_of_growing(past: Tensor) -> StateKind:
    """Tell whether a cache that counts all tokens so far is GROWING or WINDOWED.

    A rewrite may turn either into the other.
    """
    update = _update_of(past)
    return StateKind.WINDOWED if update and _kind(update.node) is StateKind.WINDOWED else StateKind.GROWING


def _open_axes(own: Declaration, batches: Collection[Dim]) -> list[int]:
    """The axes of a state that may count tokens, the likeliest first."""
    rank = len(own.dims)
    usual = [axis % rank for axis in _USUAL_TIME_AXES if axis % rank]
    return [axis for axis in (*usual, 0) if not isinstance(own.dims[axis], int) and own.dims[axis] not in batches]


def _time_axis(own: Declaration, known: int | None, open_axes: Sequence[int]) -> int:
    """The axis of a state that counts tokens. It is `known` unless the input is rearranged before it is added to."""
    if known is None and open_axes:
        return open_axes[0]
    return (_USUAL_TIME_AXES[0] if known is None else known) % len(own.dims)


def is_sliced(present: Tensor) -> bool:
    """Whether the output is part of something, or was appended to part of something."""
    node = present.producer
    while node and node.op in ("Identity", "Cast", "Concat"):
        node = node.required(0).producer
    return node is not None and node.op == "Slice"


def copied_to(state: Tensor, outputs: set[Tensor]) -> Tensor | None:
    """The nearest of `outputs` that the tensor's elements are copied into."""
    return next((tensor for tensor in reachable([state], _copies) if tensor in outputs), None)


def _copies(tensor: Tensor) -> Iterator[Tensor | None]:
    owner = tensor.scope.owner
    if owner and owner.op == "If" and tensor in tensor.scope.outputs:
        position = tensor.scope.outputs.index(tensor)
        yield from owner.outputs[position : position + 1]
    for node in tensor.consumers:
        yield from (present for past, present in cache_slots(node) if past is tensor)
        if node.op in MOVES and tensor in node.value_reads:
            yield from node.outputs
        if node.op in SCATTERS and node.input(0) is tensor:
            yield node.output


def convolved_length(state: Tensor) -> int | None:
    """The kernel's length, if the state and the new tokens go into a convolution without padding."""
    for join in state.consumers:
        is_appended = join.op == "Concat" and join.input(0) is state and len(join.reads) == 2
        for node in join.output.consumers if is_appended and join.get("axis") in (-1, 2) else ():
            kernel = node.required(1).stored if node.op == "Conv" and node.input(0) is join.output else None
            is_padded = any(node.get("pads", ())) or node.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
            if kernel is not None and len(kernel.dims) == 3 and not is_padded:
                return int(kernel.dims[2])
    return None
