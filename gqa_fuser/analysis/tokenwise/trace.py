"""Apply the taint rules: over a whole graph to find where padding leaks, or to one node to follow its tokens."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.node_inference import CANNOT_TELL
from gqa_fuser.analysis.signature import NEW, State
from gqa_fuser.analysis.size import quotient, symbols
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import elementwise  # noqa: F401 (importing it registers its rules)
from gqa_fuser.analysis.tokenwise.marks import Mark, Marks, Place, Span, unsafe
from gqa_fuser.analysis.tokenwise.moe import COUNTED, Part, after_count, meaning_of, require_no_place_in_list
from gqa_fuser.analysis.tokenwise.moves import PICKED, after_pick
from gqa_fuser.analysis.tokenwise.products import gqa_rule
from gqa_fuser.analysis.tokenwise.rules import TOKENWISE, Affected, Masking, Rule, Visit
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import GQA, MS, ROTARY, SCATTERS
from gqa_fuser.graph.refusal import Refuse

_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}


Leak = str  # a clause: which node or output may get the values, and why

# These operators keep tokens apart, but their result may depend on a token's position.
_BY_PLACE = {"Trilu", MS + "Trilu", "Dropout", "Pad", "GatherElements", "GatherND", *ROTARY, *SCATTERS}
_BY_AXIS = {"Concat", "Slice"}  # their rules let them add or drop tokens


def find_leaks(
    facts: Facts, masking: Masking, sources: Mapping[Tensor, Mark], used: Container[Tensor]
) -> dict[Tensor, Leak]:
    """The sources and caches whose padded tokens may reach other tokens, in this step or a later one, and how."""
    trace = _Trace(facts, masking, sources, used)
    trace.follow(facts.index.main)
    trace.check_outputs()
    trace.pass_through_caches()
    return trace.leaks


class _Trace:
    def __init__(self, facts: Facts, masking: Masking, sources: Mapping[Tensor, Mark], used: Container[Tensor]) -> None:
        self._facts = facts
        self._masking = masking
        self._sources = sources
        self._used = used
        self._bits = {tensor: 1 << position for position, tensor in enumerate([*sources, *facts.signature.caches])}
        self._affected: dict[Tensor, Affected] = {}
        self.leaks: dict[Tensor, Leak] = {}
        for past, state in facts.signature.caches.items():
            self._affected[past] = Affected(frozenset([_of_cache(facts, state)]), sources=self._bits[past])

    def follow(self, scope: Scope) -> None:
        for node in scope.leaves():
            if node.op == "If":
                self._follow_branches(node)
            elif not self._affected.keys().isdisjoint(node.reads):
                self._follow_node(node)
            for tensor in node.outputs:
                if tensor in self._sources and tensor:
                    self._add(tensor, Affected(frozenset([self._sources[tensor]]), sources=self._bits[tensor]))

    def check_outputs(self) -> None:
        signature = self._facts.signature
        states = {state.output: state for state in signature.states}
        for tensor in self._facts.index.main.outputs:
            affected = self._affected.get(tensor)
            if affected is None:
                continue
            if tensor in states and not _is_kept_by_slot(affected.marks, signature.caches.get(states[tensor].input)):
                self._leak(affected.sources, f"padded tokens reach the state '{tensor.name}'")
            elif tensor not in states and not _is_by_token(affected.marks):
                self._leak(affected.sources, f"the output '{tensor.name}' does not keep padded tokens apart")

    def pass_through_caches(self) -> None:
        """What is written to a cache leaks wherever the next step's reading of that cache does."""
        pending = {
            past: present for past, present in self._facts.signature.presents.items() if present in self._affected
        }
        while leaking := [past for past in pending if past in self.leaks]:
            for past in leaking:
                self._leak(self._affected[pending.pop(past)].sources, self.leaks[past])

    def _follow_branches(self, node: Node) -> None:
        condition = self._affected.get(node.required(0))
        if condition:
            self._leak(condition.sources, f"the later node '{node.label}' chooses a branch by padded tokens too")
        for body in node.bodies.values():
            self.follow(body)
            for inner, outer in zip(body.outputs, node.outputs, strict=False):
                if outer and inner in self._affected:
                    self._add(outer, replace(self._affected[inner], meaning=None, dims=None))

    def _follow_node(self, node: Node) -> None:
        if node.op in ("Shape", "Size"):
            self._measure(node)
            return
        affected = {tensor: self._affected[tensor] for tensor in node.value_reads if self._matters(node, tensor)}
        if not affected:
            return
        sources = 0
        for each in affected.values():
            sources |= each.sources
        try:
            results = apply_rule(Visit(node, self._facts, self._masking, affected))
        except Refuse as refuse:
            if any(tensor in self._used for tensor in node.outputs):
                self._leak(sources, f"the later node '{node.label}' may read padded tokens: it {refuse.found}")
            return
        for tensor, result in results.items():
            marks = self._masking.after_hiding(tensor, result.marks)
            if marks and not self._facts[tensor].is_known:
                self._affected[tensor] = Affected(marks, result.dims, result.meaning, sources)

    def _matters(self, node: Node, tensor: Tensor) -> bool:
        """True if the tensor is tainted for this node. The length of a token list is harmless as a shape."""
        if tensor not in self._affected:
            return False
        is_shape = node.op in _SHAPE_INPUT and tensor is node.input(_SHAPE_INPUT[node.op])
        return not is_shape or self._affected[tensor].marks != {COUNTED}

    def _measure(self, node: Node) -> None:
        measured = self._affected[node.required(0)]
        is_list = any(mark.span in (Span.LISTED, Span.COUNTED) for mark in measured.marks)
        if is_list and not self._facts[node.output].is_known:
            self._affected[node.output] = Affected(frozenset([COUNTED]), sources=measured.sources)

    def _add(self, tensor: Tensor, affected: Affected) -> None:
        before = self._affected.get(tensor)
        if before:
            affected = Affected(before.marks | affected.marks, sources=before.sources | affected.sources)
        self._affected[tensor] = affected

    def _leak(self, sources: int, found: str) -> None:
        for tensor, bit in self._bits.items():
            if sources & bit:
                self.leaks.setdefault(tensor, found)


