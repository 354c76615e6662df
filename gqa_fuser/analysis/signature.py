"""What each input and output of a model is for. What is not proven is unknown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property

from gqa_fuser.analysis.size import Size, symbol, terms
from gqa_fuser.analysis.tensor_info import TensorInfo
from gqa_fuser.graph.index import Node, Tensor

BATCH = "batch_size"
NEW = "sequence_length"
PAST = "past_sequence_length"  # the length of the first cache. Any other length has a symbol of its own


class Role(StrEnum):
    """What an input is for. The values are part of the public interface."""

    TOKENS = auto()  # [batch, new]: select the rows that the model starts from
    EMBEDDINGS = auto()  # [batch, new, channels]: are those rows
    MASK = auto()  # [batch, past + new]: 0 hides a token
    POSITIONS = auto()  # [batch, new], or several such planes
    SLOTS = auto()  # [new]: where in the cache the new tokens go
    OFFSET = auto()  # [] or [batch]: the slot of a static cache in which the first new token goes
    FILLED = auto()  # [batch]: how many slots of a static cache are in use, with the new tokens
    STATE = auto()  # carried from step to step
    BRANCH = auto()  # chooses the branch of a merged decoder
    SCORE_MASK = auto()  # [batch, heads, new, keys]: goes into the scores as it is
    ENCODER_STATES = auto()  # projected to the keys and values of cross attention
    ENCODER_MASK = auto()  # hides some of those
    UNUSED = auto()
    UNKNOWN = auto()


class StateKind(StrEnum):
    GROWING = auto()  # the new tokens are appended
    TRIMMED = auto()  # and old ones dropped
    WINDOWED = auto()  # GroupQueryAttention's own buffer of one window. Its length counts all the tokens so far
    STATIC = auto()  # the new tokens are written in place
    CROSS = auto()  # read by attention, and never added to
    RECURRENT = auto()  # anything else that comes back as an output


class MaskKind(StrEnum):
    PADDING = auto()  # one entry for each key
    BOOLEAN = auto()  # one for each query and key
    ADDITIVE = auto()


APPENDED = (StateKind.GROWING, StateKind.TRIMMED, StateKind.WINDOWED)
COUNTING = (StateKind.GROWING, StateKind.WINDOWED)  # their length is that of the sequence


@dataclass(frozen=True)
class State:
    input: Tensor
    output: Tensor | None  # the next step's input, if the model gives it
    kind: StateKind
    dtype: int  # its encoding: an integer type is a quantized cache
    time_axis: int | None
    readers: tuple[Node, ...]  # the Softmax or fused operator of each layer that attends to it
    length: Size | None = None  # along the time axis. States share a symbol only if they must be equally long
    declared_length: int | str | None = None


@dataclass(frozen=True)
class MaskInput:
    input: Tensor
    kind: MaskKind
    keys: Size | None  # the length of the axis that it belongs to


@dataclass(frozen=True)
class Signature:
    roles: Mapping[Tensor, Role]  # of every input, in their order
    infos: Mapping[Tensor, TensorInfo]  # their types and symbolic shapes
    stated: Mapping[Tensor, Role]  # the roles that came from the user
    likely: frozenset[Tensor]  # inputs whose role rests on sizes alone, so that the user may overrule it
    states: tuple[State, ...]
    masks: tuple[MaskInput, ...]
    scored: frozenset[Tensor]  # the inputs that go directly into the scores of self-attention
    # The input that has the batch and the new tokens on its first axes. If nothing tells two inputs of one shape
    # apart, this is the first of them, and both have the role UNKNOWN.
    tokens: Tensor | None
    logits: Tensor  # the output of the model's head or, without one, the first that is no state
    batch: Size
    new: Size  # as the layers see them, with the `front`
    past: Size  # the length of the first growing cache, which is the one that the mask belongs to
    front: Size = 0  # the rows that the model puts before the tokens' own
    # In a graph that takes no tokens, the inner tensor [batch, new, channels] that its attention layers start from.
    entry: Tensor | None = None

    @property
    def token_source(self) -> Tensor | None:
        """The tensor that has the batch and the new tokens on its first axes."""
        return self.tokens or self.entry

    @property
    def total(self) -> Size:
        return self.past + self.new

    def having(self, role: Role) -> Tensor | None:
        return next((tensor for tensor, own in self.roles.items() if own is role), None)

    @cached_property
    def mask(self) -> Tensor | None:
        return self.having(Role.MASK)

    @cached_property
    def rulers(self) -> list[Tensor]:
        """The masks whose last axis has an entry for each past and each new token. The padding mask comes first."""
        own = [mask for mask in self.masks if mask.input in self.scored or mask.input is self.mask]
        return sorted((mask.input for mask in own if mask.keys == self.total), key=lambda each: each is not self.mask)

    @property
    def ruler(self) -> Tensor | None:
        """The mask whose width says how many tokens there are, if there is one."""
        return next(iter(self.rulers), None)

    @cached_property
    def positions(self) -> Tensor | None:
        return self.having(Role.POSITIONS)

    @cached_property
    def branch(self) -> Tensor | None:
        return self.having(Role.BRANCH)

    @cached_property
    def caches(self) -> dict[Tensor, State]:
        """The states to which keys or values are appended."""
        return {state.input: state for state in self.states if state.kind in APPENDED}

    @cached_property
    def presents(self) -> dict[Tensor, Tensor]:
        """Each cache input that the model continues, with the output in which it does."""
        return {past: state.output for past, state in self.caches.items() if state.output}

    @cached_property
    def static(self) -> dict[Tensor, State]:
        """The states in which keys or values are written in place."""
        return {state.input: state for state in self.states if state.kind is StateKind.STATIC}

    @cached_property
    def buffers(self) -> dict[Tensor, Tensor]:
        """Each growing or static cache input that the model continues, with the output in which it does."""
        return self.presents | {past: state.output for past, state in self.static.items() if state.output}

    def of_kind(self, *kinds: StateKind) -> list[State]:
        if self._kinds.isdisjoint(kinds):
            return []
        return [state for state in self.states if state.kind in kinds]

    @cached_property
    def _kinds(self) -> set[StateKind]:
        return {state.kind for state in self.states}

    @cached_property
    def unsized(self) -> list[Tensor]:
        """Inputs such as token types, whose axes have names of their own, and may be those of a mask."""
        unknown = [tensor for tensor, role in self.roles.items() if role is Role.UNKNOWN and tensor in self.scored]
        return [tensor for tensor in unknown if len(self.infos[tensor].shape or ()) == 2]

    def time_axis(self, past: Tensor) -> int:
        axis = (self.caches.get(past) or self.static[past]).time_axis
        assert axis is not None
        return axis

    def read_by(self, anchor: Node) -> list[State]:
        """The states that a layer attends to."""
        return [state for state in self.states if anchor.original in state.readers]

    def assumed_equal(self, length: Size) -> list[State]:
        """One state for each way in which this length is declared. With several, a caller may well make them differ."""
        return declared_apart(
            state for state in self.of_kind(StateKind.GROWING, StateKind.TRIMMED) if state.length == length
        )


def declared_apart(states: Iterable[State]) -> list[State]:
    """One state for each declared length, the first that has it. A state without a declared length is always kept."""
    distinct: dict[object, State] = {}
    for state in states:
        distinct.setdefault(state.input if state.declared_length is None else state.declared_length, state)
    return list(distinct.values())


def length_symbol(name: str) -> Size:
    """The length of a cache: the only kind of symbol that can be 0."""
    return symbol(name, 0)


def lengths_in(size: Size) -> set[str]:
    """The names of the caches' lengths that a size depends on."""
    found: set[str] = set()
    for monomial in terms(size):
        for atom in monomial:
            if atom.function:
                found.update(*map(lengths_in, atom.arguments))
            elif atom.low == 0:
                found.add(atom.name)
    return found
