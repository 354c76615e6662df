"""What every command shares: a progress bar, printing the report, and one message and exit code for any failure."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from gqa_fuser.cli.tracing import traced
from gqa_fuser.errors import GqaFuserError, UsageError
from gqa_fuser.options import Progress
from gqa_fuser.report import SCHEMA_VERSION
from gqa_fuser.text.formatting import printable

# The parser's error is click's class in some releases of typer, and a private one in others.
_ParserError: Any = next(kind for kind in typer.BadParameter.__mro__ if kind.__name__ == "UsageError")
_AS_JSON = "gqa_fuser.as_json"


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    WRONG_USAGE = 2
    FINDINGS = 3
    INTERRUPTED = 130


def finish(report: Any, as_json: bool, code: Exit, details: Iterable[str] | None = None) -> NoReturn:
    """Print the report and exit. Any `details` are printed in place of its summary."""
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print(report if details is None else "\n".join(details))
    raise typer.Exit(code)


@contextmanager
def running(context: typer.Context, as_json: bool, debug: bool, verbose: bool = False) -> Iterator[Progress | None]:
    """Show progress while a command works, and turn any exception into a message and an exit code."""
    debug = debug or bool(context.obj)
    try:
        with traced(verbose, saves_cuts=debug), _progress_bar(wanted=not verbose) as progress:
            yield progress
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        message = printable(_explain(error))
        if as_json:
            _print_failure(context.info_name, type(error).__name__, message)
        print(f"Error: {message}", file=sys.stderr)
        raise typer.Exit(_exit_code(error)) from None


def _print_failure(command: str | None, kind: str, message: str) -> None:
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


class Commands(TyperGroup):
    """With --json, this prints what the argument parser rejects as JSON, like every other error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_AS_JSON] = "--json" in itertools.takewhile(lambda word: word != "--", args)
        with _reported(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reported(ctx):
            return super().invoke(ctx)


@contextmanager
def _reported(context: Any) -> Iterator[None]:
    try:
        yield
    except _ParserError as error:
        if context.meta[_AS_JSON]:
            _print_failure(context.invoked_subcommand, UsageError.__name__, printable(error.format_message()))
        raise
