"""Probing at many steps, of which a model with fixed sizes or a finite table can run only some."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.runtime.session import CannotLoad

_logger = logging.getLogger(__name__)

T = TypeVar("T")


def at_runnable_steps(what: str, steps: Iterable[Step], run: Callable[[Step], T]) -> list[T]:
    """The result at each step that can be run. `what` names it in the trace.

    This is an `attempt` for each step, except that only the steps that fail are traced: there are dozens of others.
    """
    results = []
    for step in steps:
        try:
            results.append(run(step))
        except CannotLoad:
            raise  # no other step would fare better
        except (Refuse, TooLarge) as reason:
            _logger.debug(
                "tried %s at batch %d, %d new, %d past: no, %s", what, step.batch, step.new, step.past, reason
            )
    return results
