"""A whole model in a session, driven by its signature."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import NEW, Role, StateKind
from gqa_fuser.analysis.size import symbols
from gqa_fuser.analysis.tensor_info import FLOATS, HALVES
from gqa_fuser.errors import InputError
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA, LOOKUPS, MOVES
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.fused_nodes import gqa_nodes
from gqa_fuser.runtime.kernel import find_target
from gqa_fuser.runtime.session import CPU, CannotRun, Session, model_session, on_device
from gqa_fuser.runtime.targets import STATIC_SHAPE_SWITCHES, TARGETS, Feature
from gqa_fuser.verification import peak_memory
from gqa_fuser.verification.odd_feeds import OddStep, made_odd
from gqa_fuser.verification.runner import VOCABULARY, Outputs, Runner, States, windows_of
from gqa_fuser.verification.scenarios import ScenarioSpec

LOGITS = ""  # the key of the main output, whatever each model calls it
_SPREAD = 0.3  # of random embeddings and encoder states
_SHORT_PAST = 5  # for a model whose cache the caller has to extend
_GROWING_CACHE, _ONE_TOKEN = "growing_cache", "one_token"  # the codes of two restrictions
_MASKS = (Role.MASK, Role.ENCODER_MASK, Role.SCORE_MASK)


class ModelSession:
    """A model with the feeds and the runner that its signature calls for. `open`, or the owner, gives it a session.

    `widened` is for a session in which half precision has become float32. `most_channels` saves memory in a comparison,
    which keeps all the original's outputs: of a wider output, only every few channels are returned.
    """

    def __init__(
        self, facts: Facts, widened: bool = False, most_channels: int | None = None, needs_tokens: bool = True
    ) -> None:
        self.facts = facts
        self.signature = facts.signature
        self.name = str(facts.index.model.path or "the model")
        if self.signature.tokens is None and needs_tokens:
            raise InputError(f"No input of {self.name} holds a batch of tokens or embeddings. Give a decoder.")
        self.session: Session | None = None
        self.needs_buffers = False  # whether it runs, where it is open, only with each past and its present as one
        self._provider = CPU
        self._resident: dict[str, tuple[Array, Any]] = {}  # by name, a buffer as it began and as the provider has it
        self._widened = widened
        self._most_channels = most_channels
        carried = [state for state in self.signature.states if state.kind is not StateKind.CROSS]
        self._pasts = {state.output.name: state.input.name for state in carried if state.output}
        self._buffers = {present.name: past.name for past, present in self.signature.buffers.items()}
        self._continues = all(state.output for state in carried)
        state_outputs = {state.output for state in self.signature.states}
        self._outputs = [tensor for tensor in dict.fromkeys(facts.index.main.outputs) if tensor not in state_outputs]
        self.vocabulary = _vocabulary(facts)
        self._compacted = compact_presents(facts)
        types = {state.input: self._type(state.dtype) for state in carried}
        self.runner = Runner(facts, types, self._forward, one_by_one=self.signature.new == 1, windows=windows_of(facts))

    @property
    def grouped_nodes(self) -> list[Node]:
        return gqa_nodes(self.facts.index)

    def fitted(self, scenario: ScenarioSpec) -> ScenarioSpec:
        """The nearest scenario that the model can run."""
        signature = self.signature
        scenario = scenario.fitted(signature.batch, signature.new, signature.past, signature.front)
        return scenario if self._continues else scenario.one_step(scenario.cached or _SHORT_PAST)

    def open(self, provider: str, threads: int = 0, profile: Path | None = None, copy: Model | None = None) -> None:
        """Load the model on a provider, or a copy of it that has the same interface.

        One with static shapes gets the provider's switch for them, so that it has the kernels and the placement that it
        was written for.
        """
        model = self.facts.index.model
        fusion = self.facts.fusion
        target = find_target(fusion.target) if fusion and fusion.static_shapes and fusion.target else None
        settings = {STATIC_SHAPE_SWITCHES[target.name]: "1"} if target and target.provider == provider else {}
        source = model.path if model.path and not copy else (copy or model).whole().SerializeToString()
        self.use(model_session(source, provider, threads, settings, profile), provider)
        self.needs_buffers |= bool(settings)

    def use(self, session: Session, provider: str) -> None:
        self.session = session
        self._provider = provider
        fusion = self.facts.fusion
        rejects_growth = fusion is not None and any(each.code == _GROWING_CACHE for each in fusion.restrictions)
        self.needs_buffers = rejects_growth or (bool(self.grouped_nodes) and _cannot_grow(provider))

    def feeds(self, step: Step, tokens_bs: Array, states: States) -> dict[str, Array]:
        for size, fed in ((self.signature.batch, step.batch), (self.signature.new, step.new)):
            if isinstance(size, int) and size != fed:
                raise CannotRun(f"it is fixed at {self.signature.batch} rows of {self.signature.new} tokens")
        step = step.sized(self.signature, states)
        feeds = dict(states)
        for tensor in self.signature.roles:
            if tensor.name not in feeds:
                dtype = self._type(self.facts[tensor].dtype)
                feeds[tensor.name] = np.asarray(self._value(tensor, step, tokens_bs), dtype, order="C")
        if isinstance(step, OddStep):
            feeds |= made_odd(self.facts, step, feeds, self._type)
        return feeds

    def _type(self, dtype: int) -> np.dtype[Any]:
        return numpy_type(TensorProto.FLOAT if self._widened and dtype in HALVES else dtype or TensorProto.FLOAT)

    def _value(self, tensor: Tensor, step: Step, tokens_bs: Array) -> Array:
        info = self.facts[tensor]
        role = self.signature.roles[tensor]
        if tensor is self.signature.tokens:
            return self._tokens(step.shape(info.dims), tokens_bs, is_embedded=info.dtype in FLOATS)
        if role is Role.SCORE_MASK and tensor not in self.signature.scored:
            return _score_mask(step, step.shape(info.dims), is_additive=info.dtype in FLOATS)
        if info.dtype in FLOATS and role is Role.UNKNOWN and self._token_axis(tensor) == 1:
            return self._tokens(step.shape(info.dims), tokens_bs, is_embedded=True)
        if info.dtype in FLOATS and role not in (*_MASKS, Role.POSITIONS):
            shape = step.shape(info.shape or ())
            return np.broadcast_to(np.random.default_rng(0).normal(0, _SPREAD, shape[1:]), shape)
        return step.feed(self.facts, tensor)

    def _tokens(self, shape: tuple[int, ...], tokens_bs: Array, is_embedded: bool) -> Array:
        channels = shape[2:]
        tokens_bs = tokens_bs[:, tokens_bs.shape[1] - shape[1] :]
        if is_embedded:
            table: Array = np.random.default_rng(0).normal(0, _SPREAD, (VOCABULARY, *channels))
            return np.asarray(table[tokens_bs % VOCABULARY])
        codebooks = np.arange(np.prod(channels, dtype=int)).reshape(channels)
        return np.asarray(np.add.outer(tokens_bs, codebooks) % self.vocabulary)

    def run(self, feeds: Mapping[str, Any], shared: bool) -> dict[str, Array]:
        """Run once, and return every output. If `shared`, the presents are written into their pasts instead."""
        assert self.session
        names = [*(tensor.name for tensor in self._outputs), *self._pasts]
        if not shared:
            return dict(zip(names, self.session.run(feeds, names), strict=True))
        names = [name for name in names if name not in self._buffers]
        feeds = {**feeds, **{name: self._on_device(name, feeds[name]) for name in self._buffers.values()}}
        return dict(zip(names, self.session.run_in_place(feeds, names, self._buffers), strict=True))

    def peak_bytes(self, feeds: Mapping[str, Array], shared: bool, threads: int) -> int | None:
        """The peak host memory of loading the model and running it once, measured in a process of its own."""
        path = self.facts.index.model.path
        buffers = self._buffers if shared else {}
        names = [name for name in (*(tensor.name for tensor in self._outputs), *self._pasts) if name not in buffers]
        return peak_memory.peak_bytes(path, self._provider, threads, feeds, names, buffers) if path else None

    def _on_device(self, name: str, buffer: Array) -> Any:
        """The buffer in the provider's memory. It stays there for as long as the same array is fed."""
        if name not in self._resident or self._resident[name][0] is not buffer:
            self._resident[name] = (buffer, on_device(buffer, self._provider))
        return self._resident[name][1]

    def _forward(self, step: Step, tokens_bs: Array, states: States, shared: bool) -> tuple[Outputs, States]:
        results = self.run(self.feeds(step, tokens_bs, states), shared)
        following = {past: results[present] for present, past in self._pasts.items() if present in results}
        outputs = {}
        for tensor in self._outputs:
            array = results[tensor.name]
            key = LOGITS if tensor is self.signature.logits else tensor.name
            axis = self._token_axis(tensor)
            if not isinstance(array, np.ndarray) or array.dtype.kind == "O":  # a sequence, a map or text
                continue
            if tensor in self._compacted and not step.mask.all():
                continue
            array = self._sampled(array, axis)
            if axis:
                outputs[key] = _with_front(np.moveaxis(array, axis, 1), step.new if self.signature.front else 0)
            elif step.mask.all() or key == LOGITS or self._is_pooled(tensor):
                outputs[key] = array  # in any other, there is no telling which values are those of padding
        return outputs, states | following

    def _sampled(self, array: Array, token_axis: int | None) -> Array:
        if self._most_channels is None or array.ndim < 2 or token_axis == array.ndim - 1:
            return array
        stride = math.ceil(array.shape[-1] / self._most_channels)
        return array[..., ::stride].copy() if stride > 1 else array

    def _token_axis(self, output: Tensor) -> int | None:
        dims = self.facts[output].shape or ()
        new = self.signature.new
        if isinstance(new, int) or dims[:1] != (self.signature.batch,):
            return None
        return next((dims.index(size) for size in (new, new - self.signature.front) if size in dims), None)

    def _is_pooled(self, output: Tensor) -> bool:
        info = self.facts[output]
        return info.is_sized and NEW in symbols(self.signature.new) and not any(NEW in symbols(d) for d in info.dims)


