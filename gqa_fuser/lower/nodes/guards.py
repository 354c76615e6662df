"""Make the model raise on the inputs that its restrictions name."""

from __future__ import annotations

from collections.abc import Iterable

from gqa_fuser.graph.assertion import Assertions
from gqa_fuser.lower.guard_conditions import GuardConditions
from gqa_fuser.lower.restrictions import RestrictionRule


def guarded(
    assertions: Assertions, tensor: str, restrictions: Iterable[RestrictionRule], faults: GuardConditions
) -> str:
    """The tensor, after the guard of each of these restrictions that is to have one."""
    for restriction in restrictions:
        if restriction.count_faults and restriction.is_guarded(faults.plan):
            tensor = assertions.check(tensor, restriction.count_faults(faults), restriction.guard_name(faults.plan))
    return tensor
