"""Dataflow analysis: where the values of each input go. It needs no shapes, so it comes before everything else.

One pass carries, for every tensor, the inputs that it is made of in each of a few ways. A set of inputs is a bit mask.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from onnx import TensorProto

from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import (
    COMPARISONS,
    CONVOLUTIONS,
    LOOKUPS,
    MATRIX_PRODUCTS,
    MOVES,
    MS,
    ROTARY,
    SCATTERS,
    scatter_indices,
)
from gqa_fuser.runtime.attention_ops import ATTENTION, is_attention_op

InputSet = int

_SUMS = ("CumSum", "ReduceSum")
_NORMALISERS = ("Softmax", "LogSoftmax", "Exp", MS + "BiasSoftmax")
# From the slot of the ids, segments and positions to that of their table.
_EMBED_NORMS = {MS + "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}, MS + "QEmbedLayerNormalization": {0: 2, 1: 4}}


class Origins(NamedTuple):
    """The inputs of which a tensor is made."""

    depends: InputSet = 0  # in any way
    direct: InputSet = 0  # without passing a table, a rotation, a convolution or attention
    plain: InputSet = 0  # and as numbers still: not compared, tested or summed
    copies: InputSet = 0  # by moves and casts alone
    rows: InputSet = 0  # as the rows of a table that they select, before any attention
    stored: InputSet = 0  # without passing weights or attention, as a cache reaches its layer
    product: Node | None = None  # the product of two activations that it comes from, if no weights came since

    @property
    def unmixed(self) -> InputSet:
        return self.direct | self.rows


_NOTHING = Origins()


@dataclass(frozen=True)
class Site:
    """Somewhere that looks like attention: a fused operator, or a Softmax over a product of two activations."""

    node: Node
    operands: tuple[Origins, Origins]  # queries and keys, in either order
    cached: InputSet  # reach the keys or values without a projection
    scored: InputSet  # reach the scores directly


class Flow:
    def __init__(self, index: Index) -> None:
        self._bits = {tensor: 1 << position for position, tensor in enumerate(index.main.inputs)}
        self._origins = {tensor: Origins(bit, bit, bit, bit, 0, bit) for tensor, bit in self._bits.items()}
        self._values: dict[Node, InputSet] = {}  # by a site, what reaches the values that it weighs
        self.sites: list[Site] = []
        self._weights: dict[Tensor, Node] = {}  # attention weights, with their site
        self.tables: dict[Tensor, list[Tensor]] = {}  # by an input, those whose rows it selects
        self.angles: InputSet = 0  # become the angles of a rotation
        self.projected: InputSet = 0  # select rows that weights are then applied to
        self.counted: InputSet = 0  # are summed as they are
        self.tested: InputSet = 0  # are tested for being 0
        self.self_compared: InputSet = 0
        self.paired: InputSet = 0  # go into both sides of a comparison
        self.placing: InputSet = 0  # say where something is written into a copy of an input
        self.filling: InputSet = 0  # tell an attention operator how many keys are in use
        self.measured: InputSet = 0  # have their shape read
        self.conditions: InputSet = 0  # of an If
        self._visit_all(index.main.leaves())
        self._read_by_site = [(site.node, site.cached | self._values.get(site.node, 0)) for site in self.sites]

    def __getitem__(self, tensor: Tensor | None) -> Origins:
        return self._origins.get(tensor, _NOTHING) if tensor else _NOTHING

    def bit(self, tensor: Tensor) -> InputSet:
        return self._bits[tensor]

    def has(self, inputs: InputSet, tensor: Tensor) -> bool:
        return bool(inputs & self._bits[tensor])

    def readers(self, tensor: Tensor) -> tuple[Node, ...]:
        """The sites that have the input itself among their keys or values."""
        bit = self._bits[tensor]
        return tuple([node for node, read in self._read_by_site if read & bit])

    def _visit_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.bodies:
                self._visit_bodies(node)
            elif node.op in ("Shape", "Size"):
                self.measured |= self[node.input(0)].copies
            elif node.reads:
                self._visit(node)

    def _visit_bodies(self, node: Node) -> None:
        given = self._joined(filter(None, node.inputs))
        if node.op == "If":
            self.conditions |= given.copies
        for body in node.bodies.values():
            self._origins |= dict.fromkeys(body.inputs, Origins(given.depends))
            self._visit_all(body.leaves())
        for position, output in enumerate(node.outputs):
            if output and node.op == "If":
                branches = [tensor for body in node.bodies.values() for tensor in body.outputs[position : position + 1]]
                self._origins[output] = self._joined(branches)
            elif output:
                self._origins[output] = Origins(self._joined(node.reads).depends)

    def _visit(self, node: Node) -> None:
        reads = [tensor for tensor in node.value_reads if tensor in self._origins]
        if not reads:
            return
        result = self._result(node, reads, self._joined(reads))
        self._origins |= dict.fromkeys(filter(None, node.outputs), result)
        if node.op == "DynamicQuantizeLinear":  # its scale and its zero point hold nothing of any one token
            self._origins |= dict.fromkeys(filter(None, node.outputs[1:]), Origins(result.depends))

    def _joined(self, tensors: Iterable[Tensor]) -> Origins:
        joined = _NOTHING
        for tensor in tensors:
            each = self[tensor]
            if joined is _NOTHING:
                joined = each
            else:
                sets = [a | b for a, b in zip(joined[:-1], each[:-1], strict=True)]
                joined = Origins._make([*sets, joined.product or each.product])
        return joined

    def _result(self, node: Node, reads: list[Tensor], joined: Origins) -> Origins:
        if is_attention_op(node):
            return self._fused_attention(node, joined)
        if node.op in _NORMALISERS and joined.product:
            return self._softmax(node, joined.product, joined)
        if node.op in CONVOLUTIONS:
            self.projected |= joined.rows
            return Origins(joined.depends, rows=joined.rows)
        if node.op in MATRIX_PRODUCTS:
            return self._product(node, joined)
        if node.op in ("Cos", "Sin") or node.op in ROTARY:
            return self._rotation(node, joined)
        if node.op in _EMBED_NORMS or (node.op in LOOKUPS and not self[node.input(0)].direct):
            return self._lookup(node, joined)
        return self._other(node, reads, joined)

    def _fused_attention(self, node: Node, joined: Origins) -> Origins:
        query = self[node.input(0)]
        op = ATTENTION.get(node.op)
        keys = query
        cached = 0
        if op:
            given = [tensor for tensor in map(node.input, op.keys) if tensor]
            pasts = [tensor for tensor in map(node.input, op.pasts) if tensor]
            keys = self._joined(given) if given else query
            cached = self._joined([*given, *pasts]).stored
            if op.projects:
                self.projected |= query.rows
            if op.positions is not None:
                self.angles |= self[node.input(op.positions)].plain
            if op.filled is not None:
                self.filling |= self[node.input(op.filled)].plain
        self.sites.append(Site(node, (query, keys), cached, joined.direct))
        return Origins(joined.depends)

    def _softmax(self, node: Node, product: Node, joined: Origins) -> Origins:
        first = self[product.input(0)]
        second = self[product.input(1)]
        self.sites.append(Site(node, (first, second), first.stored | second.stored, joined.direct))
        self._weights[node.output] = node
        return Origins(joined.depends)

    def _product(self, node: Node, joined: Origins) -> Origins:
        operands = [node.input(0), node.input(1)]
        if not all(self[operand].depends for operand in operands):
            self.projected |= joined.rows
            return Origins(joined.depends, joined.direct, joined.plain, rows=joined.rows)
        for site in (self._weights[operand] for operand in operands if operand in self._weights):
            self._values[site] = self._values.get(site, 0) | joined.stored
            return Origins(joined.depends)
        return Origins(joined.depends, joined.direct, rows=joined.rows, product=node)

    def _rotation(self, node: Node, joined: Origins) -> Origins:
        turned = self[node.input(0)] if node.op in ROTARY else _NOTHING
        self.angles |= joined.plain & ~turned.plain
        return turned._replace(depends=joined.depends, copies=0)

    def _lookup(self, node: Node, joined: Origins) -> Origins:
        slots = _EMBED_NORMS.get(node.op, {1: 0})
        rows = joined.rows
        for indices, table in slots.items():
            selecting = self[node.input(indices)].plain
            rows |= selecting
            for tensor in self._bits:
                if self.has(selecting, tensor):
                    self.tables.setdefault(tensor, []).append(node.required(table))
        return Origins(joined.depends, rows=rows)

    def _other(self, node: Node, reads: list[Tensor], joined: Origins) -> Origins:
        site = next((self._weights[tensor] for tensor in reads if tensor in self._weights), None)
        if site:
            self._weights |= dict.fromkeys(filter(None, node.outputs), site)
        self._note_tests(node, joined)
        if node.op in COMPARISONS:
            self.paired |= self[node.input(0)].direct & self[node.input(1)].direct
        if node.op in SCATTERS and self[node.input(0)].copies:
            self.placing |= self[scatter_indices(node)].plain
        if node.op in MOVES:
            moved = joined if node.op == "Concat" else self[node.input(0)]
            is_test = node.op == "Cast" and node.get("to") == TensorProto.BOOL
            return joined._replace(plain=0 if is_test else moved.plain, copies=moved.copies)
        if node.op in COMPARISONS or node.op in _SUMS:
            return joined._replace(plain=0, copies=0)
        return joined._replace(copies=0)

    def _note_tests(self, node: Node, joined: Origins) -> None:
        if not joined.copies:
            return
        if node.op in _SUMS:
            self.counted |= joined.copies
        if node.op in COMPARISONS:
            self.self_compared |= self[node.input(0)].copies & self[node.input(1)].copies
        if self._tests_for_zero(node):
            self.tested |= joined.copies

    def _tests_for_zero(self, node: Node) -> bool:
        """True if the node tells 0 from other values, as bool(x), x == 0 and 1 - x do."""
        if node.op == "Cast":
            return bool(node.get("to") == TensorProto.BOOL)
        if node.op == "Sub":
            return not self[node.input(0)].depends
        if node.op in COMPARISONS:
            return any(_is_zero(tensor) for tensor in node.reads)
        return node.op in ("And", "Not", *_SUMS)


def _is_zero(tensor: Tensor) -> bool:
    stored = tensor.stored
    if stored is None or any(dim != 1 for dim in stored.dims):
        return False
    return not tensor.scope.index.model.weights.array(stored).any()
