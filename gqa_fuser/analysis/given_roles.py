"""Roles that do not come from the graph: the user states them, or a fused model's record has kept the original's.

A stated role is checked against the graph here, and by the probes of every layer after that. Roles are recorded when
the nodes of a fused model would suggest other ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnx import TensorProto

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.roles import FoundRoles, is_grouping, score_reach
from gqa_fuser.analysis.signature import COUNTING, Role, Signature, State, StateKind
from gqa_fuser.analysis.states import kind_of_growing
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.fusion import NAMESPACE, InputRole
from gqa_fuser.graph.index import Index, Tensor

_NUMBERS = FLOATS | INTEGERS | {TensorProto.INT8, TensorProto.UINT8}
# The roles that can be stated, with the types and ranks that they take, and how to say that.
_FORMS = {
    Role.TOKENS: (INTEGERS, (2, 3), "integers of shape [batch, new]"),
    Role.EMBEDDINGS: (FLOATS, (3,), "floats of shape [batch, new, channels]"),
    Role.MASK: (_NUMBERS | {TensorProto.BOOL}, (2,), "of shape [batch, past + new]"),
    Role.POSITIONS: (INTEGERS | FLOATS, (2, 3), "numbers of shape [batch, new]"),
    Role.SLOTS: (INTEGERS, (1,), "integers of shape [new]"),
    Role.ENCODER_MASK: (_NUMBERS | {TensorProto.BOOL}, (2,), "of shape [batch, encoder tokens]"),
}
_OPEN = (Role.UNKNOWN, Role.UNUSED)
_STARTS = (Role.TOKENS, Role.EMBEDDINGS)
_NAMES_SHOWN = 12


def check_stated(stated: Mapping[str, str], derived: FoundRoles, flow: Flow) -> dict[Tensor, Role]:
    """The stated roles that add to the derived ones. Raises UsageError for any that the graph contradicts."""
    added: dict[Tensor, Role] = {}
    proven = {tensor: role for tensor, role in derived.roles.items() if tensor not in derived.likely}
    for name, text in stated.items():
        tensor = _input(name, derived)
        role = _role(text)
        if role is proven.get(tensor):
            continue
        objection = _objection(tensor, role, derived, flow) or _rival(role, proven | added)
        if objection:
            raise UsageError(f"--role {name}={role} does not fit the model: {objection}. `inspect` shows the roles.")
        added[tensor] = role
    return added


def _input(name: str, derived: FoundRoles) -> Tensor:
    for tensor in derived.roles:
        if tensor.name == name:
            return tensor
    names = [tensor.name for tensor, role in derived.roles.items() if role is not Role.STATE]
    raise UsageError(
        f"--role names '{name}', which is no input of the model. It has: {', '.join(names[:_NAMES_SHOWN])}."
    )


def _role(text: str) -> Role:
    try:
        return Role(text)
    except ValueError:
        raise UsageError(f"'{text}' is not a role. Choose one of: {', '.join(_FORMS)}.") from None


def _objection(tensor: Tensor, role: Role, derived: FoundRoles, flow: Flow) -> str | None:
    own = derived.roles[tensor]
    if tensor in derived.likely and role in (own, Role.UNKNOWN):
        return None
    if own not in _OPEN and tensor not in derived.likely:
        return f"what the graph does with that input gives it the role {own}"
    if role not in _FORMS:
        return f"only the graph can show that role. These can be stated: {', '.join(_FORMS)}"
    types, ranks, form = _FORMS[role]
    declared = derived.declared[tensor]
    if declared.dtype not in types or declared.rank not in ranks:
        return f"that role is for an input that is {form}"
    if own is Role.UNUSED:
        return "nothing reads that input" if role in _STARTS else None
    return _misuse(tensor, role, derived, flow)


def _misuse(tensor: Tensor, role: Role, derived: FoundRoles, flow: Flow) -> str | None:
    """An objection, if the graph does something with the input that it would not do with one of that role."""
    if role is Role.TOKENS and tensor not in flow.tables:
        return "that input selects no rows of a table"
    if role is Role.EMBEDDINGS and not flow.has(flow[derived.logits].depends, tensor):
        return f"the output '{derived.logits.name}' does not depend on that input"
    if role in (Role.MASK, Role.ENCODER_MASK):
        if not flow.has(score_reach(flow, derived.tokens, own=role is Role.MASK), tensor):
            return "that input does not go into the scores of such attention"
        if is_grouping(flow, tensor):
            return "its entries are compared with each other, so a 0 does not hide a token"
    return None


def _rival(role: Role, roles: Mapping[Tensor, Role]) -> str | None:
    same = _STARTS if role in _STARTS else (role,)
    for tensor, own in roles.items():
        if own in same and own not in (Role.ENCODER_MASK, Role.UNKNOWN):
            return f"the input '{tensor.name}' has the role {own}"
    return None


def input_roles(signature: Signature) -> dict[str, InputRole]:
    entries = {tensor.name: InputRole(role, tensor in signature.scored) for tensor, role in signature.roles.items()}
    for state in signature.states:
        name = state.input.name
        output = state.output.name if state.output else None
        entries[name] = replace(entries[name], kind=state.kind, output=output, time_axis=state.time_axis)
    return entries


def as_recorded(found: FoundRoles, index: Index, flow: Flow, entries: Mapping[str, InputRole]) -> FoundRoles:
    """Replace the roles that were found by the recorded ones, unless another tool has changed the interface since."""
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
