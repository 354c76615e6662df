"""What `facts/tokenwise` has to know of a model's masks, and only running them tells."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.analysis.signature import StateKind, lengths_in
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import Mark, Place, Span
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.audited import CLEARING, LANDMARKS, Audit, Probe, fingerprint_of
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.runnable import at_runnable_steps
from gqa_fuser.probe.step import MASK_SIZES, Step

HIDDEN = -9900.0  # a bias that leaves a key no weight. Older exports add -10,000 rather than the lowest float
_MAX_LANDMARKS = 4  # bounds the work. The farthest are probed, since the ordinary steps cover the nearest
_AROUND_LANDMARK = 4  # new tokens in a step at one
_SIZES = (*MASK_SIZES, (1, 5, 0))  # some models clear the padding only in a batch

_Test = Callable[[Probe[set[int]], Step], bool]


@dataclass(frozen=True)
class Gate:
    """biased = unbiased + bias. Where the bias hides a key, the weights are 0."""

    scope: Scope
    unbiased: Tensor
    biased: Tensor
    biasing: tuple[Node, ...]  # the nodes from one to the other
    dims: Shape  # of `biased`, with the keys last
    weights: frozenset[Tensor]
    proven: bool  # lifting has shown that the bias hides the padding


class ProbedMasking:
    """See `tokenwise.Masking`. Equal questions, as of a model's layers, are answered once."""

    def __init__(self, evaluator: Evaluator, gates: list[Gate]) -> None:
        self._evaluator = evaluator
        self._facts = evaluator.facts
        self._gates = {gate.biased: gate for gate in gates}
        self._biasing = {node for gate in gates for node in gate.biasing}
        self._weights: set[Tensor] = set()
        self._answers: dict[Hashable, bool] = {}

    def is_at_padding(self, node: Node, tensor: Tensor, truth: bool, mark: Mark, dims: Shape) -> bool:
        facts = self._facts
        if node in self._biasing:  # a padded query that sees nothing still averages all values, padded ones too
            return False
        if mark.span is not Span.LATEST or facts.is_data(tensor) or facts.signature.mask not in facts.reads(tensor):
            return False

        def holds(probe: Probe[set[int]], step: Step) -> bool:
            (values,) = probe.run(step)
            wrong = (values != 0) != truth
            return not (wrong & _padding(mark, dims, step)).any()

        key = (fingerprint_of(self._evaluator, node.scope, [tensor]), truth, mark, dims)
        if key not in self._answers:
            what = f"'{tensor.name}' as clearing the padding"
            self._answers[key] = self._always(what, CLEARING, node.scope, tensor, [], holds)
        return self._answers[key]

    def after_hiding(self, tensor: Tensor, marks: frozenset[Mark]) -> frozenset[Mark]:
        gate = self._gates.get(tensor)
        if gate is None:
            return marks
        last = len(gate.dims) - 1
        of_keys = {mark for mark in marks if mark.span is Span.LATEST and mark.fills(last, gate.dims)}
        rows = {mark.batch for mark in marks}
        if len(rows) != 1 or not (gate.proven or self._hides(gate, marks - of_keys, rows.pop())):
            return marks
        self._weights |= gate.weights
        return marks - of_keys

    def weighs_no_padding(self, tensor: Tensor) -> bool:
        return tensor in self._weights

    def hides_keys(self, layer: Node) -> bool:
        """Any such node that was read has been expanded."""
        return False

    def bias_hides(self, scope: Scope, bias_bhst: Tensor) -> bool:
        """Whether a bias lets each unpadded query see some key, and no padded one."""

        def holds(probe: Probe[set[int]], step: Step) -> bool:
            seen_bhst = ~(probe.run(step)[0] <= HIDDEN)
            wrong_bhst = (seen_bhst & (step.mask == 0)[:, None, None]) | ~seen_bhst.any(axis=-1, keepdims=True)
            return not (wrong_bhst & step.valid[:, None, :, None]).any()

        if (self._facts[bias_bhst].shape or ())[2:] != (self._facts.signature.new, self._facts.signature.total):
            return False
        key = fingerprint_of(self._evaluator, scope, [bias_bhst])
        if key not in self._answers:
            what = f"'{bias_bhst.name}' as hiding the padding"
            self._answers[key] = self._always(what, LANDMARKS, scope, bias_bhst, [], holds)
        return self._answers[key]

    def _hides(self, gate: Gate, of_queries: frozenset[Mark], rows: Place | None) -> bool:
        """Whether each unpadded query sees some key, and no padded one."""
        dims = gate.dims
        last = len(dims) - 1
        keys = Mark(Span.LATEST, rows, Place(last, 1, dims[last]))
        queries = next(iter(of_queries), Mark(Span.LATEST, rows, Place(last - 1, 1, self._facts.signature.new)))
        if len(of_queries) > 1 or queries.span is not Span.LATEST:
            return False

        def holds(probe: Probe[set[int]], step: Step) -> bool:
            zeros = np.zeros(step.shape(self._facts.seen_from(gate.scope, gate.unbiased).dims), np.float32)
            (bias,) = probe.run(step, {gate.unbiased: zeros})
            seen = ~(bias <= HIDDEN)
            wrong = (seen & _padding(keys, dims, step)) | ~seen.any(axis=-1, keepdims=True)
            return not (wrong & ~_padding(queries, dims, step)).any()

        key = (fingerprint_of(self._evaluator, gate.scope, [gate.biased], [gate.unbiased]), keys, queries, dims)
        if key not in self._answers:
            what = f"'{gate.biased.name}' as hiding the padding"
            self._answers[key] = self._always(what, LANDMARKS, gate.scope, gate.biased, [gate.unbiased], holds)
        return self._answers[key]

    def _always(
        self, what: str, audit: Audit[set[int]], scope: Scope, tensor: Tensor, free: list[Tensor], holds: _Test
    ) -> bool:
        with attempt(what) as outcome:
            probe = Probe(self._evaluator, audit, scope, [tensor], free)
            steps = [*self._evaluator.padded_steps(_SIZES), *self._far_steps(probe.proof)]
            padded = [step for step in steps if not step.mask.all()]
            padded += self._with_short_caches(padded)
            answers = at_runnable_steps(what, padded, functools.partial(holds, probe))
            if not answers or not all(answers):
                raise Refuse(Code.PADDING_LEAK, "some padding gets through")
        return outcome.refused is None

    def _with_short_caches(self, steps: list[Step]) -> list[Step]:
        """A trimmed cache has fewer tokens than the mask, and some exports then read the wrong columns."""
        trimmed = self._facts.signature.of_kind(StateKind.TRIMMED)
        names = {name for state in trimmed for name in lengths_in(state.length or 0)}
        return [
            replace(step, lengths={**step.lengths, **dict.fromkeys(names, step.past // 2)}) for step in steps if names
        ]

    def _far_steps(self, landmarks: set[int]) -> list[Step]:
        """Just past each length at which the cut might change, with the padding both early and late."""
        steps = []
        for landmark in sorted(each for each in landmarks if each < MAX_POSITIONS)[-_MAX_LANDMARKS:]:
            plain = self._evaluator.step(1, _AROUND_LANDMARK, landmark)
            for parity in (0, 1):
                step = Step.of(plain.mask * (np.arange(plain.total) % 2 == parity), plain.new)
                steps.append(replace(step, lengths=plain.lengths))
        return steps


def _padding(mark: Mark, dims: Shape, step: Step) -> Array:
    """Which elements of a tensor belong to padded tokens, as an array that broadcasts to its shape."""
    rows = _entries(mark.batch, dims, step)
    slots = _entries(mark.token, dims, step)
    count = step.size(mark.token.size) if mark.token else 1
    if count > step.total:
        raise Refuse(Code.PADDING_LEAK, "it has more tokens than the mask")
    return np.asarray(step.mask[rows, step.total - count + slots] == 0)


def _entries(place: Place | None, dims: Shape, step: Step) -> Array:
    if place is None:
        return np.zeros((), np.int64)
    if dims[place.axis] is None:
        raise Refuse(Code.PADDING_LEAK, "its shape cannot be derived")
    entries = np.arange(step.size(dims[place.axis])) // step.size(place.stride) % step.size(place.size)
    return entries.reshape(-1, *[1] * (len(dims) - place.axis - 1))
