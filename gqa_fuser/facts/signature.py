"""What each input of a decoder is for, from where its values go.

Names only break ties and label inputs that nothing reads. A wrong role cannot give a wrong fusion: it makes the
layers fail their probes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
from onnx import TensorProto

from gqa_fuser.facts.size import Size, symbol
from gqa_fuser.facts.tensor_info import FLOATS, Shape, TensorInfo
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import ATTENTION, LOOKUPS, MOVES, MS, ROTARY
from gqa_fuser.ort.marks import guard_code

BATCH, NEW, PAST = "batch_size", "sequence_length", "past_sequence_length"

Declared = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Signature:
    tokens: Tensor | None  # ids or embeddings, [batch, new, ...]
    mask: Tensor | None  # [batch, past + new]
    positions: Tensor | None  # [batch, new], or several such planes
    branch: Tensor | None  # the flag of a merged decoder
    pasts: dict[Tensor, int]  # each with its time axis
    batch: Size
    new: Size
    past: Size
    facts: dict[Tensor, TensorInfo] = field(repr=False)  # of every input

    @property
    def total(self) -> Size:
        return self.past + self.new


def declared_shape(value: onnx.ValueInfoProto) -> Declared | None:
    """Integers, names, and None for dimensions that are left open."""
    if not value.type.tensor_type.HasField("shape"):
        return None

    def read(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        text = dim.dim_param if isinstance(dim.dim_param, str) else repr(dim.dim_param)
        return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else text or None

    return tuple(map(read, value.type.tensor_type.shape.dim))


def find_roles(index: Index) -> Signature:
    values = {value.name: value for value in index.main.proto.input}
    types = {t: values[t.name].type.tensor_type.elem_type for t in index.main.inputs}
    shapes = {t: shape for t in types if (shape := declared_shape(values[t.name])) is not None}
    flow = _Flow(index)

    pasts = {t: axis for t, shape in shapes.items() if len(shape) >= 3 and (axis := _time_axis(t, shape)) is not None}
    pasts = {t: axis for t, axis in pasts.items() if types[t] in FLOATS}
    free = [t for t in shapes if t not in pasts]
    embeddings = [t for t in free if len(shapes[t]) == 3 and types[t] in FLOATS]
    planes = [t for t in free if len(shapes[t]) == 2 and t not in flow.ignored]
    ids = [t for t in planes if types[t] not in FLOATS and t in flow.embedded]
    ids.sort(key=lambda t: (t in flow.masking, t in flow.rotating, "pos" in t.name or "type" in t.name))
    doubtful = bool(ids) and (ids[0] in flow.masking | flow.rotating or "pos" in ids[0].name)
    tokens = next(iter(embeddings if embeddings and (doubtful or not ids) else ids), None)

    foreign = {shapes[t][1] for t in embeddings if t is not tokens} - set(shapes[tokens] if tokens else ()) - {None}
    masks = [t for t in planes if t is not tokens and t in flow.masking and shapes[t][1] not in foreign]
    masks = [t for t in masks if "mask" in t.name or "pos" not in t.name]
    mask = min(masks, key=lambda t: ("mask" not in t.name, t in flow.rotating | flow.embedded), default=None)
    mask = mask or next((t for t in free if t in flow.ignored and len(shapes[t]) == 2 and "mask" in t.name), None)

    rest = [t for t in free if t not in (tokens, mask) and types[t] not in FLOATS and len(shapes[t]) in (2, 3)]
    counting = [t for t in rest if t in flow.rotating] or [t for t in rest if "pos" in t.name]
    counting = counting or [t for t in rest if t in flow.embedded and "type" not in t.name]
    flags = [t for t in free if types[t] == TensorProto.BOOL and any(n.op == "If" for n in t.consumers)]
    return _with_sizes(tokens, mask, next(iter(counting), None), next(iter(flags), None), pasts, shapes, types)


def _with_sizes(
    tokens: Tensor | None,
    mask: Tensor | None,
    positions: Tensor | None,
    branch: Tensor | None,
    pasts: dict[Tensor, int],
    shapes: dict[Tensor, Declared],
    types: dict[Tensor, int],
) -> Signature:
    first = shapes[tokens] if tokens else (None, None)
    batch: Size = first[0] if isinstance(first[0], int) else symbol(BATCH)
    new: Size = first[1] if isinstance(first[1], int) else symbol(NEW)
    lengths = [shapes[t][axis] for t, axis in pasts.items()]
    fixed = [length for length in lengths if isinstance(length, int)]
    past: Size = symbol(PAST, 0) if len(fixed) < len(lengths) else max(fixed, default=0)

    known: dict[Tensor, dict[int, Size]] = {}
    if tokens:
        known[tokens] = {0: batch, 1: new}
    for tensor, axis in pasts.items():
        known[tensor] = {1 if shapes[tensor][0] == 2 and axis == 3 else 0: batch}
        known[tensor] |= {} if isinstance(shapes[tensor][axis], int) else {axis: past}
    if mask:
        known[mask] = {0: batch, 1: past + new}
    if positions:
        rank = len(shapes[positions])
        known[positions] = {rank - 1: new} | ({} if shapes[positions][-2] == 1 else {rank - 2: batch})
    named: dict[int | str | None, Size] = {}
    for tensor, axes in known.items():
        for axis, size in axes.items():
            named.setdefault(shapes[tensor][axis], size)

    def sizes(tensor: Tensor) -> Iterator[Size]:
        for axis, dim in enumerate(shapes[tensor]):
            if axis in known.get(tensor, ()):
                yield known[tensor][axis]
            elif isinstance(dim, int):
                yield dim
            else:
                yield named[dim] if dim and dim in named else symbol(dim or f"{tensor.name}_dim_{axis}")

    actual: dict[Tensor, Shape] = {tensor: tuple(sizes(tensor)) for tensor in shapes}
    facts = {tensor: TensorInfo(dtype, actual.get(tensor)) for tensor, dtype in types.items()}
    return Signature(tokens, mask, positions, branch, pasts, batch, new, past, facts)


def _time_axis(tensor: Tensor, shape: Declared) -> int | None:
    """The axis along which new tokens are appended to this input, if any are."""
    pending, seen = [tensor], {tensor}
    while pending:
        current = pending.pop(0)
        for node in current.consumers:
            slots, axis = ATTENTION.get(node.op, ((), 0))
            appended = node.op == "Concat" and node.inputs[0] is current and len(set(node.inputs)) > 1
            if appended or any(node.input(slot) is current for slot in slots):
                axis = node.get("axis", 0) if appended else axis
                return _own_axis(shape, axis if current is tensor and isinstance(axis, int) else None)
            if node.op in MOVES and node.inputs[0] is current:
                fresh = [output for output in node.outputs if output and output not in seen]
                seen.update(fresh)
                pending += fresh
    return None


def _own_axis(shape: Declared, axis: int | None) -> int | None:
    if axis is None:  # the input is rearranged first, so take its open axis
        axis = next((a for a in (-2, -3, -1) if not isinstance(shape[a], int) and a % len(shape)), -2)
    axis %= len(shape)
    return axis if axis > 0 and (len(shape) > 3 or axis == 1) else None


class _Flow:
    """Which inputs reach what, before any attention has mixed the tokens."""

    def __init__(self, index: Index) -> None:
        inputs = index.main.inputs
        self.ignored = {tensor for tensor in inputs if not tensor.consumers}
        self.masking: set[Tensor] = set()  # reach attention as they are
        self.rotating: set[Tensor] = set()  # become angles
        self.embedded: set[Tensor] = set()  # select rows that reach an output without passing attention
        empty: frozenset[Tensor] = frozenset()
        raw = {tensor: frozenset([tensor]) for tensor in inputs if tensor not in self.ignored}
        looked_up: dict[Tensor, frozenset[Tensor]] = {}
        looked_at: set[Tensor] = set()
        for node in index.nodes():
            reads = [] if node.bodies else node.reads[:1] if node.op == "Guard" else node.value_reads
            if guard_code(node) == "positions":  # with do_rotary, only the guard still reads them
                self.rotating.update(raw.get(node.required(1), ()))
            direct = empty.union(*(raw[t] for t in reads if t in raw))
            rows = empty.union(*(looked_up[t] for t in reads if t in looked_up))
            if node.op == "Softmax" or node.op in ATTENTION:
                self.masking |= direct
                continue
            if node.op in ("Cos", "Sin") or node.op in ROTARY:
                self.rotating |= direct
                direct = empty
            elif _is_lookup(node, raw):
                looked_at |= direct
                direct, rows = empty, rows | direct
            for tensor in filter(None, node.outputs):
                if direct:
                    raw[tensor] = direct
                if rows:
                    looked_up[tensor] = rows
        self.embedded = {tensor for tensor in looked_at if _reaches_values(tensor, index, looked_up)}
        self.rotating |= looked_at - self.embedded


def _is_lookup(node: Node, raw: dict[Tensor, frozenset[Tensor]]) -> bool:
    return node.op == MS + "EmbedLayerNormalization" or (node.op in LOOKUPS and node.input(0) not in raw)


def _reaches_values(tensor: Tensor, index: Index, looked_up: dict[Tensor, frozenset[Tensor]]) -> bool:
    """Whether rows that `tensor` selects reach a first output. Rotary tables reach only the cache."""
    firsts = [scope.outputs[0] for scope in index.main.walk() if scope.outputs]
    reached = [looked_up[output] for output in firsts if output in looked_up]
    return not reached or any(tensor in each for each in reached)
