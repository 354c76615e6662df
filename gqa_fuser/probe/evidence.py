"""Hand a cut that failed to whoever listens on this module's logger, as `--debug` does.

The log record has an attribute `files`: a function that gives the content of each file that reproduces the run.
"""

from __future__ import annotations

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.cut import Cut, to_model

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    cut: Cut
    feeds: Mapping[str, Array]


def is_wanted() -> bool:
    return _logger.isEnabledFor(logging.DEBUG)


def offer(reason: str, **runs: Run | None) -> None:
    """Log the runs that led to a failure. Each gives two files: NAME.onnx, the cut, and NAME.npz, its inputs."""
    present = {name: run for name, run in runs.items() if run}

    def files() -> dict[str, bytes]:
        contents = {}
        for name, run in present.items():
            contents[f"{name}.onnx"] = to_model(run.cut)
            contents[f"{name}.npz"] = _archive(run.feeds)
        return contents

    if present:
        _logger.debug("%s", reason, extra={"files": files})


def _archive(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
