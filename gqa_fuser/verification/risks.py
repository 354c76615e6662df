"""Whether a rewritten model has to get a generation right. Every verifier asks here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gqa_fuser.probe.step import Step


@dataclass(frozen=True)
class Risk:
    """One of a model's restrictions."""

    message: str
    enforced: bool  # whether the model raises, rather than going wrong
    is_tripped_by: Callable[[Step], bool]


@dataclass(frozen=True)
class Expectation:
    may_raise: bool
    unguarded: str | None  # if it runs into such a restriction, that one's message. The result then means nothing


def expectation(risks: Sequence[Risk], steps: Sequence[Step]) -> Expectation:
    tripped = [risk for risk in risks if any(map(risk.is_tripped_by, steps))]
    unguarded = next((risk.message for risk in tripped if not risk.enforced), None)
    return Expectation(may_raise=bool(tripped), unguarded=unguarded)
