"""What each name in a model's dimensions stands for, and what each size is called after repair."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import sympy

from gqa_fuser.analysis.declared import declared_shape
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import PAST, Signature
from gqa_fuser.analysis.size import Size
from gqa_fuser.cleanup.dimensions.algebra import to_sympy
from gqa_fuser.cleanup.dimensions.parse import Expression, is_identifier, name, parse, show
from gqa_fuser.cleanup.dimensions.proven import Axes
from gqa_fuser.errors import UsageError
from gqa_fuser.runtime.attention_ops import ATTENTION

TOTAL = "total_sequence_length"
_MAX_LISTED = 20  # names in an error message; some exporters invent hundreds


class Names:
    """A name means the size of the first input axis that has it. Sizes are in the symbols that `Facts` uses."""

    def __init__(self, facts: Facts, unsized: Axes) -> None:
        self.meaning: dict[Expression, Expression] = {}
        self.fixed: dict[Expression, Expression] = {}  # follows from inputs that fix an axis which others leave open
        self._called: dict[Expression, Expression] = {}  # by size
        self._others: dict[Expression, Expression] = {}  # new names for names whose size is not known

        for text, size in _input_axes(facts, unsized):
            self._learn(text, to_sympy(size))
        self.defined = set(self.meaning)
        signature = facts.signature
        if signature.tokens and not signature.caches:
            self.meaning.setdefault(name(PAST), sympy.Integer(0))
        if not _has_attention(facts):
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
        """`present` is every name in the model. Raises if two sizes would get one name."""
        spelled = {name(self.spell(size)): size for size in self.meaning.values() if size.free_symbols}
        sizes = spelled | self.meaning  # by name, old or repaired
        chosen: dict[Expression, str] = {}  # by size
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
        """Each of the `unsized` names, whose size is not known, counts as a size of its own."""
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
