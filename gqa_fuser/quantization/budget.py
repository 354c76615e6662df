"""The pass for `--bits`: 4 bits, and 8 for the matrices whose rounding costs most, until the budget is spent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from gqa_fuser.errors import UsageError
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.block_encoding import Blocks
from gqa_fuser.quantization.block_formats import BlockFormats
from gqa_fuser.quantization.encoding import Encoding
from gqa_fuser.quantization.matrices import Matrix
from gqa_fuser.quantization.sensitivity import rounding_costs
from gqa_fuser.quantization.weights import WeightsPass
from gqa_fuser.runtime.session import CannotRun

_WIDE = 8


class BudgetPass(WeightsPass):
    wider = ""
    _spent = ""  # the summary's sentence on the budget

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.bits is not None

    def encodings(self) -> dict[Matrix, Encoding]:
        budget = self.settings.options.bits
        assert budget
        formats = BlockFormats(self.settings, _WIDE, self.block_size, self.accuracy_level)
        narrow = {matrix: self.blocks(matrix, self.formats.of(matrix, uses)) for matrix, uses in self.matrices.items()}
        if why_not := self.calibration.why_not:
            raise UsageError(f"--bits has to measure each matrix's loss, and {why_not}.")
        # Filters and added tables have 8 bits in any case, and are outside the budget.
        counted = {matrix: own for matrix, own in narrow.items() if own.form.bits < _WIDE}
        wide = {matrix: self.blocks(matrix, formats.of(matrix, self.matrices[matrix])) for matrix in counted}
        self.fill([*narrow.values(), *wide.values()])
        count = sum(math.prod(matrix.shape) for matrix in counted)
        least = self._size(counted.values())
        if budget * count < least:
            raise UsageError(
                f"--bits {budget:g} is too few: in 4 bits and blocks of {self.block_size}, this model's weights take "
                f"{math.ceil(100 * least / count) / 100:g} each with their scales. Ask for that many or more."
            )
        prices = {
            matrix: self._size([wide[matrix]]) - self._size([own])
            for matrix, own in counted.items()
            if wide[matrix].form.multiplies == own.form.multiplies
        }
        widened = {matrix: wide[matrix] for matrix in self._chosen(prices, budget * count - least, narrow)}
        spent = self._size((counted | widened).values()) / max(count, 1)
        self._spent = (
            f"{len(widened)} of {len(counted)} matrices have 8 bits, which makes {spent:.2f} a weight with scales"
        )
        return dict(narrow | widened)

    def _size(self, encodings: Iterable[Blocks]) -> int:
        return sum(encoding.stored_bits(is_half=self.settings.half_type is not None) for encoding in encodings)

    def _chosen(self, prices: Mapping[Matrix, int], room: float, narrow: Mapping[Matrix, Blocks]) -> list[Matrix]:
        """The matrices that are to have 8 bits. A price is what that adds to the file, in bits."""
        if sum(prices.values()) <= room:
            return list(prices)
        forms = {matrix: narrow[matrix].form for matrix, price in prices.items() if price <= room}
        try:
            costs = (
                rounding_costs(self.weights, forms, self.samples, self.fill, self.settings.progress) if forms else {}
            )
        except CannotRun as error:
            raise UsageError(
                f"--bits has to measure each matrix's loss, and the model fails on that: {error}."
            ) from error
        return best_buys({matrix: costs.get(matrix, 0.0) for matrix in forms}, prices, room)

    def summary(self) -> tuple[str, ...]:
        return self._spent, *super().summary()


def best_buys(gains: Mapping[Matrix, float], prices: Mapping[Matrix, int], room: float) -> list[Matrix]:
    """Take the best gain for its price first.

    That would miss one as large as a head, which fits only if better buys make way. So it is also tried with each of
    those that did not fit taken first.
    """
    ranked = sorted(gains, key=lambda matrix: gains[matrix] / max(prices[matrix], 1), reverse=True)

    def taken(order: Iterable[Matrix]) -> list[Matrix]:
        chosen, left = [], room
        for matrix in dict.fromkeys(order):
            if prices[matrix] <= left:
                chosen.append(matrix)
                left -= prices[matrix]
        return chosen

    plain = taken(ranked)
    choices = [plain, *(taken([first, *ranked]) for first in ranked if first not in plain)]
    return max(choices, key=lambda chosen: math.fsum(gains[matrix] for matrix in chosen))
