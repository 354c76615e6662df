"""The role of each input, from what the graph does with it. The inputs' names are never used."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import TensorProto

from gqa_fuser.analysis.declarations import Declaration, declarations
from gqa_fuser.analysis.flow import Flow, InputSet, Site
from gqa_fuser.analysis.main_output import find_main_output, weight_behind
from gqa_fuser.analysis.signature import Role, State, StateKind
from gqa_fuser.analysis.size import Size
from gqa_fuser.analysis.states import cross_state, find_caches, recurrent_state
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.graph.assertion import asserted_tensors
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.ops import ROTARY

_logger = logging.getLogger(__name__)

_FEWEST_POSITIONS = 8  # a table with fewer rows is one of token types


@dataclass(frozen=True)
class FoundRoles:
    """The roles, before any sizes are given to the inputs."""

    declared: Mapping[Tensor, Declaration]
    roles: Mapping[Tensor, Role]
    states: Sequence[State]
    tokens: Tensor | None
    logits: Tensor
    masked: Sequence[Site]  # those that the mask reaches
    scored: frozenset[Tensor]  # the inputs that go directly into the scores of self-attention
    likely: frozenset[Tensor]  # inputs whose role rests on their sizes, or those of their tables
    front: Size = 0  # see `Signature`. It takes shapes to tell
    per_token: Mapping[Tensor, int] = field(default_factory=dict)  # the token axis of inputs whose role is unknown

    def with_per_token(self, axes: Mapping[Tensor, int]) -> FoundRoles:
        """An input with an entry for each new token is no state, even if an output looks like it."""
        states = [state for state in self.states if state.input not in axes]
        return replace(self, roles={**self.roles, **dict.fromkeys(axes, Role.UNKNOWN)}, states=states, per_token=axes)


def find_roles(index: Index, flow: Flow, given: Mapping[Tensor, Role]) -> FoundRoles:
    """Find the role of every input. Those in `given` are taken as they are, and the others follow from them."""
    return _Finder(index, flow, given).found()


def score_reach(flow: Flow, tokens: Tensor | None, own: bool) -> InputSet:
    """The inputs that go directly into the scores of self-attention or, without `own`, of any other."""
    reach = 0
    for site in flow.sites:
        if _is_self_attention(flow, site, tokens) == own:
            reach |= site.scored
    return reach


def is_grouping(flow: Flow, tensor: Tensor) -> bool:
    """True if an input's entries are compared with each other, as document ids are, and 0 is nothing special."""
    return flow.has(flow.self_compared & ~flow.tested, tensor)


def _is_self_attention(flow: Flow, site: Site, tokens: Tensor | None) -> bool:
    return tokens is None or all(flow.has(operand.depends, tokens) for operand in site.operands)


