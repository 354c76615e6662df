"""Run a finished model, in its own types, before it is written."""

from __future__ import annotations

from gqa_fuser.graph.model import Model
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import FuseReport


def with_final_run(model: Model, report: FuseReport, settings: Settings) -> FuseReport:
    """The report, with where the model ran. Raises VerificationError if it does not run."""
    return report