def apply_rule(visit: Visit) -> dict[Tensor, Affected]:
    """The taint of the node's outputs. Refuses unless no token's result depends on another, padded token."""
    outputs = visit.node.outputs
    try:
        found = _rule_for(visit)(visit)
        require_no_place_in_list(visit)
        results = [found] * len(outputs) if isinstance(found, Affected) else found
        return {
            tensor: _completed(visit, tensor, result, position)
            for position, (tensor, result) in enumerate(zip(outputs, results, strict=False))
            if tensor
        }
    except CANNOT_TELL as error:
        raise unsafe("has axes or parameters that cannot be derived") from error


def _rule_for(visit: Visit) -> Rule:
    node = visit.node
    if node.op == GQA:
        return gqa_rule
    if node.op not in TOKENWISE and node.op != "Range":
        raise unsafe("is not known to treat each token alone")
    inputs = visit.affected.values()
    if any(PICKED in each.marks for each in inputs):
        return after_pick
    takes_a_run = node.op == "Gather" and isinstance(visit.at(1).meaning, Part)
    if any(COUNTED in each.marks for each in inputs) and not takes_a_run:
        return after_count
    return TOKENWISE[node.op]


def _completed(visit: Visit, tensor: Tensor, result: Affected, position: int) -> Affected:
    """The result, with the lengths of token lists in its shape and with the meaning of its integers."""
    if not any(mark.span is Span.LISTED for mark in result.marks) and not any(
        each.dims for each in visit.affected.values()
    ):
        keeps_dims = result.dims is None or None in (visit.facts[tensor].shape or ())
        return result if keeps_dims else replace(result, dims=None)
    dims = _with_lengths(result.dims or visit.facts[tensor].dims, result.marks)
    return Affected(result.marks, dims, result.meaning or meaning_of(visit, result, position))


def _with_lengths(dims: Shape, marks: Marks) -> Shape:
    lengths = {mark.token.axis: mark.token.size for mark in marks if mark.token and mark.token_list}
    return tuple(lengths.get(axis) if dim is None else dim for axis, dim in enumerate(dims))


