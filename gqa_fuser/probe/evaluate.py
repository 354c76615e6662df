"""Run cuts of a graph in onnxruntime. Equal cuts, as of a model's layers, share one session."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.size import Size
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ort import session
from gqa_fuser.probe.cut import PROBE, Cut, Mode, cut_out, to_model
from gqa_fuser.probe.step import MASK_SIZES, Sizes, Step


class CannotRun(Refuse):
    """onnxruntime rejected a cut, or its inputs."""

    def __init__(self, found: str) -> None:
        super().__init__(Code.LAYOUT, found)


class CannotLoad(CannotRun):
    pass


class Evaluator:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._sessions: dict[int, Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._digests: dict[Tensor, bytes] = {}
        self._checked: set[Hashable] = set()

    def cut(self, scope: Scope, outputs: Sequence[Tensor], free: Collection[Tensor] = (), mode: Mode = PROBE) -> Cut:
        cut = cut_out(self.facts, scope, outputs, free, mode)
        cut.key = self._number(cut.key)
        return cut

    def fingerprint(self, cut: Cut) -> int:
        """Equal for cuts that give equal results, as long as their free tensors are equal.

        Each value is numbered by how it is computed, so copies and repeated subexpressions make no difference.
        """
        numbers: dict[Tensor | None, int] = {None: -1}
        for tensor in (*cut.fixed, *cut.fed):
            info = cut.info(tensor)
            source = info if info.is_known else tensor if tensor.is_input else (info, len(numbers) - len(cut.fixed))
            stored = tensor.constant is not None and not info.is_known
            numbers[tensor] = self._number((info.dtype, self._digest(tensor)) if stored else source)
        for node in cut.nodes:
            inputs = tuple(numbers[tensor] for tensor in (*cut.inputs_of(node), *node.captures))
            recipe = (node.op, node.proto.overload, node.attribute_key(), self.facts[node.output].dtype, inputs)
            for slot, output in enumerate(node.outputs):
                copies = node.op == "Identity"
                numbers.setdefault(output, inputs[0] if copies else self._number((recipe, slot, len(node.outputs))))
        return self._number((cut.scope, cut.mode, *(numbers[tensor] for tensor in cut.outputs)))

    def step(self, scope: Scope, batch: int, new: int, past: int) -> Step:
        """An unpadded step of these sizes, apart from any that the model fixes."""
        signature = self.facts.signature
        sizes: list[tuple[Size, int]] = [(signature.batch, batch), (signature.new, new), (self.facts.past(scope), past)]
        batch, new, past = (max(fixed, 0) if isinstance(fixed, int) else free for fixed, free in sizes)
        Step.plain(1, 1, 0).shape((batch, past + new))
        return Step.plain(max(batch, 1), max(new, 1), past)

    def padded_steps(self, scope: Scope, sizes: Sizes = MASK_SIZES) -> Iterator[Step]:
        """Steps with no padding and, if the model has a mask, with every kind of it."""
        for batch, new, past in sizes:
            plain = self.step(scope, batch, new, past)
            yield plain
            if self.facts.signature.mask:
                yield from plain.paddings()

    def run(self, cut: Cut, step: Step, given: Mapping[Tensor, Array] | None = None) -> list[Array]:
        try:
            return list(self.session(cut).run(None, self.feeds(cut, step, given or {})))
        except session.FAILURES as error:
            raise CannotRun(session.reason(error)) from error

    def session(self, cut: Cut) -> Any:
        assert isinstance(cut.key, int)
        if cut.key not in self._sessions:
            try:
                self._sessions[cut.key] = session.small_session(to_model(cut))
            except session.FAILURES as error:
                raise CannotLoad(session.reason(error)) from error
        return self._sessions[cut.key]

    def feeds(self, cut: Cut, step: Step, given: Mapping[Tensor, Array]) -> dict[str, Array]:
        if (key := (cut.key, step.batch, step.new, step.past, *(a.shape for a in given.values()))) not in self._checked:
            for shape in {self.facts[tensor].shape for tensor in cut.names if tensor.constant is None}:
                step.shape(shape or ())
            self._checked.add(key)
        feeds = {}
        for tensor in cut.fed:
            if not cut.dtype(tensor):
                raise CannotRun(f"the type of '{tensor.name}' is unknown")
            dtype = numpy_type(cut.dtype(tensor))
            if tensor in given:
                value = given[tensor]
            elif tensor.constant is not None:
                if tensor not in cut.loaded:
                    cut.loaded[tensor] = self.constant(tensor).astype(dtype, copy=False)
                value = cut.loaded[tensor]
            elif tensor in self.facts.signature.facts:
                value = step.feed(self.facts.signature, tensor)
            elif (info := cut.info(tensor)).is_known:
                value = np.array([step.size(size) for size in info.items]).reshape(info.dims)
            else:
                raise CannotRun(f"the value of '{tensor.name}' is unknown")
            feeds[cut.names[tensor]] = np.asarray(value, dtype, order="C")
        return feeds

    def constant(self, tensor: Tensor) -> Array:
        assert tensor.constant is not None
        return self.facts.index.model.weights.array(tensor.constant)

    def _digest(self, tensor: Tensor) -> bytes:
        if tensor not in self._digests:
            array = self.constant(tensor)
            self._digests[tensor] = hashlib.sha256(repr(array.shape).encode() + array.tobytes()).digest()
        return self._digests[tensor]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
