"""Which caches have one length.

Each has its own, unless the model declares two alike, or the graph computes with both at once. In the second case the
analysis needs them equal and the interface does not say so, which `Signature.assumed_equal` tells a pass that relies
on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.input_sizes import Group
from gqa_fuser.analysis.roles import FoundRoles
from gqa_fuser.analysis.signature import APPENDED, COUNTING, State, StateKind, lengths_in
from gqa_fuser.analysis.size import Expr
from gqa_fuser.analysis.states import is_sliced
from gqa_fuser.analysis.tensor_info import TensorInfo
from gqa_fuser.graph.index import Node, Tensor


def group_caches(found: FoundRoles, meetings: Iterable[Sequence[Tensor]] = ()) -> list[Group]:
    """Group the caches that must be equally long, with the mask's group first.

    Each of `meetings` is a further set of cache inputs to join.
    """
    caches = [state for state in found.states if state.kind in APPENDED]
    masked_layers = {site.node for site in found.masked}
    masked = [state.input for state in caches if _is_growing(state) and masked_layers.intersection(state.readers)]
    groups = {state.input: [state] for state in caches}
    for inputs in (*_declared_alike(caches), *_read_together(caches), masked, *meetings):
        _join(groups, inputs)
    distinct = list({id(group): group for group in groups.values()}.values())

    def rank(group: Group) -> tuple[bool, bool, bool]:
        has_mask = any(state.input in masked for state in group)
        return not has_mask, not _is_growing(group[0]), isinstance(group[0].declared_length, int)

    return sorted(distinct, key=rank)


def _is_growing(state: State) -> bool:
    return state.kind in COUNTING


def _declared_alike(caches: Sequence[State]) -> Iterable[list[Tensor]]:
    alike: dict[object, list[Tensor]] = {}
    for state in caches:
        if state.declared_length is not None:
            alike.setdefault(state.declared_length, []).append(state.input)
    return alike.values()


def _read_together(caches: Sequence[State]) -> Iterable[list[Tensor]]:
    together: dict[Node, list[Tensor]] = {}
    for state in caches:
        for reader in state.readers:
            together.setdefault(reader, []).append(state.input)
    return together.values()


def _join(groups: dict[Tensor, list[State]], inputs: Sequence[Tensor]) -> None:
    """Merge the groups of these inputs.

    Only caches of one kind can share a length, and a fixed length is shared only with itself.
    """
    firsts: dict[object, list[State]] = {}
    for tensor in inputs:
        own = groups[tensor]
        fixed = own[0].declared_length if isinstance(own[0].declared_length, int) else None
        first = firsts.setdefault((_is_growing(own[0]), fixed), own)
        if first is not own:
            first += own
            groups |= {state.input: first for state in own}


def with_trimming(found: FoundRoles, facts: Facts) -> FoundRoles:
    """Mark as TRIMMED each growing cache whose output is not its input followed by the new tokens."""
    states = []
    for state in found.states:
        is_trimmed = state.kind is StateKind.GROWING and _drops_tokens(facts, facts.signature.caches[state.input])
        states.append(replace(state, kind=StateKind.TRIMMED) if is_trimmed else state)
    return replace(found, states=states)


def _drops_tokens(facts: Facts, state: State) -> bool:
    if state.output is None or state.time_axis is None or state.length is None:
        return False
    if not is_sliced(state.output):
        return False
    shape = facts[state.output].shape or ()
    return shape[state.time_axis : state.time_axis + 1] != (state.length + facts.signature.new,)


def meetings(facts: Facts) -> Iterator[list[Tensor]]:
    """The sets of caches whose lengths meet at some node."""
    named: dict[str, Tensor] = {}
    for state in filter(_is_growing, facts.signature.caches.values()):
        named |= dict.fromkeys(lengths_in(state.length or 0), state.input)
    if len(named) < 2:
        return
    for lengths in _lengths_by_node(facts):
        met = sorted(lengths & named.keys())
        if len(met) > 1:
            yield [named[name] for name in met]


def _lengths_by_node(facts: Facts) -> Iterator[set[str]]:
    carried: dict[Tensor, set[str]] = {}  # the lengths that have gone into the values of a mask or of positions
    for node in facts.index.nodes():
        if node.bodies:
            continue
        met: set[str] = set()
        for tensor in node.reads:
            met |= _mentions(facts[tensor])
        for tensor in node.value_reads:
            met |= carried.get(tensor, set())
        for output in filter(None, node.outputs):
            if not facts.is_data(output) and not facts[output].is_known:
                carried[output] = met
        yield met


def _mentions(info: TensorInfo) -> set[str]:
    sizes = [size for size in (*(info.shape or ()), *(info.values or ())) if isinstance(size, Expr)]
    return set().union(*map(lengths_in, sizes))
