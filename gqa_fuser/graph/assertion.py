"""Nodes that pass an integer tensor through, or raise. ONNX has no operator for that.

An assertion is a chain of checks. Each is given a count of faults, and gives zeros that can only be computed if there
are none. The last check's zero is added to the tensor. So the checks are part of the computation, and an optimizer
cannot prove them dead. onnxruntime's error quotes the name of the node that failed, which is the message.

    pair  = faults + zeros              the zeros of the check before, so the first fault is the one that is reported
    sides = pair + Gather([0], pair)
    zeros = Shape(Reshape(empty, sides))

A check fails twice over. A Reshape to a size that is too large fails on every provider, because shapes are checked on
the host. But it fails by a C++ exception, after which onnxruntime-web has lost the name and hangs on the session's next
run. So a Gather past the end of a table comes first: it fails cleanly on the CPU, where the browser runs it, and GPUs
let it through. The Reshape has two open dimensions, because optimizers replace a single one by -1.

If the count is on the host, a check costs a GPU nothing: the reshaped tensor is empty, and its shape is on the host.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.traversal import reachable

GUARD_PREFIX = "gqa-fuser guard "


def guard_name(code: str, message: str) -> str:
    return f"{GUARD_PREFIX}[{code}]: {message}"


class Assertions:
    """Builds the assertions of one fragment. Chains that start alike share those checks."""

    def __init__(self, builder: Builder) -> None:
        self._b = builder
        self._zeros: dict[tuple[str, str], str] = {}  # of each check, by its pair and its message
        self._chains: dict[str, tuple[str, str]] = {}  # by a checked tensor, the unchecked one and the last zeros

    def check(self, tensor: str, faults: str, message: str) -> str:
        """A copy of an int64 tensor that raises with `message` if the one element of `faults` is positive."""
        b = self._b
        source, before = self._chains.get(tensor, (tensor, None))
        pair = b.op("Add", faults, before) if before else b.op("Expand", faults, [2])
        if (pair, message) not in self._zeros:
            looked_up, empty = b.name("no_faults"), b.name("no_faults")
            b.node("Gather", [[0], pair], [looked_up], name=f"{message}.")
            b.node("Reshape", [np.zeros((0, 0), np.int64), b.op("Add", pair, looked_up)], [empty], name=message)
            self._zeros[pair, message] = b.op("Shape", empty)
        zeros = self._zeros[pair, message]
        checked = b.op("Add", source, b.op("ReduceSum", zeros, keepdims=0))
        self._chains[checked] = source, zeros
        return checked


def after_assertions(b: Builder, numbers: str, checked: Tensor | None) -> str:
    """The same int64 values, once the assertion that `checked` has just passed has run, if there is one."""
    ends = _ends_before(checked) if checked else []
    zero = next(filter(_is_a_checked_zero, ends[-1].reads), None) if ends else None
    return b.op("Add", numbers, zero) if zero else numbers


def open_assertions(index: Index) -> None:
    """Expand each assertion into the Identity that it is in any run that succeeds."""
    for node in index.nodes():
        tensor = passed_through(node)
        if tensor:
            identity = helper.make_node("Identity", [tensor.name], [node.output.name])
            node.scope.expand(node, [identity])


def asserted_tensors(index: Index) -> set[Tensor]:
    """All whose values go into the opened assertions."""
    ends = [node.origin for node in index.nodes() if node.origin and passed_through(node.origin)]
    return set(reachable([tensor for end in ends for tensor in end.reads], _value_sources))


def _value_sources(tensor: Tensor) -> list[Tensor]:
    """A guard's values also travel as sizes: through a check, and through the tensor that takes them to the host."""
    node = tensor.producer
    if node is None or node.op != "Shape":
        return node.value_reads if node else []
    measured = node.required(0)
    return [measured] if is_check(measured.producer) or _made_by(measured, "ConstantOfShape") else []


def assertions_before(tensor: Tensor) -> list[Node]:
    """The checks that the tensor has just passed, first to last, each as its Reshape. They have to be opened."""
    return [check for end in _ends_before(tensor) for check in _checks_of(end)]


def passed_through(node: Node) -> Tensor | None:
    """If the node ends an assertion, the tensor that it checks."""
    if node.op not in ("Add", "Reshape") or len(node.reads) != 2:
        return None
    first, second = node.reads
    if node.op == "Reshape":
        return first if _is_own_shape_plus_faults(second, first) else None
    if _is_a_checked_zero(second):
        return first
    return second if _is_a_checked_zero(first) else None


