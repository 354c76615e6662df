"""The signature of an original, kept in the record of a fused model whose own nodes would suggest another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.roles import FoundRoles
from gqa_fuser.analysis.signature import COUNTING, Role, Signature, State, StateKind
from gqa_fuser.analysis.states import kind_of_growing
from gqa_fuser.errors import InputError
from gqa_fuser.graph.fusion import NAMESPACE, InputRole
from gqa_fuser.graph.index import Index, Tensor


def input_roles(signature: Signature) -> dict[str, InputRole]:
    entries = {tensor.name: InputRole(role, tensor in signature.scored) for tensor, role in signature.roles.items()}
    for state in signature.states:
        name = state.input.name
        output = state.output.name if state.output else None
        entries[name] = replace(entries[name], kind=state.kind, output=output, time_axis=state.time_axis)
    return entries


def as_recorded(found: FoundRoles, index: Index, flow: Flow, entries: Mapping[str, InputRole]) -> FoundRoles:
    """Unless another tool has changed the interface since."""
    outputs = {entry.output for entry in entries.values() if entry.output}
    has_all = outputs <= {tensor.name for tensor in index.main.outputs}
    if not has_all or not all(tensor.name in entries for tensor in found.roles):
        return found
    own = {tensor: entries[tensor.name] for tensor in found.roles}
    try:
        roles = {tensor: Role(entry.role) for tensor, entry in own.items()}
        states = [_state(tensor, entry, found, flow) for tensor, entry in own.items() if entry.kind]
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"The model's metadata entry '{NAMESPACE}' is damaged ({error}). Fuse the original again."
        ) from error
    scored = frozenset(tensor for tensor, entry in own.items() if entry.scored)
    tokens = next((tensor for tensor, role in roles.items() if role in (Role.TOKENS, Role.EMBEDDINGS)), found.tokens)
    return replace(found, roles=roles, states=states, scored=scored, tokens=tokens)


def _state(tensor: Tensor, entry: InputRole, found: FoundRoles, flow: Flow) -> State:
    declared = found.declared[tensor]
    output = tensor.scope.tensors[entry.output] if entry.output else None
    length = None if entry.time_axis is None else declared.dims[entry.time_axis]
    kind = StateKind(entry.kind or "")
    kind = kind_of_growing(tensor) if kind in COUNTING else kind
    return State(tensor, output, kind, declared.dtype, entry.time_axis, flow.readers(tensor), declared_length=length)
