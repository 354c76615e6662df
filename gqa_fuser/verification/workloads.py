"""What `bench` times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gqa_fuser.errors import UsageError
from gqa_fuser.probe.step import Step

Side = Literal["left", "right"]
# A caller who passes other objects than these has asked for those lengths, whatever the models take.
CONTEXTS = (128, 512, 2048)
PROMPTS = (128,)
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Workload:
    past: int
    lengths: tuple[int, ...]  # each row's new tokens, without its padding
    side: Side = "right"

    @property
    def new(self) -> int:
        return max(self.lengths)

    def step(self, fixed_rows: int | None) -> Step:
        """A model with a fixed number of rows gets a single sequence in each."""
        lengths = self.lengths * fixed_rows if fixed_rows and len(self.lengths) == 1 else self.lengths
        mask_bt = np.arange(self.past + self.new) < self.past + np.array(lengths)[:, None]
        return Step.of((mask_bt[:, ::-1] if self.side == "left" else mask_bt).astype(np.int64), self.new)


def workloads(
    contexts: Sequence[int], prompts: Sequence[int], batch: int | Sequence[int], side: Side, bound: int | None
) -> list[Workload]:
    """`bound` is the most tokens that all the models take. The default lengths stay within it."""
    if side not in ("left", "right"):
        raise UsageError(f"--pad is left or right, not '{side}'.")
    if bound and contexts is CONTEXTS:
        contexts = list(dict.fromkeys(min(past, bound - 1) for past in contexts if bound > 1))
    if bound and prompts is PROMPTS:
        prompts = [min(new, bound) for new in prompts]
    found = [Workload(past, (1,)) for past in contexts] + [Workload(0, (new,)) for new in prompts]
    if (batch if isinstance(batch, int) else len(batch)) > _MOST_ROWS:
        raise UsageError(f"A batch has at most {_MOST_ROWS:,} rows.")
    if isinstance(batch, int):
        longest = max(prompts, default=PROMPTS[0])
        batch = [max(longest * rows // batch, 1) for rows in range(batch, 0, -1)]
    return [*found, Workload(0, tuple(batch), side)] if batch else found
