"""From roles to a signature: a symbolic size for every axis of every input.

A role says what its axes are, whatever was declared. Any other axis is the size that its declared name has elsewhere.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gqa_fuser.analysis.declarations import Declaration, Dim
from gqa_fuser.analysis.roles import FoundRoles
from gqa_fuser.analysis.signature import (
    APPENDED,
    BATCH,
    COUNTING,
    NEW,
    PAST,
    MaskInput,
    MaskKind,
    Role,
    Signature,
    State,
    StateKind,
    length_symbol,
)
from gqa_fuser.analysis.size import Size, symbol
from gqa_fuser.analysis.states import convolved_length
from gqa_fuser.analysis.tensor_info import FLOATS, TensorInfo
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Tensor

Group = Sequence[State]  # caches of one length
Axes = dict[int, Size]


def with_sizes(found: FoundRoles, groups: Sequence[Group], stated: Mapping[Tensor, Role]) -> Signature:
    """Build the signature, with a size for each axis.

    `groups` hold every cache, and the mask belongs to the first group if that is a growing one.
    """
    leading = found.declared[found.tokens].dims if found.tokens else (None, None)
    batch = _fixed_or(leading[0], BATCH)
    tokens = _fixed_or(leading[1], NEW)
    new = tokens + found.front
    lengths = _lengths(found, groups)
    past = lengths[groups[0][0].input] if groups else 0

    known: dict[Tensor, Axes] = {}
    if found.tokens:
        known[found.tokens] = {0: batch, 1: tokens}
    for state in found.states:
        known[state.input] = _state_axes(state, found, batch, lengths) | _convolved_axes(state, found, new)
    known |= {tensor: {axis: tokens} for tensor, axis in found.per_token.items()}
    total = past + new if _counts_every_token(found, groups) else None
    keys = total if total is not None else _capacity(found)
    for tensor, role in found.roles.items():
        if role is Role.SCORE_MASK and tensor in found.scored:
            known[tensor] = _score_mask_axes(found.declared[tensor], batch, new, _common(keys, groups))
        if found.front and found.declared[tensor].dims[-1:] == leading[1:2]:  # the graph extends it itself
            known.setdefault(tensor, _role_axes(role, found.declared[tensor], batch, tokens, tokens))
        known.setdefault(tensor, _role_axes(role, found.declared[tensor], batch, new, keys))

    infos = _infos(found.declared, known)
    states = tuple(_with_length(state, infos[state.input]) for state in found.states)
    masks = tuple(_mask(tensor, role, infos[tensor]) for tensor, role in found.roles.items() if role in _MASKS)
    return Signature(
        roles=found.roles,
        infos=infos,
        stated=stated,
        likely=found.likely,
        states=states,
        masks=masks,
        scored=found.scored,
        tokens=found.tokens,
        logits=found.logits,
        batch=batch,
        new=new,
        past=past,
        front=found.front,
    )


_MASKS = (Role.MASK, Role.ENCODER_MASK, Role.SCORE_MASK)


def _fixed_or(dim: Dim, name: str) -> Size:
    return dim if isinstance(dim, int) else symbol(name)


def _lengths(found: FoundRoles, groups: Sequence[Group]) -> dict[Tensor, Size]:
    taken = {BATCH, NEW, PAST}
    lengths: dict[Tensor, Size] = {}
    for number, group in enumerate(groups):
        first = group[0]
        if isinstance(first.declared_length, int):
            length: Size = first.declared_length
        elif number == 0:
            length = length_symbol(PAST)
        else:
            declared = first.declared_length or ""
            length = length_symbol(unique(declared if declared.isidentifier() else PAST, taken))
        lengths |= {state.input: length for state in group}
    return lengths


def _counts_every_token(found: FoundRoles, groups: Sequence[Group]) -> bool:
    """True if the tokens so far are those in the first cache and the new ones.

    That is not so if every cache is trimmed or static.
    """
    if groups:
        return groups[0][0].kind in COUNTING
    return all(state.kind is StateKind.CROSS for state in found.states)


def _capacity(found: FoundRoles) -> Size | None:
    """The length that all static caches are declared with."""
    lengths = {state.declared_length for state in found.states if state.kind is StateKind.STATIC}
    length = lengths.pop() if len(lengths) == 1 else None
    return symbol(length) if isinstance(length, str) else length


def _common(keys: Size | None, groups: Sequence[Group]) -> Size | None:
    """The number of keys of every layer, or None if a trimmed cache gives some layers fewer."""
    return None if any(group[0].kind is StateKind.TRIMMED for group in groups) else keys


def _score_mask_axes(declared: Declaration, batch: Size, new: Size, keys: Size | None) -> Axes:
    """The sizes of a score mask's open axes.

    One that is declared as a number may be broadcast, and the first of three may hold the heads.
    """
    rank = len(declared.dims)
    axes: dict[int, Size | None] = {0: batch if rank == 4 else None, rank - 2: new, rank - 1: keys}
    return {axis: size for axis, size in axes.items() if size is not None and not isinstance(declared.dims[axis], int)}


def _state_axes(state: State, found: FoundRoles, batch: Size, lengths: Mapping[Tensor, Size]) -> Axes:
    if state.kind is StateKind.STATIC and not isinstance(found.declared[state.input].dims[0], int):
        return {0: batch}
    if state.kind not in APPENDED or state.time_axis is None:
        return {}
    dims = found.declared[state.input].dims
    others = [axis for axis in range(len(dims) - 1) if axis != state.time_axis]
    declared_batch = found.declared[found.tokens].dims[0] if found.tokens else None
    for axis in others:
        multiple = _multiple_of(dims[axis], declared_batch)
        if multiple:
            return {state.time_axis: lengths[state.input], axis: multiple * batch}
    # No axis is declared as the tokens' batch is, so it is the first open one. Inference corrects a multiple of it.
    axis = next((axis for axis in others if not isinstance(dims[axis], int)), others[0])
    return {state.time_axis: lengths[state.input], axis: batch}


def _convolved_axes(state: State, found: FoundRoles, new: Size) -> Axes:
    """The length of a convolution's state, which an exporter may leave open.

    With the new tokens, it has to fill the kernel.
    """
    dims = found.declared[state.input].dims
    if state.kind is not StateKind.RECURRENT or not isinstance(dims[-1], str) or not isinstance(new, int):
        return {}
    kernel = convolved_length(state.input)
    return {len(dims) - 1: symbol(dims[-1], kernel - new)} if kernel and kernel > new else {}


def _multiple_of(dim: Dim, batch: Dim) -> int | None:
    """The n of an axis that is declared as n times the batch, as in a cache that has its heads in the batch axis."""
    if batch is None:
        return None
    if dim == batch:
        return 1
    factor, _, name = str(dim).partition(" * ")
    return int(factor) if name == batch and factor.isdecimal() else None


def _role_axes(role: Role, declared: Declaration, batch: Size, new: Size, total: Size | None) -> Axes:
    rank = len(declared.dims)
    if role is Role.MASK:
        return {0: batch} if total is None else {0: batch, 1: total}
    if role is Role.POSITIONS and declared.dims[-2] == 1:
        return {rank - 1: new}
    if role is Role.POSITIONS:
        return {rank - 2: batch, rank - 1: new}
    if role is Role.SLOTS:
        return {0: new}
    if role in (Role.OFFSET, Role.FILLED) and rank and not isinstance(declared.dims[0], int):
        return {0: batch}
    return {}


def _infos(declared: Mapping[Tensor, Declaration], known: Mapping[Tensor, Axes]) -> dict[Tensor, TensorInfo]:
    named: dict[Dim, Size] = {}
    for tensor, axes in known.items():
        for axis, size in axes.items():
            named.setdefault(declared[tensor].dims[axis], size)

    def size_of(tensor: Tensor, axis: int, dim: Dim) -> Size:
        if axis in known[tensor]:
            return known[tensor][axis]
        if isinstance(dim, int):
            return dim
        if dim is None:
            return symbol(f"{tensor.name}_dim_{axis}")
        return named.get(dim, symbol(dim))

    infos = {}
    for tensor, own in declared.items():
        shape = tuple(size_of(tensor, axis, dim) for axis, dim in enumerate(own.dims))
        infos[tensor] = TensorInfo(own.dtype, None if own.shape is None else shape)
    return infos


def _with_length(state: State, info: TensorInfo) -> State:
    return state if state.time_axis is None else replace(state, length=info.dims[state.time_axis])


def _mask(tensor: Tensor, role: Role, info: TensorInfo) -> MaskInput:
    kind = MaskKind.PADDING
    if role is Role.SCORE_MASK:
        kind = MaskKind.ADDITIVE if info.dtype in FLOATS else MaskKind.BOOLEAN
    return MaskInput(tensor, kind, info.dims[-1])
