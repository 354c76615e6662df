"""What each dimension name stands for, whether a declared dimension is true, and what it is called after repair."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import sympy

from gqa_fuser.analysis.declarations import declared_shape
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import PAST, Signature
from gqa_fuser.analysis.size import Size
from gqa_fuser.cleanup.dimensions.expressions import Expression, compare, is_identifier, name, parse, show, to_sympy
from gqa_fuser.cleanup.dimensions.proven_sizes import Axes
from gqa_fuser.errors import UsageError
from gqa_fuser.report import DimFinding
from gqa_fuser.runtime.attention_ops import ATTENTION

TOTAL = "total_sequence_length"
_MAX_LISTED = 20  # names in an error message; some exporters invent hundreds

Declaration = int | str | None
Severity = Literal["false", "unknown", "note"]


class DimensionNames:
    """The meaning of a model's dimension names, and their spelling after repair.

    A name means the size of the first input axis that has it. Sizes are in the symbols that `Facts` uses.
    """

    def __init__(self, facts: Facts, unsized: Axes) -> None:
        self.meaning: dict[Expression, Expression] = {}
        self.fixed: dict[Expression, Expression] = {}  # symbols whose value follows from an input with a fixed axis
        self._called: dict[Expression, Expression] = {}  # keyed by size
        self._others: dict[Expression, Expression] = {}  # new names for names whose size is not known

        for text, size in _input_axes(facts, unsized):
            self._learn(text, to_sympy(size))
        self.defined = set(self.meaning)
        signature = facts.signature
        if signature.tokens and not signature.caches:
            self.meaning.setdefault(name(PAST), sympy.Integer(0))
        if not _has_attention(facts) or not (signature.tokens or signature.states):
            self._keep_own_names()
        if self._names_the_total(signature):
            self._called[to_sympy(signature.total)] = name(TOTAL)

    def _learn(self, text: int | str | None, size: Expression) -> None:
        """Take in the declaration of one input axis."""
        if isinstance(text, str) and parse(text).is_Symbol:
            self.meaning.setdefault(parse(text), size)
        elif isinstance(text, int):
            open_size = size.xreplace(self.fixed)
            if open_size.free_symbols:
                unknown = min(open_size.free_symbols, key=str)
                self.fixed[unknown] = sympy.expand(text - open_size + unknown)

    def _keep_own_names(self) -> None:
        """Call each size by the first name that the model has for it, which is best if it is not a decoder."""
        for text, size in self.meaning.items():
            if size.is_Symbol:
                self._called.setdefault(size, text)

    def _names_the_total(self, signature: Signature) -> bool:
        """Whether the model has the usual name for past and new tokens together, and needs one."""
        if signature.past == 0 or isinstance(signature.total, int):
            return False
        return bool(self.meaning.get(name(TOTAL)) == to_sympy(signature.total))

    def spell(self, size: Expression) -> str:
        """How a size is declared after repair."""
        if size in self._called:
            return str(self._called[size].name)
        symbols = {old: new for old, new in self._called.items() if old.is_Symbol}
        return show(size.xreplace(symbols))

    def respell(self, declared: Expression) -> Expression:
        """A declaration with each name in it replaced by the one that it has after repair."""
        known = {text: parse(self.spell(size)) for text, size in self.meaning.items() if text in self.defined}
        return declared.xreplace(known | self._others)

    def is_proper(self, text: str, size: Expression) -> bool:
        """Whether a true declaration can stay: it uses the final names, and has spaces around its operators."""
        if text == self.spell(size):
            return True
        declared = parse(text)
        if declared.is_Symbol or not size.free_symbols:
            return False
        is_spaced = sorted(text.split()) == sorted(show(declared).split())
        has_final_names = declared.free_symbols <= self.defined and self.respell(declared) == declared
        return is_spaced and bool(has_final_names)

    def rename(self, renames: Mapping[str, str], present: set[Expression]) -> None:
        """Apply the user's renames. `present` is every name in the model. Raises if two sizes would get one name."""
        spelled = {name(self.spell(size)): size for size in self.meaning.values() if size.free_symbols}
        sizes = spelled | self.meaning  # keyed by name, old or repaired
        chosen: dict[Expression, str] = {}  # keyed by size
        for old, new in renames.items():
            if not is_identifier(new):
                raise UsageError(f"'{new}' cannot stand in an expression. Use letters, digits and underscores.")
            if name(old) in sizes:
                self._rename_size(sizes[name(old)], old, new, chosen)
            elif name(old) in present:
                self._others[name(old)] = name(new)
            else:
                known = sorted(map(str, present | set(spelled)))
                raise UsageError(f"The model has no dimension named '{old}'. It has: {', '.join(known[:_MAX_LISTED])}.")
        self._check_distinct(renames.values(), set(sizes.values()), present - set(sizes))

    def _rename_size(self, size: Expression, old: str, new: str, chosen: dict[Expression, str]) -> None:
        earlier = chosen.setdefault(size, new)
        if earlier != new:
            raise UsageError(f"'{old}' is the size that is also being renamed to '{earlier}'. Choose one name.")
        if size.free_symbols:
            self._called[size] = name(new)

    def _check_distinct(self, new_names: Iterable[str], sizes: set[Expression], unsized: set[Expression]) -> None:
        """Raise if a new name would stand for two sizes. Each of the `unsized` names counts as a size of its own."""
        final = [self.spell(size) for size in sizes if size.free_symbols]
        final += [str(self._others.get(text, text)) for text in unsized]
        for new in new_names:
            if final.count(new) > 1:
                raise UsageError(f"Renaming would give the name '{new}' to two different sizes. Choose another.")


