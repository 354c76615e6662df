"""Run cuts of a graph in onnxruntime. Equal cuts, as of a model's layers, share one session."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import lengths_in
from gqa_fuser.analysis.size import Expr, Size, constant_term
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.probe import evidence
from gqa_fuser.probe.cut import PROBE, Cut, Mode, cut_out, output_name, to_model
from gqa_fuser.probe.step import MASK_SIZES, Sizes, Step, checked_shape
from gqa_fuser.runtime.session import CannotRun, Session, small_session


class Evaluator:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.past: Size | None = None  # see `for_past`
        self.is_guarded = False  # see `for_guarded`
        self.last_run: evidence.Run | None = None  # kept only if someone wants the evidence
        self._sessions: dict[Hashable, Session] = {}
        self._numbers: dict[Hashable, int] = {}
        self._digests: dict[Tensor, bytes] = {}
        self._checked: set[Hashable] = set()

    @cached_property
    def cache_shapes(self) -> dict[Tensor, Tensor]:
        """The outputs of Shape nodes on whole caches, each with its cache."""
        readers = ((node, cache) for cache in self.facts.signature.caches for node in cache.consumers)
        return {node.output: cache for node, cache in readers if node.op == "Shape" and not node.proto.attribute}

    def for_past(self, past: Size) -> Evaluator:
        """An evaluator for the layers whose cache has that length. A step says nothing of any other cache's length, so
        it will not run a cut that depends on one.
        """
        view = copy.copy(self)
        view.past = past
        return view

    def for_guarded(self) -> Evaluator:
        """An evaluator that runs a cut whichever caches it depends on.

        That proves nothing, so the cut has to stay in the model.
        """
        view = copy.copy(self)
        view.is_guarded = True
        return view

    def unaudited_cut(
        self, scope: Scope, outputs: Sequence[Tensor], free: Collection[Tensor] = (), mode: Mode = PROBE
    ) -> Cut:
        """Make a cut for verification, a table or a fingerprint.

        A run proves nothing, so a recogniser uses an `audited.Probe` instead.
        """
        cut = cut_out(self.facts, scope, outputs, free, mode)
        cut.key = self._number(cut.key)
        return cut

    def fingerprint(self, cut: Cut) -> int:
        """A number that is equal for cuts that give equal results, as long as their free tensors are equal.

        Each value is numbered by how it is computed, so copies and repeated subexpressions make no difference.
        """
        numbers: dict[Tensor | None, int] = {None: -1}
        for tensor in cut.fixed:
            numbers[tensor] = self._number(cut.info(tensor))
        for position, tensor in enumerate(cut.fed):
            numbers[tensor] = self._number(self._source(cut, tensor, position))
        for node in cut.nodes:
            inputs = tuple(numbers[tensor] for tensor in (*cut.inputs_of(node), *node.implicit_inputs))
            if node.op == "Identity":
                numbers.setdefault(node.output, inputs[0])
                continue
            recipe = (node.op, node.proto.overload, node.attribute_key(), self.facts[node.output].dtype, inputs)
            for slot, output in enumerate(node.outputs):
                numbers.setdefault(output, self._number((recipe, slot, len(node.outputs))))
        return self._number((cut.scope, cut.mode, *(numbers[tensor] for tensor in cut.outputs)))

    def _source(self, cut: Cut, tensor: Tensor, position: int) -> Hashable:
        """What identifies the values of a fed tensor."""
        info = cut.info(tensor)
        if info.is_known:
            return info
        if tensor.constant is not None:
            return info.dtype, self._digest(tensor)
        return tensor if tensor.is_input else (info, position)

    def step(self, batch: int, new: int, past: int) -> Step:
        """An unpadded step of these sizes, apart from any that the model fixes."""
        signature = self.facts.signature
        batch = max(_fixed_or(signature.batch, batch), 1)
        new = max(_fixed_or(signature.new, new), 1) + constant_term(signature.front)
        past = _fixed_or(signature.past if self.past is None else self.past, past)
        checked_shape((batch, past + new))
        return Step.plain(batch, new, past).sized(signature, {})

    def padded_steps(self, sizes: Sizes = MASK_SIZES) -> Iterator[Step]:
        """Steps with no padding and, if the model has a mask, with every kind of it."""
        for batch, new, past in sizes:
            plain = self.step(batch, new, past)
            yield plain
            if self.facts.signature.mask:
                yield from plain.paddings()

    def run(self, cut: Cut, step: Step, given: Mapping[Tensor, Array] | None = None) -> list[Array]:
        feeds = self._feeds(cut, step, given or {})
        return self._session(cut).run(feeds)

    def run_in_place(self, cut: Cut, step: Step, given: Mapping[Tensor, Array], pasts: Sequence[Tensor]) -> Array:
        """Run a cut and return its first output. Each later one is written into the memory of one of `pasts`."""
        feeds = self._feeds(cut, step, given)
        shared = {output_name(position): cut.names[past] for position, past in enumerate(pasts, start=1)}
        return self._session(cut).run_in_place(feeds, [output_name(0)], shared)[0]

    def _session(self, cut: Cut) -> Session:
        if cut.key not in self._sessions:
            self._sessions[cut.key] = small_session(to_model(cut))
        return self._sessions[cut.key]

    def _feeds(self, cut: Cut, step: Step, given: Mapping[Tensor, Array]) -> dict[str, Array]:
        step = step.sized(self.facts.signature, {tensor.name: array for tensor, array in given.items()})
        self._check_sizes(cut, step, given)
        feeds = {}
        for tensor, name, dtype in cut.inputs:
            if dtype is None:
                raise CannotRun(f"the type of '{tensor.name}' is unknown")
            value = given[tensor] if tensor in given else self._value(cut, step, tensor)
            feeds[name] = np.asarray(value, dtype, order="C")
        if evidence.is_wanted():
            self.last_run = evidence.Run(cut, feeds)
        return feeds

    def _check_sizes(self, cut: Cut, step: Step, given: Mapping[Tensor, Array]) -> None:
        """Raise before onnxruntime would make a tensor over the limit."""
        key = (cut.key, step.batch, step.new, step.past, *[array.shape for array in given.values()])
        if key in self._checked:
            return
        for shape in {self.facts[tensor].shape for tensor in cut.names if tensor.weight is None}:
            step.shape(shape or ())
        self._checked.add(key)

    def _value(self, cut: Cut, step: Step, tensor: Tensor) -> Array:
        if tensor.weight is not None:
            if tensor not in cut.loaded:
                stored = self.facts.index.model.weights.array(tensor.weight)
                cut.loaded[tensor] = stored.astype(numpy_type(cut.dtype(tensor)), copy=False)
            return cut.loaded[tensor]
        info = cut.info(tensor)
        self._require_own_length(cut, tensor)
        if tensor in self.facts.signature.roles:
            return step.feed(self.facts, tensor)
        if not info.is_known:
            raise CannotRun(f"the value of '{tensor.name}' is unknown")
        return np.array([step.size(size) for size in info.items]).reshape(info.dims)

    def _require_own_length(self, cut: Cut, tensor: Tensor) -> None:
        if self.past is None or self.is_guarded:
            return
        if tensor is self.facts.signature.mask and self.facts.past(cut.scope) != self.past:
            raise CannotRun(f"the mask '{tensor.name}' belongs to another cache")
        for size in cut.info(tensor).values or ():
            if isinstance(size, Expr) and lengths_in(size) - lengths_in(self.past):
                raise CannotRun(f"'{tensor.name}' depends on the length of another cache")

    def constant(self, tensor: Tensor) -> Array:
        assert tensor.constant is not None
        return self.facts.index.model.weights.array(tensor.constant)

    def _digest(self, tensor: Tensor) -> bytes:
        if tensor not in self._digests:
            array = self.constant(tensor)
            data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            self._digests[tensor] = hashlib.sha256(repr(array.shape).encode() + data).digest()
        return self._digests[tensor]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _fixed_or(size: Size, number: int) -> int:
    return max(size, 0) if isinstance(size, int) else number
