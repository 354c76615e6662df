"""What surrounds every command: progress, tracing, and one message and an exit code for any failure."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NoReturn

import typer

from gqa_fuser.cli.text import printable
from gqa_fuser.cli.tracing import traced
from gqa_fuser.errors import GqaFuserError, UsageError
from gqa_fuser.options import Progress
from gqa_fuser.report import SCHEMA_VERSION


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    WRONG_USAGE = 2
    FINDINGS = 3
    INTERRUPTED = 130


def finish(report: Any, lines: Callable[[Any], Iterable[str]], as_json: bool, code: Exit) -> NoReturn:
    print(json.dumps(report.to_dict(), indent=2) if as_json else "\n".join(lines(report)))
    raise typer.Exit(code)


@contextmanager
def running(context: typer.Context, as_json: bool, debug: bool, verbose: bool = False) -> Iterator[Progress | None]:
    debug = debug or bool(context.obj)
    try:
        with traced(verbose, saves_cuts=debug), _progress_bar(wanted=not verbose) as progress:
            yield progress
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        message = printable(_explain(error))
        if as_json:
            print_failure(context.info_name, type(error).__name__, message)
        print(f"Error: {message}", file=sys.stderr)
        raise typer.Exit(_exit_code(error)) from None


def print_failure(command: str | None, kind: str, message: str) -> None:
    error = {"type": kind, "message": message}
    print(json.dumps({"schema_version": SCHEMA_VERSION, "command": command, "ok": False, "error": error}))


def _exit_code(error: BaseException) -> Exit:
    if isinstance(error, UsageError):
        return Exit.WRONG_USAGE
    return Exit.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Exit.FAILED


def _explain(error: BaseException) -> str:
    if isinstance(error, GqaFuserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use a machine with more."
    return f"Unexpected {type(error).__name__}: {error}. This is a fault in gqa-fuser; --debug shows where."


@contextmanager
def _progress_bar(wanted: bool) -> Iterator[Progress | None]:
    if not wanted or not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)
