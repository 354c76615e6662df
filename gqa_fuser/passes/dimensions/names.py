"""What each name in a model's dimensions stands for, and what each size is called after repair."""

from __future__ import annotations

from collections.abc import Mapping

import sympy

from gqa_fuser.errors import UsageError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import BATCH, NEW, PAST, declared_shape
from gqa_fuser.graph.ops import ATTENTION
from gqa_fuser.passes.dimensions.algebra import to_sympy
from gqa_fuser.passes.dimensions.parse import Expression, is_identifier, name, parse, show

TOTAL = "total_sequence_length"


class Names:
    """A name means the size of the first input axis that has it. Sizes are in the symbols that `Facts` uses."""

    def __init__(self, facts: Facts) -> None:
        signature, main = facts.signature, facts.index.main
        self.meaning: dict[Expression, Expression] = {}
        self.fixed: dict[
            Expression, Expression
        ] = {}  # what follows from inputs that fix an axis which others leave open
        declared = {value.name: declared_shape(value) for value in main.proto.input}
        first = [tensor for tensor in (signature.tokens, *signature.pasts, signature.mask) if tensor]
        for tensor in dict.fromkeys([*first, *main.inputs]):
            for text, size in zip(declared[tensor.name] or (), facts[tensor].shape or (), strict=False):
                actual = to_sympy(size)
                if isinstance(text, str) and parse(text).is_Symbol:
                    self.meaning.setdefault(parse(text), actual)
                elif isinstance(text, int) and (open_size := actual.xreplace(self.fixed)).free_symbols:
                    unknown = min(open_size.free_symbols, key=str)
                    self.fixed[unknown] = sympy.expand(text - open_size + unknown)
        self.defined = set(self.meaning)
        if signature.tokens and not signature.pasts:
            self.meaning.setdefault(name(PAST), sympy.Integer(0))

        self._called: dict[Expression, Expression] = {}  # by size
        if not any(node.op == "Softmax" or node.op in ATTENTION for node in facts.index.nodes()):
            for text, size in reversed(self.meaning.items()):  # not a decoder, so its own names are the best
                self._called |= {size: text} if size.is_Symbol else {}
        if (
            self.meaning.get(name(TOTAL)) == to_sympy(signature.total)
            and signature.past != 0
            and not isinstance(signature.total, int)
        ):
            self._called[to_sympy(signature.total)] = name(TOTAL)
        self._others: dict[Expression, Expression] = {}  # new names for names whose size is not known

    def spell(self, size: Expression) -> str:
        """How a size is declared after repair."""
        if size in self._called:
            return str(self._called[size].name)
        return show(size.xreplace({old: new for old, new in self._called.items() if old.is_Symbol}))

    def respell(self, declared: Expression) -> Expression:
        """A declaration with each name in it replaced by the one that it has after repair."""
        known = {text: parse(self.spell(size)) for text, size in self.meaning.items() if text in self.defined}
        return declared.xreplace(known | self._others)

    def is_proper(self, text: str, size: Expression) -> bool:
        """Whether a true declaration can stay: it uses the final names, and has spaces around its operators."""
        if text == self.spell(size):
            return True
        declared = parse(text)
        words = sorted(text.split()) == sorted(show(declared).split())
        named = declared.free_symbols <= self.defined and self.respell(declared) == declared
        return bool(size.free_symbols and not declared.is_Symbol and words and named)

    def rename(self, renames: Mapping[str, str], present: set[Expression]) -> None:
        """`present` is every name in the model. Raises if two sizes would get one name."""
        spelled = {name(self.spell(size)): size for size in self.meaning.values() if size.free_symbols}
        sizes = (
            {name(role): name(role) for role in (BATCH, NEW, PAST) if name(role) in spelled} | spelled | self.meaning
        )
        chosen: dict[Expression, str] = {}
        for old, new in renames.items():
            if not is_identifier(new):
                raise UsageError(f"'{new}' cannot stand in an expression. Use letters, digits and underscores.")
            if name(old) not in sizes and name(old) not in present:
                known = ", ".join(sorted(map(str, present | set(spelled)))[:20])
                raise UsageError(f"The model has no dimension named '{old}'. It has: {known}.")
            size = sizes.get(name(old))
            if size is None:
                self._others[name(old)] = name(new)
            elif chosen.setdefault(size, new) != new:
                raise UsageError(
                    f"'{old}' is the size that is also being renamed to '{chosen[size]}'. Choose one name."
                )
            elif size.free_symbols:
                self._called[size] = name(new)
        final = [(self.spell(size), size) for size in {*sizes.values(), *chosen} if size.free_symbols]
        final += [(str(self._others.get(text, text)), ("unknown", text)) for text in present - set(sizes)]
        for new in renames.values():
            if len({size for text, size in final if text == new}) > 1:
                raise UsageError(f"Renaming would give the name '{new}' to two different sizes. Choose another.")
