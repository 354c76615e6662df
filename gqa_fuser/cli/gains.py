"""`fuse --bench`: the input beside the output."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import gqa_fuser
from gqa_fuser.errors import GqaFuserError
from gqa_fuser.options import Options, Progress
from gqa_fuser.report import FuseReport

_ROUNDS = 5
_RAGGED_ROWS = 8


def with_gains(report: FuseReport, source: Path, options: Options, progress: Progress | None) -> FuseReport:
    """On the target's provider. The output is written already, so what cannot be timed is only a warning."""
    written = report.folder or report.output
    if written is None:
        return report
    provider = next(target.provider for target in gqa_fuser.targets().targets if target.name == report.target)
    try:
        timed = gqa_fuser.bench(
            [source, written],
            rounds=_ROUNDS,
            provider=provider or "cpu",
            progress=progress,
            only=options.only if report.folder else (),
            batch=_RAGGED_ROWS if options.skip_padding else (),
        )
    except GqaFuserError as error:
        return replace(report, warnings=(*report.warnings, f"Nothing was timed. {error}"))
    return replace(report, bench=timed)