def is_check(node: Node | None) -> bool:
    """True for the Reshape of a check. Its data has no elements, so it gives the shape [0, 0] or raises."""
    stored = node.required(0).stored if node and node.op == "Reshape" else None
    return stored is not None and list(stored.dims) == [0, 0] and node is not None and _pair_of(node) is not None


def counting_node(check: Node) -> Node:
    """The node of a check whose first input is the count of faults. `check` is one for which `is_check` holds."""
    pair = _pair_of(check)
    assert pair and pair.producer
    return pair.producer


def faults_of(check: Node) -> Tensor:
    """The count of faults that one of `assertions_before` tests."""
    if is_check(check):
        return counting_node(check).required(0)
    faults = check.required(1)
    # The input to follow at each of two Adds, in record formats 2 and 1.
    for position in (0, 0) if _is_zero(check.required(0)) else (1, 0):
        faults = faults.producer.required(position) if faults.producer else faults
    waits_for_the_last_guard = faults.producer and faults.producer.origin and passed_through(faults.producer.origin)
    return waits_for_the_last_guard or faults


def _ends_before(tensor: Tensor) -> list[Node]:
    """The last nodes of the opened assertions that the tensor has just passed, first to last."""
    found: list[Node] = []
    while tensor.producer and tensor.producer.op in ("Identity", "Cast"):
        origin = tensor.producer.origin
        if origin and passed_through(origin):
            found.insert(0, origin)
        tensor = tensor.producer.required(0)
    return found


def _checks_of(end: Node) -> list[Node]:
    if end.op == "Reshape":
        return [end]
    summed = next(filter(None, map(_summed, filter(_is_a_checked_zero, reversed(end.reads)))))
    if single := _made_by(summed, "Reshape"):
        return [single]
    checks: list[Node] = []
    zeros: Tensor | None = summed
    while zeros and (check := _check_behind(zeros)):
        checks.insert(0, check)
        zeros = counting_node(check).input(1)
    return checks


def _pair_of(reshape: Node) -> Tensor | None:
    """x, if the node's shape is x + Gather([0], x), and x is made from a count as a check does it."""
    sides = _made_by(reshape.required(1), "Add") if len(reshape.reads) == 2 else None
    for pair, looked_up in (sides.reads, sides.reads[::-1]) if sides else ():
        lookup = _made_by(looked_up, "Gather")
        if lookup and _is_zero(lookup.required(0)) and (_made_by(pair, "Add") or _made_by(pair, "Expand")):
            return pair
    return None


def _check_behind(zeros: Tensor) -> Node | None:
    shape = _made_by(zeros, "Shape")
    reshape = shape.required(0).producer if shape and not shape.get("start") and shape.get("end") is None else None
    return reshape if is_check(reshape) else None


def _is_a_checked_zero(tensor: Tensor) -> bool:
    """True for the sum of a check's zeros. Earlier releases wrote one check, as the sum of Reshape([0], sides)."""
    summed = _summed(tensor)
    if summed is None:
        return False
    square = _made_by(summed, "Reshape")
    return _is_zero(square.required(0)) if square else _check_behind(summed) is not None


def _summed(tensor: Tensor) -> Tensor | None:
    """The tensor of whose elements this scalar is the sum."""
    total = _made_by(tensor, "ReduceSum")
    if total is None or len(total.reads) != 1 or total.get("keepdims", 1) or total.get("axes"):
        return None
    return None if total.get("noop_with_empty_axes") else total.required(0)


def _is_own_shape_plus_faults(shape: Tensor, tensor: Tensor) -> bool:
    """Shape(tensor) + (faults + Gather([0], ...)): the assertion in a model of record format 1."""
    outer = _made_by(shape, "Add")
    if outer is None:
        return False
    own = _made_by(outer.required(0), "Shape")
    inner = _made_by(outer.required(1), "Add")
    if own is None or own.input(0) is not tensor or own.proto.attribute or inner is None:
        return False
    lookup = _made_by(inner.required(1), "Gather")
    return lookup is not None and _is_zero(lookup.required(0))


def _made_by(tensor: Tensor, op: str) -> Node | None:
    return tensor.producer if tensor.producer and tensor.producer.op == op else None


def _is_zero(tensor: Tensor) -> bool:
    stored = tensor.stored
    if stored is None or stored.data_type != TensorProto.INT64 or list(stored.dims) != [1]:
        return False
    return not numpy_helper.to_array(stored).any()