def _of_cache(facts: Facts, state: State) -> Mark:
    """The mark of a cache input. Its rows are assumed outermost on their axis, until appended tokens show the place."""
    batch = facts.signature.batch
    dims = facts[state.input].dims
    time = facts.signature.time_axis(state.input)
    strides = {axis: quotient(dim, batch) for axis, dim in enumerate(dims) if dim and axis != time and batch != 1}
    rows = next((Place(axis, stride, batch) for axis, stride in strides.items() if stride), None)
    return Mark(Span.PAST, rows, Place(time, 1, dims[time]))


def _is_kept_by_slot(marks: Marks, cache: State | None) -> bool:
    """True if the state is a cache with its padding by slot, so that the next step's mask can still hide it."""
    if cache is None:
        return False
    return all(mark.span is Span.LATEST and (not mark.token or mark.token.axis == cache.time_axis) for mark in marks)


def _is_by_token(marks: Marks) -> bool:
    """True if all the marks agree on the axes of rows and tokens. Branches may differ in the number of tokens."""
    if any(mark.span in (Span.LISTED, Span.COUNTED) for mark in marks):
        return False
    return len({(mark.batch, mark.token and (mark.token.axis, mark.token.stride)) for mark in marks}) == 1


def varies_by_token(facts: Facts, tensor: Tensor) -> bool:
    """True if the tensor may have an entry for each new token. Any other is the same for all tokens of a row."""
    shape = facts[tensor].shape
    return shape is None or any(dim is None or NEW in symbols(dim) for dim in shape)


def follow_tokens(facts: Facts, node: Node, marks: Mapping[Tensor, Mark]) -> dict[Tensor, Mark]:
    """Where the tokens are in each output, given where they are in each input that varies by token.

    Raises Refuse unless reordering the tokens of those inputs just reorders the outputs.
    """
    if node.op in _BY_PLACE or node.bodies or node.decomposition is not None:
        raise unsafe("may depend on the order of the tokens")
    if node.op in _BY_AXIS and not _axes_of(facts, node).isdisjoint(_axes_in(marks)):
        raise unsafe("works along the tokens or the batch")
    affected = {tensor: Affected(frozenset([mark])) for tensor, mark in marks.items()}
    results = apply_rule(Visit(node, facts, _NothingCleared(), affected))
    found = {}
    for tensor in filter(None, node.outputs):
        own = results[tensor].marks if tensor in results else frozenset()
        if len(own) != 1 or not _holds_the_new_tokens(facts, tensor, *own):
            raise unsafe("does not give one result for each token")
        (found[tensor],) = own
    return found


def _axes_of(facts: Facts, node: Node) -> set[int]:
    rank = len(facts[node.output].shape or ())
    axes = [node.get("axis")] if node.op == "Concat" else [axis for axis, *_ in facts.slices(node)]
    return {axis % rank for axis in axes} if axes and rank else set(range(rank))


def _axes_in(marks: Mapping[Tensor, Mark]) -> set[int]:
    return {axis for mark in marks.values() for axis in mark.axes}


def _holds_the_new_tokens(facts: Facts, tensor: Tensor, mark: Mark) -> bool:
    """True if the new tokens lie on one axis, and no other axis depends on their number."""
    if mark.span is not Span.LATEST or mark.token is None or mark.token.size != facts.signature.new:
        return False
    dims = facts[tensor].shape
    others = [dim for axis, dim in enumerate(dims or ()) if axis != mark.token.axis]
    return dims is not None and not any(dim is None or NEW in symbols(dim) for dim in others)


class _NothingCleared:
    """A `Masking` that proves nothing, so that no rule relies on a mask."""

    def is_at_padding(self, node: Node, tensor: Tensor, truth: bool, mark: Mark, dims: Shape) -> bool:
        return False

    def after_hiding(self, tensor: Tensor, marks: Marks) -> Marks:
        return marks

    def hides_keys(self, layer: Node) -> bool:
        return False

    def weighs_no_padding(self, tensor: Tensor) -> bool:
        return False
