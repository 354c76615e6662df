"""What a pass is, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

from gqa_fuser.analysis.derive import derive, derive_rewritten
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import Caller
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.model import Model
from gqa_fuser.options import Options, Progress
from gqa_fuser.report import FuseReport, PassReport


class CannotCapture(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"--graph-capture cannot be used: {reason}.")
        self.reason = reason


class Decoder:
    """A model, and the analysis of it, which the pass that made it and the pass that takes it share."""

    def __init__(self, model: Model, analyse: Callable[[Model], Facts]) -> None:
        self.model = model
        self._analyse = analyse

    @staticmethod
    def given(model: Model, roles: Mapping[str, str]) -> Decoder:
        return Decoder(model, partial(derive, stated=roles))

    def afresh(self) -> Decoder:
        """A pass adds to the analysis, so a second try needs its own."""
        return Decoder(self.model, self._analyse)

    def rewritten_as(self, model: Model) -> Decoder:
        """A pass keeps the model's inputs and outputs, so the signature carries over."""
        return Decoder(model, partial(derive_rewritten, before=self.facts))

    @cached_property
    def facts(self) -> Facts:
        return self._analyse(self.model)


@dataclass(frozen=True)
class Request:
    options: Options
    caller: Caller
    config: Config
    progress: Progress
    writes: bool = True  # False for `inspect`


class Pass(ABC):
    """One rewrite of one graph: find, rewrite, check, report. Making a pass finds, and changes no model."""

    name: ClassVar[str]

    def __init__(self, subject: Decoder, request: Request) -> None:
        self.subject = subject
        self.request = request

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        """Asked before any model is read, so this is where options that cannot be honoured raise UsageError."""
        return True

    @classmethod
    def applies_to(cls, model: Model, request: Request) -> bool:
        """Asked of the model that the pass before has written."""
        return True

    @property
    def stops(self) -> bool:
        """Whether what it found means that nothing is to be written."""
        return False

    @abstractmethod
    def rewrite(self) -> Model:
        """A new model. The subject's stays as it is."""

    @abstractmethod
    def check(self, rewritten: Decoder) -> None:
        """Raise VerificationError unless the new model computes what it should."""

    def summary(self) -> tuple[str, ...]:
        """Sentences for the user on what changed."""
        return ()

    def report(self, report: FuseReport) -> FuseReport:
        """The report so far, with this pass's part."""
        return replace(report, passes=(*report.passes, PassReport(self.name, self.summary())))
