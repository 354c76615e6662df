"""The command line."""

from gqa_fuser.cli.commands import app, main

__all__ = ["app", "main"]
