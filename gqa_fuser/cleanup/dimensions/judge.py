"""Whether one declared dimension is true of the derived size, and what should stand in its place."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import sympy

from gqa_fuser.analysis.signature import PAST
from gqa_fuser.analysis.size import Size
from gqa_fuser.cleanup.dimensions.algebra import compare, to_sympy
from gqa_fuser.cleanup.dimensions.names import Names
from gqa_fuser.cleanup.dimensions.parse import Expression, name, parse, show
from gqa_fuser.report import DimFinding

Declaration = int | str | None
Severity = Literal["false", "unknown", "note"]


@dataclass(frozen=True)
class Verdict:
    repaired: Declaration
    finding: DimFinding | None = None
    is_minor: bool = False  # the finding is only worth reporting for an input or output of the model


def new_finding(severity: Severity, declared: str, actual: str | None, message: str) -> DimFinding:
    """A finding that has no tensors and no axis yet."""
    return DimFinding(severity, (), None, declared, actual, message)


def judge(names: Names, text: Declaration, size: Size | None, no_past: bool) -> Verdict:
    """A name that has no meaning yet gets this size as its meaning. `no_past` is for a branch without a cache."""
    if size is None:
        return _underived(names, text)
    actual = to_sympy(size)
    proper = size if isinstance(size, int) else names.spell(actual)
    if text is None:
        return _note("?", proper, "left open")
    declared = parse(str(text))
    if declared.is_Symbol:
        names.meaning.setdefault(declared, actual)
    if not declared.free_symbols <= set(names.meaning):
        return _note(text, proper, "uses a name that no input defines")

    outcome = _compare(names, declared, actual, no_past)
    if isinstance(outcome, dict):
        return _false(names, text, proper, outcome)
    if outcome is None:
        finding = new_finding("unknown", str(text), str(proper), "they agree at every size tried, unproven")
        return Verdict(proper, finding)
    return _true(names, text, proper, actual)


def _compare(names: Names, declared: Expression, actual: Expression, no_past: bool) -> bool | dict[str, int] | None:
    """As `compare`, with each name read as the size that it stands for, and with the sizes that are fixed."""
    given = dict(names.fixed)
    if no_past:
        given[name(PAST)] = sympy.Integer(0)
    meant = declared.xreplace(names.meaning)
    return compare(meant.xreplace(given), actual.xreplace(given))


def _underived(names: Names, text: Declaration) -> Verdict:
    """Without a size to compare it with, a declaration can only have its names brought up to date."""
    if text is None:
        return Verdict(None)
    declared = parse(str(text))
    respelled = names.respell(declared)
    repaired = text if respelled == declared else show(respelled)
    finding = new_finding("unknown", str(text), None, "the size cannot be derived from the graph")
    return Verdict(repaired, finding, is_minor=True)


def _false(names: Names, text: int | str, proper: int | str, differ_at: dict[str, int]) -> Verdict:
    declared = parse(str(text))
    if declared.is_Symbol:
        message = f"'{text}' already stands for {names.spell(names.meaning[declared])}, but here it is {proper}"
    else:
        message = f"declared as {text}, but it is {proper}"
    example = {names.spell(name(symbol)): value for symbol, value in differ_at.items()}
    finding = new_finding("false", str(text), str(proper), message)
    return Verdict(proper, replace(finding, example=example or None))


def _true(names: Names, text: int | str, proper: int | str, actual: Expression) -> Verdict:
    if isinstance(text, int):
        return Verdict(text)
    if isinstance(proper, int):
        return _note(text, proper, "a fixed size written as text")
    if names.is_proper(text, actual):
        return Verdict(text)
    return _note(text, proper, "true, but not the usual name")


def _note(text: int | str, proper: int | str, message: str) -> Verdict:
    return Verdict(proper, new_finding("note", str(text), str(proper), message), is_minor=True)
