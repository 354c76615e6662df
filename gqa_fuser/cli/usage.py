"""With --json, what the argument parser rejects is printed as every other error is."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from gqa_fuser.cli.running import print_failure
from gqa_fuser.cli.text import printable
from gqa_fuser.errors import UsageError

# It is click's class in some releases of typer, and a private one in others.
_ParserError: Any = next(kind for kind in typer.BadParameter.__mro__ if kind.__name__ == "UsageError")
_AS_JSON = "gqa_fuser.as_json"


class Commands(TyperGroup):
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
            print_failure(context.invoked_subcommand, UsageError.__name__, printable(error.format_message()))
        raise
