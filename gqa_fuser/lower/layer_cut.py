"""One version of a layer, original or fused, cut out of its graph so that it can run a scenario."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ir.block import Arrangement, AttentionBlock, CacheSide
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.runner import VOCABULARY, Outputs, Runner, States, windows_of

_RANGE = 3.0  # of the activations
# The tensors at which both cuts start, each with its arrangement unless that is [batch, new, channels].
Frontier = Mapping[Tensor, Arrangement | None]


def frontier_of(facts: Facts, block: AttentionBlock) -> Frontier:
    """The tensors at which a layer's cuts start.

    They lie as early as the rewrite reaches, and never inside a decomposition.
    """
    starts: dict[Tensor, Arrangement | None] = {operand.tensor: operand.arrangement for operand in block.operands}
    if block.projections:
        starts = {projection.input: None for projection in block.projections}
    while virtual := next((tensor for tensor in starts if tensor.is_virtual), None):
        del starts[virtual]
        assert virtual.producer
        starts |= dict.fromkeys(facts.data_inputs(virtual.producer))
    return starts


def _ends_of(side: CacheSide) -> tuple[Tensor | None, Tensor | None]:
    """The past and the present between which a layer is run. The cut of a trimmed cache includes its trimming."""
    if side.state and side.state.kind is StateKind.TRIMMED:
        return side.state.input, side.state.output
    return side.past.tensor if side.past else None, side.present


class Activations:
    """Random values that depend on the token alone. The tables are kept, since all layers need the same."""

    def __init__(self, jitter: float = 0.0) -> None:
        """`jitter` is a relative error to give each value."""
        self._jitter = jitter
        self._tables: dict[tuple[int, int], Array] = {}

    def of(self, tokens_bs: Array, width: int, seed: int) -> Array:
        if (width, seed) not in self._tables:
            table = np.random.default_rng(seed).standard_normal((VOCABULARY, width), np.float32).clip(-_RANGE, _RANGE)
            if width > 2:  # a layer that quantizes its input then has one scale, whichever tokens are in a step
                tokens = np.arange(VOCABULARY)
                table[tokens, tokens % width] = _RANGE
                table[tokens, (tokens + 1) % width] = -_RANGE
            self._tables[width, seed] = table * self._noise(table.shape)
        return self._tables[width, seed][tokens_bs]

    def _noise(self, shape: tuple[int, ...]) -> Array:
        return (1 + self._jitter * np.random.default_rng(0).uniform(-1, 1, shape)).astype(np.float32)


class LayerCut:
    """A layer of the evaluator's model, with a runner for it.

    `block` and `frontier` are the original's, and their tensors are found in `scope` by name.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        scope: Scope,
        block: AttentionBlock,
        frontier: Frontier,
        mode: Mode,
        activations: Activations,
    ) -> None:
        self.evaluator = evaluator
        self._scope = scope
        self._block = block
        self._activations = activations
        self._starts = {self._own(tensor): arrangement for tensor, arrangement in frontier.items()}
        ends = [_ends_of(side) for side in block.caches]
        self._pasts = list(dict.fromkeys(self._own(past) for past, _ in ends if past))
        # By the name of the past or, without one, by its own name, only to be compared.
        self._presents = {(past or present).name: self._own(present) for past, present in ends if present}
        inner = [past for past in self._pasts if not past.is_input]
        outputs = [self._own(block.context), *self._presents.values()]
        # A guard measures every layer's cache. With those shapes fed, the cuts of equal layers are equal.
        shapes = evaluator.cache_shapes if mode.faithful else {}
        self.cut = evaluator.unaudited_cut(scope, outputs, {*self._starts, *inner, *shapes}, mode)
        self._other_pasts = [t for t in self.cut.fed if t in evaluator.facts.signature.caches and t not in self._pasts]
        self._own_shapes: dict[Tensor, Tensor] = {}  # each with its cache
        self._shapes_by_dims: dict[Shape, list[Tensor]] = {}  # those of the other layers' caches
        for tensor in filter(shapes.__contains__, self.cut.fed):
            if shapes[tensor] in self._pasts:
                self._own_shapes[tensor] = shapes[tensor]
            else:
                self._shapes_by_dims.setdefault(evaluator.facts[shapes[tensor]].dims, []).append(tensor)
        types = {past: numpy_type(self.cut.dtype(past)) for past in self._pasts}
        self.runner = Runner(
            evaluator.facts,
            types,
            self._forward,
            one_by_one=block.mask.single_token or evaluator.facts.signature.new == 1,
            windows=windows_of(evaluator.facts) if mode.faithful else {},
            # In half precision, what a blind token gets depends on where the provider rounds.
            keeps_padding=bool(block.mask.verbatim)
            and block.dtype == TensorProto.FLOAT
            and (block.existing is None or block.existing.keeps_padded_tokens),
        )

    def jittered(self, jitter: float) -> LayerCut:
        """The same layer, on activations with that relative error."""
        return LayerCut(self.evaluator, self._scope, self._block, self._starts, self.cut.mode, Activations(jitter))

    def _own(self, tensor: Tensor) -> Tensor:
        found = self._scope.lookup(tensor.name)
        if found is None:
            raise VerificationError(f"The rewrite lost the tensor '{tensor.name}'. This is a fault in gqa-fuser.")
        return found

    def _forward(self, step: Step, tokens_bs: Array, states: States, shared: bool) -> tuple[Outputs, States]:
        step = step.sized(self.evaluator.facts.signature, states)
        given = {tensor: self._start(tensor, seed, step, tokens_bs) for seed, tensor in enumerate(self._starts)}
        given |= {past: states[past.name] for past in self._pasts}
        given |= self._other_caches(step, states, is_buffer=shared or self.cut.mode.measures_lengths)
        if self._pasts and shared:
            context = self.evaluator.run_in_place(self.cut, step, given, self._pasts)
        else:
            context, *presents = self.evaluator.run(self.cut, step, given)
            states = states | dict(zip(self._presents, presents, strict=True))
        arrangement = self._block.context_arrangement
        if context.size != step.valid.size * arrangement.width:
            raise CannotRun(f"its output has the shape {list(context.shape)}")
        return {"context": arrangement.tokens(context, step.batch)}, states

    def _start(self, tensor: Tensor, seed: int, step: Step, tokens_bs: Array) -> Array:
        shape = step.shape(self.cut.info(tensor).dims)
        values_bsc = self._activations.of(tokens_bs, math.prod(shape) // tokens_bs.size, seed)
        arrangement = self._starts[tensor]
        return (arrangement.restore(values_bsc) if arrangement else values_bsc).reshape(shape)

    def _other_caches(self, step: Step, states: States, is_buffer: bool) -> dict[Tensor, Array]:
        """The feeds for the other layers' caches, and for the shapes of all caches.

        If this layer's cache is a shared buffer, the others get the same length.
        """
        facts = self.evaluator.facts
        if is_buffer and self._pasts:
            own = self._pasts[0]
            axis = facts.signature.time_axis(own) if own.is_input else self._block.caches[0].time_axis
            slots = step.total if own in self.runner.windows else states[own.name].shape[axis]
            step = Step.plain(step.batch, 1, slots)
        given = {tensor: step.feed(facts, tensor) for tensor in self._other_pasts}
        for dims, tensors in self._shapes_by_dims.items():
            given |= dict.fromkeys(tensors, np.array(step.shape(dims)))
        for tensor, cache in self._own_shapes.items():
            given[tensor] = np.array(states[cache.name].shape)
        return given
