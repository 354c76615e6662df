"""Make the model raise on the inputs that its restrictions name."""

from __future__ import annotations

from collections.abc import Iterable

from gqa_fuser.graph.assertion import Assertions
from gqa_fuser.passes.attention.faults import Faults
from gqa_fuser.passes.attention.restrictions import Restriction


def guarded(assertions: Assertions, tensor: str, restrictions: Iterable[Restriction], faults: Faults) -> str:
    """The tensor, after the guard of each of these restrictions that is to have one."""
    for restriction in restrictions:
        if restriction.count_faults and restriction.is_guarded(faults.plan):
            tensor = assertions.check(tensor, restriction.count_faults(faults), restriction.guard_name(faults.plan))
    return tensor
