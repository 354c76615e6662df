"""What a pass is, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from gqa_fuser.facts.derive import derive
from gqa_fuser.facts.inference import Facts
from gqa_fuser.files.config import Config
from gqa_fuser.graph.model import Model
from gqa_fuser.options import Options, Progress
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import FuseReport, PassReport


class Subject:
    """A model, and the analysis of it, which the pass that made it and the pass that takes it share.

    `roles` are those that the user stated. A fused model has them in its record.
    """

    def __init__(self, model: Model, roles: Mapping[str, str] | None = None) -> None:
        self.model = model
        self._roles = roles

    @cached_property
    def facts(self) -> Facts:
        return derive(self.model, self._roles)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.facts)


@dataclass(frozen=True)
class Request:
    options: Options
    config: Config
    progress: Progress
    writes: bool = True  # False for `inspect`


class Pass(ABC):
    """One rewrite of one graph: find, rewrite, check, report. Making a pass finds, and changes no model."""

    name: ClassVar[str]

    def __init__(self, subject: Subject, request: Request) -> None:
        self.subject = subject
        self.request = request

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        """Asked before any model is read, so this is where options that cannot be honoured raise UsageError."""
        return True

    @property
    def stops(self) -> bool:
        """Whether what it found means that nothing is to be written."""
        return False

    @abstractmethod
    def rewrite(self) -> Model:
        """A new model. The subject's stays as it is."""

    @abstractmethod
    def check(self, rewritten: Subject) -> None:
        """Raise VerificationError unless the new model computes what it should."""

    def summary(self) -> tuple[str, ...]:
        """Sentences for the user on what changed."""
        return ()

    def report(self, report: FuseReport) -> FuseReport:
        """The report so far, with this pass's part."""
        return replace(report, passes=(*report.passes, PassReport(self.name, self.summary())))