class _Finder:
    def __init__(self, index: Index, flow: Flow, given: Mapping[Tensor, Role]) -> None:
        self._index = index
        self._flow = flow
        self._declared = declarations(index)
        self._given = given
        self._roles = dict(given)
        self._likely: set[Tensor] = set()
        self._states = list(find_caches(index, flow, self._declared))
        self._main = find_main_output(index, flow, [state.output for state in self._states])
        self._tokens = self._having(Role.TOKENS) or self._having(Role.EMBEDDINGS)

    def found(self) -> FoundRoles:
        self._roles = {state.input: Role.STATE for state in self._states} | self._roles
        self._assign(Role.UNUSED, self._is_unused)
        self._assign(Role.BRANCH, self._is_branch)
        if self._tokens is None:
            self._find_tokens()
        self._choose(Role.MASK, self._may_be_mask, self._mask_evidence)
        self._choose(Role.POSITIONS, self._may_be_positions, self._is_angle)
        self._assign(Role.SLOTS, self._is_slots)
        self._assign(Role.OFFSET, lambda tensor: self._is_count(tensor, self._flow.placing))
        self._assign(Role.FILLED, lambda tensor: self._is_count(tensor, self._flow.filling))
        self._assign(Role.ENCODER_MASK, self._is_encoder_mask)
        self._find_other_states()
        self._assign(Role.ENCODER_STATES, self._is_encoder_states)
        self._assign(Role.SCORE_MASK, self._is_score_mask)
        roles = {tensor: self._roles.get(tensor, Role.UNKNOWN) for tensor in self._declared}
        by_input = {state.input: state for state in self._states}
        states = [by_input[tensor] for tensor, role in roles.items() if role is Role.STATE]
        mask = self._having(Role.MASK)
        masked = [site for site in self._flow.sites if mask and self._flow.has(site.scored, mask)]
        positions = self._having(Role.POSITIONS)
        if positions and positions not in self._given and not self._turns(positions):
            self._likely.add(positions)
        reach = score_reach(self._flow, self._tokens, own=True)
        scored = frozenset(tensor for tensor in self._declared if self._flow.has(reach, tensor))
        likely = frozenset(self._likely)
        return FoundRoles(self._declared, roles, states, self._tokens, self._main.tensor, masked, scored, likely)

    def _having(self, role: Role) -> Tensor | None:
        return next((tensor for tensor, own in self._roles.items() if own is role), None)

    def _free(self, test: Callable[[Tensor], bool]) -> list[Tensor]:
        return [tensor for tensor in self._declared if tensor not in self._roles and test(tensor)]

    def _assign(self, role: Role, test: Callable[[Tensor], bool]) -> None:
        self._roles |= dict.fromkeys(self._free(test), role)

    def _choose(self, role: Role, test: Callable[[Tensor], bool], evidence: Callable[[Tensor], Any]) -> None:
        """Give a role that only one input can have to the candidate with the best evidence."""
        if self._having(role):
            return
        best = _best(self._free(test), evidence)
        if len(best) == 1:
            self._roles[best[0]] = role
        elif best:
            self._leave_unknown(role, best)

    def _leave_unknown(self, role: Role, candidates: Sequence[Tensor]) -> None:
        _logger.debug("nothing tells which input is the %s: %s", role, [tensor.name for tensor in candidates])
        self._roles |= dict.fromkeys(candidates, Role.UNKNOWN)

    def _is_unused(self, tensor: Tensor) -> bool:
        return not tensor.consumers and not tensor.is_output

    def _is_branch(self, tensor: Tensor) -> bool:
        return self._declared[tensor].dtype == TensorProto.BOOL and self._flow.has(self._flow.conditions, tensor)

    # The tokens

    def _find_tokens(self) -> None:
        candidates = self._free(self._may_be_tokens)
        best = _best(candidates, self._tokens_evidence)
        if not best:
            return
        first = best[0]
        if len(best) > 1:
            self._leave_unknown(Role.TOKENS, best)
            if all(self._declared[other].dims[:2] == self._declared[first].dims[:2] for other in best):
                self._tokens = first
            return
        self._tokens = first
        self._roles[first] = Role.EMBEDDINGS if self._is_float(first) else Role.TOKENS
        if any(self._is_close_rival(other, first) for other in candidates if other is not first):
            self._likely.add(first)

    def _is_close_rival(self, other: Tensor, chosen: Tensor) -> bool:
        if self._is_angle(other) or self._selects_the_heads_weights(chosen):
            return False
        if self._is_float(other) or self._selects_from_the_vocabulary(other):
            return self._flow.has(self._flow[self._main.tensor].unmixed, other)
        return not self._selects_from_the_vocabulary(chosen) or self._most_rows(other) > self._most_rows(chosen)

    def _may_be_tokens(self, tensor: Tensor) -> bool:
        flow = self._flow
        rank = self._declared[tensor].rank
        reaches_output = flow.has(flow[self._main.tensor].unmixed, tensor)
        if self._is_float(tensor):
            return rank == 3 and (reaches_output or any(self._is_both_operands(tensor, site) for site in flow.sites))
        return rank in (2, 3) and self._selects_rows(tensor) and (reaches_output or flow.has(flow.projected, tensor))

    def _is_both_operands(self, tensor: Tensor, site: Site) -> bool:
        return all(self._flow.has(operand.direct, tensor) for operand in site.operands)

    def _tokens_evidence(self, tensor: Tensor) -> tuple[bool, ...]:
        """The signs that an input holds the tokens, the strongest first.

        They are needed because learned positions, token types and an encoder's tokens select rows too.
        """
        flow = self._flow
        return (
            flow.has(flow[self._main.tensor].unmixed, tensor),
            self._selects_the_heads_weights(tensor),
            self._selects_from_the_vocabulary(tensor),
            self._is_float(tensor) and self._has_the_length_of_any_ids(tensor),
            self._is_float(tensor) or self._most_rows(tensor) >= _FEWEST_POSITIONS,
            not self._is_angle(tensor),
            not isinstance(self._declared[tensor].dims[1], int),
            flow.has(flow.measured, tensor),
        )

    def _head_weights(self) -> list[TensorProto]:
        head = self._main.head
        return [weight for weight in map(weight_behind, head.reads[:2] if head else ()) if weight is not None]

    def _tables(self, tensor: Tensor) -> list[TensorProto]:
        return [table for table in map(weight_behind, self._flow.tables.get(tensor, ())) if table is not None]

    def _selects_the_heads_weights(self, tensor: Tensor) -> bool:
        return any(table is weight for table in self._tables(tensor) for weight in self._head_weights())

    def _selects_from_the_vocabulary(self, tensor: Tensor) -> bool:
        return self._main.head is not None and self._most_rows(tensor) == self._main.width > 0

    def _has_the_length_of_any_ids(self, embeddings: Tensor) -> bool:
        """True if every input of ids is as long as these embeddings, and so holds their positions.

        Otherwise the embeddings are put among the tokens, as an image's are.
        """
        ids = self._free(lambda tensor: self._may_be_tokens(tensor) and not self._is_float(tensor))
        return all(self._declared[tensor].dims[1] == self._declared[embeddings].dims[1] for tensor in ids)

    def _most_rows(self, tensor: Tensor) -> int:
        return max((table.dims[0] for table in self._tables(tensor) if table.dims), default=0)

    # The mask and the positions

    def _may_be_mask(self, tensor: Tensor) -> bool:
        flow = self._flow
        if self._declared[tensor].rank != 2 or not flow.has(score_reach(flow, self._tokens, own=True), tensor):
            return False
        numbers_tokens = self._selects_rows(tensor) or self._is_angle(tensor)
        return not numbers_tokens and not is_grouping(flow, tensor)

    def _mask_evidence(self, tensor: Tensor) -> tuple[bool, ...]:
        """The signs that an input is the mask, the strongest first.

        Token types are tested for 0 as well, but are then compared between queries and keys.
        """
        flow = self._flow
        covers_the_past = bool(self._states) and not self._has_the_tokens_length(tensor, axis=1)
        return flow.has(flow.tested, tensor), covers_the_past, not flow.has(flow.paired, tensor)

    def _may_be_positions(self, tensor: Tensor) -> bool:
        own = self._declared[tensor]
        if own.dtype in FLOATS or own.rank not in (2, 3):
            return False
        length = own.dims[-1]
        tokens = self._declared[self._tokens].dims[1] if self._tokens else None
        if isinstance(length, int) and isinstance(tokens, int) and length != tokens:
            return False
        return self._turns(tensor) or self._selects_learned_positions(tensor)

    def _turns(self, tensor: Tensor) -> bool:
        return self._is_angle(tensor) or self._is_only_asserted(tensor)

    def _selects_learned_positions(self, tensor: Tensor) -> bool:
        """True if the input selects rows of a table of positions, rather than one of token types or speakers."""
        if not self._selects_rows(tensor) or self._most_rows(tensor) < _FEWEST_POSITIONS:
            return False
        tokens = self._tokens or tensor
        if any(own is other for own in self._tables(tensor) for other in self._tables(tokens)):
            return False
        length = self._declared[tensor].dims[-1]
        if isinstance(length, int) and length != self._declared[tokens].dims[1]:
            return False
        return not any(map(self._numbers_the_tokens, self._index.nodes()))

    def _numbers_the_tokens(self, node: Node) -> bool:
        """True if the node is a rotation, or takes rows of a table by a count that the model makes itself."""
        if node.op == "Cos" or node.op in ROTARY:
            return True
        if node.op != "Gather" or node.get("axis", 0):
            return False
        table = weight_behind(node.required(0))
        indices = node.required(1)
        # Indices that come from a table's rows, as the bytes of a quantized embedding do, count nothing.
        is_counted = indices.stored is None and not (self._flow[indices].plain or self._flow[indices].rows)
        return table is not None and (len(table.dims) == 2 or table.data_type == TensorProto.UINT8) and is_counted

    def _is_angle(self, tensor: Tensor) -> bool:
        """True if the input becomes an angle, or selects rows that multiply what was projected before."""
        flow = self._flow
        if flow.has(flow.counted, tensor):
            return False
        return flow.has(flow.angles, tensor) or (tensor in flow.tables and not flow.has(flow.projected, tensor))

    def _is_only_asserted(self, tensor: Tensor) -> bool:
        """True if only a guard reads the input, as it does the positions when do_rotary makes the kernel number the
        tokens.
        """
        flow = self._flow
        if any(flow.has(flow[output].depends, tensor) for output in self._index.main.outputs):
            return False
        return tensor in asserted_tensors(self._index)

    def _selects_rows(self, tensor: Tensor) -> bool:
        return tensor in self._flow.tables and not self._flow.has(self._flow.counted, tensor)

    def _is_slots(self, tensor: Tensor) -> bool:
        own = self._declared[tensor]
        if own.dtype not in INTEGERS or own.rank != 1 or not self._has_the_tokens_length(tensor, axis=0):
            return False
        return own.dims != (1,) or self._is_angle(tensor) or self._selects_rows(tensor)

    def _is_count(self, tensor: Tensor, uses: InputSet) -> bool:
        """True if the input is among `uses`, and is one integer for the batch or for each row in a model with a static
        cache.
        """
        own = self._declared[tensor]
        is_static = any(state.kind is StateKind.STATIC for state in self._states)
        return is_static and own.dtype in INTEGERS and own.rank in (0, 1) and self._flow.has(uses, tensor)

    def _has_the_tokens_length(self, tensor: Tensor, axis: int) -> bool:
        length = self._declared[tensor].dims[axis]
        return length is not None and self._tokens is not None and length == self._declared[self._tokens].dims[1]

    # The rest

    def _find_other_states(self) -> None:
        taken = {self._main.tensor, *(state.output for state in self._states if state.output)}
        for tensor in self._free(self._is_float):
            own = self._declared[tensor]
            state = cross_state(tensor, self._index, self._flow, own)
            state = state or recurrent_state(tensor, self._index, self._flow, own, taken)
            if state:
                self._states.append(state)
                self._roles[tensor] = Role.STATE
                taken.add(state.output or self._main.tensor)

    def _is_encoder_mask(self, tensor: Tensor) -> bool:
        if self._declared[tensor].rank != 2 or self._selects_rows(tensor):
            return False
        return self._flow.has(score_reach(self._flow, self._tokens, own=False), tensor)

    def _is_encoder_states(self, tensor: Tensor) -> bool:
        flow = self._flow
        foreign = [site for site in flow.sites if not _is_self_attention(flow, site, self._tokens)]
        in_keys = any(flow.has(operand.direct, tensor) for site in foreign for operand in site.operands)
        return self._is_float(tensor) and self._declared[tensor].rank == 3 and in_keys

    def _is_score_mask(self, tensor: Tensor) -> bool:
        flow = self._flow
        for site in flow.sites if self._declared[tensor].rank in (3, 4) else ():
            if flow.has(site.scored, tensor) and not any(flow.has(each.direct, tensor) for each in site.operands):
                return True
        return False

    def _is_float(self, tensor: Tensor) -> bool:
        return self._declared[tensor].dtype in FLOATS


def _best(candidates: Sequence[Tensor], evidence: Callable[[Tensor], Any]) -> list[Tensor]:
    """The candidates that share the best evidence."""
    if len(candidates) < 2:
        return list(candidates)
    found = {tensor: evidence(tensor) for tensor in candidates}
    return [tensor for tensor in candidates if found[tensor] == max(found.values())]
