"""The pass for norms and activations."""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.cleanup.norms.find import Activation, find_functions
from gqa_fuser.cleanup.norms.operators import NormWriter, Replaced
from gqa_fuser.decompositions.decompose import require_editable
from gqa_fuser.decompositions.inlining import DECOMPOSITIONS, InlinedDecomposition
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS, SKIP_RMS_NORM
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.report import FuseReport
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.releases import OLDEST, parse_version
from gqa_fuser.runtime.targets import Feature

_GELU = MS + "Gelu"  # it has no bfloat16 kernel
_ACTIVATIONS = {_GELU, MS + "FastGelu", MS + "QuickGelu"}
_MAGNITUDES = (1e-3, 1, 30)  # from data that an epsilon dominates to data at which a curve is flat
_TOLERANCE = 1e-5


class NormsPass(Rewrite):
    """It also runs under --no-lean, to spell out what an earlier run wrote for a target that could compute it."""

    name = "lean"

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        options = settings.options
        own = decoder.facts.fusion
        # Unless a release is named, leave out what would narrow the range of releases that run the model.
        release = options.ort_version or (own and own.oldest_onnxruntime)
        self._kernel = Kernel(settings.kernel.target, parse_version(release) if release else OLDEST)
        self._half_type = settings.half_type
        self._was_lean = bool(own and own.lean)
        self._used = decoder.facts.index.used()
        self._replaced: list[Replaced] = []

    def rewrite(self) -> Model:
        facts = self.decoder.facts
        index = facts.index
        additions = {}
        for number, scope in enumerate(index.main.walk()):
            b = Builder(index.model.opset, index.names, f"gqa_fuser/lean_{number}")
            with attempt("norms and activations as operators"):
                require_editable(scope)
                self._spell_out(b, scope)
                self._fuse(b, scope)
            if b.taken_over:
                additions[scope] = b.finish()
        if not additions:
            return self.decoder.model
        return splice(index, additions).annotated(lean=True)

    def _has_kernel(self, op: str, dtype: int) -> bool:
        if dtype == TensorProto.FLOAT:
            dtype = self._half_type or dtype
        if op == SKIP_RMS_NORM:
            return self._kernel.can(Feature.HALF_SKIP_NORM if dtype in HALVES else Feature.SKIP_NORM)
        return self._kernel.can(Feature.ACTIVATIONS) and (op, dtype) != (_GELU, TensorProto.BFLOAT16)

    def _spell_out(self, b: Builder, scope: Scope) -> None:
        facts = self.decoder.facts
        inputs = StepInputs(b, facts, scope, facts.past(scope), from_mask=False)
        for node in scope.leaves() if self._was_lean else ():
            if node.op in {SKIP_RMS_NORM, *_ACTIVATIONS} and not self._has_kernel(node.op, facts[node.output].dtype):
                DECOMPOSITIONS[node.op](InlinedDecomposition(inputs, node, _read_outputs(node)))

    def _fuse(self, b: Builder, scope: Scope) -> None:
        facts = self.decoder.facts
        writer = NormWriter(facts, b, becomes_half=self._half_type is not None)
        for found in find_functions(facts, scope, self._used) if self.settings.options.lean else ():
            op = found.function.op if isinstance(found.function, Activation) else SKIP_RMS_NORM
            if self._has_kernel(op, facts[found.source].dtype) and (replaced := writer.write(found)):
                self._replaced.append(replaced)

    def check(self, rewritten: Decoder) -> None:
        """The old and the new nodes of each, on random values."""
        if not self._replaced:
            return
        before = Evaluator(self.decoder.facts)
        after = Evaluator(rewritten.facts)
        scopes = {scope.path: scope for scope in rewritten.facts.index.main.walk()}
        step = before.step(2, 3, 0)
        random_inputs = functools.cache(_random_inputs)
        for replaced in self._replaced:
            scope = replaced.outputs[0].scope
            values = random_inputs(tuple(step.shape(before.facts[tensor].dims) for tensor in replaced.inputs))
            expected = _results(before, scope, replaced, step, values)
            found = _results(after, scopes[scope.path], replaced, step, values)
            if not all(map(_agree, expected, found)):
                raise VerificationError(
                    f"The operator for '{replaced.outputs[0].name}' does not compute what its nodes did. Nothing was "
                    "written. Pass --no-lean, and report this as a fault in gqa-fuser."
                )

    def summary(self) -> tuple[str, ...]:
        norms = sum(each.is_norm for each in self._replaced)
        counts = {"RMS norm": norms, "activation": len(self._replaced) - norms}
        parts = [f"{count} {what}{'s' * (count > 1)}" for what, count in counts.items() if count]
        return (f"Also fused: {', '.join(parts)}",) if parts else ()

    def report(self, report: FuseReport) -> FuseReport:
        return super().report(report) if self.settings.options.lean else report


def _read_outputs(node: Node) -> set[Tensor]:
    return {tensor for tensor in node.outputs if tensor and (tensor.consumers or tensor.is_output)}


def _random_inputs(shapes: tuple[tuple[int, ...], ...]) -> list[list[Array]]:
    random = np.random.default_rng(0)
    return [[random.normal(0, magnitude, shape) for shape in shapes] for magnitude in _MAGNITUDES]


def _results(
    evaluator: Evaluator, scope: Scope, replaced: Replaced, step: Step, values: list[list[Array]]
) -> list[Array]:
    """The tensors are found by their names, in either model."""
    inputs = [scope.lookup(tensor.name) or tensor for tensor in replaced.inputs]
    outputs = [scope.tensors[tensor.name] for tensor in replaced.outputs]
    cut = evaluator.unaudited_cut(scope, outputs, inputs, Mode(faithful=True, widened=True))
    return [result for each in values for result in evaluator.run(cut, step, dict(zip(inputs, each, strict=True)))]


def _agree(expected: Array, found: Array) -> bool:
    atol = _TOLERANCE * np.abs(expected).max()
    if expected.shape != found.shape:
        return False
    is_close = np.isfinite(atol) and (np.abs(found - expected) <= atol).all()  # a quicker test, and a stricter one
    return bool(is_close or np.allclose(found, expected, rtol=_TOLERANCE, atol=atol))
