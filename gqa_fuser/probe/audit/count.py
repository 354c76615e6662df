"""Tensors that are affine in the indices of their elements, as positions and distances are."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.analysis.size import Expr, Size, constant_term, is_polynomial, terms


@dataclass(frozen=True)
class Count:
    """offset + sum(step * i), over counters i that run along the axes."""

    steps: tuple[Size, ...]
    offset: Size

    def times(self, factor: Size) -> Count:
        steps = tuple(step * factor for step in self.steps)
        return Count(steps, self.offset * factor)

    def plus(self, other: Count) -> Count:
        return Count(self.steps + other.steps, self.offset + other.offset)

    def minus(self, other: Count) -> Count:
        return self.plus(other.times(-1))

    @property
    def varies(self) -> bool:
        """Whether it changes along an axis, or with the sizes."""
        return bool(self.steps) or isinstance(self.offset, Expr)

    @property
    def reach(self) -> int:
        """How far the counters and sizes must go to outweigh the constant."""
        return abs(constant_term(self.offset))

    @property
    def is_linear(self) -> bool:
        """Whether the offset is a plain sum of multiples of sizes."""
        if not is_polynomial(self.offset):
            return False
        return all(len(monomial) <= 1 for monomial in terms(self.offset))

    @property
    def repeats_a_step(self) -> bool:
        """Whether two counters run the same way. They may be one counter, which then has twice the slope."""
        return len(set(self.steps)) < len(self.steps)

    @property
    def slopes(self) -> set[Size]:
        """The coefficients of the counters and of the sizes."""
        of_sizes = {coefficient for monomial, coefficient in terms(self.offset).items() if monomial}
        return {*self.steps, *of_sizes}
