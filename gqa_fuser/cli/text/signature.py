"""A model's inputs, as a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gqa_fuser.cli.text.shared import table
from gqa_fuser.report import Input


def signature_lines(signature: Sequence[Input]) -> list[str]:
    """States that are alike share a row."""
    groups: dict[Input, list[str]] = {}
    for each in signature:
        key = replace(each, name="", output=None) if each.role == "state" else each
        groups.setdefault(key, []).append(each.name)
    rows = [(_names(names), _role(each), each.dtype, _shape(each)) for each, names in groups.items()]
    return table([("Input", "Role", "Type", "Shape"), *rows])


def _names(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def _role(entry: Input) -> str:
    remarks = [entry.kind] if entry.kind else []
    if entry.stated:
        remarks.append("stated")
    return f"{entry.role} ({', '.join(remarks)})" if remarks else entry.role


def _shape(entry: Input) -> str:
    return "?" if entry.shape is None else f"[{', '.join(map(str, entry.shape))}]"
