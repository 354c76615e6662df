"""The value that goes from pass to pass: a graph, its analysis, its lifted layers, and the report so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from gqa_fuser.analysis.derive import derive, derive_rewritten
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.fusion import Fusion
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import FuseReport, Refusal
from gqa_fuser.verification.rewrite_check import EarlyRun

T = TypeVar("T")
_NO_REPORT = FuseReport("", (), 0, None, None, None, None, False, (), (), ())


class Analysis:
    """A model with what is known of it. Nothing is computed until a pass asks for it, and nothing twice."""

    def __init__(self, model: Model, analyse: Callable[[Model], Facts]) -> None:
        self.model = model
        self.analyse = analyse
        self._results: dict[type, Any] = {}

    @cached_property
    def facts(self) -> Facts:
        return self.analyse(self.model)

    def shared(self, kind: type[T], compute: Callable[[], T]) -> T:
        """The model's one result of this type, such as its calibration, which several passes use."""
        if kind not in self._results:
            self._results[kind] = compute()
        result: T = self._results[kind]
        return result

    def forget(self, kind: type) -> None:
        """Free the shared result of this type."""
        self._results.pop(kind, None)


@dataclass(frozen=True)
class CacheQuantization:
    """How a model's KV cache is quantized."""

    bits: int
    scales: Mapping[str, Array]  # by the name of the past, [KV heads, head size]


@dataclass(frozen=True)
class Origin:
    """The input of a run, before any pass."""

    reference: Analysis  # without what an earlier run added for its caller and its runtime. The result must match it
    cache: CacheQuantization | None  # if the input had a quantized cache, which the reference lacks


@dataclass(frozen=True)
class Decoder:
    """A graph on its way through the passes. It may have no attention layers, and may be an encoder."""

    analysis: Analysis
    origin: Origin | None = None  # set when the model is read back
    layers: Mapping[Node, AttentionBlock | Refusal] = field(default_factory=dict)  # lifted, and not yet lowered
    blocks: tuple[AttentionBlock, ...] = ()  # the layers that are fused, as the input had them
    exact: Analysis | None = None  # the model before the first lossy pass, once there has been one
    all_tokens: Analysis | None = None  # the model before its last token was selected, if a pass has done that
    is_changed: bool = False  # some pass has changed how a value is computed
    report: FuseReport = _NO_REPORT
    refusal: FuseReport | None = None  # if no layer fuses: the report to give should the other passes not apply either
    early_run: EarlyRun | None = None  # of the reference, for the comparison of the whole models

    @staticmethod
    def given(model: Model, roles: Mapping[str, str]) -> Decoder:
        """`roles` are those that the user has stated, by the input's name."""
        return Decoder(Analysis(model, partial(derive, stated=roles)))

    @property
    def model(self) -> Model:
        return self.analysis.model

    @property
    def facts(self) -> Facts:
        return self.analysis.facts

    @property
    def evaluator(self) -> Evaluator:
        """Runs cuts of this model. Lifting and lowering share its sessions."""
        return self.analysis.shared(Evaluator, lambda: Evaluator(self.facts))

    @property
    def fusion(self) -> Fusion:
        """The model's annotations: its fused layers and their forms, its restrictions and its token moves."""
        return self.model.fusion or Fusion()

    @property
    def reference(self) -> Analysis:
        return self.origin.reference if self.origin else self.analysis

    def close(self) -> None:
        """Stop any work that goes on in the background."""
        if self.early_run:
            self.early_run.close()

    def afresh(self) -> Decoder:
        """The same model with a new analysis. Lifting adds to an analysis, so a second run needs its own."""
        return Decoder(Analysis(self.model, self.analysis.analyse))

    def rewritten_as(self, model: Model) -> Decoder:
        """For a rewrite that keeps the model's inputs and outputs, so that the signature carries over."""
        if model is self.model:
            return self
        self.analysis.forget(Evaluator)  # whose sessions the reference would otherwise keep to the end
        return replace(self, analysis=Analysis(model, partial(derive_rewritten, before=self.facts)), layers={})

    def reread_as(self, model: Model, roles: Mapping[str, str]) -> Decoder:
        """For a rewrite that may have changed the types or shapes of the interface."""
        if model is self.model:
            return self
        return replace(self, analysis=Decoder.given(model, roles).analysis, layers={})

    def reporting(self, **changes: Any) -> Decoder:
        """The same decoder with these fields of its report changed."""
        return replace(self, report=replace(self.report, **changes))
