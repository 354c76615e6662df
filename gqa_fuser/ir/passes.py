"""The one protocol by which the pipeline runs everything that happens to a graph."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from dataclasses import replace
from enum import Enum, auto
from typing import ClassVar

from gqa_fuser.analysis.given_roles import input_roles
from gqa_fuser.emit.shims import without_shims
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Analysis, Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import FuseReport, PassReport


class NothingToWrite(Exception):
    """A pass refuses the graph as a whole. The report says why."""

    def __init__(self, report: FuseReport) -> None:
        super().__init__()
        self.report = report


class NothingToConvert(UsageError):
    """A lossy pass finds nothing of its kind in the graph. For one graph of several, that is no error."""


class Pass(ABC):
    """Takes a decoder and the settings, and gives a new decoder. Making a pass changes no model."""

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        self.decoder = decoder
        self.settings = settings

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return True

    @abstractmethod
    def run(self) -> Decoder:
        """May raise NothingToWrite."""


class Effect(Enum):
    """What a rewrite does to the values that a model computes."""

    NONE = auto()  # each is computed as before: only declarations, repeated nodes or shims change
    EXACT = auto()  # some are computed in another way
    LOSSY = auto()  # they change, and so may the types of the interface


class Rewrite(Pass):
    """A pass that edits the graph. It finds its nodes when it is made, and then rewrites, checks and reports."""

    name: ClassVar[str]
    effect: ClassVar[Effect] = Effect.EXACT

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        if self.effect is Effect.LOSSY and decoder.exact is None:
            # The shims around a cache depend on its type, so they are made again after the lossy passes.
            decoder = decoder.rewritten_as(without_shims(decoder.facts))
            decoder = replace(decoder, exact=decoder.analysis)
        super().__init__(decoder, settings)

    @property
    def exact(self) -> Analysis:
        """The model before any lossy pass."""
        return self.decoder.exact or self.decoder.analysis

    def run(self) -> Decoder:
        before = self.decoder
        model = self.rewrite()
        if 2 * model.node_count < before.model.node_count:
            gc.collect(1)  # a rewrite of that size leaves many cycles behind, whose memory its check can use
        if self.effect is Effect.LOSSY:  # a packed table or a cache of bytes could be taken for something else
            model = model.annotated(inputs=input_roles(self.exact.facts.signature))
            after = before.reread_as(model, self.settings.options.roles)
        else:
            after = before.rewritten_as(model)
        if self.settings.options.verify:
            self.check(after)
        is_changed = self.effect is not Effect.NONE and model.proto is not before.model.proto
        return replace(after, is_changed=before.is_changed or is_changed, report=self.report(before.report))

    @abstractmethod
    def rewrite(self) -> Model:
        """The new model, or the decoder's own if there is nothing to do. The decoder's is never edited."""

    def check(self, rewritten: Decoder) -> None:
        """Raises VerificationError unless the new nodes compute what they should.

        A rewrite with no check of its own relies on the comparison of the whole model, or on the measured loss.
        """

    def summary(self) -> tuple[str, ...]:
        """Sentences for the user on what changed."""
        return ()

    def report(self, report: FuseReport) -> FuseReport:
        """The report so far, with this pass's part."""
        return replace(report, passes=(*report.passes, PassReport(self.name, self.summary())))
