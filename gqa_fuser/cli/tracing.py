"""--verbose prints the package's log, and --debug saves the subgraph on which a layer was refused or failed."""

from __future__ import annotations

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gqa_fuser.text.formatting import printable

_PACKAGE = "gqa_fuser"
_EVIDENCE = "gqa_fuser.probe.evidence"
_MOST_CUTS = 4  # a model's layers tend to fail alike, and each subgraph may hold a layer's weights


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


class _CutSaver(logging.Handler):
    """Writes the files that come with a log record, a subgraph and its inputs, to a temporary folder."""

    def __init__(self) -> None:
        super().__init__()
        self._saved = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._saved == _MOST_CUTS:
            return
        self._saved += 1
        folder = Path(tempfile.mkdtemp(prefix="gqa-fuser-cut-"))
        reason = printable(record.getMessage())
        (folder / "reason.txt").write_text(f"{reason}\n", encoding="utf-8")
        for name, content in vars(record)["files"]().items():
            (folder / name).write_bytes(content)
        print(f"{reason} The last subgraph that was run is in {folder}", file=sys.stderr)


@contextmanager
def traced(verbose: bool, saves_cuts: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if verbose:
            stack.enter_context(_listening(_PACKAGE, _Printer()))
        if saves_cuts:
            stack.enter_context(_listening(_EVIDENCE, _CutSaver()))
        yield


@contextmanager
def _listening(name: str, handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