def _input_axes(facts: Facts, unsized: Axes) -> Iterator[tuple[int | str | None, Size]]:
    """The declaration and the size of each input axis. The tokens, the cache and the mask come first."""
    signature = facts.signature
    main = facts.index.main
    declared = {value.name: declared_shape(value) for value in main.proto.input}
    first = [tensor for tensor in (signature.tokens, *signature.caches, signature.mask) if tensor]
    for tensor in dict.fromkeys([*first, *main.inputs]):
        axes = zip(declared[tensor.name] or (), facts[tensor].shape or (), strict=False)
        yield from (pair for axis, pair in enumerate(axes) if (tensor.name, axis) not in unsized)


def _has_attention(facts: Facts) -> bool:
    return any(node.op == "Softmax" or node.op in ATTENTION for node in facts.index.nodes())


@dataclass(frozen=True)
class Verdict:
    """What to write in place of one declared dimension, and what to report about it."""

    repaired: Declaration
    finding: DimFinding | None = None
    is_minor: bool = False  # the finding is only worth reporting for an input or output of the model


def new_finding(severity: Severity, declared: str, actual: str | None, message: str) -> DimFinding:
    """A finding that has no tensors and no axis yet."""
    return DimFinding(severity, (), None, declared, actual, message)


def judge(names: DimensionNames, text: Declaration, size: Size | None, no_past: bool) -> Verdict:
    """Check one declared dimension against the derived size.

    A name that has no meaning yet gets this size as its meaning. `no_past` is set in a branch without a cache.
    """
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


def _compare(
    names: DimensionNames, declared: Expression, actual: Expression, no_past: bool
) -> bool | dict[str, int] | None:
    """Like `compare`, but with each name replaced by the size that it stands for, and fixed sizes filled in."""
    given = dict(names.fixed)
    if no_past:
        given[name(PAST)] = sympy.Integer(0)
    meant = declared.xreplace(names.meaning)
    return compare(meant.xreplace(given), actual.xreplace(given))


def _underived(names: DimensionNames, text: Declaration) -> Verdict:
    """The verdict when the size cannot be derived: only the names in the declaration are brought up to date."""
    if text is None:
        return Verdict(None)
    declared = parse(str(text))
    respelled = names.respell(declared)
    repaired = text if respelled == declared else show(respelled)
    finding = new_finding("unknown", str(text), None, "the size cannot be derived from the graph")
    return Verdict(repaired, finding, is_minor=True)


def _false(names: DimensionNames, text: int | str, proper: int | str, differ_at: dict[str, int]) -> Verdict:
    declared = parse(str(text))
    if declared.is_Symbol:
        message = f"'{text}' already stands for {names.spell(names.meaning[declared])}, but here it is {proper}"
    else:
        message = f"declared as {text}, but it is {proper}"
    example = {names.spell(name(symbol)): value for symbol, value in differ_at.items()}
    finding = new_finding("false", str(text), str(proper), message)
    return Verdict(proper, replace(finding, example=example or None))


def _true(names: DimensionNames, text: int | str, proper: int | str, actual: Expression) -> Verdict:
    if isinstance(text, int):
        return Verdict(text)
    if isinstance(proper, int):
        return _note(text, proper, "a fixed size written as text")
    if names.is_proper(text, actual):
        return Verdict(text)
    return _note(text, proper, "true, but not the usual name")


def _note(text: int | str, proper: int | str, message: str) -> Verdict:
    return Verdict(proper, new_finding("note", str(text), str(proper), message), is_minor=True)