def takes_one_token(facts: Facts) -> bool:
    """True if a guard of the model allows one new token a step, and it has no branch for a prompt."""
    codes = [each.code for each in facts.fusion.restrictions] if facts.fusion else []
    return _ONE_TOKEN in codes and facts.signature.branch is None


def compact_presents(facts: Facts) -> set[Tensor]:
    """The outputs that hold the keys or values of a layer whose tokens are compacted."""
    fused = facts.fused
    layers = [node for node in fused.layers if fused.has(node, Trait.COMPACT)]
    return presents_of([node for node in layers if not fused.has(node, Trait.RESTORES_CACHE)])


def presents_of(layers: Sequence[Node]) -> set[Tensor]:
    """The outputs that are made of these GroupQueryAttention nodes' presents."""
    found = [present for node in layers for present in node.outputs[1:3] if present]
    for tensor in found:
        readers = [node for node in tensor.consumers if node.op in MOVES and node.original.op != GQA]
        found += [output for node in readers for output in node.outputs if output and output not in found]
    return {tensor for tensor in found if tensor.is_output}


def _cannot_grow(provider: str) -> bool:
    return any(each.provider == provider and each.features[Feature.GROWING_CACHE].status == "wrong" for each in TARGETS)


def _with_front(array_bsc: Array, new: int) -> Array:
    """Pad an output with zeros if it has dropped the rows that the model put in front of the tokens."""
    missing = new - array_bsc.shape[1]
    return np.pad(array_bsc, [(0, 0), (missing, 0), *[(0, 0)] * (array_bsc.ndim - 2)]) if missing > 0 else array_bsc


def _score_mask(step: Step, shape: tuple[int, ...], is_additive: bool) -> Array:
    """A causal mask on the scores, as wide as the keys."""
    visible_st = np.arange(step.total) <= np.arange(step.past, step.total)[:, None]
    visible = np.broadcast_to(visible_st, (*shape[:-2], *visible_st.shape))
    return np.where(visible, 0, np.finfo(np.float16).min) if is_additive else visible


def _vocabulary(facts: Facts) -> int:
    """The number of rows in the table that the tokens select from."""
    for node in facts.index.nodes():
        if node.op in LOOKUPS and facts.is_data(node.output) and not facts.is_data(node.required(0)):
            shape = facts[node.required(0)].shape
            if shape and isinstance(shape[0], int) and shape[0]:
                return shape[0]
    return VOCABULARY
