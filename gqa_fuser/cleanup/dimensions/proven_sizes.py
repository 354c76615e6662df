"""The sizes that are proven, and so may be declared. What the signature merely assumes of the inputs is left out."""

from __future__ import annotations

import re
from dataclasses import replace

from gqa_fuser.analysis.agreements import summed_together
from gqa_fuser.analysis.declarations import Dim, declarations
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import State, StateKind, length_symbol
from gqa_fuser.analysis.size import Size, substitute, symbol, symbols
from gqa_fuser.analysis.tensor_info import TensorInfo
from gqa_fuser.files.config import Config
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Tensor

Axes = frozenset[tuple[str, int]]  # each is a tensor's name and one of its axes

_EQUAL_LENGTHS = "cache_lengths"  # the code of the restriction that caches are equally long
_NARROWS_CACHES = "kvCacheQuantizationBits"


def proven_facts(facts: Facts) -> Facts:
    """Infer shapes again, with a fresh symbol for each input axis whose size was only assumed, and is not proven."""
    own = _OwnSizes(facts)
    infos = {tensor: own.info(tensor) for tensor in facts.signature.infos}
    proven = _with_inputs(facts, infos)
    equal = _equal_symbols(proven)
    return _with_inputs(facts, {tensor: info.given(equal) for tensor, info in infos.items()}) if equal else proven


def _equal_symbols(facts: Facts) -> dict[str, Size]:
    """Each symbol that a product proves equal to one that an earlier input axis has, with that one."""
    signature = facts.signature
    sizes = [size for info in signature.infos.values() for size in info.shape or () if size is not None]
    sizes = [signature.batch, signature.new, signature.past, *sizes]
    known = {name: size for size in sizes for name in symbols(size) if size == symbol(name)}
    equal: dict[str, Size] = {}
    for one, other in summed_together(facts):
        difference = substitute(one - other, equal)
        names = [name for name in known if name in symbols(difference)]
        if len(names) == 2 and difference in (known[names[0]] - known[names[1]], known[names[1]] - known[names[0]]):
            step = {names[1]: known[names[0]]}
            equal = {name: substitute(size, step) for name, size in equal.items()} | step
    return equal


def _with_inputs(facts: Facts, infos: dict[Tensor, TensorInfo]) -> Facts:
    signature = facts.signature
    states = tuple(_with_length(state, infos[state.input]) for state in signature.states)
    return Facts(facts.index, replace(signature, infos=infos, states=states, entry=None), optimistic=False)


def provider_sized_axes(facts: Facts, config: Config) -> Axes:
    """The cache axes whose real size the provider decides, so that the graph's shapes say nothing about them.

    A window-sized cache is shorter than the graph shows, and one that a provider quantizes by itself is narrower.
    """
    is_narrowed = bool(config.provider_option(_NARROWS_CACHES))
    axes = set()
    for past, state in facts.signature.caches.items():
        own = [len(facts[past].dims) - 1] if is_narrowed else []
        if state.kind is StateKind.WINDOWED:
            own.append(facts.signature.time_axis(past))
        axes |= {(tensor.name, axis) for tensor in (past, state.output) if tensor for axis in own}
    return frozenset(axes)


def _with_length(state: State, info: TensorInfo) -> State:
    return state if state.time_axis is None else replace(state, length=info.dims[state.time_axis])


class _OwnSizes:
    """Gives each input axis whose size was only assumed a symbol that is named after its declaration."""

    def __init__(self, facts: Facts) -> None:
        self._signature = facts.signature
        self._declared = declarations(facts.index)
        sizes = [size for info in self._signature.infos.values() for size in info.shape or () if size is not None]
        self._taken: set[str] = set().union(*map(symbols, sizes))
        self._names: dict[str, str] = {}  # keyed by the declared text
        self._lengths: dict[str, Size] = {}  # keyed by the declared text
        for state in _assumed_lengths(facts):
            assert state.time_axis is not None
            text = self._text(state.input, state.time_axis)
            self._lengths[text] = length_symbol(self._name(text))

    def info(self, tensor: Tensor) -> TensorInfo:
        info = self._signature.infos[tensor]
        if info.shape is None or info.shape == self._declared[tensor].shape:
            return info
        shape = tuple(self._size(tensor, axis, size) for axis, size in enumerate(info.shape))
        return info._replace(shape=shape)

    def _size(self, tensor: Tensor, axis: int, size: Size | None) -> Size | None:
        if isinstance(self._dim(tensor, axis), int):
            return size
        text = self._text(tensor, axis)
        if isinstance(size, int):
            return symbol(self._name(text))
        if self._is_a_length(size):
            return self._lengths.get(text, size)
        return size

    def _is_a_length(self, size: Size | None) -> bool:
        return any(state.length == size for state in self._signature.caches.values())

    def _dim(self, tensor: Tensor, axis: int) -> Dim:
        return self._declared[tensor].dims[axis]

    def _text(self, tensor: Tensor, axis: int) -> str:
        """The axis's declared text or, if it is left open, a name that no other axis has."""
        dim = self._dim(tensor, axis)
        return re.sub(r"\W", "_", f"{tensor.name}_dim_{axis}") if dim is None else str(dim)

    def _name(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = unique(text, self._taken)
        return self._names[text]


def _assumed_lengths(facts: Facts) -> list[State]:
    """The caches that share a symbol with one that is declared otherwise, though nothing makes them equally long."""
    signature = facts.signature
    found = []
    for length in dict.fromkeys(state.length for state in signature.caches.values()):
        if length is not None and not _is_guarded(facts, length):
            found += signature.assumed_equal(length)[1:]
    return found


def _is_guarded(facts: Facts, length: Size) -> bool:
    """Whether a fused layer raises unless all the caches with this symbol are equally long."""
    fusion = facts.fusion
    if fusion is None or not any(each.code == _EQUAL_LENGTHS and each.enforced for each in fusion.restrictions):
        return False
    states = [state for state in facts.signature.caches.values() if state.length == length]
    return any(reader in facts.fused.layers for state in states for reader in state.readers)
