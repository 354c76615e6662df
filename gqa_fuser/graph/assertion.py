"""Nodes that pass an integer tensor through, or raise. ONNX has no operator for that.

An assertion is given a count of faults, and adds to its tensor a zero that can only be computed if there are none. So
it is part of the computation, and an optimizer cannot prove it dead. onnxruntime's error quotes the name of the node
that failed, which is the message.

It fails twice over. A Reshape to a size that is too large fails on every provider, because shapes are checked on the
host. But it fails by a C++ exception, after which onnxruntime-web has lost the name and hangs on the session's next
run. So a Gather past the end of a table comes first: it fails cleanly on the CPU, where the browser runs it, and GPUs
let it through. The Reshape has two open dimensions, because optimizers replace a single one by -1.
"""

from __future__ import annotations

from onnx import TensorProto, helper, numpy_helper

from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.traversal import reachable


def guard_name(code: str, message: str) -> str:
    return f"gqa-fuser guard [{code}]: {message}"


class Assertions:
    """Builds the assertions of one fragment."""

    def __init__(self, builder: Builder) -> None:
        self._b = builder
        self._on_host: dict[str, str] = {}
        self._checked: dict[tuple[str, str], str] = {}
        self._zeros: dict[str, str] = {}  # by a checked tensor, the zero that was added to it

    def on_host(self, faults: str) -> str:
        """The name of a count of faults after it is copied from the device to the host. `finish` has to follow."""
        if faults not in self._on_host:
            self._on_host[faults] = self._b.name("faults")
        return self._on_host[faults]

    def finish(self) -> None:
        """Write the copies that `on_host` has promised.

        The counts become the sizes of one empty tensor, so they reach the host together, and stay there.
        """
        if not self._on_host:
            return
        b = self._b
        sizes = b.op("Concat", [0], *(b.op("Reshape", faults, [1]) for faults in self._on_host), axis=0)
        counts = b.op("Shape", b.op("ConstantOfShape", sizes))
        for axis, name in enumerate(self._on_host.values(), start=1):
            b.node("Gather", [counts, axis], [name])

    def check(self, tensor: str, faults: str, message: str) -> str:
        """A copy of an int64 tensor that raises with `message` if the one element of `faults` is positive."""
        if (tensor, faults) not in self._checked:
            self._checked[tensor, faults] = self._build(tensor, faults, message)
        return self._checked[tensor, faults]

    def _build(self, tensor: str, faults: str, message: str) -> str:
        b = self._b
        if tensor in self._zeros:  # waiting for the assertion before makes the first fault the one that is reported
            faults = b.op("Add", faults, self._zeros[tensor])
        looked_up = b.name("no_faults")
        b.node("Gather", [[0], faults], [looked_up], name=f"{message}.")
        square = b.name("no_faults")
        sides = b.op("Add", b.op("Add", faults, looked_up), [1, 1])
        b.node("Reshape", [[0], sides], [square], name=message)
        zero = b.op("ReduceSum", square, keepdims=0)
        checked = b.op("Add", tensor, zero)
        self._zeros[checked] = zero
        return checked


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
    """The opened assertions that the tensor has just passed, first to last."""
    found: list[Node] = []
    while tensor.producer and tensor.producer.op in ("Identity", "Cast"):
        origin = tensor.producer.origin
        if origin and passed_through(origin):
            found.insert(0, origin)
        tensor = tensor.producer.required(0)
    return found


def passed_through(node: Node) -> Tensor | None:
    """If the node ends an assertion, the tensor that it checks."""
    if node.op not in ("Add", "Reshape") or len(node.reads) != 2:
        return None
    first, second = node.reads
    if node.op == "Reshape":
        return first if _is_own_shape_plus_faults(second, first) else None
    if _is_sum_of_zero(second):
        return first
    return second if _is_sum_of_zero(first) else None


def is_check(node: Node | None) -> bool:
    """True for the Reshape of a check. Its data has no elements, so it gives the shape [0, 0] or raises."""
    stored = node.required(0).stored if node and node.op == "Reshape" else None
    return stored is not None and list(stored.dims) == [0, 0] and node is not None and _pair_of(node) is not None


def _pair_of(reshape: Node) -> Tensor | None:
    """x, if the node's shape is x + Gather([0], x), and x is made from a count as a check does it."""
    sides = _made_by(reshape.required(1), "Add") if len(reshape.reads) == 2 else None
    for pair, looked_up in (sides.reads, sides.reads[::-1]) if sides else ():
        lookup = _made_by(looked_up, "Gather")
        if lookup and _is_zero(lookup.required(0)) and (_made_by(pair, "Add") or _made_by(pair, "Expand")):
            return pair
    return None


def _is_sum_of_zero(tensor: Tensor) -> bool:
    total = _made_by(tensor, "ReduceSum")
    if total is None or len(total.reads) != 1 or total.get("keepdims", 1) or total.get("axes"):
        return False
    if total.get("noop_with_empty_axes"):
        return False
    square = _made_by(total.required(0), "Reshape")
    return square is not None and _is_zero(square.required(0))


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
